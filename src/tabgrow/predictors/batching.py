"""Split queries into blocks, and merge the predictions for subsets of their rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tabgrow.tasks.predictions import BasePrediction

MAX_BLOCK_ELEMENTS = 2**22  # bounds the memory of the queries in progress


def compute_block_size(elements_per_row: int) -> int:
    """Return the number of rows to predict in one block."""
    return max(64, min(2**18, MAX_BLOCK_ELEMENTS // elements_per_row))


def concatenate_predictions[P: BasePrediction](predictions: Sequence[P]) -> P:
    return type(predictions[0]).from_predictions(lambda *arrays: torch.cat(arrays), *predictions)


def merge_predictions[P: BasePrediction](predictions: Sequence[P], mask: Tensor) -> P:
    """Restore the row order of `predictions`: the rows outside `mask`, then those inside."""
    permutation = mask.int().argsort(stable=True).argsort()
    return concatenate_predictions(predictions).select_rows(permutation)


def replace_rows[P: BasePrediction](prediction: P, mask: Tensor, replacement: P) -> P:
    """Return a copy of `prediction` that has `replacement` in the rows of `mask`."""
    return type(prediction).from_predictions(
        lambda old, new: old.index_put((mask,), new), prediction, replacement
    )
