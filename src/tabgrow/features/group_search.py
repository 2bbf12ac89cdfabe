"""Search for sets of features whose combinations of values explain a model's residuals.

Such a set is a pair of categories, or the attributes of one customer in a joined table.
"""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from tabgrow.features.screening import GroupIds, Residuals, ScoredCandidate

MAX_SEARCH_FEATURES = 24
MAX_PAIRED_FEATURES = 12  # all of whose pairs are candidates
MAX_SET_SIZE = 12
MAX_COUNTED_SET_SIZE = 3  # up to which the groups' sizes are a candidate too
MIN_COUNTED_GROUPS = 100
BEAM_WIDTH = 3
MIN_EXTENSION_Z_SCORE = 2.0
BUCKETS_PER_ROW = 8  # of the hash table that stands in for exact groups

type FeatureSet = tuple[int, ...]  # sorted feature indices


def search_feature_sets(
    x: NDArray[np.float32], feature_indices: list[int], residuals: Residuals
) -> dict[FeatureSet, ScoredCandidate]:
    """Score single features and pairs, and extend the best sets by beam search while they gain.

    `feature_indices` have repeating values, and are sorted by descending importance.
    """
    feature_indices = feature_indices[:MAX_SEARCH_FEATURES]
    hashes = {index: _hash_values(x[:, index], index) for index in feature_indices}
    shift = np.uint64(64 - (BUCKETS_PER_ROW * len(x)).bit_length() + 1)
    candidates: dict[FeatureSet, ScoredCandidate] = {}

    def score_sets(feature_sets: set[FeatureSet]) -> list[FeatureSet]:
        """Keep the sets that may gain, and return them by descending z-score."""
        scored = {}
        for feature_set in sorted(feature_sets):
            summed = np.add.reduce([hashes[index] for index in feature_set])
            group_ids = (summed >> shift).view(np.int64)
            options = [group_ids]
            if len(feature_set) <= MAX_COUNTED_SET_SIZE:
                options += _bin_group_sizes(group_ids)
            z_score, index = max(
                (residuals.compute_z_score(ids), i) for i, ids in enumerate(options)
            )
            if z_score >= MIN_EXTENSION_Z_SCORE:
                scored[feature_set] = ScoredCandidate(z_score, options[index])
        candidates.update(scored)
        return sorted(scored, key=lambda feature_set: -scored[feature_set].z_score)

    def extend_sets(ranking: list[FeatureSet]) -> set[FeatureSet]:
        return {
            tuple(sorted((*feature_set, index)))
            for feature_set in ranking[:BEAM_WIDTH]
            for index in feature_indices
            if index not in feature_set
        }

    singles = score_sets({(index,) for index in feature_indices})
    pairs = combinations(sorted(feature_indices[:MAX_PAIRED_FEATURES]), 2)
    ranking = score_sets({*pairs} | extend_sets(singles))
    while ranking and len(ranking[0]) < MAX_SET_SIZE:
        best_z_score = candidates[ranking[0]].z_score
        ranking = score_sets(extend_sets(ranking))
        if ranking and candidates[ranking[0]].z_score < best_z_score + 0.1:
            break
    return candidates


def _bin_group_sizes(group_ids: GroupIds) -> list[GroupIds]:
    """Return logarithmic bins of the rows' group sizes, unless those would identify the groups."""
    sizes = np.bincount(group_ids)[group_ids]
    if np.reciprocal(sizes, dtype=np.float32).sum() < MIN_COUNTED_GROUPS:
        return []
    return [(2 * np.log2(sizes, dtype=np.float32)).astype(np.int64)]


def _hash_values(values: NDArray[np.float32], seed: int) -> NDArray[np.uint64]:
    """Return hashes whose sums over features are hashes of the combinations."""
    codes = np.unique(values, return_inverse=True)[1]
    rng = np.random.default_rng(seed)
    return rng.integers(2**64, size=codes.max() + 1, dtype=np.uint64)[codes]
