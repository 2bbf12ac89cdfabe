"""Parse a frame's columns into their storage types, alone or beside stored columns."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data import exclusions
from tabgrow.data.categories import find_category_tokens, match_categories, repair_encoding
from tabgrow.data.column_types import (
    CategoryColumn,
    Column,
    ContinuousColumn,
    DeclaredColumn,
    HashedCategoryColumn,
    IdColumn,
    NumberColumn,
    Role,
    TextColumn,
)
from tabgrow.data.frame import Frame
from tabgrow.data.hashing import generate_salt, get_normalized_hashes, hash_values
from tabgrow.data.parsing.strings import (
    MAX_EXACT_INTEGER,
    matches_pattern,
    normalize_strings,
    nullify_missing_tokens,
)
from tabgrow.data.pii import contains_pii
from tabgrow.data.roles import column_inference
from tabgrow.data.stored_column import (
    STRING,
    StoredColumn,
    make_bags,
    select_raw,
)
from tabgrow.utils.diagnostics import suppress_warnings

# Integers that float64 cannot reproduce, because of their length or their leading zeros.
_INEXACT_INTEGER = r"^(-?\d{16,}|[+0]\d+)$"

type ColumnPair = tuple[StoredColumn, StoredColumn]  # the stored rows, and the frame's rows


def parse_columns(
    frame: Frame,
    column_indices: Mapping[str, int],
    weight: NDArray[np.float64],
    role_overrides: Mapping[str, Role],
    stored: Mapping[str, StoredColumn],
    stored_count: int,
    frozen: Collection[str] = (),
) -> dict[str, ColumnPair]:
    """Parse each column so that its stored rows and the frame's rows have one storage type.

    `stored` has the roles in `role_overrides` already. The `frozen` columns keep their types.
    """
    numbers = _read_numbers(frame, column_indices)
    pairs = {}
    for name, index in column_indices.items():
        previous = stored.get(name)
        role = role_overrides.get(name)
        if previous is not None and previous.values is not None:
            if name in numbers and previous.spec.accepts_raw_numbers:
                pairs[name] = previous, replace(previous, values=numbers[name], raw=None)
            else:
                pairs[name] = _parse_known_column(previous, frame, index, name in frozen)
            continue
        if previous is not None and role is None:
            if previous.exclusion in exclusions.PERMANENT_REASONS:
                pairs[name] = previous, previous
                continue
            role = previous.spec.role if previous.spec.user_specified else None
        value_format = frame.formats.get(frame.column_labels[index], "")
        if name in numbers and role in (None, "number"):
            spec = NumberColumn(
                name, decimal_separator=value_format, user_specified=role is not None
            )
            column = StoredColumn(spec, numbers[name])
            if column.get_values().null_count == frame.n_rows:
                column = _make_empty_column(name, role)
        else:
            column = _parse_new_column(name, frame, index, weight, role, value_format)
        pairs[name] = make_missing(column, stored_count), column
    return pairs


def make_missing(column: StoredColumn, row_count: int) -> StoredColumn:
    """Return a column like `column` with `row_count` missing values."""
    if column.values is None:
        return column
    return replace(column, values=pa.nulls(row_count, column.spec.storage_type), raw=None)


def change_role(column: StoredColumn, role: Role) -> StoredColumn | None:
    """Return a stored column converted to `role`, or None if its values cannot be converted."""
    spec = column.spec
    name = column.name
    if role == "ignored":
        ignored = StoredColumn.from_exclusion(name, exclusions.USER_REQUEST)
        return replace(ignored, stage=column.stage)
    if role == spec.role:
        return replace(column, spec=replace(spec, user_specified=True))
    if isinstance(spec, ContinuousColumn) and role in ("time", spec.value_type):
        return replace(column, spec=replace(spec, is_time=role == "time", user_specified=True))
    if spec.value_type in ("date", "text"):
        return None
    if role in ("id", "group"):
        return column.to_hashed(_make_hashed_spec(name, role))
    if spec.is_hashed:
        return None
    value_format = "point" if isinstance(spec, NumberColumn) else ""
    converted = parse_text(name, column.to_text(), role, value_format)
    return replace(converted, stage=column.stage) if converted.values is not None else None


def parse_text(
    name: str, text: pa.Array, role: Role | None, value_format: str = ""
) -> StoredColumn:
    """Infer the type of `text` and parse it, without warnings."""
    with suppress_warnings():
        spec = column_inference.infer_column_type(
            name, text, np.ones(len(text)), role, value_format
        )
        return _parse_inferred(spec, text, role)


def find_tokens_used_as_categories(values: pa.Array) -> list[str]:
    """Return the missing-value tokens, such as `NA`, that are categories among `values`."""
    unique_values = nullify_missing_tokens(values.unique()).drop_null()
    return find_category_tokens(unique_values) if len(unique_values) else []


def _read_numbers(frame: Frame, column_indices: Mapping[str, int]) -> dict[str, pa.Array]:
    """Read in bulk the columns of a numeric type, except integers too long for float64."""
    numeric = {name: i for name, i in column_indices.items() if frame.is_numeric[i]}
    indices = list(numeric.values())
    # A copy, because the caller may change its table.
    block = np.array(frame.get_numbers(indices).T, order="C")
    is_inexact = frame.is_integer[indices] & (np.abs(block) >= MAX_EXACT_INTEGER).any(1)
    return {
        name: pa.array(values, from_pandas=True)
        for name, values, skip in zip(numeric, block, is_inexact.tolist(), strict=True)
        if not skip
    }


def _make_empty_column(name: str, role: Role | None) -> StoredColumn:
    """The specification keeps the user's role until the column has values."""
    if role is None:
        return StoredColumn.from_exclusion(name, exclusions.EMPTY)
    return StoredColumn(DeclaredColumn(name, role, user_specified=True), exclusion=exclusions.EMPTY)


def _make_hashed_spec(name: str, role: Role) -> IdColumn | HashedCategoryColumn:
    if role == "id":
        return IdColumn(name, user_specified=True, salt=generate_salt())
    return HashedCategoryColumn(name, user_specified=True, is_group=True, salt=generate_salt())


def _parse_new_column(
    name: str,
    frame: Frame,
    index: int,
    weight: NDArray[np.float64],
    role: Role | None,
    value_format: str,
) -> StoredColumn:
    if role == "ignored":
        return StoredColumn.from_exclusion(name, exclusions.USER_REQUEST)
    if role in ("id", "group"):
        return _parse_hashed(StoredColumn(_make_hashed_spec(name, role)), frame, index)
    text = frame.get_strings(index)
    ordered_values = frame.get_ordered_levels(index)
    if role == "time" and nullify_missing_tokens(text).null_count == len(text):
        return _make_empty_column(name, role)
    is_categorical = bool(frame.is_categorical[index])
    spec = column_inference.infer_column_type(
        name, text, weight, role, value_format, is_categorical, ordered_values
    )
    return _parse_inferred(spec, text, role)


def _parse_inferred(spec: Column, text: pa.Array, role: Role | None) -> StoredColumn:
    if role and spec.value_type == "ignored":
        return _make_empty_column(spec.name, role)
    spec = replace(spec, user_specified=role is not None)
    if isinstance(spec, ContinuousColumn):
        column = _parse_continuous(StoredColumn(spec), text, None)
    else:
        category = spec if isinstance(spec, CategoryColumn) else CategoryColumn(spec.name)
        column = _parse_strings(StoredColumn(category), text)
    if column.get_values().null_count == len(text) and column.raw is None:
        return _make_empty_column(spec.name, role)
    if role == "text":
        unique_values = column.get_values().unique().drop_null()
        spec = column_inference.infer_string_role(
            spec.name, unique_values, np.ones(len(unique_values)), role, None
        )
        assert isinstance(spec, TextColumn)
        return column.to_bags(replace(spec, user_specified=True))
    return column


def _parse_known_column(
    stored: StoredColumn, frame: Frame, index: int, is_frozen: bool
) -> ColumnPair:
    spec = stored.spec
    if spec.is_hashed:
        batch = _parse_hashed(stored, frame, index)
        return stored, _match_leading_zeros(stored, batch)
    text = frame.get_strings(index)
    if isinstance(spec, TextColumn):
        text = nullify_missing_tokens(text)
        raw = hash_values(text, spec.salt) if spec.salt else None
        return stored, replace(stored, values=make_bags(text, spec), raw=raw)
    value_format = frame.formats.get(frame.column_labels[index])
    if not is_frozen and (pair := _reinfer_type(stored, text, value_format)):
        return pair
    if spec.value_type != "category":
        return stored, _parse_continuous(stored, text, value_format)
    stored = _adopt_order(stored, frame.get_ordered_levels(index), is_frozen)
    batch = _parse_strings(stored, text)
    if (ordered_categories := stored.spec.ordered_categories) is not None:
        stored.spec.encode_strings(text)  # warns of categories that have no rank
        return stored, _match_category_formats(stored, batch, pa.array(ordered_categories, STRING))
    if not is_frozen:
        all_values = pa.concat_arrays([stored.get_values(), batch.get_values()])
        tokens = find_tokens_used_as_categories(all_values)
        stored = stored.resolve_missing_tokens(tokens)
        batch = batch.resolve_missing_tokens(tokens)
    return stored, _match_category_formats(stored, batch, stored.get_values().unique().drop_null())


def _parse_continuous(
    template: StoredColumn, text: pa.Array, value_format: str | None
) -> StoredColumn:
    spec = template.spec
    assert isinstance(spec, ContinuousColumn)
    numbers = np.ascontiguousarray(spec.parse_strings(text, value_format))
    values = pa.array(numbers, from_pandas=True)
    is_missing = np.isnan(numbers)
    needs_raw = np.zeros(len(text), bool)
    if spec.value_type == "number":
        needs_raw |= matches_pattern(text, _INEXACT_INTEGER) & ~is_missing
    if is_missing.any():
        tokens = nullify_missing_tokens(text.filter(is_missing))
        needs_raw[is_missing] = np.asarray(tokens.is_valid()) & ~contains_pii(tokens)
    return replace(template, values=values, raw=select_raw(text, pa.array(needs_raw)))


def _parse_strings(template: StoredColumn, text: pa.Array) -> StoredColumn:
    spec = template.spec
    assert isinstance(spec, CategoryColumn)
    repaired = repair_encoding(text, spec.categories) if spec.categories else text
    values = nullify_missing_tokens(repaired, spec.categories)
    return template.replace_strings(values.fill_null("NA") if spec.missing_is_na else values, text)


def _parse_hashed(template: StoredColumn, frame: Frame, index: int) -> StoredColumn:
    assert isinstance(template.spec, IdColumn | HashedCategoryColumn)
    text = frame.get_strings(index)
    valid_tokens = []
    is_numeric = bool(frame.is_numeric[index])
    if template.spec.value_type == "id" and template.spec.user_specified:
        valid_tokens = find_tokens_used_as_categories(text)
        is_float = is_numeric and not frame.is_integer[index]
        if is_float and (np.abs(frame.get_numbers([index])) >= MAX_EXACT_INTEGER).any():
            raise ValueError(
                f"Column {template.name!r} holds IDs of 16 digits or more as floating-point "
                "numbers, which have lost digits. Read the column as text or as integers."
            )
    values = hash_values(nullify_missing_tokens(text, valid_tokens), template.spec.salt)
    return replace(template, values=values, raw=None, is_numeric_source=is_numeric)


def _match_leading_zeros(stored: StoredColumn, batch: StoredColumn) -> StoredColumn:
    """A numeric type cannot hold leading zeros, so they do not count if either side had one."""
    result = replace(batch, is_numeric_source=stored.is_numeric_source)
    if stored.is_numeric_source == batch.is_numeric_source:
        return result
    known = stored.get_values().unique().drop_null()
    known_keys = get_normalized_hashes(known)
    hashes = batch.get_values()
    keys = get_normalized_hashes(hashes)
    is_exact = pc.is_in(hashes, known)
    counts = known_keys.value_counts()
    ambiguous_keys = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if pc.any(pc.and_not(pc.is_in(keys, ambiguous_keys), is_exact)).as_py():
        raise ValueError(
            f"Column {stored.name!r} holds numbers, but the model has values that differ only in "
            "their leading zeros. Read the column as text."
        )
    matched = pc.coalesce(known.take(pc.index_in(keys, known_keys)), hashes)
    return replace(result, values=pc.if_else(is_exact, hashes, matched))


def _match_category_formats(
    stored: StoredColumn, batch: StoredColumn, known: pa.Array
) -> StoredColumn:
    """Replace each category in another format, such as `True` for `true`, with the `known` one.

    If the batch has both formats, they are different categories, as they would be in `fit`.
    """
    encoded = batch.get_values().dictionary_encode()
    unique_values = encoded.dictionary
    if pc.all(pc.is_in(unique_values, known), min_count=0).as_py():
        return batch
    indices = match_categories(stored.name, unique_values.to_pylist(), known.to_pylist())
    matched = known.take(pa.array(indices, pa.int64()))
    was_matched = pc.is_in(unique_values, normalize_strings(stored.get_raw().unique().drop_null()))
    is_distinct = pc.and_not(pc.is_in(matched, unique_values), was_matched)
    if stored.spec.ordered_categories is None:
        matched = pc.if_else(is_distinct, unique_values, matched)
    return batch.replace_strings(
        pc.coalesce(matched, unique_values).take(encoded.indices), batch.to_text()
    )


def _adopt_order(
    stored: StoredColumn, ordered_values: pa.Array | None, is_frozen: bool
) -> StoredColumn:
    """Adopt the categories of an ordered type if they include every stored value."""
    spec = stored.spec
    assert isinstance(spec, CategoryColumn)
    if ordered_values is None or (not spec.is_ordered and (spec.user_specified or is_frozen)):
        return stored
    categories = column_inference.normalize_ordered_categories(ordered_values)
    known = (
        spec.categories if spec.is_ordered else stored.get_values().unique().drop_null().to_pylist()
    )
    if not set(known) <= set(categories):
        return stored
    return replace(stored, spec=replace(spec, categories=categories, is_ordered=True))


def _reinfer_type(
    stored: StoredColumn, text: pa.Array, value_format: str | None
) -> ColumnPair | None:
    """Return both columns in another type, if `fit` on all their rows would infer one.

    Numbers become categories when words outnumber them. Categories become numbers or dates when
    the few words of the first batch turn out to be missing-value tokens.
    """
    spec = stored.spec
    if spec.user_specified or spec.ordered_categories is not None or spec.value_type == "date":
        return None
    if isinstance(spec, NumberColumn):
        if not spec.accepts_raw_numbers or spec.currency:
            return None
        with suppress_warnings():
            parsed = _parse_continuous(stored, text, value_format)
        is_token = pc.and_(parsed.get_values().is_null(), parsed.get_raw().is_valid())
        if not pc.any(is_token).as_py():
            return None
        text = parsed.to_text()
        value_format = "point"
    value_format = value_format or ""
    stored_text = stored.to_text()
    combined = parse_text(spec.name, pa.concat_arrays([stored_text, text]), None, value_format)
    if combined.values is None or combined.spec.value_type == spec.value_type:
        return None
    if isinstance(spec, CategoryColumn):
        reparsed = parse_text(spec.name, stored_text, None, value_format)
        if isinstance(reparsed.spec, ContinuousColumn):
            return None  # numeric codes, which are categories because of their source type
    combined = replace(combined, stage=stored.stage)
    stored_rows, batch_rows = np.split(np.arange(len(stored_text) + len(text)), [len(stored_text)])
    return combined.take(pa.array(stored_rows)), combined.take(pa.array(batch_rows))
