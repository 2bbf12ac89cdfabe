"""Find the generated features that explain the residuals of a few quick trees.

The search sees a bounded sample of rows and features, so its time does not grow with the table.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.features import boosting
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.features.group_search import search_feature_sets
from tabgrow.features.group_statistics import RelativeValue, fit_group_encodings
from tabgrow.features.interactions import list_interactions
from tabgrow.features.screening import Residuals, ScoredCandidate, assign_bins, select_candidates
from tabgrow.features.target_encoding import count_encoded_targets

MAX_SEARCH_ROWS = 20_000
MAX_SEARCH_VALUES = 1_000_000  # rows times features
MAX_SEARCH_CLASSES = 3  # the most frequent ones
QUICK_TREES = boosting.TreeSettings(
    learning_rate=0.25, max_bin=32, colsample_bynode=1, min_child_weight=3
)
MIN_QUICK_ROUNDS = 12
MAX_QUICK_ROUNDS = 30
ROWS_PER_QUICK_ROUND = 150
MIN_CONTINUOUS_VALUES = 9
MAX_RELATIVE_FEATURES = 6  # numeric features, and also features that define their groups
MAX_NUMERIC_FEATURES = 16
MAX_ENCODED_FEATURES = 32  # of all sets together
MIN_NUMERIC_Z_SCORE = 2.0
MIN_SET_Z_SCORE = 2.5


class _Sample(NamedTuple):
    """Shuffled training rows on the CPU, and what the quick trees found in them."""

    rows: Support
    residuals: Residuals
    feature_indices: list[int]  # by descending importance
    value_counts: NDArray[np.int64]  # (feature,) of distinct values

    def list_continuous_features(self) -> list[int]:
        is_continuous = ~self.rows.categorical.numpy() & (
            self.value_counts >= MIN_CONTINUOUS_VALUES
        )
        return [index for index in self.feature_indices if is_continuous[index]]

    def list_repeating_features(self, min_value_count: int) -> list[int]:
        counts, max_value_count = self.value_counts, len(self.rows.y) / 2
        return [i for i in self.feature_indices if min_value_count <= counts[i] < max_value_count]


def search_features(
    table: Support, train_indices: Tensor, features: GeneratedFeatures
) -> GeneratedFeatures:
    """Return `features` with those that the rows at `train_indices` support."""
    sample = _fit_quick_trees(table, train_indices, features)
    features, residuals = _add_numeric_features(table, sample, features)
    x = sample.rows.x.numpy()
    candidates = search_feature_sets(x, sample.list_repeating_features(2), residuals)
    max_count = MAX_ENCODED_FEATURES // (1 + count_encoded_targets(table))
    feature_sets, _ = select_candidates(candidates, residuals, MIN_SET_Z_SCORE, max_count)
    encoded_sets = {(encoding.feature_index,) for encoding in features.target_encodings}
    tensors = [train_indices.new_tensor(each) for each in feature_sets if each not in encoded_sets]
    return features._replace(group_encodings=fit_group_encodings(table, train_indices, tensors))


def _fit_quick_trees(table: Support, train_indices: Tensor, features: GeneratedFeatures) -> _Sample:
    feature_count = table.x.shape[1]
    row_count = min(MAX_SEARCH_ROWS, MAX_SEARCH_VALUES // feature_count)
    order = torch.randperm(len(train_indices), generator=torch.Generator().manual_seed(0))
    indices = train_indices[order[:row_count].to(train_indices.device)]
    rows = table.select_rows(indices)
    rows = Support(
        rows.x.cpu(), rows.y.cpu(), rows.weight.cpu(), rows.categorical.cpu(), rows.n_classes
    )
    tree_rows = boosting.TreeRows.from_support(rows)
    # The residuals are those of the trees' own training rows, so fewer rows need weaker trees.
    round_count = min(MAX_QUICK_ROUNDS, max(MIN_QUICK_ROUNDS, len(indices) // ROWS_PER_QUICK_ROUND))
    settings = replace(QUICK_TREES, max_depth=2 if round_count == MIN_QUICK_ROUNDS else 3)
    booster = boosting.train_booster(tree_rows, settings, round_count)
    residuals = _compute_residuals(tree_rows, booster.predict_margins(rows.x))

    gains = booster.compute_feature_gains()
    for encoding in features.target_encodings:  # the trees cannot learn so many levels
        levels = np.unique(rows.x[:, encoding.feature_index].numpy(), return_inverse=True)[1]
        residuals = residuals.remove_effects(levels, rate=1)
        gains[encoding.feature_index] += gains.mean()
    feature_indices = np.argsort(-gains, kind="stable").tolist()
    value_counts = (np.diff(np.sort(rows.x.numpy().T)) > 0).sum(1) + 1
    return _Sample(rows, residuals, feature_indices, value_counts)


def _compute_residuals(rows: boosting.TreeRows, margins: Tensor) -> Residuals:
    weight = rows.weight.astype(np.float64)
    if not rows.class_count:
        return Residuals.from_errors(rows.y[:, None] - margins.numpy(), weight)
    proba = boosting.convert_to_log_proba(margins).exp().numpy()
    ranking = np.argsort(-np.bincount(rows.y, weight, rows.class_count), kind="stable")
    classes = ranking[: min(MAX_SEARCH_CLASSES, rows.class_count - 1)]
    targets = (rows.y[:, None] == classes).astype(np.float64)
    return Residuals.from_probabilities(targets, proba[:, classes], weight)


def _add_numeric_features(
    table: Support, sample: _Sample, features: GeneratedFeatures
) -> tuple[GeneratedFeatures, Residuals]:
    """Select among interactions and relative values, and return the remaining residuals too."""
    x, weight = sample.rows.x, sample.rows.weight
    continuous = sample.list_continuous_features()
    interactions = list_interactions(x.numpy(), continuous)
    values = list(interactions(x).T) if interactions else []
    interaction_count = len(values)
    categories = [i for i in sample.list_repeating_features(3) if sample.rows.categorical[i]]
    pairs = list(product(continuous[:MAX_RELATIVE_FEATURES], categories[:MAX_RELATIVE_FEATURES]))
    values += [RelativeValue.from_rows(x, weight, *pair)(x)[:, 0] for pair in pairs]

    candidates = {}
    for index, candidate_values in enumerate(values):
        bins = assign_bins(candidate_values.numpy())
        if (z_score := sample.residuals.compute_z_score(bins)) >= MIN_NUMERIC_Z_SCORE:
            candidates[index] = ScoredCandidate(z_score, bins)
    selected, residuals = select_candidates(
        candidates, sample.residuals, MIN_NUMERIC_Z_SCORE, MAX_NUMERIC_FEATURES
    )
    if interactions and (indices := [index for index in selected if index < interaction_count]):
        features = features._replace(interactions=interactions.take(torch.tensor(indices)))
    relative_values = [
        RelativeValue.from_rows(table.x, table.weight, *pairs[index - interaction_count])
        for index in selected
        if index >= interaction_count
    ]
    return features._replace(relative_values=relative_values), residuals
