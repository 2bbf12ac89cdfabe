"""A predictor that uses only some of the features."""

from dataclasses import dataclass

from torch import Tensor

from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Wrapper
from tabgrow.tasks.predictions import BasePrediction


@dataclass(frozen=True, eq=False)
class FeatureSubset[P: BasePrediction](Wrapper[P]):
    feature_indices: Tensor

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        return self.base.predict(x[:, self.feature_indices], options)

    def validate_state(self) -> None:
        expected = self.rows.x.shape[1]
        if len(self.feature_indices) != expected:
            raise ValueError(f"a subset has {len(self.feature_indices)} features, not {expected}")
