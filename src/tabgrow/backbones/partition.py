"""Partition points into groups of nearby points, by recursive hyperplane splits."""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

DIRECTION_SAMPLE_SIZE = 512


class Router(NamedTuple):
    """A binary tree of hyperplanes, with the root last. The field names are keys in model files."""

    normals: Tensor  # (node, width)
    offsets: Tensor  # (node,)
    children: Tensor  # (node, 2) below and above the hyperplane; `-1 - i` is partition `i`

    def route_points(self, points: Tensor) -> Tensor:
        """Return the partition index of each of `points` (point, width)."""
        nodes = torch.full((len(points),), len(self.offsets) - 1, device=points.device)
        while len(active := (nodes >= 0).nonzero()[:, 0]):
            active_nodes = nodes[active]
            projections = (points[active] * self.normals[active_nodes]).sum(1)
            is_above = projections > self.offsets[active_nodes]
            nodes[active] = self.children[active_nodes, is_above.long()]
        return -1 - nodes


class _Hyperplane(NamedTuple):
    normal: Tensor
    offset: Tensor


def partition_points(
    points: Tensor, size: int, overlap: float, generator: Generator
) -> tuple[Router, list[Tensor]]:
    """Return a router, and the indices of the points in each of its partitions, in n log n time.

    A partition has every point that is routed to it, about `size / overlap` of them, and is filled
    up to `size` with the nearest points outside its region. If more than `size` points coincide,
    it has a sample of them.
    """
    hyperplanes: list[_Hyperplane] = []
    children: list[list[int]] = []
    partitions: list[Tensor] = []

    def build_subtree(indices: Tensor, distances: Tensor) -> int:
        """Return the node. `distances` are squared, to its region, and 0 for the points inside."""
        inside_count = int((distances == 0).sum())
        partition_count = max(round(inside_count * overlap / size), math.ceil(inside_count / size))
        nearest = distances.argsort(stable=True)[: max(size, int(2 * overlap * inside_count))]
        indices = indices[nearest]
        distances = distances[nearest]

        hyperplane = None
        if partition_count > 1:
            hyperplane = _find_hyperplane(
                points[indices[:inside_count]], partition_count, generator
            )
        if hyperplane is None:
            partitions.append(indices[:size])
            return -len(partitions)
        margins = points[indices] @ hyperplane.normal - hyperplane.offset
        below = build_subtree(indices, distances + margins.clamp(min=0).square())
        above = build_subtree(indices, distances + (-margins).clamp(min=0).square())
        hyperplanes.append(hyperplane)
        children.append([below, above])
        return len(hyperplanes) - 1

    order = torch.randperm(len(points), generator=generator).to(points.device)
    build_subtree(order, points.new_zeros(len(points)))
    router = Router(
        torch.vstack([hyperplane.normal for hyperplane in hyperplanes] or [points[:0]]),
        points.new_tensor([float(hyperplane.offset) for hyperplane in hyperplanes]),
        order.new_tensor(children).reshape(-1, 2),
    )
    return router, partitions


def split_into_blocks(points: Tensor, max_size: int, generator: Generator) -> list[Tensor]:
    """Return disjoint blocks of indices that cover `points`. Their sizes differ by at most one."""

    def split_indices(indices: Tensor, block_count: int) -> list[Tensor]:
        if block_count == 1:
            return [indices]
        subset = points.index_select(0, indices)
        projections = subset @ _find_split_direction(subset, generator)
        lower_block_count = block_count // 2
        lower_size = len(indices) * lower_block_count // block_count
        is_lower = torch.zeros_like(projections, dtype=torch.bool)
        is_lower[projections.argsort(stable=True)[:lower_size]] = True
        lower_blocks = split_indices(indices[is_lower], lower_block_count)
        return lower_blocks + split_indices(indices[~is_lower], block_count - lower_block_count)

    order = torch.randperm(len(points), generator=generator).to(points.device)
    return split_indices(order, math.ceil(len(points) / max_size))


def _find_split_direction(points: Tensor, generator: Generator) -> Tensor:
    """Return a unit vector along which the shuffled `points` have a high variance."""
    sample = points[:DIRECTION_SAMPLE_SIZE]
    sample = sample - sample.mean(0)
    direction = torch.randn(points.shape[1], generator=generator).to(points)
    # Two power iterations do not converge to the principal direction, so partitions vary by seed.
    for _ in range(2):
        direction = sample.T @ (sample @ direction)
        direction = direction / (direction.norm() + 1e-30)
    return direction


def _find_hyperplane(
    points: Tensor, partition_count: int, generator: Generator
) -> _Hyperplane | None:
    """Return a split of the shuffled `points`, or None if they all coincide."""
    normal = _find_split_direction(points, generator)
    projections = (points @ normal).sort().values
    # A split needs a margin, so that rounding cannot route a point to the other side.
    split_indices = (projections.diff() > 1e-5 * projections.abs().max()).nonzero()[:, 0]
    if not len(split_indices):
        return None
    lower_size = len(points) * (partition_count // 2) / partition_count
    split_index = split_indices[(split_indices + 1 - lower_size).abs().argmin()]
    return _Hyperplane(normal, (projections[split_index] + projections[split_index + 1]) / 2)
