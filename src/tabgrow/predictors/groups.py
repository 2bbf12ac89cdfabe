"""Identify the rows of one entity: by the group column, or else by their near-duplicates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Support
from tabgrow.backbones.scaling import compute_mean_and_std
from tabgrow.data.roles import structure
from tabgrow.data.roles.structure import RowPairs
from tabgrow.data.schema import Schema
from tabgrow.features.lookup import find_keys
from tabgrow.utils.arrays import compute_ranks

MIN_ROWS = 60
MIN_GROUP_COUNT = 15
MIN_GROUPED_FRACTION = 0.7  # of the rows must share their group with another row
MAX_CLUSTERED_ROWS = 50_000
CLUSTER_TEST_ROWS = 200
LINKED_NEIGHBOR_COUNT = 8
MAX_DISTANCE_RATIO = 0.2  # of the nearest row's distance to that of a row of another group


class GroupDetector(NamedTuple):
    """Rows are in one group if these features are within `radius`, or equal if it is 0."""

    feature_indices: Tensor
    scale: Tensor  # of each of those features
    radius: float = 0.0

    @classmethod
    def from_key(cls, x: Tensor, feature_indices: list[int]) -> GroupDetector:
        return cls(
            x.new_tensor(feature_indices, dtype=torch.long), x.new_ones(len(feature_indices))
        )

    def assign_group_ids(self, x: Tensor) -> Tensor:
        """Return IDs from 0, of shape (row,). A row with a missing key is a group by itself."""
        if self.radius:
            return _find_components(self.scale_points(x), self.radius)
        values = x[:, self.feature_indices]
        row_indices = torch.arange(len(x), device=x.device)
        keys = hash_rows(values).where(values.isfinite().any(1), row_indices)
        return keys.unique(return_inverse=True)[1]

    def build_index(self, training_x: Tensor) -> Tensor:
        """Return the index of the training groups that `find_known_rows` takes."""
        if self.radius:
            return self.scale_points(training_x)
        return hash_rows(training_x[:, self.feature_indices]).unique()

    def find_known_rows(self, x: Tensor, index: Tensor) -> Tensor:
        """Return a mask of the rows whose group occurred in training."""
        if self.radius:
            distances, _ = _find_neighbors(self.scale_points(x), index, 1)
            return distances[:, 0] < self.radius
        values = x[:, self.feature_indices]
        _, is_found = find_keys(index, hash_rows(values))
        return is_found & values.isfinite().any(1)

    def scale_points(self, x: Tensor) -> Tensor:
        return (x[:, self.feature_indices].double() / self.scale).nan_to_num().clamp(-1e4, 1e4)


def infer_groups(
    rows: Support, schemas: Sequence[Schema], group_feature: int | None
) -> GroupDetector | None:
    """Return None if the rows are independent. `schemas` produced the features, in that order."""
    if group_feature is not None:
        return GroupDetector.from_key(rows.x, [group_feature])
    roles = [role for schema in schemas for role in _list_feature_roles(schema)]
    candidates = [index for index, role in enumerate(roles) if role in ("number", "category")]
    if not 0 < len(candidates) <= structure.MAX_SEARCHED_FEATURES:
        return None
    unique_indices = structure.find_unique_rows(rows.x.cpu().numpy()).tolist()
    if len(unique_indices) < MIN_ROWS:
        return None
    x = rows.x[unique_indices][:, candidates]
    numeric_indices = np.flatnonzero(np.array(roles)[candidates] == "number")
    detector = _infer_key(x, rows.targets[unique_indices], numeric_indices)
    detector = detector or _infer_clusters(x, numeric_indices)
    if detector is None:
        return None
    indices = detector.feature_indices
    return detector._replace(feature_indices=indices.new_tensor(candidates)[indices])


def _list_feature_roles(schema: Schema) -> list[str]:
    """Only a column's first feature has its role. Further ones are date parts or text features."""
    is_first = np.diff(schema.source_indices, prepend=-1) != 0
    pairs = zip(schema.source_indices, is_first, strict=True)
    return [schema.columns[index].role if first else "" for index, first in pairs]


def _infer_key(
    x: Tensor, targets: Tensor, numeric_indices: NDArray[np.int64]
) -> GroupDetector | None:
    """Find a number, such as an exact age, that determines other features of its rows."""
    values = x.cpu().numpy()
    label_ranks = np.apply_along_axis(compute_ranks, 0, targets[:, :20].cpu().numpy())
    repeating = structure.find_repeating_features(values[:, numeric_indices], MIN_GROUP_COUNT)
    ranked_detectors = []
    for index in numeric_indices[repeating]:
        pairs = RowPairs.from_feature(values[:, index])
        is_determined = structure.find_dependent_features(values, pairs, min_agreement=0.7)
        is_determined[index] = True
        key = np.flatnonzero(is_determined).tolist()
        if len(key) < (2 if _has_similar_labels(label_ranks, pairs) else 4):
            continue
        detector = GroupDetector.from_key(x, key)
        group_sizes = detector.assign_group_ids(x).bincount()
        if group_sizes[group_sizes > 1].sum() >= MIN_GROUPED_FRACTION * len(x):
            ranked_detectors.append(((len(key), len(group_sizes), int(index)), detector))
    return max(ranked_detectors, key=lambda entry: entry[0])[1] if ranked_detectors else None


def _has_similar_labels(label_ranks: NDArray[np.float64], pairs: RowPairs) -> bool:
    """Return whether rows with equal values are far more alike than rows with adjacent ones."""
    equal, adjacent = (
        np.square(label_ranks[indices[:, 0]] - label_ranks[indices[:, 1]]).sum(1)
        for indices in pairs
    )
    standard_error = np.sqrt(equal.var() / len(equal) + adjacent.var() / len(adjacent))
    is_significant = equal.mean() + 3 * standard_error < adjacent.mean()
    return bool(is_significant and equal.mean() < 0.6 * adjacent.mean())


def _infer_clusters(x: Tensor, numeric_indices: NDArray[np.int64]) -> GroupDetector | None:
    """Find tight, well-separated clusters, as repeated measurements of an entity form."""
    continuous = [index for index in numeric_indices.tolist() if len(x[:2000, index].unique()) > 20]
    if len(continuous) < 3 or len(x) > MAX_CLUSTERED_ROWS:
        return None
    feature_indices = x.new_tensor(continuous, dtype=torch.long)
    values = x[:, feature_indices].double()
    _, scale = compute_mean_and_std(values.nan_to_num(), values.isfinite(), 1)
    points = GroupDetector(feature_indices, scale).scale_points(x)

    distances, _ = _find_neighbors(points[:CLUSTER_TEST_ROWS], points, min(64, len(x) // 4))
    distances = distances[:, 1:]  # without each row itself
    nearest = float(distances[:, 0].median())
    farthest = float(distances[:, -1].median())
    largest_jumps = (distances[:, 1:] / (distances[:, :-1] + 0.1 * nearest + 1e-9)).amax(1)
    if not 0 < nearest < MAX_DISTANCE_RATIO * farthest or largest_jumps.median() < 2.5:
        return None

    # The clusters must hardly depend on the radius.
    tight_sizes = _find_components(points, 2.5 * nearest).bincount()
    loose_sizes = _find_components(points, 4 * nearest).bincount()
    is_stable = len(loose_sizes) > 0.8 * len(tight_sizes) and loose_sizes.max() < 0.1 * len(x)
    if is_stable and MIN_GROUP_COUNT <= len(tight_sizes) < len(x) / 1.4:
        return GroupDetector(feature_indices, scale, radius=3 * nearest)
    return None


def _find_neighbors(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return distances and indices of shape (query, count), the nearest first."""
    blocks = queries.split(max(1, 2**21 // len(points)))
    results = [compute_squared_distances(b, points).topk(count, largest=False) for b in blocks]
    squared_distances, indices = map(torch.cat, zip(*results, strict=True))
    return squared_distances.clamp(min=0).sqrt(), indices


def _find_components(points: Tensor, radius: float) -> Tensor:
    """Return the connected components of the graph that links neighbors within `radius`."""
    distances, neighbors = _find_neighbors(points, points, min(LINKED_NEIGHBOR_COUNT, len(points)))
    sources, ranks = (distances < radius).nonzero().T
    edges = (sources.cpu().numpy(), neighbors[sources, ranks].cpu().numpy())
    graph = coo_array((np.ones(len(sources)), edges), (len(points), len(points)))
    _, component_ids = connected_components(graph, directed=False)
    return torch.as_tensor(component_ids, device=points.device).long()
