"""Exclude new columns that duplicate a base column or leak the target."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tabgrow.adaptation.stage_rows import StageRows
from tabgrow.backbones.duplicates import hash_rows
from tabgrow.data import exclusions
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.leakage import find_leaking_columns
from tabgrow.training.model import Model

MIN_DUPLICATE_TEST_ROWS = 20  # in fewer rows, columns match by coincidence


class _Signature(NamedTuple):
    digest: int
    is_ordered: bool  # of the ranks of the values; False: of their partition into equal ones


def screen_columns(rows: StageRows, base: Model) -> StageRows:
    """Return `rows` without the new columns that are duplicates or leaks."""
    return rows.exclude_columns(_find_leaks(rows, base) | _find_duplicates(rows, base))


def _find_leaks(rows: StageRows, base: Model) -> dict[int, ExclusionReason]:
    """Return reasons by column index. A column with a user-specified role is never a leak."""
    x = rows.new_features.cpu().numpy()
    y = rows.y.cpu().numpy()
    is_labelled = np.isfinite(y)
    leaking_names = find_leaking_columns(
        rows.schema, x[is_labelled], y[is_labelled], base.target.regression
    )
    return {
        index: exclusions.TARGET_LEAKAGE
        for index, column in enumerate(rows.schema.columns)
        if column.name in leaking_names and not column.user_specified
    }


def _find_duplicates(rows: StageRows, base: Model) -> dict[int, ExclusionReason]:
    """Return reasons by index, for the columns whose features all duplicate base features."""
    if len(rows.y):  # duplicate rows would make every column repeat its values in one pattern
        keys = hash_rows(torch.cat([rows.base_features, rows.new_features], 1))
        rows = rows.take(keys.new_tensor(np.unique(keys.cpu().numpy(), return_index=True)[1]))
    if len(rows.y) < MIN_DUPLICATE_TEST_ROWS:
        return {}
    base_features = zip(
        rows.base_features.cpu().numpy().T,
        base.categorical.tolist(),
        base.feature_columns,
        strict=True,
    )
    name_by_signature = {
        (is_categorical, signature): name
        for values, is_categorical, name in base_features
        for signature in _compute_signatures(values, is_categorical)
    }
    new_features = zip(
        rows.new_features.cpu().numpy().T,
        rows.schema.categorical,
        rows.schema.source_indices.tolist(),
        strict=True,
    )
    reasons = {}
    distinct_indices = set()
    for values, is_categorical, column_index in new_features:
        keys_to_match = _list_matching_keys(values, is_categorical)
        matches = [name_by_signature[key] for key in keys_to_match if key in name_by_signature]
        if matches:
            reasons[column_index] = ExclusionReason.from_duplicate(matches[0])
        else:
            distinct_indices.add(column_index)
    return {index: reason for index, reason in reasons.items() if index not in distinct_indices}


def _list_matching_keys(
    values: NDArray[np.float32], is_categorical: bool
) -> list[tuple[bool, _Signature]]:
    """Return (is_categorical, signature) for each kind of base feature that `values` duplicates.

    Two numeric features must agree in their order. Two attributes of the same entities have the
    same partition into equal values, and yet one does not predict the other for a new entity.
    """
    return [
        (is_base_categorical, signature)
        for signature in _compute_signatures(values, is_categorical)
        for is_base_categorical in (True, False)
        if signature.is_ordered or is_categorical or is_base_categorical
    ]


def _compute_signatures(values: NDArray[np.float32], is_categorical: bool) -> list[_Signature]:
    """Return hashes that are invariant to monotonic transformations and to renamed levels."""
    unique_values, first_indices, ranks = np.unique(values, return_index=True, return_inverse=True)
    signatures = []
    # The partition into equal values is informative only if values repeat.
    if 2 * len(unique_values) <= len(values):
        signatures.append(_Signature(hash(first_indices[ranks].tobytes()), is_ordered=False))
    if not is_categorical:
        max_rank = np.isfinite(unique_values).sum() - 1
        descending_ranks = np.where(ranks > max_rank, ranks, max_rank - ranks)  # NaN stays last
        signatures += [_Signature(hash(r.tobytes()), True) for r in (ranks, descending_ranks)]
    return signatures
