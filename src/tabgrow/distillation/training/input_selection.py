"""Fit the student's input encoder, with more bins where the teacher's predictions vary more."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeRegressor

from tabgrow.data.column_types import ContinuousColumn
from tabgrow.data.schema import Schema
from tabgrow.distillation.input_encoding import (
    FIRST_LEVEL_INDEX,
    CategoricalFeatures,
    Floats,
    Indices,
    InputEncoder,
    NumericFeatures,
    PiecewiseLinearEncoding,
)
from tabgrow.distillation.training.sizes import StudentSize
from tabgrow.features.interactions import DIFFERENCE, RATIO
from tabgrow.training.model import Model

MAX_ROWS = 12_000
MAX_NUMERIC_FEATURES = 1000
MAX_MISSING_INDICATORS = 128

MAX_QUANTILE_BINS = 64  # of one feature
MIN_FRACTION_FOR_TAILS = 3.5 / 256  # of the quantile bins, that a feature is allocated
MIN_BIN_WIDTH = 1e-20

MIN_TREE_ROWS = 1000
MAX_TREE_ELEMENTS = 2**19
TREE_MISSING_CODE = -2  # below the code of every level


class _Bin(NamedTuple):
    source_index: int
    lower_edge: float
    upper_edge: float


def fit_input_encoder(
    model: Model, schema: Schema, x: Floats, targets: Floats, size: StudentSize
) -> InputEncoder:
    """`x` holds rows in random order, encoded by `schema`. `targets` has shape (row, any)."""
    x = x[:MAX_ROWS]
    targets = targets[:MAX_ROWS]
    offsets = np.cumsum([0, *list_embedding_counts(schema)])[:-1].astype(np.int64)
    categorical = CategoricalFeatures(np.flatnonzero(schema.categorical), offsets)
    numeric_indices = _select_numeric_features(np.flatnonzero(~schema.categorical), x, targets)
    numeric = NumericFeatures(numeric_indices, *_map_interactions(model, schema))
    codes = x[:, categorical.feature_indices]
    piecewise = _fit_piecewise_encoding(numeric.compute_values(x), codes, targets, size)
    return InputEncoder(numeric, piecewise, categorical)


def list_embedding_counts(schema: Schema) -> list[int]:
    """Return the number of rows of the embedding table that each categorical feature needs."""
    feature_indices = np.flatnonzero(schema.categorical).tolist()
    return [FIRST_LEVEL_INDEX + schema.count_categories(index) for index in feature_indices]


def _select_numeric_features(feature_indices: Indices, x: Floats, targets: Floats) -> Indices:
    """Return up to `MAX_NUMERIC_FEATURES` indices, by the variance that a linear fit explains."""
    if len(feature_indices) <= MAX_NUMERIC_FEATURES:
        return feature_indices
    values = x[:, feature_indices]
    centered = np.nan_to_num((values - np.nanmean(values, 0)).clip(-5, 5))
    covariances = centered.T @ (targets - targets.mean(0))
    explained = np.square(covariances).sum(1) / (np.square(centered).sum(0) + 1e-9)
    return np.sort(feature_indices[np.argsort(-explained)[:MAX_NUMERIC_FEATURES]])


def _map_interactions(model: Model, schema: Schema) -> tuple[Indices, NDArray[np.bool_]]:
    """Return `pair_indices` and `is_ratio` of those teacher's interactions that `schema` allows."""
    assert model.ensemble is not None
    student_index_of = _map_continuous_features(model.schema, schema)
    mapped = []
    if interactions := model.ensemble.generated_features.interactions:
        for left, right, operator in zip(*(field.tolist() for field in interactions), strict=True):
            if operator in (DIFFERENCE, RATIO) and {left, right} <= student_index_of.keys():
                mapped.append((student_index_of[left], student_index_of[right], operator == RATIO))
    table = np.array(mapped, np.int64).reshape(-1, 3)
    return table[:, :2].copy(), table[:, 2] > 0


def _map_continuous_features(teacher_schema: Schema, student_schema: Schema) -> dict[int, int]:
    """Map the teacher's feature indices to the student's, where both have the same values."""
    student_index_of: dict[int, int] = {}
    for column_index in np.unique(teacher_schema.source_indices):
        column = teacher_schema.columns[column_index]
        if isinstance(column, ContinuousColumn) and not column.knots:
            student_column_index = student_schema.names.index(column.name)
            teacher_indices = np.flatnonzero(teacher_schema.source_indices == column_index)
            student_indices = np.flatnonzero(student_schema.source_indices == student_column_index)
            student_index_of.update(
                zip(teacher_indices.tolist(), student_indices.tolist(), strict=True)
            )
    return student_index_of


def _fit_piecewise_encoding(
    values: Floats, codes: Floats, targets: Floats, size: StudentSize
) -> PiecewiseLinearEncoding:
    """`values` has shape (numeric feature, row), and `codes` (row, categorical feature)."""
    is_missing = np.isnan(values)
    observed = [feature[~np.isnan(feature)] for feature in values]
    medians = [np.median(feature) if len(feature) else 0 for feature in observed]
    fill_values = np.array(medians, np.float32)
    imputed = np.where(is_missing, fill_values[:, None], values)

    importances, bins = _find_tree_thresholds(imputed, codes, targets, size.threshold_bin_count)
    for index, fraction in enumerate(_compute_bin_fractions(importances)):
        bin_count = min(MAX_QUANTILE_BINS, max(1, round(fraction * size.quantile_bin_count)))
        tail_levels = size.tail_levels if fraction >= MIN_FRACTION_FOR_TAILS else ()
        edges = _compute_quantile_edges(observed[index], bin_count, tail_levels)
        bins += [_Bin(index, lower, upper) for lower, upper in pairwise(edges)]
    bins = [item for item in bins if item.upper_edge - item.lower_edge > MIN_BIN_WIDTH]

    # Features that have missing values come first, and then the more important ones.
    indicator_order = np.lexsort((-importances, ~is_missing.any(1)))
    return PiecewiseLinearEncoding(
        source_indices=np.array([item.source_index for item in bins], np.int64),
        lower_edges=np.array([item.lower_edge for item in bins], np.float32),
        upper_edges=np.array([item.upper_edge for item in bins], np.float32),
        fill_values=fill_values,
        indicator_indices=np.sort(indicator_order[:MAX_MISSING_INDICATORS]),
    )


def _find_tree_thresholds(
    values: Floats, codes: Floats, targets: Floats, max_bins: int
) -> tuple[NDArray[np.floating], list[_Bin]]:
    """Return each numeric feature's impurity decrease in a tree, and bins at the best splits."""
    x = np.hstack([values.T, np.nan_to_num(codes, nan=TREE_MISSING_CODE)])
    row_count = max(MIN_TREE_ROWS, MAX_TREE_ELEMENTS // x.shape[1])
    regressor = DecisionTreeRegressor(max_leaf_nodes=200, min_samples_leaf=10, random_state=0)
    tree = regressor.fit(x[:row_count], targets[:row_count]).tree_
    errors = tree.impurity * tree.n_node_samples
    gains = errors - errors[tree.children_left] - errors[tree.children_right]
    # A leaf's feature is negative, and the categorical features follow the numeric ones.
    splits = np.flatnonzero((tree.feature >= 0) & (tree.feature < len(values)))
    importances = np.bincount(tree.feature[splits], gains[splits], minlength=len(values))
    best_splits = splits[np.argsort(-gains[splits])][:max_bins]
    bins = {
        _make_threshold_bin(values, int(tree.feature[split]), tree.threshold[split])
        for split in best_splits
    }
    return importances.astype(np.float64), sorted(bins)


def _make_threshold_bin(values: Floats, source_index: int, threshold: np.float64) -> _Bin:
    """Return a narrow bin around `threshold`, which approximates a step function."""
    feature = values[source_index]
    lower_edge = np.float32(np.quantile(feature[feature <= threshold], 0.998))
    upper_edge = np.float32(np.quantile(feature[feature > threshold], 0.002))
    return _Bin(source_index, float(lower_edge), float(upper_edge))


def _compute_bin_fractions(importances: NDArray[np.floating]) -> list[float]:
    """Divide the quantile bins by the square root of each importance, with smoothing."""
    mean_importance = importances.sum() / max(1, len(importances))
    weights = np.sqrt(importances) + 0.3 * np.sqrt(mean_importance) + 1e-9
    return (weights / weights.sum()).tolist()


def _compute_quantile_edges(
    values: Floats, bin_count: int, tail_levels: tuple[float, ...]
) -> list[float]:
    """Return weighted quantiles of `values`, in which a value that k rows have has weight sqrt(k).

    With a weight of k, a feature that is mostly zero would have few bins for its other values.
    """
    unique_values, counts = np.unique(values, return_counts=True)
    if len(unique_values) <= bin_count + 1:
        return unique_values.tolist()
    levels = np.append(np.linspace(0.02, 0.98, bin_count + 1), tail_levels)
    cumulative_weights = np.sqrt(counts).cumsum()
    edge_indices = cumulative_weights.searchsorted(levels * cumulative_weights[-1])
    return np.unique(unique_values[edge_indices]).tolist()
