"""The results of an estimator's `explain` and `influential_rows`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.tasks.factory import make_task_analysis
from tabgrow.data.targets import Target


@dataclass(frozen=True)
class Explanation:
    """The estimated Shapley values of some predictions.

    `baseline + contributions.sum(axis=1)` equals the predictions. A regressor's arrays have no
    class axis.

    Attributes
    ----------
    columns : list of str
        The explained columns. Beyond the 100 most important, the rest are summed as
        "(other columns)".
    baseline : ndarray of shape (n_classes,) or ()
        The mean prediction for the background rows.
    contributions : ndarray of shape (n_samples, n_columns, n_classes) or (n_samples, n_columns)
        Each column's contribution, in probability or in the target's units.
    values : ndarray of shape (n_samples, n_columns)
        The input values that were explained, as objects.
    """

    columns: list[str]
    baseline: NDArray[np.float64]
    contributions: NDArray[np.float64]
    values: NDArray[np.object_] = field(repr=False)
    target: Target = field(repr=False)

    def to_shap(self, label: Any = None) -> Any:
        """Convert the explanation for the plots of the `shap` package, which must be installed.

        Parameters
        ----------
        label : object, default=None
            The class whose probability is explained, by default the last of `classes_`. It is
            ignored for regression.

        Returns
        -------
        explanation : shap.Explanation
            Its `values` have shape (n_samples, n_columns).
        """
        import shap

        analysis = make_task_analysis(self.target)
        contributions = analysis.select_output(self.contributions, label)
        base_values = np.full(len(contributions), analysis.select_output(self.baseline, label))
        # The plots take their colours from the numeric data, and their text from the values.
        data = np.column_stack([_encode_values(values) for values in self.values.T])
        return shap.Explanation(
            contributions, base_values, data, self.values, feature_names=self.columns
        )


@dataclass(frozen=True)
class InfluentialRows:
    """The training rows with the largest weights in some predictions, in descending order.

    Attributes
    ----------
    positions : ndarray of shape (n_samples, n)
        Row indices in the table given to `fit`. Duplicate rows have the index of the first one.
    shares : ndarray of shape (n_samples, n)
        Each row's fraction of the total weight of all training rows.
    labels : ndarray of shape (n_samples, n)
        Each row's class or target value.
    """

    positions: NDArray[np.int64]
    shares: NDArray[np.float64]
    labels: NDArray[Any]


def _encode_values(values: NDArray[np.object_]) -> NDArray[np.float64]:
    """Return numbers as they are, and the alphabetical rank of other values."""
    if all(isinstance(value, float) for value in values):
        return values.astype(np.float64)
    return np.unique(values.astype(str), return_inverse=True)[1].astype(np.float64)
