"""Train the student's network on the teacher's soft targets, with PyTorch."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from tabgrow.backbones.linear_algebra import multiply_matrices
from tabgrow.distillation.input_encoding import Floats, Indices, InputEncoder
from tabgrow.distillation.network import Layer, Network
from tabgrow.distillation.training.sizes import StudentSize
from tabgrow.distillation.training.tasks import DistillationTask
from tabgrow.utils.optimizers import SOAP, AdamW
from tabgrow.utils.progress import ProgressCallback
from tabgrow.utils.seeding import use_private_generator

HIDDEN_LAYER_COUNT = 3
EMBEDDING_SIZE = 8

BATCH_SIZE = 1024
MIN_STEPS = 250
MAX_STEPS = 3000
WARMUP_STEPS = 30
SOAP_LEARNING_RATE = 0.025
ADAM_LEARNING_RATE = SOAP_LEARNING_RATE / 4
EMBEDDING_LEARNING_RATE = 0.05
SOAP_BASIS_INTERVAL = 30  # steps between updates of the eigenbases
MAX_SOAP_DIMENSION = 700  # of a weight matrix; Adam is faster for a larger one

MAX_CENTERING_ROWS = 5000
MASKED_ROW_FRACTION = 0.06
MEAN_MASKED_COLUMNS = 1.5  # approximately, in a masked row
NOT_MASKABLE = -1


class TrainingSet(NamedTuple):
    x: Floats  # (row, feature) in random order
    soft_targets: Floats  # (row, output)
    # (feature,) the index of each feature's column, or NOT_MASKABLE if the column has missing
    # values in the training data, which are then informative.
    mask_groups: Indices


def train_network(
    encoder: InputEncoder,
    embedding_count: int,
    training_set: TrainingSet,
    task: DistillationTask[Any],
    size: StudentSize,
    seed: int,
    report_progress: ProgressCallback,
) -> Network:
    """`embedding_count` is the number of rows of the embedding table."""
    x, soft_targets, mask_groups = training_set
    rng = np.random.default_rng(seed)
    input_means = encoder.encode_numeric(x[:MAX_CENTERING_ROWS]).mean(1)
    initial_bias = task.compute_initial_bias(soft_targets)
    with use_private_generator(seed):
        network = _TrainableNetwork(
            encoder, input_means, embedding_count, size.hidden_size, initial_bias
        )
    step_count = min(MAX_STEPS, max(MIN_STEPS, size.epoch_count * len(x) // BATCH_SIZE))
    optimizer = _Optimizer(network, step_count)
    for step in range(1, step_count + 1):
        row_indices = rng.integers(len(x), size=BATCH_SIZE)
        batch = x[row_indices]
        _mask_random_columns(batch, mask_groups, rng)
        loss = task.compute_loss(network(batch), torch.as_tensor(soft_targets[row_indices]))
        network.zero_grad()
        loss.backward()
        optimizer.update_parameters(step)
        report_progress("Training the compact model", step, step_count)
    return network.to_numpy()


class _TrainableNetwork(nn.Module):
    """`Network` in PyTorch, with centered dense inputs. It starts by predicting `initial_bias`."""

    def __init__(
        self,
        encoder: InputEncoder,
        input_means: Floats,
        embedding_count: int,
        hidden_size: int,
        initial_bias: Floats,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.input_means = input_means
        self.embeddings = nn.Parameter(0.1 * torch.randn(embedding_count, EMBEDDING_SIZE))
        input_size = len(input_means) + EMBEDDING_SIZE * len(encoder.categorical.feature_indices)
        sizes = [input_size, *[hidden_size] * HIDDEN_LAYER_COUNT, len(initial_bias)]
        self.layers = [nn.Linear(*shape) for shape in pairwise(sizes)]
        self.layer_modules = nn.ModuleList(self.layers)  # registers them; its items are untyped
        with torch.no_grad():
            self.layers[-1].weight.zero_()
            self.layers[-1].bias.copy_(torch.as_tensor(initial_bias))

    def forward(self, x: Floats) -> Tensor:
        """Activations have shape (unit, row), so that no product needs a transposed copy."""
        dense = self.encoder.encode_numeric(x)
        dense -= self.input_means[:, None]
        inputs = torch.as_tensor(dense)
        if len(self.embeddings):  # otherwise the inputs need no gradient
            indices = torch.as_tensor(self.encoder.categorical.compute_embedding_indices(x))
            inputs = torch.cat(
                [inputs, embedding(indices, self.embeddings).flatten(1).T.contiguous()]
            )
        input_layer, *residual_layers, output_layer = self.layers
        hidden = _apply_layer(input_layer, inputs).relu()
        for layer in residual_layers:
            hidden = _apply_layer(layer, hidden).relu() + hidden
        return _apply_layer(output_layer, hidden).T

    def to_numpy(self) -> Network:
        """Weights are rounded to float16, as in a file, so that saving changes no prediction."""
        layers = [
            Layer(_round_to_float16(layer.weight.T), layer.bias.detach().numpy())
            for layer in self.layers
        ]
        # Fold the centering of the dense inputs into the first layer's bias.
        weight, bias = layers[0]
        layers[0] = Layer(weight, bias - self.input_means @ weight[: len(self.input_means)])
        return Network(self.encoder, _round_to_float16(self.embeddings), layers)


class _Optimizer:
    """SOAP for the weight matrices, and Adam for the others, with linear warmup and decay."""

    def __init__(self, network: _TrainableNetwork, step_count: int) -> None:
        self.step_count = step_count
        self.matrices: dict[str, Tensor] = {}
        adam_parameters = []
        for name, parameter in network.layer_modules.named_parameters():
            if parameter.ndim > 1 and max(parameter.shape) <= MAX_SOAP_DIMENSION:
                self.matrices[name] = parameter
            else:
                adam_parameters.append(parameter)
        self.soap = SOAP(self.matrices, SOAP_BASIS_INTERVAL)
        self.layer_adam = AdamW(adam_parameters, ADAM_LEARNING_RATE)
        self.embedding_adam = AdamW([network.embeddings], EMBEDDING_LEARNING_RATE)

    def update_parameters(self, step: int) -> None:
        """`step` counts from 1. The last step has 2% of the learning rate."""
        multiplier = min(step / WARMUP_STEPS, 1.02 - step / self.step_count)
        self.layer_adam.step(multiplier)
        self.embedding_adam.step(multiplier)
        gradients = [
            matrix.grad.flatten() for matrix in self.matrices.values() if matrix.grad is not None
        ]
        self.soap.step(torch.cat(gradients), SOAP_LEARNING_RATE * multiplier, step)


def _mask_random_columns(batch: Floats, mask_groups: Indices, rng: np.random.Generator) -> None:
    """Set the features of random columns to NaN, in place, in the first rows of `batch`.

    The targets remain those of the complete rows, so the student learns to marginalize over a
    missing value.
    """
    row_count = int(MASKED_ROW_FRACTION * len(batch))
    group_count = mask_groups.max() + 2  # the last group is that of NOT_MASKABLE
    draws = rng.random((row_count, group_count))
    mask_rates = rng.exponential(MEAN_MASKED_COLUMNS / group_count, (row_count, 1))
    is_masked = (draws < mask_rates)[:, mask_groups] & (mask_groups != NOT_MASKABLE)
    batch[:row_count][is_masked] = np.nan


def _apply_layer(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return multiply_matrices(layer.weight, inputs) + layer.bias[:, None]


def _round_to_float16(values: Tensor) -> Floats:
    return values.detach().half().float().contiguous().numpy()
