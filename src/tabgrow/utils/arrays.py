"""Operations on one-dimensional arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def count_previous_occurrences(keys: NDArray[Any]) -> NDArray[np.int64]:
    """Return, for each element, how many earlier elements equal it."""
    order = keys.argsort(kind="stable")
    return (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order]))[order.argsort()]


def compute_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return ranks from 1, averaged over ties. `scipy.stats.rankdata` is slow to import."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]
