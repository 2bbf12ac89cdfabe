"""Select the candidate features that explain a model's residuals.

A candidate assigns each row to a group: a combination of levels, or a quantile bin of a number. It
explains the residuals if each row's residual agrees with those of the other rows in its group.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The inverse of a typical effect's variance, in logits or in standard deviations of the residuals.
EFFECT_PRECISION = 3.0
MAX_STANDARDIZED_RESIDUAL = 3
MAX_SHORTLIST_SIZE = 60
# Of a selected candidate's effects. Removing only a part admits other views of a strong effect.
DEFLATION_RATE = 0.5
QUANTILE_EDGE_COUNT = 11
QUANTILE_SAMPLE_ROWS = 1000

type Floats = NDArray[np.float64]
type GroupIds = NDArray[np.int64]  # (row,) non-negative, and at most a few times the row count


class Residuals(NamedTuple):
    """The derivatives of each row's log likelihood, of shape (output, row)."""

    score: Floats
    information: Floats  # the variance of `score`
    # `score` before any effects were removed. Effects are estimated from it, because removing some
    # makes the scores within their groups negatively correlated.
    initial_score: Floats

    @classmethod
    def from_probabilities(cls, targets: Floats, proba: Floats, weight: Floats) -> Residuals:
        """`targets` and `proba` are (row, class)."""
        return cls._apply_weights(targets - proba, proba * (1 - proba) + 1e-4, weight)

    @classmethod
    def from_errors(cls, errors: Floats, weight: Floats) -> Residuals:
        """`errors` (row, 1) are a regression's labels minus its predictions."""
        score = errors / (np.abs(errors).mean() + 1e-30)
        score = score.clip(-MAX_STANDARDIZED_RESIDUAL, MAX_STANDARDIZED_RESIDUAL)
        score /= score.std() + 1e-30
        return cls._apply_weights(score, np.ones_like(score), weight)

    @classmethod
    def _apply_weights(cls, score: Floats, information: Floats, weight: Floats) -> Residuals:
        weight = weight / weight.mean()
        score, information = (np.ascontiguousarray(a.T) * weight for a in (score, information))
        mean_effect = score.sum(1, keepdims=True) / information.sum(1, keepdims=True)
        score = score - information * mean_effect
        return cls(score, information, score)

    def compute_z_score(self, group_ids: GroupIds) -> float:
        """Return a score that is about standard normal by chance, and grows with the gain."""
        products = self.score * self._compute_effects(group_ids)
        # Each pair of rows occurs twice in the sum.
        return float(products.sum() / np.sqrt(2 * np.vdot(products, products) + 1e-30))

    def remove_effects(self, group_ids: GroupIds, rate: float = DEFLATION_RATE) -> Residuals:
        effects = self._compute_effects(group_ids)
        change = self.information * effects
        step = np.vdot(self.score, effects) / (np.vdot(change, effects) + 1e-30)
        return self._replace(score=self.score - rate * max(0, step) * change)

    def _compute_effects(self, group_ids: GroupIds) -> Floats:
        """Return each row's random effect, estimated from the other rows of its group."""
        other_score, other_information = (
            np.stack([np.bincount(group_ids, values)[group_ids] for values in part]) - part
            for part in (self.initial_score, self.information)
        )
        return other_score / (other_information + EFFECT_PRECISION)


class ScoredCandidate(NamedTuple):
    z_score: float
    group_ids: GroupIds


def select_candidates[Key](
    candidates: Mapping[Key, ScoredCandidate],
    residuals: Residuals,
    min_z_score: float,
    max_count: int,
) -> tuple[list[Key], Residuals]:
    """Return the keys that forward stagewise selection chooses, and the remaining residuals."""
    ranking = sorted(candidates, key=lambda key: -candidates[key].z_score)[:MAX_SHORTLIST_SIZE]
    z_scores = {key: candidates[key].z_score for key in ranking}
    selected: list[Key] = []
    while len(selected) < max_count:
        shortlist = [key for key, z_score in z_scores.items() if z_score >= min_z_score]
        if not shortlist:
            break
        best = max(shortlist, key=z_scores.__getitem__)
        selected.append(best)
        shortlist.remove(best)
        residuals = residuals.remove_effects(candidates[best].group_ids)
        z_scores = {key: residuals.compute_z_score(candidates[key].group_ids) for key in shortlist}
    return selected, residuals


def assign_bins(values: NDArray[np.floating]) -> GroupIds:
    """Return quantile bins of shuffled `values`. A value at an edge, such as 0, has its own bin."""
    sample = np.sort(values[:QUANTILE_SAMPLE_ROWS])
    positions = np.linspace(0.02, 0.98, QUANTILE_EDGE_COUNT) * (len(sample) - 1)
    edges = sample[positions.astype(int), None]
    # Comparing with so few edges is faster than a binary search. NaN gets bin 0.
    bins = (values > edges).sum(0, dtype=np.uint8) + (values >= edges).sum(0, dtype=np.uint8)
    return (bins + ~np.isnan(values)).astype(np.int64)
