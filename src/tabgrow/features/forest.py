"""Extremely randomized trees, which scikit-learn trains. They are stored and run as flat arrays."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.utils.tensor_codec import check_indices
from tabgrow.utils.threads import parallel_map

FEATURE_FRACTION = 0.3  # of the candidates at each split
MAX_SPLIT_CANDIDATES = 24
MAX_TREE_ELEMENTS = 600_000  # rows times candidates; a larger table gives each tree a sample
MAX_ABS_VALUE = 1e30
MAX_TREE_ROWS = 100_000
MIN_REGRESSION_LEAF_ROWS = 2
LEVELS_PER_COMPACTION = 4  # of a traversal, after which it drops the paths that have ended
MAX_TRAVERSAL_PATHS = 2**15  # so that the index arrays fit in the CPU cache


class Forest(NamedTuple):
    """The splits of all trees. A negative child or root `~i` is a leaf with `values[i]`."""

    roots: Tensor  # (tree,)
    features: Tensor  # (split,)
    thresholds: Tensor  # (split,) a greater value goes to the second child
    missing_children: Tensor  # (split,) 0 or 1
    children: Tensor  # (split, 2)
    values: Tensor  # (value, output) class fractions, or the means of y and of its square

    def predict_values(self, x: Tensor) -> Tensor:
        """Return the mean (row, output) of the leaves' values, in float64."""
        features = _clamp_features(x).contiguous().cpu().numpy()
        roots, values = self.roots.cpu().numpy(), self.values.cpu().numpy()
        total = np.zeros((len(x), values.shape[1]))
        trees_per_block = max(1, MAX_TRAVERSAL_PATHS // max(1, len(x)))
        for start in range(0, len(roots), trees_per_block):
            for indices in self._find_leaves(features, roots[start : start + trees_per_block]):
                total += values.take(indices, 0)
        return torch.as_tensor(total / len(roots), device=x.device)

    def validate_state(self, feature_count: int) -> None:
        """Each child must follow its parent, or a traversal might never end."""
        split_count, value_count = len(self.features), len(self.values)
        if {len(self.thresholds), len(self.missing_children), len(self.children)} != {split_count}:
            raise ValueError(f"the arrays of a forest of {split_count} splits differ in length")
        check_indices(self.features, feature_count, "a forest")
        check_indices(self.missing_children, 2, "a forest")
        for nodes in (self.roots, self.children):
            check_indices(nodes, split_count, "a forest", start=-value_count)
        parents = torch.arange(split_count, device=self.children.device)[:, None]
        if ((self.children >= 0) & (self.children <= parents)).any():
            raise IndexError("a forest has a child that precedes its parent")

    def _find_leaves(self, x: NDArray[np.float32], roots: NDArray[np.int32]) -> NDArray[np.intp]:
        """Return the indices (tree, row) into `values`, by descending all paths level by level."""
        features, thresholds, missing_children, children = (
            tensor.cpu().numpy() for tensor in self[1:5]
        )
        has_missing_values = np.isnan(x).any()
        leaves = roots.astype(np.intp).repeat(len(x))
        paths = np.flatnonzero(leaves >= 0)
        nodes, row_offsets = leaves[paths], paths % max(1, len(x)) * x.shape[1]
        while len(paths):
            for _ in range(LEVELS_PER_COMPACTION):
                values = x.take(row_offsets + features.take(nodes, mode="clip"))
                sides = values > thresholds.take(nodes, mode="clip")
                if has_missing_values:
                    missing_sides = missing_children.take(nodes, mode="clip")
                    sides = np.where(np.isnan(values), missing_sides, sides)
                nodes = np.where(nodes < 0, nodes, children.take(2 * nodes + sides, mode="clip"))
            leaves[paths] = nodes
            active = np.flatnonzero(nodes >= 0)
            paths, nodes, row_offsets = paths[active], nodes[active], row_offsets[active]
        return ~leaves.reshape(len(roots), len(x))


def train_forest(rows: Support, tree_count: int, seed: int) -> Forest:
    from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

    x, y, weight = (
        tensor.cpu().numpy() for tensor in (_clamp_features(rows.x), rows.y, rows.weight)
    )
    candidate_count = min(MAX_SPLIT_CANDIDATES, max(1, round(FEATURE_FRACTION * x.shape[1])))
    sample_size = min(MAX_TREE_ROWS, MAX_TREE_ELEMENTS // candidate_count)
    columns = np.asfortranarray(x)

    def train_tree(tree_index: int) -> Forest:
        rng = np.random.default_rng([seed, tree_index])
        options = {"max_features": candidate_count, "random_state": int(rng.integers(2**31))}
        model = ExtraTreeClassifier(**options)
        if rows.regression:
            model = ExtraTreeRegressor(min_samples_leaf=MIN_REGRESSION_LEAF_ROWS, **options)
        # scikit-learn skips the rows of weight 0.
        is_sampled = rng.random(len(y)) < sample_size / len(y)
        tree = model.fit(columns, y, weight * is_sampled).tree_
        values = tree.value[:, 0]
        if rows.regression:
            values = np.column_stack([values, values[:, 0] ** 2 + tree.impurity.clip(min=0)])
        is_split = tree.children_left >= 0
        leaf_values, value_indices = _find_unique_rows(values[~is_split].astype(np.float32))
        if not rows.regression:
            leaf_values = leaf_values @ np.eye(rows.n_classes, dtype=np.float32)[model.classes_]
        nodes = np.cumsum(is_split) - 1
        nodes[~is_split] = ~value_indices
        children = np.column_stack([tree.children_left, tree.children_right])[is_split]
        arrays = (
            nodes[:1].astype(np.int32),
            tree.feature[is_split].astype(np.int32),
            _round_down_to_float32(tree.threshold[is_split]),
            (1 - tree.missing_go_to_left[is_split]).astype(np.uint8),
            nodes[children].astype(np.int32),
            leaf_values,
        )
        return Forest(*map(torch.as_tensor, arrays))

    return concatenate_forests(parallel_map(train_tree, range(tree_count)))


def concatenate_forests(forests: Sequence[Forest]) -> Forest:
    split_offsets = accumulate((len(forest.features) for forest in forests), initial=0)
    value_offsets = accumulate((len(forest.values) for forest in forests), initial=0)
    shifted = [
        forest._replace(
            roots=_shift_nodes(forest.roots, split_offset, value_offset),
            children=_shift_nodes(forest.children, split_offset, value_offset),
        )
        for forest, split_offset, value_offset in zip(
            forests, split_offsets, value_offsets, strict=False
        )
    ]
    return Forest(*map(torch.cat, zip(*shifted, strict=True)))


def _clamp_features(x: Tensor) -> Tensor:
    """scikit-learn needs float32 values whose differences are finite."""
    return x.clamp(-MAX_ABS_VALUE, MAX_ABS_VALUE).float()


def _shift_nodes(nodes: Tensor, split_offset: int, value_offset: int) -> Tensor:
    return torch.where(nodes < 0, nodes - value_offset, nodes + split_offset)


def _find_unique_rows(values: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Most leaves have one class. Comparing rows as bytes is faster than `axis=0`."""
    keys = np.ascontiguousarray(values).view(f"V{values[0].nbytes}")[:, 0]
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return values[first_indices], inverse


def _round_down_to_float32(thresholds: NDArray[np.float64]) -> NDArray[np.float32]:
    """A float32 value exceeds the result exactly if it exceeds the threshold."""
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
