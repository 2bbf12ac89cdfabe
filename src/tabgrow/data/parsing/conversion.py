"""Convert a column of any library or type to an Arrow array or to strings, without data loss."""

import datetime
from collections import defaultdict
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.parsing.strings import MAX_EXACT_INTEGER

# An OverflowError is an integer of over 64 bits, and a TypeError an object that Arrow cannot hold.
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError)
_NUMBER_TYPES = {int, float, np.int64, np.float64}
_NULL_TYPE_NAMES = {"NoneType", "NAType", "NaTType"}
# The NumPy time units that Arrow does not support. It does support dates in days.
_COARSE_TIME_DTYPES = {np.dtype(f"{kind}8[{unit}]") for kind in "mM" for unit in "YMWDhm"} - {
    np.dtype("M8[D]")
}


def to_arrow(values: Any, name: str | None = None) -> pa.Array:
    """Return a typed array, or strings if no Arrow type holds all of `values`."""
    try:
        return _to_typed_array(values)
    except _CONVERSION_ERRORS:
        return to_strings(values, with_units=True, name=name)


def to_label_array(values: Any) -> NDArray[Any]:
    """Like `np.asarray`, but with dtype `object` where a common dtype would alter a value."""
    if nw.dependencies.is_polars_series(values) and values.dtype.is_integer():
        values = narrow_polars_integers(values).to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = normalize_layout(values)
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if isinstance(values.type, pa.BaseExtensionType):
            values = to_strings(values)
    array = np.asarray(values)
    if array.dtype == np.float64 and array.ndim == 1 and (np.abs(array) >= MAX_EXACT_INTEGER).any():
        items = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
        if any(isinstance(item, int | np.integer) for item in items):
            return np.array(items, dtype=object)
    return array


def to_strings(values: Any, with_units: bool = False, name: str | None = None) -> pa.Array:
    """Format `values` as strings. Timestamps are in UTC and durations in seconds.

    `with_units` appends `Z` and ` s` to those. `name` is the column's name, for error messages.
    """
    try:
        array = _to_typed_array(values)
        check_flat(array.type, name)
        return _format_array(array, with_units)
    except _CONVERSION_ERRORS:
        objects = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
    return _format_objects(objects, with_units, name)


def check_flat(data_type: pa.DataType, name: str | None) -> None:
    if _is_nested(data_type):
        raise ValueError(f"{_describe_column(name)} holds lists or records. Flatten it or drop it.")


def normalize_layout(array: Any) -> Any:
    """Replace view and run-end encoded layouts, which `take` and `filter` do not support."""
    if pa.types.is_run_end_encoded(array.type):
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        # Not `run_end_decode`, which has no kernel for views or dictionaries.
        decoded = [
            normalize_layout(chunk.values).take(
                np.searchsorted(chunk.run_ends, chunk.offset + np.arange(len(chunk)), side="right")
            )
            for chunk in chunks
        ]
        return pa.chunked_array(decoded, get_normalized_type(array.type)).combine_chunks()
    data_type = get_normalized_type(array.type)
    return array if data_type == array.type else array.cast(data_type)


def normalize_table(table: pa.Table) -> pa.Table:
    """Apply `normalize_layout` to each column."""
    if all(get_normalized_type(data_type) == data_type for data_type in table.schema.types):
        return table
    return pa.table([normalize_layout(column) for column in table.columns], table.column_names)


def get_normalized_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type that `normalize_layout` gives an array of `data_type`."""
    if pa.types.is_primitive(data_type):
        return data_type
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_binary_view(data_type):
        return pa.large_binary()
    if pa.types.is_run_end_encoded(data_type):
        return get_normalized_type(data_type.value_type)
    if pa.types.is_dictionary(data_type):
        value_type = get_normalized_type(data_type.value_type)
        return pa.dictionary(data_type.index_type, value_type, data_type.ordered)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        value_type = get_normalized_type(data_type.value_type)
        return data_type if value_type == data_type.value_type else pa.large_list(value_type)
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(get_normalized_type(field.type)) for field in data_type])
    if isinstance(data_type, pa.BaseExtensionType):
        storage_type = get_normalized_type(data_type.storage_type)
        return data_type if storage_type == data_type.storage_type else storage_type
    return data_type


def narrow_polars_integers(series: Any) -> Any:
    """Cast 128-bit integers, unsupported by Arrow and NumPy, to Int64, or else to strings."""
    polars = nw.dependencies.get_polars()
    if series.dtype not in (polars.Int128, polars.UInt128):
        return series
    narrowed = series.cast(polars.Int64, strict=False)
    return narrowed if narrowed.null_count() == series.null_count() else series.cast(polars.String)


def _to_typed_array(values: Any) -> pa.Array:
    """Raise one of `_CONVERSION_ERRORS` if no Arrow type holds all of `values`."""
    if nw.dependencies.is_polars_series(values):
        is_object = values.dtype.is_object()  # which `to_arrow` exports as memory addresses
        values = values.to_list() if is_object else narrow_polars_integers(values).to_arrow()
    elif nw.dependencies.is_pandas_series(values):
        if hasattr(values, "sparse"):
            values = values.sparse.to_dense()
        elif hasattr(values, "cat") and values.cat.categories.dtype == object:
            codes = values.cat.codes.to_numpy()
            categories = to_arrow(values.cat.categories)
            return pa.DictionaryArray.from_arrays(codes, categories, codes < 0, values.cat.ordered)
    elif isinstance(values, np.ndarray) and values.dtype in _COARSE_TIME_DTYPES:
        values = values.astype(f"{values.dtype.kind}8[s]")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = values
    elif getattr(values, "dtype", object) == object:  # noqa: E721
        array = _infer_array(values)
    else:
        array = pa.array(values, from_pandas=True)
    array = normalize_layout(array)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _infer_array(values: Any) -> pa.Array:
    """Convert Python objects of one type, and raise a `TypeError` for several types.

    Arrow would coerce them (a datetime to a date, True to 1.0), and crashes on some mixtures.
    """
    objects = values.tolist() if hasattr(values, "tolist") else values
    types = {t for t in set(map(type, objects)) if t.__name__ not in _NULL_TYPE_NAMES}
    if types <= _NUMBER_TYPES:  # Arrow rejects an integer that a float would round
        return pa.array(objects, from_pandas=True)
    if types <= {str, float}:  # Arrow rejects any float but NaN
        return pa.array(objects, pa.string(), from_pandas=True)
    if len(types) > 1:  # one of them may be only the type of NaN
        objects = [None if _is_nan(value) else value for value in objects]
        types &= set(map(type, objects))
    if len(types) > 1:
        raise TypeError("No Arrow type holds values of several Python types.")
    array = pa.array(objects, from_pandas=True)
    if pa.types.is_timestamp(array.type) or pa.types.is_time(array.type):
        naive_count = [getattr(value, "tzinfo", None) for value in objects].count(None)
        is_zoned = getattr(array.type, "tz", None) is not None
        if naive_count != (array.null_count if is_zoned else len(array)):
            raise TypeError("No Arrow type holds the time zones of these values.")
        if types != {datetime.datetime} and any(getattr(v, "nanosecond", 0) > 0 for v in objects):
            return pa.array(objects, pa.timestamp("ns", array.type.tz), from_pandas=True)
    return array


def _is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(value != value)


def _describe_column(name: str | None) -> str:
    return "A column" if name is None else f"Column {name!r}"


def _get_type_key(value: object) -> tuple[type, bool]:
    """Return the value's type, and whether it has a time zone."""
    return type(value), getattr(value, "tzinfo", None) is not None


def _is_nested(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return not _is_pandas_extension(data_type) and _is_nested(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return _is_nested(data_type.value_type)
    return bool(pa.types.is_nested(data_type))


def _is_pandas_extension(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a pandas period or interval."""
    return getattr(data_type, "extension_name", "").startswith("pandas.")


def _format_objects(objects: list[Any], with_units: bool, name: str | None) -> pa.Array:
    """Format values that have no common Arrow type: by type, then singly, and then with `str`."""
    groups = defaultdict[tuple[type, bool], list[int]](list)
    for index, value in enumerate(objects):
        groups[_get_type_key(value)].append(index)
    if len(groups) > 1:
        parts = [
            to_strings([objects[i] for i in group], with_units, name) for group in groups.values()
        ]
        return pa.concat_arrays(parts).take(np.concatenate([*groups.values()]).argsort())
    if len(objects) > 1:  # Arrow may hold some of the values
        return pa.concat_arrays([to_strings([value], with_units, name) for value in objects])
    for value_type in map(type, objects):
        if not any({"__str__", "__repr__"} & vars(base).keys() for base in value_type.__mro__[:-1]):
            raise ValueError(
                f"{_describe_column(name)} holds objects of type {value_type.__name__}, "
                "which have no string representation. Convert it to numbers or strings, or drop it."
            )
    return pa.array([None if _is_nan(v) else str(v) for v in objects], pa.large_string())


def _format_array(array: pa.Array, with_units: bool) -> pa.Array:
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return _format_array(array.dictionary, with_units).take(array.indices)
    if _is_pandas_extension(data_type):
        text = pa.array(np.asarray(array.to_pandas().astype(str), object), from_pandas=True)
        text = pc.if_else(array.is_valid(), text.cast(pa.large_string()), None)
        # An annual period needs a month, or it would be parsed as a number.
        return pc.replace_substring_regex(text, r"^(\d{4})$", r"\1-01")
    if isinstance(data_type, pa.UuidType):
        return pa.array([value and str(value) for value in array.to_pylist()], pa.large_string())
    if isinstance(data_type, pa.BaseExtensionType):
        is_boolean = isinstance(data_type, pa.Bool8Type)
        storage = array.storage.cast(pa.bool_()) if is_boolean else array.storage
        return _format_array(storage, with_units)
    suffix = ""
    if pa.types.is_timestamp(data_type):
        array = array.cast(pa.timestamp(data_type.unit))
        suffix = "Z" if data_type.tz else ""
    if pa.types.is_duration(data_type):
        seconds = array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
        array = pa.array(seconds, from_pandas=True)
        suffix = " s"
    if suffix and with_units:
        text = _format_array(array, with_units=False)
        return pc.binary_join_element_wise(text, *pa.array([suffix, ""], text.type))
    if pa.types.is_floating(array.type):
        return _format_floats(array)
    return array.cast(pa.large_string())


def _format_floats(array: pa.Array) -> pa.Array:
    """Format integral floats as integers, so that 1e+10 and 10000000000 are the same level."""
    text = array.cast(pa.large_string())
    array = array.cast(pa.float64())
    is_integral = pc.equal(pc.floor(array), array)
    is_exact = pc.less(pc.abs(array), MAX_EXACT_INTEGER)
    integers = pc.if_else(pc.and_(is_integral, is_exact), array, None).cast(pa.int64())
    return pc.coalesce(integers.cast(text.type), text)
