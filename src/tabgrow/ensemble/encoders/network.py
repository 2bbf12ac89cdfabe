"""BETA's encoders: a batch ensemble of small networks (equations 3 and 7 of its paper)."""

import math
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from tabgrow.backbones.linear_algebra import multiply_matrices
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.recipe import EncoderRecipe
from tabgrow.utils.stored_names import StoredNamesModule

MAX_PERIODIC_COLUMNS = 300  # with more, the embeddings cost more than the rest of the encoder
MAX_BLOCK_ELEMENTS = 2**20  # of embedded inputs, which bounds memory
MIN_BLOCK_ROWS = 64
MAX_BLOCK_ROWS = 2**15


def _make_uniform_parameter(
    shape: tuple[int, ...], bound: float, generator: Generator
) -> nn.Parameter:
    values = torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
    return nn.Parameter(values)


class PeriodicEmbedding(nn.Module):
    """Embeds each number by learned Fourier features, which resolve small changes in it."""

    def __init__(self, number_count: int, recipe: EncoderRecipe, generator: Generator) -> None:
        super().__init__()
        # The initial frequencies are log-uniform over two decades.
        exponents = torch.rand(number_count, 1, recipe.frequencies, generator=generator).float()
        self.frequency = nn.Parameter(2 * math.pi * recipe.highest_frequency * 0.01**exponents)
        fourier_width = 2 * recipe.frequencies
        bound = fourier_width**-0.5
        weight_shape = (number_count, fourier_width, recipe.embedding)
        self.weight = _make_uniform_parameter(weight_shape, bound, generator)
        self.bias = _make_uniform_parameter((number_count, 1, recipe.embedding), bound, generator)

    def forward(self, numbers: Tensor) -> Tensor:
        """Map (row, number) to (row, number * embedding)."""
        phase = numbers.T[:, :, None] * self.frequency
        fourier_features = torch.cat([phase.cos(), phase.sin()], 2)
        dtype = fourier_features.dtype
        embedded = torch.baddbmm(self.bias.to(dtype), fourier_features, self.weight.to(dtype))
        return embedded.relu().transpose(0, 1).flatten(1)


class BatchEnsembleLinear(StoredNamesModule):
    """Equation 7: a shared weight matrix, with input and output scales and a bias per encoder."""

    STORED_NAMES: ClassVar = {"input_scale": "before", "output_scale": "after"}

    def __init__(
        self, encoder_count: int, input_width: int, output_width: int, generator: Generator
    ) -> None:
        super().__init__()
        bound = input_width**-0.5
        self.weight = _make_uniform_parameter((output_width, input_width), bound, generator)
        self.input_scale = nn.Parameter(torch.ones(encoder_count, input_width))
        self.output_scale = nn.Parameter(torch.ones(encoder_count, output_width))
        self.bias = _make_uniform_parameter((encoder_count, output_width), bound, generator)

    def forward(self, x: Tensor, encoder_index: int) -> Tensor:
        weight = self.output_scale[encoder_index, :, None] * self.weight
        weight = weight * self.input_scale[encoder_index]
        return multiply_matrices(x, weight.to(x.dtype).T) + self.bias[encoder_index].to(x.dtype)


class EncoderNetwork(StoredNamesModule):
    """Maps rows to one latent space per encoder, in the precision of its input."""

    STORED_NAMES: ClassVar = {
        "periodic_embedding": "periodic",
        "hidden_layer": "first",
        "output_layer": "second",
    }

    def __init__(self, inputs: InputScaler, recipe: EncoderRecipe, generator: Generator) -> None:
        super().__init__()
        assert recipe.latent is not None
        self.inputs = inputs
        self.recipe = recipe
        self.number_count = len(inputs.numeric)
        input_width = self.number_count + len(inputs.flag_column)
        self.periodic_embedding = None
        if recipe.frequencies and 0 < self.number_count <= MAX_PERIODIC_COLUMNS:
            self.periodic_embedding = PeriodicEmbedding(self.number_count, recipe, generator)
            input_width += self.number_count * recipe.embedding
        self.block_rows = max(
            MIN_BLOCK_ROWS, min(MAX_BLOCK_ROWS, MAX_BLOCK_ELEMENTS // input_width)
        )

        count = recipe.paths if recipe.batch_ensemble else 1
        self.hidden_layer = BatchEnsembleLinear(count, input_width, recipe.hidden, generator)
        self.output_layer = BatchEnsembleLinear(count, recipe.hidden, recipe.latent, generator)
        with torch.no_grad():  # random signs make the encoders differ from the first step
            self.hidden_layer.input_scale.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)

    def get_categorical_mask(self, input_categorical: Tensor, encoder_index: int) -> Tensor:
        """Return which output columns are categorical: none."""
        return input_categorical.new_zeros(len(self.output_layer.weight))

    def forward(
        self, x: Tensor, encoder_index: int, dropout_generator: Generator | None = None
    ) -> Tensor:
        """Return the encoding (row, latent). Dropout applies only with a `dropout_generator`."""
        if len(x) > self.block_rows:
            blocks = x.split(self.block_rows)
            return torch.cat([self(block, encoder_index, dropout_generator) for block in blocks])
        if not self.recipe.batch_ensemble:
            encoder_index = 0
        features = self.inputs(x)
        if self.periodic_embedding is not None:
            embedded = self.periodic_embedding(features[:, : self.number_count])
            features = torch.cat([features, embedded], 1)
        hidden = self.hidden_layer(features, encoder_index).relu()
        dropout_rate = self.recipe.dropout
        if dropout_generator is not None and dropout_rate:
            is_active = torch.rand(hidden.shape, generator=dropout_generator) >= dropout_rate
            hidden = hidden * (is_active / (1 - dropout_rate)).to(hidden)
        return self.output_layer(hidden, encoder_index)
