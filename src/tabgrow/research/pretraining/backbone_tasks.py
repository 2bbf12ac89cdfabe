"""Sample the backbone's pretraining tasks: synthetic tables split into a support and queries."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.duplicates import merge_duplicate_rows
from tabgrow.backbones.gaussian_process.inference import MAX_EXACT_ROWS
from tabgrow.backbones.protocol import Support
from tabgrow.data.targets import RegressionTarget
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    standardize_columns,
)
from tabgrow.research.pretraining.prior.structured_tables import sample_structured_table
from tabgrow.research.pretraining.prior.tables import Table, sample_table

QUERY_COUNT = 256
LARGE_TASK_QUERY_COUNT = 1500
ADDED_COLUMNS_PROBABILITY = 0.08


class BackboneTask(NamedTuple):
    support: Support
    query_x: Tensor
    query_y: Tensor
    query_weight: Tensor


def sample_backbone_task(
    rng: Generator, row_count: int, device: torch.device, structure_names: Collection[str] = ()
) -> BackboneTask:
    """Return a task with the named structures, or else with identically distributed rows.

    If `row_count` is at most `MAX_EXACT_ROWS`, a wide or tiny support may replace that size.
    """
    row_count, query_count, column_count = _sample_shape(rng, row_count)
    class_count = _sample_class_count(rng, row_count)
    has_heavy_tails = "heavy_tails" in structure_names
    if structure_names:
        # Regression is more frequent among forecasts and repeated measurements than elsewhere.
        if has_heavy_tails or rng.random() < 0.25:
            class_count = 0
        table = sample_structured_table(
            rng, row_count, query_count, min(column_count, 64), class_count, structure_names
        )
    else:
        table = _sample_shuffled_table(rng, row_count + query_count, column_count, class_count)

    x = table.x.astype(np.float32)
    y = table.y
    if has_heavy_tails:  # as in `fit`, the target transform is fitted to the support only
        target, _ = RegressionTarget.fit(None, y[:row_count], np.ones(row_count))
        y = target.encode(y)
    if x.shape[1] > 1 and rng.random() < ADDED_COLUMNS_PROBABILITY:
        # As after `grow`, the older rows have no values in some columns.
        added_columns = rng.permutation(x.shape[1])[: rng.integers(1, x.shape[1])]
        old_row_count = round(row_count * rng.uniform(0.2, 0.93))
        x[:old_row_count, added_columns] = np.nan
    weight = _sample_row_weights(rng, y, class_count)
    row_indices, support_weight = merge_duplicate_rows(
        x[:row_count], y[:row_count], weight[:row_count]
    )

    features = torch.tensor(x, device=device)
    labels = torch.tensor(y, dtype=torch.long if class_count else torch.float32, device=device)
    support = Support(
        features[row_indices],
        labels[row_indices],
        torch.tensor(support_weight, dtype=torch.float32, device=device),
        torch.tensor(table.categorical, device=device),
        class_count,
    )
    query_weight = torch.tensor(weight[row_count:], dtype=torch.float32, device=device)
    return BackboneTask(support, features[row_count:], labels[row_count:], query_weight)


def _sample_shape(rng: Generator, row_count: int) -> tuple[int, int, int]:
    """Return the numbers of support rows, queries and columns."""
    column_count = sample_log_integer(rng, 3, 64)
    selector = rng.random()
    if row_count > MAX_EXACT_ROWS:
        return row_count, LARGE_TASK_QUERY_COUNT, sample_log_integer(rng, 5, 90)
    if selector < 0.06:  # very wide
        row_count = sample_log_integer(rng, 30, 200)
        column_count = sample_log_integer(rng, 100, 1500)
    elif selector < 0.11:  # wide
        row_count = min(row_count, 900)
        column_count = sample_log_integer(rng, 64, 300)
    elif selector < 0.17:  # tiny
        row_count = sample_log_integer(rng, 6, 64)
        column_count = sample_log_integer(rng, 1, 32)
    return row_count, QUERY_COUNT, column_count


def _sample_class_count(rng: Generator, row_count: int) -> int:
    """Return the number of classes, which is 0 for regression."""
    candidates = [0, 2, sample_log_integer(rng, 3, 10), sample_log_integer(rng, 11, 60)]
    class_count = int(rng.choice(candidates, p=[0.2, 0.48, 0.27, 0.05]))
    return min(class_count, max(2, row_count // 4))


def _sample_row_weights(rng: Generator, y: Array, class_count: int) -> Array:
    """Return unit weights, or in 6% of the tasks log-normal weights for each class or row."""
    if rng.random() >= 0.06:
        return np.ones(len(y))
    is_per_class = class_count > 0 and rng.random() < 0.5
    weights = rng.lognormal(0, 0.8, len(y))
    return weights[y.astype(int)] if is_per_class else weights


def _sample_shuffled_table(
    rng: Generator, row_count: int, column_count: int, class_count: int
) -> Table:
    """Return shuffled rows. They may be one region of a larger table, as in a routed partition."""
    is_partition = column_count <= 64 and row_count <= MAX_EXACT_ROWS and rng.random() < 0.15
    table = sample_table(rng, row_count * (4 if is_partition else 1), column_count, class_count)
    row_indices = _sort_by_distance(rng, table.x) if is_partition else np.arange(row_count)
    row_indices = rng.permutation(row_indices[:row_count])
    return Table(table.x[row_indices], table.y[row_indices], table.categorical)


def _sort_by_distance(rng: Generator, x: Array) -> NDArray[np.int64]:
    """Return the row indices by distance from row 0, on ranks with random column weights."""
    ranks = standardize_columns(np.nan_to_num(x).argsort(0).argsort(0).astype(float))
    column_weights = rng.exponential(size=x.shape[1]) ** 2
    return (np.square(ranks - ranks[0]) @ column_weights).argsort()
