"""Remove the features that a tuned kernel hardly uses. Time is at least linear in their number."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.gaussian_process.design import DesignMatrix
from tabgrow.backbones.gaussian_process.features import FeatureMap
from tabgrow.backbones.gaussian_process.kernel import Kernel, select_largest_variances

MAX_REMOVED_FRACTION = 0.03  # of the variance of each part of the kernel


def prune_features(design: DesignMatrix, kernel: Kernel) -> tuple[FeatureMap, Kernel]:
    """Return the features that some part of `kernel` or some rule needs, and their kernel."""
    features = design.features
    smooth, _, additive = kernel.gains.square() * design.variance
    # The features of an axis are correlated, so each counts in proportion to its gain.
    axes = kernel.compute_smooth_coordinates(design.values)[: kernel.n_axes]
    mixture_weight = 1 + kernel.mixtures.square().sum(0)
    smooth = smooth.sqrt() * (axes.square().mean(1).sqrt() * mixture_weight)[kernel.axis]

    is_kept = torch.zeros_like(features.kind, dtype=torch.bool)
    is_kept[kernel.in_tree] = True
    for variances in (smooth, additive):
        is_kept[select_largest_variances(variances, MAX_REMOVED_FRACTION)] = True
    terms = features.terms[is_kept]
    is_kept[terms[terms != 0].abs() - 1] = True

    new_numbers = pad(is_kept.cumsum(0), (1, 0))  # by the old index + 1, as in `terms`
    kept_axes, axis = features.axis[is_kept].unique(return_inverse=True)
    features = features.select_features(is_kept)
    terms = features.terms.sign() * new_numbers[features.terms.abs()]
    in_tree: Tensor = new_numbers[kernel.in_tree + 1] - 1
    gains, mixtures = kernel.gains[:, is_kept], kernel.mixtures[:, kept_axes]
    pruned_kernel = Kernel(axis, gains, mixtures, kernel.scales, in_tree)
    return features._replace(axis=axis, terms=terms), pruned_kernel
