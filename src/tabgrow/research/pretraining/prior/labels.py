"""Sample scores from columns, and labels from scores. A class count of 0 is regression."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.research.pretraining.prior.functions import (
    apply_random_function,
)
from tabgrow.research.pretraining.prior.local_effects import sample_local_effects
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)


def sample_class_probabilities(rng: Generator, class_count: int) -> Array:
    if class_count > 2:
        max_exponent = 0.01 if rng.random() < 0.3 else 2.5
        return sample_probabilities(rng, class_count, max_exponent)
    is_balanced = rng.random() < 0.55
    minority = rng.uniform(0.2, 0.5) if is_balanced else sample_log_uniform(rng, 0.008, 0.25)
    return rng.permutation([minority, 1 - minority])


def sample_score_count(rng: Generator, class_count: int) -> int:
    """Return 1 for regression and ordinal classes, or else one score for each class."""
    is_ordinal = class_count <= 2 or rng.random() < (0.3 if class_count <= 10 else 0.05)
    return 1 if is_ordinal else class_count


def sample_scores(rng: Generator, x: Array, score_count: int) -> Array:
    """Return standardized scores of shape (row, score).

    They are the sum of one or two random functions of all or some columns, and of local effects.
    """
    row_count, column_count = x.shape
    local_effects = np.zeros(1)
    if rng.random() < (0.7 if row_count > 3000 else 0.25):
        local_weight = sample_log_uniform(rng, 0.15, 1.2)
        local_effects = local_weight * sample_local_effects(rng, x, score_count)
    if rng.random() < 0.3:
        column_order = rng.permutation(column_count)
        x = x[:, column_order[: sample_log_integer(rng, 2, column_count + 1)]]
    scores = apply_random_function(rng, x, score_count)
    if rng.random() < 0.35:
        scores += sample_log_uniform(rng, 0.2, 1) * apply_random_function(rng, x, score_count)
    return standardize_columns(scores + local_effects)


def sample_labels(
    rng: Generator, scores: Array, class_count: int, noiseless_probability: float = 0.15
) -> NDArray[Any]:
    """Return class indices or regression targets, from standardized scores (row, 1 or class)."""
    is_noiseless = rng.random() < noiseless_probability
    noise_level = 0.0 if is_noiseless else sample_log_uniform(rng, 0.05, 2.0)
    heteroscedasticity = rng.choice([0, 0.5], p=[0.75, 0.25])
    noise_scales = noise_level * np.exp(heteroscedasticity * np.clip(scores[:, :1], -3, 3))
    if scores.shape[1] > 1:  # sample from a softmax by the Gumbel-max trick
        log_prior = np.log(sample_class_probabilities(rng, class_count))
        logits = scores + 0.5 * log_prior * max(1.0, noise_level)
        return (logits + 0.7 * noise_scales * rng.gumbel(size=scores.shape)).argmax(1)

    degrees_of_freedom = rng.choice([3, 8, 100])
    noise = noise_scales * rng.standard_t(degrees_of_freedom, size=scores.shape)
    score = (scores + noise)[:, 0]
    return _bin_score(rng, score, class_count) if class_count else _transform_score(rng, score)


def sample_heavy_tailed_targets(rng: Generator, score: Array) -> Array:
    """Return prices, claims or counts whose mean is exponential in the standardized `score`."""
    row_count = len(score)
    mean = np.exp(sample_log_uniform(rng, 0.3, 1.5) * score.clip(-4, 4))
    dispersion = sample_log_uniform(rng, 0.2, 1.5)
    lognormal = mean * rng.lognormal(0, dispersion, row_count)
    pareto = mean * (1 + rng.pareto(rng.uniform(1.2, 4), row_count))
    rates = sample_log_uniform(rng, 0.2, 20) * mean
    negative_binomial = rng.poisson(rates * rng.gamma(dispersion**-2, dispersion**2, row_count))
    candidates = [lognormal, pareto, negative_binomial]
    y: Array = candidates[rng.choice(3, p=[0.45, 0.2, 0.35])].astype(float)
    if rng.random() < 0.4:  # zero inflation
        propensity = rng.uniform(0, 2) * score + rng.logistic(size=row_count)
        y *= propensity > np.quantile(propensity, rng.uniform(0.2, 0.9))
    return y


def _bin_score(rng: Generator, score: Array, class_count: int) -> NDArray[np.int64]:
    """Return ordinal class indices."""
    quantile_levels = np.cumsum(sample_class_probabilities(rng, class_count))[:-1]
    thresholds = np.quantile(score, quantile_levels)
    # Rows that equal a threshold go to the lower class, unless the upper one would be empty.
    is_above = np.where(
        thresholds < score.max(), score[:, None] > thresholds, score[:, None] >= thresholds
    )
    return is_above.sum(1)


def _transform_score(rng: Generator, score: Array) -> Array:
    """Return a regression target: the score itself, exponentiated, left-censored or rounded."""
    score = np.clip(standardize_columns(score), -8, 8)
    exponentiated = np.exp(score * rng.uniform(0.2, 0.9))
    candidates = [score, exponentiated, np.maximum(score, 0), score.round()]
    return candidates[rng.choice(4, p=[0.6, 0.22, 0.1, 0.08])]
