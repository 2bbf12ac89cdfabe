"""The full model, as distillation uses it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tabgrow.data.encoding import encode_rows
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.input_encoding import Floats
from tabgrow.tasks.predictions import NumpyPrediction
from tabgrow.training.model import Model

type PredictFunction = Callable[[torch.Tensor], NumpyPrediction]


class Teacher(NamedTuple):
    model: Model
    predict_function: PredictFunction  # unlike `model.predict`, it applies the class weights

    @property
    def feature_count(self) -> int:
        return len(self.model.feature_columns)

    def encode_rows(self, rows: TrainingData) -> Floats:
        """Return the teacher's features (row, feature), which differ from the student's."""
        return np.hstack([encode_rows(schema, rows) for schema in self.model.schemas])

    def predict(self, x: Floats) -> NumpyPrediction:
        return self.predict_function(torch.as_tensor(x, device=self.model.device))
