"""The quantities of expectation propagation (R&W section 3.6), with one entry per support row."""

from typing import NamedTuple

from torch import Tensor


class Sites(NamedTuple):
    """The Gaussian that approximates each row's likelihood."""

    means: Tensor  # (row, class)
    noise: Tensor  # (row,) the site variances, shared by all classes


class LeaveOneOut(NamedTuple):
    """Each row's prediction from all other rows, which is its cavity distribution."""

    mean: Tensor  # (row, class) of the latent function
    variance: Tensor  # (row,)
    residual: Tensor  # (row, class) the target minus the calibrated prediction
    loss: Tensor  # (row,) log loss, or absolute error
    inverse_temperature: Tensor  # () the factor that calibrates the logits


class SiteCorrections(NamedTuple):
    """The learned corrections to each row's site update. Each is (row,), and initially zero."""

    log_noise: Tensor
    log_ridge: Tensor  # added to the curvature
    log_step: Tensor
    mean_gain: Tensor
    damping_logit: Tensor  # a high value discards the previous site
    log_logit_scale: Tensor
