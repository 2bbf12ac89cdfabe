"""Soft nearest neighbors: a backbone without weights, through which encoders train quickly."""

import torch
from torch import Tensor

from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.protocol import Context, Limits, Support
from tabgrow.backbones.quantiles import convert_moments_to_quantiles

ELEMENTS_PER_BATCH = 2**19  # of the distance matrix, so that it fits in the CPU cache


class SoftNearestNeighbors:
    """Uses its inputs directly as coordinates, so it is useful only after an encoder."""

    limits = Limits(regression=True)
    fingerprint = "neighbour-vote"  # stored in model files

    def build_context(self, support: Support) -> Context:
        return {}

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        targets = support.targets.to(x.dtype)
        if not support.regression:
            votes = _sum_neighbor_values(support, targets, x)
            return (votes / votes.sum(1, keepdim=True) + 1e-5).log()
        # A normal distribution with the neighbors' mean and variance.
        powers = torch.cat([torch.ones_like(targets), targets, targets.square()], 1)
        sums = _sum_neighbor_values(support, powers, x)
        return convert_moments_to_quantiles(sums[:, 1:] / sums[:, :1])

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return x


def compute_neighbor_weights(squared_distances: Tensor) -> Tensor:
    """Return the softmax (query, row) of the negative distances."""
    # The offset keeps the square root differentiable, and insensitive to rounding, at distance 0.
    squared_distances = (squared_distances + 1e-2).abs_()
    distances = squared_distances * squared_distances.rsqrt()  # faster than sqrt on some processors
    return distances.neg_().softmax(1)


def _sum_neighbor_values(support: Support, values: Tensor, x: Tensor) -> Tensor:
    """Return sums (query, k) of `values` (row, k), weighted by row weight and by distance."""
    rows = support.x.to(x.dtype)
    weighted_values = values * support.weight[:, None].to(x.dtype)
    sums = [
        compute_neighbor_weights(compute_squared_distances(batch, rows)) @ weighted_values
        for batch in x.split(max(1, ELEMENTS_PER_BATCH // len(rows)))
    ]
    return torch.cat(sums)
