"""The estimators that `compact()` returns. They predict without PyTorch and scikit-learn."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import Column
from tabgrow.data.frame import to_frame
from tabgrow.data.targets import Target
from tabgrow.distillation.fidelity import Fidelity
from tabgrow.distillation.parallel import predict_in_parallel
from tabgrow.distillation.record_encoder import RecordEncoder
from tabgrow.distillation.student import Student
from tabgrow.estimators.prediction import (
    DEFAULT_QUANTILES,
    BaseModel,
    ClassPredictionMixin,
    QuantilePredictionMixin,
)
from tabgrow.persistence.compact_file import write_student
from tabgrow.tasks.predictions import NumpyPrediction
from tabgrow.utils.array_file import PathOrFile

if TYPE_CHECKING:
    from tabgrow.analysis.explanations.explainer import Explainer


class CompactModel(BaseModel):
    """An estimator around a distilled network. It is frozen, and stores no training rows."""

    def __init__(self, student: Student) -> None:
        self.compact_ = student
        self.has_feature_names_ = student.header.is_named
        self.n_jobs: int | None = None
        self.verbose = False
        self._record_encoder = RecordEncoder(student.schema, student.header)

    @staticmethod
    def from_student(student: Student) -> CompactModel:
        """Return the compact estimator for the student's task. This is internal."""
        estimator_class = CompactRegressor if student.target.regression else CompactClassifier
        return estimator_class(student)

    @property
    def target_(self) -> Target:
        return self.compact_.target

    @property
    def columns_(self) -> dict[str, Column]:
        return {column.name: column for column in self.compact_.schema.columns}

    @property
    def column_resolver_(self) -> ColumnResolver:
        return replace(
            self.compact_.header,
            is_named=self.has_feature_names_,
            estimator_name=type(self).__name__,
        )

    @property
    def fidelity_(self) -> Fidelity:
        """Fidelity: How far the predictions are from those of the full model."""
        assert self.compact_.fidelity is not None
        return self.compact_.fidelity

    def set_params(self, **settings: Any) -> Self:
        """Set the runtime parameters. No other parameter of a compact model can change.

        Parameters
        ----------
        **settings
            `n_jobs`, the number of threads, and `verbose`, whether `explain` shows progress.

        Returns
        -------
        self : estimator
            This model.
        """
        if unsupported := sorted(settings.keys() - {"n_jobs", "verbose"}):
            raise ValueError(
                "A compact model is frozen, so only n_jobs and verbose can be set, not "
                f"{unsupported}."
            )
        vars(self).update(settings)
        return self

    def save(self, path: PathOrFile) -> None:
        """Write the model to one file, which `tabgrow.load` reads.

        Parameters
        ----------
        path : str, path-like or binary file object
            The destination. If writing to a path fails, an existing file is left intact.
        """
        write_student(path, self.compact_, self._permissions)

    def compact(self) -> Self:
        """Return this model, which is already compact.

        Returns
        -------
        self : estimator
            This model.
        """
        return self

    def export(
        self, path: str | PathLike[str], quantiles: Sequence[float] = DEFAULT_QUANTILES
    ) -> None:
        """Write the model as an ONNX file.

        Parameters
        ----------
        path : str or path-like
            The output file. Its graph takes the raw columns as inputs.
        quantiles : sequence of float, default=(0.05, 0.5, 0.95)
            The quantile levels that a regressor's graph outputs.
        """
        from tabgrow.distillation.onnx.export import write_onnx_file

        write_onnx_file(Path(path), self.compact_, quantiles, self._permissions)

    def _raise_rows_required(self, *_: Any, **__: Any) -> NoReturn:
        """Raise a TypeError, as this method needs the training rows. Call it on the full model."""
        raise TypeError(
            "This method needs the training data, and a compact model holds no rows. Call it on "
            "the full model, and call `compact` again if that changes."
        )

    fit = grow = update = forget = drop = rename = check = influential_rows = _raise_rows_required

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _predict_outputs(self, X: Any) -> NumpyPrediction:
        x = self._record_encoder.encode(X)  # the fast path, for a few rows
        if x is not None:
            return self.compact_.predict(x)
        frame = to_frame(X)
        x = self.compact_.schema.encode(frame, self._resolve_columns(frame))
        return predict_in_parallel(self.compact_, x, self.n_jobs)

    def _make_explainer(self) -> Explainer:
        from tabgrow.analysis.explanations.explainer import Explainer

        return Explainer.from_student(self.compact_, self.verbose)


class CompactClassifier(ClassPredictionMixin, CompactModel):
    """A distilled classifier, from `TabGrowClassifier.compact` or `tabgrow.load`.

    It predicts, scores, explains, saves and exports. It is frozen, and stores no training rows.

    Attributes
    ----------
    fidelity_ : Fidelity
        How far the predictions are from those of the full model.
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the columns of `predict_proba`.
    class_shares_ : ndarray of shape (n_classes,)
        The weighted fraction of the training rows in each class.
    n_features_in_ : int
        The number of columns, including ignored ones.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if the training table had column names.
    """

    @property
    def class_shares_(self) -> NDArray[np.float64]:
        """ndarray of shape (n_classes,): The weighted fraction of training rows in each class."""
        return np.array(self.compact_.baseline)

    def __sklearn_tags__(self) -> Any:
        """Return a classifier's tags, which scikit-learn's scorers and plots require."""
        from sklearn.dummy import DummyClassifier

        return DummyClassifier().__sklearn_tags__()


class CompactRegressor(QuantilePredictionMixin, CompactModel):
    """A distilled regressor, from `TabGrowRegressor.compact` or `tabgrow.load`.

    It predicts, scores, explains, saves and exports. It is frozen, and stores no training rows.

    Attributes
    ----------
    fidelity_ : Fidelity
        How far the predictions are from those of the full model.
    n_features_in_ : int
        The number of columns, including ignored ones.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if the training table had column names.
    """

    def __sklearn_tags__(self) -> Any:
        """Return a regressor's tags, which scikit-learn's scorers and plots require."""
        from sklearn.dummy import DummyRegressor

        return DummyRegressor().__sklearn_tags__()
