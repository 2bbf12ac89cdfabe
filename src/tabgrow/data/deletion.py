"""Find the stored rows that a request to `forget` identifies."""

from collections.abc import Collection
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow.compute as pc

from tabgrow.data import exclusions
from tabgrow.data.deduplication.coincidence import compute_evidence
from tabgrow.data.deduplication.comparison import (
    MISSING,
    NO_MATCH,
    Codes,
    Comparison,
    Indices,
    Mask,
    list_comparable_columns,
    make_no_matches,
)
from tabgrow.data.deduplication.keys import check_ids_present
from tabgrow.data.names import format_names
from tabgrow.data.roles.identifiers import is_entity_name
from tabgrow.data.training_data import TrainingData
from tabgrow.utils.diagnostics import emit_warning

# Equal rows are duplicates of one record if so few are expected from their rarest values.
MAX_EXPECTED_DUPLICATES = 0.01
RAREST_VALUE_COUNT = 3
GROUP_HINT = 'To forget all rows of an entity, give its column the role "group" in `update`.'


class Selection(NamedTuple):
    is_selected: Mask  # (stored row,)
    is_found: Mask  # (request row,)


def select_rows(
    stored: TrainingData, request: TrainingData, required: Collection[str]
) -> Selection:
    """Find rows by their ID, else by their values, else by their group.

    A request that has the `required` columns describes whole rows.
    """
    absent = [name for name in required if name not in request.columns]
    if stored.id_column is not None and stored.id_column in request.columns:
        return _select_by_id(stored, request, stored.id_column, absent)

    identifiers = [name for name in request.columns if _identifies_rows(stored, name)]
    group = _find_group_column(stored, request)
    if not absent and (group is None or {*request.columns} - {group}):
        selection = _select_by_values(stored, request)
        _warn_of_shared_ids(stored, identifiers, selection.is_selected)
        return selection
    if hashed := [name for name in identifiers if stored.has_value([name]).any()]:
        has_identifier = request.has_value(hashed)
        selection = _select_by_values(stored, request.take(has_identifier), is_partial=True)
        is_found = np.zeros(len(request), bool)
        is_found[has_identifier] = selection.is_found
        return Selection(selection.is_selected, is_found)
    if identifiers:
        raise ValueError(
            f"The model does not hold the values of {format_names(identifiers)}, so it cannot "
            f"find rows by them. Add the columns {format_names(absent)}, or give that column the "
            'role "id" in `fit`.'
        )
    if group is None:
        raise ValueError(
            f"Rows are matched by their values, but the table is missing {format_names(absent)}. "
            'Add those columns, or fit with the role "id" or "group" for a column to find rows by.'
        )
    _check_no_finer_key(stored, request, group, absent)
    return _select_entities(stored, request, group)


def _select_by_id(
    stored: TrainingData, request: TrainingData, id_name: str, absent: list[str]
) -> Selection:
    """Rows that were stored before the table had an ID are matched by their values."""
    check_ids_present(request, id_name)
    selection = _select_entities(stored, request, id_name)
    has_id = stored.has_value([id_name])
    if has_id.all() or selection.is_found.all():
        return selection
    if absent:
        raise ValueError(
            f"{(~has_id).sum():,} rows were stored without {id_name!r}, so an unknown ID may be "
            f"one of them. Add the columns {format_names(absent)} to find them by their values."
        )
    by_values = _select_by_values(stored.take(~has_id), request.take(~selection.is_found))
    selection.is_selected[~has_id] = by_values.is_selected
    selection.is_found[~selection.is_found] = by_values.is_found
    return selection


def _check_no_finer_key(
    stored: TrainingData, request: TrainingData, group: str, absent: list[str]
) -> None:
    """Raise an error if the request has a column that may identify single rows of a group."""
    group_count = len(stored[group].unique())
    for name, column in request.columns.items():
        is_categorical = column.spec.value_type == "category"
        may_be_key = is_categorical or is_entity_name(name, require_id_name=False)
        if may_be_key and column.is_usable and len(stored[name].unique()) > group_count:
            raise ValueError(
                f"{name!r} has more values than the group {group!r}, so it is unclear whether to "
                f"delete whole groups. Pass only {group!r} for that, or add {format_names(absent)}."
            )


def _identifies_rows(stored: TrainingData, name: str) -> bool:
    column = stored.columns[name]
    if column.exclusion in (exclusions.IDENTIFIER, exclusions.PII):
        return True
    return column.spec.value_type == "id" and not column.exclusion


def _warn_of_shared_ids(stored: TrainingData, names: list[str], is_selected: Mask) -> None:
    """An inferred ID may be a counter that restarts, so its other rows are not deleted."""
    for name in (name for name in names if stored.has_value([name]).any()):
        is_shared = pc.is_in(
            stored[name].filter(~is_selected), stored[name].filter(is_selected).drop_null()
        )
        if count := pc.sum(is_shared).as_py():
            emit_warning(
                f"The model keeps {count:,} other rows with the same {name!r} as a forgotten row. "
                + GROUP_HINT
            )


def _find_group_column(stored: TrainingData, request: TrainingData) -> str | None:
    candidates = [stored.find_role_column("group")]
    candidates += [
        name
        for name, column in stored.columns.items()
        if column.exclusion == exclusions.GROUP_IDENTIFIER
    ]
    return next((name for name in candidates if name in request.columns), None)


def _select_entities(stored: TrainingData, request: TrainingData, name: str) -> Selection:
    """Select all rows of each ID or group, or only the row at a time that the request gives."""
    time = stored.find_role_column("time")
    names = [name, time] if time in request.columns else [name]
    comparison = Comparison.from_data(stored, request, names)
    has_entity = comparison.batch[0] != MISSING
    has_time = comparison.batch[-1] != MISSING
    is_selected = np.zeros(len(stored), bool)
    is_found = np.zeros(len(request), bool)
    for rows, columns in [(has_entity & has_time, None), (has_entity & ~has_time, [0])]:
        stored_keys, request_keys = comparison.compute_keys(columns)
        is_selected |= np.isin(stored_keys, request_keys[rows])
        is_found |= rows & np.isin(request_keys, stored_keys)
    return Selection(is_selected, is_found)


def _select_by_values(
    stored: TrainingData, request: TrainingData, is_partial: bool = False
) -> Selection:
    """Select one equal row for each requested row, and the other duplicates of the same record."""
    names = list_comparable_columns(stored, request)
    if not names:
        return Selection(np.zeros(len(stored), bool), np.zeros(len(request), bool))
    # A column that is empty on one side only still distinguishes rows.
    names += [
        name
        for name, column in request.columns.items()
        if name not in names and column.is_usable and not column.stage
        if column.spec.value_type != "id" and stored.has_value([name]).any()
    ]
    comparison = Comparison.from_data(stored, request, names)
    stored_keys, request_keys = keys = comparison.compute_keys()
    equal = comparison.pair_equal_rows(keys, make_no_matches(len(request)))
    is_found = np.isin(request_keys, stored_keys)
    matches = np.where(is_found, equal, comparison.pair_compatible_rows(equal))
    if (matches != equal).any():
        all_rows = np.ones(len(request), bool)
        is_specific = compute_evidence(comparison, keys, matches, all_rows).is_specific
        matches = np.where(is_found | is_specific, matches, NO_MATCH)
    is_selected = np.zeros(len(stored), bool)
    is_selected[matches[matches != NO_MATCH]] = True
    is_found |= matches != NO_MATCH

    remaining_keys = np.intersect1d(stored_keys[is_selected], stored_keys[~is_selected])
    if not len(remaining_keys):
        return Selection(is_selected, is_found)
    rows = np.flatnonzero(np.isin(stored_keys, remaining_keys))
    _check_indistinguishable(stored, names, stored_keys, rows)
    is_duplicate = _find_duplicate_records(comparison, stored_keys, rows) | is_partial
    is_selected[rows[is_duplicate]] = True
    others = rows[~is_duplicate]
    other_keys = stored_keys[others]
    is_ambiguous = np.isin(request_keys, other_keys)
    has_wrong_label = is_ambiguous & comparison.has_label_conflict(matches)
    has_mixed_labels = _has_multiple_codes(other_keys, comparison.stored_labels[others])
    is_requested_unlabelled = np.isin(other_keys, request_keys[is_ambiguous & ~request.is_labelled])
    if has_wrong_label.any() or (has_mixed_labels & is_requested_unlabelled).any():
        _raise_ambiguous(names, "the label", "Pass the labels of the rows to forget as y.")
    if len(others):
        emit_warning(
            f"The model keeps {(~is_selected[others]).sum():,} other rows that equal the forgotten "
            'ones in every column. Give a column the role "id" to distinguish such rows.'
        )
    return Selection(is_selected, is_found)


def _check_indistinguishable(
    stored: TrainingData, compared: list[str], keys: Codes, rows: Indices
) -> None:
    """Raise an error if equal `rows` differ in a column that the request omits."""
    names = [
        name
        for name, column in stored.columns.items()
        if name not in compared and column.values is not None
    ]
    subset = stored.select_columns(names).take(rows)
    codes = Comparison.from_data(subset, subset.take(rows[:0]), names).stored
    differing = [
        name
        for name, row in zip(names, codes, strict=True)
        if _has_multiple_codes(keys[rows], row).any()
    ]
    if differing:
        _raise_ambiguous(compared, format_names(differing), f"Add those columns. {GROUP_HINT}")


def _find_duplicate_records(comparison: Comparison, keys: Codes, rows: Indices) -> Mask:
    """Return which of the equal `rows` share a label, and values too rare to recur by chance."""
    row_count = len(keys)
    frequencies = [(np.bincount(codes)[codes[rows]] - 1) / row_count for codes in comparison.stored]
    expected = row_count * np.sort(frequencies, axis=0)[:RAREST_VALUE_COUNT].prod(0)
    has_conflict = _has_multiple_codes(keys[rows], comparison.stored_labels[rows])
    return (expected <= MAX_EXPECTED_DUPLICATES) & ~has_conflict


def _has_multiple_codes(keys: Codes, codes: Codes) -> Mask:
    """Return, for each row, whether the rows with its key have more than one code."""
    distinct_keys = np.unique(np.column_stack([keys, codes]), axis=0)[:, 0]
    return np.bincount(distinct_keys)[keys] > 1


def _raise_ambiguous(compared: list[str], difference: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"Several of the model's rows equal a row to forget in {format_names(compared)}, and "
        f"differ in {difference}. Nothing was deleted. {remedy}"
    )
