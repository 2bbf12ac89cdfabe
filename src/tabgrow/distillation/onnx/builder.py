"""Build an ONNX graph from expressions, in which each tensor is identified by its name."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tabgrow import __version__

# The versions that ONNX Runtime 1.14 and later support.
OPSET_VERSIONS = {"": 18, "ai.onnx.ml": 3}
IR_VERSION = 8


class GraphBuilder:
    """Each method but `make_model` appends nodes, and returns the name of their result."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        # Generated names have more leading underscores than any input, so they cannot collide.
        underscore_count = max(len(name) - len(name.lstrip("_")) for name in input_names)
        self.prefix = "_" * (underscore_count + 1)

    def add_node(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """An input that is a string names a tensor, and any other becomes a constant."""
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        name = name or f"{self.prefix}{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [name], **attributes))
        return name

    def select_columns(self, matrix: str, column_indices: Any) -> str:
        return self.add_node("Gather", matrix, np.asarray(column_indices, np.int64), axis=1)

    def concatenate_columns(self, matrices: Sequence[str]) -> str:
        return self.add_node("Concat", *matrices, axis=1)

    def add_scalar(self, values: str, addend: float) -> str:
        return self.add_node("Add", values, float(addend))

    def multiply_scalar(self, values: str, factor: float) -> str:
        return self.add_node("Mul", values, float(factor))

    def compute_quotient(self, values: str, divisor: float) -> str:
        """The equivalent of `values // divisor`."""
        return self.add_node("Floor", self.add_node("Div", values, float(divisor)))

    def compute_remainder(self, values: str, divisor: float) -> str:
        """The equivalent of `values % divisor`."""
        quotient = self.compute_quotient(values, divisor)
        return self.add_node("Sub", values, self.multiply_scalar(quotient, divisor))

    def clip_values(self, values: str, lower: Any, upper: Any) -> str:
        """Clip `values` and preserve NaN, for which the `Clip` operator's result is undefined."""
        values = self.add_node("Where", self.add_node("Less", values, lower), lower, values)
        return self.add_node("Where", self.add_node("Greater", values, upper), upper, values)

    def make_model(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> ModelProto:
        return helper.make_model(
            helper.make_graph(self.nodes, "tabgrow", inputs, outputs, self.constants),
            opset_imports=[helper.make_opsetid(*item) for item in OPSET_VERSIONS.items()],
            ir_version=IR_VERSION,
            producer_name="tabgrow",
            producer_version=__version__,
        )

    def _add_constant(self, value: Any) -> str:
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def declare_tensor(name: str, element_type: int, *row_shape: int) -> ValueInfoProto:
    """Declare a graph input or output of shape (rows, *row_shape)."""
    return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])
