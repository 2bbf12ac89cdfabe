"""The leaf of a model that was grown from another library's estimator."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.tasks.predictions import ClassPrediction


class ExternalPredictor:
    """Returns `options.base_proba`. The estimator reads raw tables, so the caller runs it."""

    task = ClassificationTask()

    @property
    def rows(self) -> Support:
        raise AttributeError("The training rows of an external estimator are not available.")

    def predict(
        self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS
    ) -> ClassPrediction[Tensor]:
        assert options.base_proba is not None
        return ClassPrediction(options.base_proba)

    def get_children(self) -> Sequence[Predictor[Any]]:
        return []

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        return self

    def validate_state(self) -> None:
        pass
