"""Summaries of a support and of the current fit, which are inputs of the tuner."""

import math

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.sites import LeaveOneOut
from tabgrow.backbones.protocol import Support

N_TABLE_STATISTICS = 10
N_FIT_STATISTICS = 6


def compute_table_statistics(support: Support, likelihood: Likelihood) -> Tensor:
    """Return (N_TABLE_STATISTICS,) sizes, class balance, weight spread and the duplicate rate."""
    n_rows, n_columns = support.x.shape
    priors = likelihood.class_priors
    weight = likelihood.weight
    unique_row_count = len(hash_rows(support.x).unique())
    statistics = [
        math.log(n_rows) / 2 - 2.5,
        math.log(n_columns) / 2 - 1.3,
        math.log(len(priors)) / 2,
        float(support.regression),
        float(-(priors * priors.log()).sum()) / 2,
        float(priors.min().log()) / 4,
        float(weight.square().mean().log()),
        float((weight > 1.5 * weight.min()).float().mean().sqrt()),
        2 * math.sqrt(1 - unique_row_count / n_rows),
        float(support.categorical.float().mean()),
    ]
    return weight.new_tensor(statistics)


def compute_fit_statistics(loo: LeaveOneOut, likelihood: Likelihood) -> Tensor:
    """Return (N_FIT_STATISTICS,) measures of the accuracy and the calibration of `loo`."""
    weight = likelihood.weight / len(likelihood.weight)
    mean_loss = weight @ loo.loss
    mean_squared_error = weight @ loo.residual.square().sum(1)
    target_variance = weight @ likelihood.centered_targets.square().sum(1)
    statistics = [
        (mean_loss + 1e-3).log() / 2,
        (mean_squared_error / (target_variance + 1e-6) + 1e-3).log() / 2,
        2 * loo.inverse_temperature.log(),
        (weight @ loo.variance + 1e-3).log() / 2,
        (weight @ loo.loss.square() / (mean_loss + 1e-3) + 1e-3).log() / 2,
        (weight @ loo.mean.square().mean(1) + 1e-3).log() / 3,
    ]
    return torch.stack(statistics)
