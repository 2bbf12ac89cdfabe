"""Unsupervised statistics of how each feature is associated with each class.

The base probability is a noisy proxy for the label. A feature that is correlated with it may depend
on the class itself, or only on the base columns. No statistic identifies which, but these are
informative about it. All are dimensionless, so they have the same meaning in any table. They are
the inputs of the pretrained network: changing one, or their order, requires new weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tabgrow.adaptation.discriminant.residuals import NEIGHBOUR_KIND, ResidualSample
from tabgrow.adaptation.rows import AdaptationRows

SIGNED_STATISTIC_COUNT = 6
UNSIGNED_STATISTIC_COUNT = 22
MAX_EFFECTIVE_ROWS = 4000  # the network is not told of larger sample sizes


class Moments(NamedTuple):
    signed: Tensor  # (feature, class, SIGNED_STATISTIC_COUNT) change sign with the feature
    unsigned: Tensor  # (feature, class, UNSIGNED_STATISTIC_COUNT)
    covariance: Tensor  # (feature, feature) of the residuals
    label_std: Tensor  # (class,) of a class indicator around its base probability
    source_indices: Tensor  # (feature,)
    residuals: Tensor  # (row, feature)
    base_log_proba: Tensor  # (row, class)


def compute_moments(sample: ResidualSample, rows: AdaptationRows) -> Moments:
    """Return the network's inputs for the `rows` that `sample` was computed from."""
    statistics = _MomentStatistics(sample, rows)
    return Moments(
        signed=statistics.compute_signed(),
        unsigned=statistics.compute_unsigned(),
        covariance=sample.residuals.T @ sample.residuals / len(sample.residuals),
        label_std=statistics.label_std,
        source_indices=sample.source_indices,
        residuals=sample.residuals,
        base_log_proba=statistics.log_proba,
    )


class _MomentStatistics:
    """The intermediate values that the signed and the unsigned statistics share."""

    def __init__(self, sample: ResidualSample, rows: AdaptationRows) -> None:
        self.sample = sample
        self.row_count = len(sample.values)
        self.proba = rows.base_proba
        self.log_proba = rows.base_log_proba
        self.label_variance = self.proba * (1 - self.proba)
        self.label_std = (self.label_variance.mean(0) + 1e-4).sqrt()
        self.proba_std = self.proba.std(0) + 1e-4
        self.value_std = (sample.values.square().mean(0) + 1e-4).sqrt()
        self.residual_std = (sample.residuals.square().mean(0) + 1e-4).sqrt()
        self.standardized_residuals = (sample.residuals / self.residual_std).clamp(-5, 5)
        self.proba_correlation = _compute_correlations(sample.values, self.proba)
        std_ratio = (self.value_std / self.residual_std)[:, None]
        slope = self.proba_correlation * std_ratio / self.proba_std
        # The correlation with the label's residual, if the class causes all of the slope.
        self.implied_correlation = slope * self.label_std

    def compute_signed(self) -> Tensor:
        standardized = self.standardized_residuals
        chi_squared = self.row_count * self.proba_correlation.square()
        logits = self.log_proba - torch.log1p(1e-5 - self.proba)
        # A residual that depends on the class inherits the label's third central moment.
        label_third_moment = self.label_variance * (1 - 2 * self.proba)
        residual_skewness = standardized.pow(3).mean(0)[:, None]
        statistics = [
            (self.implied_correlation * chi_squared / (chi_squared + 3)).asinh(),
            self.proba_correlation,
            _compute_correlations(self.sample.values, logits),
            (3 * self.sample.proba_coefficients / self.residual_std[:, None]).asinh(),
            _compute_correlations(standardized * standardized.abs(), label_third_moment),
            (residual_skewness * label_third_moment.mean(0) / self.label_std**2).asinh() / 4,
        ]
        return torch.stack(statistics, 2)

    def compute_unsigned(self) -> Tensor:
        statistics = [
            *self._compute_association_statistics(),
            *(statistic[:, None] for statistic in self._compute_feature_statistics()),
            *self._compute_class_statistics(),
            *self._compute_size_statistics(),
        ]
        return torch.stack(list(torch.broadcast_tensors(*statistics)), 2)

    def _compute_association_statistics(self) -> list[Tensor]:
        """Return statistics that broadcast to (feature, class)."""
        row_count = self.row_count
        r_squared = (1 - (self.residual_std / self.value_std).square()).clamp(min=0)[:, None]
        squared_residuals = self.standardized_residuals.square()
        heteroscedasticity = [
            _compute_correlations(squared_residuals, self.label_variance),
            _compute_correlations(squared_residuals, self.proba),
        ]
        return [
            (self.proba_correlation.square() / (r_squared + 3 / row_count)).clamp(max=1.5),
            (row_count * r_squared).log1p() / 3,
            (self.implied_correlation.abs() + 0.01).log() / 2,
            *(3 * correlation for correlation in heteroscedasticity),
            *((correlation * row_count**0.5).asinh() / 2 for correlation in heteroscedasticity),
        ]

    def _compute_feature_statistics(self) -> list[Tensor]:
        """Return statistics of shape (feature,)."""
        kurtosis = self.standardized_residuals.pow(4).mean(0)
        return [
            self.value_std.log(),
            (self.residual_std / self.value_std).log(),
            self.sample.is_observed.float().mean(0),
            kurtosis.clamp(min=0.01).log(),
            *one_hot(self.sample.kinds, NEIGHBOUR_KIND + 1).T.float(),
        ]

    def _compute_class_statistics(self) -> list[Tensor]:
        """Return statistics of shape (class,)."""
        return [
            self.proba.mean(0).log() / 2,
            self.label_std.log(),
            (self.proba_std / self.label_std).log(),
        ]

    def _compute_size_statistics(self) -> Tensor:
        """Return the scaled log counts of the rows, the features and the classes."""
        values = self.sample.values
        sizes = [
            math.log(min(self.row_count, MAX_EFFECTIVE_ROWS)) / 2 - 3,
            math.log(values.shape[1]) / 2 - 2,
            math.log(min(self.proba.shape[1], 20)) - 1,
        ]
        return values.new_tensor(sizes)


def _compute_correlations(left: Tensor, right: Tensor) -> Tensor:
    """Return the Pearson correlation of each column of `left` with each column of `right`."""
    left = left - left.mean(0)
    right = right - right.mean(0)
    return (left / (left.norm(dim=0) + 1e-3)).T @ (right / (right.norm(dim=0) + 1e-3))
