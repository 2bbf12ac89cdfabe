"""The classification task. `Task` documents the methods."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import scipy  # imports its submodules lazily
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import nll_loss

from tabgrow.backbones.protocol import Support
from tabgrow.tasks.predictions import ClassPrediction
from tabgrow.tasks.stacking import minimize_stacking_loss

MIN_LOG_PROBABILITY = -20.0
MAX_LOGIT_SHIFT = 5


class ClassificationTask:
    name: ClassVar[str] = "classification"
    follows_linear_trends: ClassVar[bool] = False

    def normalize_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(-1)

    def clamp_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.clamp_(min=MIN_LOG_PROBABILITY)

    def compute_row_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nll_loss(outputs, y, reduction="none")

    def fit_stacking_weights(
        self, outputs: Tensor, rows: Support, prior_weights: Sequence[float], penalty: float
    ) -> list[float]:
        return fit_logit_weights(outputs, rows.y, rows.weight, prior_weights, penalty)

    def make_prediction(self, outputs: Tensor) -> ClassPrediction[Tensor]:
        return ClassPrediction(outputs.softmax(1))

    def mix_predictions(self, draws: ClassPrediction[Tensor]) -> ClassPrediction[Tensor]:
        return ClassPrediction(draws.proba.mean(1))

    def shift_prediction(
        self,
        prediction: ClassPrediction[Tensor],
        shift: Tensor,
        variance: Tensor,
        class_priors: Tensor,
    ) -> ClassPrediction[Tensor]:
        """The variance raises the temperature, which moves the prediction towards the priors."""
        priors = (class_priors + 0.01).expand_as(prediction.proba)
        log_ratios = (prediction.proba / priors + 1e-9).log()
        log_ratios = log_ratios + (shift / priors).clamp(-MAX_LOGIT_SHIFT, MAX_LOGIT_SHIFT)
        inverse_temperature = (1 + variance / (priors * (1 - priors)).mean()).rsqrt()
        return self.make_prediction(log_ratios * inverse_temperature + priors.log())

    def compute_response(self, rows: Support) -> Tensor:
        return rows.targets.double()

    def compute_scalar_response(self, rows: Support) -> Tensor:
        """Return the indicator of the majority class."""
        return (rows.y == rows.weight_per_class.argmax()).double()

    def count_changed_rows(
        self, before: ClassPrediction[Tensor], after: ClassPrediction[Tensor]
    ) -> int:
        return int((after.proba.argmax(1) != before.proba.argmax(1)).sum())

    def flatten_prediction(self, prediction: ClassPrediction[Tensor]) -> Tensor:
        return prediction.proba


def fit_logit_weights(
    log_proba: Tensor, y: Tensor, weight: Tensor, prior_weights: Sequence[float], penalty: float
) -> list[float]:
    """Return the stacking weights with the lowest log loss for `log_proba` (model, row, class).

    Their sum is unconstrained, and acts as an inverse temperature.
    """
    logits = log_proba.cpu().numpy()
    labels = y.cpu().numpy()
    row_weight = (weight / weight.mean()).cpu().numpy()
    row_indices = np.arange(len(labels))

    def compute_loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        stacked = scipy.special.log_softmax(np.einsum("m,mrc->rc", weights, logits), axis=1)
        loss = -(row_weight * stacked[row_indices, labels]).sum()
        row_gradients = (logits * np.exp(stacked)).sum(2) - logits[:, row_indices, labels]
        return loss, (row_gradients * row_weight).sum(1)

    return minimize_stacking_loss(compute_loss, prior_weights, penalty, sum_to_one=False)
