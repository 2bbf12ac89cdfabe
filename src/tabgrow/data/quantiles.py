"""Locate any quantile level among a model's evenly spaced levels."""

from collections.abc import Iterable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

MAX_NORMAL_SCORE = 6.0


def locate_quantile_levels(
    levels: Sequence[float], count: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the interpolation index and fraction of each level, among `count` quantiles.

    A level lies that fraction of the way from quantile `index` to `index + 1`, measured in normal
    scores as in `backbones/quantiles.py`. In the tails the fraction is outside [0, 1].
    """
    requested = np.array(levels, dtype=np.float64, ndmin=1)
    if requested.ndim > 1 or not ((requested > 0) & (requested < 1)).all():
        raise ValueError(f"quantiles must be a list of numbers in (0, 1), not {levels!r}.")
    knots = _compute_normal_scores((np.arange(count) + 0.5) / count)
    scores = _compute_normal_scores(requested)
    indices = (knots.searchsorted(scores) - 1).clip(0, count - 2)
    fractions = (scores - knots[indices]) / np.diff(knots)[indices]
    return indices, fractions


def _compute_normal_scores(levels: Iterable[float]) -> NDArray[np.float64]:
    return np.array([*map(NormalDist().inv_cdf, levels)]).clip(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
