"""Refine the tuner's kernel by gradient ascent on the log marginal likelihood L.

The tuner was pretrained on small tables, so it regularizes strongly. Many rows can support much
shorter length scales, and validation rows decide whether they did. The additive part is not
refined: its features were selected for their fit, so the likelihood would overfit them.
"""

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.gaussian_process.kernel import (
    ADDITIVE,
    SMOOTH,
    TREE,
    Kernel,
    Scales,
    select_largest_variances,
)
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.pair_sums import PairSums

MIN_GAMMA = 1e-6  # the readout divides by it, even if all columns are constant
MAX_GAMMA = 2000.0  # above it, rounding errors dominate float32 distances
GAMMA_SAMPLE_SIZE = 4000  # rows

# Indices into the shared parameters. The log gammas of the SMOOTH and TREE parts come first.
_MIXTURE_GAMMA, _SMOOTH_VARIANCE, _TREE_VARIANCE = 2, 3, 4


class _Rprop:
    """Resilient backpropagation with a soft sign, under a normal prior on the sum of the steps."""

    def __init__(self, zeros: Tensor, step_size: float, prior_std: float) -> None:
        self.displacement = zeros
        self.previous_gradient = zeros
        self.step_size = zeros + step_size
        self.prior_std = prior_std

    def compute_step(self, gradient: Tensor) -> Tensor:
        gradient = gradient - self.displacement / self.prior_std**2
        agreement = (gradient * self.previous_gradient).sign()
        self.step_size = self.step_size * (1 + 0.25 * agreement.relu() - 0.5 * (-agreement).relu())
        step = self.step_size.clamp(max=1.2) * torch.tanh(gradient / 0.3)
        self.displacement = self.displacement + step
        self.previous_gradient = gradient
        return step


class KernelRefiner:
    """Moves each feature's log weight by the sum of a feature, a column and a part-wide step."""

    def __init__(self, values: Tensor, feature_columns: Tensor, likelihood: Likelihood) -> None:
        self.values = values
        self.feature_columns = feature_columns
        self.column_count = int(feature_columns.max()) + 1
        self.likelihood = likelihood
        # The pair sums count all classes as one output.
        self.gradient_scale = max(1, likelihood.targets.shape[1] - 1) ** 0.5
        self.feature_optimizer = _Rprop(values.new_zeros(2, len(values)), 0.4, prior_std=1.0)
        self.column_optimizer = _Rprop(values.new_zeros(2, self.column_count), 0.4, prior_std=1.5)
        self.shared_optimizer = _Rprop(values.new_zeros(5), 0.25, prior_std=3.0)

    def update_kernel(self, kernel: Kernel, sums: PairSums, learning_rate: float) -> Kernel:
        """Return `kernel` after one step of ascent."""
        weight_steps, shared_steps = self._compute_steps(kernel, sums, learning_rate)
        covariance_scale = self.likelihood.compute_covariance_scale(sums.alpha_norm_ratio)
        refined_gains = kernel.gains[:ADDITIVE] * (weight_steps / 2).exp()
        additive_gains = kernel.gains[ADDITIVE:] * covariance_scale.sqrt()
        # The mixtures are linear in the axes, so they have already taken the smooth part's step.
        mixture_step = shared_steps[_MIXTURE_GAMMA] - shared_steps[SMOOTH]
        kernel = kernel._replace(
            gains=torch.cat([refined_gains, additive_gains]),
            mixtures=kernel.mixtures * (mixture_step / 2).exp(),
        )
        scales = kernel.named_scales
        scales = scales._replace(
            smooth=scales.smooth * shared_steps[_SMOOTH_VARIANCE].exp() * covariance_scale,
            tree=scales.tree * shared_steps[_TREE_VARIANCE].exp() * covariance_scale,
            noise=scales.noise * covariance_scale,
        )
        return self._update_gammas(kernel, scales)

    def _compute_steps(
        self, kernel: Kernel, sums: PairSums, learning_rate: float
    ) -> tuple[Tensor, Tensor]:
        """Return the steps in the log weights (2, feature) and in the shared parameters (5,)."""
        weight_gradients, scale_gradients = compute_refinement_gradients(kernel, self.values, sums)
        weight_gradients = weight_gradients * self.gradient_scale
        column_gradients = sum_by_index(weight_gradients.T, self.feature_columns, self.column_count)
        shared_gradients = torch.cat([weight_gradients.sum(1), scale_gradients])

        shared_steps = learning_rate * self.shared_optimizer.compute_step(shared_gradients)
        feature_steps = self.feature_optimizer.compute_step(weight_gradients)
        column_steps = self.column_optimizer.compute_step(column_gradients.T.contiguous())
        weight_steps = learning_rate * (feature_steps + column_steps[:, self.feature_columns])
        return weight_steps + shared_steps[:_MIXTURE_GAMMA, None], shared_steps

    def _update_gammas(self, kernel: Kernel, scales: Scales) -> Kernel:
        """Return `kernel` with `scales`, and with gammas that match its gains, up to MAX_GAMMA."""
        sample = self.values[:, :: max(1, self.values.shape[1] // GAMMA_SAMPLE_SIZE)]
        smooth_variance = kernel.compute_smooth_coordinates(sample).square().mean(1)
        tree_variance = kernel.gains[TREE].square() * (sample.square().mean(1) + 1e-4)
        tree_total = tree_variance.sum()
        smooth_factor = (MAX_GAMMA / smooth_variance.sum()).clamp(max=1)
        tree_factor = (MAX_GAMMA / tree_total).clamp(max=1)
        scales = scales._replace(
            smooth_gamma=smooth_factor * smooth_variance[: kernel.n_axes].sum() + MIN_GAMMA,
            mixture_gamma=smooth_factor * smooth_variance[kernel.n_axes :].sum(),
            tree_gamma=tree_factor * tree_total + MIN_GAMMA,
        )
        factors = torch.stack([smooth_factor, tree_factor, tree_factor.new_ones(())])
        return kernel._replace(
            gains=kernel.gains * factors.sqrt()[:, None],
            scales=torch.stack(scales),
            in_tree=select_largest_variances(tree_variance, 0.01 / tree_total.clamp(min=10)),
        )


def compute_refinement_gradients(
    kernel: Kernel, values: Tensor, sums: PairSums
) -> tuple[Tensor, Tensor]:
    """Return two gradients of L.

    The first (2, feature) is in the log weights of the smooth and the tree-like part. The second
    (3,) is in the logs of `Scales.mixture_gamma`, `Scales.smooth` and `Scales.tree`.
    """
    scales = kernel.named_scales
    n_axes = kernel.n_axes
    axis_sums = sums.smooth[:n_axes] + kernel.mixtures.T @ sums.smooth[n_axes:]
    feature_sums = axis_sums.contiguous()[kernel.axis].mul_(values).sum(1)
    smooth = scales.smooth * kernel.gains[SMOOTH] * feature_sums / 2
    tree = scales.tree * kernel.gains[TREE].square() * sums.tree

    mixture_sum = (sums.smooth[n_axes:] * kernel.compute_smooth_coordinates(values)[n_axes:]).sum()
    observed, expected = sums.traces.T * torch.stack([scales.smooth, scales.tree])
    scale_gradients = torch.cat([scales.smooth * mixture_sum[None], observed - expected]) / 2
    return torch.stack([smooth, tree]), scale_gradients
