"""The learned optimizer, which maps one round's gradients to the next hyperparameters."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.gaussian_process.design import N_DESCRIPTORS, DesignMatrix
from tabgrow.backbones.gaussian_process.gradients import (
    N_FEATURE_GRADIENTS,
    N_TABLE_GRADIENTS,
    SCALE_GRADIENT_INDICES,
    Gradients,
)
from tabgrow.backbones.gaussian_process.kernel import N_PARTS, N_SCALES, Hyperparameters, Scales
from tabgrow.backbones.gaussian_process.statistics import N_TABLE_STATISTICS
from tabgrow.backbones.gaussian_process.stored_names import GaussianProcessModule

MAX_LOG_SCALE = 7.0


class TunerState(NamedTuple):
    feature_state: Tensor  # (feature, width) recurrent
    table_state: Tensor  # (table width,) recurrent
    hyperparameters: Hyperparameters


class Tuner(GaussianProcessModule):
    """All features share its weights, so it supports any number of them in any order."""

    def __init__(self, width: int, table_width: int) -> None:
        super().__init__()
        feature_input_width = width + N_DESCRIPTORS + N_FEATURE_GRADIENTS + N_PARTS
        table_input_width = (
            table_width + 3 * width + N_TABLE_STATISTICS + N_TABLE_GRADIENTS + N_SCALES + 1
        )
        self.input_projection = nn.Linear(feature_input_width, width)
        self.feature_projection = nn.Linear(width, width)
        self.column_projection = nn.Linear(2 * width, width, bias=False)
        self.table_projection = nn.Linear(table_width, 2 * width)
        self.state_update = nn.Linear(width, width)
        self.table_update = nn.Sequential(
            nn.Linear(table_input_width, 2 * table_width),
            nn.GELU(),
            nn.Linear(2 * table_width, table_width),
        )
        self.weight_step_head = nn.Linear(width, 2 * N_PARTS)
        self.scale_step_head = nn.Linear(table_width + N_TABLE_GRADIENTS, N_SCALES)
        self.shrinkage_head = nn.Linear(width, 1)
        for head in (self.weight_step_head, self.scale_step_head, self.shrinkage_head):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        with torch.no_grad():  # initialize as plain gradient ascent on each scale
            for name, gradient_index in SCALE_GRADIENT_INDICES.items():
                scale_index = Scales._fields.index(name)
                self.scale_step_head.weight[scale_index, table_width + gradient_index] = 1.0

    def make_initial_state(self) -> TunerState:
        """Return a state without features. `forward` adds a zero state for each new feature."""
        zeros = self.input_projection.weight.new_zeros
        return TunerState(
            zeros(0, self.input_projection.out_features),
            zeros(self.table_projection.in_features),
            Hyperparameters(zeros(0, N_PARTS), zeros(N_SCALES), zeros(0)),
        )

    def forward(
        self,
        state: TunerState,
        gradients: Gradients,
        design: DesignMatrix,
        table_statistics: Tensor,
        round_index: int,
    ) -> TunerState:
        """Return the state for round `round_index`."""
        variance = design.variance
        n_features = len(variance)
        new_feature_padding = (0, 0, 0, n_features - len(state.feature_state))
        feature_state = pad(state.feature_state, new_feature_padding)
        log_weights = pad(state.hyperparameters.log_weights, new_feature_padding)
        log_scales = state.hyperparameters.log_scales

        # (feature, part) each feature's fraction of each part's variance.
        fractions = (log_weights + variance.log()[:, None]).softmax(0).detach()
        log_fractions = (fractions * n_features + 1e-3).log() / 3
        feature_inputs = [feature_state, design.descriptors, gradients.features, log_fractions]
        hidden = gelu(self.input_projection(torch.cat(feature_inputs, 1)))

        importance = fractions.mean(1)
        pooled = torch.stack([torch.full_like(variance, 1 / n_features), importance]) @ hidden
        table_inputs = [
            state.table_state,
            pooled.flatten(),
            hidden.amax(0) / 2,
            table_statistics,
            gradients.table,
            log_scales.detach() / 2,
            variance.new_tensor([1 / (1 + round_index)]),
        ]
        table_update = self.table_update(torch.cat(table_inputs))
        table_state = _normalize_state(state.table_state + table_update)
        feature_update = self._compute_feature_update(hidden, importance, design, table_state)
        feature_state = _normalize_state(feature_state + feature_update)

        log_weights = self._update_log_weights(log_weights, feature_state, gradients, variance)
        scale_step = self.scale_step_head(torch.cat([table_state, gradients.table])) / 4
        log_scales = (log_scales + scale_step).clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        # On a noisy table, most features that fit well do so by chance.
        shrinkage = torch.sigmoid(2 * self.shrinkage_head(feature_state)[:, 0] - 4)
        extra_variance = shrinkage * gradients.optimal_variance
        hyperparameters = Hyperparameters(log_weights, log_scales, extra_variance)
        return TunerState(feature_state, table_state, hyperparameters)

    def _compute_feature_update(
        self, hidden: Tensor, importance: Tensor, design: DesignMatrix, table_state: Tensor
    ) -> Tensor:
        """Combine each feature with the others of its column, modulated by `table_state`."""
        columns = design.features.column
        importance = importance[:, None] + 1e-12
        column_means = [
            _average_by_index(hidden, columns, weight)
            for weight in (torch.ones_like(importance), importance)
        ]
        gain, shift = self.table_projection(table_state).chunk(2)
        combined = self.feature_projection(hidden)
        combined = combined + self.column_projection(torch.cat(column_means, 1))[columns]
        return self.state_update(gelu(combined * (1 + gain / 2) + shift))

    def _update_log_weights(
        self, log_weights: Tensor, feature_state: Tensor, gradients: Gradients, variance: Tensor
    ) -> Tensor:
        """Take an ascent step with a learned rate and bias. Each part's mean weight stays 1."""
        bias, rate = self.weight_step_head(feature_state).chunk(2, 1)
        step = bias + (rate + 0.4) * gradients.features[:, :N_PARTS]
        log_weights = log_weights + 5 * torch.tanh(step / 5)
        log_mean = (log_weights + (variance / variance.sum()).log()[:, None]).logsumexp(0)
        return (log_weights - log_mean).clamp(min=-16)


def _normalize_state(state: Tensor) -> Tensor:
    return layer_norm(state, state.shape[-1:])


def _average_by_index(values: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    sums = sum_by_index(torch.cat([values * weight, weight], 1), index)
    return sums[:, :-1] / (sums[:, -1:] + 1e-20)
