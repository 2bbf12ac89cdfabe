"""Gradients of the log marginal likelihood L, normalized to be independent of the table's size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.directions import compute_leading_directions
from tabgrow.backbones.gaussian_process.design import DesignMatrix
from tabgrow.backbones.gaussian_process.kernel import ADDITIVE, SMOOTH, TREE, Kernel
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.pair_sums import PairSums, compute_pair_sums_
from tabgrow.backbones.gaussian_process.posterior import Posterior
from tabgrow.backbones.gaussian_process.statistics import N_FIT_STATISTICS, compute_fit_statistics

N_FEATURE_GRADIENTS = 12
N_TABLE_GRADIENTS = 13 + N_FIT_STATISTICS
N_MIXTURES = 12
MAX_ADDITIVE_VARIANCE = 1e3
# The index in `Gradients.table` of the gradient for each field of `Scales`.
SCALE_GRADIENT_INDICES = {
    "smooth": 0,
    "tree": 2,
    "additive": 4,
    "noise": 6,
    "smooth_gamma": 8,
    "mixture_gamma": 9,
    "tree_gamma": 10,
}


class Gradients(NamedTuple):
    features: Tensor  # (feature, N_FEATURE_GRADIENTS) starting with each part's ascent direction
    table: Tensor  # (N_TABLE_GRADIENTS,)
    directions: Tensor  # (mixture, axis) in which the posterior mean changes most
    optimal_variance: Tensor  # (feature,) the additive variance that maximizes L, all else fixed

    @classmethod
    def make_zeros(cls, design: DesignMatrix) -> Gradients:
        n_features = len(design.values)
        return cls(
            features=design.values.new_zeros(n_features, N_FEATURE_GRADIENTS),
            table=design.values.new_zeros(N_TABLE_GRADIENTS),
            directions=design.values.new_zeros(1, design.n_axes),
            optimal_variance=design.values.new_zeros(n_features),
        )


class _TreeGradients(NamedTuple):
    direction: Tensor  # (feature,) of ascent; unlike `gradient`, it does not vanish with the weight
    gradient: Tensor  # (feature,) of L in the log weight


class _SmoothGradients(NamedTuple):
    direction: Tensor
    gradient: Tensor
    log_axis_variance: Tensor  # (feature,) relative to the mean over the axes
    mixture_gradient: Tensor  # () of L in the log of `Scales.mixture_gamma`


class _AdditiveGradients(NamedTuple):
    direction: Tensor
    gradient: Tensor  # of 2 L
    log_leverage: Tensor  # (feature,)
    log_signal_ratio: Tensor  # (feature,)
    optimal_variance: Tensor  # (feature,)
    traces: Tensor  # (2,) as in `PairSums`, for the whole part


def compute_gradients_(
    posterior: Posterior, design: DesignMatrix, likelihood: Likelihood
) -> Gradients:
    """Return the tuner's inputs. This overwrites the posterior's matrices.

    `design` may end with features that the kernel does not use yet.
    """
    kernel = posterior.kernel
    gains = pad(kernel.gains, (0, len(design.values) - len(kernel.axis)))
    quadratic_forms = posterior.compute_quadratic_forms(design.values)
    sums = compute_pair_sums_(posterior, design.values, likelihood.label_mask)
    alpha = posterior.alpha / sums.alpha_norm_ratio.sqrt()
    u = kernel.compute_smooth_coordinates(design.values)

    additive = _differentiate_additive_part(gains[ADDITIVE], design, alpha, quadratic_forms)
    tree = _differentiate_tree_part(kernel, design, gains[TREE], sums)
    smooth = _differentiate_smooth_part(kernel, design, gains[SMOOTH], sums, u)
    directions, axis_sensitivity = _find_active_subspace(kernel, design, sums.mean_gradients, u)

    parts = (smooth, tree, additive)
    feature_gradients = [
        *(part.direction for part in parts),
        *(part.gradient.asinh() for part in parts),
        _normalize_scores(smooth.gradient),
        _normalize_scores(tree.gradient),
        additive.log_leverage,
        axis_sensitivity[design.features.axis],
        smooth.log_axis_variance,
        additive.log_signal_ratio,
    ]

    # For each term M of A, 2 dL / d(log M) = alpha' M alpha - tr(A^-1 M).
    scales = kernel.named_scales
    noise = posterior.noise
    term_traces = [
        scales.smooth * sums.traces[SMOOTH],
        scales.tree * sums.traces[TREE],
        additive.traces,
        torch.stack([noise @ alpha.square().sum(1), noise @ posterior.precision]),
    ]
    gamma_gradients = [smooth.gradient.sum(), smooth.mixture_gradient, tree.gradient.sum()]
    table_gradients = [
        *(_compare_traces(observed, expected, len(alpha)) for observed, expected in term_traces),
        (4 * (torch.stack(gamma_gradients) / len(alpha) ** 0.5)).asinh(),
        sums.alpha_norm_ratio.log()[None] / 2,
        noise.reciprocal().mean().log()[None] / 3,
        compute_fit_statistics(posterior.loo, likelihood),
    ]
    return Gradients(
        torch.stack(feature_gradients, 1),
        torch.cat(table_gradients),
        directions,
        additive.optimal_variance,
    )


def _differentiate_additive_part(
    gains: Tensor, design: DesignMatrix, alpha: Tensor, quadratic_forms: Tensor
) -> _AdditiveGradients:
    """dK = gain^2 f f' for a feature f."""
    variance = gains.square()
    observed = (design.values @ alpha).square().sum(1)  # |f' alpha|^2
    expected = quadratic_forms.clamp(min=0) + 1e-8  # f' A^-1 f
    leverage = variance * expected
    # Tipping and Faul's fast marginal likelihood: with the feature left out, its sparsity is
    # s = expected / unexplained, `signal_ratio` is q^2 / s, and L peaks at (q^2 - s) / s^2.
    unexplained = (1 - leverage).clamp(min=1e-3)
    signal_ratio = observed / (expected * unexplained)
    optimal_variance = (signal_ratio - 1) * unexplained / expected
    return _AdditiveGradients(
        direction=(observed / expected + 0.1).log() / 2,
        gradient=variance * (observed - expected),
        log_leverage=(leverage + 1e-3).log() / 3,
        log_signal_ratio=(signal_ratio + 0.5).log() / 2,
        optimal_variance=optimal_variance.clamp(0, MAX_ADDITIVE_VARIANCE),
        traces=torch.stack([variance @ observed, variance @ expected]),
    )


def _differentiate_tree_part(
    kernel: Kernel, design: DesignMatrix, gains: Tensor, sums: PairSums
) -> _TreeGradients:
    """dK_ij = -tree k_ij gain^2 (f_i - f_j)^2 for a feature f."""
    return _TreeGradients(
        direction=_normalize_scores(sums.tree / design.variance.sqrt()),
        gradient=kernel.named_scales.tree * gains.square() * sums.tree,
    )


def _differentiate_smooth_part(
    kernel: Kernel, design: DesignMatrix, gains: Tensor, sums: PairSums, u: Tensor
) -> _SmoothGradients:
    """dK_ij = -smooth k_ij^2 gain (f_i - f_j) (u_i - u_j) / 2 for a feature f on the axis u."""
    axis = design.features.axis
    n_axes = kernel.n_axes
    signal_variance = kernel.named_scales.smooth
    new_axis_padding = (0, design.n_axes - n_axes)
    smooth_sums = sums.smooth.contiguous()
    axis_sums = pad(smooth_sums[:n_axes], (0, 0, *new_axis_padding))
    feature_sums = axis_sums[axis].mul_(design.values).sum(1)
    axis_std = pad(u[:n_axes].square().mean(1).sqrt(), new_axis_padding) + 1e-12
    return _SmoothGradients(
        direction=_normalize_scores(feature_sums / (axis_std[axis] * design.variance.sqrt())),
        gradient=signal_variance * gains * feature_sums / 2,
        log_axis_variance=_compute_log_ratio_to_mean(axis_std.square())[axis],
        mixture_gradient=signal_variance * (smooth_sums[n_axes:] * u[n_axes:]).sum() / 2,
    )


def _find_active_subspace(
    kernel: Kernel, design: DesignMatrix, mean_gradients: Tensor, u: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the leading directions (mixture, axis) of `mean_gradients`, and their size (axis,)."""
    n_axes = kernel.n_axes
    new_axis_padding = (0, design.n_axes - n_axes)
    gradients = mean_gradients[:n_axes] + kernel.mixtures.T @ mean_gradients[n_axes:]
    gradients = gradients * u[:n_axes].square().mean(1, keepdim=True).sqrt()
    gradients = gradients / (gradients.square().sum().sqrt() + 1e-20)
    directions = pad(compute_leading_directions(gradients, N_MIXTURES).T, new_axis_padding)
    sensitivity = pad(gradients.square().sum(1), new_axis_padding)
    return directions, _compute_log_ratio_to_mean(sensitivity)


def _compare_traces(observed: Tensor, expected: Tensor, n_rows: int) -> Tensor:
    """Return (2,) the log ratio of alpha' M alpha to tr(A^-1 M), and the log of that per row."""
    observed = observed.clamp(min=0) + 1e-3
    expected = expected.clamp(min=0) + 1e-3
    log_ratio = (4 * (observed / expected).log()).asinh()
    return torch.stack([log_ratio, (expected / n_rows).log() / 3 + 1])


def _normalize_scores(scores: Tensor) -> Tensor:
    return (scores / (scores.abs().mean() + 1e-20)).asinh()


def _compute_log_ratio_to_mean(values: Tensor) -> Tensor:
    return (values / (values.mean() + 1e-20) + 1e-3).log() / 3
