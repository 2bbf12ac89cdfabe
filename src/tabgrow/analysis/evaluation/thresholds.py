"""Decision thresholds for two classes. The minority class is the positive one."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.formatting import format_number

type Mask = NDArray[np.bool_]
type Values = NDArray[np.float64]

FLAGGED_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)  # of the listed operating points
CANDIDATE_THRESHOLD_COUNT = 401
MIN_SAVING_Z_SCORE = 1.0  # by which a candidate must beat the Bayes threshold


class Costs(NamedTuple):
    false_negative: float
    false_positive: float


class OperatingPoint(NamedTuple):
    """The result of predicting the minority class at or above a threshold.

    Attributes
    ----------
    threshold : float
        The minimum probability of the minority class.
    flagged : float
        The fraction of all rows that are predicted positive.
    caught : int
        The number of true positives.
    precision : float
        The fraction of the predicted positives that are true.
    recall : float
        The fraction of the minority class that is predicted positive.
    lift : float
        The precision divided by the prevalence of the minority class.
    """

    threshold: float
    flagged: float
    caught: int
    precision: float
    recall: float
    lift: float


class Decision(NamedTuple):
    """The threshold that minimizes the misclassification cost.

    Attributes
    ----------
    label : str
        The minority class.
    miss : float
        The given cost of a false negative.
    false_alarm : float
        The given cost of a false positive.
    threshold : float
        The probability of `label` at or above which to predict it.
    cost : float
        The mean cost per row, when each fold uses the threshold selected on the other folds.
    cost_at_half : float
        The mean cost per row with a threshold of 0.5.
    cost_without_model : float
        The mean cost per row of the cheaper constant prediction.
    """

    label: str
    miss: float
    false_alarm: float
    threshold: float
    cost: float
    cost_at_half: float
    cost_without_model: float

    def __str__(self) -> str:
        return (
            f"If a false negative costs {self.miss:,.6g} and a false positive "
            f"{self.false_alarm:,.6g}, predict {self.label!r} at a probability of "
            f"{self.threshold:.3g} or more. The mean cost per row is {format_number(self.cost)}, "
            f"against {format_number(self.cost_at_half)} with a threshold of 0.5 and "
            f"{format_number(self.cost_without_model)} without a model."
        )


def validate_costs(costs: Sequence[float]) -> Costs:
    is_valid = len(costs) == 2 and all(
        isinstance(cost, Real) and 0 < float(cost) < np.inf for cost in costs
    )
    if not is_valid:
        raise ValueError(
            "costs must be two finite, positive numbers, for a false negative and a false "
            f"positive, not {costs!r}."
        )
    return Costs(float(costs[0]), float(costs[1]))


def list_operating_points(is_positive: Mask, scores: Values) -> list[OperatingPoint]:
    """Return points by descending threshold. Each threshold is rounded as it is displayed."""
    quantiles = np.quantile(scores, 1 - np.array(FLAGGED_FRACTIONS))
    thresholds = {_round_significant(quantile, 2) for quantile in quantiles} | {0.5}
    points = []
    for threshold in sorted(thresholds, reverse=True):
        is_flagged = scores >= threshold
        if not is_flagged.any():
            continue
        true_positives = int(is_positive[is_flagged].sum())
        precision = float(is_positive[is_flagged].mean())
        points.append(
            OperatingPoint(
                threshold=threshold,
                flagged=float(is_flagged.mean()),
                caught=true_positives,
                precision=precision,
                recall=true_positives / int(is_positive.sum()),
                lift=precision / float(is_positive.mean()),
            )
        )
    return points


def make_decision(
    label: str, is_positive: Mask, scores: Values, fold_indices: NDArray[np.int64], costs: Costs
) -> Decision:
    """Select a threshold on out-of-fold `scores`, and cross-validate its cost."""

    def compute_mean_cost(is_flagged: Mask) -> float:
        return float(_compute_row_costs(is_positive, is_flagged, costs).mean())

    is_flagged = np.zeros_like(is_positive)
    for fold_index in np.unique(fold_indices):
        is_test = fold_indices == fold_index
        threshold = _select_threshold(is_positive[~is_test], scores[~is_test], costs)
        is_flagged[is_test] = scores[is_test] >= threshold
    all_rows = np.ones_like(is_positive)
    return Decision(
        label=label,
        miss=costs.false_negative,
        false_alarm=costs.false_positive,
        threshold=_select_threshold(is_positive, scores, costs),
        cost=compute_mean_cost(is_flagged),
        cost_at_half=compute_mean_cost(scores >= 0.5),
        cost_without_model=min(compute_mean_cost(~all_rows), compute_mean_cost(all_rows)),
    )


def _select_threshold(is_positive: Mask, scores: Values, costs: Costs) -> float:
    """Return the Bayes threshold, unless another one has a significantly lower cost.

    The Bayes threshold is optimal for calibrated probabilities.
    """
    best_threshold = _round_significant(costs.false_positive / sum(costs), 3)
    if not len(scores):
        return best_threshold
    bayes_costs = _compute_row_costs(is_positive, scores >= best_threshold, costs)
    quantiles = np.quantile(scores, np.linspace(0, 1, CANDIDATE_THRESHOLD_COUNT))
    best_saving = 0.0
    for threshold in sorted({_round_significant(quantile, 3) for quantile in quantiles}):
        savings = bayes_costs - _compute_row_costs(is_positive, scores >= threshold, costs)
        standard_error = np.sqrt(np.square(savings).sum())
        saving_lower_bound = savings.sum() - MIN_SAVING_Z_SCORE * standard_error
        if saving_lower_bound > best_saving:
            best_threshold = threshold
            best_saving = saving_lower_bound
    return best_threshold


def _compute_row_costs(is_positive: Mask, is_flagged: Mask, costs: Costs) -> Values:
    error_costs = np.where(is_positive, costs.false_negative, costs.false_positive)
    return error_costs * (is_positive != is_flagged)


def _round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
