"""The kernel of a large support, as a low-rank term plus a remainder between nearby rows.

K = F F' + R. The basis F consists of V = K_xz L^-T, the additive features and the constant. Here
L L' = K_zz is the smooth and the tree-like kernel among a few landmark rows z (Nystrom's method).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from tabgrow.backbones.deterministic import compute_cumsum
from tabgrow.backbones.directions import compute_leading_directions
from tabgrow.backbones.gaussian_process.kernel import Coordinates, Kernel, compute_unit_grams
from tabgrow.backbones.gaussian_process.posterior import JITTER
from tabgrow.backbones.linear_algebra import (
    compute_cholesky_,
    invert_lower_triangular,
    multiply_matrices,
)
from tabgrow.backbones.partition import split_into_blocks
from tabgrow.utils.threads import parallel_map

LANDMARK_NOISE = 1e-3  # a fraction of the signal variance; it bounds L^-1 and so rounding errors
N_ROUTING_DIRECTIONS = 32  # onto which rows are projected to find their neighbors
DIRECTION_SAMPLE_SIZE = 700
PROJECTION_BATCH_SIZE = 1024


class ApproximationSizes(NamedTuple):
    rows_per_block: int
    landmark_count: int


class LowRankKernel:
    """Splits a support into blocks of nearby rows, and selects its landmarks."""

    def __init__(
        self,
        kernel: Kernel,
        get_coordinates: Callable[[Tensor], Coordinates],
        noise: Tensor,
        sizes: ApproximationSizes,
        generator: Generator,
    ) -> None:
        """`get_coordinates` takes row indices."""
        self.kernel = kernel
        self.scales = kernel.named_scales
        self.get_coordinates = get_coordinates
        self.noise = noise
        self.signal_variance = self.scales.smooth + self.scales.tree

        indices = torch.arange(len(noise), device=noise.device)
        sample = self._embed_rows(indices[:: max(1, len(indices) // DIRECTION_SAMPLE_SIZE)])
        leading_directions = compute_leading_directions(sample.T, N_ROUTING_DIRECTIONS)
        self.directions = torch.linalg.qr(leading_directions).Q
        batches = indices.split(PROJECTION_BATCH_SIZE)
        self.points = torch.cat(parallel_map(self._project_rows, batches))
        self.blocks = split_into_blocks(self.points, sizes.rows_per_block, generator)

        block_order = torch.cat(self.blocks)
        self.landmark_indices = _sample_landmarks(block_order, noise, sizes.landmark_count)
        self.landmarks = self.get_coordinates(self.landmark_indices)
        # Distances are computed from inner products, so their rounding error grows with the norms.
        squared_norms = self.landmarks.smooth.square().sum(0) + self.landmarks.tree.square().sum(0)
        self.jitter = (JITTER + 1e-7 * squared_norms.max()) * self.signal_variance
        landmark_noise = LANDMARK_NOISE * self.signal_variance + 100 * self.jitter
        landmark_gram = self._compute_gram(self.landmarks, self.landmarks)
        factor = compute_cholesky_(landmark_gram, landmark_noise)
        self.whitening = invert_lower_triangular(factor).T.contiguous()  # L^-T

    @property
    def landmark_count(self) -> int:
        return len(self.landmark_indices)

    @property
    def rank(self) -> int:
        """The number of columns of F."""
        return self.landmark_count + len(self.kernel.axis) + 1

    def decompose_block(self, indices: Tensor) -> tuple[Coordinates, Tensor, Tensor]:
        """Return the rows' coordinates, their F (row, rank), and the Cholesky factor of their B.

        B = R + diag(noise).
        """
        rows = self.get_coordinates(indices)
        nystrom_basis = multiply_matrices(self._compute_gram(rows, self.landmarks), self.whitening)
        remainder = self._compute_gram(rows, rows)
        remainder.sub_(multiply_matrices(nystrom_basis, nystrom_basis.T))
        remainder.diagonal().add_(self.noise[indices])
        constant = self.scales.constant.sqrt().expand(len(indices), 1)
        basis = torch.cat([nystrom_basis, rows.additive.T, constant], 1)
        return rows, basis, compute_cholesky_(remainder, self.jitter)

    def _embed_rows(self, indices: Tensor) -> Tensor:
        return self.get_coordinates(indices).to_embedding(self.scales)

    def _project_rows(self, indices: Tensor) -> Tensor:
        return self.get_coordinates(indices).project_embedding(self.scales, self.directions)

    def _compute_gram(self, left: Coordinates, right: Coordinates) -> Tensor:
        """Return the sum of the smooth and the tree-like part."""
        smooth, tree = compute_unit_grams(left, right)
        return smooth.mul_(self.scales.smooth).addcmul_(tree, self.scales.tree)


def compute_covariance_root(basis_gram: Tensor) -> Tensor:
    """Return C with C C' = (I + F' B^-1 F)^-1, the posterior covariance of the weights on F."""
    precision = (basis_gram + basis_gram.T).div_(2)
    precision.diagonal().add_(1)
    factor = compute_cholesky_(precision, 1e-6 * precision.diagonal())
    return invert_lower_triangular(factor).T.contiguous()


def _sample_landmarks(order: Tensor, noise: Tensor, count: int) -> Tensor:
    """Sample systematically along `order`, favoring precise sites, which are more informative."""
    probability = noise[order].double().rsqrt()
    for _ in range(3):  # without replacement, so no inclusion probability may exceed 1
        probability = (probability * (count / probability.sum())).clamp(max=1)
    is_sampled = compute_cumsum(probability).floor().diff(prepend=probability.new_zeros(1)) > 0
    return order[torch.argsort(~is_sampled, stable=True)[:count]]
