"""Add new columns to another library's classifier, without access to its training rows."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from torch import Tensor

from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.backbones.loading import load_backbone
from tabgrow.data.column_types import Role
from tabgrow.data.deduplication.matching import EqualRows
from tabgrow.data.frame import Frame, check_table_size, to_frame
from tabgrow.data.names import require_columns
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.targets import ClassificationTarget
from tabgrow.estimators.base import BaseTabGrow
from tabgrow.estimators.prediction import ClassPredictionMixin
from tabgrow.persistence.estimator_sample import restore_sample, store_sample
from tabgrow.predictors.external import ExternalPredictor
from tabgrow.training.model import Model
from tabgrow.utils.diagnostics import suppress_warnings
from tabgrow.utils.warning_filters import ignore_all_warnings

# The names that CatBoost and LightGBM generate for the columns of an array.
GENERATED_NAME_PATTERN = re.compile(r"(Column_)?\d+")
SAMPLE_PROBA_TOLERANCE = 1e-5


def _raise_unavailable(_: object) -> NoReturn:
    """Not available, as it needs the external estimator's training rows."""
    raise AttributeError(
        "A GrownClassifier only predicts, scores, grows and saves. This attribute needs the "
        "external estimator's training rows; fit a TabGrowClassifier to use it."
    )


_UNAVAILABLE: Any = property(_raise_unavailable)  # so that `hasattr` is False


class GrownClassifier(ClassPredictionMixin, ClassifierMixin, BaseTabGrow):  # type: ignore[misc]
    """Another library's classifier, extended with new columns. `tabgrow.grow` creates it.

    It predicts, scores, grows and saves. `save` omits `estimator`, since storing it would need a
    pickle. Store it as its library recommends, and pass it to `tabgrow.load(path, estimator=...)`.

    Parameters
    ----------
    estimator : classifier
        The fitted external classifier.
    n_jobs : int or None, default=None
        The number of threads. None follows PyTorch's setting.
    random_state : int, RandomState or None, default=0
        The seed of `grow`.
    verbose : bool, default=False
        Whether to show a progress bar on standard error.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the columns of `predict_proba`.
    growth_ : GrowthReport
        The columns that the last `grow` added, and their validated gain.
    n_features_in_ : int
        The number of columns, old and new.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if `X` had column names.
    """

    mode = "auto"
    time_limit = None
    takes_arrays_: bool  # whether `estimator` was fitted on an array
    sample_: dict[str, Any] | None  # rows and their probabilities, by which `load` verifies it

    update = forget = drop = rename = check = compact = export = _UNAVAILABLE
    importance = explain = influential_rows = feature_importances_ = ensemble_ = _UNAVAILABLE

    def __init__(
        self,
        estimator: Any,
        *,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> NoReturn:
        """Raise a TypeError. Fit the external estimator, and pass it to `tabgrow.grow`."""
        raise TypeError(
            "A GrownClassifier cannot be fitted. Fit the external estimator, and pass it to "
            "tabgrow.grow."
        )

    def _predict_base_proba(self, frame: Frame, column_indices: Mapping[str, int]) -> Tensor:
        estimator_columns = [column_indices[name] for name in self.model_.required_columns]
        return self._call_estimator(frame.to_native(columns=estimator_columns))

    def _call_estimator(self, table: Any) -> Tensor:
        """Return the estimator's probabilities, or the softmax of its decision function."""
        if self.takes_arrays_:
            table = np.asarray(table)
        if hasattr(self.estimator, "predict_proba"):
            proba = np.asarray(self.estimator.predict_proba(table), dtype=np.float64)
        else:
            scores = np.asarray(self.estimator.decision_function(table), dtype=np.float64)
            proba = softmax(scores if scores.ndim == 2 else np.outer(scores, [0, 1]), axis=1)
        expected_shape = (len(table), len(self.classes_))
        if proba.shape != expected_shape or not np.isfinite(proba).all():
            raise ValueError(
                f"estimator must return finite scores of shape {expected_shape}, but returned "
                f"shape {proba.shape} with {(~np.isfinite(proba)).sum():,} non-finite values."
            )
        return torch.tensor(proba)

    def _describe_external_estimator(self) -> dict[str, Any]:
        class_name = type(self.estimator).__name__
        return {"kind": class_name, "takes_arrays": self.takes_arrays_, "sample": self.sample_}

    def _matches_saved_estimator(self, class_name: str) -> bool:
        """Return whether `estimator` has the saved class, labels and sample probabilities."""
        if type(self.estimator).__name__ != class_name:
            return False
        if _get_classes(self.estimator).tolist() != self.classes_.tolist():
            return False
        if not self.sample_:
            return True
        try:
            proba = self._call_estimator(restore_sample(self.sample_))
            return torch.allclose(proba, self.sample_["proba"].cpu(), atol=SAMPLE_PROBA_TOLERANCE)
        except ModuleNotFoundError:
            raise
        except Exception:  # each library raises its own type for unexpected columns
            return False


def grow(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    method: str | TabIIRecipe = "auto",
    roles: Mapping[str, Role] | None = None,
    old_columns: Sequence[str] | None = None,
    equal_rows: EqualRows = "auto",
    **settings: Any,
) -> BaseTabGrow:
    """Return a model that adds the new columns of `X` to any fitted classifier.

    Parameters
    ----------
    estimator : classifier
        A fitted object with `classes_`, and `predict_proba` or `decision_function`; or a fitted
        tabgrow estimator. It is copied, and not modified.
    X : table of shape (n_samples, n_features)
        Rows with the estimator's columns and new ones.
    y : array-like of shape (n_samples,), default=None
        Labels, which may be None or NaN for any rows.
    method : {"auto", "tabii"} or TabIIRecipe, default="auto"
        The adaptation method, as in `TabGrowClassifier.grow`.
    roles : dict, default=None
        Roles of the new columns, by name.
    old_columns : sequence of str, default=None
        The columns of `X` that `estimator` takes, in order. By default they are its
        `feature_names_in_`, or else the first `n_features_in_` columns.
    equal_rows : {"auto", "same", "new"}, default="auto"
        How a row that equals a stored row is matched, as in `TabGrowClassifier.update`.
    **settings
        `n_jobs`, `random_state` and `verbose`, as in `TabGrowClassifier`.

    Returns
    -------
    model : GrownClassifier
        A model that predicts, grows and saves. A tabgrow estimator keeps its own type.

    Raises
    ------
    TypeError
        If `estimator` is not a fitted classifier.
    """
    base: BaseTabGrow
    if isinstance(estimator, BaseTabGrow):
        base = copy.copy(estimator).set_params(**settings)
    else:
        _check_fitted_classifier(estimator)
        X = to_frame(X)
        base = _wrap_estimator(estimator, X, old_columns, settings)
    return base.grow(X, y, method=method, roles=roles, equal_rows=equal_rows)


def _get_classes(estimator: Any) -> NDArray[Any]:
    return np.asarray(getattr(estimator, "classes_", ())).ravel()


def _check_fitted_classifier(estimator: Any) -> None:
    has_scores = hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")
    if not has_scores or not len(_get_classes(estimator)):
        raise TypeError(
            f"estimator is a {type(estimator).__name__}, which is not a fitted classifier: it "
            "needs classes_, and predict_proba or decision_function."
        )


def _wrap_estimator(
    estimator: Any, frame: Frame, old_columns: Sequence[str] | None, settings: Mapping[str, Any]
) -> GrownClassifier:
    """Return a model without stages or training rows that predicts as `estimator` does."""
    check_table_size(frame.n_rows, frame.n_columns)
    indices = _find_estimator_columns(estimator, frame, old_columns)
    wrapper = GrownClassifier(copy.deepcopy(estimator), **settings)
    target = ClassificationTarget(None, _get_classes(estimator))
    column_indices = {frame.column_labels[index]: index for index in indices}
    with suppress_warnings():  # `grow` parses the same rows again
        schema, _, data = infer_frame_schema(frame, column_indices=column_indices)
    empty_data = replace(
        data.take(np.zeros(0, np.int64)), base_proba=np.empty((0, target.n_classes))
    )
    wrapper.model_ = Model(target, schema, load_backbone(), ExternalPredictor(), empty_data)
    wrapper.has_feature_names_ = bool(frame.names)
    wrapper.takes_arrays_ = _is_fitted_on_array(estimator)
    wrapper.sample_ = None
    # An estimator may reject the sample's redacted values. `load` then verifies only its class
    # and its labels.
    with suppress(Exception), ignore_all_warnings():
        sample = store_sample(frame, indices, schema.columns)
        wrapper.sample_ = sample | {"proba": wrapper._call_estimator(restore_sample(sample))}
    return wrapper


def _get_feature_names(estimator: Any) -> list[str]:
    names = getattr(estimator, "feature_names_in_", getattr(estimator, "feature_names_", None))
    return [] if names is None else [str(name) for name in names]


def _is_fitted_on_array(estimator: Any) -> bool:
    return all(GENERATED_NAME_PATTERN.fullmatch(name) for name in _get_feature_names(estimator))


def _find_estimator_columns(
    estimator: Any, frame: Frame, old_columns: Sequence[str] | None
) -> list[int]:
    """Return the index in `frame` of each column that `estimator` takes."""
    labels = frame.column_labels
    if old_columns is not None:
        if frame.names is None:
            raise ValueError(
                "old_columns needs a table with column names, but X has none. In an array, put "
                "the estimator's columns first."
            )
        return require_columns([str(name) for name in old_columns], labels)

    names = _get_feature_names(estimator)
    if frame.names is not None and not _is_fitted_on_array(estimator):
        # LightGBM replaces the whitespace in its feature names with underscores.
        original_labels = {re.sub(r"\s", "_", label): label for label in labels}
        names = [name if name in labels else original_labels.get(name, name) for name in names]
        return require_columns(names, labels)

    column_count = len(names) or getattr(estimator, "n_features_in_", 0)
    if not 0 < column_count <= frame.n_columns:
        raise ValueError(
            f"estimator reports {column_count} input columns, and X has {frame.n_columns}. "
            "Pass the names of the estimator's columns as old_columns."
        )
    return list(range(column_count))
