"""A basis expansion for linear models: the backbone's initial features, near unit scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.gaussian_process.features import (
    LINEAR,
    MISSING_INDICATOR,
    RAMP,
    FeatureMap,
    SortedColumns,
)

MAX_RIDGE_FEATURES = 256
RAMP_PENALTY = 8.0  # relative to a linear feature's, so that a nonlinearity needs more evidence
MIN_LINEAR_SCALE = 1e-3
MIN_NONLINEAR_SCALE = 0.15  # prevents a rare level from dominating the few rows that have it
MIN_SUM_OF_SQUARES = 1.5  # excludes constant features, and indicators of a single row
MAX_ABSOLUTE_VALUE = 7


class Basis(NamedTuple):
    """Linear terms, ramps, level indicators and missing-value indicators of some columns."""

    features: FeatureMap
    scale: Tensor  # (feature,) the root mean square of each, which it is divided by

    @classmethod
    def from_features(cls, x: Tensor, categorical: Tensor) -> Basis:
        """Return the basis of all non-constant features of `x` (row, column)."""
        features = SortedColumns(x, categorical).make_initial_features()
        sum_of_squares = features.compute_values(x).square().sum(1)
        observed_counts = x.isfinite().sum(0)[features.column].clamp(min=1)
        scale = torch.where(
            features.kind == MISSING_INDICATOR,
            (sum_of_squares / len(x)).sqrt(),
            (sum_of_squares / observed_counts).sqrt(),
        )
        min_scale = torch.where(features.kind == LINEAR, MIN_LINEAR_SCALE, MIN_NONLINEAR_SCALE)
        return cls(features, scale.maximum(min_scale)).take(sum_of_squares > MIN_SUM_OF_SQUARES)

    @classmethod
    def from_targets(cls, x: Tensor, categorical: Tensor, centered_targets: Tensor) -> Basis:
        """Return the features that covary most with `centered_targets` (row, target)."""
        basis = cls.from_features(x, categorical)
        scores = (basis(x).double().T @ centered_targets).square().sum(1)
        return basis.select_top_features(scores, MAX_RIDGE_FEATURES)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the scaled features of `x`, of shape (row, feature)."""
        values = self.features.compute_values(x).T / self.scale
        return values.clamp(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)

    @property
    def penalties(self) -> Tensor:
        """The relative ridge penalty of each column of the design matrix; 0 for the intercept."""
        penalties = torch.where(self.features.kind == RAMP, RAMP_PENALTY, 1.0).double()
        return pad(penalties, (0, 1))

    def build_design_matrix(self, x: Tensor) -> Tensor:
        """Return the features followed by a column of ones, of shape (row, feature + 1)."""
        return pad(self(x), (0, 1), value=1)

    def take(self, indices: Tensor) -> Basis:
        """Return the basis of the features that `indices`, or a mask, selects."""
        features = FeatureMap(*(field[indices] for field in self.features))
        return Basis(features, self.scale[indices])

    def select_top_features(self, scores: Tensor, max_count: int) -> Basis:
        """Return the basis of the features with the highest `scores`, in their original order."""
        indices = scores.topk(min(max_count, len(scores))).indices
        return self.take(indices.sort().values)

    def get_observed_mask(self, x: Tensor) -> Tensor:
        """Return a mask (row, feature). A missing-value indicator is always observed."""
        return x.isfinite()[:, self.features.column] | (self.features.kind == MISSING_INDICATOR)
