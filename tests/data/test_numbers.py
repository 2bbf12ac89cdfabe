"""Numbers with units, currencies or many digits are parsed without loss."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1 kg", "500g", "2 lbs", "1,5 KG", "7 lb 4 oz"], [1, 0.5, 0.907185, 1.5, 3.288545]),
        (["50 m²", "60m2", "1,000 sq ft", "1 ha"], [50, 60, 92.90304, 1e4]),
        (["5 km", "300 m", "1 mile", "5'11\""], [5000, 300, 1609.344, 1.8034]),
        (["90 min", "2h", "5m", "1 hr 30 mins", "1 day"], [5400, 7200, 300, 5400, 86400]),
        (["512 MB", "2GB", "1 TB", "3 B"], [512e6, 2e9, 1e12, 3]),
        (["$500", "$1.2M", "$30k", "2B USD"], [500, 1.2e6, 3e4, 2e9]),
        (["-5 °C", "212°F", "20℃"], [-5, 100, 20]),
        (["1 room", "3 Rooms", "10+ rooms", "<2 rooms"], [1, 3, 10, 2]),
        (["$5/hr", "$7.50/hr"], [5, 7.5]),
        (["70", "80 kg", "1e2 kg"], [70, 80, 100]),
        (["12%", "30", "(5%)"], [0.12, 0.3, -0.05]),
        (["12%", "0.3"], [0.12, 0.3]),
        (["1 day, 2:00:00", "2:00:00", "-1 day, 23:00:00"], [93600, 7200, -3600]),
        (["PT1H30M", "P1D", "-PT0.5S", "-1h 30m"], [5400, 86400, -0.5, -5400]),
    ],
)
def test_numbers_with_units_are_converted_to_base_unit(fit_column, values, expected):
    fitted = fit_column(values)
    assert_allclose(fitted.read(values), expected, rtol=1e-6)
    assert_array_equal(np.vstack([fitted.encode([value]) for value in values]), fitted.x)


@pytest.mark.parametrize(
    "codes",
    [
        ["1A", "2A"],
        ["1 Main St", "2 Main St"],
        ["3G", "4G"],
        ["1st", "2nd"],
        ["5 kg", "3 km"],
        ["18-25 y", "26-40 y"],
    ],
)
def test_codes_and_ranges_are_categories(fit_column, codes):
    assert fit_column(codes).column.role == "category"


def test_rare_unit_among_unitless_numbers_is_missing(fit_column):
    with pytest.warns(UserWarning, match="'6 months' count as missing"):
        assert np.isnan(fit_column([*map(str, range(20, 60)), "6 months"]).x[-1])


@pytest.mark.parametrize(
    ("training_values", "equivalent", "invalid"),
    [
        (["1 kg", "0 kg"], [["1000 g", "0"]], [[1, 0], ["1", "0"], ["1 km"], ["1%"]]),
        (["12%", "5%"], [["12 %", "5 percent"]], [[12, 5], [0.12], ["12"]]),
        ([12, 5], [["$12", "5 EUR"]], [["12%"], ["12 kg"], ["1h 5m"]]),
        (["$12", "$5"], [[12, 5], ["USD 12", "5 $"]], [["€12"], ["Â£12"]]),
        (["2 rooms", "1 room"], [["2 ROOMS", "1 rooms"]], [[2], ["2 floors"]]),
    ],
)
def test_other_unit_is_converted_or_rejected(fit_column, training_values, equivalent, invalid):
    fitted = fit_column(training_values)
    for values in equivalent:
        assert_array_equal(fitted.encode(values), fitted.x)
    for values in invalid:
        with pytest.raises(ValueError, match="Column 'c' holds numbers"):
            fitted.encode(values)


def test_mixed_currencies_are_rejected(fit_column):
    with pytest.raises(ValueError, match=r"'c' has amounts in '\$', '€'"):
        fit_column(["$1", "2 €"])


@pytest.mark.parametrize(
    "milliseconds",
    [
        [0, 1, 10**10],
        [-1, -3_600_000, 10**10],
        [1000, 60_000, 3_600_000, 86_400_000, -86_400_000, 10**10],
        [*np.random.default_rng(0).integers(-(10**9), 10**9, 50).tolist(), 10**10],
    ],
    ids=["small", "negative", "whole_units", "random"],
)
def test_durations_are_equal_in_every_format(fit_column, milliseconds):
    durations = pd.Series(pd.to_timedelta(milliseconds, "ms"))
    representations = [
        durations,
        durations.astype(str),
        [str(dt.timedelta(milliseconds=count)) for count in milliseconds],
        [duration.isoformat() for duration in durations],
        *(pl.Series(durations).dt.to_string(style).to_list() for style in ("iso", "polars")),
    ]
    for training_values in representations[:3]:
        fitted = fit_column(training_values)
        for values in representations:
            assert_allclose(fitted.read(values), durations.dt.total_seconds(), atol=1e-6)
    with pytest.raises(ValueError, match="'c' holds numbers in s"):
        fitted.encode(milliseconds)


@pytest.mark.parametrize("value_type", [int, str])
def test_integers_beyond_float_precision_stay_distinct(fit_column, value_type):
    numbers = [value_type(2**60 + 3 * n * n) for n in range(30)]
    codes = fit_column(numbers * 3)
    measurements = fit_column(numbers)
    assert (codes.column.role, measurements.column.role) == ("category", "number")
    for fitted in (codes, measurements):
        assert (np.diff(fitted.encode([*map(str, numbers)])[:, 0]) > 0).all()
        assert_array_equal(fitted.encode([*map(int, numbers)]), fitted.x[:30])
        with pytest.raises(ValueError, match="Column 'c'"):
            fitted.encode([*map(float, numbers)])


@pytest.mark.parametrize("distant_values", [[0], [-1, 9e15], 5e12 + np.arange(200), np.arange(300)])
@pytest.mark.parametrize("step", [1, 0.25])
def test_close_values_stay_distinct_beside_distant_values(fit_column, distant_values, step):
    values = np.sort([*distant_values, *(1.7e12 + step * np.arange(200))])
    fitted = fit_column(values)
    assert (np.diff(fitted.x[:, 0]) > 0).all()
    assert_array_equal(fitted.encode(values), fitted.x)
    assert (np.diff(fitted.encode([-1e13, 1e9, 1e12, np.inf])[:, 0]) > 0).all()
