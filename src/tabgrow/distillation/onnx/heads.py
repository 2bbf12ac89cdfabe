"""The ONNX equivalent of each head: from the network's raw outputs to the graph's outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

from tabgrow.data.quantiles import locate_quantile_levels
from tabgrow.data.targets import LINEAR_RANGE
from tabgrow.distillation.heads import QUANTILE_COUNT, ClassificationHead, Head, RegressionHead
from tabgrow.distillation.onnx.builder import GraphBuilder, declare_tensor
from tabgrow.tasks.predictions import ClassPrediction, QuantilePrediction, interpolate_quantiles

type Doubles = NDArray[np.float64]

PREDICTION_OUTPUT = "prediction"
PROBABILITIES_OUTPUT = "probabilities"
QUANTILES_OUTPUT = "quantiles"
OUTPUT_NAMES = (PREDICTION_OUTPUT, PROBABILITIES_OUTPUT, QUANTILES_OUTPUT)
MAX_EXPONENT = 80.0  # as in `RegressionTarget.decode`


class OnnxHead[P](Protocol):
    @property
    def metadata(self) -> dict[str, list[Any]]:
        """The meaning of each column of the graph's second output."""

    def add_outputs(self, graph: GraphBuilder, raw_outputs: str) -> list[ValueInfoProto]:
        """Add the graph's two outputs, and return their declarations. `raw_outputs` is float64."""

    def measure_max_error(self, outputs: Sequence[NDArray[Any]], expected: P) -> float:
        """Return the largest scale-free difference between the graph's `outputs` and `expected`."""


class OnnxClassificationHead(NamedTuple):
    head: ClassificationHead

    @property
    def labels(self) -> NDArray[Any]:
        """The classes as int64, float64 or bool if all have that type, and otherwise as strings."""
        classes = self.head.target.classes
        labels = classes.tolist()
        has_one_type = len({type(label) for label in labels}) == 1
        is_temporal = classes.dtype.kind in "mM"  # `tolist` can convert these to integers
        if has_one_type and not is_temporal and np.array(labels).dtype.kind in "bif":
            return np.array(labels)
        return np.array([str(label) for label in classes], object)

    @property
    def metadata(self) -> dict[str, list[Any]]:
        return {"classes": self.labels.tolist()}

    def add_outputs(self, graph: GraphBuilder, raw_outputs: str) -> list[ValueInfoProto]:
        labels = self.labels
        proba = graph.add_node("Softmax", raw_outputs, name=PROBABILITIES_OUTPUT)
        class_indices = graph.add_node("ArgMax", proba, axis=1, keepdims=0)
        graph.add_node("Gather", labels, class_indices, name=PREDICTION_OUTPUT)
        return [
            declare_tensor(PREDICTION_OUTPUT, helper.np_dtype_to_tensor_dtype(labels.dtype)),
            declare_tensor(PROBABILITIES_OUTPUT, TensorProto.DOUBLE, len(labels)),
        ]

    def measure_max_error(
        self, outputs: Sequence[NDArray[Any]], expected: ClassPrediction[Doubles]
    ) -> float:
        _, proba = outputs
        return float(np.abs(proba - expected.proba).max())


class OnnxRegressionHead(NamedTuple):
    head: RegressionHead
    levels: Sequence[float]  # of the exported quantiles

    @property
    def metadata(self) -> dict[str, list[Any]]:
        return {"quantiles": [float(level) for level in self.levels]}

    def add_outputs(self, graph: GraphBuilder, raw_outputs: str) -> list[ValueInfoProto]:
        lower_indices, fractions = locate_quantile_levels(self.levels, QUANTILE_COUNT)
        mean = graph.multiply_scalar(graph.select_columns(raw_outputs, [0]), self.head.scale)
        mean = self._clip_to_bounds(graph, graph.add_scalar(mean, self.head.center))
        graph.add_node("Squeeze", mean, [1], name=PREDICTION_OUTPUT)

        encoded = _add_interpolated_quantiles(graph, raw_outputs, lower_indices, fractions)
        quantiles = self._clip_predictions(graph, self._decode_values(graph, encoded), mean)
        graph.add_node("Identity", quantiles, name=QUANTILES_OUTPUT)
        return [
            declare_tensor(PREDICTION_OUTPUT, TensorProto.DOUBLE),
            declare_tensor(QUANTILES_OUTPUT, TensorProto.DOUBLE, len(lower_indices)),
        ]

    def measure_max_error(
        self, outputs: Sequence[NDArray[Any]], expected: QuantilePrediction[Doubles]
    ) -> float:
        """An error is relative to the target's scale plus the value's distance from the median."""
        target = self.head.target
        expected_quantiles = interpolate_quantiles(expected, self.levels, target)
        expected_values = np.column_stack([expected.mean, expected_quantiles])
        scales = np.abs(expected_values - target.median) + max(target.scale, self.head.scale)
        return float((np.abs(np.column_stack(outputs) - expected_values) / scales).max())

    def _decode_values(self, graph: GraphBuilder, encoded: str) -> str:
        """The equivalent of `RegressionTarget.decode`, with `2 sinh(z) = exp(z) - 1 / exp(z)`."""
        target = self.head.target
        exponents = graph.add_node("Div", encoded, LINEAR_RANGE)
        powers = graph.add_node("Exp", graph.clip_values(exponents, -MAX_EXPONENT, MAX_EXPONENT))
        twice_sinh = graph.add_node("Sub", powers, graph.add_node("Div", 1.0, powers))
        return graph.add_scalar(graph.multiply_scalar(twice_sinh, target.scale / 2), target.median)

    def _clip_predictions(self, graph: GraphBuilder, values: str, mean: str) -> str:
        """The equivalent of `RegressionTarget.clip_predictions`."""
        target = self.head.target
        lower_margin, upper_margin = target.extrapolation_margins
        lower = graph.add_node("Sub", graph.add_node("Min", mean, target.min_label), lower_margin)
        upper = graph.add_node("Add", graph.add_node("Max", mean, target.max_label), upper_margin)
        return self._clip_to_bounds(graph, graph.clip_values(values, lower, upper))

    def _clip_to_bounds(self, graph: GraphBuilder, values: str) -> str:
        lower, upper = self.head.target.clip_to_bounds(np.array([-np.inf, np.inf]))
        return graph.clip_values(values, lower, upper)


def make_onnx_head(head: Head, quantile_levels: Sequence[float]) -> OnnxHead[Any]:
    if isinstance(head, RegressionHead):
        return OnnxRegressionHead(head, quantile_levels)
    return OnnxClassificationHead(head)


def _add_interpolated_quantiles(
    graph: GraphBuilder, raw_outputs: str, lower_indices: NDArray[np.int64], fractions: Doubles
) -> str:
    """Return the quantiles at the exported levels, on the scale of `target.encode`."""
    lowest_quantile = graph.select_columns(raw_outputs, [1])
    signed_increments = graph.select_columns(raw_outputs, range(2, QUANTILE_COUNT + 1))
    increments = [lowest_quantile, graph.add_node("Abs", signed_increments)]
    quantiles = graph.add_node("CumSum", graph.concatenate_columns(increments), 1)
    lower = graph.select_columns(quantiles, lower_indices)
    upper = graph.select_columns(quantiles, lower_indices + 1)
    offsets = graph.add_node("Mul", graph.add_node("Sub", upper, lower), fractions)
    return graph.add_node("Add", lower, offsets)
