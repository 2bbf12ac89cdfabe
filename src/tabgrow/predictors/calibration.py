"""Calibrate the quantiles and the mean of a regression on validation rows.

Quantiles get split conformal calibration. The mean of 32 quantiles cannot represent a heavy tail
or a rare event, so for a skewed target the mean is a stack of several estimates. All estimates of
the mean are centered on the target's median.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy  # imports its submodules lazily
import torch
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import N_QUANTILES, convert_scores_to_values
from tabgrow.data.targets import RegressionTarget
from tabgrow.features.linear_model import PoissonModel, find_short_tail_end, fit_poisson_path
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor, Wrapper
from tabgrow.tasks.predictions import QuantilePrediction
from tabgrow.tasks.regression import RegressionTask
from tabgrow.tasks.stacking import solve_nonnegative_ridge

MIN_STACKING_ROWS = 30
MAX_SKEWNESS = 0.75  # a normal distribution has 0
MAX_KURTOSIS = 5.0  # a normal distribution has 3
POISSON_PENALTIES = (3.0, 0.7, 0.15, 0.03, 0.006)
PRIOR_WEIGHT_STD = 0.4

type QuantilePredictor = Predictor[QuantilePrediction[Tensor]]


class MeanStack(NamedTuple):
    """A linear combination of estimates of the mean."""

    weights: Tensor
    offset: float


class Calibration(NamedTuple):
    scores: Tensor | None = None  # (level,) the normal score to read for each; None: unchanged
    stack: MeanStack | None = None  # None: the mean is unchanged

    def apply_corrections(
        self,
        prediction: QuantilePrediction[Tensor],
        mean_estimates: Tensor | None,
        target: RegressionTarget,
        clip_center: Tensor | None = None,
    ) -> QuantilePrediction[Tensor]:
        """`stack` combines `mean_estimates` (row, estimate), and clips around `clip_center`."""
        quantiles, mean = prediction.quantiles, prediction.mean
        if self.scores is not None:
            quantiles = convert_scores_to_values(quantiles, self.scores)
        if self.stack is not None and mean_estimates is not None:
            stacked = target.median + self.stack.offset + mean_estimates @ self.stack.weights
            center = None if clip_center is None else clip_center.cpu().numpy()
            mean = stacked.new_tensor(target.clip_predictions(stacked.cpu().numpy(), center))
        return QuantilePrediction(quantiles, mean)


@dataclass(frozen=True, eq=False)
class Calibrated(Wrapper[QuantilePrediction[Tensor]]):
    calibration: Calibration
    poisson_model: PoissonModel | None = None  # the second estimate in `calibration.stack`

    def predict(
        self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS
    ) -> QuantilePrediction[Tensor]:
        task = self.task
        assert isinstance(task, RegressionTask)
        prediction = self.base.predict(x, options)
        estimates = None
        if self.poisson_model is not None:
            estimates = _estimate_means(task, prediction.quantiles, [self.poisson_model], x)
        return self.calibration.apply_corrections(prediction, estimates, task.target)

    def validate_state(self) -> None:
        if not isinstance(self.task, RegressionTask):
            raise TypeError("a classifier has a quantile calibration")
        scores = self.calibration.scores
        if scores is not None and len(scores) != N_QUANTILES:
            raise ValueError(f"the calibration has {len(scores)} levels, not {N_QUANTILES}")


class ValidationFold(NamedTuple):
    excluded_weight: Tensor  # (training row,) the weight that the fold's model was fitted without
    row_indices: Tensor
    quantiles: Tensor  # (validation row, level) from that model


def calibrate_predictor(
    predictor: QuantilePredictor,
    rows: Support,
    conformal_scores: Tensor | None,
    folds: Iterable[ValidationFold],
) -> QuantilePredictor:
    """Return `predictor` with any corrections. `folds` is consumed only for a skewed target."""
    task = predictor.task
    assert isinstance(task, RegressionTask)
    if is_skewed(rows, task):
        stack, poisson_model = _fit_skewed_mean(rows, task, folds)
        return Calibrated(predictor, Calibration(conformal_scores, stack), poisson_model)
    if conformal_scores is not None:
        return Calibrated(predictor, Calibration(conformal_scores))
    return predictor


def is_skewed(rows: Support, task: RegressionTask) -> bool:
    y = task.decode_labels(rows.y)
    weight = rows.weight.double()
    mean, variance = compute_mean_and_variance(y, weight)
    z_scores = (y - mean) / (variance**0.5 or 1)
    skewness = float(weight @ z_scores**3 / weight.sum())
    kurtosis = float(weight @ z_scores**4 / weight.sum())
    return len(y) >= MIN_STACKING_ROWS and (abs(skewness) > MAX_SKEWNESS or kurtosis > MAX_KURTOSIS)


def compute_mean_and_variance(y: Tensor, weight: Tensor) -> tuple[float, float]:
    weight = weight.double()
    mean = weight @ y / weight.sum()
    return float(mean), float(weight @ (y - mean).square() / weight.sum())


def fit_mean_stack(
    estimates: Tensor,
    y: Tensor,
    weight: Tensor,
    prior_weights: Sequence[float],
    *,
    average_estimates: Tensor,
    target_mean: float,
    target_variance: float,
) -> MeanStack:
    """Fit non-negative weights to validation `estimates` (row, estimate), of which there may be 0.

    The offset maps `average_estimates` to `target_mean`, unless the labels differ significantly.
    The noise is measured against `target_variance`, because a few labels may miss the tail.
    """
    weights = estimates.new_tensor(prior_weights)
    bias = 0.0
    if len(y) and target_variance > 0:
        weight = weight / weight.mean()
        columns = torch.column_stack([estimates, y]) / target_variance**0.5
        columns = ((columns - weight @ columns / len(y)) * weight.sqrt()[:, None]).cpu().numpy()
        design, labels = columns[:, :-1], columns[:, -1]
        unpenalized, residual_norm = scipy.optimize.nnls(design, labels)
        unexplained_fraction = 1 - np.square(design @ unpenalized).mean()
        noise = max(residual_norm**2 / len(y), unexplained_fraction, 1e-6)
        # The rows with the most leverage have large labels, whose noise is large too.
        leverage = np.square(design).sum(1) + 1e-30
        leveraged_noise = np.average(np.square(labels - design @ unpenalized), weights=leverage)
        penalty = max(noise, leveraged_noise) / PRIOR_WEIGHT_STD**2
        weights = weights.new_tensor(
            solve_nonnegative_ridge(design, labels, prior_weights, penalty)
        )

        residuals = y - target_mean - (estimates - average_estimates) @ weights
        bias = float(weight @ residuals / len(y))
        squared_error = noise * target_variance / len(y)
        bias *= max(0, 1 - 4 * squared_error / (bias**2 or 1))  # zero within two standard errors
    return MeanStack(weights, target_mean + bias - float(average_estimates @ weights))


def _fit_skewed_mean(
    rows: Support, task: RegressionTask, folds: Iterable[ValidationFold]
) -> tuple[MeanStack, PoissonModel]:
    """Stack the mean of the quantiles with a quasi-Poisson regression."""
    y = task.decode_labels(rows.y)
    fold_results = []
    for excluded_weight, row_indices, quantiles in folds:
        train_rows = replace(rows, weight=rows.weight - excluded_weight)
        models = fit_poisson_path(train_rows, y, POISSON_PENALTIES)
        fold_estimates = _estimate_means(task, quantiles, models, rows.x[row_indices])
        fold_results.append((fold_estimates, y[row_indices], excluded_weight[row_indices].double()))
    estimates, labels, weight = map(torch.cat, zip(*fold_results, strict=True))

    best_index = int(_compute_poisson_deviances(estimates[:, 1:], labels, weight, y).argmin())
    estimates = estimates[:, [0, 1 + best_index]]
    target_mean, target_variance = compute_mean_and_variance(y, rows.weight)
    stack = fit_mean_stack(
        estimates,
        labels,
        weight,
        (0.5, 0.5),
        average_estimates=weight @ estimates / weight.sum(),
        target_mean=target_mean,
        target_variance=target_variance,
    )
    return stack, fit_poisson_path(rows, y, POISSON_PENALTIES[: best_index + 1])[-1]


def _estimate_means(
    task: RegressionTask, quantiles: Tensor, models: Sequence[PoissonModel], x: Tensor
) -> Tensor:
    """Return the mean of the quantiles and that of each model, of shape (row, 1 + model)."""
    means = [task.compute_centered_mean(quantiles), *(model.predict(x) for model in models)]
    return torch.stack(means, 1)


def _compute_poisson_deviances(
    estimates: Tensor, y: Tensor, weight: Tensor, training_y: Tensor
) -> Tensor:
    """The deviance measures relative errors, so that a few large labels do not dominate it."""
    mean = training_y.mean()
    origin = find_short_tail_end(training_y, mean)
    expected = (estimates - origin).abs() + 1e-3 * (mean - origin).abs()
    observed = (y - origin).abs()
    return weight @ (expected - observed[:, None] * expected.log())
