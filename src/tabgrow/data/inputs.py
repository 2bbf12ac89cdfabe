"""Convert the supported containers to a data frame or an array, preserving column names."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.parsing.conversion import (
    get_normalized_type,
    narrow_polars_integers,
    normalize_layout,
    normalize_table,
    to_arrow,
)

MAX_ELEMENTS = 1_000_000_000
_NAME_ATTRIBUTES = ("column_names", "colnames", "columns")


def normalize_input(table: Any) -> Any:
    """Return a data frame if `table` has column names, and otherwise `table` itself."""
    if isinstance(table, nw.DataFrame):
        table = table.to_native()
    if nw.dependencies.is_pandas_dataframe(table):
        return _normalize_pandas(table)
    if nw.dependencies.is_polars_dataframe(table):
        has_int128 = any(str(dtype).endswith("Int128") for dtype in set(table.dtypes))
        return table.with_columns(map(narrow_polars_integers, table)) if has_int128 else table
    if nw.dependencies.is_polars_lazyframe(table):
        raise TypeError("X must be a table or array in memory, not a LazyFrame.")
    if isinstance(table, pa.Table):
        return normalize_table(table)
    if nw.dependencies.is_into_dataframe(table):
        return table
    if _is_arrow_tabular(table):
        return normalize_table(pa.table(table))
    if (columns := _get_named_columns(table)) is None:
        return table
    names = [name for name, _ in columns]
    return pa.table([to_arrow(values, name) for name, values in columns], names)


def _normalize_pandas(table: Any) -> Any:
    """Apply `normalize_layout` to the columns that are backed by Arrow."""
    arrow_dtype = nw.dependencies.get_pandas().ArrowDtype
    for index, dtype in enumerate(table.dtypes.tolist()):
        if (
            type(dtype) is arrow_dtype
            and get_normalized_type(dtype.pyarrow_dtype) != dtype.pyarrow_dtype
        ):
            array = normalize_layout(pa.array(table.iloc[:, index]))
            table = table.copy(deep=False)
            table.isetitem(index, arrow_dtype(array.type).__from_arrow__(array))
    return table


def _is_arrow_tabular(table: Any) -> bool:
    """Whether `table` exports records through the Arrow PyCapsule interface."""
    if nw.dependencies.is_pandas_series(table) or nw.dependencies.is_polars_series(table):
        return False
    if isinstance(table, pa.Array | pa.ChunkedArray):
        return bool(pa.types.is_struct(table.type))
    return hasattr(table, "__arrow_c_stream__") or hasattr(table, "__arrow_c_array__")


def _to_record(row: Any) -> Mapping[Any, Any] | None:
    """Return a row's values by field name, or None if its fields have no names."""
    if isinstance(row, (dict, Mapping)):  # the first test is much faster
        return row
    if isinstance(row, np.void):
        names = row.dtype.names
    elif hasattr(row, "keys"):  # a pandas Series, or a database driver's row
        names = row.keys()
    else:  # a named tuple, or a Spark row
        names = getattr(row, "_fields", None) or getattr(row, "__fields__", None)
    if names is None or not any(isinstance(name, str) for name in names):
        return None
    if len(record := dict(zip(names, row, strict=True))) < len(names):
        raise ValueError(f"A row of X has duplicate field names: {list(names)}. Rename them.")
    return record


def _rows_to_columns(rows: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """Return None if no row has field names."""
    if set(map(type, rows)) <= {list, tuple, np.ndarray}:
        return None
    records = [record for row in rows if (record := _to_record(row)) is not None]
    if not records:
        return None
    if len(records) < len(rows):
        raise ValueError(
            f"Only {len(records):,} of the {len(rows):,} rows of X have field names. Pass all rows "
            "as records, or none."
        )
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def _get_array_columns(table: Any) -> list[tuple[str, Any]] | None:
    """Return the columns of an array-like object that has column names, else None."""
    names = next((getattr(table, a) for a in _NAME_ATTRIBUTES if hasattr(table, a)), None)
    if len(getattr(table, "dims", ())) == 2:  # xarray
        names = table.indexes.get(table.dims[1])
    if names is None:
        return None
    array = np.asarray(table)
    if array.dtype.names and array.ndim == 1:
        return [(name, array[name]) for name in array.dtype.names]
    if array.ndim != 2 or not isinstance(names, Collection) or len(names) != array.shape[1]:
        raise TypeError(
            f"X is a {type(table).__name__}, whose columns cannot be matched by name. Convert it "
            "to a pandas, polars or Arrow table."
        )
    return list(zip(map(str, names), array.T, strict=True))


def _get_named_columns(table: Any) -> list[tuple[str, Any]] | None:
    """Return the name and values of each column, or None if `table` has no column names."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        if table.size != len(table):
            raise ValueError(f"X must have one record per row, but has shape {table.shape}.")
        table = {name: table.reshape(-1)[name] for name in table.dtype.names}
    elif isinstance(table, Sequence) and not isinstance(table, str | bytes):
        table = _rows_to_columns(table) or table
    elif not isinstance(table, Mapping) and not nw.dependencies.is_pandas_series(table):
        return _get_array_columns(table)
    if not isinstance(table, Mapping) or _is_sparse(table):
        return None
    return _get_mapping_columns(table)


def _get_mapping_columns(table: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Return the name and values of each column of a dict of columns, or of a single record."""
    columns = list(table.values())
    is_scalar = [isinstance(c, str | bytes) or not hasattr(c, "__len__") for c in columns]
    if all(is_scalar):  # a single record
        columns = [[value] for value in columns]
    elif any(is_scalar) or len({len(column) for column in columns}) > 1:
        raise ValueError("X is a dict of columns, so each must have one value for every row.")
    is_series = nw.dependencies.is_pandas_series
    indices = [list(c.keys()) for c in columns if isinstance(c, Mapping) or is_series(c)]
    if any(index != indices[0] for index in indices):
        raise ValueError("X is a dict of columns whose indexes differ. Pass a data frame.")
    columns = [list(c.values()) if isinstance(c, Mapping) else c for c in columns]
    return [(str(name), column) for name, column in zip(table, columns, strict=True)]


def to_2d_array(table: Any) -> NDArray[Any]:
    """Return `table` as a dense array (row, column).

    scikit-learn's errors for invalid input print the data, which may be confidential. These do not.
    """
    if _is_sparse(table):
        if np.prod(table.shape, dtype=float) > MAX_ELEMENTS:
            raise ValueError(
                f"X is a sparse matrix of shape {table.shape}, and the limit is {MAX_ELEMENTS:,} "
                "values, zeros included. Pass fewer rows or columns."
            )
        table = table.toarray()
    if isinstance(table, list | tuple):  # NumPy would coerce numbers to strings in a mixed list
        table = np.array(table, dtype=object)
    if isinstance(table, np.ma.MaskedArray):
        table = np.where(np.ma.getmaskarray(table), np.array(None), table.data)
    array = np.asarray(table)
    if not array.ndim:
        raise TypeError(f"X must be a table or array in memory, not a {type(table).__name__}.")
    if array.ndim == 1:
        raise ValueError(
            "X must have rows of equal length, but has one dimension. Reshape your data: pass "
            "[row] for a single row, or a table of one column for a single column."
        )
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: X holds complex numbers.")
    if array.ndim == 2 and array.shape[1]:
        return array
    from sklearn.utils import check_array  # slow to import; used only for its error messages

    return check_array(
        array, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X"
    )


def _is_sparse(table: Any) -> bool:
    """Check without importing SciPy, which is slow. A sparse matrix implies it is imported."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(table)
