"""Permutation importance, measured by the change in the predictions, which needs no labels.

The rows of `x` must be in random order. `source_indices` (feature,) has the column that each
feature comes from, or -1 for a feature that is never permuted.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Maps features to probabilities (row, class), or to means (row, 1).
type PredictFunction = Callable[[Tensor], Tensor]

MAX_IMPORTANCE_COLUMNS = 100
MAX_PREDICTED_ROWS = 8000  # summed over the columns
MIN_ROWS_PER_COLUMN = 32
MAX_ROWS_PER_COLUMN = 500
SCREENING_ROWS = 24
SCREENING_REDUCTION = 5  # the factor by which a round of screening reduces the columns
MAX_BLOCK_ELEMENTS = 2**22


def compute_permutation_importance(
    predict: PredictFunction, x: Tensor, source_indices: Tensor
) -> dict[int, float]:
    """Return the mean change in the prediction between two permutations of each column.

    The keys are column indices, by descending importance. For a wide table they are only those
    that `select_important_columns` returns.
    """
    column_indices = select_important_columns(predict, x, source_indices)
    row_count = MAX_PREDICTED_ROWS // (2 * max(1, len(column_indices)))
    row_count = max(MIN_ROWS_PER_COLUMN, min(MAX_ROWS_PER_COLUMN, row_count))
    masks = source_indices == column_indices[:, None]
    importances = _measure_permutation_effects(predict, x[:row_count], masks)
    order = importances.argsort(descending=True, stable=True)
    return dict(zip(column_indices[order].tolist(), importances[order].tolist(), strict=True))


def select_important_columns(predict: PredictFunction, x: Tensor, source_indices: Tensor) -> Tensor:
    """Return up to `MAX_IMPORTANCE_COLUMNS` column indices, by permuting columns in groups."""
    column_indices = source_indices[source_indices >= 0].unique()
    while len(column_indices) > MAX_IMPORTANCE_COLUMNS:
        groups = column_indices.tensor_split(MAX_IMPORTANCE_COLUMNS)
        masks = torch.stack([torch.isin(source_indices, group) for group in groups])
        effects = _measure_permutation_effects(predict, x[:SCREENING_ROWS], masks)
        order = effects.argsort(descending=True, stable=True)
        retained_count = max(MAX_IMPORTANCE_COLUMNS, len(column_indices) // SCREENING_REDUCTION)
        column_indices = torch.cat([groups[index] for index in order])[:retained_count]
    return column_indices


def _measure_permutation_effects(predict: PredictFunction, x: Tensor, masks: Tensor) -> Tensor:
    """Return the effect (mask,) of permuting the features in each of `masks` (mask, feature).

    Two permutations are compared with each other. An unchanged row may be a training row, whose
    prediction would differ from a permuted row's whichever column is permuted.
    """
    if not len(masks):
        return x.new_zeros(0, dtype=torch.float64)
    permutations = torch.stack([x.roll(1, 0), x.roll(2, 0)])
    effects = []
    for block in masks.split(max(1, MAX_BLOCK_ELEMENTS // permutations.numel())):
        # (mask, permutation, row, feature)
        permuted = torch.where(block[:, None, None], permutations, x)
        predictions = predict(permuted.flatten(0, 2)).unflatten(0, permuted.shape[:3])
        first, second = predictions.unbind(1)
        # Halving the L1 distance of probabilities gives their total variation distance.
        effects.append((first - second).abs().sum(2).mean(1) / min(2, first.shape[2]))
    return torch.cat(effects).double()
