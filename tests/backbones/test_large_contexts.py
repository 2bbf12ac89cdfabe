"""Block inference, kernel refinement and added rows in the built-in backbone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Generator
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from tabgrow.backbones.gaussian_process import inference
from tabgrow.backbones.gaussian_process.block_posterior import BlockPosterior
from tabgrow.backbones.gaussian_process.features import SortedColumns
from tabgrow.backbones.gaussian_process.kernel import (
    N_PARTS,
    N_SCALES,
    Hyperparameters,
    compute_unit_grams,
    make_kernel,
)
from tabgrow.backbones.gaussian_process.landmarks import (
    LANDMARK_NOISE,
    ApproximationSizes,
    LowRankKernel,
)
from tabgrow.backbones.gaussian_process.likelihoods import make_likelihood
from tabgrow.backbones.gaussian_process.pair_sums import compute_pair_sums_
from tabgrow.backbones.gaussian_process.refinement import compute_refinement_gradients
from tabgrow.backbones.gaussian_process.sites import Sites
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.linear_algebra import multiply_matrices
from tabgrow.backbones.partition import split_into_blocks

SUPPORT_SIZE = 1200


@pytest.fixture
def block_problem(make_support, rng):
    """A regression problem of 90 rows, in three blocks with 12 landmarks."""
    x = rng.normal(size=(90, 3))
    support = make_support(x, x[:, 0] ** 2 + x[:, 1], 0)
    likelihood = make_likelihood(support)
    features = SortedColumns(support.x, support.categorical).make_initial_features()
    values = features.compute_values(support.x)
    hyperparameters = Hyperparameters(
        torch.zeros(len(values), N_PARTS), torch.zeros(N_SCALES), torch.zeros(len(values))
    )
    kernel = make_kernel(values, features.axis, hyperparameters, torch.ones(1, 3), prune=False)
    sites = Sites(likelihood.targets, torch.linspace(0.2, 0.9, 90))
    low_rank = LowRankKernel(
        kernel,
        kernel.compute_coordinates(values).select_rows,
        sites.noise,
        ApproximationSizes(rows_per_block=30, landmark_count=12),
        Generator().manual_seed(0),
    )
    return values, likelihood, BlockPosterior(low_rank, likelihood, sites)


def compute_dense_covariance(kernel, values, low_rank):
    """Return A: exact within each block, and the Nystrom approximation between blocks."""
    rows = kernel.compute_coordinates(values)
    scales = kernel.named_scales
    smooth, tree = compute_unit_grams(rows, rows._replace())  # a copy, for the general code path
    exact = scales.smooth * smooth + scales.tree * tree

    landmarks = low_rank.landmark_indices
    landmark_noise = LANDMARK_NOISE * low_rank.signal_variance * torch.eye(len(landmarks))
    landmark_gram = exact[landmarks][:, landmarks] + landmark_noise
    nystrom = exact[:, landmarks] @ torch.linalg.solve(landmark_gram, exact[landmarks])
    is_same_block = torch.zeros_like(exact, dtype=torch.bool)
    for indices in low_rank.blocks:
        is_same_block[indices[:, None], indices] = True
    additive = rows.additive.T @ rows.additive + scales.constant
    return torch.where(is_same_block, exact, nystrom) + additive + low_rank.noise.diag()


def test_block_posterior_matches_dense_inverse(block_problem):
    values, likelihood, posterior = block_problem
    inverse = compute_dense_covariance(posterior.kernel, values, posterior.low_rank).inverse()
    assert_close(posterior.alpha, inverse @ likelihood.targets, atol=5e-3, rtol=0)
    assert_close(posterior.precision, inverse.diagonal(), atol=5e-3, rtol=0)
    values = torch.cat([values, values[:2] * values[2:4]])  # two features outside the kernel
    expected = (values @ inverse * values).sum(1)
    assert_close(posterior.compute_quadratic_forms(values), expected, atol=0.01, rtol=0.01)


def test_block_gradients_match_autograd(block_problem):
    values, likelihood, posterior = block_problem
    sums = compute_pair_sums_(posterior, values)
    gradients, _ = compute_refinement_gradients(posterior.kernel, values, sums)

    log_weights = (2 * posterior.kernel.gains.log()).requires_grad_()
    kernel = posterior.kernel._replace(gains=(log_weights / 2).exp())
    covariance = compute_dense_covariance(kernel, values, posterior.low_rank)
    y = likelihood.targets / sums.alpha_norm_ratio.sqrt()
    log_likelihood = -((y * torch.linalg.solve(covariance, y)).sum() + covariance.logdet()) / 2
    (expected,) = torch.autograd.grad(log_likelihood, log_weights)
    assert expected[:2].abs().max() > 0.1
    assert_close(gradients, expected[:2], atol=5e-3, rtol=0.01)


@given(n_rows=st.integers(1, 200), max_size=st.integers(1, 60), std=st.sampled_from([0.0, 1.0]))
def test_split_into_blocks_covers_each_row_once_with_even_sizes(n_rows, max_size, std):
    generator = Generator().manual_seed(0)
    points = std * torch.randn(n_rows, 2, generator=generator)
    blocks = split_into_blocks(points, max_size, generator)
    assert torch.cat(blocks).sort().values.tolist() == list(range(n_rows))
    sizes = [len(block) for block in blocks]
    assert max(sizes) <= min(max_size, min(sizes) + 1)


@pytest.mark.parametrize(
    "make_view",
    [lambda matrix: matrix, lambda matrix: matrix.T, lambda matrix: matrix.repeat(2, 2)[::2, 1::2]],
    ids=["contiguous", "transposed", "strided"],
)
def test_multiply_matrices_matches_torch_mm(make_view):
    matrices = torch.randn(2, 200, 200, generator=Generator().manual_seed(0)).requires_grad_()
    product = multiply_matrices(*map(make_view, matrices))
    expected = torch.mm(*map(make_view, matrices))
    assert_close(product, expected, atol=1e-3, rtol=0)
    output_gradient = matrices[0].detach()
    assert_close(
        torch.autograd.grad(product, matrices, output_gradient),
        torch.autograd.grad(expected, matrices, output_gradient),
        atol=1e-3,
        rtol=0,
    )


@pytest.fixture(params=[0, 3], ids=["regression", "classification"])
def large_problem(request, backbone, make_support, rng, monkeypatch):
    """A support that uses block inference, and a function for a context's loss on new rows."""
    monkeypatch.setattr(inference, "MAX_EXACT_ROWS", SUPPORT_SIZE - 1)
    n_classes = request.param
    x = rng.normal(size=(SUPPORT_SIZE + 1000, 5))
    y = np.sin(2 * x[:, 0]) * x[:, 1] + (x[:, 2] > 0.5) + 0.3 * rng.normal(size=len(x))
    rows = make_support(x, np.digitize(y, [0, 0.8]) if n_classes else y, n_classes)
    test_rows = rows.select_rows(slice(SUPPORT_SIZE, None))

    def compute_loss(support, context):
        outputs = backbone.predict(support, context, test_rows.x)
        if support.regression:
            return mse_loss(outputs.mean(1), test_rows.y)
        return cross_entropy(outputs, test_rows.y)

    return rows.select_rows(slice(SUPPORT_SIZE)), compute_loss


def test_block_inference_loss_is_close_to_exact(backbone, large_problem, monkeypatch):
    support, compute_loss = large_problem
    block_context = backbone.with_rounds(5).build_context(support)
    monkeypatch.setattr(inference, "MAX_EXACT_ROWS", SUPPORT_SIZE)
    exact_context = backbone.with_rounds(5).build_context(support)
    assert len(block_context[ContextKey.PARTITION_ALPHAS]) > 1
    assert ContextKey.ALPHA in exact_context
    assert compute_loss(support, block_context) < 1.05 * compute_loss(support, exact_context)


def test_extend_context_lowers_loss(backbone, large_problem):
    support, compute_loss = large_problem
    known_indices = torch.arange(0, SUPPORT_SIZE, 6)
    known_rows = support.select_rows(known_indices)
    context = backbone.build_context(known_rows)
    extended_context = backbone.extend_context(support, context, known_indices)
    assert compute_loss(support, extended_context) < 0.93 * compute_loss(known_rows, context)


def test_refine_kernel_lowers_loss_after_short_tuning(backbone, large_problem):
    support, compute_loss = large_problem
    context = backbone.with_rounds(2).build_context(support)
    refined_context = backbone.refine_kernel(support, context, 6)
    assert compute_loss(support, refined_context) < 0.97 * compute_loss(support, context)
