"""Resolve the decimal separator and the date order of each column of a text file."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.column_types import Column
from tabgrow.data.frame import Frame
from tabgrow.data.names import find_columns
from tabgrow.data.parsing.strings import (
    nullify_missing_tokens,
    parse_exact_numbers,
    sum_weights_by_value,
)
from tabgrow.data.parsing.type_inference import (
    InferredType,
    infer_number_format,
    infer_type,
    make_ambiguous_format_error,
)
from tabgrow.io.tables.options import FileOptions


class FormatResolver:
    """Converts the blocks of one file to frames, and raises an error if a format is ambiguous.

    In order of precedence, the format of a column follows from its values, `options`, the other
    columns of the file, and the format at `fit`. `known_columns` have fixed roles. The others are
    inspected only with `infer_all_columns`.
    """

    def __init__(
        self,
        known_columns: Mapping[str, Column],
        options: FileOptions,
        *,
        has_semicolons: bool,
        infer_all_columns: bool,
    ) -> None:
        self._known_columns = known_columns
        self._options = options
        self._has_semicolons = has_semicolons
        self._infer_all_columns = infer_all_columns
        self._file_formats: dict[str, set[str]] = {"number": set(), "date": set()}
        # By column name, the format that was applied to an ambiguous value of an earlier block.
        self._assumed_formats: dict[str, tuple[str, InferredType]] = {}

    def parse_block(self, table: pa.Table) -> Frame:
        """Convert plain numbers to floats. Other columns remain strings, with their formats."""
        names = table.column_names
        columns = [column.combine_chunks() for column in table.columns]
        known_indices = find_columns(list(self._known_columns), names)
        known_columns = {index: self._known_columns[name] for name, index in known_indices.items()}
        plain_numbers, inferred_types = self._infer_types(columns, known_columns)
        for inferred in inferred_types.values():
            self._file_formats[inferred.role] |= inferred.required_formats

        plain_format = self._options.decimal or "".join(self._file_formats["number"] & {"point"})
        formats = {names[index]: plain_format for index in plain_numbers}
        for index, inferred in inferred_types.items():
            fitted_format = known_columns[index].value_format if index in known_columns else ""
            formats[names[index]] = self._resolve_format(names[index], inferred, fitted_format)
        for index, numbers in plain_numbers.items():
            is_ambiguous = index in inferred_types and inferred_types[index].ambiguous_value
            # With a decimal comma, 1.234 has a thousands separator and is not a plain number.
            if not (is_ambiguous and formats[names[index]] == "comma"):
                columns[index] = pa.array(numbers, from_pandas=True)
        return Frame(pa.table(columns, names=names), formats)

    def _infer_types(
        self, columns: list[pa.Array], known_columns: Mapping[int, Column]
    ) -> tuple[dict[int, NDArray[np.float64]], dict[int, InferredType]]:
        """Return, by column index, the values of plain numeric columns and the inferred types."""
        plain_numbers = {}
        inferred_types = {}
        for index in range(len(columns)) if self._infer_all_columns else known_columns:
            role = known_columns[index].value_type if index in known_columns else None
            if role == "time":  # may be a number or a date
                role = None
            numbers = parse_exact_numbers(columns[index]) if role in (None, "number") else None
            if numbers is not None:
                plain_numbers[index] = numbers
            elif role in (None, "number", "date"):
                values, counts = sum_weights_by_value(nullify_missing_tokens(columns[index]))
                if inferred := infer_type(values, counts, role):
                    inferred_types[index] = inferred

        # Most files have no sign of a decimal comma, so plain numbers need no second pass.
        if (
            self._has_semicolons
            or "comma" in {self._options.decimal, *self._file_formats["number"]}
            or any("comma" in inferred.required_formats for inferred in inferred_types.values())
        ):
            for index in plain_numbers:
                inferred_types[index] = infer_number_format(*sum_weights_by_value(columns[index]))
        return plain_numbers, inferred_types

    def _resolve_format(self, name: str, inferred: InferredType, fitted_format: str) -> str:
        """Return the format of a column, or "" if none is needed."""
        option = self._options.decimal if inferred.role == "number" else self._options.dates
        value_format = self._select_format(inferred, option, fitted_format)
        if name in self._assumed_formats and value_format and not option:
            assumed_format, earlier_type = self._assumed_formats[name]
            if value_format != assumed_format:
                raise make_ambiguous_format_error(name, earlier_type)
        if inferred.ambiguous_value:
            if not value_format:
                raise make_ambiguous_format_error(name, inferred)
            self._assumed_formats[name] = (value_format, inferred)
        return value_format

    def _select_format(self, inferred: InferredType, option: str | None, fitted_format: str) -> str:
        required_formats = inferred.required_formats
        file_formats = self._file_formats[inferred.role]
        if len(required_formats) == 1:
            return next(iter(required_formats))
        if option:
            return option
        if not required_formats and len(file_formats) == 1:
            return next(iter(file_formats))
        # Locales with a decimal comma delimit by semicolons, so elsewhere 1.234 is a decimal.
        ambiguous_number = inferred.ambiguous_value if inferred.role == "number" else None
        if ambiguous_number and "," not in ambiguous_number and not self._has_semicolons:
            return "point"
        return "" if required_formats else fitted_format
