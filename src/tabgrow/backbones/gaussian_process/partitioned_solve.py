"""Solve a large support, so that a query needs only the landmarks and the rows of one partition.

One solve over all rows gives the weights w on the basis F. The residual, site means - F w, is then
solved in each partition. Partitions overlap, so a query near a boundary has rows on all sides.
"""

import torch
from torch import Generator, Tensor

from tabgrow.backbones.gaussian_process.landmarks import LowRankKernel, compute_covariance_root
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.linear_algebra import invert_lower_triangular, multiply_matrices
from tabgrow.backbones.partition import partition_points
from tabgrow.backbones.protocol import Context
from tabgrow.utils.threads import parallel_map

ROWS_PER_PARTITION = 320
PARTITION_OVERLAP = 1.3


def solve_partitions(low_rank: LowRankKernel, site_means: Tensor, generator: Generator) -> Context:
    """Return the context entries that define the posterior mean."""
    landmark_count = low_rank.landmark_count
    weights = _solve_basis_weights(low_rank, site_means)
    router, partitions = partition_points(
        low_rank.points, ROWS_PER_PARTITION, PARTITION_OVERLAP, generator
    )
    point_count = len(partitions[0]) + landmark_count
    alphas = site_means.new_empty(len(partitions), point_count, site_means.shape[1])

    def solve_partition(partition_index: int) -> None:
        indices = partitions[partition_index]
        _, basis, factor = low_rank.decompose_block(indices)
        row_alpha = torch.cholesky_solve(site_means[indices] - basis @ weights, factor)
        landmark_weights = weights[:landmark_count] - basis[:, :landmark_count].T @ row_alpha
        alphas[partition_index] = torch.cat([row_alpha, low_rank.whitening @ landmark_weights])

    parallel_map(solve_partition, range(len(partitions)))
    return {
        **router._asdict(),
        ContextKey.ROUTING_DIRECTIONS: low_rank.directions,
        ContextKey.PARTITION_INDICES: torch.stack(partitions).int(),
        ContextKey.LANDMARK_INDICES: low_rank.landmark_indices,
        ContextKey.PARTITION_ALPHAS: alphas,
        ContextKey.COEFFICIENTS: weights[landmark_count:-1].clone(),
        ContextKey.INTERCEPT: weights[-1] * low_rank.scales.constant.sqrt(),
    }


def _solve_basis_weights(low_rank: LowRankKernel, site_means: Tensor) -> Tensor:
    """Return w = C C' F' B^-1 site means (rank, class)."""
    rank = low_rank.rank
    sums = site_means.new_zeros(rank, rank + site_means.shape[1])  # F' B^-1 (F, site means)

    def compute_block_sums(indices: Tensor) -> Tensor:
        _, basis, factor = low_rank.decompose_block(indices)
        right_side = torch.cat([basis, site_means[indices]], 1)
        whitened = multiply_matrices(invert_lower_triangular(factor), right_side)
        return multiply_matrices(whitened[:, :rank].T, whitened)

    def accumulate_sums(block_sums: Tensor, count: int) -> None:
        sums.add_(block_sums)

    parallel_map(compute_block_sums, low_rank.blocks, accumulate_sums)
    root = compute_covariance_root(sums[:, :rank])
    return root @ (root.T @ sums[:, rank:])
