"""Inference in time and memory linear in the number of rows.

The remainder R of `landmarks.py` is restricted to blocks of nearby rows: A = F F' + B, where B is
block diagonal (Snelson and Ghahramani's partially independent conditional). By Woodbury's identity,
A^-1 = B^-1 - T T', with T = B^-1 F C.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.kernel import ADDITIVE, Coordinates, compute_unit_grams
from tabgrow.backbones.gaussian_process.landmarks import LowRankKernel, compute_covariance_root
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.posterior import Panel, PanelRows, compute_leave_one_out
from tabgrow.backbones.gaussian_process.sites import Sites
from tabgrow.backbones.linear_algebra import invert_from_cholesky, multiply_matrices
from tabgrow.utils.threads import parallel_map


class _Block(NamedTuple):
    indices: Tensor
    coordinates: Coordinates
    nystrom_basis: Tensor  # V
    inverse: Tensor  # B^-1
    woodbury_factor: Tensor  # T; it holds B^-1 F until C is known


class BlockPosterior:
    def __init__(self, low_rank: LowRankKernel, likelihood: Likelihood, sites: Sites) -> None:
        self.low_rank = low_rank
        self.kernel = low_rank.kernel
        self.landmark_indices = low_rank.landmark_indices
        self.noise = sites.noise
        self.alpha = torch.empty_like(sites.means)
        self.precision, self.prior_variance = sites.noise.new_empty(2, len(sites.noise))

        self.blocks: list[_Block] = []
        self.basis_gram = sites.noise.new_zeros(low_rank.rank, low_rank.rank)  # F' B^-1 F
        parallel_map(self._invert_block, low_rank.blocks, self._collect_block)
        self.covariance_root = compute_covariance_root(self.basis_gram)  # C

        projections = parallel_map(lambda block: self._whiten_block_(block, sites), self.blocks)
        projected_means = torch.stack(projections).sum(0).T  # T' site means
        for block in self.blocks:
            block_solution = block.inverse @ sites.means[block.indices]
            self.alpha[block.indices] = block_solution - block.woodbury_factor @ projected_means
        self.loo = compute_leave_one_out(
            likelihood, sites, self.alpha, self.precision, self.prior_variance
        )

    def compute_quadratic_forms(self, values: Tensor) -> Tensor:
        # F' A^-1 F = C C' F' B^-1 F, so the kernel's features need no pass over the rows.
        root = self.covariance_root
        gains = self.kernel.gains[ADDITIVE]
        additive = slice(self.low_rank.landmark_count, -1)
        weight_covariance = multiply_matrices(root[additive], root.T)
        kernel_forms = (weight_covariance * self.basis_gram[additive]).sum(1) / gains.square()

        new_values = values[len(gains) :].T.contiguous()
        block_forms = new_values.new_zeros(new_values.shape[1])  # f' B^-1 f
        projections = new_values.new_zeros(new_values.shape[1], len(root))  # f' T
        for block in self.blocks:
            block_values = new_values[block.indices]
            block_forms += (multiply_matrices(block.inverse, block_values) * block_values).sum(0)
            projections += multiply_matrices(block_values.T, block.woodbury_factor)
        return torch.cat([kernel_forms, block_forms - projections.square().sum(1)])

    def map_panels[Result](self, function: Callable[[Panel], Result]) -> list[Result]:
        """Between blocks A is K_xz K_zz^-1 K_zx, so there W applies to K_xz and K_zz."""
        landmarks = self.low_rank.landmarks
        whitening = self.low_rank.whitening
        landmark_count = self.low_rank.landmark_count
        projected_basis = multiply_matrices(  # T' V
            self.covariance_root.T, self.basis_gram[:, :landmark_count]
        )
        # (block, class, landmark) alpha, projected onto the landmarks.
        block_alphas = [self.alpha[block.indices].T @ block.nystrom_basis for block in self.blocks]
        block_alpha = torch.stack(block_alphas) @ whitening.T
        complement_alpha = block_alpha.sum(0) - block_alpha

        def map_block_panels(block_index: int) -> tuple[list[Result], Tensor]:
            indices, coordinates, basis, inverse, factor = self.blocks[block_index]
            rows = PanelRows(indices, coordinates, self.alpha[indices])
            landmark_rows = self._make_landmark_rows(complement_alpha[block_index])
            correction = multiply_matrices(factor, factor.T)
            cross_product = multiply_matrices(correction, basis)  # A^-1 V, over the other blocks
            cross_product.sub_(multiply_matrices(factor, projected_basis))
            cross_inverse = multiply_matrices(cross_product, whitening.T)

            grams = compute_unit_grams(coordinates, coordinates)
            diagonal = function(Panel(rows, rows, inverse.sub_(correction), *grams, "diagonal"))
            grams = compute_unit_grams(coordinates, landmarks)
            cross = function(Panel(rows, landmark_rows, cross_inverse, *grams, "cross"))
            return [diagonal, cross], multiply_matrices(basis.T, cross_product)

        results: list[Result] = []
        whitened_inverse = self.basis_gram.new_zeros(landmark_count, landmark_count)

        def collect_results(block_result: tuple[list[Result], Tensor], count: int) -> None:
            results.extend(block_result[0])
            whitened_inverse.sub_(block_result[1])

        parallel_map(map_block_panels, range(len(self.blocks)), collect_results)
        landmark_panel = Panel(
            self._make_landmark_rows((-block_alpha).flatten(0, 1)),
            self._make_landmark_rows(complement_alpha.flatten(0, 1)),
            multiply_matrices(multiply_matrices(whitening, whitened_inverse), whitening.T),
            *compute_unit_grams(landmarks, landmarks),
            "landmarks",
        )
        return [*results, function(landmark_panel)]

    def _make_landmark_rows(self, alpha: Tensor) -> PanelRows:
        """`alpha` is (any, landmark)."""
        return PanelRows(self.landmark_indices, self.low_rank.landmarks, alpha.T)

    def _invert_block(self, indices: Tensor) -> tuple[_Block, Tensor]:
        """Set the rows' `prior_variance`. Return their block, and their term of F' B^-1 F."""
        landmark_count = self.low_rank.landmark_count
        coordinates, basis, factor = self.low_rank.decompose_block(indices)
        inverse = invert_from_cholesky(factor)
        additive_variance = basis[:, landmark_count:].square().sum(1)
        self.prior_variance[indices] = self.low_rank.signal_variance + additive_variance
        coordinates = coordinates._replace(additive=basis.new_empty(0))  # to free its memory
        solved_basis = multiply_matrices(inverse, basis)
        nystrom_basis = basis[:, :landmark_count].clone()
        block = _Block(indices, coordinates, nystrom_basis, inverse, solved_basis)
        return block, multiply_matrices(basis.T, solved_basis)

    def _collect_block(self, result: tuple[_Block, Tensor], count: int) -> None:
        self.blocks.append(result[0])
        self.basis_gram += result[1]

    def _whiten_block_(self, block: _Block, sites: Sites) -> Tensor:
        """Complete T, and set the rows' `precision`. Return their site means times T."""
        factor = block.woodbury_factor
        factor.copy_(multiply_matrices(factor, self.covariance_root))
        diagonal = block.inverse.diagonal()
        self.precision[block.indices] = (diagonal - factor.square().sum(1)).maximum(1e-4 * diagonal)
        return sites.means[block.indices].T @ factor
