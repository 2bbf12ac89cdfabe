"""The student's forward pass, in NumPy.

Saved compact models depend on this computation, so it must never change. `onnx/network.py`
expresses the same steps as ONNX nodes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tabgrow.distillation.input_encoding import Floats, InputEncoder

MAX_BLOCK_ELEMENTS = 2**18  # so that the encoded inputs of a block of rows fit in the CPU cache
MIN_BLOCK_ROWS = 64


class Layer(NamedTuple):
    weight: Floats  # (input, output)
    bias: Floats  # (output,)


@dataclass(frozen=True, eq=False)
class Network:
    """A multilayer perceptron: one ReLU layer, residual ReLU layers, and a linear output layer."""

    encoder: InputEncoder
    embeddings: Floats  # (embedding index, embedding dimension)
    layers: list[Layer]

    def forward(self, x: Floats) -> Floats:
        """Map `x` (row, feature) to raw outputs (row, output), whose meaning is in `heads.py`."""
        block_rows = max(MIN_BLOCK_ROWS, MAX_BLOCK_ELEMENTS // len(self.layers[0].weight))
        if len(x) <= block_rows:
            return self._forward_block(x).T
        starts = range(0, len(x), block_rows)
        return np.hstack([self._forward_block(x[start : start + block_rows]) for start in starts]).T

    @cached_property
    def _input_weights(self) -> list[Floats]:
        """The first layer's weights for the dense inputs, and those for the embeddings."""
        piecewise = self.encoder.piecewise
        dense_count = len(piecewise.source_indices) + len(piecewise.indicator_indices)
        return np.split(self.layers[0].weight, [dense_count])

    def _forward_block(self, x: Floats) -> Floats:
        """Return an array (output, row). With rows last, NumPy's inner loops are the long ones."""
        input_layer, *residual_layers, output_layer = self.layers
        dense_weight, embedding_weight = self._input_weights
        zeros = np.zeros(len(x), np.float32)  # `maximum` is three times slower with a scalar
        hidden = dense_weight.T @ self.encoder.encode_numeric(x)
        if len(embedding_weight):
            indices = self.encoder.categorical.compute_embedding_indices(x)
            embedded = self.embeddings.take(indices, axis=0).reshape(len(x), len(embedding_weight))
            hidden += embedding_weight.T @ embedded.T
        hidden += input_layer.bias[:, None]
        np.maximum(hidden, zeros, out=hidden)
        for weight, bias in residual_layers:
            residual = weight.T @ hidden
            residual += bias[:, None]
            hidden += np.maximum(residual, zeros, out=residual)
        return output_layer.weight.T @ hidden + output_layer.bias[:, None]
