"""Write a table in blocks and atomically. No string is written as a spreadsheet formula."""

import gzip
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tabgrow.data.parsing.conversion import to_strings
from tabgrow.io.tables.output_formats import check_output_format
from tabgrow.io.tables.streams import PARQUET_SUFFIXES, get_format_suffix
from tabgrow.utils.atomic import write_atomically

MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
_FORMULA_PREFIX = r"^([\t\r]|\s*[-=+@].)"
_SIGNED_NUMBER = r"^\s*[-+]\p{Sc}?[\d.,]+([eE][-+]?\d+)?%?\s*$"
_WORKBOOK_OPTIONS = {
    "strings_to_formulas": False,
    "strings_to_urls": False,
    "constant_memory": True,
    "use_zip64": True,  # the extensions are written only for a sheet of over 2 GiB of XML
}


def write_table(path: Path, blocks: Iterable[pa.Table]) -> int:
    """Write Parquet, xlsx or TSV by the suffix of `path`, or else CSV. Return the row count."""
    check_output_format(path)
    suffix = get_format_suffix(path)
    row_count = 0

    def count_rows() -> Iterator[pa.Table]:
        nonlocal row_count
        for block in blocks:
            row_count += block.num_rows
            yield block

    with ExitStack() as stack:
        file = stack.enter_context(write_atomically(path))
        if path.suffix.lower() == ".gz":
            compressor = gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file)
            file = cast(BinaryIO, stack.enter_context(compressor))
        if suffix in PARQUET_SUFFIXES:
            _write_parquet(file, count_rows())
        elif suffix == ".xlsx":
            _write_workbook(file, count_rows())
        else:
            _write_delimited(file, count_rows(), "\t" if suffix == ".tsv" else ",")
    return row_count


def _write_parquet(file: BinaryIO, blocks: Iterator[pa.Table]) -> None:
    first_block = next(blocks)
    with pyarrow.parquet.ParquetWriter(file, first_block.schema) as writer:
        for block in chain([first_block], blocks):
            writer.write_table(block.cast(first_block.schema))


def _write_delimited(file: BinaryIO, blocks: Iterator[pa.Table], delimiter: str) -> None:
    for index, block in enumerate(blocks):
        names = _escape_formulas(pa.array(block.column_names)).to_pylist()
        columns = [
            column if _is_numeric(column) else _escape_formulas(_format_column(column, name))
            for column, name in zip(block.columns, block.column_names, strict=True)
        ]
        options = pyarrow.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(columns, names), file, options)
        file.flush()  # the reader of a pipe receives each block immediately


def _write_workbook(file: BinaryIO, blocks: Iterator[pa.Table]) -> None:
    from xlsxwriter import Workbook

    buffer = io.BytesIO()  # XlsxWriter cannot clean up after a failed write, and a sheet is small
    with Workbook(buffer, _WORKBOOK_OPTIONS) as workbook:
        sheet = workbook.add_worksheet()
        sheet.add_write_handler(str, _write_string)
        sheet.add_write_handler(float, _write_float)
        for row_index, values in enumerate(_iterate_sheet_rows(blocks)):
            if sheet.write_row(row_index, 0, values):  # an error code
                raise ValueError(
                    f"Row {row_index + 1:,} exceeds the xlsx limits of {MAX_SHEET_ROWS:,} rows, "
                    f"{MAX_SHEET_COLUMNS:,} columns and {MAX_CELL_CHARACTERS:,} characters in a "
                    "cell. Write CSV or Parquet instead."
                )
    file.write(buffer.getbuffer())


def _iterate_sheet_rows(blocks: Iterator[pa.Table]) -> Iterator[Iterable[object]]:
    """Yield the column names, and then the values of each row."""
    for index, block in enumerate(blocks):
        columns = [
            _convert_for_sheet(column, name).to_pylist()
            for column, name in zip(block.columns, block.column_names, strict=True)
        ]
        if index == 0:
            yield block.column_names
        yield from zip(*columns, strict=True)


class _RoundTripFloat(float):
    """XlsxWriter formats a number with 16 significant digits, but a float can need 17."""

    def __format__(self, _: str) -> str:
        return repr(self)


def _write_string(sheet: Any, row: int, column: int, text: str, *_: object) -> int:
    """The default handler writes {=...} as an array formula, regardless of the options."""
    return sheet.write_string(row, column, text)


def _write_float(sheet: Any, row: int, column: int, number: float, *_: object) -> int:
    if math.isfinite(number):
        return sheet.write_number(row, column, _RoundTripFloat(number))
    return 0 if math.isnan(number) else sheet.write_string(row, column, str(number))


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(column.type) or pa.types.is_integer(column.type))


def _format_column(column: pa.ChunkedArray, name: str) -> pa.Array:
    """Return strings. A timestamp with a time zone is in local time, with its UTC offset."""
    if pa.types.is_dictionary(column.type) and pa.types.is_timestamp(column.type.value_type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_timestamp(column.type) and column.type.tz):
        return to_strings(column, name=name)
    text = pc.strftime(column, "%Y-%m-%d %H:%M:%S%Ez").cast(pa.large_string()).combine_chunks()
    utc = column.cast(pa.timestamp(column.type.unit))
    # ISO 8601 cannot express an offset with seconds, as zones had before standard time.
    is_exact = pc.equal(pc.second(pc.local_timestamp(column)), pc.second(utc))
    return pc.if_else(is_exact.combine_chunks(), text, to_strings(column, with_units=True))


def _convert_for_sheet(column: pa.ChunkedArray, name: str) -> pa.Array:
    """Return numbers or strings. A spreadsheet shows 15 digits, so longer integers are strings."""
    if column.type == pa.float32():  # a direct cast would turn 0.1 into 0.10000000149
        return column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(column.type):
        magnitudes = pc.abs(column.cast(pa.float64(), safe=False))
        return to_strings(column) if pc.any(pc.greater_equal(magnitudes, 1e15)).as_py() else column
    return column if _is_numeric(column) else _format_column(column, name)


def _escape_formulas(strings: pa.Array) -> pa.Array:
    """Prepend an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    has_formula_prefix = pc.match_substring_regex(strings, _FORMULA_PREFIX)
    is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(strings, _SIGNED_NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(strings, 0, 0, "'"), strings)
