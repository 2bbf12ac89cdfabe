"""The network that maps the posterior mean and a query's neighbors to logits or quantiles."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from tabgrow.backbones.gaussian_process.decoders import (
    Decoder,
    LatentPrediction,
    LogitDecoder,
    QuantileDecoder,
)
from tabgrow.backbones.gaussian_process.kernel_sums import N_WINDOWS, KernelSums
from tabgrow.backbones.gaussian_process.stored_names import ContextKey, GaussianProcessModule
from tabgrow.backbones.protocol import Context, Support
from tabgrow.backbones.quantiles import N_QUANTILES


class _LocalAverages(NamedTuple):
    """Kernel-weighted (Nadaraya-Watson) averages of the support rows around each query."""

    variance: Tensor  # (query,) the mean leave-one-out variance in the wide window
    per_query: Tensor  # (query, 3 * N_WINDOWS) total weight, variance and loss
    per_class: Tensor  # (query, class, 3 * N_WINDOWS) count, residual and target


class _CastingLinear(nn.Linear):
    """A linear layer that casts its weights to the dtype of its input."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight.to(input.dtype), self.bias.to(input.dtype))


class Readout(GaussianProcessModule):
    """All classes share its weights, so it supports any number of them in any order.

    Its methods take a context from `prepare_context`.
    """

    def __init__(self, table_width: int, width: int) -> None:
        super().__init__()
        self.bandwidth_head = _CastingLinear(table_width, N_WINDOWS - 1)
        self.table_projection = _CastingLinear(table_width, 2 * width)
        self.row_projection = _CastingLinear(5 + 3 * N_WINDOWS, width)
        self.class_projection = _CastingLinear(6 + 3 * N_WINDOWS, width)
        self.query_projection = _CastingLinear(2 * width, width)
        self.hidden_layer = _CastingLinear(width, width)
        self.logit_head = _CastingLinear(width, 1)
        self.coefficient_head = _CastingLinear(2 * width, 4 + N_WINDOWS)
        self.quantile_head = _CastingLinear(width, N_QUANTILES + 1)
        heads = (self.bandwidth_head, self.logit_head, self.coefficient_head, self.quantile_head)
        for head in heads:
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)

    def make_decoder(self, support: Support) -> Decoder:
        if support.regression:
            return QuantileDecoder(self.quantile_head)
        return LogitDecoder(self.logit_head)

    def compute_bandwidths(self, context: Context) -> Tensor:
        """Return those of the smoothing windows, relative to the distance to the nearest row."""
        table_state = context[ContextKey.TABLE_STATE]
        return (self.bandwidth_head(table_state) / 4 + table_state.new_tensor([-1.5, 0.3])).exp()

    def forward(self, sums: KernelSums, context: Context, decoder: Decoder) -> Tensor:
        """Return logits (query, class) or quantiles (query, N_QUANTILES)."""
        averages = _compute_local_averages(sums, context, decoder)
        mean = sums.part_means.sum(2) + context[ContextKey.INTERCEPT]
        latent = decoder.calibrate_mean(mean, sums.part_means, averages.variance, context)
        novelty = (sums.novelty + 1e-3).log() / 3
        table_state = context[ContextKey.TABLE_STATE]
        query_hidden, class_hidden = self._encode_queries(latent, novelty, averages, table_state)

        # Rescale the mean, and add a linear combination of its parts and the local residuals.
        coefficients = self.coefficient_head(query_hidden)[:, None] / 4
        local_residuals = averages.per_class[..., N_WINDOWS : 2 * N_WINDOWS]
        terms = torch.cat([latent.part_means, local_residuals], 2)
        mean = latent.mean * coefficients[..., 0].clamp(max=3).exp()
        mean = mean + (terms * coefficients[..., 1:]).sum(2)
        return decoder.decode_outputs(mean, latent, class_hidden, context)

    def predict_latent(self, sums: KernelSums, context: Context, decoder: Decoder) -> Tensor:
        """Return (query, class + 1) the latent function's mean, and then its variance."""
        mean = sums.part_means.sum(2) + context[ContextKey.INTERCEPT]
        return torch.column_stack([mean, _compute_local_averages(sums, context, decoder).variance])

    def _encode_queries(
        self,
        latent: LatentPrediction,
        novelty: Tensor,
        averages: _LocalAverages,
        table_state: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states (query, 2 * width) and (query, class, width)."""
        query_bias, class_bias = self.table_projection(table_state).chunk(2)
        query_inputs = torch.column_stack([latent.confidence, novelty, averages.per_query])
        query_hidden = gelu(self.row_projection(query_inputs) + query_bias)

        scores = torch.stack([latent.score, latent.mean.asinh(), latent.log_priors / 3], 2)
        class_inputs = torch.cat([scores, latent.part_means.asinh(), averages.per_class], 2)
        class_hidden = gelu(self.class_projection(class_inputs) + class_bias)

        proba = (latent.mean + latent.log_priors).softmax(1)
        pooled_classes = (proba[..., None] * class_hidden).sum(1)
        query_hidden = torch.cat([query_hidden, pooled_classes], 1)
        class_hidden = (
            self.hidden_layer(class_hidden) + self.query_projection(query_hidden)[:, None]
        )
        return query_hidden, gelu(class_hidden)


def _compute_local_averages(
    kernel_sums: KernelSums, context: Context, decoder: Decoder
) -> _LocalAverages:
    """Average the row statistics: weight, variance, loss, targets and residuals, in this order."""
    sums, n_classes = kernel_sums.window_sums, kernel_sums.part_means.shape[1]
    total_weight = sums[:, :1]
    means = sums[:, 1:] / (total_weight + 1e-3)
    variance_and_loss, target_means, residuals = means.split([2, n_classes, n_classes], 1)
    counts = decoder.encode_counts(sums[:, 3 : 3 + n_classes], target_means, context)
    per_query = torch.cat([total_weight.log1p(), (variance_and_loss + 1e-2).log() / 3], 1).flatten(
        1
    )
    per_class = torch.cat([counts, residuals, target_means.asinh()], 2)
    return _LocalAverages(variance_and_loss[:, 0, 1], per_query, per_class)
