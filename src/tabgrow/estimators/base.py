"""The scikit-learn estimator around a `Model`, which the classifier and the regressor extend."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tabgrow.adaptation.report import GrowthReport
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.analysis.drift.detection import detect_drift, warn_of_severe_drift
from tabgrow.analysis.drift.result import DriftReport
from tabgrow.analysis.explanations.explainer import Explainer
from tabgrow.analysis.explanations.influence import find_influential_rows
from tabgrow.analysis.explanations.result import InfluentialRows
from tabgrow.analysis.tasks.factory import score_model
from tabgrow.backbones.loading import load_backbone
from tabgrow.backbones.protocol import Backbone
from tabgrow.backbones.quantiles import N_QUANTILES
from tabgrow.data.change import Change
from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import Column, Role
from tabgrow.data.deduplication.matching import EqualRows
from tabgrow.data.frame import Frame, to_frame
from tabgrow.data.targets import Target
from tabgrow.distillation.student import DEFAULT_MIN_COUNT
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.recipe import Recipe, resolve_recipe
from tabgrow.estimators import batches
from tabgrow.estimators.compact import CompactModel
from tabgrow.estimators.parameters import merge_roles, rename_roles, serialize_parameters
from tabgrow.estimators.prediction import DEFAULT_QUANTILES, BaseModel
from tabgrow.persistence.model_file import SavedModel, write_model
from tabgrow.predictors.protocol import PredictOptions
from tabgrow.tasks.predictions import NumpyPrediction
from tabgrow.training.base_model import warn_of_ignored_columns
from tabgrow.training.batch import read_training_data
from tabgrow.training.columns import drop_columns, rename_columns
from tabgrow.training.config import FitConfig
from tabgrow.training.fit import fit_model
from tabgrow.training.forget import forget_rows
from tabgrow.training.grow import grow_model, parse_method
from tabgrow.training.model import Model
from tabgrow.training.update import update_model
from tabgrow.utils.array_file import PathOrFile
from tabgrow.utils.deadline import Deadline
from tabgrow.utils.devices import raise_mmap_threshold, resolve_device
from tabgrow.utils.progress import ProgressCallback, ignore_progress, show_progress_bar
from tabgrow.utils.seeding import draw_seed
from tabgrow.utils.threads import limit_threads


class BaseTabGrow(BaseModel, BaseEstimator):  # type: ignore[misc]
    """An estimator whose fitted state is one immutable `Model`.

    Only `fit` modifies an estimator: the other methods return a shallow copy with another model.
    Those that train leave the caller's inference mode, since encoders and TabII need gradients.
    """

    target_type: ClassVar[type[Target]]
    model_: Model

    def __init__(
        self,
        *,
        mode: str | Recipe = "auto",
        backbone: str | Backbone = "builtin",
        roles: Mapping[str, Role] | None = None,
        time_limit: float | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.mode = mode
        self.backbone = backbone
        self.roles = roles
        self.time_limit = time_limit
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def target_(self) -> Target:
        return self.model_.target

    @property
    def columns_(self) -> dict[str, Column]:
        return dict(self.model_.columns)

    @property
    def column_resolver_(self) -> ColumnResolver:
        model = self.model_
        return ColumnResolver(
            names_by_stage=[schema.names for schema in model.schemas],
            required=model.required_columns,
            is_named=self.has_feature_names_,
            target_name=model.target.name,
            estimator_name=type(self).__name__,
            dropped=model.dropped_columns,
        )

    @property
    def ensemble_(self) -> Ensemble:
        """The main ensemble. Its type is internal."""
        assert self.model_.ensemble is not None
        return self.model_.ensemble

    @property
    def growth_(self) -> GrowthReport:
        """GrowthReport: The columns that the last `grow` added, and their validated gain."""
        if not self.model_.stages:
            raise AttributeError("growth_ is defined only on a model that `grow` returned.")
        return self.model_.stages[-1].report

    @property
    def change_(self) -> Change:
        """Change: The rows and columns that `update`, `forget` or `drop` changed."""
        if self.model_.change is None:
            raise AttributeError(
                "change_ is defined only on a model that `update`, `forget` or `drop` returned."
            )
        return self.model_.change

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to a raw table, discarding any previous fit.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            A pandas, polars, Arrow or NumPy table. It may have numbers, categories, dates, text
            and missing values.
        y : array-like of shape (n_samples,)
            The target. No value may be missing.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. Only their ratios matter: 2 counts a row twice, and 0 removes it.

        Returns
        -------
        self : estimator
            The fitted estimator.
        """
        options = self._make_fit_options(ignore_progress)  # the time limit includes parsing
        device = resolve_device(self.device)
        frame = to_frame(X)
        has_feature_names = frame.names is not None
        data, row_indices = read_training_data(
            frame, y, sample_weight, self.target_type, self.roles
        )
        with self._configure_runtime() as report_progress:
            backbone = load_backbone(self.backbone, device, data.target.regression)
            options = options._replace(report_progress=report_progress)
            model = fit_model(data, FitConfig(options, backbone, device, has_feature_names))
        warn_of_ignored_columns(model.schema)
        self.model_ = _remap_source_indices(model, row_indices)
        self.has_feature_names_ = has_feature_names
        return self

    @torch.inference_mode(False)
    def grow(
        self,
        X: Any,
        y: Any = None,
        *,
        method: str | TabIIRecipe = "auto",
        roles: Mapping[str, Role] | None = None,
        equal_rows: EqualRows = "auto",
    ) -> Self:
        """Return a new model that also uses the new columns of `X`.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Rows with the model's columns and new ones. If no column is new, the rows and their
            labels are added to those of the last `grow`.
        y : array-like of shape (n_samples,), default=None
            Labels, which may be None or NaN for any rows.
        method : {"auto", "tabii"} or TabIIRecipe, default="auto"
            "auto" fits a discriminant, and validates it on the labels if there are enough.
            "tabii" trains the adapter of the TabII paper.
        roles : dict, default=None
            Roles of the new columns, by name. Any column can be the "group" or "time" by which
            the validation folds are split.
        equal_rows : {"auto", "same", "new"}, default="auto"
            How a row that equals a stored row is matched, as in `update`.

        Returns
        -------
        model : estimator
            A fitted copy, whose `growth_` reports the columns that it uses. This one is unchanged.
        """
        check_is_fitted(self)
        recipe = parse_method(method)
        model = batches.fill_target_name(self.model_, y)
        batch = batches.read_growth_batch(
            model.target, self.column_resolver_, X, y, roles or {}, draw_seed(self.random_state)
        )
        batch = batch._replace(equal_rows=equal_rows)
        with self._configure_runtime() as report_progress:
            base_proba = self._predict_base_proba(batch.frame, batch.column_indices)
            config = self._make_refit_config(report_progress)
            return self._copy_with_model(grow_model(model, batch, base_proba, recipe, config))

    @torch.inference_mode(False)
    def update(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        roles: Mapping[str, Role] | None = None,
        equal_rows: EqualRows = "auto",
    ) -> Self:
        """Return a new model that is fitted on the stored rows and those of `X`.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            New rows, or the whole table. It may add columns and levels, and omit columns.
        y : array-like of shape (n_samples,), default=None
            Labels, which may add classes, and may be None or NaN for any rows.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights on the scale of those given to `fit`. None keeps the weights of stored rows.
        roles : dict, default=None
            Roles by column name, for new columns or to change a role.
        equal_rows : {"auto", "same", "new"}, default="auto"
            Whether a row that equals a stored row in every column is that row or a new one. "auto"
            raises a ValueError if the data are ambiguous. With an "id" column, rows match by ID.

        Returns
        -------
        model : estimator
            A fitted copy, whose `change_` reports what changed. This one is unchanged.
        """
        check_is_fitted(self)
        model = batches.fill_target_name(self.model_, y)
        batch = batches.read_update_batch(
            model, self.column_resolver_, X, y, sample_weight, roles or {}
        )
        batch = batch._replace(equal_rows=equal_rows)
        with self._configure_runtime() as report_progress:
            config = self._make_refit_config(report_progress)
            updated = self._copy_with_model(update_model(model, batch, config, score_model))
        if roles:  # so that a clone can be fitted to the updated table
            updated.roles = merge_roles(self.roles, roles)
        return updated

    @torch.inference_mode(False)
    def forget(self, X: Any, y: Any = None) -> Self:
        """Return a new model that is refitted without these rows.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The "id" column, or whole rows, or the "group" column to delete entire groups.
        y : array-like of shape (n_samples,), default=None
            The rows' labels, which distinguish rows whose other values are equal.

        Returns
        -------
        model : estimator
            A fitted copy that retains nothing derived from these rows. Its `change_.forgotten` is
            the number of deleted rows. This one is unchanged.
        """
        check_is_fitted(self)
        batch = batches.read_partial_batch(self.column_resolver_, X, y)
        with self._configure_runtime() as report_progress:
            config = self._make_refit_config(report_progress)
            return self._copy_with_model(forget_rows(self.model_, batch, config))

    @torch.inference_mode(False)
    def drop(self, columns: str | Sequence[str]) -> Self:
        """Return a new model without these columns or their stored values.

        Parameters
        ----------
        columns : str or sequence of str
            Column names. A model that was fitted on an array also accepts column indices.

        Returns
        -------
        model : estimator
            A fitted copy, which ignores these columns if a table has them. This one is unchanged.
        """
        check_is_fitted(self)
        names = [self._to_column_name(key) for key in np.atleast_1d(np.array(columns, object))]
        with self._configure_runtime() as report_progress:
            config = self._make_refit_config(report_progress)
            reduced = self._copy_with_model(drop_columns(self.model_, names, config))
        remaining = [name for name in self.columns_ if name not in reduced.change_.dropped]
        new_names = dict(zip(remaining, reduced.columns_, strict=True))
        reduced.roles = rename_roles(self.roles, list(self.columns_), new_names)
        return reduced

    def rename(self, mapping: Mapping[str, str]) -> Self:
        """Return a new model with other column names and the same predictions.

        Parameters
        ----------
        mapping : dict of str to str
            New names by old name. A model that was fitted on an array also accepts column indices
            as keys.

        Returns
        -------
        model : estimator
            A fitted copy. This one is unchanged.
        """
        check_is_fitted(self)
        names = {self._to_column_name(old): str(new) for old, new in mapping.items()}
        renamed = self._copy_with_model(rename_columns(self.model_, names))
        renamed.has_feature_names_ = self.has_feature_names_ or bool(names)
        new_names = dict(zip(self.columns_, renamed.columns_, strict=True))
        renamed.roles = rename_roles(self.roles, list(self.columns_), new_names)
        return renamed

    def check(self, X: Any, y: Any = None) -> DriftReport:
        """Detect distribution shift between `X` and the training rows, column by column.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The rows to check, of which up to 20,000 are sampled.
        y : array-like of shape (n_samples,), default=None
            Labels, which may be None or NaN for any rows. They are used only for `scores`.

        Returns
        -------
        report : DriftReport
            Each shift and its effect on the predictions. `alerts` is empty unless a column is
            missing, cannot be parsed, or has shifted enough to affect the predictions.
        """
        check_is_fitted(self)
        batch = batches.read_partial_batch(self.column_resolver_, X, y)
        with self._configure_runtime():
            return detect_drift(self.model_, batch.frame, batch.column_indices, batch.labels)

    def influential_rows(self, X: Any, n: int = 5) -> InfluentialRows:
        """Find the training rows with the largest weight in each row's prediction.

        A training row's weight is its similarity to the query in the model's embedding. It is not
        the effect of refitting without that row.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The query rows.
        n : int, default=5
            The number of training rows per query. A smaller context gives fewer.

        Returns
        -------
        rows : InfluentialRows
            Their `positions`, `shares` and `labels`, each of shape (n_samples, n).
        """
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        frame = to_frame(X)
        column_indices = self._resolve_columns(frame)
        x = self._make_explainer().encode_queries(frame, column_indices)
        with self._configure_runtime():
            return find_influential_rows(self.model_, x, n)

    @torch.inference_mode(False)
    def compact(self, X: Any = None, *, min_count: int = DEFAULT_MIN_COUNT) -> CompactModel:
        """Distill the model into a small, frozen one that stores no training rows.

        Parameters
        ----------
        X : table of shape (n_samples, n_features), default=None
            Rows on which `fidelity_` is measured. They are not trained on. By default it is
            measured on synthetic rows.
        min_count : int, default=5
            The number of training rows in which a level or a word must occur to be stored.

        Returns
        -------
        model : CompactClassifier or CompactRegressor
            A model that predicts without PyTorch. Its `fidelity_` reports how far its predictions
            are from this model's.
        """
        # This imports scikit-learn's trees and `scipy.stats`, which prediction does not need.
        from tabgrow.distillation.training.pipeline import distill_model, measure_fidelity

        check_is_fitted(self)
        expected = None if X is None else self._predict_outputs(X)
        seed = draw_seed(self.random_state)
        with self._configure_runtime() as report_progress:
            student = distill_model(
                self.model_,
                self.column_resolver_,
                self._predict_features,
                min_count,
                seed,
                report_progress,
            )
        if expected is not None and len(expected.expected_value):
            actual = CompactModel.from_student(student)._predict_outputs(X)
            fidelity = measure_fidelity(actual, expected, student, is_synthetic=False)
            student = replace(student, fidelity=fidelity)
        compact_model = CompactModel.from_student(student)
        compact_model._permissions = self._permissions
        return compact_model

    def export(
        self, path: str | PathLike[str], quantiles: Sequence[float] = DEFAULT_QUANTILES
    ) -> None:
        """Distill the model with `compact()`, and write the result as an ONNX file.

        Parameters
        ----------
        path : str or path-like
            The output file. Its graph takes the raw columns as inputs.
        quantiles : sequence of float, default=(0.05, 0.5, 0.95)
            The quantile levels that a regressor's graph outputs.

        Warns
        -----
        UserWarning
            Always, to report the fidelity of the exported model. Call `compact().export(path)`
            to avoid it.
        """
        from tabgrow.distillation.onnx.export import check_exportable

        check_is_fitted(self)
        check_exportable(Path(path), self.columns_.values())
        compact_model = self.compact()
        compact_model.export(path, quantiles)
        warnings.warn(
            f"A compact model was made and exported. {compact_model.fidelity_}", stacklevel=2
        )

    def save(self, path: PathOrFile) -> None:
        """Write the model to one file, which `tabgrow.load` reads.

        The file includes the training rows, so protect it like the table.

        Parameters
        ----------
        path : str, path-like or binary file object
            The destination. If writing to a path fails, an existing file is left intact.
        """
        check_is_fitted(self)
        parameters = serialize_parameters(self.get_params(deep=False), self.target_)
        saved = SavedModel(
            self.model_, self.has_feature_names_, parameters, self._describe_external_estimator()
        )
        write_model(path, saved, self._permissions)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags

    def _resolve_columns(self, frame: Frame) -> dict[str, int]:
        check_is_fitted(self)
        return super()._resolve_columns(frame)

    def _predict_outputs(self, X: Any) -> NumpyPrediction:
        frame = to_frame(X)
        column_indices = self._resolve_columns(frame)
        model = self.model_
        if not frame.n_rows:
            outputs = torch.empty(0, model.target.n_classes or N_QUANTILES, dtype=torch.float64)
            return self._apply_class_weight(model.task.make_prediction(outputs).to_numpy())
        with self._configure_runtime() as report_progress:
            x = model.encode_frame(frame, column_indices)
            warn_of_severe_drift(model, x, column_indices)
            base_proba = self._predict_base_proba(frame, column_indices)
            prediction = model.predict(x, PredictOptions(report_progress, base_proba))
        return self._apply_class_weight(prediction.to_numpy())

    def _predict_features(self, x: Tensor) -> NumpyPrediction:
        """Predict rows that `Model.encode_frame` has encoded."""
        return self._apply_class_weight(self.model_.predict(x).to_numpy())

    def _make_explainer(self) -> Explainer:
        return Explainer.from_model(self.model_, self._predict_features, self._configure_runtime)

    def _apply_class_weight(self, prediction: NumpyPrediction) -> NumpyPrediction:
        return prediction

    def _predict_base_proba(self, frame: Frame, column_indices: Mapping[str, int]) -> Tensor:
        """Return an external estimator's probabilities (row, class), or else shape (row, 0)."""
        return torch.empty(frame.n_rows, 0, dtype=torch.float64, device=self.model_.device)

    def _describe_external_estimator(self) -> dict[str, Any] | None:
        """Return what a model file stores in place of an external estimator."""
        return None

    def _make_fit_options(self, report_progress: ProgressCallback) -> FitOptions:
        seed = draw_seed(self.random_state)
        deadline = Deadline(self.time_limit)
        return FitOptions(resolve_recipe(self.mode), seed, report_progress, deadline)

    def _make_refit_config(self, report_progress: ProgressCallback) -> FitConfig:
        options = self._make_fit_options(report_progress)
        return FitConfig(options, self.model_.backbone, self.model_.device, self.has_feature_names_)

    def _copy_with_model(self, model: Model) -> Self:
        estimator = copy.copy(self)
        estimator.model_ = model
        return estimator

    def _to_column_name(self, key: object) -> str:
        """Convert an array's column index to its generated name."""
        is_index = not self.has_feature_names_ and str(key).isdigit()
        return f"x{key}" if is_index else str(key)

    @contextmanager
    def _configure_runtime(self) -> Iterator[ProgressCallback]:
        """Apply `n_jobs` and `verbose` for the duration of a call."""
        raise_mmap_threshold()
        with limit_threads(self.n_jobs), show_progress_bar(self.verbose) as report_progress:
            yield report_progress


def _remap_source_indices(model: Model, row_indices: NDArray[np.int64]) -> Model:
    """Make the ensemble's source indices refer to the table given to `fit`.

    `row_indices` has the index in that table of each row of the training data.
    """
    ensemble = model.ensemble
    assert ensemble is not None
    source_indices = torch.as_tensor(row_indices, device=model.device)[ensemble.source_indices]
    return model.replace_ensemble(replace(ensemble, source_indices=source_indices))
