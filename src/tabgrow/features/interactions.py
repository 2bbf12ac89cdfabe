"""Interaction features: differences, ratios, products and sums of pairs of numeric features.

A model that transforms or splits one feature at a time cannot represent the difference between two
nearly equal amounts.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DIFFERENCE, RATIO, PRODUCT, SUM = range(4)  # model files store these values

MAX_IMPORTANT_FEATURES = 9  # all of whose pairs are candidates
MAX_CORRELATED_PAIRS = 100
MAX_CORRELATED_FEATURES = 400
CORRELATION_SAMPLE_ROWS = 1000
MAX_ABSOLUTE_VALUE = 1e9


class Interactions(NamedTuple):
    left_indices: Tensor  # (interaction,) the column of each minuend or numerator
    right_indices: Tensor  # (interaction,)
    operators: Tensor  # (interaction,)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the values (row, interaction), which are NaN where they are undefined."""
        columns = x.T.contiguous()
        values = []
        for left, right, operator in zip(*(field.tolist() for field in self), strict=True):
            values.append(_OPERATIONS[operator](columns[left], columns[right]))
        return torch.stack(values).clamp_(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE).T

    def take(self, indices: Tensor) -> Interactions:
        return Interactions(*(field[indices] for field in self))


_OPERATIONS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    DIFFERENCE: torch.sub,
    RATIO: lambda left, right: left / right.clamp(min=0),
    PRODUCT: torch.mul,
    SUM: torch.add,
}


def list_interactions(x: NDArray[np.float32], feature_indices: list[int]) -> Interactions | None:
    """Return the candidates among the continuous `feature_indices`, by descending importance.

    The rows of `x` must be shuffled.
    """
    important_pairs = list(combinations(feature_indices[:MAX_IMPORTANT_FEATURES], 2))
    if not important_pairs:
        return None
    correlated_pairs = _find_correlated_pairs(x, feature_indices[:MAX_CORRELATED_FEATURES])
    minimums = np.fmin.reduce(x, 0)
    candidates = []
    for pair in dict.fromkeys(important_pairs + correlated_pairs):
        # A ratio is discontinuous where its denominator changes sign, so the feature with the lower
        # minimum is the numerator.
        left, right = sorted(pair, key=minimums.__getitem__)
        operators = [DIFFERENCE, RATIO] if minimums[right] >= 0 else [DIFFERENCE]
        if pair in important_pairs:
            operators += [PRODUCT, SUM]
        candidates += [(left, right, operator) for operator in operators]
    return Interactions(*torch.tensor(candidates).T)


def _find_correlated_pairs(
    x: NDArray[np.float32], feature_indices: list[int]
) -> list[tuple[int, int]]:
    """Return the pairs with the highest Spearman correlation."""
    values = x[:CORRELATION_SAMPLE_ROWS, feature_indices].T
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in values])
    is_present = ~np.isnan(values)
    mean_ranks = (ranks * is_present).sum(1) / is_present.sum(1).clip(min=1)
    centered = (ranks - mean_ranks[:, None]) * is_present
    # PyTorch's product respects `n_jobs`, and NumPy's does not.
    normalized = torch.nn.functional.normalize(torch.as_tensor(centered))
    left, right = torch.triu_indices(len(values), len(values), 1)
    correlations = (normalized @ normalized.T)[left, right]
    top_pairs = correlations.argsort(descending=True, stable=True)[:MAX_CORRELATED_PAIRS]
    pairs = zip(left[top_pairs].tolist(), right[top_pairs].tolist(), strict=True)
    return [(feature_indices[first], feature_indices[second]) for first, second in pairs]
