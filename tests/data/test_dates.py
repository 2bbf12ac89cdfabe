"""Dates, periods and time zones are parsed to the same values from every format."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal


def to_days(dates):
    return np.array(dates, "datetime64[D]").astype(float)


@pytest.mark.parametrize(
    ("first_day", "formats"),
    [
        ("1963-09-01", "Sep-63|Sept '63|SEP63|September 1963|1963-09|1963/09|09/1963|1963M09"),
        ("2021-07-01", "2021Q3|2021-Q3|2021 q3|Q3 2021|Q3-21|3Q21"),
        ("2021-02-01", "2021-W05|2021W05|2021-W05-1|Week 5, 2021|2021-02-01/2021-02-07"),
    ],
    ids=["month", "quarter", "week"],
)
def test_period_is_parsed_as_its_first_day(fit_column, first_day, formats):
    periods = formats.split("|")
    fitted = fit_column([*periods, "2000-01-01"])
    assert_array_equal(fitted.read(periods), to_days([first_day] * len(periods)))


@pytest.mark.parametrize("codes", [["Deck-12", "Mark-11"], ["Q1", "Q2"], ["2019-20", "2020-21"]])
def test_codes_that_resemble_periods_are_categories(fit_column, codes):
    assert fit_column(codes).column.role == "category"


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "D", "h"])
def test_pandas_periods_equal_their_strings_and_start_times(fit_column, frequency):
    periods = pd.Series([*pd.period_range("2015-01-05", periods=30, freq=frequency), None])
    fitted = fit_column(periods)
    assert fitted.column.role == "date"
    assert_array_equal(fitted.encode(periods.astype(str)), fitted.x)
    assert_array_equal(fitted.encode(periods.dt.start_time), fitted.x)


@pytest.mark.parametrize(("start", "end"), [("1961", "1999"), ("1935", "2005"), ("1995", "2030")])
def test_century_of_two_digit_years_is_inferred_from_column(fit_column, start, end):
    months = pd.date_range(start, end, freq="5MS")
    abbreviated = months.strftime("%b-%y")
    for training_values in (months, abbreviated):
        assert_array_equal(fit_column(training_values).read(abbreviated), to_days(months))


def test_time_zone_is_converted_but_cannot_be_added_or_removed(fit_column):
    local = pd.date_range("2023-01-01 09:00", periods=9, freq="1000h", tz="America/Los_Angeles")
    zoned = fit_column(local)
    naive = fit_column(local.tz_localize(None))
    for zoned_values in (local.tz_convert("UTC"), local.astype(str), local.to_pydatetime()):
        assert_array_equal(zoned.encode(zoned_values), zoned.x)
        with pytest.raises(ValueError, match="'c' was fitted on times without a time zone"):
            naive.encode(zoned_values)
    for naive_values in (local.tz_localize(None), local.strftime("%Y-%m-%d %H:%M")):
        with pytest.raises(ValueError, match="'c' was fitted on times with a time zone"):
            zoned.encode(naive_values)
    with pytest.raises(ValueError, match="'c' holds dates"):
        zoned.encode(local.strftime("%Y-%m-%d %H:%M %Z"))
