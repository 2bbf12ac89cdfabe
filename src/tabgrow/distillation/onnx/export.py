"""Build a student's ONNX model, and write it if it passes the parity check."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tabgrow.data.column_types import CategoryColumn, Column, NumberColumn
from tabgrow.data.names import format_names
from tabgrow.distillation.student import Student
from tabgrow.utils.atomic import check_output, write_atomically
from tabgrow.utils.extras import require_extra

with require_extra("onnx"):
    from onnx import ModelProto, TensorProto, helper

    from tabgrow.distillation.onnx.builder import GraphBuilder, declare_tensor
    from tabgrow.distillation.onnx.features import add_features
    from tabgrow.distillation.onnx.heads import OUTPUT_NAMES, OnnxHead, make_onnx_head
    from tabgrow.distillation.onnx.network import add_network
    from tabgrow.distillation.onnx.parity import measure_parity_error

MAX_PARITY_ERROR = 1e-4


def check_exportable(path: Path, columns: Iterable[Column]) -> None:
    """Raise an error if `path` cannot be written, or if ONNX cannot express a used column."""
    check_output(path)
    unsupported = [
        f"{format_names([column.name])} ({reason})"
        for column in columns
        if column.feature_count and (reason := _find_unsupported_reason(column))
    ]
    if unsupported:
        raise ValueError(
            f"ONNX cannot express the columns {', '.join(unsupported)}. `drop` or `rename` them in "
            "the full model, or deploy the compact model without ONNX, as `tabgrow serve` does."
        )


def write_onnx_file(
    path: Path, student: Student, quantiles: Sequence[float], permissions: int | None
) -> None:
    """`quantiles` are the levels that a regressor's file predicts."""
    check_exportable(path, student.schema.columns)
    head = make_onnx_head(student.head, quantiles)
    content = _build_onnx_model(student, head).SerializeToString()
    error = measure_parity_error(content, student, head)
    if not error <= MAX_PARITY_ERROR:  # also true for NaN
        raise ValueError(
            f"The ONNX model differs from the compact model by {error:.2g}, which exceeds the "
            f"tolerance of {MAX_PARITY_ERROR}, so {path} was not written. Deploy the compact model "
            "without ONNX, as `tabgrow serve` does."
        )
    with write_atomically(path, permissions) as file:
        file.write(content)


def _find_unsupported_reason(column: Column) -> str | None:
    if column.role == "text" or column.text_encoder:
        return "it is encoded as text"
    if column.is_hashed:
        return "its entities are hashed"
    if isinstance(column, NumberColumn) and column.offset:
        return "its integers exceed the precision of a double"
    if column.name in ("", *OUTPUT_NAMES):
        return "its name is empty or reserved for an output"
    return None


def _build_onnx_model(student: Student, head: OnnxHead[Any]) -> ModelProto:
    columns = [column for column in student.schema.columns if column.feature_count]
    graph = GraphBuilder(column.name for column in columns)
    raw_outputs = add_network(graph, student.network, add_features(graph, student.schema))
    outputs = head.add_outputs(graph, graph.add_node("Cast", raw_outputs, to=TensorProto.DOUBLE))
    inputs = [declare_tensor(column.name, _get_input_type(column)) for column in columns]
    model = graph.make_model(inputs, outputs)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in head.metadata.items()})
    return model


def _get_input_type(column: Column) -> int:
    return TensorProto.STRING if isinstance(column, CategoryColumn) else TensorProto.DOUBLE
