"""The classifier."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from tabgrow.backbones.protocol import Backbone
from tabgrow.data.column_types import Role
from tabgrow.data.targets import ClassificationTarget
from tabgrow.ensemble.recipe import Recipe
from tabgrow.estimators.base import BaseTabGrow
from tabgrow.estimators.class_weight import (
    ClassWeight,
    check_weighted_classes,
    index_class_weights,
    reweight_proba,
    validate_class_weight,
)
from tabgrow.estimators.parameters import ATTRIBUTES_DOC, PARAMETERS_DOC
from tabgrow.estimators.prediction import ClassPredictionMixin
from tabgrow.tasks.predictions import ClassPrediction, NumpyPrediction


class TabGrowClassifier(ClassPredictionMixin, ClassifierMixin, BaseTabGrow):  # type: ignore[misc]
    __doc__ = f"""Predict classes and their probabilities from a raw table, without tuning.

{PARAMETERS_DOC}
class_weight : "balanced", dict or None, default=None
    Weights by class, which multiply the predicted odds. "balanced" gives all classes the same
    total weight. The probabilities are then no longer calibrated.

Attributes
----------
classes_ : ndarray of shape (n_classes,)
    The labels, in the order of the columns of `predict_proba`.
class_shares_ : ndarray of shape (n_classes,)
    The weighted fraction of the training rows in each class.
{ATTRIBUTES_DOC}

Examples
--------
>>> from sklearn.datasets import load_wine
>>> from tabgrow import TabGrowClassifier
>>> X, y = load_wine(return_X_y=True)
>>> model = TabGrowClassifier().fit(X[::2], y[::2])
>>> model.predict_proba(X[1::2]).shape
(89, 3)
"""

    target_type = ClassificationTarget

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
        class_weight: ClassWeight = None,
    ) -> None:
        super().__init__(
            mode=mode,
            backbone=backbone,
            roles=roles,
            time_limit=time_limit,
            device=device,
            n_jobs=n_jobs,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    @property
    def class_shares_(self) -> NDArray[np.float64]:
        """ndarray of shape (n_classes,): The weighted fraction of training rows in each class."""
        class_totals = self.ensemble_.rows.weight_per_class.double().cpu().numpy()
        return class_totals / class_totals.sum()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier to a raw table, discarding any previous fit.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            A pandas, polars, Arrow or NumPy table. It may have numbers, categories, dates, text
            and missing values.
        y : array-like of shape (n_samples,)
            Labels of any type, in 2 to 1,000 classes. No label may be missing.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. Only their ratios matter: 2 counts a row twice, and 0 removes it.

        Returns
        -------
        self : TabGrowClassifier
            The fitted classifier.
        """
        validate_class_weight(self.class_weight)
        super().fit(X, y, sample_weight)
        target = self.target_
        assert isinstance(target, ClassificationTarget)
        try:
            check_weighted_classes(self.class_weight, target)
        except ValueError:
            del self.model_
            raise
        return self

    def _apply_class_weight(self, prediction: NumpyPrediction) -> NumpyPrediction:
        """The `Model` itself stays unweighted, since `grow` and `check` need it calibrated."""
        if self.class_weight is None:
            return prediction
        if isinstance(self.class_weight, Mapping):
            by_index = index_class_weights(self.class_weight, self.target_)
            weights = np.array([by_index.get(index, 1.0) for index in range(len(self.classes_))])
        else:
            weights = 1 / self.class_shares_
        return ClassPrediction(reweight_proba(prediction.expected_value, weights))
