"""Every column type is read by value, or rejected with an error that names the column."""

import sqlite3
from collections import deque, namedtuple
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import permutations
from uuid import UUID

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_array_equal

from tabgrow.data.frame import Frame
from tabgrow.data.parsing.conversion import to_label_array

KEY = UUID(int=7)
EXPECTED_STRINGS = [
    (date(2024, 5, 6), "2024-05-06"),
    (datetime(2024, 5, 6, 7, 30), "2024-05-06 07:30:00.000000"),
    (datetime(2024, 5, 6, 7, tzinfo=UTC), "2024-05-06 07:00:00.000000Z"),
    (datetime(2024, 5, 6, 7, tzinfo=timezone(timedelta(hours=2))), "2024-05-06 05:00:00.000000Z"),
    (pd.Timestamp("2024-05-06 07:00:00.000000001"), "2024-05-06 07:00:00.000000001"),
    (np.datetime64("2024-05-06T07:00:01"), "2024-05-06 07:00:01"),
    (time(7, 30), "07:30:00.000000"),
    (time(7, 30, tzinfo=UTC), "07:30:00+00:00"),
    (timedelta(minutes=2), "120 s"),
    (True, "true"),
    (np.False_, "false"),
    (5, "5"),
    (2**53 + 1, "9007199254740993"),
    (2**70, "1180591620717411303424"),
    (np.uint64(2**64 - 1), "18446744073709551615"),
    (0.25, "0.25"),
    (np.float32(0.1), "0.1"),
    (Decimal("1.5"), "1.5"),
    (KEY, str(KEY)),
    ("a", "a"),
    (b"b", "b"),
    (None, None),
    (np.nan, None),
    (pd.NaT, None),
]
# Each function converts a dict of lists to a table with columns of Python objects.
OBJECT_CONTAINERS = {
    "records": lambda columns: [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ],
    "rows": lambda columns: list(zip(*columns.values(), strict=True)),
    "pandas": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": lambda columns: pl.DataFrame(columns, dict.fromkeys(columns, pl.Object)),
}


@pytest.mark.parametrize("container", OBJECT_CONTAINERS)
def test_object_is_read_independently_of_other_values(container):
    pairs = list(permutations(EXPECTED_STRINGS, 2))
    columns = {f"c{index}": [value for value, _ in pair] for index, pair in enumerate(pairs)}
    frame = Frame(OBJECT_CONTAINERS[container](columns))
    for index, pair in enumerate(pairs):
        assert frame.get_strings(index).to_pylist() == [expected for _, expected in pair], pair


def test_mixed_categories_keep_time_of_day():
    column = pd.Categorical([date(2024, 5, 6), None, datetime(2024, 5, 6, 7)])
    expected = ["2024-05-06", None, "2024-05-06 07:00:00.000000"]
    assert Frame(pd.DataFrame({"c": column})).get_strings(0).to_pylist() == expected


VIEWS = pa.array(["a", None, "b"], pa.string_view())
DECIMALS = [Decimal("1.5"), None, Decimal("-2.5")]
ARROW_COLUMNS = [
    (VIEWS, ["a", None, "b"]),
    (pa.array([b"a", None, b"\xff"], pa.binary_view()), ["a", None, r"b'\xff'"]),
    (pa.array([b"a", None, b"b"], pa.binary(1)), ["a", None, "b"]),
    (pa.DictionaryArray.from_arrays([2, None, 0], VIEWS), ["b", None, "a"]),
    (pc.run_end_encode(pa.array([1, 1, 1, 2]))[1:], ["1", "1", "2"]),
    (pa.RunEndEncodedArray.from_arrays([1, 2, 3], VIEWS), ["a", None, "b"]),
    (pa.array([0.5, None, 2], pa.float16()), ["0.5", None, "2"]),
    (pa.array(DECIMALS, pa.decimal32(5, 1)), ["1.5", None, "-2.5"]),
    (pa.array(DECIMALS, pa.decimal64(15, 1)), ["1.5", None, "-2.5"]),
    (pa.array(DECIMALS, pa.decimal256(50, 1)), ["1.5", None, "-2.5"]),
    (pa.array([KEY.bytes, None, KEY.bytes], pa.uuid()), [str(KEY), None, str(KEY)]),
    (pa.ExtensionArray.from_storage(pa.json_(VIEWS.type), VIEWS), ["a", None, "b"]),
    (pa.array([2, None, 0], pa.bool8()), ["true", None, "false"]),
    (pa.array([0, None, 0], pa.date64()), ["1970-01-01", None, "1970-01-01"]),
    (pa.nulls(3), [None] * 3),
]
ARROW_CONTAINERS = {
    "table": lambda array: pa.table({"c": pa.chunked_array([array[:1], array[1:]])}),
    "batch": lambda array: pa.record_batch({"c": array}),
    "dict": lambda array: {"c": array},
    "pandas": lambda array: pd.DataFrame({"c": pd.arrays.ArrowExtensionArray(array)}),
}


def assert_column_equals(table, expected):
    frame = Frame(table)
    assert frame.get_strings(0).to_pylist() == expected
    assert frame.take(np.array([2, 0])).get_strings(0).to_pylist() == [expected[2], expected[0]]
    assert frame.get_ordered_levels(0) is None
    if frame.is_numeric[0]:
        assert_array_equal(frame.get_numbers([0])[:, 0], np.array(expected, dtype=float))


@pytest.mark.parametrize("container", ARROW_CONTAINERS)
@pytest.mark.parametrize(("array", "expected"), ARROW_COLUMNS)
def test_arrow_type_is_read_by_value(container, array, expected):
    assert_column_equals(ARROW_CONTAINERS[container](array), expected)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, None, -3], pl.Int128),
        ([1, None, 2**100], pl.Int128),
        ([1, None, 2**128 - 1], pl.UInt128),
        ([0.5, None, 1.5], pl.Float16),
        ([KEY, None, UUID(int=8)], pl.Object),
        (DECIMALS, pl.Decimal(5, 1)),
        (["a", None, "b"], pl.Categorical),
        (["a", None, "b"], pl.Extension("custom", pl.String)),
        ([None] * 3, pl.Null),
    ],
)
def test_polars_type_is_read_by_value(values, dtype):
    series = pl.Series("c", values, dtype=dtype)
    for table in (series.to_frame(), {"c": series}):
        assert_column_equals(table, [value and str(value) for value in values])


def test_polars_integers_of_both_signs_are_read_together():
    table = pl.DataFrame(
        {"a": [-1], "b": [2], "c": [3]}, {"a": int, "b": pl.UInt64, "c": pl.Int128}
    )
    assert Frame(table).get_numbers([0, 1, 2]).tolist() == [[-1, 2, 3]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.arrays.SparseArray([1.0, np.nan, 0.5]), ["1", None, "0.5"]),
        (pd.arrays.SparseArray(["a", np.nan, "b"]), ["a", None, "b"]),
        (pd.array([2**64 - 1, None, 1], "UInt64"), [str(2**64 - 1), None, "1"]),
        (np.array([0.5, np.nan, 2], np.float16), ["0.5", None, "2"]),
        (np.array([0.5, np.nan, 1.5], np.longdouble), ["0.5", None, "1.5"]),
        (np.array([1, "NaT", 2], "m8[h]"), ["3600 s", None, "7200 s"]),
    ],
)
def test_pandas_and_numpy_types_are_read_by_value(values, expected):
    table = pd.DataFrame({"c": values})
    for container in (table, {"c": values}, {"c": table["c"]}):
        assert_column_equals(container, expected)


@pytest.mark.parametrize(
    "table",
    [
        pa.table({"tags": pa.array([["a"], []], pa.list_(pa.string_view()))}),
        pa.table({"tags": pa.array([{"k": "a"}, None], pa.struct({"k": pa.string_view()}))}),
        pa.table({"tags": pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2))}),
        pl.DataFrame({"tags": [["a"], []]}),
        pl.DataFrame([pl.Series("tags", [object(), object()], dtype=pl.Object)]),
        pd.DataFrame({"tags": ["a", {"k": 1}]}),
        pd.DataFrame({"tags": [object(), None]}),
    ],
)
def test_unsupported_type_raises_error_with_column_name(table):
    frame = Frame(table).take(np.array([1, 0]))
    with pytest.raises(ValueError, match="Column 'tags' holds"):
        frame.get_strings(0)


TABLE = pa.table({"b": [1, 2], "a": ["x", "y"]})
Row = namedtuple("Row", "b a")


class ArrowStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.__arrow_c_stream__(requested_schema)


class NamedArray:
    def __init__(self, columns):
        self.columns = columns

    def __array__(self, dtype=None, copy=None):
        return TABLE.to_pandas().to_numpy()


def fetch_sqlite_rows():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select 1 as b, 'x' as a union select 2, 'y'").fetchall()


@pytest.mark.parametrize(
    "make_table",
    [
        lambda: TABLE.to_batches()[0],
        TABLE.to_reader,
        TABLE.to_struct_array,
        lambda: TABLE.to_struct_array().combine_chunks(),
        ArrowStream,
        lambda: NamedArray(["b", "a"]),
        lambda: nw.from_native(TABLE.to_pandas()),
        lambda: [row for _, row in TABLE.to_pandas().iterrows()],
        lambda: list(TABLE.to_pandas().to_records(index=False)),
        lambda: TABLE.to_pandas().to_records(index=False).reshape(2, 1),
        lambda: deque([Row(1, "x"), Row(2, "y")]),
        lambda: [Row(1, "x"), {"a": "y", "b": 2}],
        fetch_sqlite_rows,
    ],
)
def test_container_keeps_column_names(make_table):
    frame = Frame(make_table())
    assert frame.names == ["b", "a"]
    assert [frame.get_display_values(0), frame.get_display_values(1)] == [[1, 2], ["x", "y"]]


def test_names_that_cannot_be_matched_are_rejected():
    with pytest.raises(TypeError, match=r"NamedArray.*by name"):
        Frame(NamedArray(["a"]))
    with pytest.raises(ValueError, match="1 of the 2 rows"):
        Frame([Row(1, "x"), ("y", 2)])


def test_series_rows_with_default_index_have_no_names():
    assert Frame([pd.Series([1, 2]), pd.Series([3, 4])]).names is None


@pytest.mark.parametrize(
    "convert", [list, pa.array, pl.Series, lambda values: pl.Series(values, dtype=pl.Int128)]
)
def test_large_integer_labels_stay_distinct_beside_missing_values(convert):
    labels = [2**60 + 1, 2**60 + 2]
    assert to_label_array(convert([*labels, None]))[:2].tolist() == labels
    assert to_label_array([*labels, np.nan])[:2].tolist() == labels
