"""The interface that full and compact estimators share: columns, predictions and explanations.

A compact model loads and predicts without PyTorch and scikit-learn, so this module must not import
either at module level.
"""

from __future__ import annotations  # `inspect.signature` would evaluate the TYPE_CHECKING names

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import Column
from tabgrow.data.frame import Frame, to_frame
from tabgrow.data.labels import check_index_alignment
from tabgrow.data.targets import ClassificationTarget, RegressionTarget, Target
from tabgrow.tasks.predictions import (
    ClassPrediction,
    NumpyPrediction,
    QuantilePrediction,
    interpolate_quantiles,
)

if TYPE_CHECKING:
    from tabgrow.analysis.explanations.explainer import Explainer
    from tabgrow.analysis.explanations.result import Explanation

DEFAULT_QUANTILES = (0.05, 0.5, 0.95)


class BaseModel:
    """The column attributes and explanation methods of every estimator."""

    has_feature_names_: bool
    # The mode of the file that the model was loaded from. Files that it writes get no wider one.
    _permissions: int | None = None

    @property
    def target_(self) -> Target:
        """The target's name and encoding. Its type is internal."""
        raise NotImplementedError

    @property
    def columns_(self) -> dict[str, Column]:
        """The specification of each column, by name. Its type is internal."""
        raise NotImplementedError

    @property
    def column_resolver_(self) -> ColumnResolver:
        """Matches a table's columns with the model's. Its type is internal."""
        raise NotImplementedError

    @property
    def roles_(self) -> dict[str, str]:
        """dict of str to str: The role of each column, such as "number" or "ignored"."""
        return {name: column.role for name, column in self.columns_.items()}

    @property
    def set_aside_(self) -> dict[str, str]:
        """dict of str to str: The reason for which each ignored column is not used."""
        return {
            name: column.description for name, column in self.columns_.items() if column.exclusion
        }

    @property
    def n_features_in_(self) -> int:
        """int: The number of columns, including ignored ones."""
        return len(self.columns_)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """ndarray of shape (n_features_in_,): The column names, if the training table had any."""
        if not self.has_feature_names_:
            raise AttributeError(
                "feature_names_in_ is not defined, as the model was fitted on a table without "
                "column names."
            )
        return np.array(list(self.columns_), dtype=object)

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """ndarray of shape (n_features_in_,): `importance` on background rows, scaled to sum to 1.

        It is computed on each access, which takes thousands of predictions.
        """
        names = list(self.columns_)
        importance = self._make_explainer().compute_background_importance()
        values = np.array([importance.get(name, 0.0) for name in names])
        return values / (values.sum() or 1)

    def importance(self, X: Any) -> dict[str, float]:
        """Compute the permutation importance of each column. This needs no labels.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            At least 3 rows, of which up to 500 are sampled.

        Returns
        -------
        importance : dict of str to float
            The mean absolute change of the prediction when a column takes another row's value, in
            probability or in the target's units. It has up to 100 columns, in descending order.
        """
        frame = to_frame(X)
        column_indices = self._resolve_columns(frame)
        return self._make_explainer().compute_importance(frame, column_indices)

    def explain(self, X: Any) -> Explanation:
        """Estimate the Shapley value of each column for each row's prediction.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The rows to explain. Each costs 24 predictions per column.

        Returns
        -------
        explanation : Explanation
            Its `baseline + contributions.sum(axis=1)` equals `predict_proba(X)` for a classifier,
            and `predict(X)` for a regressor.
        """
        frame = to_frame(X)
        column_indices = self._resolve_columns(frame)
        return self._make_explainer().explain_rows(frame, column_indices)

    def __dir__(self) -> list[str]:
        """Omit `feature_importances_`, which predicts when it is read.

        scikit-learn's `__dir__` and HTML display read every listed attribute, as do debuggers.
        """
        names = object.__dir__(self)
        return [name for name in names if name != "feature_importances_" and hasattr(self, name)]

    def _resolve_columns(self, frame: Frame) -> dict[str, int]:
        """Return the index in `frame` of each of the model's columns."""
        return self.column_resolver_.resolve_query_columns(frame, self.columns_)

    def _predict_outputs(self, X: Any) -> NumpyPrediction:
        raise NotImplementedError

    def _make_explainer(self) -> Explainer:
        raise NotImplementedError


class ClassPredictionMixin(BaseModel):
    """The prediction methods of every classifier."""

    @property
    def classes_(self) -> NDArray[Any]:
        """ndarray of shape (n_classes,): The labels, in the order of `predict_proba`'s columns."""
        target = self.target_
        assert isinstance(target, ClassificationTarget)
        return target.classes

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict class probabilities. A row's result does not depend on the other rows.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Columns are matched by name if both `X` and the training table have names, and
            otherwise by position.

        Returns
        -------
        proba : ndarray of shape (n_samples, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        prediction = self._predict_outputs(X)
        assert isinstance(prediction, ClassPrediction)
        return prediction.proba

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The rows to predict, as in `predict_proba`.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Elements of `classes_`, which have the type of the training labels.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of `predict(X)`.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The test rows.
        y : array-like of shape (n_samples,)
            The true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives all rows the same weight.

        Returns
        -------
        accuracy : float
            The weighted fraction of rows that are predicted correctly.
        """
        from sklearn.metrics import accuracy_score

        check_index_alignment(to_frame(X), y)
        return float(accuracy_score(y, self.predict(X), sample_weight=sample_weight))


class QuantilePredictionMixin(BaseModel):
    """The prediction methods of every regressor."""

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the expected value of the target. It does not depend on the other rows.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            Columns are matched by name if both `X` and the training table have names, and
            otherwise by position.

        Returns
        -------
        mean : ndarray of shape (n_samples,)
            The mean of each row's predictive distribution.
        """
        prediction = self._predict_outputs(X)
        assert isinstance(prediction, QuantilePrediction)
        return prediction.mean

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float] = DEFAULT_QUANTILES
    ) -> NDArray[np.float64]:
        """Predict quantiles of the target.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The rows to predict, as in `predict`.
        quantiles : sequence of float, default=(0.05, 0.5, 0.95)
            The levels, each in (0, 1). Those under 0.016 or over 0.984 are extrapolated.

        Returns
        -------
        values : ndarray of shape (n_samples, len(quantiles))
            The quantiles in the target's units. A higher level never gets a lower value.
        """
        return self.predict_with_quantiles(X, quantiles)[1]

    def predict_with_quantiles(
        self, X: Any, quantiles: Sequence[float]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Predict the expected value and quantiles of the target in one pass.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The rows to predict, as in `predict`.
        quantiles : sequence of float
            The levels, each in (0, 1).

        Returns
        -------
        mean : ndarray of shape (n_samples,)
            The result of `predict(X)`.
        values : ndarray of shape (n_samples, len(quantiles))
            The result of `predict_quantiles(X, quantiles)`.
        """
        prediction = self._predict_outputs(X)
        target = self.target_
        assert isinstance(prediction, QuantilePrediction)
        assert isinstance(target, RegressionTarget)
        return prediction.mean, interpolate_quantiles(prediction, quantiles, target)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R², of `predict(X)`.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            The test rows.
        y : array-like of shape (n_samples,)
            The true target values.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives all rows the same weight.

        Returns
        -------
        r2 : float
            1 for exact predictions, and 0 for predicting the mean of `y`. It can be negative.
        """
        from sklearn.metrics import r2_score

        check_index_alignment(to_frame(X), y)
        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))
