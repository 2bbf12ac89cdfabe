"""Read a Parquet file, or a directory of Parquet files, in blocks."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from tabgrow.data.names import find_columns, format_names
from tabgrow.data.parsing.conversion import normalize_table

VALUES_PER_BLOCK = 2**21
MIN_ROWS_PER_BLOCK = 1000
_PANDAS_INDEX_PREFIX = "__index_level_"


class Part(NamedTuple):
    """One Parquet file, or some of its row groups."""

    path: Path
    stream: BinaryIO | None = None  # replaces `path` as the source of the bytes, as for a pipe
    partition_values: Mapping[str, str | None] = {}  # from directory names such as `year=2024`
    common_types: Mapping[str, pa.DataType] = {}  # of the columns that differ between parts
    row_groups: Sequence[int] | None = None  # None selects all


class _PartColumn(NamedTuple):
    part: Part
    name: str
    data_type: pa.DataType


def list_parts(path: Path, unified_names: Sequence[str] | None = None) -> list[Part]:
    """Return the files of `path` in name order.

    The columns `unified_names`, by default all columns, have one type in all parts.
    """
    if not path.is_dir():
        return [Part(path)]
    parts = sorted(_discover_parts(path), key=lambda part: part.path)
    if not parts:
        raise ValueError(f"The directory {path} contains no Parquet files.")
    if unified_names is not None and not unified_names:
        return parts
    common_types = _find_common_types(parts, unified_names)
    return [part._replace(common_types=common_types) for part in parts]


@contextmanager
def open_part(part: Part) -> Iterator[pyarrow.parquet.ParquetFile]:
    """Yield the file of `part`. Arrow's errors in the block become a `ValueError` with the path."""
    try:
        with pyarrow.parquet.ParquetFile(
            part.stream or part.path,
            # In the default unit, nanoseconds, INT96 timestamps overflow outside 1677 to 2262.
            coerce_int96_timestamp_unit="us",
            # With a buffer, a large row group is not loaded into memory in full.
            buffer_size=2**16,
            pre_buffer=False,
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError | PermissionError):
            raise
        if isinstance(error, pa.ArrowNotImplementedError) and (names := _find_int128_columns(part)):
            raise ValueError(
                f"{part.path} has a column type that Arrow cannot read ({error}): see "
                f"{format_names(names)}. Cast 128-bit integers to Int64 or String before writing."
            ) from error
        raise ValueError(f"{part.path} is corrupt, or is not a Parquet file: {error}") from error


def read_part(part: Part, values_per_block: int = VALUES_PER_BLOCK) -> Iterator[pa.Table]:
    """Yield the rows of `part` in blocks. A part without rows yields one empty block."""
    with open_part(part) as file:
        column_count = max(1, file.metadata.num_columns)
        rows_per_block = max(MIN_ROWS_PER_BLOCK, values_per_block // column_count)
        is_empty = True
        for batch in file.iter_batches(rows_per_block, part.row_groups, use_threads=False):
            is_empty = False
            yield _normalize_block(pa.Table.from_batches([batch]), part)
        if is_empty:
            yield _normalize_block(file.schema_arrow.empty_table(), part)


def _find_int128_columns(part: Part) -> list[str]:
    """Return the names of the untyped 16-byte columns, which is how polars stores Int128.

    Arrow fails on the schema under the footer's `ARROW:schema` key, so that key is renamed.
    """
    with nullcontext(part.stream) if part.stream else part.path.open("rb") as file:
        file.seek(-8, os.SEEK_END)  # the footer's length, and the magic number
        file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
        footer = file.read().replace(b"ARROW:schema", b"ARROW:unused")
    return [
        column.path
        for column in pyarrow.parquet.read_metadata(pa.BufferReader(footer)).schema
        if column.length == 16 and column.logical_type.type == "NONE"
    ]


def _discover_parts(directory: Path) -> Iterator[Part]:
    """Yield each file with its Hive partition values. Arrow skips names with a prefix . or _."""
    from pyarrow import dataset, fs

    base_directory = directory.resolve().as_posix()
    factory = dataset.FileSystemDatasetFactory(
        fs.LocalFileSystem(),
        fs.FileSelector(base_directory, recursive=True),
        dataset.ParquetFileFormat(),
        dataset.FileSystemFactoryOptions(base_directory, dataset.HivePartitioning.discover()),
    )
    keys = factory.inspect_schemas()[-1].names
    partition_schema = pa.schema(dict.fromkeys(keys, pa.string()))  # Arrow would read 007 as 7
    for fragment in factory.finish(partition_schema).get_fragments():
        path = directory / Path(fragment.path).relative_to(base_directory)
        values = dataset.get_partition_keys(fragment.partition_expression)
        yield Part(path, partition_values={key: values.get(key) for key in keys})


def _find_common_types(parts: list[Part], names: Sequence[str] | None) -> dict[str, pa.DataType]:
    """Return a type for each column that is absent from a part, or differs between parts."""
    columns_by_name: dict[str, list[_PartColumn]] = defaultdict(list)
    for part in parts:
        with open_part(part) as file:
            schema = _normalize_block(file.schema_arrow.empty_table(), part).schema
        part_names = schema.names
        for name, index in find_columns(part_names if names is None else names, part_names).items():
            column = _PartColumn(part, part_names[index], schema.field(index).type)
            columns_by_name[name].append(column)
    common_types = {}
    for columns in columns_by_name.values():
        variants = {(column.name, column.data_type) for column in columns}
        if len(columns) < len(parts) or len(variants) > 1:
            common_types[columns[0].name] = _unify_types(columns)
    return common_types


def _unify_types(columns: list[_PartColumn]) -> pa.DataType:
    """Return the promoted type. All-null columns are ignored, as writers give them any type."""
    common_type = pa.null()
    previous_part = columns[0].part
    is_dictionary_encoded = all(
        pa.types.is_dictionary(column.data_type) or column.data_type == pa.null()
        for column in columns
    )
    for part, name, data_type in columns:
        if pa.types.is_dictionary(data_type) and not is_dictionary_encoded:
            data_type = data_type.value_type
        if data_type == common_type or not _part_has_values(part, name):
            continue
        schemas = [pa.schema({name: common_type}), pa.schema({name: data_type})]
        try:
            common_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            raise ValueError(
                f"Column {name!r} has the type {data_type} in {part.path}, but {common_type} in "
                f"{previous_part.path}. Write it with one type in all files."
            ) from None
        previous_part = part
    return common_type


def _part_has_values(part: Part, name: str) -> bool:
    with open_part(part) as file:
        if name not in file.schema_arrow.names:
            return part.partition_values[name] is not None
        batches = file.iter_batches(columns=[name], use_threads=False)
        return any(_has_values(batch[0]) for batch in batches)


def _has_values(column: pa.Array) -> bool:
    return column.is_null(nan_is_null=True).false_count > 0


def _normalize_block(table: pa.Table, part: Part) -> pa.Table:
    """Add the partition columns, apply the common types, and drop the index columns of pandas."""
    table = normalize_table(table)
    for name, value in part.partition_values.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    indices = find_columns(list(part.common_types), table.column_names)
    for name, data_type in part.common_types.items():
        if (index := indices.get(name)) is None:
            table = table.append_column(name, pa.nulls(len(table), data_type))
        else:
            column = _cast_column(table[index].combine_chunks(), data_type, name, part)
            table = table.set_column(index, name, column)
    index_names = [name for name in table.column_names if name.startswith(_PANDAS_INDEX_PREFIX)]
    return table.drop_columns(index_names)


def _cast_column(column: pa.Array, data_type: pa.DataType, name: str, part: Part) -> pa.Array:
    if column.type != data_type and not _has_values(column):
        return pa.nulls(len(column), data_type)
    try:
        return column.cast(data_type)
    except pa.ArrowException:  # such as a large integer, which a float would round
        raise ValueError(
            f"Column {name!r} of {part.path} has values that cannot be cast to {data_type}, its "
            "type in other files. Write it with one type in all files."
        ) from None
