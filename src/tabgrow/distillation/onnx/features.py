"""The ONNX equivalent of `Schema.encode`: from raw inputs to scaled features."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from onnx import TensorProto

from tabgrow.data.column_types import (
    UNKNOWN_CATEGORY_CODE,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
)
from tabgrow.data.scaling import MAX_FEATURE_MAGNITUDE
from tabgrow.data.schema import Schema
from tabgrow.distillation.onnx.builder import GraphBuilder
from tabgrow.distillation.onnx.dates import add_date_parts
from tabgrow.distillation.raw_values import encode_values, generate_variants

MISSING_CODE = -2  # represents NaN among integer codes


def add_features(graph: GraphBuilder, schema: Schema) -> str:
    """Return a float32 tensor of shape (row, feature). Each input has the name of its column."""
    columns = (schema.columns[index] for index in schema.order)
    features = [
        graph.add_node("Unsqueeze", feature, [1])
        for column in columns
        if column.feature_count
        for feature in _add_column_features(graph, column)
    ]
    centered = graph.add_node("Sub", graph.concatenate_columns(features), np.array(schema.origins))
    scaled = graph.add_node("Div", centered, np.array(schema.scales))
    clipped = graph.clip_values(scaled, -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
    return graph.add_node("Cast", clipped, to=TensorProto.FLOAT)


def compute_unit_conversion(column: NumberColumn) -> tuple[float, float]:
    """Return the offset and the factor that map a number in the column's unit to its feature."""
    unitless = replace(column, accept_unitless=True)
    zero, one = unitless.encode_strings(pa.array(["0.0", "1.0"]), "point")[:, 0]
    return float(zero), float(one - zero)


def _add_column_features(graph: GraphBuilder, column: Column) -> list[str]:
    """Return the unscaled features of `column`, each a float64 tensor of shape (row,)."""
    if isinstance(column, NumberColumn):
        return [_add_number(graph, column)]
    if isinstance(column, DateColumn):
        parts = add_date_parts(graph, column.name)
        return [parts[name] for name in column.parts]
    assert isinstance(column, CategoryColumn)  # `check_exportable` rejects the other types
    return [_add_category_code(graph, column)]


def _add_number(graph: GraphBuilder, column: NumberColumn) -> str:
    if column.accepts_raw_numbers:
        return column.name
    offset, factor = compute_unit_conversion(column)
    return graph.add_scalar(graph.multiply_scalar(column.name, factor), offset)


def _add_category_code(graph: GraphBuilder, column: CategoryColumn) -> str:
    """Map each training string, and its common variants, to the code that Python gives it."""
    strings = sorted({*column.raw_values, *generate_variants(column.categories)})
    code_of = {
        string: MISSING_CODE if np.isnan(code) else int(code)
        for string, code in encode_values(column, strings).items()
    }
    codes = graph.add_node(
        "LabelEncoder",
        column.name,
        domain="ai.onnx.ml",
        keys_strings=list(code_of),
        values_int64s=list(code_of.values()),
        default_int64=MISSING_CODE if column.is_ordered else int(UNKNOWN_CATEGORY_CODE),
    )
    is_missing = graph.add_node("Equal", codes, MISSING_CODE)
    return graph.add_node("Where", is_missing, np.nan, graph.add_node("CastLike", codes, 0.0))
