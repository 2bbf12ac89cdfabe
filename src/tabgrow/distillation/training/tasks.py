"""The steps of distillation that differ between classification and regression."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from tabgrow.data.targets import ClassificationTarget, RegressionTarget, Target
from tabgrow.distillation.heads import QUANTILE_COUNT
from tabgrow.distillation.input_encoding import Floats
from tabgrow.tasks.predictions import ClassPrediction, QuantilePrediction

type Doubles = NDArray[np.float64]

MAX_BINNING_CLASSES = 20
PINBALL_LOSS_WEIGHT = 0.3  # relative to the squared error of the standardized mean

# The fractions by which the small student's errors may exceed the teacher's.
MAX_EXCESS_LOG_LOSS = 0.005
MAX_EXCESS_RMSE = 0.005
MAX_EXCESS_PINBALL_LOSS = 0.02  # the large student also misses some extrapolated quantiles
LOG_EPSILON = 1e-12


class DistillationTask[P](Protocol):
    """`P` is the teacher's prediction, and `y` holds labels as `TrainingData` stores them."""

    def compute_baseline(self, prediction: P, y: Doubles) -> list[float]:
        """Return `Student.baseline`. `y` has no missing labels."""

    def make_soft_targets(self, prediction: P, baseline: Sequence[float]) -> Floats:
        """Return the values that the student is trained on, of shape (row, output)."""

    def make_binning_targets(self, soft_targets: Floats) -> Floats:
        """Return the few columns whose squared error selects the numeric features and bins."""

    def compute_initial_bias(self, soft_targets: Floats) -> Floats:
        """Return the raw outputs that predict the mean of `soft_targets`."""

    def compute_loss(self, outputs: Tensor, soft_targets: Tensor) -> Tensor:
        """Return the mean loss of the network's raw `outputs`."""

    def is_close_to_teacher(self, actual: P, expected: P) -> bool:
        """Return whether the student's error is within the `MAX_EXCESS_*` limits of the teacher's.

        The errors are expectations over labels that follow `expected`, the teacher's prediction.
        """

    def encode_labels(self, y: Doubles) -> NDArray[Any]:
        """Return the labels in the form that `TextEncoder.fit` takes."""

    def make_label_matrix(self, y: Doubles) -> Doubles:
        """Return the labels in the shape and the units of a prediction's `expected_value`."""

    def compute_label_variance(self, y: Doubles) -> float:
        """Return the total variance of the columns of `make_label_matrix(y)`."""


class ClassificationDistillation(NamedTuple):
    """The soft targets are the teacher's probabilities."""

    target: ClassificationTarget

    def compute_baseline(self, prediction: ClassPrediction[Doubles], y: Doubles) -> list[float]:
        return self._compute_class_frequencies(y).tolist()

    def make_soft_targets(
        self, prediction: ClassPrediction[Doubles], baseline: Sequence[float]
    ) -> Floats:
        return prediction.proba.astype(np.float32)

    def make_binning_targets(self, soft_targets: Floats) -> Floats:
        # The squared error of square roots is the Hellinger distance.
        return np.sqrt(soft_targets[:, :MAX_BINNING_CLASSES])

    def compute_initial_bias(self, soft_targets: Floats) -> Floats:
        return np.log(soft_targets.mean(0) + 1e-6)

    def compute_loss(self, outputs: Tensor, soft_targets: Tensor) -> Tensor:
        return cross_entropy(outputs, soft_targets)

    def is_close_to_teacher(
        self, actual: ClassPrediction[Doubles], expected: ClassPrediction[Doubles]
    ) -> bool:
        student_loss, teacher_loss = (
            -(expected.proba * np.log(prediction.proba + LOG_EPSILON)).sum(1).mean()
            for prediction in (actual, expected)
        )
        return bool(student_loss - teacher_loss <= MAX_EXCESS_LOG_LOSS * teacher_loss)

    def encode_labels(self, y: Doubles) -> NDArray[np.int64]:
        return np.nan_to_num(y).astype(np.int64)

    def make_label_matrix(self, y: Doubles) -> Doubles:
        return (y[:, None] == np.arange(self.target.n_classes)).astype(float)

    def compute_label_variance(self, y: Doubles) -> float:
        return float(1 - np.square(self._compute_class_frequencies(y)).sum())  # Gini impurity

    def _compute_class_frequencies(self, y: Doubles) -> Doubles:
        return np.bincount(y.astype(int), minlength=self.target.n_classes) / len(y)


class RegressionDistillation(NamedTuple):
    """The soft targets are the teacher's standardized mean, then `QUANTILE_COUNT` quantiles."""

    target: RegressionTarget

    def compute_baseline(self, prediction: QuantilePrediction[Doubles], y: Doubles) -> list[float]:
        return [float(prediction.mean.mean()), float(prediction.mean.std())]

    def make_soft_targets(
        self, prediction: QuantilePrediction[Doubles], baseline: Sequence[float]
    ) -> Floats:
        center, scale = baseline
        standardized_mean = (prediction.mean - center) / (scale or 1)
        quantiles = _average_adjacent_pairs(prediction.quantiles)
        return np.column_stack([standardized_mean, quantiles]).astype(np.float32)

    def make_binning_targets(self, soft_targets: Floats) -> Floats:
        return soft_targets[:, :1]

    def compute_initial_bias(self, soft_targets: Floats) -> Floats:
        means = soft_targets.mean(0)
        return np.append(means[:2], np.diff(means[1:]))  # the layout of `RegressionHead`

    def compute_loss(self, outputs: Tensor, soft_targets: Tensor) -> Tensor:
        increments = torch.cat([outputs[:, 1:2], outputs[:, 2:].abs()], 1)
        pinball_loss = _compute_pinball_loss(increments.cumsum(1), soft_targets[:, 1:])
        squared_error = (outputs[:, 0] - soft_targets[:, 0]).square().mean()
        return squared_error + PINBALL_LOSS_WEIGHT * pinball_loss

    def is_close_to_teacher(
        self, actual: QuantilePrediction[Doubles], expected: QuantilePrediction[Doubles]
    ) -> bool:
        variances = self.target.decode(expected.quantiles).var(1)
        if not variances.all():
            return False
        # To first order. Each row is relative to its own variance, so that a few rows with wide
        # distributions cannot dominate.
        excess_rmse = np.mean(np.square(actual.mean - expected.mean) / variances) / 2
        student_loss, teacher_loss = (
            _compute_pinball_loss(torch.as_tensor(quantiles), torch.as_tensor(expected.quantiles))
            for quantiles in (actual.quantiles, _average_adjacent_pairs(expected.quantiles))
        )
        return bool(
            excess_rmse <= MAX_EXCESS_RMSE
            and student_loss - teacher_loss <= MAX_EXCESS_PINBALL_LOSS * teacher_loss
        )

    def encode_labels(self, y: Doubles) -> Doubles:
        return self.target.encode(y)

    def make_label_matrix(self, y: Doubles) -> Doubles:
        return y[:, None]

    def compute_label_variance(self, y: Doubles) -> float:
        return float(y.var())


def make_distillation_task(target: Target) -> DistillationTask[Any]:
    if isinstance(target, RegressionTarget):
        return RegressionDistillation(target)
    return ClassificationDistillation(target)


def _average_adjacent_pairs(quantiles: Doubles) -> Doubles:
    """Map the teacher's `quantiles` (row, level) to the student's levels."""
    return (quantiles[:, ::2] + quantiles[:, 1::2]) / 2


def _compute_pinball_loss(quantiles: Tensor, samples: Tensor) -> Tensor:
    """Return the mean pinball loss of `quantiles` (row, level) on `samples` (row, sample).

    The loss of an error `e` at level `p` is `|e| / 2 + (p - 1/2) * e`.
    """
    errors = samples[:, :, None] - quantiles[:, None]
    levels = (torch.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    return errors.abs().mean() / 2 + ((levels - 0.5) * errors.mean(1)).mean()
