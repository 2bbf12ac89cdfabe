"""A fitted model: its tree of predictors, its columns and its training data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tabgrow.adaptation.stage import Stage
from tabgrow.backbones.protocol import Backbone
from tabgrow.data.change import Change
from tabgrow.data.column_types import Column
from tabgrow.data.frame import Frame
from tabgrow.data.schema import Schema
from tabgrow.data.serialization import deserialize_data
from tabgrow.data.targets import Target
from tabgrow.data.training_data import TrainingData
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.out_of_fold import OutOfFold
from tabgrow.predictors.groups import GroupDetector
from tabgrow.predictors.protocol import (
    DEFAULT_OPTIONS,
    PredictOptions,
    Predictor,
    find_predictors,
    map_predictors,
)
from tabgrow.tasks.predictions import Prediction
from tabgrow.tasks.protocol import Task


@dataclass(frozen=True, eq=False)
class Model:
    target: Target
    schema: Schema  # of the base predictor's columns
    backbone: Backbone
    predictor: Predictor[Any]  # the base predictor, inside one `Stage` for each `grow`
    stored_data: TrainingData | bytes  # a file's rows stay serialized until they are needed
    groups: GroupDetector | None = None  # of the base predictor's rows
    dropped_columns: Sequence[str] = ()
    change: Change | None = None

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> Prediction[Tensor]:
        """`x` is from `encode_frame`."""
        return self.predictor.predict(x, options)

    def encode_frame(self, frame: Frame, column_indices: Mapping[str, int]) -> Tensor:
        """Return the base predictor's features, followed by each stage's."""
        features = np.hstack([schema.encode(frame, column_indices) for schema in self.schemas])
        return torch.as_tensor(features, device=self.device)

    def make_out_of_fold(self) -> Model:
        """Return a model that predicts each training row as if it had been fitted without it."""
        stage_ensembles = [child for stage in self.stages for child in stage.get_children()[1:]]
        memorizing = [self.ensemble, *stage_ensembles]

        def wrap_ensemble(node: Predictor[Any]) -> Predictor[Any]:
            return OutOfFold(node) if isinstance(node, Ensemble) and node in memorizing else node

        return replace(self, predictor=map_predictors(self.predictor, wrap_ensemble))

    def replace_ensemble(self, ensemble: Ensemble) -> Model:
        """Return the model with another main ensemble, inside the same corrections."""
        previous = self.ensemble
        predictor = map_predictors(
            self.predictor, lambda node: ensemble if node is previous else node
        )
        return replace(self, predictor=predictor)

    def truncate_stages(self, count: int) -> Model:
        """Return the model with only its first `count` stages."""
        return (
            replace(self, predictor=self.stages[count].base) if count < len(self.stages) else self
        )

    @cached_property
    def data(self) -> TrainingData:
        data = self.stored_data
        return deserialize_data(data, self.target) if isinstance(data, bytes) else data

    @property
    def task(self) -> Task[Any]:
        return self.predictor.task

    @cached_property
    def stages(self) -> list[Stage]:
        """In the order in which they were added."""
        return find_predictors(self.predictor, Stage)[::-1]

    @property
    def base_predictor(self) -> Predictor[Any]:
        return self.stages[0].base if self.stages else self.predictor

    @cached_property
    def ensemble(self) -> Ensemble | None:
        """The main ensemble, or None for a model that was grown from an external estimator."""
        return next(iter(find_predictors(self.base_predictor, Ensemble)), None)

    @property
    def ensembles(self) -> list[Ensemble]:
        return find_predictors(self.predictor, Ensemble)

    @property
    def schemas(self) -> list[Schema]:
        return [self.schema, *(stage.schema for stage in self.stages)]

    @property
    def used_stage_count(self) -> int:
        """The number of stages up to the last one that changes predictions."""
        numbers = (n for n, stage in enumerate(self.stages, 1) if stage.method is not None)
        return max(numbers, default=0)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {column.name: column for schema in self.schemas for column in schema.columns}

    @property
    def required_columns(self) -> list[str]:
        """An external estimator needs all of its columns."""
        return self.schema.names if self.ensemble is None else self.schema.used_names

    @property
    def feature_columns(self) -> list[str]:
        """The name of the column that each feature comes from."""
        return [schema.names[index] for schema in self.schemas for index in schema.source_indices]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.ensemble is None else self.ensemble.rows.x.device

    @property
    def categorical(self) -> Tensor:
        flags = np.concatenate([schema.categorical for schema in self.schemas])
        return torch.as_tensor(flags, device=self.device)


def list_group_and_time_features(schema: Schema) -> list[int]:
    indices = (schema.find_role_feature(role) for role in ("group", "time"))
    return [index for index in indices if index is not None]
