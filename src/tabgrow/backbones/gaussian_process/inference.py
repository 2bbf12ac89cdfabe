"""Select exact or block inference by the size of the support."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from tabgrow.backbones.gaussian_process.block_posterior import BlockPosterior
from tabgrow.backbones.gaussian_process.features import FeatureMap
from tabgrow.backbones.gaussian_process.kernel import Coordinates, Kernel, compute_gram_matrices
from tabgrow.backbones.gaussian_process.landmarks import ApproximationSizes, LowRankKernel
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.partitioned_solve import solve_partitions
from tabgrow.backbones.gaussian_process.posterior import CholeskySolve, ExactPosterior, Posterior
from tabgrow.backbones.gaussian_process.sites import Sites
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.protocol import Context
from tabgrow.utils.threads import parallel_map

MAX_EXACT_ROWS = 2048
MAX_CACHED_VALUES = 2**24  # rows times features
COORDINATE_BATCH_SIZE = 512
TUNING_SIZES = ApproximationSizes(rows_per_block=200, landmark_count=128)
SOLVING_SIZES = ApproximationSizes(rows_per_block=192, landmark_count=192)


def is_large_support(n_rows: int, n_features: int) -> bool:
    """Return whether to use block inference, whose cost per row is quadratic in `n_features`."""
    return n_rows > max(MAX_EXACT_ROWS, n_features)


def fit_posterior(
    kernel: Kernel, values: Tensor, likelihood: Likelihood, sites: Sites, seed: int
) -> Posterior:
    """Each round needs a different `seed`, so that the kernel does not overfit one block split."""
    n_features, n_rows = values.shape
    if not is_large_support(n_rows, n_features):
        return ExactPosterior(kernel, values, likelihood, sites)
    coordinates = kernel.compute_coordinates(values).to_row_major()
    generator = Generator().manual_seed(seed)
    low_rank = LowRankKernel(kernel, coordinates.select_rows, sites.noise, TUNING_SIZES, generator)
    return BlockPosterior(low_rank, likelihood, sites)


def solve_posterior_mean(
    features: FeatureMap, kernel: Kernel, sites: Sites, x: Tensor, seed: int
) -> Context:
    """Return the context entries of the posterior mean. Only the exact solve is differentiable."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or kernel.gains.requires_grad)
    if needs_gradient or not is_large_support(len(x), len(features.kind)):
        coordinates = kernel.compute_coordinates(features.compute_values(x))
        covariance = compute_gram_matrices(coordinates, kernel.named_scales)[0]
        return {ContextKey.ALPHA: CholeskySolve.apply(covariance, sites.noise, sites.means)}
    generator = Generator().manual_seed(seed)
    get_coordinates = _make_coordinate_getter(features, kernel, x)
    low_rank = LowRankKernel(kernel, get_coordinates, sites.noise, SOLVING_SIZES, generator)
    return solve_partitions(low_rank, sites.means, generator)


def _make_coordinate_getter(
    features: FeatureMap, kernel: Kernel, x: Tensor
) -> Callable[[Tensor], Coordinates]:
    """The solve needs each row's coordinates several times, so they are cached if they fit."""

    def compute_coordinates(rows: Tensor) -> Coordinates:
        return kernel.compute_coordinates(features.compute_values(rows)).to_row_major()

    if len(x) * len(features.kind) > MAX_CACHED_VALUES:
        return lambda indices: compute_coordinates(x[indices])
    batches = parallel_map(compute_coordinates, x.split(COORDINATE_BATCH_SIZE))
    parts = (torch.cat([part.T for part in each]).T for each in zip(*batches, strict=True))
    return Coordinates(*parts).select_rows
