"""One interface to pandas, polars, Arrow and NumPy tables."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.inputs import MAX_ELEMENTS, normalize_input, to_2d_array
from tabgrow.data.parsing.conversion import to_arrow
from tabgrow.data.parsing.conversion import to_strings as to_strings

MAX_ROWS = 10_000_000
MAX_COLUMNS = 100_000
_NUMPY_FLOAT_DTYPES = {np.dtype(np.float32), np.dtype(np.float64)}

type Index = NDArray[np.int64] | Sequence[int] | slice


class Frame:
    """A table whose columns are read by index: numeric ones in bulk, and any one as strings.

    `formats` maps a column's name to the decimal separator or date order detected in its file.
    """

    names: list[str] | None  # None for an array without column names
    # Each column's storage type. A column of strings such as "1.5" is not numeric.
    is_numeric: NDArray[np.bool_]
    is_integer: NDArray[np.bool_]
    is_categorical: NDArray[np.bool_]
    _array: Any  # None if the columns are read from `_frame`

    def __init__(self, table: Any, formats: dict[str, str] | None = None) -> None:
        self._native = normalize_input(table)
        self.formats = formats or {}
        if nw.dependencies.is_into_dataframe(self._native):
            self._wrap_data_frame(self._native)
        else:
            self._wrap_array(self._native)

    def _wrap_data_frame(self, table: Any) -> None:
        is_pandas = nw.dependencies.is_pandas_dataframe(table)
        labels = table.columns.tolist() if is_pandas else getattr(table, "column_names", [])
        names = [str(label) for label in labels]
        check_unique_names(names)
        if is_pandas and names and set(table.dtypes.tolist()) <= _NUMPY_FLOAT_DTYPES:
            self._wrap_array(table.to_numpy(np.float64))  # avoids per-column work on a wide table
            self.names = names
            return
        if is_pandas:
            table = table.set_axis(names, axis=1)
        self._frame = nw.from_native(table, eager_only=True)
        self._array = None
        schema = self._frame.schema
        self.names = schema.names()
        self.n_rows = len(self._frame)
        dtypes = schema.dtypes()
        is_float = np.array([dtype.is_float() for dtype in dtypes], bool)
        self.is_integer = np.array([dtype.is_integer() for dtype in dtypes], bool)
        self.is_numeric = self.is_integer | is_float
        self.is_categorical = np.array([d in (nw.Categorical, nw.Enum) for d in dtypes], bool)

    def _wrap_array(self, table: Any) -> None:
        self._array = to_2d_array(table)
        self.names = None
        self.n_rows, n_columns = self._array.shape
        self.is_integer = np.full(n_columns, self._array.dtype.kind in "iu")
        self.is_numeric = np.full(n_columns, self._array.dtype.kind in "iuf")
        self.is_categorical = np.zeros(n_columns, bool)

    @property
    def n_columns(self) -> int:
        return len(self.is_numeric)

    @cached_property
    def column_labels(self) -> list[str]:
        """The column names, or x0, x1 and so on if the table has none."""
        return self.names or [f"x{index}" for index in range(self.n_columns)]

    @property
    def index(self) -> Any:
        """The row index of a pandas table, or None for any other table."""
        return self._native.index if nw.dependencies.is_pandas_dataframe(self._native) else None

    def to_native(self, rows: Index = slice(None), columns: Index = slice(None)) -> Any:
        """Return the selected rows and columns as a table of the input's library."""
        if nw.dependencies.is_pandas_dataframe(self._native):
            return self._native.iloc[rows, columns]
        if self._array is not None:
            return self._array[rows][:, columns]
        return self._frame[rows, columns].to_native()

    def __reduce__(self) -> tuple[Any, ...]:
        return Frame, (self._native, self.formats)

    def take(self, rows: Index) -> Frame:
        return Frame(self.to_native(rows), self.formats)

    def get_numbers(self, column_indices: Sequence[int]) -> NDArray[np.float64]:
        """Return numeric columns as an array (row, column), with NaN for missing values."""
        if self._array is not None:
            return np.asarray(self._array[:, column_indices], dtype=np.float64)
        if not column_indices:
            return np.empty((self.n_rows, 0))
        block = self._frame[:, list(column_indices)]
        if block.implementation.is_pyarrow():  # narwhals would add overhead for each column
            columns = [column.to_numpy() for column in block.to_native().columns]
            return np.array(columns, dtype=np.float64).T
        if block.implementation.is_polars():  # the supertype of Int64 and UInt64 is Int128
            return block.to_native().cast(float).to_numpy()
        values = block.to_numpy()
        if values.dtype == object:  # pandas' nullable types
            columns = [np.asarray(column.to_arrow(), float) for column in block.iter_columns()]
            values = np.array(columns).T
        return np.asarray(values, dtype=np.float64)

    def get_strings(self, column_index: int) -> pa.Array:
        """Return a column as strings, in a format that does not depend on its storage type."""
        name = self.column_labels[column_index]
        return to_strings(self._get_column(column_index), with_units=True, name=name)

    def get_display_values(self, column_index: int) -> list[float | str | None]:
        """Return a numeric column as floats, and any other column as strings."""
        if self.is_numeric[column_index]:
            return self.get_numbers([column_index])[:, 0].tolist()
        return self.get_strings(column_index).to_pylist()

    def get_ordered_levels(self, column_index: int) -> pa.Array | None:
        """Return the levels of an ordered categorical column in ascending order, or else None."""
        if not self.is_categorical[column_index]:
            return None
        values = self._get_column(column_index)
        if nw.dependencies.is_pandas_series(values) and values.dtype == "category":
            if not values.cat.ordered:
                return None
            return to_strings(values.cat.categories, with_units=True)
        array = to_arrow(values, self.column_labels[column_index])
        is_ordered = pa.types.is_dictionary(array.type) and array.type.ordered
        return to_strings(array.dictionary, with_units=True) if is_ordered else None

    def _get_column(self, column_index: int) -> Any:
        """Return a column in a container that `conversion.py` supports."""
        if self._array is not None:
            return self._array[:, column_index]
        column = self._frame.get_column(self.column_labels[column_index])
        is_supported = column.implementation.is_pandas() or column.implementation.is_polars()
        return column.to_native() if is_supported else column.to_arrow()


def check_unique_names(names: Sequence[str]) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The table has more than one column named {duplicates}. Rename them.")


def check_table_size(n_rows: int, n_columns: int) -> None:
    """Raise a `ValueError` if a training table is empty or exceeds the size limits."""
    if not (0 < n_rows <= MAX_ROWS and 0 < n_columns <= MAX_COLUMNS):
        limit = f"1 to {MAX_ROWS:,} rows and 1 to {MAX_COLUMNS:,} columns"
    elif n_rows * n_columns > MAX_ELEMENTS:
        limit = f"at most {MAX_ELEMENTS:,} values"
    else:
        return
    raise ValueError(
        f"The table has {n_rows:,} rows and {n_columns:,} columns. It must have {limit}."
    )


def to_frame(table: Any) -> Frame:
    return table if isinstance(table, Frame) else Frame(table)
