"""Euclidean distances between two sets of rows."""

from torch import Tensor

from tabgrow.backbones.linear_algebra import multiply_matrices


def compute_squared_distances(queries: Tensor, rows: Tensor) -> Tensor:
    """Return the squared distances (query, row). Rounding can make one slightly negative."""
    squared_norms = queries.square().sum(1, keepdim=True) + rows.square().sum(1)
    return squared_norms.add_(multiply_matrices(queries, rows.T), alpha=-2)
