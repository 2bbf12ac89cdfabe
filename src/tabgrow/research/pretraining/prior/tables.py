"""Sample tables of identically distributed rows. A class count of 0 is regression."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.research.pretraining.prior.functions import (
    apply_random_function,
    apply_rule_based_function,
)
from tabgrow.research.pretraining.prior.labels import (
    sample_class_probabilities,
    sample_labels,
    sample_score_count,
    sample_scores,
)
from tabgrow.research.pretraining.prior.latent_features import (
    sample_causal_graph,
    sample_class_mixture,
    sample_correlated_columns,
    sample_factors,
    sample_measurements,
)
from tabgrow.research.pretraining.prior.observation import (
    sample_factorial_design,
    sample_observation,
)
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)


class Table(NamedTuple):
    x: Array  # (row, column)
    y: NDArray[Any]  # (row,) class indices or regression targets
    categorical: NDArray[np.bool_]  # (column,)


def sample_table(rng: Generator, row_count: int, column_count: int, class_count: int) -> Table:
    """Return a table that may have irrelevant columns, duplicates and label noise."""
    informative_count = column_count
    if rng.random() < (0.8 if column_count > 100 else 0.2):
        min_count = max(min(2, column_count), column_count // 40)
        informative_count = sample_log_integer(rng, min_count, column_count)
    x, y, categorical = _sample_informative_table(
        rng, row_count, informative_count, class_count, total_column_count=column_count
    )

    if informative_count < column_count:
        latent = sample_correlated_columns(rng, row_count, column_count - informative_count)
        irrelevant = sample_observation(rng, latent)
        x = np.hstack([x, irrelevant.x])
        categorical = np.append(categorical, irrelevant.categorical)
    if column_count > 3 and rng.random() < 0.1:
        destinations, sources = rng.integers(column_count, size=(2, 1 + column_count // 8))
        x[:, destinations] = x[:, sources]
        categorical[destinations] = categorical[sources]
    if class_count and rng.random() < 0.15:
        is_mislabelled = rng.random(row_count) < sample_log_uniform(rng, 0.003, 0.1)
        y = np.where(is_mislabelled, rng.permutation(y), y)
    row_indices = np.arange(row_count)
    if rng.random() < 0.15:
        row_indices = _sample_duplicate_indices(rng, row_count)
    return Table(x[row_indices], y[row_indices].astype(float), categorical)


def sample_factor_table(
    rng: Generator, row_count: int, column_count: int, class_count: int
) -> Table:
    """Return a table whose columns and label depend on the same latent factors.

    Most real tables are of this kind, as their columns were selected for relevance to the label.
    """
    max_factor_count = min(12, column_count)
    factors = sample_factors(rng, row_count, sample_log_integer(rng, 1, max_factor_count))
    is_ordinal = class_count <= 2 or rng.random() < 0.3
    score_count = 1 if is_ordinal else class_count
    scores = standardize_columns(factors @ rng.normal(size=(factors.shape[1], score_count)))
    scores += sample_log_uniform(rng, 0.1, 2) * apply_random_function(rng, factors, score_count)
    scores = standardize_columns(scores)

    if rng.random() < 0.55:
        nuisance = sample_factors(rng, row_count, sample_log_integer(rng, 1, max_factor_count))
        factors = np.hstack([factors, nuisance * sample_log_uniform(rng, 0.3, 2)])
    latent = sample_measurements(rng, factors, column_count)
    latent += sample_log_uniform(rng, 0.05, 1) * rng.normal(size=latent.shape)
    if rng.random() < 0.6:  # nearly every column is weakly correlated with the label
        loadings = rng.normal(0, sample_log_uniform(rng, 0.15, 0.7), (score_count, column_count))
        latent = standardize_columns(latent) + scores @ (loadings / score_count**0.5)

    x, label_inputs, categorical = sample_observation(rng, standardize_columns(latent))
    direct_weight = sample_log_uniform(rng, 0.1, 1.5)
    scores = scores + direct_weight * sample_scores(rng, label_inputs, score_count)
    y = sample_labels(rng, standardize_columns(scores), class_count)
    return Table(x, y.astype(float), categorical)


def _sample_informative_table(
    rng: Generator, row_count: int, column_count: int, class_count: int, total_column_count: int
) -> Table:
    """Sample from one of five generative models, whose probabilities depend on the total width."""
    score_count = sample_score_count(rng, class_count)
    is_wide = total_column_count > 100

    if total_column_count <= 64 and rng.random() < 0.13:
        x, label_inputs, categorical = sample_factorial_design(rng, row_count, column_count)
        function = apply_rule_based_function if rng.random() < 0.75 else apply_random_function
        scores = function(rng, label_inputs, score_count)
        y = sample_labels(rng, scores, class_count, noiseless_probability=0.6)
        return Table(x, y, categorical)

    if not is_wide and rng.random() < 0.4:
        return sample_factor_table(rng, row_count, column_count, class_count)

    if rng.random() < (0.6 if class_count > 2 or is_wide else 0.25) and class_count:
        y = rng.choice(class_count, size=row_count, p=sample_class_probabilities(rng, class_count))
        latent = sample_class_mixture(rng, y, class_count, column_count)
        x, _, categorical = sample_observation(rng, latent)
        return Table(x, y, categorical)

    if rng.random() < 0.3:
        latent, scores = sample_causal_graph(rng, row_count, column_count, score_count)
        x, _, categorical = sample_observation(rng, latent)
        return Table(x, sample_labels(rng, scores, class_count), categorical)

    latent = sample_correlated_columns(rng, row_count, column_count)
    if rng.random() < 0.1:  # duplicate features with independent label noise
        latent = latent[_sample_duplicate_indices(rng, row_count)]
    x, label_inputs, categorical = sample_observation(rng, latent)
    scores = sample_scores(rng, label_inputs, score_count)
    return Table(x, sample_labels(rng, scores, class_count), categorical)


def _sample_duplicate_indices(rng: Generator, row_count: int) -> NDArray[np.int64]:
    """Return `arange(row_count)` with a random fraction replaced by power-law samples."""
    sources = rng.choice(row_count, size=row_count, p=sample_probabilities(rng, row_count, 0.8))
    is_duplicate = rng.random(row_count) < rng.uniform(0.05, 0.7)
    return np.where(is_duplicate, sources, np.arange(row_count))
