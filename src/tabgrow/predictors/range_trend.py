"""Estimate how the response continues past the training range of each feature.

A significant linear trend that holds up to the boundary is followed. Any other shape only adds
variance. Distances are measured in training ranges, and a `side` axis has the lower side first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.protocol import Support
from tabgrow.features.linear_model import fit_least_squares_path

MAX_ROWS = 4000
RIDGE_PENALTY = 0.003
BOUNDARY_FRACTION = 0.25  # of the rows, from which the slope at a boundary is estimated
MIN_SLOPE_Z_SCORE = 5.0
MAX_SLOPE_DEVIATION = 0.25  # of a boundary's slope, relative to the overall slope
MAX_TAIL_LENGTH = 1.5  # from the outer decile to the boundary, in interdecile ranges
MAX_TREND_DISTANCE = 10.0
MAX_VARIANCE_DISTANCE = 3.0  # where no trend is followed
RELATIVE_SLOPE_STD = 0.05


class RangeTrend(NamedTuple):
    """Each field has shape (side, feature)."""

    bounds: Tensor
    slope: Tensor  # in the response's units per range; zero where no trend is followed
    std: Tensor  # the standard deviation that one range of distance adds

    def extrapolate_rows(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `x` clamped where a trend is followed, and the shift and variance of each row."""
        is_followed = self.slope != 0
        max_distance = torch.where(is_followed, MAX_TREND_DISTANCE, MAX_VARIANCE_DISTANCE)
        excess = compute_excess(x, self.bounds).minimum(max_distance[:, None])
        for side in range(2):
            x = torch.where(is_followed[side] & (excess[side] > 0), self.bounds[side].to(x), x)
        shift = excess[1] @ self.slope[1] - excess[0] @ self.slope[0]
        variance = (excess * self.std[:, None]).square().sum((0, 2))
        return x, shift, variance


def compute_excess(x: Tensor, bounds: Tensor) -> Tensor:
    """Return the distance outside `bounds`, of shape (side, row, feature). NaN bounds give 0."""
    lower, upper = bounds
    distance = torch.stack([lower - x, x - upper]).double() / (upper - lower)
    return distance.nan_to_num(0, 0, 0).clamp(min=0)


def fit_range_trend(
    rows: Support, response: Tensor, bounds: Tensor, follows_trends: bool
) -> RangeTrend:
    """Fit slopes to each feature's partial residuals in an additive model of `response` (row,)."""
    sample = slice(None, None, 1 + len(response) // MAX_ROWS)
    rows = Support(rows.x[sample], response[sample], rows.weight[sample], rows.categorical, 0)
    effects, residuals = _fit_additive_effects(rows)
    partial_residuals = effects + residuals[:, None]

    position = ((rows.x - bounds[0]) / (bounds[1] - bounds[0])).double()
    levels = position.new_tensor([0.1, BOUNDARY_FRACTION, 1 - BOUNDARY_FRACTION, 0.9])
    first_decile, lower_cut, upper_cut, last_decile = position.nanquantile(levels, 0)
    slope, error = _fit_slopes(position, partial_residuals, position.isfinite())
    lower_slope, lower_error = _fit_slopes(position, partial_residuals, position <= lower_cut)
    upper_slope, upper_error = _fit_slopes(position, partial_residuals, position >= upper_cut)
    boundary_slope = torch.stack([lower_slope, upper_slope])
    boundary_error = torch.stack([lower_error, upper_error])

    tail_length = torch.stack([first_decile, 1 - last_decile])
    has_short_tail = tail_length < MAX_TAIL_LENGTH * (last_decile - first_decile)
    deviation = boundary_slope - slope
    tolerance = RELATIVE_SLOPE_STD * slope.abs() + 3 * boundary_error
    is_linear = deviation.abs() < tolerance.minimum(MAX_SLOPE_DEVIATION * slope.abs())
    is_significant = slope.abs() > MIN_SLOPE_Z_SCORE * error
    is_followed = has_short_tail & is_linear & is_significant & follows_trends

    trend_variance = deviation.square() + boundary_error.square()
    trend_std = (trend_variance + (RELATIVE_SLOPE_STD * slope).square()).sqrt()
    significant_slope = (boundary_slope.abs() - 2 * boundary_error).clamp(min=0).nan_to_num()
    fallback_std = 2 * effects.std(0) + significant_slope * has_short_tail
    std = trend_std.where(is_followed, fallback_std)
    return RangeTrend(bounds, slope.where(is_followed, 0), std)


def _fit_additive_effects(rows: Support) -> tuple[Tensor, Tensor]:
    """Return each feature's effect (row, feature), and the residuals (row,)."""
    basis, coefficients = fit_least_squares_path(rows, [RIDGE_PENALTY])[0]
    terms = basis.build_design_matrix(rows.x.double()) * coefficients.T
    feature_terms = terms[:, :-1]  # without the intercept
    effects = sum_by_index(feature_terms.T, basis.features.column, rows.x.shape[1])
    return effects.T.contiguous(), rows.y - terms.sum(1)


def _fit_slopes(x: Tensor, y: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least-squares slope of each column within `mask`, and its standard error."""
    x = x.where(mask, torch.nan)
    y = y.where(mask, torch.nan)
    x = x - x.nanmean(0)
    y = y - y.nanmean(0)
    sum_of_squares = x.square().nansum(0)
    slope = (x * y).nansum(0) / sum_of_squares
    residual_variance = (y - slope * x).square().nanmean(0)
    return slope, (residual_variance / sum_of_squares).sqrt()
