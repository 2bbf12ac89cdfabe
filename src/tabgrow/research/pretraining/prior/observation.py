"""The observation model: censoring, rounding, skew, outliers, categories and missing values."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)

MAX_CATEGORICAL_COLUMNS = 48
MAX_INCOMPLETE_COLUMNS = 48


class Observation(NamedTuple):
    x: Array  # (row, column) the model's input
    label_inputs: Array  # (row, column) a finite numeric encoding of `x`, for computing labels
    categorical: NDArray[np.bool_]  # (column,)


def sample_observation(rng: Generator, latent: Array) -> Observation:
    """Distort random subsets of the standardized columns of `latent`."""
    column_count = latent.shape[1]
    x = _discretize_columns(rng, latent)
    label_inputs = standardize_columns(x)

    columns = _sample_column_subset(rng, column_count, 0.55)
    skew = rng.uniform(0.2, 1.6, len(columns)) * rng.choice([-1, 1], len(columns), p=[0.15, 0.85])
    x[:, columns] = np.exp(np.clip(x[:, columns], -6, 6) * skew) / skew
    if rng.random() < 0.25:
        label_inputs = np.clip(standardize_columns(x), -6, 6)
    if rng.random() < 0.1:  # outliers
        x = np.where(rng.random(x.shape) < 0.004, x * 30 + 30, x)

    categorical = np.zeros(column_count, dtype=bool)
    for column in _sample_column_subset(rng, column_count, 0.48)[:MAX_CATEGORICAL_COLUMNS]:
        categorical[column] = True
        x[:, column], label_inputs[:, column] = _sample_categories(rng, latent[:, column])

    for column in _sample_column_subset(rng, column_count, 0.25)[:MAX_INCOMPLETE_COLUMNS]:
        is_missing = _sample_missing_mask(rng, latent, column)
        x[is_missing, column] = np.nan
        if rng.random() < 0.5:  # informative missingness
            label_inputs[is_missing, column] = rng.normal()
    return Observation(x, label_inputs, categorical)


def sample_factorial_design(rng: Generator, row_count: int, column_count: int) -> Observation:
    """Return independent columns of a few levels each, as in a survey or an experiment."""
    level_counts = rng.integers(2, sample_log_integer(rng, 2, 8) + 1, column_count)
    if rng.random() < 0.4:  # imbalanced levels
        fractions = rng.random((row_count, column_count)) ** rng.uniform(1, 4, column_count)
        levels = (level_counts * fractions).astype(int)
    else:  # distinct rows, if there are enough combinations
        levels = np.unique(rng.integers(level_counts, size=(3 * row_count, column_count)), axis=0)
        levels = levels[rng.choice(len(levels), row_count, replace=len(levels) < row_count)]
    categorical = rng.random(column_count) < rng.choice([0, 0.5, 1], p=[0.25, 0.15, 0.6])
    codes = [
        rng.permutation(level_count)[column]
        for level_count, column in zip(level_counts, levels.T, strict=True)
    ]
    x = np.where(categorical, np.column_stack(codes), levels).astype(float)
    return Observation(x, standardize_columns(levels.astype(float)), categorical)


def _sample_column_subset(
    rng: Generator, column_count: int, table_probability: float
) -> NDArray[np.int64]:
    """Return the sorted indices of the columns that get a distortion.

    Real tables have a distortion in none, some or nearly all of their columns. So the fraction of
    columns is itself random, and is nonzero with `table_probability`.
    """
    fraction = min(1.0, rng.uniform(0, 1.3)) if rng.random() < table_probability else 0.0
    return np.flatnonzero(rng.random(column_count) < fraction)


def _discretize_columns(rng: Generator, latent: Array) -> Array:
    """Return a copy of `latent` with some columns left-censored, rounded or binarized."""
    column_count = latent.shape[1]
    x = latent.copy()

    columns = _sample_column_subset(rng, column_count, 0.25)
    x[:, columns] = np.maximum(x[:, columns] - rng.uniform(-1, 1.8, len(columns)), 0)

    columns = _sample_column_subset(rng, column_count, 0.45)
    resolution = np.exp(rng.uniform(-2, 0.7, len(columns)))
    x[:, columns] = np.ceil(x[:, columns] / resolution) * resolution

    columns = _sample_column_subset(rng, column_count, 0.15)
    x[:, columns] = latent[:, columns] > rng.uniform(-1, 1.8, len(columns))
    return x


def _sample_categories(rng: Generator, values: Array) -> tuple[Array, Array]:
    """Bin `values` by rank, and return each row's shuffled code and its level's effect."""
    if rng.random() < 0.8:
        level_count = sample_log_integer(rng, 2, 8)
    else:  # many rare levels
        level_count = sample_log_integer(rng, 8, 200)
    bin_edges = np.cumsum(sample_probabilities(rng, level_count, 2.2))[:-1]
    levels = np.searchsorted(bin_edges, values.argsort().argsort() / len(values))
    if rng.random() < 0.4:  # the effect is the level's mean value
        level_sizes = np.maximum(np.bincount(levels, minlength=level_count), 1)
        effects = np.bincount(levels, values, level_count) / level_sizes
    else:
        effects = rng.normal(size=level_count)
    codes = rng.permutation(level_count)[levels].astype(float)
    return codes, standardize_columns(effects[levels])


def _sample_missing_mask(rng: Generator, latent: Array, column: int) -> NDArray[np.bool_]:
    """Select rows at random, or by a logistic model of this column or another one."""
    row_count, column_count = latent.shape
    slope = rng.choice([0, 2])
    predictor_column = rng.choice([column, rng.integers(column_count)])
    propensity = slope * latent[:, predictor_column] + rng.logistic(size=row_count)
    missing_rate = sample_log_uniform(rng, 0.01, 0.7)
    return propensity > np.quantile(propensity, 1 - missing_rate)
