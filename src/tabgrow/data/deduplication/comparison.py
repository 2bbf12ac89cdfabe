"""Compare a batch's rows with the stored rows, value by value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.parsing.strings import MAX_EXACT_INTEGER, to_float_array
from tabgrow.data.stored_column import StoredColumn
from tabgrow.data.training_data import TrainingData
from tabgrow.utils.arrays import count_previous_occurrences
from tabgrow.utils.hashing import mix_bits

type Codes = NDArray[np.int64]  # equal for equal values; `MISSING` for a missing one
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]

MISSING = 0
NO_MATCH = -1
# The relative error of a number that was written with 15 digits, or stored as float32.
DECIMAL_TOLERANCE = 1e-14
FLOAT32_TOLERANCE = 3e-7
BLOCKING_PASS_COUNT = 4


@dataclass(frozen=True, eq=False)
class Comparison:
    """Integer codes (column, row) of the values of both tables, and codes (row,) of the labels."""

    names: list[str]
    stored: NDArray[np.int32]
    batch: NDArray[np.int32]
    stored_labels: Codes
    batch_labels: Codes

    @classmethod
    def from_data(cls, stored: TrainingData, batch: TrainingData, names: list[str]) -> Comparison:
        codes = np.empty((len(names), len(stored) + len(batch)), np.int32)
        for row, name in zip(codes, names, strict=True):
            row[:] = encode_jointly(stored.columns[name], batch.columns[name])
        is_approximate = _is_recovered(stored) or _fits_float32(stored.y) or _fits_float32(batch.y)
        labels = _encode_values(*_align_numbers(stored.y, batch.y, is_approximate))
        count = len(stored)
        return cls(names, codes[:, :count], codes[:, count:], labels[:count], labels[count:])

    def compute_keys(self, columns: Sequence[int] | Indices | None = None) -> tuple[Codes, Codes]:
        """Return keys from 0 upwards that are equal for rows that are equal in `columns`."""
        count = len(self.stored_labels)
        hashes = np.zeros(count + len(self.batch_labels), np.uint64)
        for index in range(len(self.names)) if columns is None else columns:
            codes = np.concatenate([self.stored[index], self.batch[index]])
            hashes = mix_bits(hashes + codes.astype(np.uint64))
        keys = np.unique(hashes, return_inverse=True)[1]
        return keys[:count], keys[count:]

    def find_complete_columns(self) -> Indices:
        """Return the indices of the columns without a missing value in either table."""
        return np.flatnonzero(self.stored.all(1) & self.batch.all(1))

    def are_compatible(self, stored_rows: Indices, batch_rows: Indices) -> Mask:
        """Return which pairs of rows are equal wherever both have a value."""
        first, second = self.stored[:, stored_rows], self.batch[:, batch_rows]
        return np.all((first == second) | (first == MISSING) | (second == MISSING), axis=0)

    def has_label_conflict(self, matches: Indices) -> Mask:
        """Return which batch rows have another label than their labelled match."""
        labels = np.append(self.stored_labels, MISSING)[matches]
        return (labels != self.batch_labels) & (labels != MISSING) & (self.batch_labels != MISSING)

    def pair_equal_rows(self, keys: tuple[Codes, Codes], matches: Indices) -> Indices:
        """Extend `matches` one to one by rows with equal keys, and equal labels where possible."""
        matches = pair_keys(*self.add_labels(keys), matches)
        return pair_keys(*keys, matches)

    def pair_compatible_rows(self, matches: Indices) -> Indices:
        """Extend `matches` by rows that differ only where one of the two has a missing value.

        Comparing all pairs would take quadratic time. So each pass compares the rows that are equal
        in the complete columns and in a part of the others.
        """
        complete = self.find_complete_columns()
        others = np.setdiff1d(np.arange(len(self.names)), complete)
        if not len(others):
            return matches
        parts = np.array_split(others, min(BLOCKING_PASS_COUNT, len(others)))
        for part in [*parts, others[:0]]:
            if len(columns := np.concatenate([complete, part])):
                candidates = self.pair_equal_rows(self.compute_keys(columns), matches)
                rows = np.flatnonzero(candidates != matches)
                candidates[rows[~self.are_compatible(candidates[rows], rows)]] = NO_MATCH
                matches = candidates
        return matches

    def add_labels(self, keys: tuple[Codes, Codes]) -> tuple[Codes, Codes]:
        """Return keys that also distinguish rows with different labels."""
        labels = np.concatenate([self.stored_labels, self.batch_labels])
        combined = np.concatenate(keys) * (labels.max() + 1) + labels
        combined = np.unique(combined, return_inverse=True)[1]
        return combined[: len(keys[0])], combined[len(keys[0]) :]


def list_comparable_columns(stored: TrainingData, batch: TrainingData) -> list[str]:
    """Return the columns in which both tables have at least one value."""

    def has_any_value(column: StoredColumn) -> bool:
        return column.values is not None and column.values.null_count < len(column.values)

    return [
        name
        for name, column in batch.columns.items()
        if has_any_value(column) and has_any_value(previous := stored.columns[name])
        if not (previous.is_approximate and previous.spec.is_hashed)
    ]


def make_no_matches(row_count: int) -> Indices:
    return np.full(row_count, NO_MATCH)


def pair_keys(stored_keys: Codes, batch_keys: Codes, matches: Indices) -> Indices:
    """Extend `matches`: the nth unmatched batch row with a key gets the nth free stored one."""
    is_free = np.ones(len(stored_keys) + 1, bool)
    is_free[matches] = False
    free = np.flatnonzero(is_free[:-1])
    unmatched = np.flatnonzero(matches == NO_MATCH)
    span = max(len(free), len(unmatched))
    first, second = (
        keys * span + count_previous_occurrences(keys)
        for keys in (stored_keys[free], batch_keys[unmatched])
    )
    _, stored_rows, batch_rows = np.intersect1d(first, second, True, return_indices=True)
    matches = matches.copy()
    matches[unmatched[batch_rows]] = free[stored_rows]
    return matches


def encode_jointly(stored: StoredColumn, batch: StoredColumn) -> Codes:
    """Return the codes of the stored values, followed by those of the batch's."""
    spec = stored.spec
    first, second = stored.get_values(), batch.get_values()
    if spec.value_type == "text":
        return _encode_texts(stored, batch)
    if spec.value_type in ("category", "id"):
        return _encode_values(first, batch.redact_pii().get_values())
    is_approximate = stored.is_approximate
    if spec.value_type == "number":
        is_approximate |= _fits_float32(to_float_array(first)) or _fits_float32(
            to_float_array(second)
        )
    codes = _encode_values(
        *_align_numbers(to_float_array(first), to_float_array(second), is_approximate)
    )
    if stored.raw is None or batch.raw is None:
        return codes
    # Unparsable tokens differ from each other, as do integers that float64 merges.
    raw = pa.concat_arrays([stored.raw, batch.raw])
    is_token = pc.or_(pa.array(codes == MISSING), pc.match_substring_regex(raw, r"\d{16}"))
    tokens = _encode_values(pc.if_else(is_token, raw, None))
    return np.where(tokens == MISSING, codes, codes.max() + tokens)


def _encode_values(*arrays: pa.Array) -> Codes:
    encoded = pa.concat_arrays(arrays).dictionary_encode()
    return np.asarray(encoded.indices.fill_null(-1), np.int64) + 1


def _encode_texts(stored: StoredColumn, batch: StoredColumn) -> Codes:
    """Older model files have only a short key of each text, or only its length."""
    first, second = stored.get_values(), batch.get_values()
    if stored.raw is not None and stored.raw.null_count == first.null_count:
        return _encode_values(stored.raw, batch.get_raw())
    field = "length" if stored.is_approximate else "key"
    return _encode_values(pc.struct_field(first, field), pc.struct_field(second, field))


def _is_recovered(data: TrainingData) -> bool:
    return any(column.is_approximate for column in data.columns.values())


def _fits_float32(values: NDArray[np.float64]) -> bool:
    """Return whether the values have fractions, and yet none has more digits than float32."""
    values = values[np.abs(values) < 1e38]
    return bool((values.astype(np.float32) == values).all() and (values % 0.125).any())


def _align_numbers(
    stored: NDArray[np.float64], batch: NDArray[np.float64], is_approximate: bool
) -> tuple[pa.Array, pa.Array]:
    """Give values that differ by rounding alone the same stored value."""
    known = np.unique(stored[np.isfinite(stored)])
    if len(known):
        is_rounding = _are_close(known[1:], known[:-1], is_approximate=False)
        if is_rounding.any():  # such as 0.1 + 0.2 beside 0.3
            known = known[np.append(True, ~is_rounding)]
            stored = _snap_to_nearest(stored, known, is_approximate=False)
        batch = _snap_to_nearest(batch, known, is_approximate)
    # Adding zero turns -0.0 into 0.0.
    return pa.array(stored + 0.0, from_pandas=True), pa.array(batch + 0.0, from_pandas=True)


def _snap_to_nearest(
    values: NDArray[np.float64], known: NDArray[np.float64], is_approximate: bool
) -> NDArray[np.float64]:
    nearest = known[np.searchsorted(known[1:] / 2 + known[:-1] / 2, values)]
    return np.where(_are_close(values, nearest, is_approximate), nearest, values)


def _are_close(
    first: NDArray[np.float64], second: NDArray[np.float64], is_approximate: bool
) -> Mask:
    tolerance = FLOAT32_TOLERANCE if is_approximate else DECIMAL_TOLERANCE
    is_close = np.abs(first / 2 - second / 2) <= tolerance * np.abs(second / 2)  # without overflow
    if is_approximate:
        return is_close
    are_integers = (np.rint(first) == first) & (np.rint(second) == second)
    return is_close & ~(are_integers & (np.abs(second) < MAX_EXACT_INTEGER))
