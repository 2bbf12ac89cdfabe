"""Multiple hot-deck imputation of values that never occurred in training.

Those are a missing value in a feature that had none, and an unknown level in a categorical feature
that had none. The model has learned nothing about either, so it predicts a mixture over the values
of similar training rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tabgrow.backbones.scaling import compute_mean_and_std
from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE
from tabgrow.predictors.batching import compute_block_size, merge_predictions
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Wrapper
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.tasks.protocol import Task

DRAW_COUNT = 16
NEIGHBOR_COUNT = 64
MAX_DONOR_ROWS = 1024
MAX_DISTANCE_FEATURES = 256


class HotDeckImputer:
    """Draws values from the donor rows that are nearest to a query.

    The distance weights each observed numeric feature by its squared correlation with the unknown
    ones. It uses only the first `MAX_DISTANCE_FEATURES` numeric features.
    """

    def __init__(self, x: Tensor, categorical: Tensor) -> None:
        permutation = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        self.donors = x[permutation[:MAX_DONOR_ROWS].to(x.device)]
        self.numeric_indices = (~categorical).nonzero()[:MAX_DISTANCE_FEATURES, 0]
        values = self.donors[:, self.numeric_indices].double()
        self.mean, self.std = compute_mean_and_std(values.nan_to_num(), values.isfinite(), 0)
        self.points = self._standardize_features(self.donors)
        r_squared = (self.points.T @ self.points / len(values)).square()
        # Subtract what two standard errors of correlation would explain.
        self.r_squared = (r_squared - 4 / len(values)).clamp(min=0)

    def draw_rows(self, x: Tensor, is_unknown: Tensor) -> Tensor:
        """Return imputed copies of each row of `x`, of shape (row, draw, feature)."""
        is_neighbor = self._find_neighbors(x, is_unknown)
        # A systematic sample along the first unknown feature matches its distribution in few draws.
        first_unknown = is_unknown.int().argmax(1)
        donor_order = self.donors.T[first_unknown].argsort(dim=1, stable=True)
        cumulative_counts = is_neighbor.gather(1, donor_order).cumsum(1)
        midpoints = 2 * torch.arange(DRAW_COUNT, device=x.device) + 1
        ranks = cumulative_counts[:, -1:] * midpoints // (2 * DRAW_COUNT)
        positions = torch.searchsorted(cumulative_counts, ranks, right=True)
        drawn = self.donors[donor_order.gather(1, positions)]
        return torch.where(is_unknown[:, None], drawn, x[:, None])

    def _find_neighbors(self, x: Tensor, is_unknown: Tensor) -> Tensor:
        """Return a mask of shape (row, donor)."""
        points = self._standardize_features(x)
        relevance = is_unknown[:, self.numeric_indices].double() @ self.r_squared
        weight = relevance * x[:, self.numeric_indices].isfinite()
        distances = weight @ self.points.T.square() - 2 * (weight * points) @ self.points.T
        distances = distances.round(decimals=6)  # so that ties do not depend on the batch size
        neighbor_count = min(NEIGHBOR_COUNT, len(self.donors))
        return distances <= distances.kthvalue(neighbor_count, 1, keepdim=True).values

    def _standardize_features(self, x: Tensor) -> Tensor:
        z_scores = (x[:, self.numeric_indices].double() - self.mean) / self.std
        return z_scores.nan_to_num().clamp(-4, 4)


def predict_with_imputation[P: BasePrediction](
    predict: Callable[[Tensor], P],
    draw_rows: Callable[[Tensor, Tensor], Tensor],
    task: Task[P],
    x: Tensor,
    is_unknown: Tensor,
) -> P:
    """Predict each row that has an element in the mask `is_unknown` as a mixture over its draws."""
    needs_imputation = is_unknown.any(1)
    if not needs_imputation.any():
        return predict(x)

    def predict_mixture(row_indices: Tensor) -> P:
        draws = draw_rows(x[row_indices], is_unknown[row_indices])
        prediction = predict(draws.flatten(0, 1))
        by_row = prediction.map_arrays(lambda array: array.unflatten(0, draws.shape[:2]))
        return task.mix_predictions(by_row)

    predictions = [] if needs_imputation.all() else [predict(x[~needs_imputation])]
    block_size = compute_block_size(DRAW_COUNT * x.shape[1]) // 16
    predictions += map(predict_mixture, needs_imputation.nonzero()[:, 0].split(block_size))
    return merge_predictions(predictions, needs_imputation)


@dataclass(frozen=True, eq=False)
class MultipleImputation[P: BasePrediction](Wrapper[P]):
    group_feature: int | None  # a missing group is an unseen group, and is not imputed
    target_encoded_features: Sequence[int]  # these have an encoding for unknown levels

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        is_unknown = x.isnan() & self._is_never_missing
        is_unknown |= (x == UNKNOWN_CATEGORY_CODE) & self._has_only_known_levels
        return predict_with_imputation(
            lambda rows: self.base.predict(rows, options),
            lambda rows, mask: self._imputer.draw_rows(rows, mask),
            self.task,
            x,
            is_unknown,
        )

    # These are derived from the training rows on first use, so no file stores them.

    @cached_property
    def _is_never_missing(self) -> Tensor:
        mask = ~self.rows.x.isnan().any(0)
        if self.group_feature is not None:
            mask[self.group_feature] = False
        return mask

    @cached_property
    def _has_only_known_levels(self) -> Tensor:
        categorical = self.rows.categorical
        mask = categorical.clone()
        mask[categorical] = (self.rows.x[:, categorical] != UNKNOWN_CATEGORY_CODE).all(0)
        mask[list(self.target_encoded_features)] = False
        return mask

    @cached_property
    def _imputer(self) -> HotDeckImputer:
        return HotDeckImputer(self.rows.x, self.rows.categorical)
