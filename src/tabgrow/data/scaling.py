"""Scale features so that float32 keeps their values distinct, and derive a canonical order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_FEATURE_MAGNITUDE = 1e12
MAX_MERGED_FRACTION = 0.1  # of the pairs of consecutive values, that float32 may make equal
MAX_CLUSTER_STEP = 1e-3  # between consecutive values of one cluster, as a fraction of the range
FLOAT32_EPSILON = 2.0**-23
ROUNDING_TOLERANCE = 1e-14  # smaller relative differences are rounding errors, as in 0.1 + 0.2


class Scaling(NamedTuple):
    origins: NDArray[np.float64]  # (feature,) the value nearest to zero
    scales: NDArray[np.float64]  # (feature,) the median of the unique distances from the origin
    loses_precision: NDArray[np.bool_]  # (feature,) whether float32 would merge many distances


def fit_origins_and_scales(values: NDArray[np.float64]) -> Scaling:
    """Return the scaling of `values` (row, feature), ignoring non-finite values."""
    features = np.ascontiguousarray(np.where(np.isfinite(values), values, np.nan).T)
    magnitudes = np.abs(features)
    min_magnitudes = np.fmin.reduce(magnitudes, 1)
    is_positive = (features == min_magnitudes[:, None]).any(1)
    origins = np.nan_to_num(np.where(is_positive, min_magnitudes, -min_magnitudes))
    with np.errstate(over="ignore"):
        distances = np.sort(np.abs(features - origins[:, None], out=magnitudes))
    lower, upper = distances[:, :-1], distances[:, 1:]

    dense_ranks = (upper > lower).cumsum(1, dtype=np.int32)
    median_indices = (2 * dense_ranks < dense_ranks[:, -1:]).sum(1) + (dense_ranks.shape[1] > 0)
    scales = distances[np.arange(len(features)), median_indices]
    scales = np.where((scales > 0) & np.isfinite(scales), scales, 1)

    is_distinct = upper * (1 - ROUNDING_TOLERANCE) > lower
    is_merged = is_distinct & (upper * (1 - FLOAT32_EPSILON) < lower)
    return Scaling(origins, scales, is_merged.sum(1) > MAX_MERGED_FRACTION * is_distinct.sum(1))


def fit_knots(values: NDArray[np.float64]) -> list[list[float]]:
    """Return [inputs, outputs] of an increasing piecewise-linear map, or [] if none is needed.

    The map shortens each empty interval between dense clusters of `values`, such as the one
    between a zero and a cluster of timestamps, to the total length of the clusters.
    """
    unique = np.unique(values[np.abs(values) < 1e300])
    steps = np.diff(unique)
    cluster_length = steps[steps < MAX_CLUSTER_STEP * steps.sum()].sum()
    interval_starts = np.flatnonzero(steps > cluster_length)
    if not cluster_length or not len(interval_starts):
        return []
    inputs = unique[np.union1d(interval_starts, interval_starts + 1)]
    outputs = np.diff(inputs).clip(max=cluster_length).cumsum()
    return [inputs.tolist(), [0.0, *outputs.tolist()]]


def apply_knots(values: NDArray[np.float64], knots: list[list[float]]) -> NDArray[np.float64]:
    """Interpolate `values` between the `knots`, and extrapolate with slope 1."""
    inputs, outputs = knots
    return np.interp(values, inputs, outputs) + (values - values.clip(inputs[0], inputs[-1]))


def scale_to_float32(
    values: NDArray[np.float64], origins: Sequence[float], scales: Sequence[float]
) -> NDArray[np.float32]:
    """Return `(values - origins) / scales`, clipped, as float32. This overwrites `values`."""
    with np.errstate(over="ignore"):
        values -= origins
        values /= scales
    values.clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE, out=values)
    return values.astype(np.float32, order="C")


def compute_sort_keys(x: NDArray[np.float32], weight: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a sort key (feature,) that is invariant to the order of the rows and the features.

    The key is a weighted mean, so a weight is equivalent to duplicate rows, and a rounding error
    rarely changes the order.
    """
    bounded = x / (1 + np.abs(x))  # softsign
    bounded[np.isnan(bounded)] = -1.5
    # A factor that depends on the whole row distinguishes features that are permutations of each
    # other.
    squared_norms = np.einsum("ij,ij->i", bounded, bounded, dtype=np.float64)
    row_weights = (1 + np.sin(squared_norms) / 2) * weight / weight.sum()
    return np.einsum("i,ij->j", row_weights, bounded, dtype=np.float64).round(10)
