"""The ONNX equivalent of `Network.forward` and its input encoder."""

import numpy as np
from onnx import TensorProto

from tabgrow.distillation.input_encoding import (
    FIRST_LEVEL_INDEX,
    MAX_INTERACTION_MAGNITUDE,
    MISSING_INDEX,
    UNSEEN_INDEX,
    CategoricalFeatures,
    NumericFeatures,
    PiecewiseLinearEncoding,
)
from tabgrow.distillation.network import Layer, Network
from tabgrow.distillation.onnx.builder import GraphBuilder

ZERO = np.float32(0)
ONE = np.float32(1)


def add_network(graph: GraphBuilder, network: Network, x: str) -> str:
    """Map the features `x` (row, feature) to the raw float32 outputs (row, output)."""
    numeric, piecewise, categorical = network.encoder
    inputs = []
    if len(numeric.feature_indices):
        inputs += _add_piecewise_encoding(graph, piecewise, _add_numeric_values(graph, numeric, x))
    if len(categorical.feature_indices):
        indices = _add_embedding_indices(graph, categorical, x)
        embedded = graph.add_node("Gather", network.embeddings, indices)
        inputs.append(graph.add_node("Flatten", embedded))

    input_layer, *residual_layers, output_layer = network.layers
    hidden = _add_relu_layer(graph, input_layer, graph.concatenate_columns(inputs))
    for layer in residual_layers:
        hidden = graph.add_node("Add", hidden, _add_relu_layer(graph, layer, hidden))
    return graph.add_node("Gemm", hidden, output_layer.weight, output_layer.bias)


def _add_relu_layer(graph: GraphBuilder, layer: Layer, inputs: str) -> str:
    return graph.add_node("Relu", graph.add_node("Gemm", inputs, layer.weight, layer.bias))


def _add_numeric_values(graph: GraphBuilder, numeric: NumericFeatures, x: str) -> str:
    values = graph.select_columns(x, numeric.feature_indices)
    if not len(numeric.pair_indices):
        return values
    left, right = (graph.select_columns(x, indices) for indices in numeric.pair_indices.T)
    denominators = graph.add_node("Where", graph.add_node("LessOrEqual", right, ZERO), ZERO, right)
    ratios = graph.add_node("Div", left, denominators)
    differences = graph.add_node("Sub", left, right)
    interactions = graph.add_node("Where", numeric.is_ratio, ratios, differences)
    limit = np.float32(MAX_INTERACTION_MAGNITUDE)
    return graph.concatenate_columns([values, graph.clip_values(interactions, -limit, limit)])


def _add_piecewise_encoding(
    graph: GraphBuilder, piecewise: PiecewiseLinearEncoding, values: str
) -> list[str]:
    """Return the bins (row, bin) and the missing-value indicators (row, indicator)."""
    is_missing = graph.add_node("IsNaN", values)
    imputed = graph.add_node("Where", is_missing, piecewise.fill_values, values)
    bins = graph.select_columns(imputed, piecewise.source_indices)
    bins = graph.add_node("Sub", bins, piecewise.lower_edges)
    bins = graph.add_node("Mul", bins, 1 / (piecewise.upper_edges - piecewise.lower_edges))
    bins = graph.add_node("Clip", bins, ZERO, ONE)
    indicators = graph.add_node("Cast", is_missing, to=TensorProto.FLOAT)
    return [bins, graph.select_columns(indicators, piecewise.indicator_indices)]


def _add_embedding_indices(graph: GraphBuilder, categorical: CategoricalFeatures, x: str) -> str:
    codes = graph.select_columns(x, categorical.feature_indices)
    indices = graph.add_node("Max", codes, np.float32(UNSEEN_INDEX - FIRST_LEVEL_INDEX))
    indices = graph.add_node("Add", indices, np.float32(FIRST_LEVEL_INDEX))
    is_missing = graph.add_node("IsNaN", codes)
    indices = graph.add_node("Where", is_missing, np.float32(MISSING_INDEX), indices)
    indices = graph.add_node("Cast", indices, to=TensorProto.INT64)
    return graph.add_node("Add", indices, categorical.offsets)
