"""The sums over pairs of rows from which the gradients of the log marginal likelihood L follow.

dL = -tr(W dK) / 2, where W = A^-1 - alpha alpha' (R&W 5.9).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.posterior import Panel, Posterior
from tabgrow.backbones.linear_algebra import multiply_matrices


class PairSums(NamedTuple):
    # |alpha|^2 / tr(A^-1), which the model expects to be 1. The other sums use alpha rescaled
    # to a ratio of 1, so their gradients depend on the kernel's shape and not on its overall scale.
    alpha_norm_ratio: Tensor
    traces: Tensor  # (part, 2) alpha' k alpha and tr(A^-1 k), of the smooth and the tree-like part
    tree: Tensor  # (feature,) the sum of W k (f_i - f_j)^2 / 2
    smooth: Tensor  # (axis + mixture, row) the sum over j of W k^2 (u_i - u_j)
    # (axis + mixture, row) the gradient in u of the smooth part's mean for each row's class: the
    # same sum, with -alpha_j in place of W.
    mean_gradients: Tensor


class _PanelSums(NamedTuple):
    traces: Tensor
    tree: Tensor
    landmark_smooth: Tensor | None  # a "cross" panel's term of `PairSums.smooth` at the landmarks


def compute_pair_sums_(
    posterior: Posterior, values: Tensor, label_mask: Tensor | None = None
) -> PairSums:
    """Return the sums. This overwrites the posterior's matrices, since copying them is slow.

    `values` may end with features that the kernel does not have. If `label_mask` is None,
    `mean_gradients` is zero.
    """
    alpha_norm_ratio = posterior.alpha.square().sum() / posterior.precision.sum() + 1e-8
    row_values = values.T.contiguous()
    smooth_width = sum(posterior.kernel.mixtures.shape)
    smooth_sums, mean_gradients = values.new_zeros(2, len(row_values), smooth_width)

    def sum_panel(panel: Panel) -> _PanelSums:
        left, right, inverse, smooth_gram, tree_gram, kind = panel
        u_left = left.coordinates.smooth.T
        u_right = right.coordinates.smooth.T
        alpha_products = multiply_matrices(left.alpha / alpha_norm_ratio, right.alpha.T)
        traces = [
            gram.reshape(-1) @ coefficients.reshape(-1)
            for gram in (smooth_gram, tree_gram)
            for coefficients in (alpha_products, inverse)
        ]
        smooth_derivative = smooth_gram.square_()  # -2 dk / d(d^2)
        w = inverse.sub_(alpha_products)
        if label_mask is not None and kind != "landmarks":
            label_alpha = torch.mm(label_mask[left.indices], right.alpha.T, out=alpha_products)
            label_alpha.mul_(smooth_derivative)
            mean_gradients[left.indices] += _sum_differences(u_left, u_right, label_alpha)
        tree_weights = tree_gram.mul_(w)
        smooth_weights = smooth_derivative.mul_(w)
        smooth_sums[left.indices] += _sum_differences(u_left, u_right, smooth_weights)

        f_left = row_values[left.indices]
        f_right = row_values[right.indices] if kind == "cross" else f_left
        cross_term = (multiply_matrices(tree_weights, f_right) * f_left).sum(0)
        tree = tree_weights.sum(1) @ f_left.square() - cross_term
        if kind != "cross":
            return _PanelSums(torch.stack(traces), tree, None)
        # Add the terms of the transposed panel.
        tree = tree + tree_weights.sum(0) @ f_right.square() - cross_term
        landmark_smooth = _sum_differences(u_right, u_left, smooth_weights.T)
        return _PanelSums(2 * torch.stack(traces), tree, landmark_smooth)

    panel_sums = posterior.map_panels(sum_panel)
    for sums in panel_sums:  # sequentially, since all "cross" panels write to the same rows
        if sums.landmark_smooth is not None:
            smooth_sums[posterior.landmark_indices] += sums.landmark_smooth
    return PairSums(
        alpha_norm_ratio,
        traces=torch.stack([sums.traces for sums in panel_sums]).sum(0).view(2, 2),
        tree=torch.stack([sums.tree for sums in panel_sums]).sum(0),
        smooth=smooth_sums.T,
        mean_gradients=mean_gradients.T,
    )


def _sum_differences(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """Return, for each left point i, the sum over j of weights[i, j] * (left[i] - right[j])."""
    return multiply_matrices(weights, right).neg_().addcmul_(left, weights.sum(1, keepdim=True))
