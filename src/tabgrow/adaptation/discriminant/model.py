"""The fitted state of the default adaptation method, and its prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tabgrow.adaptation.discriminant.network import Discriminant
from tabgrow.adaptation.discriminant.residuals import Residualizer
from tabgrow.adaptation.rows import MIN_PROBABILITY, AdaptationRows
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor
from tabgrow.tasks.predictions import ClassPrediction

MAX_BLOCK_ELEMENTS = 2**16  # rows times classes
MIN_BLOCK_ROWS = 256
MAX_BLOCK_ROWS = 8192

# The indices of the components: the base model, the discriminants without and with labels, and the
# ensemble.
BASE, UNSUPERVISED, SUPERVISED, ENSEMBLE = range(4)


@dataclass(frozen=True)
class DiscriminantModel:
    """A stack of the base model, discriminants of the new columns, and an optional ensemble."""

    residualizer: Residualizer
    discriminants: Sequence[Discriminant]
    # Fitted to the base and new features of the labelled rows.
    ensemble: Predictor[ClassPrediction[Tensor]] | None = None
    weights: Sequence[float] = (0.0, 1.0)  # the stacking weights of the components

    def predict_components(
        self, rows: AdaptationRows, options: PredictOptions = DEFAULT_OPTIONS
    ) -> Tensor:
        """Return log probabilities of shape (component, row, class)."""
        # The rounding of float32 would make a row's prediction depend on its batch.
        float64_rows = AdaptationRows(*(field.double() for field in rows))
        residuals = self.residualizer(float64_rows)
        base_log_proba = float64_rows.base_log_proba
        components = [base_log_proba]
        for discriminant in self.discriminants:
            components.append(discriminant(residuals, base_log_proba))
        if self.ensemble is not None:
            proba = self.ensemble.predict(rows.all_features, options).proba
            components.append((proba + MIN_PROBABILITY).log())
        return torch.stack(components)

    def predict_proba(
        self, rows: AdaptationRows, options: PredictOptions = DEFAULT_OPTIONS
    ) -> Tensor:
        block_size = MAX_BLOCK_ELEMENTS // rows.base_proba.shape[1]
        log_proba_blocks = [
            combine_components(self.predict_components(block, options), self.weights)
            for block in rows.split(max(MIN_BLOCK_ROWS, min(MAX_BLOCK_ROWS, block_size)))
        ]
        return torch.cat(log_proba_blocks).exp()


def combine_components(log_proba: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the normalized weighted sum of `log_proba` (component, row, class).

    The weight of an absent ensemble is ignored.
    """
    component_weights = log_proba.new_tensor(weights[: len(log_proba)])
    return torch.tensordot(component_weights, log_proba, 1).log_softmax(1)
