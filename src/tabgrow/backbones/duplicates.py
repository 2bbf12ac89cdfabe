"""Detect duplicate rows, and merge them into row weights."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Duplicates count as independent observations if shuffled columns give this fraction as many,
MIN_CHANCE_FRACTION = 0.75
# or if this fraction of the duplicated rows have a duplicate with a different label.
MIN_CONFLICT_FRACTION = 1 / 3


def merge_duplicate_rows(
    x: NDArray[np.float32], y: NDArray[np.generic], weight: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return one index per unique (row, label), and the total weight of its duplicates.

    The order depends only on the values. So a weight of 2 equals a duplicate row, and shuffling a
    table changes nothing.
    """
    values = np.column_stack([x, y.astype(np.float32)]) + np.float32(0)  # -0.0 becomes 0.0
    values = np.ascontiguousarray(np.where(np.isnan(values), np.float32("nan"), values))
    row_bytes = values.view(np.dtype((np.void, values.shape[1] * values.itemsize)))[:, 0]
    _, first_indices, groups = np.unique(row_bytes, return_index=True, return_inverse=True)
    return first_indices, np.bincount(groups, weight).astype(np.float64)


def hash_rows(x: Tensor) -> Tensor:
    """Return a hash (row,). Integer arithmetic gives equal rows equal hashes in any batch."""
    canonical = x.detach().float().nan_to_num(nan=3e38) + 0  # -0.0 becomes 0.0
    bits = canonical.contiguous().view(torch.int32).long()
    column_numbers = torch.arange(1, x.shape[1] + 1, device=x.device)
    mixed = (bits + column_numbers * 0x1E3779B97F4A7C15) * 0x3F58476D1CE4E5B9
    return ((mixed ^ (mixed >> 31)) * 0x14D049BB133111EB).sum(1)


def find_duplicate_groups(x: Tensor, y: Tensor) -> Tensor:
    """Return, for each row, the first index of the group that a split must keep together.

    Duplicates on both sides of a split would reward memorization. But if a table has few possible
    rows, duplicates are independent observations that recur in future data, and are not grouped.
    """
    groups = _label_unique_rows(x)
    indices = torch.arange(len(x), device=x.device)
    group_sizes = groups.bincount()[groups]
    duplicated_count = (group_sizes > 1).sum()
    if not duplicated_count:
        return indices

    labeled_groups = _label_unique_rows(torch.column_stack([x, y.to(x.dtype)]))
    labeled_counts = labeled_groups.bincount()
    conflict_count = (labeled_counts[labeled_groups] < group_sizes).sum()
    redundant_count = len(x) - int(groups.max()) - 1
    chance_count = len(x) - len(hash_rows(shuffle_columns(x)).unique())
    if (
        chance_count >= MIN_CHANCE_FRACTION * redundant_count
        or conflict_count >= MIN_CONFLICT_FRACTION * duplicated_count
    ):
        # If such a table was concatenated with itself, all counts have a common divisor.
        repeat_count = int(np.gcd.reduce(labeled_counts.cpu().numpy()))
        order = labeled_groups.argsort(stable=True)
        groups = torch.empty_like(groups).scatter_(0, order, indices // repeat_count)
    first_indices = torch.zeros_like(groups)
    first_indices.scatter_reduce_(0, groups, indices, "amin", include_self=False)
    return first_indices[groups]


def shuffle_columns(x: Tensor) -> Tensor:
    """Permute each column separately, so that rows of the result are equal only by chance."""
    generator = torch.Generator().manual_seed(0)
    n_rows = len(x)
    order = torch.randperm(n_rows, generator=generator)
    offsets = torch.randint(n_rows, x.shape[1:], generator=generator)
    indices = order[(torch.arange(n_rows)[:, None] + offsets) % n_rows]
    return x.gather(0, indices.to(x.device))


def _label_unique_rows(x: Tensor) -> Tensor:
    return hash_rows(x).unique(return_inverse=True)[1]
