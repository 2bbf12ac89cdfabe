"""The steps of the readout that depend on the task: one class per task."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tabgrow.backbones.gaussian_process.likelihoods import compute_moderation
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.protocol import Context


class LatentPrediction(NamedTuple):
    """The Gaussian process's calibrated prediction, which the readout corrects."""

    mean: Tensor  # (query, class)
    part_means: Tensor  # (query, class, part) the term of `mean` from each part of the kernel
    log_priors: Tensor  # (query, class) zero for regression
    score: Tensor  # (query, class) asinh of the log probability, or of the regression mean
    confidence: Tensor  # (query,)


class Decoder(Protocol):
    def encode_targets(self, targets: Tensor, context: Context) -> Tensor:
        """Return `Support.targets` on the scale of `Likelihood.targets`."""

    def encode_counts(self, target_sums: Tensor, target_means: Tensor, context: Context) -> Tensor:
        """Return an input of the readout from local sums and means (query, class, window)."""

    def calibrate_mean(
        self, mean: Tensor, part_means: Tensor, variance: Tensor, context: Context
    ) -> LatentPrediction:
        """Return the prediction for the posterior `mean` (query, class) and `variance` (query,)."""

    def decode_outputs(
        self, mean: Tensor, latent: LatentPrediction, class_hidden: Tensor, context: Context
    ) -> Tensor:
        """Return the backbone's outputs, given the readout's corrected `mean` (query, class)."""


class LogitDecoder:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def encode_targets(self, targets: Tensor, context: Context) -> Tensor:
        return targets

    def encode_counts(self, target_sums: Tensor, target_means: Tensor, context: Context) -> Tensor:
        class_priors = context[ContextKey.BASELINE][:, None]
        return (target_sums / (0.3 * class_priors + 0.02)).log1p() / 2

    def calibrate_mean(
        self, mean: Tensor, part_means: Tensor, variance: Tensor, context: Context
    ) -> LatentPrediction:
        """p = softmax(beta kappa mean + log priors), as in `CategoricalLikelihood`."""
        log_priors = context[ContextKey.BASELINE].log().expand_as(mean)
        scale = (context[ContextKey.INVERSE_TEMPERATURE] * compute_moderation(variance))[:, None]
        mean = mean * scale
        part_means = part_means * scale[..., None]
        score = (mean + log_priors).log_softmax(1).asinh()
        confidence = (1e-4 - score.amax(1)).log() / 4
        return LatentPrediction(mean, part_means, log_priors, score, confidence)

    def decode_outputs(
        self, mean: Tensor, latent: LatentPrediction, class_hidden: Tensor, context: Context
    ) -> Tensor:
        logits = mean + latent.log_priors + self.head(class_hidden)[..., 0]
        return logits + context[ContextKey.LOGIT_SHIFT]


class QuantileDecoder:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def encode_targets(self, targets: Tensor, context: Context) -> Tensor:
        label_mean, label_std = context[ContextKey.BASELINE]
        return (targets - label_mean) / label_std

    def encode_counts(self, target_sums: Tensor, target_means: Tensor, context: Context) -> Tensor:
        return target_means.asinh()

    def calibrate_mean(
        self, mean: Tensor, part_means: Tensor, variance: Tensor, context: Context
    ) -> LatentPrediction:
        log_priors = torch.zeros_like(mean)
        return LatentPrediction(mean, part_means, log_priors, mean.asinh(), mean[:, 0].asinh())

    def decode_outputs(
        self, mean: Tensor, latent: LatentPrediction, class_hidden: Tensor, context: Context
    ) -> Tensor:
        """The quantiles are cumulative sums of positive increments, so they never cross."""
        outputs = self.head(class_hidden[:, 0])  # a log scale, a shift, and the increments
        scale = context[ContextKey.MEAN_ABSOLUTE_RESIDUAL] * (outputs[:, :1].clamp(-6, 4) - 2).exp()
        increments = softplus(outputs[:, 2:] + 0.5)
        offsets = torch.cat([torch.zeros_like(scale), increments.cumsum(1)], 1)
        offsets = offsets - offsets.mean(1, keepdim=True) + 4 * outputs[:, 1:2]
        label_mean, label_std = context[ContextKey.BASELINE]
        return label_mean + label_std * (mean + scale * offsets)
