"""Compare a serialized ONNX model with its student, giving both the same raw inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

# ONNX Runtime is not used: its telemetry is on by default, and starts when it is imported.
from onnx.reference import ReferenceEvaluator

from tabgrow.data.column_types import CategoryColumn, Column, DateColumn, NumberColumn
from tabgrow.data.frame import Frame
from tabgrow.data.parsing.dates import SECONDS_PER_DAY
from tabgrow.data.schema import Features, Schema
from tabgrow.distillation.onnx.features import compute_unit_conversion
from tabgrow.distillation.onnx.heads import OnnxHead
from tabgrow.distillation.raw_values import generate_variants
from tabgrow.distillation.student import Student

type Inputs = dict[str, NDArray[Any]]  # by column name, each of shape (row,)

MIN_CHECKED_ROWS = 1200
VARIANT_ROW_COUNT = MIN_CHECKED_ROWS // 4
MISSING_FRACTION = 0.1
OUTLIER_FRACTION = 0.1
UNSEEN_LEVEL = "\ue001"  # a private-use character


def measure_parity_error(content: bytes, student: Student, head: OnnxHead[Any]) -> float:
    """Return the largest error of the ONNX model `content`, as `head` measures it."""
    inputs = _generate_inputs(student)
    expected = student.predict(_encode_inputs(student.schema, inputs))
    with np.errstate(all="ignore"):  # the graph divides by zero and casts NaN, then masks both
        outputs = ReferenceEvaluator(content).run(None, inputs)
    return head.measure_max_error([np.asarray(output) for output in outputs], expected)


def _encode_inputs(schema: Schema, inputs: Inputs) -> Features:
    table = dict(inputs)
    for column in schema.columns:
        if column.feature_count and isinstance(column, DateColumn):
            table[column.name] = inputs[column.name].astype("datetime64[s]")
    column_indices = {name: index for index, name in enumerate(table)}
    columns = [_accept_onnx_inputs(column) for column in schema.columns]
    return replace(schema, columns=columns).encode(Frame(table), column_indices)


def _accept_onnx_inputs(column: Column) -> Column:
    """The inputs are unitless numbers and times in UTC, and include unseen ordered levels."""
    match column:
        case NumberColumn():
            return replace(column, accept_unitless=True, decimal_separator="", accept_unknown=True)
        case DateColumn():
            return replace(column, has_time_zone=None, date_order="", accept_unknown=True)
        case CategoryColumn():
            return replace(column, accept_unknown=True)
    return column


def _generate_inputs(student: Student) -> Inputs:
    """Return rows with every training string, missing values, unseen levels and outliers."""
    schema = student.schema
    rng = np.random.default_rng(0)
    unscaled_samples = student.background_samples * np.array(schema.scales) + schema.origins
    string_counts = [
        len(column.categories) + len(column.raw_values)
        for column in schema.columns
        if isinstance(column, CategoryColumn)
    ]
    row_count = MIN_CHECKED_ROWS + max(string_counts, default=0)
    inputs = {}
    for index, column in enumerate(schema.columns):
        if not column.feature_count:
            continue
        if isinstance(column, CategoryColumn):
            inputs[column.name] = _generate_strings(column, row_count, rng)
        else:
            samples = unscaled_samples[:, schema.source_indices == index][:, 0]
            inputs[column.name] = _generate_numbers(column, samples, row_count, rng)
    return inputs


def _generate_strings(column: CategoryColumn, row_count: int, rng: Generator) -> NDArray[Any]:
    training_values = np.array([*column.categories, *column.raw_values, "", UNSEEN_LEVEL], object)
    variants = rng.choice(np.array(generate_variants(column.categories), object), VARIANT_ROW_COUNT)
    repeated = np.resize(training_values, row_count - len(variants))
    return rng.permutation(np.concatenate([repeated, variants]))


def _generate_numbers(
    column: Column, samples: NDArray[np.float64], row_count: int, rng: Generator
) -> NDArray[np.float64]:
    """Return inputs of a number or date column. `samples` are values of its first feature."""
    is_missing = rng.random(row_count) < MISSING_FRACTION
    is_outlier = rng.random(row_count) < OUTLIER_FRACTION
    values = rng.choice(samples, row_count)
    if isinstance(column, DateColumn):
        days = values if column.parts[0] == "days" else np.zeros(row_count)
        days = days + is_outlier * rng.normal(0, 2000, row_count)
        values = (days * SECONDS_PER_DAY).round()
    else:
        assert isinstance(column, NumberColumn)
        offset, factor = compute_unit_conversion(column)
        values = values * np.where(is_outlier, rng.normal(0, 3, row_count), 1)
        values = (values - offset) / factor
    return np.where(is_missing, np.nan, values)
