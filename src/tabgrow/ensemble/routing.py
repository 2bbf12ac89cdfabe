"""Partition a large table into overlapping local contexts, with a router for queries."""

import torch
from torch import Tensor

from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.partition import Router, partition_points
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.sampling import ContextSelection, rank_within_class, shuffle_indices

MAX_FALLBACK_ROWS_PER_CLASS = 200  # the candidates to represent a class that a partition is missing


def partition_contexts(
    table: Support,
    row_indices: Tensor,
    points: Tensor,
    context_size: int,
    overlap: float,
    generator: torch.Generator,
) -> tuple[Router, list[ContextSelection]]:
    """Partition the rows at `row_indices` by `points` (table row, dimension).

    For each class that a partition is missing, it gets the fallback row nearest to its centroid.
    """
    router, partitions = partition_points(points[row_indices], context_size, overlap, generator)
    strata = table.strata
    shuffled = shuffle_indices(row_indices, generator)
    fallback_indices = shuffled[rank_within_class(strata[shuffled]) < MAX_FALLBACK_ROWS_PER_CLASS]
    selections = []
    for partition in partitions:
        indices = row_indices[partition]
        candidates = fallback_indices[~torch.isin(strata[fallback_indices], strata[indices])]
        centroid = points[indices].mean(0)[None]
        distances = compute_squared_distances(centroid, points[candidates])[0]
        candidates = candidates[distances.argsort()]
        nearest = candidates[rank_within_class(strata[candidates]) == 0]
        selections.append(ContextSelection.from_indices(table, torch.cat([indices, nearest])))
    return router, selections
