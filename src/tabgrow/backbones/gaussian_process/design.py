"""The design matrix, to which each round adds thresholds and rules that explain the residuals."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.directions import compute_leading_directions
from tabgrow.backbones.gaussian_process.features import N_FEATURE_KINDS, FeatureMap, SortedColumns
from tabgrow.backbones.gaussian_process.posterior import Posterior
from tabgrow.backbones.gaussian_process.rules import find_rules

N_DESCRIPTORS = N_FEATURE_KINDS + 8
MAX_THRESHOLD_COLUMNS = 32  # searched per round
SKETCH_RANK = 8


class DesignMatrix(NamedTuple):
    features: FeatureMap
    values: Tensor  # (feature, row) centered
    variance: Tensor  # (feature,)
    descriptors: Tensor  # (feature, N_DESCRIPTORS) inputs of the tuner

    @property
    def n_axes(self) -> int:
        return int(self.features.axis.max()) + 1

    def concatenate(self, other: DesignMatrix) -> DesignMatrix:
        tensors = (torch.cat(pair) for pair in zip(self[1:], other[1:], strict=True))
        return DesignMatrix(self.features.concatenate(other.features), *tensors)


class FeatureSearch:
    """Builds a support's `initial_design`, and extends it in each round."""

    def __init__(
        self, x: Tensor, categorical: Tensor, centered_targets: Tensor, large: bool
    ) -> None:
        self.x = x
        self.centered_targets = centered_targets
        self.columns = SortedColumns(x, categorical, large)
        features = self.columns.make_initial_features()
        values = features.compute_values(x)
        # The features' leading directions (row, SKETCH_RANK), for measuring their redundancy.
        normalized = values / (values.square().sum(1, keepdim=True) + 1e-8).sqrt()
        self.sketch = compute_leading_directions(normalized.T, SKETCH_RANK) / len(values) ** 0.5
        self.initial_design = self._make_design(features, values)

    def extend_design(self, design: DesignMatrix, posterior: Posterior) -> DesignMatrix:
        """Add thresholds and rules, searching among the features with the largest weights."""
        part_variances = posterior.kernel.gains.square() * design.variance
        importance = (part_variances / (part_variances.sum(1, keepdim=True) + 1e-20)).sum(0)
        n_columns = self.x.shape[1]
        column_importance = sum_by_index(importance, design.features.column, n_columns)
        candidate_columns = column_importance.topk(min(MAX_THRESHOLD_COLUMNS, n_columns)).indices

        alpha = compute_leading_directions(posterior.alpha, SKETCH_RANK)
        thresholds = self.columns.find_thresholds(alpha, candidate_columns)
        rules, rule_values = find_rules(
            design.features, design.values, importance, alpha, posterior.precision
        )
        values = torch.cat([thresholds.compute_values(self.x), rule_values])
        return design.concatenate(self._make_design(thresholds.concatenate(rules), values))

    def _make_design(self, features: FeatureMap, values: Tensor) -> DesignMatrix:
        descriptors = _compute_descriptors(features, values, self.centered_targets, self.sketch)
        return DesignMatrix(features, values, values.square().mean(1) + 1e-6, descriptors)


def _compute_descriptors(
    features: FeatureMap, values: Tensor, targets: Tensor, sketch: Tensor
) -> Tensor:
    """Return each feature's kind, variance, kurtosis, correlation with `targets` and redundancy."""
    n_rows = values.shape[1]
    variance = values.square().mean(1) + 1e-8
    normalized = values / (variance[:, None] * n_rows).sqrt()
    squares = normalized.square()
    targets = targets / (targets.square().sum() + 1e-8).sqrt()
    linear_r2 = (normalized @ targets).square().sum(1)
    centered_squares = squares - squares.mean(1, keepdim=True)
    quadratic_r2 = (centered_squares @ targets).square().sum(1)
    quadratic_r2 = quadratic_r2 / (centered_squares.square().sum(1) + 1e-6)
    statistics = [
        (variance + 1e-4).log() / 3 + 0.5,
        (n_rows * squares.square().sum(1) + 0.1).log() / 2,
        (n_rows * linear_r2).log1p() / 2,
        2 * linear_r2.sqrt(),
        (n_rows * quadratic_r2).log1p() / 2,
        ((normalized @ sketch).square().sum(1) + 1e-4).log() / 2 + 1,
        (n_rows * variance + 0.1).log() / 3 - 1,
        (features.terms != 0).float().mean(1),
    ]
    kinds = one_hot(features.kind, N_FEATURE_KINDS).float()
    return torch.cat([kinds, torch.stack(statistics, 1)], 1)
