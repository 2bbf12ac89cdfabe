"""Open a table file of any format as a sequence of Arrow blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tabgrow.data.frame import check_table_size, check_unique_names
from tabgrow.io.tables import parquet
from tabgrow.io.tables.cleaning import clean_blocks
from tabgrow.io.tables.delimited import read_delimited
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.streams import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, is_parquet, open_input
from tabgrow.utils.atomic import STANDARD_STREAM

MAX_FILE_BYTES = 10 * 2**30  # of a file that is loaded into memory
STREAMING_BLOCK_SIZE = 2**23  # characters
IN_MEMORY_BLOCK_SIZE = 2**27  # characters of text, or values of Parquet
_OFFSET_BYTES = 8  # for each value of a large_string array


class TableSource(NamedTuple):
    blocks: Iterator[pa.Table]  # at least one
    is_untyped: bool  # whether every value is a string, as from a text file or a workbook
    has_semicolons: bool = False
    numeric_names: Sequence[str] = ()  # the passthrough columns that a workbook stores as numbers


@contextmanager
def open_table(
    path: Path,
    expected_names: Sequence[str],
    options: FileOptions,
    passthrough_names: Sequence[str] = (),
    *,
    is_streamed: bool,
) -> Iterator[TableSource]:
    """Yield the blocks of a table whose header has some of `expected_names`.

    Streaming is for prediction, so it preserves the row positions. Otherwise empty rows and
    subheaders are skipped, and size limits apply.
    """
    if path != STANDARD_STREAM and not path.exists():
        raise FileNotFoundError(f"The file {path} does not exist.")
    if path != STANDARD_STREAM and path.is_dir():
        parts = parquet.list_parts(path, passthrough_names if is_streamed else None)
        yield _open_parquet(parts, is_streamed)
        return
    if not is_streamed and path.is_file() and not is_parquet(path):
        _check_file_size(path, path.stat().st_size)
    with open_input(path) as (stream, suffix):
        if suffix in PARQUET_SUFFIXES:
            yield _open_parquet([parquet.Part(path, stream)], is_streamed)
            return
        delimiter = ""
        numeric_names: list[str] = []
        if suffix in WORKBOOK_SUFFIXES:
            from tabgrow.io.tables.workbook import read_workbook

            header, table, numeric_names = read_workbook(
                path, stream, expected_names, passthrough_names, options
            )
            blocks = iter([table])
        else:
            block_size = _select_block_size(len(expected_names), is_streamed)
            header, delimiter, blocks = read_delimited(
                path, stream, expected_names, options, block_size
            )
        if options.all_rows:
            header = header._replace(subheaders=[])
        yield TableSource(
            clean_blocks(blocks, header, passthrough_names, preserve_alignment=is_streamed),
            is_untyped=True,
            has_semicolons=delimiter == ";",
            numeric_names=numeric_names,
        )


def concatenate_blocks(path: Path, source: TableSource) -> pa.Table:
    """Return all rows of `source`, and raise an error as soon as they exceed a size limit."""
    blocks = []
    row_count = 0
    byte_count = 0
    for block in source.blocks:
        check_unique_names(block.column_names)
        blocks.append(block)
        row_count += block.num_rows
        check_table_size(max(1, row_count), block.num_columns)
        if source.is_untyped:  # the size of a compressed file is known only after reading it
            byte_count += block.nbytes - _OFFSET_BYTES * block.num_rows * block.num_columns
            _check_file_size(path, byte_count)
    if not row_count:
        raise ValueError(f"{path} has a header but no rows.")
    return pa.concat_tables(blocks, promote_options="permissive")


def _select_block_size(column_count: int, is_streamed: bool) -> int:
    """A block has a fixed cost for each column, so a wide table is streamed in larger blocks."""
    if not is_streamed:
        return IN_MEMORY_BLOCK_SIZE
    return min(IN_MEMORY_BLOCK_SIZE, STREAMING_BLOCK_SIZE * (1 + column_count // 2000))


def _open_parquet(parts: list[parquet.Part], is_streamed: bool) -> TableSource:
    if not is_streamed:
        row_count = 0
        for part in parts:
            with parquet.open_part(part) as file:
                row_count += file.metadata.num_rows
                check_table_size(max(1, row_count), file.metadata.num_columns)
    block_size = parquet.VALUES_PER_BLOCK if is_streamed else IN_MEMORY_BLOCK_SIZE
    blocks = (block for part in parts for block in parquet.read_part(part, block_size))
    return TableSource(blocks, is_untyped=False)


def _check_file_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} exceeds the limit of {MAX_FILE_BYTES >> 30} GiB for a table that is loaded "
            "into memory. Use a sample of its rows."
        )
