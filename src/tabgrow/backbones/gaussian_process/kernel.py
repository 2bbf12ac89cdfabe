"""The covariance function, on a row's coordinates u (smooth), t (tree-like) and a (additive).

k(x, x') = smooth / (1 + |u - u'|^2 / 2) + tree * exp(-|t - t'|^2) + a . a' + constant
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import compute_cumsum, select_rows, sum_by_index
from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.linear_algebra import multiply_matrices

LOG2_E = math.log2(math.e)  # exp2 is four times as fast as exp on some processors
N_PARTS = 3  # each feature has a weight in each part of the kernel
SMOOTH, TREE, ADDITIVE = range(N_PARTS)
N_SCALES = 8
# Of the tree-like part's variance. The majority of the features often sum to less.
MAX_PRUNED_FRACTION = 0.02
INITIAL_LOG_SCALES = (-0.5, -1.5, -0.7, 1.0, 0.0, 0.0, -1.0, -1.5)  # in the order of `Scales`


class Scales(NamedTuple):
    """A gamma is an inverse squared length scale: the total variance of those coordinates."""

    smooth_gamma: Tensor  # of the axes in u
    mixture_gamma: Tensor  # of the mixtures of axes in u
    tree_gamma: Tensor
    smooth: Tensor  # the signal variance of each part
    tree: Tensor
    additive: Tensor
    constant: Tensor
    noise: Tensor  # the noise variance, for regression only


class Hyperparameters(NamedTuple):
    log_weights: Tensor  # (feature, part) automatic relevance determination; only ratios matter
    log_scales: Tensor  # (N_SCALES,) relative to INITIAL_LOG_SCALES
    extra_variance: Tensor  # (feature,) added to each feature's variance in the additive part


class Coordinates(NamedTuple):
    """The inputs u, t and a of the kernel's parts, each (dimension, row)."""

    smooth: Tensor
    tree: Tensor
    additive: Tensor

    def select_rows(self, indices: Tensor) -> Coordinates:
        """This is fastest on the result of `to_row_major`."""
        return Coordinates(*(part.T.index_select(0, indices).T for part in self))

    def to_row_major(self) -> Coordinates:
        return Coordinates(*(part.T.contiguous().T for part in self))

    def to_embedding(self, scales: Scales) -> Tensor:
        """Return u and t (row, dimension), each weighted by its part's signal variance."""
        smooth_weight, tree_weight = _compute_embedding_weights(scales)
        return torch.cat([self.smooth * smooth_weight, self.tree * tree_weight]).T

    def project_embedding(self, scales: Scales, directions: Tensor) -> Tensor:
        """Return `to_embedding(scales) @ directions`, without the large intermediate matrix."""
        smooth_weight, tree_weight = _compute_embedding_weights(scales)
        smooth_directions, tree_directions = directions.split([len(self.smooth), len(self.tree)])
        projected = self.smooth.T @ (smooth_directions * smooth_weight)
        return projected.addmm_(self.tree.T, tree_directions * tree_weight)


class Kernel(NamedTuple):
    """The map from feature values to `Coordinates`. The field names are keys of saved contexts."""

    axis: Tensor  # (feature,) as in `FeatureMap`
    gains: Tensor  # (part, feature) the factor on each feature's values
    mixtures: Tensor  # (mixture, axis) directions across columns in which predictions change
    scales: Tensor  # (N_SCALES,)
    in_tree: Tensor  # the indices of the features that the tree-like part uses

    @property
    def n_axes(self) -> int:
        return self.mixtures.shape[1]

    @property
    def named_scales(self) -> Scales:
        return Scales(*self.scales)

    def compute_coordinates(self, values: Tensor) -> Coordinates:
        tree = select_rows(values, self.in_tree).mul_(self.gains[TREE, self.in_tree, None])
        smooth = self.compute_smooth_coordinates(values)
        return Coordinates(smooth, tree, values * self.gains[ADDITIVE, :, None])

    def compute_smooth_coordinates(self, values: Tensor) -> Tensor:
        """Return u (axis + mixture, row). Features beyond the kernel's are ignored."""
        scaled = values[: len(self.axis)] * self.gains[SMOOTH, :, None]
        axes = sum_by_index(scaled, self.axis, self.n_axes)
        return torch.cat([axes, self.mixtures @ axes])


def make_kernel(
    values: Tensor,
    axis: Tensor,
    hyperparameters: Hyperparameters,
    directions: Tensor,
    *,
    prune: bool,
) -> Kernel:
    """Normalize the weights, so that each part's coordinates have the variance given by `Scales`.

    `directions` (mixture, axis) are per standard deviation of each axis. With `prune`, the
    tree-like part omits features of negligible variance.
    """
    log_weights, log_scales, extra_variance = hyperparameters
    scale_vector = (log_scales + log_scales.new_tensor(INITIAL_LOG_SCALES)).exp()
    scales = Scales(*scale_vector)

    gains = (log_weights.T / 2).exp()
    axes = sum_by_index(values * gains[SMOOTH, :, None], axis, directions.shape[1])
    axis_variance = axes.square().mean(1) + 1e-20
    feature_variance = values.square().mean(1)
    part_variance = gains[TREE:].square() @ feature_variance
    part_variance = torch.cat([axis_variance.sum()[None], part_variance]) + 1e-6
    target_variance = torch.stack([scales.smooth_gamma, scales.tree_gamma, scales.additive])
    factors = (target_variance / part_variance).sqrt()

    mixtures = directions * axis_variance.rsqrt()
    mixture_variance = (mixtures @ axes).square().mean(1).sum() + 1e-8
    mixtures = mixtures * (scales.mixture_gamma / mixture_variance).sqrt() / factors[SMOOTH]

    smooth_gains, tree_gains, additive_gains = gains * factors[:, None]
    additive_gains = (additive_gains.square() + extra_variance).sqrt()
    gains = torch.stack([smooth_gains, tree_gains, additive_gains])
    tree_variance = (tree_gains.square() * feature_variance).detach()
    in_tree = select_largest_variances(tree_variance, MAX_PRUNED_FRACTION if prune else 0.0)
    return Kernel(axis, gains, mixtures, scale_vector, in_tree)


def select_largest_variances(variances: Tensor, pruned_fraction: Tensor | float) -> Tensor:
    """Return the indices of all but the smallest `variances`, which sum to `pruned_fraction`."""
    sorted_variances, order = variances.sort(stable=True)
    is_selected = compute_cumsum(sorted_variances) >= pruned_fraction * sorted_variances.sum()
    return order[is_selected].sort().values


def compute_gram_matrices(rows: Coordinates, scales: Scales) -> tuple[Tensor, Tensor, Tensor]:
    """Return K (row, row), and its smooth and tree-like parts at unit variance."""
    smooth, tree = compute_unit_grams(rows, rows)
    total = multiply_matrices(rows.additive.T, rows.additive).add_(scales.constant)
    return total.addcmul_(smooth, scales.smooth).addcmul_(tree, scales.tree), smooth, tree


def compute_unit_grams(left: Coordinates, right: Coordinates) -> tuple[Tensor, Tensor]:
    """Return the smooth and the tree-like part (left row, right row), at unit variance."""
    if left is right:
        smooth = apply_cauchy_kernel_(_compute_self_distances(left.smooth))
        return smooth, apply_laplace_kernel_(_compute_self_distances(left.tree))
    smooth = apply_cauchy_kernel_(compute_squared_distances(left.smooth.T, right.smooth.T))
    return smooth, apply_laplace_kernel_(compute_squared_distances(left.tree.T, right.tree.T))


def apply_cauchy_kernel_(squared_distances: Tensor) -> Tensor:
    """k = 1 / (1 + d^2 / 2), a rational quadratic (R&W 4.19), so dk / d(d^2) = -k^2 / 2."""
    return squared_distances.mul_(0.5).add_(1).reciprocal_()


def apply_laplace_kernel_(squared_distances: Tensor) -> Tensor:
    """k = exp(-d^2): the probability that a random tree puts two rows in the same leaf.

    It is a Laplace kernel because the squared distance between ramps grows like the L1 distance
    between values. The clamp avoids denormal results, which are slow.
    """
    return squared_distances.clamp_(0, 30).mul_(-LOG2_E).exp2_()


def augment_points(points: Tensor) -> Tensor:
    """Return each point q as (-2q, |q|^2, 1), so that distances take one matrix product."""
    squared_norms = _compute_squared_norms(points)[None]
    return torch.cat([-2 * points, squared_norms, torch.ones_like(squared_norms)])


def augment_queries(points: Tensor) -> Tensor:
    """Return each point p as the row (p, 1, |p|^2), the counterpart of `augment_points`."""
    squared_norms = _compute_squared_norms(points)
    return torch.column_stack([points.T, torch.ones_like(squared_norms), squared_norms])


def _compute_embedding_weights(scales: Scales) -> tuple[Tensor, Tensor]:
    total_variance = scales.smooth + scales.tree
    return (scales.smooth / total_variance).sqrt(), (scales.tree / total_variance).sqrt()


def _compute_squared_norms(points: Tensor) -> Tensor:
    return (points * points).sum(0)


def _compute_self_distances(points: Tensor) -> Tensor:
    """Return the squared distances (point, point), which are exactly zero on the diagonal."""
    products = multiply_matrices(points.T, points)
    squared_norms = products.diagonal().clone()
    return torch.add(squared_norms, products, alpha=-2).add_(squared_norms[:, None])
