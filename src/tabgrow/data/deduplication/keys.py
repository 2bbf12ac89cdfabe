"""The key of a table with an "id" column: the ID, and the time if there is a "time" column."""

import numpy as np

from tabgrow.data.deduplication.comparison import (
    MISSING,
    NO_MATCH,
    Comparison,
    Indices,
    Mask,
    encode_jointly,
    make_no_matches,
    pair_keys,
)
from tabgrow.data.names import format_names
from tabgrow.data.roles.structure import MIN_UNIQUE_TIMES
from tabgrow.data.training_data import TrainingData


def list_key_columns(data: TrainingData) -> list[str]:
    if data.id_column is None:
        return []
    time = data.find_role_column("time")
    return [data.id_column] if time is None else [data.id_column, time]


def match_by_key(stored: TrainingData, batch: TrainingData) -> Indices:
    """Return the index of the stored row with each batch row's key, or `NO_MATCH`."""
    names = list_key_columns(stored)
    id_name, *time_names = names
    check_ids_present(batch, id_name)
    batch_names = [name for name in names if name in batch.columns]
    comparison = Comparison.from_data(stored, batch, batch_names)
    keys = comparison.compute_keys()
    stored_ids, batch_ids = comparison.compute_keys([0])
    is_single = np.bincount(stored_ids, minlength=batch_ids.max() + 1) <= 1
    if batch_names != names and (
        stored.columns[names[1]].spec.user_specified or not is_single[batch_ids].all()
    ):
        raise ValueError(
            f"The table is missing {format_names(time_names)}, which identifies a row together "
            f"with {id_name!r}. Add that column."
        )
    matches = pair_keys(*keys, make_no_matches(len(batch)))
    if duplicate_count := int(((matches == NO_MATCH) & np.isin(keys[1], keys[0])).sum()):
        raise _make_duplicate_error(batch_names, duplicate_count)
    if len(batch_names) == 2:  # the only row of an ID may gain a time, or be repeated without it
        candidates = pair_keys(stored_ids, batch_ids, matches)
        rows = np.flatnonzero((candidates != matches) & is_single[batch_ids])
        rows = rows[comparison.are_compatible(candidates[rows], rows)]
        matches[rows] = candidates[rows]
    elif not time_names:
        _check_no_undeclared_time(stored, batch, matches)
    return matches


def check_ids_present(batch: TrainingData, id_name: str) -> None:
    if id_name not in batch.columns:
        raise ValueError(
            f"The table is missing {id_name!r}, which identifies its rows. Add that column."
        )
    if len(rows := np.flatnonzero(~batch.has_value([id_name]))):
        raise ValueError(
            f'Column {id_name!r} has the role "id", but is empty in {len(rows):,} rows, first at '
            f"index {rows[0]}. Give every row an ID."
        )


def check_keys_unique(data: TrainingData) -> None:
    if names := list_key_columns(data):
        rows = data.select_columns(names).take(data.has_value(names[:1]))
        keys = _encode_table(rows, names).compute_keys()[0]
        if duplicate_count := len(keys) - len(np.unique(keys)):
            raise _make_duplicate_error(names, duplicate_count)


def find_first_occurrences(batch: TrainingData) -> Mask:
    """Return a mask without the rows that repeat another's ID, values, label and weight."""
    id_name = batch.id_column
    if id_name is None or len(batch[id_name].unique()) == len(batch):
        return np.ones(len(batch), bool)
    names = [name for name, column in batch.columns.items() if column.values is not None]
    comparison = _encode_table(batch, names)
    keys = comparison.add_labels(comparison.compute_keys())[0]
    rows = np.column_stack([keys, np.nan_to_num(batch.weight, nan=-1)])
    return np.isin(np.arange(len(batch)), np.unique(rows, axis=0, return_index=True)[1])


def _encode_table(data: TrainingData, names: list[str]) -> Comparison:
    """Return the comparison of `data` with an empty batch."""
    return Comparison.from_data(data, data.take(np.zeros(0, np.int64)), names)


def _make_duplicate_error(names: list[str], duplicate_count: int) -> ValueError:
    remedy = "Remove the outdated rows" if names[1:] else 'Give their date the role "time" (--time)'
    return ValueError(
        f"{' and '.join(map(repr, names))} must identify each row, but {duplicate_count:,} rows "
        f"repeat another's with other values. {remedy}, or if an entity has several rows, give "
        f'{names[0]!r} the role "group" instead of "id".'
    )


def _check_no_undeclared_time(stored: TrainingData, batch: TrainingData, matches: Indices) -> None:
    """The first few snapshots of a table have too few periods for the time to be inferred.

    A period is a date with few values, or any column that is constant in each table.
    """
    rows = np.flatnonzero(matches != NO_MATCH)
    for name, column in batch.columns.items():
        if column.spec.user_specified or not column.is_usable or column.spec.value_type == "text":
            continue
        count = len(stored[name].unique())
        is_constant = count == 1 == len(batch[name].unique()) and len(rows) > 1
        if not (is_constant or (column.spec.value_type == "date" and count < MIN_UNIQUE_TIMES)):
            continue
        codes = encode_jointly(stored.columns[name], column)
        before, after = codes[matches[rows]], codes[len(stored) + rows]
        is_changed = (before != after) & (before != MISSING) & (after != MISSING)
        if changed_count := int(is_changed.sum()):
            raise ValueError(
                f"{changed_count:,} rows have a known {stored.id_column!r} and another {name!r}, "
                f'as a later snapshot would. Give {name!r} the role "time" to keep the earlier '
                f'rows too, or the role "{column.spec.value_type}" to replace them.'
            )
