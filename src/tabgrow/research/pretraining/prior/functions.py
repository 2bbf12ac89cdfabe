"""Random functions, which generate the columns and labels of synthetic tables.

Each family samples a function and applies it to `x`, of shape (row, input). It returns an array of
shape (row, output). `importance` is a probability for each input.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)

FOURIER_FEATURE_COUNT = 48


def apply_random_function(rng: Generator, x: Array, output_count: int) -> Array:
    """Return the standardized outputs of a function from any family."""
    importance = sample_probabilities(rng, x.shape[1], 2.0)
    families = list(FAMILY_PROBABILITIES)
    family = families[rng.choice(len(families), p=list(FAMILY_PROBABILITIES.values()))]
    return standardize_columns(family(rng, x, importance, output_count))


def apply_rule_based_function(rng: Generator, x: Array, output_count: int) -> Array:
    """Return the standardized outputs of a scoring hierarchy, a rule list or a decision tree."""
    families = [_apply_score_hierarchy, _apply_rule_list, _apply_single_tree]
    family = families[rng.choice(3, p=[0.45, 0.35, 0.2])]
    importance = sample_probabilities(rng, x.shape[1], 1.0)
    return standardize_columns(family(rng, x, importance, output_count))


def _apply_linear_map(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    input_count = x.shape[1]
    weights = rng.normal(size=(input_count, output_count)) * np.sqrt(importance)[:, None]
    if 1 < input_count <= 64 and rng.random() < 0.25:
        # Whitening makes the output depend on small differences between correlated columns.
        ridge = sample_log_uniform(rng, 1e-3, 0.3) * np.eye(input_count)
        cholesky_factor = np.linalg.cholesky(x.T @ x / len(x) + ridge)
        weights = np.linalg.solve(cholesky_factor.T, weights)
    return x @ weights


def _apply_activation(rng: Generator, x: Array) -> Array:
    activations: list[Callable[[Array], Array]] = [
        np.tanh,
        np.abs,
        np.sin,
        np.square,
        np.sign,
        lambda values: np.maximum(values, 0),
    ]
    return activations[rng.choice(6, p=[0.3, 0.1, 0.1, 0.1, 0.05, 0.35])](x)


def _apply_mlp(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    for _ in range(rng.integers(1, 4)):
        width = sample_log_integer(rng, 2, 32)
        x = standardize_columns(_apply_linear_map(rng, x, importance, width))
        gain = sample_log_uniform(rng, 0.5, 2.5)
        bias = rng.normal(size=width)
        x = standardize_columns(_apply_activation(rng, x * gain + bias))
        importance = np.full(width, 1 / width)
    return x @ rng.normal(size=(x.shape[1], output_count))


def _apply_gaussian_process(
    rng: Generator, x: Array, importance: Array, output_count: int
) -> Array:
    """Approximate a sample of a Gaussian process with random Fourier features."""
    count = FOURIER_FEATURE_COUNT
    frequencies = sample_log_uniform(rng, 0.4, 4) / np.sqrt(rng.gamma(1.5, 1 / 1.5, size=count))
    projections = standardize_columns(_apply_linear_map(rng, x, importance, count))
    phases = projections * frequencies + rng.uniform(0, 7, count)
    return np.cos(phases.astype(np.float32)) @ rng.normal(size=(count, output_count))


def _warp_columns(rng: Generator, x: Array) -> Array:
    """Transform each column by the sum of a linear term and up to three sigmoids."""
    row_count, column_count = x.shape
    warped = x * rng.normal(size=column_count) * rng.random()
    for _ in range(rng.integers(1, 4)):
        midpoints = x[rng.integers(row_count, size=column_count), np.arange(column_count)]
        slopes = np.exp(rng.uniform(-0.5, 4, column_count))
        warped = warped + np.tanh((x - midpoints) * slopes) * rng.normal(size=column_count)
    return standardize_columns(warped)


def _apply_additive_model(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    return _apply_linear_map(rng, _warp_columns(rng, x), importance, output_count)


def _apply_interactions(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    if rng.random() < 0.6:
        x = _warp_columns(rng, x)
    term_count = sample_log_integer(rng, 1, 12)
    left_indices, right_indices = rng.choice(x.shape[1], size=(2, term_count), p=importance)
    operator = [np.multiply, np.minimum, np.maximum][rng.integers(3)]
    terms = standardize_columns(operator(x[:, left_indices], x[:, right_indices]))
    interactions = standardize_columns(terms @ rng.normal(size=(term_count, output_count)))
    linear_weight = rng.uniform(0, 1.5)
    return interactions + linear_weight * _apply_linear_map(rng, x, importance, output_count)


def _apply_tree(
    rng: Generator, x: Array, importance: Array, output_count: int, split_count: int
) -> Array:
    """Build a tree by splitting the leaf of a random row, which also yields unbalanced trees."""
    row_leaves = np.zeros(len(x), dtype=int)
    leaf_values = rng.normal(size=(split_count + 1, output_count))
    parent_weight = rng.choice([0.0, 0.7])
    split_columns = rng.choice(x.shape[1], size=split_count, p=importance)
    split_rows = rng.integers(len(x), size=split_count)
    for leaf, (row, column) in enumerate(zip(split_rows, split_columns, strict=True), 1):
        parent = row_leaves[row]
        threshold = x[row, column]
        if threshold < 0 or leaf % 2:
            is_moved = x[:, column] > threshold
        else:
            is_moved = x[:, column] < threshold
        row_leaves[(row_leaves == parent) & is_moved] = leaf
        leaf_values[leaf] *= 1 - parent_weight / 2
        leaf_values[leaf] += parent_weight * leaf_values[parent]
    return leaf_values[row_leaves]


def _apply_single_tree(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    return _apply_tree(rng, x, importance, output_count, sample_log_integer(rng, 2, 40))


def _apply_forest(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    split_count = sample_log_integer(rng, 2, 10)
    tree_count = sample_log_integer(rng, 2, 16)
    trees = [_apply_tree(rng, x, importance, output_count, split_count) for _ in range(tree_count)]
    return np.sum(trees, axis=0)


def _apply_rbf_network(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    """Average random values by a softmax over the negative squared distances to random rows."""
    x = x * np.sqrt(importance)
    centers = x[rng.integers(len(x), size=sample_log_integer(rng, 3, 64))]
    logits = (2 * x @ centers.T - np.square(centers).sum(1)) * sample_log_uniform(rng, 1, 50)
    membership = np.exp(logits - logits.max(1, keepdims=True))
    membership /= membership.sum(1, keepdims=True)
    return membership @ rng.normal(size=(len(centers), output_count))


def _apply_rule_list(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    """Apply conjunctions that each match a random row.

    The effects of the matching rules are summed, or else the last match sets the output.
    """
    scores = np.zeros((len(x), output_count))
    max_condition_count = sample_log_integer(rng, 2, 5)
    is_additive = rng.integers(2)
    has_unit_effects = output_count == 1 and rng.random() < 0.5
    for row in rng.integers(len(x), size=sample_log_integer(rng, 2, 24)):
        condition_count = rng.integers(max_condition_count - 1, max_condition_count + 1)
        columns = rng.choice(x.shape[1], size=condition_count, p=importance)
        offsets = x[:, columns] - x[row, columns]
        directions = rng.choice([-1, 1], len(columns))
        is_frequent_value = (offsets == 0).mean(0) > 0.1
        is_equality = is_frequent_value & (rng.random(len(columns)) < 0.6)
        is_match = np.where(is_equality, offsets == 0, offsets * directions >= 0).all(1)
        effect = 1 if has_unit_effects else rng.normal(size=output_count)
        scores[is_match] = is_additive * scores[is_match] + effect
    return scores


def _apply_score_hierarchy(rng: Generator, x: Array, importance: Array, output_count: int) -> Array:
    """Aggregate groups of columns into ordinal scores, and those again until one remains."""
    input_count = min(x.shape[1], sample_log_integer(rng, 4, 16))
    queue = list(x[:, rng.choice(x.shape[1], input_count, replace=False, p=importance)].T)
    while True:
        group_size = int(rng.integers(2, 5))
        score = _aggregate_columns(rng, np.column_stack(queue[:group_size]))
        queue = queue[group_size:]
        if not queue:
            break
        thresholds = score[rng.integers(len(x), size=rng.integers(1, 5))]
        ordinal_score = (score[:, None] >= thresholds).sum(1)
        queue.append(standardize_columns(ordinal_score.astype(float)))
    if output_count == 1:
        return score[:, None]
    thresholds = score[rng.integers(len(x), size=2 * output_count)]
    bin_values = rng.normal(size=(len(thresholds) + 1, output_count))
    return bin_values[(score[:, None] >= thresholds).sum(1)]


def _aggregate_columns(rng: Generator, x: Array) -> Array:
    x = x * rng.uniform(0.4, 1, x.shape[1]) * rng.choice([-1, 1], x.shape[1])
    aggregates = [x.sum(1), x.min(1), x.sum(1) + 2 * x.min(1), x.prod(1)]
    return standardize_columns(aggregates[rng.choice(4, p=[0.3, 0.3, 0.3, 0.1])])


FAMILY_PROBABILITIES = {
    _apply_linear_map: 0.15,
    _apply_mlp: 0.16,
    _apply_gaussian_process: 0.09,
    _apply_additive_model: 0.13,
    _apply_interactions: 0.09,
    _apply_single_tree: 0.11,
    _apply_forest: 0.12,
    _apply_rbf_network: 0.06,
    _apply_rule_list: 0.05,
    _apply_score_hierarchy: 0.04,
}
