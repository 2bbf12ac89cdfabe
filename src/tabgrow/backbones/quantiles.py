"""Distributions represented by evenly spaced quantiles, which regression backbones predict.

The quantile function is interpolated and extrapolated linearly in the normal score of the level,
so it is exact for a normal distribution.
"""

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import compute_cumsum
from tabgrow.data.quantiles import MAX_NORMAL_SCORE

N_QUANTILES = 32
QUANTILE_LEVELS = (torch.arange(N_QUANTILES) + 0.5) / N_QUANTILES
NORMAL_SCORES = torch.special.ndtri(QUANTILE_LEVELS.double())
CALIBRATION_PRIOR_COUNT = 20  # the weight of the uncalibrated quantiles, in labels


def convert_scores_to_values(quantiles: Tensor, scores: Tensor) -> Tensor:
    """Return the values (row, k) at the normal `scores`, which are (k,) or (row, k)."""
    knots = NORMAL_SCORES.to(quantiles).expand_as(quantiles)
    return interpolate_rows(scores.clamp(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE), knots, quantiles)


def convert_values_to_scores(quantiles: Tensor, values: Tensor) -> Tensor:
    """Return the normal scores (row, k) of `values`: the inverse of `convert_scores_to_values`."""
    knots = NORMAL_SCORES.to(quantiles).expand_as(quantiles)
    return interpolate_rows(values, quantiles, knots).clamp(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)


def fit_conformal_scores(scores: Tensor, weight: Tensor) -> Tensor:
    """Return the normal score (N_QUANTILES,) at which each level has its nominal coverage.

    This is split conformal calibration on the `scores` (row,) of validation labels. With few
    labels, the result is shrunk toward `NORMAL_SCORES`.
    """
    scores, order = scores.sort()
    cumulative_weight = compute_cumsum(weight[order].double())
    thresholds = QUANTILE_LEVELS.to(cumulative_weight) * cumulative_weight[-1]
    empirical_scores = scores[torch.searchsorted(cumulative_weight, thresholds)]
    empirical_fraction = len(scores) / (len(scores) + CALIBRATION_PRIOR_COUNT)
    return NORMAL_SCORES.to(empirical_scores).lerp(empirical_scores, empirical_fraction)


def interpolate_rows(x: Tensor, knots_x: Tensor, knots_y: Tensor) -> Tensor:
    """Evaluate each row's piecewise-linear function at `x`, which is (k,) or (row, k).

    `knots_x` (row, knot) must be sorted. The first and the last segment are extrapolated.
    """
    x = x.to(knots_x).expand(len(knots_x), -1).contiguous()
    segments = (torch.searchsorted(knots_x.contiguous(), x) - 1).clamp(0, knots_x.shape[1] - 2)
    left_x, right_x = knots_x.gather(1, segments), knots_x.gather(1, segments + 1)
    left_y, right_y = knots_y.gather(1, segments), knots_y.gather(1, segments + 1)
    return left_y + (right_y - left_y) * (x - left_x) / (right_x - left_x).clamp(min=1e-12)


def convert_moments_to_quantiles(moments: Tensor) -> Tensor:
    """Return the normal quantiles (row, level) for `moments` (row, 2): means of y and of y^2."""
    mean, mean_square = moments.chunk(2, 1)
    std = ((mean_square - mean.square()).abs() + 1e-6).sqrt()
    return mean + std * NORMAL_SCORES.to(mean)
