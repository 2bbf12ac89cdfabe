"""High-frequency effects of a few columns each, which only a large table can estimate."""

import numpy as np
from numpy.random import Generator

from tabgrow.research.pretraining.prior.functions import (
    apply_random_function,
)
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    standardize_columns,
)

FOURIER_FEATURE_COUNT = 96
MAX_LEVEL_COUNT = 200  # a column with more distinct values is binned


def sample_local_effects(rng: Generator, x: Array, output_count: int) -> Array:
    """Return a standardized sum of effects with decaying weights, of shape (row, output)."""
    row_count, column_count = x.shape
    families = [_apply_group_effects, _apply_contrast, _apply_spatial_field, apply_random_function]
    total = np.zeros((row_count, output_count))
    decay_exponent = rng.uniform(0.2, 1)
    effect_count = sample_log_integer(rng, 1, max(2, min(12, row_count // 400)))
    for rank in range(1, effect_count + 1):
        family = families[rng.choice(4, p=[0.25, 0.12, 0.18, 0.45])]
        input_count = min(column_count, sample_log_integer(rng, 2, 5))
        columns = rng.choice(column_count, input_count, replace=False)
        effect = standardize_columns(family(rng, x[:, columns], output_count))
        total += effect / rank**decay_exponent
    return standardize_columns(total)


def _apply_group_effects(rng: Generator, x: Array, output_count: int) -> Array:
    """Return an independent effect for each combination of values in up to three columns."""
    groups = np.zeros(len(x), dtype=int)
    for column in x.T[:3]:
        unique_values, levels = np.unique(column, return_inverse=True)
        if len(unique_values) > MAX_LEVEL_COUNT:
            bin_edges = np.sort(rng.choice(column, sample_log_integer(rng, 1, 6)))
            levels = np.searchsorted(bin_edges, column)
        groups = np.unique(groups * 256 + levels, return_inverse=True)[1]
    return rng.normal(size=(groups.max() + 1, output_count))[groups]


def _apply_contrast(rng: Generator, x: Array, output_count: int) -> Array:
    """Return a sigmoid of the difference or the log ratio of two columns."""
    left, right = x[:, 0], x[:, -1]
    if rng.random() < 0.5:
        left, right = (np.log(column - column.min() + 0.2) for column in (left, right))
    difference = standardize_columns(left - right)[:, None]
    midpoints = rng.normal(size=output_count) / 2
    return np.tanh((difference - midpoints) * sample_log_uniform(rng, 0.5, 10))


def _apply_spatial_field(rng: Generator, x: Array, output_count: int) -> Array:
    """Return a multiscale random field over two columns, such as prices over coordinates."""
    count = FOURIER_FEATURE_COUNT
    coordinates = x[:, :2]
    frequencies = np.exp(rng.uniform(-0.5, rng.uniform(1, 3.5), count))
    wave_vectors = rng.normal(size=(coordinates.shape[1], count)) * frequencies
    phases = coordinates @ wave_vectors + rng.uniform(0, 7, count)
    amplitudes = rng.normal(size=(count, output_count))
    amplitudes /= frequencies[:, None] ** rng.uniform(0.3, 1)
    return np.cos(phases.astype(np.float32)) @ amplitudes
