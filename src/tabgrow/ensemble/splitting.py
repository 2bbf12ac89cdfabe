"""Split rows into training and validation sets, or into folds."""

import torch
from torch import Generator, Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.sampling import shuffle_indices

# A split by groups needs enough groups, and matters only if enough rows share their features.
MIN_FEATURE_GROUPS = 100
MAX_GROUPS_PER_ROW = 0.98


def assign_folds(group_ids: Tensor, fold_count: int) -> Tensor:
    """Return each row's fold. Groups go to the folds in rotation, in the order of their IDs."""
    return group_ids.unique(return_inverse=True)[1] % fold_count


def split_stratified(
    table: Support, row_indices: Tensor, validation_fraction: float, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Split `row_indices` into training and validation indices.

    If `validation_fraction` is at most 0.5, every class has a training row.
    """
    indices = shuffle_indices(row_indices, generator)
    indices = indices[table.strata[indices].argsort(stable=True)]
    strata = table.strata[indices]
    # Systematic sampling: equally spaced rows from a random offset give each class exactly its
    # fraction in expectation.
    offset = float(torch.rand((), generator=generator))
    positions = torch.arange(len(indices) + 1, dtype=torch.float64, device=indices.device)
    is_validation = (positions * validation_fraction + offset).floor().diff() > 0
    is_validation &= strata.bincount()[strata] > 1
    return indices[~is_validation], indices[is_validation]


def split_by_feature_groups(
    table: Support, validation_fraction: float, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Like `split_stratified`, but rows that differ only in their label stay on the same side.

    Otherwise each would be predicted from a row with equal features and another label. `table` must
    be deduplicated, which makes such rows adjacent.
    """
    _, group_ids, group_sizes = hash_rows(table.x).unique_consecutive(
        return_inverse=True, return_counts=True
    )
    all_indices = torch.arange(len(group_ids), device=group_ids.device)
    if not MIN_FEATURE_GROUPS <= len(group_sizes) < MAX_GROUPS_PER_ROW * len(group_ids):
        return split_stratified(table, all_indices, validation_fraction, generator)
    first_indices = group_sizes.cumsum(0) - group_sizes
    _, sampled_indices = split_stratified(table, first_indices, validation_fraction, generator)
    is_validation = torch.isin(group_ids, group_ids[sampled_indices])
    # A group returns to the training set if one of its classes would otherwise be missing there.
    has_missing_class = ~torch.isin(table.strata, table.strata[~is_validation])
    is_validation &= ~torch.isin(group_ids, group_ids[has_missing_class])
    return shuffle_indices(all_indices[~is_validation], generator), all_indices[is_validation]


def split_by_time(
    table: Support, time_feature: int, validation_fraction: float
) -> tuple[Tensor, Tensor] | None:
    """Return training and validation indices, of which the latter are the latest rows.

    Rows of one time stay together. Return None if that gives under half or over twice the fraction,
    or if the training rows would be missing a class.
    """
    times = table.x[:, time_feature].nan_to_num(-torch.inf)
    first_time = times.sort().values[-1 - int(validation_fraction * len(times))]
    is_validation = times >= first_time
    if is_validation.float().mean() > 2 * validation_fraction:
        is_validation = times > first_time
    has_enough_rows = is_validation.float().mean() >= validation_fraction / 2
    if not has_enough_rows or not torch.isin(table.strata, table.strata[~is_validation]).all():
        return None
    return (~is_validation).nonzero()[:, 0], is_validation.nonzero()[:, 0]
