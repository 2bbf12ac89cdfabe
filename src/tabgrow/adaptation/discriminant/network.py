"""A network, pretrained on synthetic adaptation tasks, that maps moments to a discriminant.

Each round estimates every feature's correlation with the label's residual, as a learned combination
of its moments and of any labels. A ridge solve turns those into weights that account for correlated
features, and the remaining error is an input of the next round. All features and classes share the
network's parameters, so it supports any number of both.
"""

from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, linear, one_hot

from tabgrow.adaptation.discriminant.moments import (
    MAX_EFFECTIVE_ROWS,
    SIGNED_STATISTIC_COUNT,
    UNSIGNED_STATISTIC_COUNT,
    Moments,
)
from tabgrow.utils.seeding import SkipInitialization
from tabgrow.utils.stored_names import StoredNamesModule
from tabgrow.utils.tensor_file import read_tree

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
STATE_WIDTH = 48
GATE_WIDTH = 16
ROUND_COUNT = 3
# A round's estimates of a correlation: the signed moments, two that follow from the current weights
# without labels, and two from the labels.
UNSUPERVISED_ESTIMATE_COUNT = SIGNED_STATISTIC_COUNT + 2
ESTIMATE_COUNT = UNSUPERVISED_ESTIMATE_COUNT + 2
MAX_EFFECTIVE_LABELS = 1000  # the maximum in pretraining; more only make the estimates more precise
MAX_RESCORED_ROWS = 2000  # on which the effect of the current weights is measured


class Discriminant(NamedTuple):
    """A gated linear discriminant that adds to the base logits. Zero weights add nothing."""

    weights: Tensor  # (feature, class)
    covariance: Tensor  # (class, class) of the scores
    # A two-layer network that scales, for each row and class, the score and its offset.
    gate_input: Tensor  # (GATE_WIDTH, 6)
    gate_bias: Tensor  # (class, GATE_WIDTH)
    gate_output: Tensor  # (2, GATE_WIDTH)

    def __call__(self, residuals: Tensor, base_log_proba: Tensor) -> Tensor:
        """Return log probabilities (row, class) for `residuals` (row, feature)."""
        weights, covariance, gate_input, gate_bias, gate_output = (
            field.to(base_log_proba.dtype) for field in self
        )
        base_proba = base_log_proba.exp()
        scores = residuals @ weights
        scores = scores - (scores * base_proba).sum(1, keepdim=True)
        # The offset of linear discriminant analysis: the squared Mahalanobis distance between a
        # class's mean residual and that of the row's mixture of classes.
        mixture_covariance = base_proba @ covariance
        mixture_variance = (mixture_covariance * base_proba).sum(1, keepdim=True)
        distances = covariance.diagonal() - 2 * mixture_covariance + mixture_variance
        ungated_proba = (base_log_proba + scores).softmax(1)
        gate_features = [
            scores.asinh(),
            distances.asinh(),
            base_log_proba / 4,
            base_proba,
            ungated_proba,
            scores.abs().log1p(),
        ]
        hidden = gelu(linear(torch.stack(gate_features, 2), gate_input) + gate_bias)
        gates = linear(hidden, gate_output)
        shift = scores * 2 * gates[..., 0].sigmoid() - distances * gates[..., 1].sigmoid()
        return (base_log_proba + shift).log_softmax(1)


class _RoundNetwork(StoredNamesModule):
    """Updates the state of each feature and class, and outputs the controls of one ridge step."""

    STORED_NAMES: ClassVar = {
        "input_layer": "read",
        "pooling_layer": "mix",
        "update_layer": "update",
        "control_layer": "trust",
    }

    def __init__(self) -> None:
        super().__init__()
        input_width = STATE_WIDTH + 2 * ESTIMATE_COUNT + UNSIGNED_STATISTIC_COUNT + 3
        self.input_layer = nn.Linear(input_width, STATE_WIDTH)
        self.pooling_layer = nn.Linear(5 * STATE_WIDTH, STATE_WIDTH)
        self.update_layer = nn.Linear(STATE_WIDTH, STATE_WIDTH)
        self.control_layer = nn.Linear(STATE_WIDTH, ESTIMATE_COUNT + 2)
        nn.init.zeros_(self.control_layer.weight)
        nn.init.zeros_(self.control_layer.bias)

    def forward(self, state: Tensor, inputs: Tensor, column_means: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new state, and the controls (feature, class, ESTIMATE_COUNT + 2).

        The controls are a coefficient for each estimate, the logit of the decay of the weights, and
        the log ridge penalty. `column_means` (feature, feature) averages within a source column.
        """
        hidden = gelu(self.input_layer(torch.cat([state, inputs], 2)))
        pooled = [
            hidden,
            hidden.mean(0, keepdim=True),  # over the features
            hidden.amax(0, keepdim=True) / 2,
            hidden.mean(1, keepdim=True),  # over the classes
            torch.tensordot(column_means, hidden, 1),
        ]
        # This equals the layer on the concatenation, without expanding the pooled tensors.
        pairs = zip(pooled, self.pooling_layer.weight.split(STATE_WIDTH, 1), strict=True)
        mixed = sum(linear(values, weight) for values, weight in pairs) + self.pooling_layer.bias
        state = layer_norm(state + self.update_layer(gelu(mixed)), (STATE_WIDTH,))
        return state, self.control_layer(state)


class _RidgeIteration:
    """The discriminant's weights and their remaining errors, as the rounds update them.

    All correlations are of a feature's residuals with a class, and have shape (feature, class).
    """

    def __init__(self, moments: Moments, labelled_indices: Tensor, y: Tensor) -> None:
        self.moments = moments
        self.labelled_indices = labelled_indices
        self.targets = one_hot(y, len(moments.label_std))
        self.label_count = min(len(y), MAX_EFFECTIVE_LABELS)
        self.residual_std = (moments.covariance.diagonal() + 1e-3).sqrt()[:, None]
        base_proba = moments.base_log_proba[labelled_indices].exp()
        # With the labels' residuals under the base model, and under the current discriminant.
        self.base_error = self._compute_correlations(labelled_indices, self.targets - base_proba)
        self.current_error = self.base_error
        # With the change in the probabilities that the current discriminant causes.
        self.realized_correlation = torch.zeros_like(self.base_error)
        self.weights = torch.zeros_like(self.base_error)

    def collect_estimates(self) -> Tensor:
        """Return the correlation estimates, of shape (feature, class, ESTIMATE_COUNT)."""
        moments = self.moments
        implied = moments.covariance @ self.weights * moments.label_std / self.residual_std
        current = [implied.detach(), self.realized_correlation, self.base_error, self.current_error]
        return torch.cat([moments.signed, torch.stack(current, 2)], 2)

    def build_inputs(self, estimates: Tensor) -> Tensor:
        """Return a round's inputs, which are invariant to the sign of a feature."""
        moments, label_count = self.moments, self.label_count
        sign = torch.where(moments.signed[..., 1:2] < 0, -1.0, 1.0)
        row_count = min(len(moments.residuals), MAX_EFFECTIVE_ROWS)
        sample_sizes = [row_count] * UNSUPERVISED_ESTIMATE_COUNT + [label_count] * 2
        z_scores = estimates * estimates.new_tensor(sample_sizes).sqrt()
        standardized_weights = self.weights.detach() * self.residual_std * moments.label_std
        progress = [
            (standardized_weights * sign[..., 0] * 10).asinh(),
            torch.full_like(self.base_error, label_count**0.25 / 3),
            torch.full_like(self.base_error, label_count / (label_count + 100)),
        ]
        inputs = [
            (3 * estimates * sign).asinh(),
            (z_scores * sign).asinh() / 2,
            moments.unsigned,
            torch.stack(progress, 2),
        ]
        return torch.cat(inputs, 2)

    def update_weights(self, estimates: Tensor, controls: Tensor) -> None:
        """Decay the weights, and add the ridge solution for the combined estimate."""
        moments, label_count = self.moments, self.label_count
        correlation = (estimates * controls[..., :ESTIMATE_COUNT]).sum(2) / 2
        correlation = correlation + self.current_error * label_count / (label_count + 300)
        log_penalty = 0.5 + 4 * torch.tanh(controls[..., -1].mean(1) / 2)
        ridge = log_penalty.exp() * self.residual_std[:, 0].square()
        cholesky = torch.linalg.cholesky(moments.covariance + (ridge + 0.01).diag())
        step = torch.cholesky_solve(correlation * self.residual_std / moments.label_std, cholesky)
        self.weights = self.weights * 2 * controls[..., -2].sigmoid() + step

    @torch.no_grad()
    def update_errors(self, discriminant: Discriminant) -> None:
        residuals, base_log_proba = self.moments.residuals, self.moments.base_log_proba
        sample = slice(MAX_RESCORED_ROWS)
        proba = discriminant(residuals[sample], base_log_proba[sample]).exp()
        proba_change = proba - base_log_proba[sample].exp()
        self.realized_correlation = self._compute_correlations(sample, proba_change)
        labelled = self.labelled_indices
        proba = discriminant(residuals[labelled], base_log_proba[labelled]).exp()
        self.current_error = self._compute_correlations(labelled, self.targets - proba)

    def _compute_correlations(self, row_indices: Tensor | slice, class_values: Tensor) -> Tensor:
        scale = max(1, len(class_values)) * self.residual_std * self.moments.label_std
        return self.moments.residuals[row_indices].T @ class_values / scale


class DiscriminantNetwork(StoredNamesModule):
    STORED_NAMES: ClassVar = {
        "gate_input": "first",
        "gate_bias": "first_bias",
        "gate_output": "second",
    }

    def __init__(self) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(_RoundNetwork() for _ in range(ROUND_COUNT))
        self.gate_input = nn.Linear(6, GATE_WIDTH, bias=False)
        self.gate_bias = nn.Linear(STATE_WIDTH, GATE_WIDTH)
        self.gate_output = nn.Linear(GATE_WIDTH, 2, bias=False)

    def forward(self, moments: Moments, labelled_indices: Tensor, y: Tensor) -> Discriminant:
        """`y` has the labels of the rows at `labelled_indices`, which may be empty."""
        is_same_column = (moments.source_indices[:, None] == moments.source_indices).float()
        column_means = is_same_column / is_same_column.sum(1, keepdim=True)
        iteration = _RidgeIteration(moments, labelled_indices, y)
        state = moments.signed.new_zeros(*iteration.weights.shape, STATE_WIDTH)
        for round_index, round_network in enumerate(self.rounds):
            estimates = iteration.collect_estimates()
            state, controls = round_network(state, iteration.build_inputs(estimates), column_means)
            iteration.update_weights(estimates, controls)
            weights = iteration.weights
            discriminant = Discriminant(
                weights=weights.contiguous(),
                covariance=weights.T @ moments.covariance @ weights,
                gate_input=self.gate_input.weight,
                gate_bias=self.gate_bias(state.mean(0)),
                gate_output=self.gate_output.weight,
            )
            if round_index < ROUND_COUNT - 1:
                iteration.update_errors(discriminant)
        return discriminant


def load_discriminant_network(
    device: torch.device, path: Path = PRETRAINED_WEIGHTS_PATH
) -> DiscriminantNetwork:
    with SkipInitialization():
        network = DiscriminantNetwork()
    network.load_state_dict(read_tree(path, "weights", device)["state"], assign=True)
    return network.requires_grad_(False)
