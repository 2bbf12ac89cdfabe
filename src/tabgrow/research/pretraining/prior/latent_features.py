"""Joint distributions of a table's latent features, before the observation model distorts them."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.research.pretraining.prior.functions import (
    apply_random_function,
)
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)


def sample_factors(rng: Generator, row_count: int, factor_count: int) -> Array:
    """Return standardized independent factors, or a mixture of subpopulations of them."""
    shape = (row_count, factor_count)
    factors = rng.normal(size=shape) if rng.random() < 0.7 else rng.uniform(-1.7, 1.7, shape)
    if rng.random() < 0.35:
        group_count = sample_log_integer(rng, 2, 40)
        probabilities = sample_probabilities(rng, group_count, 1.5)
        groups = rng.choice(group_count, size=row_count, p=probabilities)
        factors = factors * sample_log_uniform(rng, 0.1, 1.5)
        factors += rng.normal(size=(group_count, factor_count))[groups]
    return standardize_columns(factors)


def sample_measurements(rng: Generator, factors: Array, column_count: int) -> Array:
    """Return the columns of a factor model: noisy mixtures of `factors`, with sparse loadings."""
    loadings = rng.normal(size=(factors.shape[1], column_count))
    loadings *= np.abs(rng.normal(size=loadings.shape)) ** rng.uniform(0, 4)
    x = standardize_columns(factors @ loadings)
    if rng.random() < 0.3:
        x = standardize_columns(np.tanh(x * rng.uniform(0.3, 1.5) + rng.normal(size=column_count)))
    noise_scales = sample_log_uniform(rng, 0.03, 1.5) * np.exp(rng.normal(0, 0.7, column_count))
    return standardize_columns(x + noise_scales * rng.normal(size=x.shape))


def sample_correlated_columns(rng: Generator, row_count: int, column_count: int) -> Array:
    if rng.random() < 0.35:
        return sample_factors(rng, row_count, column_count)
    factor_count = sample_log_integer(rng, 1, min(40, column_count + 1))
    return sample_measurements(rng, sample_factors(rng, row_count, factor_count), column_count)


def sample_causal_graph(
    rng: Generator, row_count: int, column_count: int, score_count: int
) -> tuple[Array, Array]:
    """Return columns and label scores from one structural causal model.

    The scores are a random node of the graph, so they may be a cause or an effect of a column.
    """
    node_count = int(rng.integers(2, 7))
    node_width = max(2, int(np.ceil(min(column_count, 96) * rng.uniform(1, 1.5) / node_count)))
    nodes = [sample_factors(rng, row_count, node_width)]
    score_index = rng.integers(1, node_count + 1)
    for node_index in range(1, node_count + 1):
        candidates = np.hstack(nodes)
        parent_count = sample_log_integer(rng, 2, min(24, candidates.shape[1]))
        parents = candidates[:, rng.choice(candidates.shape[1], parent_count, replace=False)]
        if node_index == score_index:
            nodes.append(apply_random_function(rng, parents, score_count))
        else:
            noise = sample_log_uniform(rng, 0.02, 1) * rng.normal(size=(row_count, node_width))
            signal = apply_random_function(rng, parents, node_width)
            nodes.append(standardize_columns(signal + noise))

    scores = nodes.pop(score_index)
    x = np.hstack(nodes)
    if x.shape[1] < column_count:
        x = np.hstack([x, sample_measurements(rng, x, column_count - x.shape[1])])
    return x[:, rng.permutation(x.shape[1])[:column_count]], scores


def sample_class_mixture(
    rng: Generator, y: NDArray[np.int64], class_count: int, column_count: int
) -> Array:
    """Return measurements of a latent mixture model with one or more clusters for each class."""
    row_count = len(y)
    factor_count = sample_log_integer(rng, 2, min(32, column_count + 2))
    clusters_per_class = 1
    if rng.random() < 0.6:
        clusters_per_class = sample_log_integer(rng, 1, 16 if class_count < 4 else 6)
    cluster_count = class_count * clusters_per_class
    clusters = y * clusters_per_class + rng.integers(clusters_per_class, size=row_count)

    centers = rng.normal(size=(cluster_count, factor_count))
    if rng.random() < 0.2:  # on the vertices of a hypercube, few columns are informative alone
        centers = np.sign(centers)
    separation = sample_log_uniform(rng, 0.7, 7) * cluster_count**0.15 / np.sqrt(factor_count)
    residuals = _sample_cluster_residuals(rng, clusters, cluster_count, factor_count)
    factors = standardize_columns(centers[clusters] * separation + residuals)

    if rng.random() < 0.6:  # high-variance factors that are independent of the class
        nuisance_count = sample_log_integer(rng, 1, min(20, column_count))
        nuisance = sample_factors(rng, row_count, nuisance_count)
        factors = np.hstack([factors, nuisance * sample_log_uniform(rng, 0.5, 4)])
    return sample_measurements(rng, factors, column_count)


def _sample_cluster_residuals(
    rng: Generator, clusters: NDArray[np.int64], cluster_count: int, factor_count: int
) -> Array:
    """Return each row's offset from the center of its cluster, of shape (row, factor)."""
    row_count = len(clusters)
    parameter_shape = (cluster_count, factor_count)
    residuals = rng.normal(size=(row_count, factor_count))
    residuals *= np.exp(rng.normal(0, rng.uniform(0, 0.7), parameter_shape))[clusters]
    if rng.random() < 0.5:  # a rank-one term in each cluster's covariance
        residuals += rng.normal(size=(row_count, 1)) * rng.normal(size=parameter_shape)[clusters]
    if rng.random() < 0.3:  # heavy tails
        residuals *= np.exp(rng.normal(0, 0.4, (row_count, 1)))
    return residuals
