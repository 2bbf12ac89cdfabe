"""A multilayer perceptron on scaled inputs and on learned periodic features of the numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import linear, silu

HIDDEN_WIDTHS = (192, 192)
FREQUENCY_COUNT = 4  # for each number
FREQUENCY_STD = 0.5  # in cycles per unit of the scaled number
PERIODIC_INPUT_GAIN = 0.3
MAX_PERIODIC_COLUMNS = 300  # with more, the periodic features cost more than the rest


class Perceptron(NamedTuple):
    frequencies: Tensor  # (number, frequency) the first inputs are the numbers
    phases: Tensor  # (number, frequency)
    input_gains: Tensor  # (input,) with weight decay, they select features
    weights: Sequence[Tensor]  # (output, input) of each layer
    biases: Sequence[Tensor]

    @classmethod
    def from_sizes(
        cls,
        input_count: int,
        number_count: int,
        column_count: int,
        output_bias: Tensor,
        generator: Generator,
    ) -> Perceptron:
        """Return random parameters on the CPU, whose output is `output_bias`.

        A category gives several inputs, of which one is set. So `column_count` sets their scale.
        """
        shape = (number_count, FREQUENCY_COUNT * (number_count <= MAX_PERIODIC_COLUMNS))
        frequencies = torch.randn(shape, generator=generator) * (2 * math.pi * FREQUENCY_STD)
        phases = torch.rand(shape, generator=generator) * (2 * math.pi)
        gains = torch.ones(input_count + phases.numel())
        gains[input_count:] = PERIODIC_INPUT_GAIN
        widths = (len(gains), *HIDDEN_WIDTHS)
        weights = [
            torch.randn(widths[index + 1], widths[index], generator=generator) * fan_in**-0.5
            for index, fan_in in enumerate((column_count, *HIDDEN_WIDTHS[:-1]))
        ]
        weights.append(torch.zeros(len(output_bias), widths[-1]))
        biases = [*map(torch.zeros, HIDDEN_WIDTHS), output_bias]
        return cls(frequencies, phases, gains, weights, biases)

    @classmethod
    def from_parameters(cls, parameters: Sequence[Tensor]) -> Perceptron:
        """The inverse of `list_parameters`."""
        frequencies, phases, input_gains, *layers = parameters
        layer_count = len(layers) // 2
        return cls(frequencies, phases, input_gains, layers[:layer_count], layers[layer_count:])

    def list_parameters(self) -> list[Tensor]:
        return [self.frequencies, self.phases, self.input_gains, *self.weights, *self.biases]

    def forward(self, inputs: Tensor, dropout_masks: Sequence[Tensor] = ()) -> Tensor:
        """Return (row, output). Training gives a mask for each hidden layer."""
        numbers = inputs[:, : len(self.frequencies), None]
        periodic = torch.addcmul(self.phases, numbers, self.frequencies).cos().flatten(1)
        weights = [self.weights[0] * self.input_gains, *self.weights[1:]]
        hidden = torch.cat([inputs, periodic], 1)
        for index, (weight, bias) in enumerate(zip(weights[:-1], self.biases, strict=False)):
            hidden = silu(linear(hidden, weight, bias))
            if dropout_masks:
                hidden = hidden * dropout_masks[index]
        return linear(hidden, weights[-1], self.biases[-1])
