"""Read CSV, TSV and space-separated files in blocks, with every value as a string."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tabgrow.io.tables.dialect import Dialect, detect_dialect
from tabgrow.io.tables.encoding import detect_encoding
from tabgrow.io.tables.header import SAMPLE_ROWS, Header
from tabgrow.io.tables.options import FileOptions

MIN_SAMPLE_LINES = 5
MIN_SAMPLE_CHARACTERS = 2**14
MAX_SAMPLE_CHARACTERS = 2**20
MAX_QUOTED_CHARACTERS = 2**24
SENTINEL = "\x04"
_PADDED_VALUE = r'[ \t]*((?:"[^"]*")+|[^ \t\r\n]+)[ \t]*'


class _RaggedRow(NamedTuple):
    number: int  # from 1, within its block
    value_count: int


def read_delimited(
    path: Path,
    stream: BinaryIO,
    expected_names: Sequence[str],
    options: FileOptions,
    block_characters: int,
) -> tuple[Header, str, Iterator[pa.Table]]:
    """Return the header, the delimiter, and the blocks of data rows."""
    encoding = options.encoding or detect_encoding(path, stream)
    try:
        file = io.TextIOWrapper(stream, encoding, newline="")  # preserves quoted line endings
    except LookupError:
        raise ValueError(
            f"--encoding must be the name of a codec, such as cp1251, but got {encoding!r}."
        ) from None
    dialect, header = detect_dialect(path, _read_sample(file), expected_names, options.header)
    _rewind_file(file)
    for _ in range(dialect.header_line_count):
        file.readline()
    return header, dialect.delimiter, _read_blocks(path, file, dialect, block_characters)


def _rewind_file(file: TextIO) -> None:
    """Seek to the first character after any byte-order mark."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)


def _read_sample(file: TextIO) -> list[str]:
    _rewind_file(file)
    lines = file.readlines(MIN_SAMPLE_CHARACTERS)
    while len(lines) < MIN_SAMPLE_LINES or (
        len(lines) < SAMPLE_ROWS and sum(map(len, lines)) < MAX_SAMPLE_CHARACTERS
    ):
        lines.append(file.readline())
    return lines


def _read_blocks(
    path: Path, file: TextIO, dialect: Dialect, block_characters: int
) -> Iterator[pa.Table]:
    """Yield blocks of complete rows.

    Arrow reads all text after an unclosed quote as one value, without an error. So a sentinel row
    is appended to each block, and the block is extended until that row is parsed.
    """
    row_offset = 0
    is_last_block = False
    with file:
        while not is_last_block:
            text = file.read(block_characters)
            is_last_block = len(text) < block_characters
            text += file.readline()
            table, ragged_row = _parse_block(text, dialect)
            while not table.num_rows or table[0][-1].as_py() != SENTINEL:
                extension = "".join(file.readlines(max(1, len(text) - block_characters)))
                if not extension or len(text) > block_characters + MAX_QUOTED_CHARACTERS:
                    row_number = row_offset + table.num_rows
                    raise ValueError(f"{path} has an unclosed quote near data row {row_number}.")
                text += extension
                table, ragged_row = _parse_block(text, dialect)
            if ragged_row:
                raise ValueError(
                    f"{path} has {ragged_row.value_count} values in data row "
                    f"{row_offset + ragged_row.number}, but {dialect.column_count} columns. Fix or "
                    "remove that row."
                )
            row_offset += table.num_rows - 1
            yield table[:-1]


def _parse_block(text: str, dialect: Dialect) -> tuple[pa.Table, _RaggedRow | None]:
    """Call `_parse_csv`, after converting backslash escapes and space-aligned columns."""
    if dialect.has_backslash_escapes:
        text = text.replace('\\"', '""')
    table, ragged_row = _parse_csv(text, dialect.delimiter, dialect.column_count)
    if dialect.delimiter != " " or not ragged_row:
        return table, ragged_row
    # Aligned columns: each value is followed by exactly one space, which adds an empty column.
    unpadded = pc.replace_substring_regex(pa.scalar(text, pa.large_string()), _PADDED_VALUE, r"\1 ")
    table, ragged_row = _parse_csv(unpadded.as_py(), " ", dialect.column_count + 1)
    if ragged_row:
        ragged_row = ragged_row._replace(value_count=ragged_row.value_count - 1)
    return table.remove_column(dialect.column_count), ragged_row


def _parse_csv(text: str, delimiter: str, column_count: int) -> tuple[pa.Table, _RaggedRow | None]:
    """Return the rows followed by the sentinel row, and the first row of another length."""
    ragged_row = None

    def skip_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        nonlocal ragged_row
        if ragged_row is None and row.text.strip(f" \t{delimiter}"):
            ragged_row = _RaggedRow(row.number, row.actual_columns)
        return "skip"

    names = [str(index) for index in range(column_count)]
    line_ending = "\n" if text and text[-1] != "\n" else ""
    sentinel_row = delimiter.join([SENTINEL] * column_count)
    content = f"{text}{line_ending}{sentinel_row}\n".encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(content), use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=column_count > 1,  # with one column, it is a missing value
            invalid_row_handler=skip_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return table, ragged_row
