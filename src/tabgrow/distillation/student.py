"""The complete state of a compact model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.schema import Schema
from tabgrow.data.targets import Target
from tabgrow.distillation.fidelity import Fidelity
from tabgrow.distillation.heads import Head, make_head
from tabgrow.distillation.input_encoding import Floats
from tabgrow.distillation.network import Network
from tabgrow.tasks.predictions import NumpyPrediction

DEFAULT_MIN_COUNT = 5  # training rows for a level, and distinct texts for a term


@dataclass(frozen=True, eq=False)
class Student:
    target: Target
    schema: Schema  # of all columns, including those that `grow` added
    header: ColumnResolver
    network: Network
    # For classification, the class frequencies in the training rows. For regression, the mean and
    # the standard deviation of the teacher's predicted means.
    baseline: list[float]
    background_samples: Floats  # (row, feature) for explanations; each feature is permuted
    min_count: int
    fidelity: Fidelity | None = None  # None only during distillation

    @cached_property
    def head(self) -> Head:
        return make_head(self.target, self.baseline)

    def predict(self, x: Floats) -> NumpyPrediction:
        """`x` (row, feature) is from `schema.encode`."""
        return self.head.make_prediction(self.network.forward(x).astype(np.float64))
