"""Read a batch of rows beside the training data, and insert or update rows by it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.change import Change
from tabgrow.data.column_types import Role
from tabgrow.data.deduplication.comparison import (
    DECIMAL_TOLERANCE,
    MISSING,
    NO_MATCH,
    Indices,
    Mask,
    encode_jointly,
)
from tabgrow.data.deduplication.keys import find_first_occurrences
from tabgrow.data.deduplication.matching import EqualRows, match_rows
from tabgrow.data.frame import Frame, check_table_size
from tabgrow.data.ingestion import parse_columns
from tabgrow.data.stored_column import REDACTED, StoredColumn
from tabgrow.data.training_data import TrainingData

MAX_UNLABELLED_ROWS = 10_000  # for each growth stage


class Upsert(NamedTuple):
    data: TrainingData
    indices: Indices  # of each batch row in `data`; `NO_MATCH` if it is not stored
    has_new_label: Mask  # which batch rows gave a row its first label
    is_changed: bool  # whether any stored row or value is different
    change: Change


def read_batch(
    data: TrainingData,
    frame: Frame,
    column_indices: Mapping[str, int],
    y: NDArray[np.float64],
    weight: NDArray[np.float64] | None = None,
    role_overrides: Mapping[str, Role] | None = None,
    frozen: Collection[str] = (),
) -> tuple[TrainingData, TrainingData]:
    """Return `data` with any new columns, and the frame's rows in the same storage types.

    Without `weight`, the batch's weights are NaN: a stored row keeps its weight; a new one gets 1.
    """
    weight = np.full(len(y), np.nan) if weight is None else weight
    pairs = parse_columns(
        frame,
        column_indices,
        np.nan_to_num(weight, nan=1),
        role_overrides or {},
        data.columns,
        len(data),
        frozen,
    )
    batch = TrainingData.from_columns((new for _, new in pairs.values()), data.target, y, weight)
    return data.replace_columns(stored for stored, _ in pairs.values()), batch


def upsert_rows(data: TrainingData, batch: TrainingData, equal_rows: EqualRows = "auto") -> Upsert:
    """Append the batch's new rows, and update each stored row from the batch row that matches it.

    A missing value, label or weight never replaces a stored one. Weight 0 deletes a row.
    """
    is_first = find_first_occurrences(batch)
    batch = batch.take(is_first)
    matches = match_rows(data, batch, equal_rows)
    is_new = matches == NO_MATCH
    check_table_size(len(data) + int(is_new.sum()), len(data.columns))
    merged_indices = np.where(is_new, len(data) + is_new.cumsum() - 1, matches)

    previous_y = np.append(data.y, np.nan)[matches]
    has_new_label = batch.is_labelled & np.isnan(previous_y)
    is_relabelled = batch.is_labelled & ~has_new_label
    is_relabelled &= ~np.isclose(batch.y, previous_y, rtol=DECIMAL_TOLERANCE, atol=0)
    changed_y = np.where(has_new_label | is_relabelled, batch.y, np.nan)
    merged, is_modified = _merge_rows(data, replace(batch, y=changed_y), matches)

    stored_rows = matches[~is_new]
    is_reweighted = merged.weight[stored_rows] != data.weight[stored_rows]
    is_deleted = merged.weight[stored_rows] == 0
    is_retained = find_useful_rows(merged)
    change = Change(
        n_rows=int((merged.is_labelled & is_retained).sum()),
        added=int((has_new_label & is_retained[merged_indices]).sum()),
        repeated=len(stored_rows) + len(is_first) - len(batch),
        relabelled=int(is_relabelled.sum()),
        modified=int(((is_modified | is_reweighted) & ~is_deleted).sum()),
        unlabelled=int((~batch.is_labelled & (batch.weight != 0)).sum()),
        forgotten=int(is_deleted.sum()),
        new_levels=_count_new_categories(data, batch),
    )
    has_appended_rows = is_retained[len(data) :].any()
    is_changed = any(
        [has_appended_rows, change.added, change.relabelled, change.modified, change.forgotten]
    )
    result = merged.take(is_retained)
    result = replace(result, is_base_current=data.is_base_current and not is_changed)
    if is_reweighted.any() or change.forgotten:  # the base model's kernels cannot be reused
        result = replace(result, kernel_row_count=0)

    # The results have an element for every batch row, including the duplicates.
    indices = np.full(len(is_first), NO_MATCH)
    indices[is_first] = np.where(is_retained, is_retained.cumsum() - 1, NO_MATCH)[merged_indices]
    is_newly_labelled = np.zeros(len(is_first), bool)
    is_newly_labelled[is_first] = has_new_label
    return Upsert(result, indices, is_newly_labelled, is_changed, change)


def find_useful_rows(data: TrainingData) -> Mask:
    """Return the labelled rows, and for each growth stage the latest unlabelled ones it can use."""
    grown = [name for name, column in data.columns.items() if column.stage and column.is_usable]
    is_useful = data.is_labelled
    is_candidate = ~data.is_labelled & data.has_value(grown)
    for stage in np.unique(data.row_stage[is_candidate]):
        rows = np.flatnonzero(is_candidate & (data.row_stage == stage))
        is_useful[rows[-MAX_UNLABELLED_ROWS:]] = True
    return is_useful & (data.weight > 0)


def _merge_rows(
    data: TrainingData, batch: TrainingData, matches: Indices
) -> tuple[TrainingData, Mask]:
    """Return the stored rows, updated, followed by the new rows; and a mask of the modified ones.

    The mask has an element for each matched batch row.
    """
    matched_rows = np.flatnonzero(matches != NO_MATCH)
    new_rows = np.flatnonzero(matches == NO_MATCH)
    stored_rows = matches[matched_rows]

    def merge_numbers(stored: NDArray[np.float64], new: NDArray[np.float64]) -> NDArray[np.float64]:
        merged = np.concatenate([stored, new[new_rows]])
        updates = new[matched_rows]
        merged[stored_rows] = np.where(np.isnan(updates), stored[stored_rows], updates)
        return merged

    columns = {}
    is_modified = np.zeros(len(matched_rows), bool)
    for name, column in data.columns.items():
        columns[name], is_different = _merge_column(
            column, batch.columns.get(name), matches, len(data)
        )
        is_modified |= is_different
    row_stage = np.concatenate([data.row_stage, batch.row_stage[new_rows]])
    row_stage[stored_rows[is_modified]] = batch.row_stage[matched_rows[is_modified]]
    base_proba = np.concatenate([data.base_proba, batch.base_proba[new_rows]])
    base_proba[stored_rows] = batch.base_proba[matched_rows]
    merged = replace(
        data,
        columns=columns,
        y=merge_numbers(data.y, batch.y),
        weight=np.nan_to_num(merge_numbers(data.weight, batch.weight), nan=1),
        row_stage=row_stage,
        base_proba=base_proba,
    )
    return merged, is_modified


def _merge_column(
    stored: StoredColumn, batch: StoredColumn | None, matches: Indices, stored_count: int
) -> tuple[StoredColumn, Mask]:
    """Return the merged column, and which of the matched batch rows changed a value."""
    matched_rows = np.flatnonzero(matches != NO_MATCH)
    new_rows = np.flatnonzero(matches == NO_MATCH)
    stored_rows = matches[matched_rows]
    is_different = np.zeros(len(matched_rows), bool)
    if stored.values is None:
        return stored, is_different
    # Indices into the concatenation of the stored values and the batch's.
    indices = np.concatenate([np.arange(stored_count), stored_count + new_rows])
    if batch is None:
        return stored.take(pa.array(indices, mask=indices >= stored_count)), is_different

    has_raw = stored.raw is not None or batch.raw is not None
    values = pa.concat_arrays([stored.values, batch.get_values()])
    raw = pa.concat_arrays([stored.get_raw(), batch.get_raw()]) if has_raw else None
    concatenated = replace(stored, values=values, raw=raw)
    if not len(matched_rows):
        return concatenated, is_different
    if has_raw or not stored.values.take(stored_rows).equals(batch.get_values().take(matched_rows)):
        codes = encode_jointly(stored, batch)
        batch_codes = codes[stored_count + matched_rows]
        is_different = (batch_codes != MISSING) & (batch_codes != codes[stored_rows])
        indices[stored_rows[is_different]] = stored_count + matched_rows[is_different]
    return concatenated.take(pa.array(indices)), is_different


def _count_new_categories(data: TrainingData, batch: TrainingData) -> dict[str, int]:
    counts = {}
    for name, column in batch.columns.items():
        is_categorical = column.spec.value_type == "category"
        if is_categorical and column.is_usable and data.has_value([name]).any():
            values = column.redact_pii().get_values().unique().drop_null()
            is_known = pc.or_(pc.is_in(values, data[name].unique()), pc.equal(values, REDACTED))
            counts[name] = len(values) - pc.sum(is_known, min_count=0).as_py()
    return {name: count for name, count in counts.items() if count}
