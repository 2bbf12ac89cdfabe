"""The regression task. `Task` documents the methods.

Values in the target's original units are centered on its median wherever they are summed, which
preserves the precision of a target that is far from zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import N_QUANTILES, NORMAL_SCORES
from tabgrow.data.targets import RegressionTarget
from tabgrow.tasks.predictions import QuantilePrediction
from tabgrow.tasks.stacking import minimize_stacking_loss

MIN_MATERIAL_CHANGE = 0.1  # in standard deviations of the earlier prediction


@dataclass(frozen=True)
class RegressionTask:
    target: RegressionTarget
    name: ClassVar[str] = "regression"
    follows_linear_trends: ClassVar[bool] = True

    def normalize_outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def clamp_outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def compute_row_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.mean(1) - y).square()

    def fit_stacking_weights(
        self, outputs: Tensor, rows: Support, prior_weights: Sequence[float], penalty: float
    ) -> list[float]:
        """The loss is the Gaussian negative log likelihood at the prior weights' error variance."""
        row_scale = (rows.weight / rows.weight.mean()).sqrt()
        errors = ((outputs.mean(2) - rows.y) * row_scale).cpu().numpy()
        variance = np.square(np.array(prior_weights) @ errors).mean() + 1e-30
        gram = errors @ errors.T / variance / 2

        def compute_loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            return weights @ gram @ weights, 2 * (gram @ weights)

        return minimize_stacking_loss(compute_loss, prior_weights, penalty, sum_to_one=True)

    def make_prediction(self, outputs: Tensor) -> QuantilePrediction[Tensor]:
        return QuantilePrediction(outputs, self.compute_centered_mean(outputs) + self.target.median)

    def mix_predictions(self, draws: QuantilePrediction[Tensor]) -> QuantilePrediction[Tensor]:
        pooled = draws.quantiles.flatten(1).sort(1).values
        quantiles = pooled.unflatten(1, (N_QUANTILES, -1)).mean(2)
        return QuantilePrediction(quantiles, draws.mean.mean(1))

    def shift_prediction(
        self,
        prediction: QuantilePrediction[Tensor],
        shift: Tensor,
        variance: Tensor,
        class_priors: Tensor,
    ) -> QuantilePrediction[Tensor]:
        """Each quantile's distance from the median grows in quadrature, as a normal one's would."""
        values = shift.new_tensor(self._decode_values(prediction.quantiles))
        middle = N_QUANTILES // 2
        median = values[:, middle - 1 : middle + 1].mean(1, keepdim=True)
        scores = NORMAL_SCORES.to(values)
        distances = (values - median).hypot(variance.sqrt() * scores)
        values = median + shift + scores.sign() * distances
        quantiles = self.target.encode(values.cpu().numpy().ravel()).reshape(values.shape)
        mean = self.target.clip_to_bounds((prediction.mean + shift[:, 0]).cpu().numpy())
        return QuantilePrediction(shift.new_tensor(quantiles), shift.new_tensor(mean))

    def compute_response(self, rows: Support) -> Tensor:
        return self.decode_labels(rows.y)[:, None]

    def compute_scalar_response(self, rows: Support) -> Tensor:
        return self.decode_labels(rows.y)

    def count_changed_rows(
        self, before: QuantilePrediction[Tensor], after: QuantilePrediction[Tensor]
    ) -> int:
        change = (after.quantiles - before.quantiles).mean(1).abs()
        return int((change > MIN_MATERIAL_CHANGE * before.quantiles.std(1)).sum())

    def flatten_prediction(self, prediction: QuantilePrediction[Tensor]) -> Tensor:
        encoded_mean = self.target.encode(prediction.mean.cpu().numpy())
        return torch.column_stack([prediction.quantiles, prediction.mean.new_tensor(encoded_mean)])

    def compute_centered_mean(self, quantiles: Tensor) -> Tensor:
        """Return the mean of encoded `quantiles` in original units, minus the median."""
        centered = self._decode_values(quantiles) - self.target.median
        return torch.as_tensor(centered.mean(1), device=quantiles.device)

    def decode_labels(self, y: Tensor) -> Tensor:
        """Return labels in original units minus the median, with extreme outliers clipped."""
        target = self.target
        clipping = replace(target, lower_bound=target.min_label, upper_bound=target.max_label)
        return RegressionTask(clipping).compute_centered_mean(y.double()[:, None])

    def _decode_values(self, encoded: Tensor) -> NDArray[np.float64]:
        return self.target.clip_predictions(self.target.decode(encoded.cpu().numpy()))
