"""Fast, non-cryptographic hashing of NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a hash of each value. Model files depend on it, so it must never change."""
    values = values * _MULTIPLIER
    return (values ^ values >> np.uint64(29)) * _MULTIPLIER
