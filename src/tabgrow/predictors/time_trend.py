"""Estimate how the response changes over time, beyond what the other features explain.

The model is a Bayesian linear regression with ridge terms for the features and the seasons, a
linear trend, and an Ornstein-Uhlenbeck level for each time bin. Its hyperparameters maximize the
marginal likelihood on a grid. Time is measured in training periods.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tabgrow.backbones.protocol import Support
from tabgrow.features.basis import Basis

MAX_TIME_BINS = 48
MAX_ROWS = 10_000
MAX_HORIZON = 100
SEASONAL_HARMONICS = (1, 2, 3)
NO_TREND_VARIANCE = 1e-6
TREND_LOG_PENALTY = 1.5  # subtracted from the log marginal likelihood of a model with a trend
INTERCEPT_STD = 30
MIN_LINEAR_FRACTION = 0.9  # of the variance over time that a linear trend must explain
RELATIVE_SLOPE_STD = 0.25
NOISE_GROWTH_RATE = 0.2  # the fraction of the noise variance that each period of horizon adds


class TrainingPeriod(NamedTuple):
    duration: float  # in the units of the time feature
    clamped_features: Tensor  # the time feature, then the date parts without a complete cycle
    last_values: Tensor  # of those features, in the latest training row

    def compute_horizon(self, x: Tensor) -> Tensor:
        """Return each row's time past the end of the period, in periods, or 0 within it."""
        time = x[:, self.clamped_features[0]].double()
        return ((time - self.last_values[0]) / self.duration).nan_to_num().clamp(0, MAX_HORIZON)

    def clamp_rows(self, x: Tensor, horizon: Tensor) -> Tensor:
        """Return a copy of `x` in which the rows with a positive horizon have `last_values`."""
        clamped = x.clone()
        clamped[horizon.nonzero(), self.clamped_features] = self.last_values
        return clamped


class TimeTrend(NamedTuple):
    slope: Tensor  # (response,)
    slope_variance: float
    level_variance: float
    length_scale: float  # of the level
    noise_variance: float
    is_linear: bool  # whether the trend explains nearly all of the change over time

    def compute_variance(self, horizon: Tensor) -> Tensor:
        """Return the variance that each horizon adds to a prediction."""
        level_variance = self.level_variance * (1 - (-horizon / self.length_scale).exp())
        mean_square_slope = float(self.slope.square().mean())
        slope_variance = self.slope_variance + RELATIVE_SLOPE_STD**2 * mean_square_slope
        noise_variance = NOISE_GROWTH_RATE * self.noise_variance * horizon
        return level_variance + slope_variance * horizon.square() + noise_variance


class _Hyperparameters(NamedTuple):
    """Variances are relative to the noise variance."""

    ridge: float = 0.03
    slope_variance: float = 3
    level_variance: float = 0.2
    bin_variance: float = 0.03  # independent between time bins
    length_scale: float = 0.2


_GRID = {
    "ridge": (3e-4, 0.003, 0.03, 0.2, 1),
    "slope_variance": (NO_TREND_VARIANCE, 0.3, 3, 30, 300, 1e4),
    "level_variance": (1e-4, 0.03, 0.2, 1, 5, 25),
    "bin_variance": (1e-3, 0.03, 0.3),
    "length_scale": (0.05, 0.2, 1, 5),
}


class _Posterior(NamedTuple):
    log_evidence: float
    coefficients: Tensor  # (term, response): features, time bins, the slope and the intercept
    relative_slope_variance: float
    noise_variance: float


class _TrendRegression:
    """The sufficient statistics of the regression, from which each posterior is computed."""

    def __init__(self, features: Tensor, time: Tensor, y: Tensor, weight: Tensor) -> None:
        self.y = y
        self.feature_count = features.shape[1]
        self.bin_count = max(1, min(MAX_TIME_BINS, len(time.unique()), len(time) // 4))
        bin_indices = (time * self.bin_count).long().clamp(0, self.bin_count - 1)
        terms = [features, one_hot(bin_indices, self.bin_count), time - 0.5, torch.ones_like(time)]
        design = torch.column_stack(terms)
        self.gram = (design.T * weight) @ design
        self.moment = (design.T * weight) @ y
        self.sum_of_squares = weight @ y.square().sum(1) + 1e-300

    def compute_posterior(self, parameters: _Hyperparameters) -> _Posterior:
        prior_root = self._compute_prior_root(parameters)
        identity = torch.ones_like(self.gram[0]).diag()
        cholesky = torch.linalg.cholesky(prior_root.T @ self.gram @ prior_root + identity)
        right_sides = torch.column_stack([prior_root.T @ self.moment, prior_root[-2]])
        whitened = torch.linalg.solve_triangular(cholesky, right_sides, upper=False)
        whitened_moment, whitened_slope = whitened[:, :-1], whitened[:, -1]

        unexplained = self.sum_of_squares - whitened_moment.square().sum()
        residual_sum = float(unexplained.clamp(min=1e-12 * self.sum_of_squares))
        log_evidence = -len(self.y) / 2 * math.log(residual_sum)
        log_evidence -= float(cholesky.diagonal().log().sum())
        log_evidence -= TREND_LOG_PENALTY * (parameters.slope_variance > NO_TREND_VARIANCE)
        solution = torch.linalg.solve_triangular(cholesky.T, whitened_moment, upper=True)
        slope_variance = float(whitened_slope.square().sum())
        noise_variance = residual_sum / self.y.numel()
        return _Posterior(log_evidence, prior_root @ solution, slope_variance, noise_variance)

    def select_hyperparameters(self) -> _Hyperparameters:
        """Maximize the marginal likelihood by two sweeps of coordinate ascent."""
        best = _Hyperparameters()
        for name, values in [*_GRID.items()] * 2:
            candidates = [best._replace(**{name: value}) for value in values]
            best = max(candidates, key=lambda each: self.compute_posterior(each).log_evidence)
        return best

    def _compute_prior_root(self, parameters: _Hyperparameters) -> Tensor:
        """Return the Cholesky factor of the coefficients' prior covariance."""
        bin_times = torch.arange(self.bin_count).to(self.gram) / self.bin_count
        correlation = (-(bin_times[:, None] - bin_times).abs() / parameters.length_scale).exp()
        independent = torch.full_like(bin_times, parameters.bin_variance).diag()
        feature_std = (parameters.ridge * len(self.y)) ** -0.5
        return torch.block_diag(
            self.gram.new_full((self.feature_count,), feature_std).diag(),
            torch.linalg.cholesky(parameters.level_variance * correlation + independent),
            self.gram.new_tensor([parameters.slope_variance**0.5, INTERCEPT_STD]).diag(),
        )


def fit_time_trend(
    rows: Support, response: Tensor, time: Tensor, years: Tensor | None
) -> TimeTrend:
    """`rows` exclude `time`, which runs from 0 to 1. With `years`, seasons are fitted too."""
    sample = slice(None, None, 1 + len(time) // MAX_ROWS)
    weight = rows.weight[sample].double()
    weight = weight / weight.mean()
    y = response[sample]
    y = y - weight @ y / len(y)
    features = _build_features(rows.select_rows(sample), y * weight[:, None])
    if years is not None:
        angles = [2 * math.pi * harmonic * years[sample] for harmonic in SEASONAL_HARMONICS]
        seasons = [wave(angle) for angle in angles for wave in (torch.sin, torch.cos)]
        features = torch.column_stack([features, *seasons])

    regression = _TrendRegression(features, time[sample], y, weight)
    parameters = regression.select_hyperparameters()
    _, coefficients, slope_variance, noise_variance = regression.compute_posterior(parameters)
    slope = coefficients[-2]
    levels = coefficients[-2 - regression.bin_count : -2]
    trend_variance = slope.square().sum() / 12  # over a uniform time in [0, 1]
    observed_variance = levels.var(0, correction=0).sum()
    level_variance = min(
        parameters.level_variance * noise_variance,
        4 * float(observed_variance) / y.shape[1] + 0.03 * noise_variance,
    )
    is_dominant = bool(trend_variance > MIN_LINEAR_FRACTION * (trend_variance + observed_variance))
    return TimeTrend(
        slope,
        slope_variance * noise_variance,
        level_variance,
        parameters.length_scale,
        noise_variance,
        is_linear=is_dominant and parameters.slope_variance > NO_TREND_VARIANCE,
    )


def _build_features(rows: Support, weighted_y: Tensor) -> Tensor:
    """Return basis features without an intercept, scaled so that one ridge penalty suits all."""
    basis = Basis.from_targets(rows.x, rows.categorical, weighted_y)
    design = basis.build_design_matrix(rows.x.double()) / basis.penalties.clamp(min=1).sqrt()
    return design[:, :-1]
