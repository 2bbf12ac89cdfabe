"""The operations whose definition depends on whether the target is a class or a number.

Ensemble members exchange `outputs`: logits of shape (row, class), or quantiles of shape
(row, level). Predictors exchange typed predictions.
"""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.tasks.predictions import BasePrediction


class Task[P: BasePrediction](Protocol):
    name: ClassVar[str]
    follows_linear_trends: ClassVar[bool]  # past the training range of a feature

    def normalize_outputs(self, outputs: Tensor) -> Tensor:
        """Convert logits to log probabilities along the last axis. Quantiles are unchanged."""

    def clamp_outputs(self, outputs: Tensor) -> Tensor:
        """Limit, in place, how strongly one member's normalized outputs can exclude a label."""

    def compute_row_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the log loss, or the squared error of the mean, of normalized `outputs`."""

    def fit_stacking_weights(
        self, outputs: Tensor, rows: Support, prior_weights: Sequence[float], penalty: float
    ) -> list[float]:
        """Return the weights that minimize the loss of `outputs` (model, row, output) on `rows`.

        `penalty` shrinks them towards `prior_weights`, and is measured in units of one row's loss.
        """

    def make_prediction(self, outputs: Tensor) -> P:
        """Convert an ensemble's outputs to a prediction."""

    def mix_predictions(self, draws: P) -> P:
        """Return the equally weighted mixture of arrays of shape (row, draw, ...)."""

    def shift_prediction(
        self, prediction: P, shift: Tensor, variance: Tensor, class_priors: Tensor
    ) -> P:
        """Add `shift` (row, response) and `variance` (row, 1), in units of `compute_response`."""

    def compute_response(self, rows: Support) -> Tensor:
        """Return one-hot labels, or the labels in their original units minus the median."""

    def compute_scalar_response(self, rows: Support) -> Tensor:
        """Return a one-dimensional summary of the response, of shape (row,)."""

    def count_changed_rows(self, before: P, after: P) -> int:
        """Return the number of rows whose prediction differs materially."""

    def flatten_prediction(self, prediction: P) -> Tensor:
        """Return one matrix whose elements are all on a scale of about 1, for comparisons."""


def compute_total_loss[P: BasePrediction](task: Task[P], outputs: Tensor, rows: Support) -> float:
    """Return the weighted sum of the losses of `outputs`, which need not be normalized."""
    losses = task.compute_row_losses(task.normalize_outputs(outputs), rows.y)
    return float(losses @ rows.weight.double())
