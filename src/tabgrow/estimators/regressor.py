"""The regressor."""

from sklearn.base import RegressorMixin

from tabgrow.data.targets import RegressionTarget
from tabgrow.estimators.base import BaseTabGrow
from tabgrow.estimators.parameters import ATTRIBUTES_DOC, PARAMETERS_DOC
from tabgrow.estimators.prediction import QuantilePredictionMixin


class TabGrowRegressor(QuantilePredictionMixin, RegressorMixin, BaseTabGrow):  # type: ignore[misc]
    __doc__ = f"""Predict a numeric target and its quantiles from a raw table, without tuning.

{PARAMETERS_DOC}

Attributes
----------
{ATTRIBUTES_DOC}

Examples
--------
>>> from sklearn.datasets import load_diabetes
>>> from tabgrow import TabGrowRegressor
>>> X, y = load_diabetes(return_X_y=True)
>>> model = TabGrowRegressor().fit(X[:100], y[:100])
>>> model.predict_quantiles(X[100:105], [0.05, 0.95]).shape
(5, 2)
"""

    target_type = RegressionTarget
