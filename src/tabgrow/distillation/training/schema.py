"""Build the student's schema, which omits the levels and terms that few training rows have."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.column_types import (
    CategoricalColumn,
    CategoryColumn,
    Column,
    ContinuousColumn,
    HashedCategoryColumn,
    TextColumn,
)
from tabgrow.data.encoding import encode_columns
from tabgrow.data.parsing.strings import sum_weights_by_value, to_float_array
from tabgrow.data.schema import Schema
from tabgrow.data.text.encoder import TextEncoder
from tabgrow.data.text.ngrams import drop_rare_terms, to_bags
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.raw_values import encode_values, generate_variants
from tabgrow.distillation.training.tasks import DistillationTask
from tabgrow.training.model import Model
from tabgrow.utils.diagnostics import handle_warnings

# Limits per column, which keep the file small.
MAX_LEVELS = 4096
MAX_TERM_BUCKETS = 8192


def select_used_columns(model: Model) -> TrainingData:
    """Return the training data of the model's features, with known levels in canonical form."""
    stored_columns = []
    for name, column in model.columns.items():
        if not column.feature_count:
            continue
        stored = model.data.columns[name]
        if stored.has_strings and isinstance(column, CategoryColumn):
            codes = encode_columns([replace(column, encoder=None)], model.data)[:, 0]
            indices = pa.array(np.where(codes >= 0, codes, np.nan), from_pandas=True)
            levels = pa.array(column.categories, pa.large_string()).take(indices.cast(pa.int64()))
            stored = replace(stored, values=pc.coalesce(levels, stored.values))
        stored_columns.append(stored)
    return model.data.select_columns([]).replace_columns(stored_columns)


def build_student_schema(
    model: Model, data: TrainingData, task: DistillationTask[Any], min_count: int
) -> Schema:
    """Return one schema for the columns of all stages. `data` is from `select_used_columns`."""
    column_filter = _RareValueFilter(data, task, min_count)
    teacher_schemas = {name: schema for schema in model.schemas for name in schema.names}
    columns: list[Column] = []
    origins: list[float] = []
    scales: list[float] = []
    for name, column in model.columns.items():
        if not column.feature_count:
            columns.append(column)
            continue
        student_column = column_filter.remove_rare_values(column)
        columns.append(student_column)
        if isinstance(column, ContinuousColumn):
            column_origins, column_scales = _copy_scaling(column, teacher_schemas[name], data)
            origins += column_origins
            scales += column_scales
        else:
            origins += [0.0] * student_column.feature_count
            scales += [1.0] * student_column.feature_count
    return Schema(columns, origins, scales, list(range(len(columns))))


def average_text_folds(schema: Schema) -> Schema:
    """Return `schema` with text encoders that cannot recognize their training texts."""
    columns = [
        replace(column, encoder=column.encoder.average_folds())
        if isinstance(column, CategoryColumn | TextColumn) and column.encoder
        else column
        for column in schema.columns
    ]
    return replace(schema, columns=columns)


def find_removed_levels(column: CategoricalColumn, values: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the `values` that are neither missing nor a level of `column`."""
    is_retained = pc.is_in(values, pa.array(column.categories, values.type))
    return np.asarray(pc.and_not(values.is_valid(), is_retained))


def mask_ordered_levels(rows: TrainingData, schema: Schema) -> TrainingData:
    """Replace the ordered levels that are not in `schema` with missing values.

    The student encodes them as missing. Unless the teacher does too, the student learns to predict
    for every missing value what the teacher predicts for those levels.
    """
    masked_columns = []
    for column in schema.columns:
        if isinstance(column, CategoryColumn) and column.is_ordered:
            values = rows[column.name]
            values = pc.if_else(find_removed_levels(column, values), None, values)
            masked_columns.append(replace(rows.columns[column.name], values=values))
    return rows.replace_columns(masked_columns)


def extract_frequent_terms(column: Column, rows: TrainingData, min_count: int) -> pa.Array:
    """Return a bag of terms for each row of a column with a text encoder, without rare terms."""
    bags = rows[column.name]
    if column.role != "text":  # a category stores strings
        encoded = bags.dictionary_encode()
        bags = to_bags(encoded.dictionary).take(encoded.indices)
    return drop_rare_terms(bags, min_count)


def _copy_scaling(
    column: ContinuousColumn, teacher_schema: Schema, data: TrainingData
) -> tuple[list[float], list[float]]:
    """Return the teacher's origins and scales for the features of `column`."""
    is_selected = teacher_schema.source_indices == teacher_schema.names.index(column.name)
    origins = np.array(teacher_schema.origins, np.float64)[is_selected]
    scales = np.array(teacher_schema.scales, np.float64)[is_selected]
    if column.knots:  # the student omits these, as they are values of single rows
        origins[0] = np.nanmedian(to_float_array(data[column.name]))
        scales[0] = 1
    return origins.tolist(), scales.tolist()


class _RareValueFilter:
    """Converts a column of the teacher to one of the student."""

    def __init__(self, data: TrainingData, task: DistillationTask[Any], min_count: int) -> None:
        self.data = data
        self.labelled_data = data.take(data.is_labelled)
        self.task = task
        self.min_count = min_count

    def remove_rare_values(self, column: Column) -> Column:
        match column:
            case ContinuousColumn():
                reduced = column.remove_training_values()
                return _accept_training_values(reduced, column.missing_tokens)
            case HashedCategoryColumn():
                return replace(column, categories=self._select_frequent_levels(column))
            case CategoryColumn():
                return self._reduce_category(column)
            case TextColumn():
                return replace(column, encoder=self._refit_text_encoder(column))
        raise ValueError(
            f"Column {column.name!r} has the text encoding of tabgrow 0.1.0, which `compact` does "
            "not support. Fit the model again first."
        )

    def _reduce_category(self, column: CategoryColumn) -> Column:
        reduced = replace(
            column,
            categories=self._select_frequent_levels(column),
            encoder=self._refit_text_encoder(column),
            raw_values=[],
        )
        reduced = replace(reduced, raw_values=_select_raw_values(column, reduced))
        return _accept_training_values(reduced, column.categories + column.raw_values)

    def _select_frequent_levels(self, column: CategoricalColumn) -> list[str]:
        """Return up to `MAX_LEVELS` levels of at least `min_count` rows, in the column's order."""
        levels, counts = sum_weights_by_value(self.data[column.name])
        top_indices = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
        retained_indices = top_indices[counts[top_indices] >= self.min_count]
        retained = set(levels.take(retained_indices).to_pylist())
        return [level for level in column.categories if level in retained]

    def _refit_text_encoder(self, column: CategoryColumn | TextColumn) -> TextEncoder | None:
        if not column.encoder:
            return None
        is_supervised = self.labelled_data.has_value([column.name]).any()
        rows = self.labelled_data if is_supervised else self.data
        labels = self.task.encode_labels(rows.y) if is_supervised else None
        bags = extract_frequent_terms(column, rows, self.min_count)
        return TextEncoder.fit(bags, rows.weight, labels, max_buckets=MAX_TERM_BUCKETS)


def _select_raw_values(original: CategoryColumn, reduced: CategoryColumn) -> list[str]:
    """Return the training strings that `reduced` maps to one of its levels or to a missing value.

    A removed level can be among them, as `reduced` reads "yES" as "Yes". It is omitted if
    `generate_variants` restores it.
    """
    retained = set(reduced.categories)
    values = [value for value in original.categories + original.raw_values if value not in retained]
    removed_codes = {
        code for code, level in enumerate(original.categories) if level not in retained
    }
    original_codes = encode_values(original, values)
    removed = {value for value, code in original_codes.items() if code in removed_codes}
    omitted = removed.intersection(generate_variants(retained)) if removed else set()
    return sorted(encode_values(reduced, values).keys() - omitted)


def _accept_training_values(column: ContinuousColumn | CategoryColumn, values: list[str]) -> Column:
    """Set `accept_unknown` if encoding `values` would cause a warning or an error."""
    if not values:
        return column
    problems: list[Exception] = []
    try:
        with handle_warnings(problems.append):
            column.remove_text_features().encode_strings(pa.array(values, pa.large_string()))
    except ValueError as error:
        problems.append(error)
    return replace(column, accept_unknown=bool(problems))
