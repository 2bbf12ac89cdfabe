"""Exact inference given Gaussian sites: A = K + diag(site noise), and alpha = A^-1 site means."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.kernel import Coordinates, Kernel, compute_gram_matrices
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.sites import LeaveOneOut, Sites
from tabgrow.backbones.linear_algebra import (
    compute_cholesky_,
    invert_from_cholesky,
    multiply_matrices,
)

JITTER = 4e-6  # the fraction of the prior variance that float32 needs added to the diagonal


class PanelRows(NamedTuple):
    """The support rows along one dimension of a `Panel`."""

    indices: Tensor | slice
    coordinates: Coordinates
    alpha: Tensor  # (row, any)


class Panel(NamedTuple):
    """A submatrix of K, and its coefficients W in the gradient of the marginal likelihood.

    W = inverse - left.alpha right.alpha'. The receiver of a panel may overwrite its matrices.
    """

    left: PanelRows
    right: PanelRows
    inverse: Tensor
    smooth_gram: Tensor  # that part of K, at unit variance
    tree_gram: Tensor
    # "cross" has a block on the left and the landmarks on the right, and also represents its
    # transpose. The other two have the same rows on both sides.
    kind: Literal["diagonal", "cross", "landmarks"]


class Posterior(Protocol):
    kernel: Kernel
    noise: Tensor  # (row,)
    alpha: Tensor  # (row, class)
    precision: Tensor  # (row,) the diagonal of A^-1
    loo: LeaveOneOut
    landmark_indices: Tensor  # empty for exact inference

    def compute_quadratic_forms(self, values: Tensor) -> Tensor:
        """Return f' A^-1 f for each row f of `values`, which start with the kernel's features."""

    def map_panels[Result](self, function: Callable[[Panel], Result]) -> list[Result]:
        """Apply `function` to each panel. This invalidates the posterior's matrices."""


class ExactPosterior:
    def __init__(
        self, kernel: Kernel, values: Tensor, likelihood: Likelihood, sites: Sites
    ) -> None:
        self.kernel = kernel
        self.noise = sites.noise
        self.landmark_indices = kernel.axis.new_empty(0)
        self.coordinates = kernel.compute_coordinates(values)
        covariance, self.smooth_gram, self.tree_gram = compute_gram_matrices(
            self.coordinates, kernel.named_scales
        )
        prior_variance = covariance.diagonal().clone()
        self.inverse = invert_from_cholesky(_factorize_covariance_(covariance, sites.noise))
        self.alpha = self.inverse @ sites.means
        self.precision = self.inverse.diagonal().clone()
        self.loo = compute_leave_one_out(
            likelihood, sites, self.alpha, self.precision, prior_variance
        )

    def compute_quadratic_forms(self, values: Tensor) -> Tensor:
        return (multiply_matrices(values, self.inverse) * values).sum(1)

    def map_panels[Result](self, function: Callable[[Panel], Result]) -> list[Result]:
        rows = PanelRows(slice(None), self.coordinates, self.alpha)
        panel = Panel(rows, rows, self.inverse, self.smooth_gram, self.tree_gram, "diagonal")
        return [function(panel)]


def compute_leave_one_out(
    likelihood: Likelihood, sites: Sites, alpha: Tensor, precision: Tensor, prior_variance: Tensor
) -> LeaveOneOut:
    """Apply R&W 5.12, and subtract each row's site noise from its variance."""
    mean = sites.means - alpha / precision[:, None]
    variance = (1 / precision - sites.noise).clamp(min=1e-4).minimum(prior_variance)
    return likelihood.score_predictions(mean, variance)


class CholeskySolve(torch.autograd.Function):
    """Solves for alpha. The backward pass reuses the factor: d(alpha) = A^-1 (dy - dA alpha)."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, *inputs: Tensor) -> Tensor:
        covariance, noise, site_means = inputs
        factor = _factorize_covariance_(covariance.clone(), noise)
        alpha = torch.cholesky_solve(site_means, factor)
        ctx.save_for_backward(factor, alpha)
        return alpha

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *grads: Tensor) -> tuple[Tensor, ...]:
        factor, alpha = ctx.saved_tensors  # type: ignore[attr-defined]
        adjoint = torch.cholesky_solve(grads[0], factor)
        return -adjoint @ alpha.T, -(adjoint * alpha).sum(1), adjoint


def _factorize_covariance_(covariance: Tensor, noise: Tensor) -> Tensor:
    """Return the Cholesky factor of A."""
    jitter = JITTER * covariance.diagonal().detach().mean()
    covariance.diagonal().add_(noise)
    return compute_cholesky_(covariance, jitter)
