"""The result of cross-validation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.evaluation.thresholds import Decision, OperatingPoint, list_operating_points
from tabgrow.analysis.formatting import format_number
from tabgrow.analysis.tasks.base import TaskAnalysis
from tabgrow.data.column_types import Column

MIN_GAIN_Z_SCORE = 2


@dataclass(frozen=True)
class Score:
    """One metric over the folds of a cross-validation.

    Attributes
    ----------
    folds : list of float
        The value on each fold, or NaN where the metric is undefined.
    mean : float or None
        The mean of the defined values, or None if there is none.
    spread : float or None
        Their sample standard deviation, or None if there are fewer than two.
    """

    folds: list[float]

    @property
    def mean(self) -> float | None:
        """float or None: The mean over the folds on which the metric is defined."""
        values = self._defined_values
        return float(np.mean(values)) if values else None

    @property
    def spread(self) -> float | None:
        """float or None: The standard deviation over the folds on which the metric is defined."""
        values = self._defined_values
        return float(np.std(values, ddof=1)) if len(values) > 1 else None

    @property
    def _defined_values(self) -> list[float]:
        return [value for value in self.folds if np.isfinite(value)]

    def is_significantly_below(self, other: Score) -> bool:
        """Compare two scores by their paired differences.

        Parameters
        ----------
        other : Score
            The same metric on the same folds.

        Returns
        -------
        is_below : bool
            Whether this score is lower by more than two standard errors.
        """
        differences = np.array(other.folds) - self.folds
        differences = differences[np.isfinite(differences)]
        if not len(differences):
            return False
        standard_error = differences.std() / max(1, len(differences) - 1) ** 0.5
        return bool(differences.mean() > MIN_GAIN_Z_SCORE * standard_error)

    def to_json(self) -> dict[str, Any]:
        """Convert the score to JSON types.

        Returns
        -------
        score : dict
            "mean", "spread" and "folds", with None for undefined values.
        """
        folds = [value if np.isfinite(value) else None for value in self.folds]
        return {"mean": self.mean, "spread": self.spread, "folds": folds}

    def __str__(self) -> str:
        if self.mean is None:
            return "undefined"
        if self.spread is None:
            return format_number(self.mean)
        is_rounding_error = self.spread < 1e-12 * abs(self.mean)
        spread = 0 if is_rounding_error else self.spread
        return f"{format_number(self.mean)} ± {format_number(spread, 2)}"


@dataclass(frozen=True)
class Evaluation:
    """The result of `tabgrow.evaluate`.

    Attributes
    ----------
    scores : dict of str to Score
        The model's metrics. For classification: "accuracy", "balanced_accuracy", "auc" and
        "log_loss", after "average_precision" and "lift" if one of two classes has under a quarter
        of the rows. For regression: "rmse", "mae", "r2" and "coverage_90".
    baseline : dict of str to Score
        The same metrics for a constant prediction: the training rows' class frequencies, or their
        mean and quantiles.
    verdict : str
        A summary that compares the model with the baseline.
    thresholds : list of OperatingPoint
        For two classes, the precision and recall of several thresholds. Otherwise it is empty.
    decision : Decision or None
        The threshold that minimizes the cost, if `costs` was given.
    leaks : dict of str to float
        The columns that may leak the target, each with the fraction that it alone explains.
    importance : dict of str to float
        The permutation importance by column, averaged over the folds. It is empty unless requested.
    n_rows : int
        The number of rows.
    split : str
        A description of how the folds were split.
    y : ndarray of shape (n_tested,)
        The class index or target value of each tested row, fold by fold.
    predicted : ndarray of shape (n_tested, n_classes) or (n_tested, 3)
        Their out-of-fold probabilities, or their mean, 5% quantile and 95% quantile.
    """

    n_rows: int
    split: str
    scores: dict[str, Score]
    baseline: dict[str, Score]
    leaks: dict[str, float]
    importance: dict[str, float]
    y: NDArray[Any]
    predicted: NDArray[np.float64]
    columns: list[Column] = field(repr=False)
    analysis: TaskAnalysis = field(repr=False)
    decision: Decision | None = None

    @property
    def task(self) -> str:
        """str: "classification" or "regression"."""
        return self.analysis.name

    @property
    def verdict(self) -> str:
        """str: A summary that compares the model with the baseline."""
        return self.analysis.summarize_evaluation(self)

    @property
    def minority_label(self) -> str | None:
        """str or None: The less frequent class, if there are two."""
        index = self.analysis.minority_index
        return None if index is None else self.analysis.output_names[index]

    @property
    def thresholds(self) -> list[OperatingPoint]:
        """list of OperatingPoint: Thresholds on the probability of `minority_label`, descending."""
        index = self.analysis.minority_index
        if index is None or index not in self.y:
            return []
        return list_operating_points(self.y == index, self.predicted[:, index])

    @property
    def warnings(self) -> list[str]:
        """list of str: One message for each column in `leaks`."""
        return [
            f"Column {name!r} alone explains {fraction:.0%} of the target. If it is unknown at "
            'prediction time, that is target leakage: give it the role "ignored" (--ignore).'
            for name, fraction in self.leaks.items()
        ]

    def to_json(self) -> dict[str, Any]:
        """Convert the result to JSON types.

        Returns
        -------
        result : dict
            What `tabgrow evaluate --json` prints. It omits `y` and `predicted`.
        """
        return {
            "task": self.task,
            "target": self.analysis.target.name,
            "rows": self.n_rows,
            "split": self.split,
            "scores": {name: score.to_json() for name, score in self.scores.items()},
            "baseline": {name: score.to_json() for name, score in self.baseline.items()},
            "verdict": self.verdict,
            "rarer_class": self.minority_label,
            "thresholds": [point._asdict() for point in self.thresholds],
            "decision": self.decision and self.decision._asdict(),
            "leaks": self.leaks,
            "roles": {column.name: column.role for column in self.columns},
            "set_aside": {
                column.name: column.description for column in self.columns if column.exclusion
            },
            "importance": self.importance,
        }
