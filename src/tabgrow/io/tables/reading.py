"""Read a table file of any format into the frames and labels that the estimators accept."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.column_types import Column, DeclaredColumn, IdColumn
from tabgrow.data.frame import Frame
from tabgrow.data.labels import NamedLabels
from tabgrow.data.names import format_names, match_names, require_columns
from tabgrow.data.parsing.conversion import check_flat, to_strings
from tabgrow.data.targets import ClassificationTarget, Target
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.regional_formats import FormatResolver
from tabgrow.io.tables.sources import TableSource, concatenate_blocks, open_table
from tabgrow.io.tables.target_column import (
    ClassLabelParser,
    LabelParser,
    NumericLabelParser,
    TaskName,
    cast_plain_numbers,
    infer_task,
)
from tabgrow.io.tables.total_rows import drop_total_rows


class LabelledTable(NamedTuple):
    frame: Frame
    labels: NamedLabels
    task: TaskName


def read_labelled_table(
    path: Path,
    target: str,
    options: FileOptions,
    task: TaskName | None = None,
    known_columns: Mapping[str, Column] | None = None,
) -> LabelledTable:
    """Return the rows that have a label in the column `target`, for fitting a new model.

    `task` is inferred from the labels by default. `known_columns` have user-specified roles.
    """
    table, source = _load_table(path, [target], target, options)
    (target_index,) = require_columns([target], table.column_names)
    column = table[target_index].combine_chunks()
    check_flat(column.type, target)
    task = task or infer_task(column)
    parser: LabelParser = NumericLabelParser()
    if task == "classification":
        parser = ClassLabelParser(source.is_untyped, keep_missing_tokens=options.all_rows)
    is_missing = parser.find_missing_labels(column)
    if is_missing.all():
        raise ValueError(f"Column {target!r} of {path} has no labels.")
    if is_missing.any():
        table = table.filter(~is_missing)
    frame, labels = _split_target(table, target_index, parser, known_columns or {}, source, options)
    if is_missing.any():
        _warn_of_missing_labels(target, column, is_missing)
    return LabelledTable(frame, labels, task)


def read_table_for_model(
    path: Path,
    known_columns: Mapping[str, Column],
    target: Target,
    target_name: str | None,
    options: FileOptions,
) -> tuple[Frame, NamedLabels | None]:
    """Return all rows and their labels, for a model with `known_columns` and `target`.

    The labels are those of the column `target_name`, or else of the model's target if the file has
    that column.
    """
    label_name = target_name or target.name or ""
    table, source = _load_table(path, _list_expected_names(known_columns), label_name, options)
    names = table.column_names
    if options.header is False and source.is_untyped:
        _check_positional_columns(path, known_columns, names)
    if target_name:
        require_columns([target_name], names)
    (target_index,) = match_names([label_name], names)
    if target_index is None:
        return _parse_table(table, known_columns, source, options), None
    parser: LabelParser = NumericLabelParser()
    if isinstance(target, ClassificationTarget):
        parser = ClassLabelParser(source.is_untyped, known_classes=target.classes.tolist())
    return _split_target(table, target_index, parser, known_columns, source, options)


def read_query_blocks(
    path: Path, known_columns: Mapping[str, Column], keep: Sequence[str], options: FileOptions
) -> Iterator[tuple[Frame, pa.Table]]:
    """Yield each block as a frame to predict, and a table of its unmodified `keep` columns."""
    expected_names = _list_expected_names(known_columns)
    with open_table(path, expected_names, options, keep, is_streamed=True) as source:
        resolver = FormatResolver(
            known_columns, options, has_semicolons=source.has_semicolons, infer_all_columns=False
        )
        for block in source.blocks:
            if options.header is False and source.is_untyped:
                _check_positional_columns(path, known_columns, block.column_names)
            frame = resolver.parse_block(block) if source.is_untyped else Frame(block)
            passthrough = block.select(require_columns(keep, block.column_names))
            for index, name in enumerate(passthrough.column_names):
                if name in source.numeric_names:
                    numbers = cast_plain_numbers(passthrough[index].combine_chunks())
                    passthrough = passthrough.set_column(index, name, numbers)
            yield frame, passthrough


def _list_expected_names(known_columns: Mapping[str, Column]) -> list[str]:
    """Return the ID or group first, because a table of rows to forget may have no other column."""
    columns = [column for column in known_columns.values() if column.role != "ignored"]

    def is_key(column: Column) -> bool:
        # The ID of a schema has no salt. It is optional in a table to predict.
        return bool(column.salt) if isinstance(column, IdColumn) else column.is_hashed

    return [column.name for column in sorted(columns, key=is_key, reverse=True)]


def _check_positional_columns(
    path: Path, known_columns: Mapping[str, Column], names: Sequence[str]
) -> None:
    """Without a header, any missing column shifts all later ones, even if it is ignored."""
    if missing_names := sorted(set(known_columns) - set(names)):
        raise ValueError(
            f"{path} has {len(names)} unnamed columns, so it is missing "
            f"{format_names(missing_names)}. Add a header, or keep every column at its position "
            "in the training file, including the target, which may be empty."
        )


def _load_table(
    path: Path, expected_names: Sequence[str], target_name: str, options: FileOptions
) -> tuple[pa.Table, TableSource]:
    """Return all data rows, and the exhausted source that describes their format."""
    with open_table(path, expected_names, options, is_streamed=False) as source:
        table = concatenate_blocks(path, source)
    if source.is_untyped and not options.all_rows:
        (target_index,) = match_names([target_name], table.column_names)
        table = drop_total_rows(table, target_index, options.decimal or "", source.has_semicolons)
    return table, source


def _parse_table(
    table: pa.Table, known_columns: Mapping[str, Column], source: TableSource, options: FileOptions
) -> Frame:
    if not source.is_untyped:
        return Frame(table)
    resolver = FormatResolver(
        known_columns, options, has_semicolons=source.has_semicolons, infer_all_columns=True
    )
    return resolver.parse_block(table)


def _split_target(
    table: pa.Table,
    target_index: int,
    parser: LabelParser,
    known_columns: Mapping[str, Column],
    source: TableSource,
    options: FileOptions,
) -> tuple[Frame, NamedLabels]:
    """Return the other columns and the labels. The target helps to resolve the file's formats."""
    name = table.column_names[target_index]
    column = table[target_index].combine_chunks()
    check_flat(column.type, name)
    known_columns = {**known_columns, name: DeclaredColumn(name, parser.role)}
    frame = _parse_table(table, known_columns, source, options)
    labels = parser.parse_labels(name, column, frame.formats.get(name, ""))
    features = frame.to_native().remove_column(target_index)
    return Frame(features, frame.formats), NamedLabels(name, labels)


def _warn_of_missing_labels(name: str, column: pa.Array, is_missing: NDArray[np.bool_]) -> None:
    missing_values = to_strings(column.filter(is_missing)).unique().to_pylist()
    tokens = [token for token in missing_values if token]
    examples = f" ({format_names(tokens)})" if tokens else ""
    warnings.warn(
        f"Rows without a label in {name!r}{examples} are skipped: {is_missing.sum():,}, first in "
        f"data row {is_missing.argmax() + 1:,}.",
        stacklevel=1,
    )
