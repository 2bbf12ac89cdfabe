import datetime as dt
import json
from dataclasses import fields, replace
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import TabGrowClassifier
from tabgrow.data import column_types
from tabgrow.data.column_types.serialization import deserialize_column, serialize_column
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.frame import Frame
from tabgrow.data.parsing.dates import parse_dates
from tabgrow.data.parsing.strings import parse_numbers
from tabgrow.data.roles.schema_inference import infer_frame_schema


def fit_schema(table):
    """Return the schema and the features of `table`."""
    return infer_frame_schema(Frame(table))[:2]


def encode_table(schema, table):
    frame = Frame(table)
    return schema.encode(frame, {name: index for index, name in enumerate(frame.column_labels)})


def make_table(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


SCALARS = st.none() | st.floats() | st.integers() | st.booleans() | st.text()
COLUMN_SPECS = [
    column_types.NumberColumn("c"),
    column_types.DateColumn("c"),
    column_types.CategoryColumn("c"),
    column_types.HashedCategoryColumn("c"),
    column_types.TextColumn("c"),
    column_types.VocabularyTextColumn("c"),
    column_types.IdColumn("c"),
    column_types.IgnoredColumn("c", ExclusionReason.from_duplicate("other")),
    column_types.DeclaredColumn("c", "time"),
]
DAYS = [dt.date(2024, 1, 31), None, dt.date(1969, 7, 20)]
EQUIVALENT_TABLES = {
    "numbers": [
        make_table([1.0, np.nan, 30.0]),
        make_table([1, None, 30], "Int64"),
        make_table([1, None, 30], "int64[pyarrow]"),
        make_table([1, pd.NA, "30"], object),
        make_table([Decimal(1), None, Decimal("30.00")]),
        make_table([" 1", "N/A", "30.0"]),
        make_table(["1", "#DIV/0!", "3e1"]),
        pl.DataFrame({"c": [1, None, 30]}),
        pa.table({"c": pa.chunked_array([[1], [None, 30]])}),
    ],
    "booleans": [
        make_table([True, None, False], "boolean"),
        make_table([True, np.nan, False], object),
        make_table(["TRUE", "", "false"]),
        make_table([1.0, np.nan, 0.0]),
        pl.DataFrame({"c": [True, None, False]}),
    ],
    "categories": [
        make_table(["b", None, "a"]),
        make_table(["b ", np.nan, "a"], object),
        make_table(["b", "NA", "a"], "category"),
        pl.DataFrame({"c": ["b", None, "a"]}),
        pl.DataFrame({"c": ["b", None, "a"]}, schema={"c": pl.Categorical}),
        pa.table({"c": pa.array(["b", None, "a"]).dictionary_encode()}),
    ],
    "dates": [
        make_table(DAYS),
        make_table(pd.to_datetime(DAYS)),
        make_table(pd.to_datetime(DAYS, utc=True).tz_convert("Asia/Kolkata")),
        make_table(["2024-01-31", "", "1969-07-20T02:30+02:30"]),
        make_table(["31/01/2024", "n/a", "20 July 1969"]),
        make_table(["31.01.24", None, "Sun, Jul 20th, 1969 12:00 AM"], "category"),
        pl.DataFrame({"c": DAYS}),
    ],
}


@pytest.mark.parametrize("tables", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_features_do_not_depend_on_source_type(tables):
    expected = fit_schema(tables[0])[1]
    assert np.isnan(expected[1, 0])
    assert expected[0, 0] != expected[2, 0]
    for training_table in tables:
        schema, x = fit_schema(training_table)
        assert_array_equal(x, expected)
        for query_table in tables:
            assert_array_equal(encode_table(schema, query_table), expected)


def test_arrays_and_lists_give_the_same_features_as_frames(customers):
    X, _ = customers
    expected = fit_schema(X)[1]
    assert_array_equal(fit_schema(X.to_numpy())[1], expected)
    assert_array_equal(fit_schema(X.to_numpy().tolist())[1], expected)


@pytest.mark.parametrize("numbers", [range(30), [1, 2, 3, 4, 5] * 6], ids=["unique", "repeated"])
def test_number_column_treats_words_as_missing_and_rejects_dates(fit_column, numbers):
    with pytest.warns(UserWarning, match="'c' holds numbers, so 'pending' count"):
        fitted = fit_column([*map(str, numbers), "<0.1", "pending"])
    assert np.isnan(fitted.x[:, 0]).tolist() == [False] * 31 + [True]
    assert np.isnan(fitted.encode(["pending"])).all()
    with pytest.warns(UserWarning, match="so 'declined' count as missing"):
        assert np.isnan(fitted.encode(["declined"])).all()
    with pytest.raises(ValueError, match="'c' holds numbers, so '2024-01-31' cannot"):
        fitted.encode(["2024-01-31"])


def test_number_column_uses_fitted_decimal_separator(fit_column):
    fitted = fit_column(["1.234", "0,5", "7"])
    assert_array_equal(fitted.encode(["1.234"]), fitted.encode([1234]))


def test_date_column_uses_fitted_date_order_and_rejects_the_other(fit_column):
    fitted = fit_column(["01/02/2024", "31/01/2024", "15/03/2024"])
    assert_array_equal(fitted.encode(["01/02/2024"]), fitted.x[:1])
    assert_array_equal(fitted.encode([dt.date(2024, 2, 1)]), fitted.x[:1])
    for value in ("01/31/2024", "45322"):
        with pytest.raises(ValueError, match=f"holds day-first dates, so '{value}' cannot"):
            fitted.encode([value])


def test_ambiguous_date_order_raises(fit_column):
    with pytest.raises(ValueError, match="'01/02/2024', which could begin with the day or"):
        fit_column(["01/02/2024", "01/03/2024"])


@given(st.lists(st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2049, 12, 31)), min_size=1))
@settings(max_examples=10)
def test_parse_dates_gives_the_same_days_in_every_format(timestamps):
    date_formats = ["%Y/%m/%d", "%d/%m/%y", "%d.%m.%Y", "%d-%b-%y", "%A, %B %d, %Y"]
    time_formats = [" %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%SZ"]
    formats = [date + time for date in date_formats for time in time_formats]
    strings = pa.array([value.strftime(pattern) for value in timestamps for pattern in formats])
    epoch = dt.datetime(1970, 1, 1)
    days = [(value.replace(microsecond=0) - epoch) / dt.timedelta(days=1) for value in timestamps]
    actual = parse_dates(strings).select_order("day-first")
    assert_allclose(actual, np.repeat(days, len(formats)), rtol=0, atol=1e-9)


def test_parse_dates_rejects_strings_that_only_resemble_dates():
    strings = pa.array(["2023-02-29", "1.2.10", "12-34-56", "5 6 7", "mars 3 4"])
    assert np.isnan(parse_dates(strings)).all()


def test_parsers_accept_signs_units_and_time_zones():
    text = ["$1,200.50", "(5)", "12%", "<0.1", "\N{MINUS SIGN}3", "1e3", "1,5", "1 2", "a", None]
    expected = [1200.5, -5, 0.12, 0.1, -3, 1000, 1.5] + [np.nan] * 3
    assert_allclose(parse_numbers(pa.array(text)), expected)
    text = ["1970-01-02", "1970-01-01 12:00:00.0", "1970-01-01T05:30-00:30", "1970-13-01", None]
    assert_allclose(parse_dates(pa.array(text)).select_order(""), [1, 0.5, 0.25, np.nan, np.nan])


def test_classifier_learns_weekday_and_hour_from_timestamps(rng):
    timestamps = pd.to_datetime(1.6e9 + rng.integers(10**8, size=350), unit="s")
    X = pd.DataFrame({"timestamp": timestamps})
    y = np.where(
        timestamps.day_of_week > 4, "weekend", np.where(timestamps.hour < 7, "night", "day")
    )
    assert TabGrowClassifier().fit(X[:250], y[:250]).score(X[250:], y[250:]) > 0.97


def test_classifier_learns_from_words_in_free_text(rng):
    y = rng.random(150) < 0.5
    prefixes = [" ".join(rng.choice(list("abcdefghij"), 6)) for _ in y]
    X = make_table(np.char.add(prefixes, np.where(y, ", Broken!", ", lovely.")))
    model = TabGrowClassifier(mode="instant").fit(X[:100], y[:100])
    assert model.roles_ == {"c": "text"}
    assert model.score(X[100:], y[100:]) == 1
    assert np.isfinite(model.predict_proba(make_table([None]))).all()


@pytest.mark.parametrize("nested", [pl.DataFrame({"c": [[1], [2]]}), make_table([[1], [2]])])
def test_column_of_lists_raises_with_its_name(nested):
    with pytest.raises(ValueError, match="'c' holds lists"):
        fit_schema(nested)


@pytest.mark.parametrize(
    "values", [1.7e12 + np.arange(50), 1e-300 * np.arange(50), 1e300 * np.arange(50)]
)
def test_extreme_values_stay_distinct_in_float32(values):
    assert (np.diff(fit_schema(make_table(values))[1][:, 0]) > 0).all()


@pytest.mark.filterwarnings("ignore:Column")
@given(st.lists(SCALARS, min_size=1, max_size=8))
def test_encode_gives_the_training_features_for_each_single_row(values):
    table = make_table(values, object)
    schema, x = fit_schema(table)
    assert not np.isinf(x).any()
    for row in range(len(values)):
        assert_array_equal(encode_table(schema, table[row : row + 1]), x[row : row + 1])


def make_different_value(value):
    if isinstance(value, str | list):
        return "other" if isinstance(value, str) else ["other"]
    return not value if isinstance(value, bool | None) else value + 1


@pytest.mark.parametrize("spec", COLUMN_SPECS, ids=lambda spec: type(spec).__name__)
def test_serialize_column_stores_every_field(spec):
    """Encoders are compared by identity, so the tests of text cover those."""
    for field in fields(spec):
        if field.name not in ("encoder", "reason"):
            value = make_different_value(getattr(spec, field.name))
            spec = replace(spec, **{field.name: value})
    assert deserialize_column(json.loads(json.dumps(serialize_column(spec)))) == spec
