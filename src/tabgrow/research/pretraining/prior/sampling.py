"""Distributions and array helpers that all modules of the prior use."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type Array = NDArray[np.float64]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_log_integer(rng: Generator, low: int, high: int) -> int:
    """Return a log-uniform integer from `low` to `high`, both inclusive."""
    return min(high, int(sample_log_uniform(rng, low, high + 1)))


def sample_probabilities(rng: Generator, count: int, max_exponent: float) -> Array:
    """Return `count` shuffled power-law probabilities, with an exponent of 0 to `max_exponent`."""
    exponent = rng.uniform(0, max_exponent)
    weights = rng.permutation(np.arange(1.0, count + 1) ** -exponent)
    return weights / weights.sum()


def standardize_columns(x: Array) -> Array:
    return (x - x.mean(0)) / (x.std(0) + 1e-9)
