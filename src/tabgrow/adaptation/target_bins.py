"""Adapt a regression as a classification whose classes are bins of the target.

The adaptation changes the probability of each bin. Within a bin, the distribution keeps the shape
of the base prediction.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import ndtr, ndtri

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.quantiles import (
    QUANTILE_LEVELS,
    convert_scores_to_values,
    convert_values_to_scores,
    fit_conformal_scores,
    interpolate_rows,
)
from tabgrow.predictors.calibration import Calibration, MeanStack, fit_mean_stack
from tabgrow.tasks.predictions import ClassPrediction, QuantilePrediction
from tabgrow.tasks.regression import RegressionTask

BIN_COUNT = 8
MIN_BIN_WIDTH = 0.05  # in standard deviations of the predictions, so a frequent value is one bin
# Of the estimates of `_reweight_quantiles`: the mean moves as far as that of the quantiles.
PRIOR_MEAN_WEIGHTS = (1, 1, 0)


class ClassLabels:
    """The counterpart of `TargetBins` for a target that has classes already."""

    def assign_classes(self, y: Tensor) -> Tensor:
        return y

    def compute_proba(self, base: ClassPrediction[Tensor]) -> Tensor:
        return base.proba

    def make_prediction(
        self, base: ClassPrediction[Tensor], proba: Tensor
    ) -> ClassPrediction[Tensor]:
        return ClassPrediction(proba)


class TargetBins(NamedTuple):
    task: RegressionTask
    edges: Tensor
    means: Tensor  # (bin,) of the centered labels in each
    calibration: Calibration

    @classmethod
    def from_prediction(cls, task: RegressionTask, base: QuantilePrediction[Tensor]) -> TargetBins:
        """Return at least two uncalibrated bins, which `base` expects to be equally frequent."""
        pooled = base.quantiles.flatten().sort().values
        edges = pooled[[index * len(pooled) // BIN_COUNT for index in range(1, BIN_COUNT)]]
        is_wide = edges.diff() > MIN_BIN_WIDTH * pooled.std()
        if not is_wide.any():
            edges = pooled.mean()[None]
        elif not is_wide.all():
            edges = ((edges[:-1] + edges[1:]) / 2)[is_wide]
        calibration = Calibration(stack=MeanStack(edges.new_tensor(PRIOR_MEAN_WEIGHTS), 0.0))
        return cls(task, edges, edges.new_zeros(len(edges) + 1), calibration)

    def assign_classes(self, y: Tensor) -> Tensor:
        """Return the bin of each encoded label."""
        return torch.bucketize(y.to(self.edges), self.edges)

    def compute_proba(self, base: QuantilePrediction[Tensor]) -> Tensor:
        """Return the probabilities of the bins, of shape (row, bin)."""
        return self._compute_cdf(base).diff()

    def make_prediction(
        self, base: QuantilePrediction[Tensor], proba: Tensor
    ) -> QuantilePrediction[Tensor]:
        """Return `base` with the probabilities `proba` (row, bin) for the bins."""
        quantiles, estimates = self._reweight_quantiles(base, proba)
        prediction = QuantilePrediction(quantiles, base.mean)
        return self.calibration.apply_corrections(
            prediction, estimates, self.task.target, base.mean
        )

    def fit_calibration(
        self,
        base: QuantilePrediction[Tensor],
        proba: Tensor,
        validation_indices: Tensor,
        validation_y: Tensor,
        validation_proba: Tensor,
        target_variance: float,
    ) -> TargetBins:
        """Calibrate on the out-of-fold `validation_proba`. There may be no validation rows.

        New columns cannot change the mean over all rows, so only validation labels can move it.
        """
        labels = self.task.decode_labels(validation_y)
        bins = self._replace(means=self._compute_bin_means(validation_y, labels))
        validation_base = base.select_rows(validation_indices)
        quantiles, estimates = bins._reweight_quantiles(validation_base, validation_proba)
        weight = torch.ones_like(labels)
        stack = fit_mean_stack(
            estimates,
            labels,
            weight,
            PRIOR_MEAN_WEIGHTS,
            average_estimates=bins._reweight_quantiles(base, proba)[1].mean(0),
            target_mean=float(base.mean.mean()) - self.task.target.median,
            target_variance=target_variance,
        )
        conformal_scores = None
        if len(labels):
            label_scores = convert_values_to_scores(quantiles, validation_y[:, None])[:, 0]
            conformal_scores = fit_conformal_scores(label_scores, weight)
        return bins._replace(calibration=Calibration(conformal_scores, stack))

    def _compute_bin_means(self, y: Tensor, labels: Tensor) -> Tensor:
        """An empty bin gets the value of its lower edge, or the first bin that of its upper one."""
        bin_indices = self.assign_classes(y)
        counts = bin_indices.bincount(minlength=len(self.means))
        edge_values = self.task.decode_labels(torch.cat([self.edges[:1], self.edges]))
        sums = sum_by_index(labels, bin_indices, len(self.means))
        return torch.where(counts > 0, sums / counts, edge_values)

    def _reweight_quantiles(
        self, base: QuantilePrediction[Tensor], proba: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new quantiles, and three terms of the mean, of shape (row, 3).

        The terms are the part of the base mean that its quantiles miss, the mean of the new
        quantiles, and the expected bin mean.
        """
        new_cdf = pad(proba.cumsum(1), (1, 0))
        base_levels = interpolate_rows(QUANTILE_LEVELS, new_cdf, self._compute_cdf(base))
        quantiles = convert_scores_to_values(base.quantiles, ndtri(base_levels.clamp(0, 1)))
        centered_base_mean = base.mean - self.task.target.median
        terms = [
            centered_base_mean - self.task.compute_centered_mean(base.quantiles),
            self.task.compute_centered_mean(quantiles),
            proba @ self.means,
        ]
        return quantiles, torch.stack(terms, 1)

    def _compute_cdf(self, base: QuantilePrediction[Tensor]) -> Tensor:
        """Return the cumulative probability at each edge, between a leading 0 and a trailing 1."""
        cdf = ndtr(convert_values_to_scores(base.quantiles, self.edges))
        return pad(pad(cdf, (1, 0)), (0, 1), value=1)
