"""Random samples of rows in which every class is represented.

Each function samples from `pool`, a tensor of row indices into `table`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.tasks.protocol import Task
from tabgrow.utils.arrays import count_previous_occurrences

BALANCING_EXPONENT = 0.7  # 0 preserves the class fractions, and 1 equalizes them
MIN_ROWS_PER_CLASS = 5  # in a stratified sample


class ContextSelection(NamedTuple):
    """The rows of one context."""

    row_indices: Tensor  # (row,) into the table
    weight: Tensor  # (row,)
    logit_shift: Tensor  # (class or 1,) corrects the change in class priors that sampling caused

    @classmethod
    def from_indices(cls, table: Support, row_indices: Tensor) -> ContextSelection:
        """Return the selection of these rows with their own weights, and no prior correction."""
        return cls(row_indices, table.weight[row_indices], table.weight.new_zeros(1))

    def correct_output(self, output: Tensor, task: Task[Any]) -> Tensor:
        """Convert a backbone's logits to prior-corrected log probabilities; keep quantiles."""
        return task.normalize_outputs(output + self.logit_shift)

    def make_support(self, table: Support) -> Support:
        indices = self.row_indices
        if len(indices) == len(table.y) and (indices.diff() == 1).all():
            return replace(table, weight=self.weight)  # avoids a copy of the whole table
        return replace(table, x=table.x[indices], y=table.y[indices], weight=self.weight)


def shuffle_indices(indices: Tensor, generator: Generator) -> Tensor:
    return indices[torch.randperm(len(indices), generator=generator).to(indices.device)]


def rank_within_class(y: Tensor) -> Tensor:
    """Return, for each row, the number of earlier rows with the same class."""
    return torch.as_tensor(count_previous_occurrences(y.cpu().numpy()), device=y.device)


def sample_stratified_indices(
    table: Support, pool: Tensor, size: int, generator: Generator
) -> Tensor:
    """Return about `size` indices with the pool's class fractions, and a few of every class."""
    pool = shuffle_indices(pool, generator)
    strata = table.strata[pool]
    quotas = (strata.bincount() * (size / len(pool))).clamp(min=MIN_ROWS_PER_CLASS)
    return pool[rank_within_class(strata) < quotas[strata]]


def sample_bootstrap_context(
    table: Support, pool: Tensor, size: int, generator: Generator
) -> ContextSelection:
    """Sample with replacement, in proportion to weight. A row's count becomes its weight."""
    positions = torch.multinomial(
        table.weight[pool].cpu(), min(size, len(pool)), replacement=True, generator=generator
    )
    row_indices, counts = pool[positions.to(pool.device)].unique(return_counts=True)
    return _make_corrected_selection(table, pool, row_indices, counts.float(), generator)


def sample_uniform_context(
    table: Support, pool: Tensor, size: int, generator: Generator
) -> ContextSelection:
    """Sample uniformly without replacement."""
    row_indices = shuffle_indices(pool, generator)[:size]
    return _make_corrected_selection(table, pool, row_indices, table.weight[row_indices], generator)


def sample_balanced_context(
    table: Support, pool: Tensor, size: int, generator: Generator
) -> ContextSelection:
    """Sample without replacement, favouring rare classes, whose rows are the most informative."""
    strata = table.strata[pool].cpu()
    sampling_weight = strata.bincount()[strata] ** -BALANCING_EXPONENT
    positions = torch.multinomial(sampling_weight, min(size, len(pool)), generator=generator)
    row_indices = pool[positions.to(pool.device)]
    return _make_corrected_selection(table, pool, row_indices, table.weight[row_indices], generator)


def _make_corrected_selection(
    table: Support, pool: Tensor, row_indices: Tensor, weight: Tensor, generator: Generator
) -> ContextSelection:
    """Add one row of each class that the sample is missing, and compute the prior correction."""
    is_class_missing = _sum_weight_by_class(table, row_indices, weight) == 0
    if is_class_missing.any():
        candidates = shuffle_indices(pool[is_class_missing[table.strata[pool]]], generator)
        fallback_indices = candidates[rank_within_class(table.strata[candidates]) == 0]
        row_indices = torch.cat([row_indices, fallback_indices])
        weight = torch.cat([weight, weight.min().expand(len(fallback_indices))])
    pool_weight = _sum_weight_by_class(table, pool, table.weight[pool])
    sample_weight = _sum_weight_by_class(table, row_indices, weight)
    prior_ratios = (pool_weight / pool_weight.sum()) / (sample_weight / sample_weight.sum())
    # The ratio is NaN for a class that the pool is missing too.
    return ContextSelection(row_indices, weight, prior_ratios.nan_to_num(1.0).log())


def _sum_weight_by_class(table: Support, row_indices: Tensor, weight: Tensor) -> Tensor:
    return replace(table, y=table.y[row_indices], weight=weight).weight_per_class
