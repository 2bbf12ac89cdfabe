"""Read the sheet of a workbook that has the expected columns, with every value as a string."""

import zipfile
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook

from tabgrow.data.names import format_names, match_names
from tabgrow.data.parsing.conversion import to_strings
from tabgrow.io.tables.header import SAMPLE_ROWS, Header, find_header, find_name_matches
from tabgrow.io.tables.header_votes import Row
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.workbook_limits import check_sheet_dimensions, check_uncompressed_size

type Sheet = list[list[Any]]  # rows of typed values, with "" for an empty cell


def read_workbook(
    path: Path,
    stream: BinaryIO,
    expected_names: Sequence[str],
    passthrough_names: Sequence[str],
    options: FileOptions,
) -> tuple[Header, pa.Table, list[str]]:
    """Return the header, the data rows, and the passthrough columns with only numeric cells."""
    sheets = _read_sheets(path, stream, options.sheet)
    sheet = _select_sheet(path, sheets, expected_names, options.header)
    header = find_header(path, _sample_rows(sheet), expected_names, options.header)
    names = header.names
    columns = list(zip(*sheet[header.row_count :], strict=True)) or [()] * len(names)
    passthrough_indices = set(match_names(passthrough_names, names))
    verbatim_indices = passthrough_indices - set(match_names(expected_names, names))
    string_columns = [
        _format_column(values, is_verbatim=index in verbatim_indices)
        for index, values in enumerate(columns)
    ]
    numeric_names = [
        names[index]
        for index in passthrough_indices
        if index is not None and all(map(_is_number_or_empty, columns[index]))
    ]
    table = pa.table(string_columns, [str(index) for index in range(len(names))])
    return header, table, numeric_names


def _read_sheets(path: Path, stream: BinaryIO, requested_name: str | None) -> dict[str, Sheet]:
    """Return the sheet `requested_name`, or all sheets if that is None."""
    try:
        check_uncompressed_size(path, stream)
        stream.seek(0)
        with CalamineWorkbook.from_filelike(stream) as workbook:
            names = workbook.sheet_names
            if requested_name is not None:
                (index,) = match_names([requested_name], names)
                if index is None:
                    raise ValueError(
                        f"{path} has no sheet {requested_name!r}. Its sheets are "
                        f"{format_names(names)}."
                    )
                names = [names[index]]
            check_sheet_dimensions(path, stream, names)
            return {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
                for name in names
            }
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise ValueError(f"{path} is corrupt, encrypted or not a workbook: {error}.") from error


def _select_sheet(
    path: Path, sheets: Mapping[str, Sheet], expected_names: Sequence[str], has_header: bool | None
) -> Sheet:
    """Return the non-empty sheet with the largest number of `expected_names` in one row."""
    candidates = [name for name, sheet in sheets.items() if sheet]
    if not candidates:
        return []
    if len(candidates) > 1 and has_header is not False:
        name_counts = {
            name: find_name_matches(_sample_rows(sheets[name]), expected_names).name_count
            for name in candidates
        }
        max_count = max(name_counts.values())
        if not max_count:  # `find_header` reports the missing name
            return sheets[candidates[0]]
        candidates = [name for name in candidates if name_counts[name] == max_count]
    if len(candidates) > 1:
        raise ValueError(
            f"{path} has the columns on sheets {format_names(candidates)}. Select one with --sheet."
        )
    return sheets[candidates[0]]


def _sample_rows(sheet: Sheet) -> list[Row]:
    return [[_format_value(value) for value in row] for row in sheet[:SAMPLE_ROWS]]


def _format_value(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _is_number_or_empty(value: object) -> bool:
    return value == "" or type(value) in (int, float)


def _format_column(cell_values: Sequence[Any], is_verbatim: bool) -> pa.Array:
    values = [None if value == "" else value for value in cell_values]
    if datetime in set(map(type, values)):  # calamine returns a timestamp at midnight as a date
        values = [
            datetime.combine(value, time()) if type(value) is date else value for value in values
        ]
    strings = to_strings(values, with_units=not is_verbatim).fill_null("")
    if is_verbatim or not pc.any(pc.match_substring_regex(strings, r"\d,\d")).as_py():
        return strings
    # Next to text cells with decimal commas, the point of a numeric cell such as 1.234 would be
    # parsed as a thousands separator. A fourth decimal prevents that.
    is_numeric = pa.array([isinstance(value, float) for value in values])
    return pc.if_else(is_numeric, pc.replace_substring_regex(strings, r"\.\d{3}$", r"\00"), strings)
