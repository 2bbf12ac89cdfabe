"""The base class of TabPFN and TabICL, which process the support and the queries in one pass."""

import sys
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from tabgrow.backbones.protocol import Context, Limits, Support
from tabgrow.backbones.quantiles import QUANTILE_LEVELS
from tabgrow.backbones.scaling import soft_clip_outliers, standardize_columns

MAX_MEAN_REPEATS = 2  # per row; it bounds the cost of uneven weights
ABSENT_CLASS_LOG_PROBABILITY = -12.0  # for a class that has no row in the support


class TableTransformer(nn.Module, ABC):
    """Implements `Backbone`, and adds support for row weights, absent classes and constant columns.

    The context is empty, since cached keys and values would take tens of MB per ensemble member.
    """

    limits: Limits
    state_width: int
    fingerprint = ""  # set by `load_plugin`
    temperature: float
    outlier_sigmas = 4.0
    variance_correction = 1

    @classmethod
    @abstractmethod
    def from_checkpoint(cls, checkpoint: Any) -> Self:
        """Build the network from the result of `torch.load`."""

    @abstractmethod
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits or quantiles, and the last hidden state, of the queries `x[len(y):]`."""

    def build_context(self, support: Support) -> Context:
        return {}

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return self.predict_with_state(support, context, x)[0]

    def predict_with_state(
        self, support: Support, context: Context, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        indices = self.resample_by_weight(support)
        rows = self._preprocess_rows(support.x[indices], x).float()
        if support.regression:
            outputs, state = self._predict_quantiles(rows, support.y[indices])
        else:
            outputs, state = self._predict_log_proba(rows, support.y[indices], support.n_classes)
        return outputs.to(x.dtype), state.to(x.dtype)

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        # The hidden state would cost a full forward pass, and would cluster the rows by class.
        return self._preprocess_rows(support.x, x)[len(support.y) :].nan_to_num().to(x.dtype)

    def resample_by_weight(self, support: Support) -> Tensor:
        """Return row indices, repeated in proportion to the weights.

        This is systematic resampling in label order, so rounding errors cancel within each class.
        """
        order = support.y.argsort(stable=True)
        weight = support.weight.double()[order]
        max_rows = min(MAX_MEAN_REPEATS * len(order), self.limits.rows or sys.maxsize)
        weight_per_repeat = weight.min().maximum(weight.sum() / max_rows)
        cumulative_counts = (weight.cumsum(0) / weight_per_repeat).round().long()
        counts = cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1))
        return order.repeat_interleave(counts)

    def _predict_quantiles(self, rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mean = y.mean()
        std = y.std(correction=0) + 1e-20
        y = (y - mean) / std
        quantiles, state = self._run_network(rows, y, y.quantile(QUANTILE_LEVELS.to(y)))
        return mean + std * quantiles, state

    def _predict_log_proba(self, rows: Tensor, y: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
        present_classes, labels = y.unique(return_inverse=True)
        prior_logits = self.temperature * labels.bincount().log()
        logits, state = self._run_network(rows, labels.float(), prior_logits)
        log_proba = (logits[:, : len(present_classes)] / self.temperature).log_softmax(1)
        return insert_absent_classes(log_proba, present_classes, n_classes), state

    def _run_network(self, rows: Tensor, y: Tensor, prior_outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The networks fail if every column is constant. Then return `prior_outputs` instead."""
        if rows.any():
            return self(rows, y)
        zeros = rows[len(y) :]
        return zeros + prior_outputs, zeros.expand(-1, self.state_width)

    def _preprocess_rows(self, support_x: Tensor, queries: Tensor) -> Tensor:
        """Return z-scores of the support and then the queries, or zeros if no column varies."""
        x = torch.cat([support_x.double(), queries.double()])
        z = standardize_columns(x, len(support_x), self.variance_correction)
        if not z.shape[1]:
            return x[:, :1].nan_to_num().clamp(0, 0)  # zeros that stay in the autograd graph
        return soft_clip_outliers(z, len(support_x), self.outlier_sigmas)


def insert_absent_classes(log_proba: Tensor, present_classes: Tensor, n_classes: int) -> Tensor:
    """Expand `log_proba` (query, present class) to (query, n_classes)."""
    expanded = log_proba.new_full((len(log_proba), n_classes), ABSENT_CLASS_LOG_PROBABILITY)
    return expanded.index_copy(1, present_classes, log_proba)
