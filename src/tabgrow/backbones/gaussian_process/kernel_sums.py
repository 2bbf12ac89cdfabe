"""Compare queries with the rows of a context: the part of a prediction that is quadratic."""

from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.kernel import (
    LOG2_E,
    Coordinates,
    Scales,
    apply_cauchy_kernel_,
    apply_laplace_kernel_,
    augment_queries,
)
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.linear_algebra import multiply_matrices
from tabgrow.backbones.protocol import Context

N_WINDOWS = 3  # a narrow and a wide smoothing window, and the exact duplicates of the query


class Queries(NamedTuple):
    """What does not depend on a query's partition. The first axis of each field is the query."""

    smooth: Tensor  # from `augment_queries`
    tree: Tensor
    additive_mean: Tensor  # (query, class)
    additive_norm: Tensor  # (query,) squared
    row_hashes: Tensor

    @classmethod
    def from_coordinates(
        cls, coordinates: Coordinates, row_hashes: Tensor, context: Context
    ) -> Queries:
        smooth, tree, additive = coordinates
        return cls(
            augment_queries(smooth),
            augment_queries(tree),
            additive.T @ context[ContextKey.COEFFICIENTS],
            additive.square().sum(0),
            row_hashes,
        )


class KernelSums(NamedTuple):
    part_means: Tensor  # (query, class, part) the terms of the posterior mean
    # (query, 4) a proxy for the predictive variance, which would require storing A^-1
    novelty: Tensor
    window_sums: Tensor  # (query, row statistic, window)


def compute_kernel_sums(queries: Queries, context: Context, bandwidths: Tensor) -> KernelSums:
    """`context` is from `prepare_context`. `bandwidths` are those of the smoothing windows."""
    scales = Scales(*context[ContextKey.SCALES])
    smooth_distances = multiply_matrices(queries.smooth, context[ContextKey.SMOOTH_POINTS])
    tree_distances = multiply_matrices(queries.tree, context[ContextKey.TREE_POINTS])
    distances = (
        smooth_distances * (scales.smooth_gamma + scales.mixture_gamma).detach().reciprocal()
    )
    distances = distances.addcmul_(tree_distances, scales.tree_gamma.detach().reciprocal())
    min_distance = _compute_min_distance(distances)
    novelty = [
        scales.smooth * _compute_min_distance(smooth_distances),
        scales.tree * _compute_min_distance(tree_distances),
        min_distance,
        queries.additive_norm,
    ]

    # A row's weight in a window is exp((1 - d / d_min) / bandwidth).
    statistics = context[ContextKey.ROW_STATISTICS]
    excess = distances.sub_(min_distance[:, None])
    rates = -LOG2_E / (bandwidths[:, None] * (min_distance + 2e-3))
    sums = [(excess * rate[:, None]).clamp_(-43, 0).exp2_() @ statistics for rate in rates]
    row_hashes = context[ContextKey.ROW_HASHES]
    if torch.isin(queries.row_hashes, row_hashes).any():
        sums.append((queries.row_hashes[:, None] == row_hashes).to(statistics.dtype) @ statistics)
    else:
        sums.append(torch.zeros_like(sums[0]))

    alpha = context[ContextKey.ALPHA]
    part_means = [  # k(x, X) alpha (R&W 2.27)
        scales.smooth * (apply_cauchy_kernel_(smooth_distances) @ alpha),
        scales.tree * (apply_laplace_kernel_(tree_distances) @ alpha),
        queries.additive_mean,
    ]
    return KernelSums(torch.stack(part_means, 2), torch.stack(novelty, 1), torch.stack(sums, 2))


def _compute_min_distance(distances: Tensor) -> Tensor:
    # `amin` is faster, but its gradient needs `distances`, which are overwritten later.
    minimum = distances.min(1).values if distances.requires_grad else distances.amin(1)
    return minimum.clamp(min=0)
