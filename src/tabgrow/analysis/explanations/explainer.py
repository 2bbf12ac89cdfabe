"""Permutation importance and Shapley values by column name, for a full or a compact model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from tabgrow.analysis.explanations.result import Explanation
from tabgrow.analysis.explanations.shapley import estimate_shapley_values, select_background_rows
from tabgrow.data.frame import Frame
from tabgrow.data.targets import Target
from tabgrow.distillation.student import Student
from tabgrow.ensemble.importance import (
    MAX_IMPORTANCE_COLUMNS,
    PredictFunction,
    compute_permutation_importance,
    select_important_columns,
)
from tabgrow.tasks.predictions import NumpyPrediction
from tabgrow.training.model import Model
from tabgrow.utils.progress import ProgressCallback, show_progress_bar

OTHER_COLUMNS = "(other columns)"
MIN_IMPORTANCE_ROWS = 3
MAX_IMPORTANCE_ROWS = 500
BACKGROUND_REPEATS = 20  # a compact model stores too few rows for permutation importance

type RuntimeFactory = Callable[[], AbstractContextManager[ProgressCallback]]


@dataclass(frozen=True, eq=False)
class Explainer:
    target: Target
    column_names: list[str]  # of the used columns, in the order of the table given to `fit`
    feature_columns: list[str]  # the name of the column that each feature comes from
    encode_frame: Callable[[Frame, Mapping[str, int]], Tensor]
    predict: PredictFunction
    configure_runtime: RuntimeFactory
    importance_rows: Tensor  # features like those of the training rows, in random order
    background: Tensor  # the features from which Shapley values are measured
    added_columns: Sequence[str] = ()  # by `grow`; they are missing in `background`

    @classmethod
    def from_model(
        cls,
        model: Model,
        predict_features: Callable[[Tensor], NumpyPrediction],
        configure_runtime: RuntimeFactory,
    ) -> Explainer:
        assert model.ensemble is not None
        feature_columns = model.feature_columns

        def pad_features(x: Tensor) -> Tensor:
            return pad(x, (0, len(feature_columns) - x.shape[1]), value=torch.nan)

        return cls(
            target=model.target,
            column_names=[name for name, column in model.columns.items() if column.feature_count],
            feature_columns=feature_columns,
            encode_frame=model.encode_frame,
            predict=lambda x: torch.as_tensor(predict_features(x).expected_value, device=x.device),
            configure_runtime=configure_runtime,
            importance_rows=pad_features(_sample_rows(_get_latest_features(model))),
            background=pad_features(select_background_rows(model.ensemble.rows)),
            added_columns=[
                name
                for stage in model.stages
                for name in list(stage.report.used)[:MAX_IMPORTANCE_COLUMNS]
            ],
        )

    @classmethod
    def from_student(cls, student: Student, verbose: bool) -> Explainer:
        schema = student.schema
        repeated_rows = np.tile(student.background_samples, (BACKGROUND_REPEATS, 1))
        importance_rows = np.random.default_rng(0).permuted(repeated_rows, axis=0)
        return cls(
            target=student.target,
            column_names=schema.used_names,
            feature_columns=[schema.columns[index].name for index in schema.source_indices],
            encode_frame=lambda frame, indices: torch.as_tensor(schema.encode(frame, indices)),
            predict=lambda x: torch.as_tensor(student.predict(x.numpy()).expected_value),
            configure_runtime=lambda: show_progress_bar(verbose),
            importance_rows=torch.as_tensor(importance_rows),
            background=torch.as_tensor(student.background_samples),
        )

    def encode_queries(self, frame: Frame, column_indices: Mapping[str, int]) -> Tensor:
        if not frame.n_rows:
            raise ValueError("X has no rows to explain.")
        return self.encode_frame(frame, column_indices)

    def compute_importance(
        self, frame: Frame, column_indices: Mapping[str, int]
    ) -> dict[str, float]:
        x = self.encode_queries(frame, column_indices)
        if len(x) < MIN_IMPORTANCE_ROWS:
            raise ValueError(
                f"Permutation importance needs at least {MIN_IMPORTANCE_ROWS} rows, but X has "
                f"{len(x)}."
            )
        return self._compute_feature_importance(_sample_rows(x))

    def compute_background_importance(self) -> dict[str, float]:
        return self._compute_feature_importance(self.importance_rows)

    def explain_rows(self, frame: Frame, column_indices: Mapping[str, int]) -> Explanation:
        x = self.encode_queries(frame, column_indices)
        with self.configure_runtime() as report_progress:
            selected = self._select_explained_columns()
            # Each selected column is one player, and all other columns are the last player.
            players = self._source_indices.new_full((len(self.column_names),), len(selected))
            players[selected] = torch.arange(len(selected), device=x.device)
            baseline, contributions = estimate_shapley_values(
                self.predict, x, self.background, players[self._source_indices], report_progress
            )
        names = [self.column_names[index] for index in selected]
        if contributions.shape[1] > len(names):
            names.append(OTHER_COLUMNS)
        values = np.full((len(x), len(names)), np.nan, object)
        for index, name in enumerate(names):
            if name in column_indices:
                values[:, index] = frame.get_display_values(column_indices[name])
        # A regressor has one output, whose axis is removed.
        return Explanation(
            columns=names,
            baseline=baseline.squeeze(-1).cpu().numpy(),
            contributions=contributions.squeeze(-1).cpu().numpy(),
            values=values,
            target=self.target,
        )

    def _select_explained_columns(self) -> list[int]:
        """Return the sorted indices of the added columns and of the most important other ones."""
        sources = self._source_indices
        added = [self.column_names.index(name) for name in self.added_columns]
        other_sources = sources.where(~torch.isin(sources, sources.new_tensor(added)), -1)
        important = select_important_columns(self.predict, self.importance_rows, other_sources)
        return sorted([*important.tolist(), *added])

    def _compute_feature_importance(self, x: Tensor) -> dict[str, float]:
        with self.configure_runtime():
            importance = compute_permutation_importance(self.predict, x, self._source_indices)
        return {self.column_names[index]: value for index, value in importance.items()}

    @cached_property
    def _source_indices(self) -> Tensor:
        """The index in `column_names` of each feature's column."""
        indices = {name: index for index, name in enumerate(self.column_names)}
        source_indices = [indices[name] for name in self.feature_columns]
        return torch.tensor(source_indices, device=self.importance_rows.device)


def _get_latest_features(model: Model) -> Tensor:
    """Return the training features of the last stage that stores some, or else of the ensemble."""
    for stage in reversed(model.stages):
        if stage.sample is not None:
            output_count = len(stage.bins.means) if stage.bins else model.target.n_classes
            return stage.sample[:, :-output_count]  # without the base model's outputs
    assert model.ensemble is not None
    return model.ensemble.rows.x


def _sample_rows(x: Tensor) -> Tensor:
    order = torch.randperm(len(x), generator=Generator().manual_seed(0))
    return x[order[:MAX_IMPORTANCE_ROWS].to(x.device)]
