"""Split rows into folds without leakage: at random, by group, or forward in time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from tabgrow.backbones.duplicates import find_duplicate_groups
from tabgrow.backbones.protocol import Support
from tabgrow.data.schema import Schema
from tabgrow.predictors.groups import infer_groups
from tabgrow.utils.warning_filters import ignore_all_warnings

type Indices = NDArray[np.int64]

# Stratification takes one step per group, and more groups balance the classes without it.
MAX_STRATIFIED_GROUPS = 1000


class Fold(NamedTuple):
    train_indices: Indices
    test_indices: Indices


class SplitKeys(NamedTuple):
    """The values, each of shape (row,), that constrain the folds."""

    duplicate_indices: Indices  # the index of a row that must be in the same fold
    groups: Indices | None = None
    times: NDArray[np.floating] | None = None
    description: str = "at random"

    @property
    def has_duplicates(self) -> bool:
        return bool((self.duplicate_indices != np.arange(len(self.duplicate_indices))).any())

    def describe_folds(self, fold_count: int) -> str:
        suffix = ", duplicates together" if self.times is None and self.has_duplicates else ""
        return f"{fold_count} folds, {self.description}{suffix}"


def find_split_keys(
    schema: Schema, rows: Support, group_name: str | None, time_name: str | None, is_random: bool
) -> SplitKeys:
    """Return the keys of the named columns. Without names, use inferred groups, or else time."""
    group_feature = schema.find_role_feature("group")
    time_feature = schema.find_role_feature("time")
    # A duplicate may have been recorded under another group, so that feature is not compared.
    compared = [index for index in range(rows.x.shape[1]) if index != group_feature] or [0]
    duplicate_indices = find_duplicate_groups(rows.x[:, compared], rows.y).numpy()
    if is_random:
        return SplitKeys(duplicate_indices)

    _check_split_column(group_name, group_feature, rows)
    _check_split_column(time_name, time_feature, rows)
    detector = None
    if group_name or not time_name:
        detector = infer_groups(rows, [schema], group_feature)

    groups = times = None
    descriptions = []
    if time_feature is not None and (time_name or not (group_name or detector)):
        times = rows.x[:, time_feature].numpy()
        descriptions.append(f"forward in {schema.names[schema.source_indices[time_feature]]!r}")
    if detector is not None:
        groups = detector.assign_group_ids(rows.x).numpy()
        if group_feature is None:
            descriptions.append("by groups inferred from near-duplicate rows")
        else:
            descriptions.append(f"by {schema.names[schema.source_indices[group_feature]]!r}")
    if not descriptions:
        return SplitKeys(duplicate_indices)
    return SplitKeys(duplicate_indices, groups, times, " and ".join(descriptions))


def make_folds(keys: SplitKeys, strata: Indices | None, fold_count: int) -> list[Fold]:
    """Return up to `fold_count` folds. Unless they are split by time, they are stratified."""
    if fold_count < 2:
        raise ValueError(f"folds must be at least 2, not {fold_count}.")
    if keys.times is not None:
        times = np.nan_to_num(keys.times, nan=np.nanmin(keys.times))
        return _split_by_time(times, keys.groups, fold_count)
    return _split_shuffled(keys, strata, fold_count)


def _check_split_column(name: str | None, feature_index: int | None, rows: Support) -> None:
    if name is None:
        return
    if feature_index is None:
        raise ValueError(f"Column {name!r} is empty or constant, so it cannot define folds.")
    if missing_count := int(rows.x[:, feature_index].isnan().sum()):
        raise ValueError(
            f"Column {name!r} has {missing_count:,} missing values, so those rows cannot be "
            "assigned to a fold. Fill in the values, or remove the rows."
        )


def _split_shuffled(keys: SplitKeys, strata: Indices | None, fold_count: int) -> list[Fold]:
    row_count = len(keys.duplicate_indices)
    groups = keys.groups
    if keys.has_duplicates:
        groups = keys.duplicate_indices if groups is None else groups
        groups = _merge_linked_groups(groups, keys.duplicate_indices)
    group_count = row_count if groups is None else int(groups.max()) + 1
    if group_count < fold_count:
        unit = "distinct rows" if keys.groups is None else "groups"
        raise ValueError(f"folds is {fold_count}, but the table has only {group_count} {unit}.")
    if strata is not None and np.bincount(strata).max() < fold_count:
        strata = None

    if groups is None:
        splitter_class = KFold if strata is None else StratifiedKFold
    elif strata is None or group_count > MAX_STRATIFIED_GROUPS:
        splitter_class = GroupKFold
    else:
        splitter_class = StratifiedGroupKFold
    with ignore_all_warnings():  # a class may have fewer rows than there are folds
        splitter = splitter_class(fold_count, shuffle=True, random_state=0)
        splits = splitter.split(np.arange(row_count), strata, groups)
        return [Fold(train, test) for train, test in splits if len(test)]


def _merge_linked_groups(groups: Indices, duplicate_indices: Indices) -> Indices:
    """Merge the groups that contain duplicates of one row, and renumber all from 0."""
    group_count = int(groups.max()) + 1
    edges = (groups, groups[duplicate_indices])
    graph = coo_array((np.ones(len(groups)), edges), (group_count, group_count))
    _, components = connected_components(graph, directed=False)
    return np.unique(components[groups], return_inverse=True)[1]


def _split_by_time(
    times: NDArray[np.floating], groups: Indices | None, fold_count: int
) -> list[Fold]:
    """Return expanding-window folds. Rows with equal times are in the same period."""
    levels = np.arange(1, fold_count + 1) / (fold_count + 1)
    starts = np.quantile(times, levels, method="higher")
    periods = np.searchsorted(np.unique(starts[starts > times.min()]), times, side="right")
    folds = []
    for period in range(1, periods.max() + 1):
        test_indices = np.flatnonzero(periods == period)
        is_train = periods < period
        if groups is not None:
            is_train &= ~np.isin(groups, groups[test_indices])
        if is_train.any():
            folds.append(Fold(np.flatnonzero(is_train), test_indices))
    if not folds:
        raise ValueError(
            "The rows cannot be split by time: no period has earlier rows outside of its own "
            "groups. Split by group only, or at random."
        )
    return folds
