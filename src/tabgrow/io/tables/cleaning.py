"""Remove spreadsheet artifacts: empty rows, repeated headers, subheaders and unnamed columns."""

import warnings
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.names import match_names
from tabgrow.io.tables.header import Header
from tabgrow.io.tables.header_votes import Row


def clean_blocks(
    blocks: Iterable[pa.Table],
    header: Header,
    verbatim_names: Collection[str],
    *,
    preserve_alignment: bool,
) -> Iterator[pa.Table]:
    """Yield each block with only its named columns, trimmed unless they are in `verbatim_names`.

    With `preserve_alignment`, subheaders and empty rows remain, so that predictions align with the
    rows of the file. Only the empty rows at the end of the file are then removed.
    """
    if header.subheaders:
        _warn_of_subheaders(header.subheaders, preserve_alignment)
    skipped_subheaders = [] if preserve_alignment else header.subheaders
    header_rows = [header.repeated_row] if header.repeated_row else []
    header_rows += skipped_subheaders
    verbatim_indices = set(match_names(list(verbatim_names), header.names))
    skipped_count = 0
    pending_count = 0  # skipped empty rows, which are restored if a data row follows them
    for block in blocks:
        # One array in column-major order: a call for each column takes seconds on a wide table.
        chunks = [chunk for column in block.columns for chunk in column.chunks]
        values = pc.utf8_trim_whitespace(pa.concat_arrays(chunks))
        table, is_empty = _select_named_columns(block, values, header.names, verbatim_indices)
        if preserve_alignment:
            is_empty = _select_trailing_rows(is_empty)
        is_skipped = is_empty.copy()
        for row in header_rows:
            is_skipped[_find_equal_rows(row[: len(header.names)], values, block.num_rows)] = True
        if is_skipped.any():
            table = table.filter(~is_skipped)
        if preserve_alignment and pending_count and table.num_rows:
            table = _prepend_empty_rows(table, pending_count)
            skipped_count -= pending_count
            pending_count = 0
        skipped_count += int(is_skipped.sum())
        pending_count += int(is_empty.sum())
        yield table
    skipped_count -= len(skipped_subheaders)  # these have a separate warning
    if skipped_count > 0:
        warnings.warn(
            f"Empty rows and repeated headers are skipped: {skipped_count}.", stacklevel=1
        )


def _warn_of_subheaders(subheaders: list[Row], preserve_alignment: bool) -> None:
    example = next(value for value in subheaders[0] if value)
    action = "predicted too, to keep the output aligned" if preserve_alignment else "skipped"
    warnings.warn(
        f"Subheader rows of units or questions, such as {example[:40]!r}, are {action}: "
        f"{len(subheaders)}. Pass --all-rows to treat them as data.",
        stacklevel=1,
    )


def _select_named_columns(
    block: pa.Table, trimmed_values: pa.Array, names: Row, verbatim_indices: Collection[int | None]
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """Return the named columns, and a mask of the rows that are empty in all of them."""
    row_count = block.num_rows
    has_value = np.asarray(pc.not_equal(trimmed_values, "")).reshape(len(names), row_count)
    named_indices = []
    columns = []
    for index, name in enumerate(names):
        if name:
            trimmed_column = trimmed_values.slice(index * row_count, row_count)
            named_indices.append(index)
            columns.append(block[index] if index in verbatim_indices else trimmed_column)
        elif has_value[index].any():
            warnings.warn(f"Column {index + 1} has no name, so it is skipped.", stacklevel=1)
    table = pa.table(columns, [names[index] for index in named_indices])
    return table, np.count_nonzero(has_value[named_indices], axis=0) == 0


def _select_trailing_rows(is_empty: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the empty rows at the end of a block, and warn if there are others."""
    is_trailing = np.logical_and.accumulate(is_empty[::-1])[::-1]
    if (is_empty & ~is_trailing).any():
        warnings.warn("Empty rows are predicted too, to keep the output aligned.", stacklevel=1)
    return is_trailing


def _prepend_empty_rows(table: pa.Table, row_count: int) -> pa.Table:
    empty_column = pa.repeat(pa.scalar("", pa.large_string()), row_count)
    empty_rows = pa.table([empty_column] * table.num_columns, table.column_names)
    return pa.concat_tables([empty_rows, table])


def _find_equal_rows(row: Row, values: pa.Array, row_count: int) -> NDArray[np.intp]:
    """Return the indices of the rows of column-major `values` that match `row`.

    An empty value in `row` matches any value.
    """
    conditions = [(index * row_count, value) for index, value in enumerate(row) if value]
    offset, value = conditions[0]
    indices = np.flatnonzero(pc.equal(values.slice(offset, row_count), value))
    for offset, value in conditions[1:]:
        if not len(indices):
            break
        indices = indices[np.asarray(pc.equal(values.take(offset + indices), value), dtype=bool)]
    return indices
