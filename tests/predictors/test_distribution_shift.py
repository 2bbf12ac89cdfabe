"""Later dates, values past the training range, new levels and new missing values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tabgrow import TabGrowClassifier, TabGrowRegressor, load


def predict_interval(model, X):
    return model.predict_quantiles(X, [0.05, 0.95]).T


def compute_coverage(model, X, y):
    low, high = predict_interval(model, X)
    return np.mean((low <= y) & (y <= high))


def make_daily_table(rng, count, step="D"):
    dates = pd.date_range("2019-01-01", periods=count, freq=step)
    return pd.DataFrame({"date": dates, "price": rng.normal(size=count)})


@pytest.mark.parametrize("step", ["D", "3D"], ids=["under a year", "years"])
def test_linear_time_trend_is_extrapolated_with_widening_intervals(step, rng, tmp_path):
    X = make_daily_table(rng, 450, step)
    y = np.arange(450) / 20 + X["price"] + rng.normal(0, 0.3, 450)
    TabGrowRegressor(mode="instant").fit(X[:300], y[:300]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.roles_["date"] == "time"
    assert np.abs(model.predict(X[300:]) - y[300:]).mean() < 0.7
    assert compute_coverage(model, X[300:], y[300:]) > 0.85
    widths = np.diff(predict_interval(model, X.iloc[[310, 380, 449]].assign(price=0)), axis=0)[0]
    assert widths[0] < widths[1] < widths[2]


def test_partial_season_is_not_extrapolated_as_trend(rng):
    X = make_daily_table(rng, 330)
    y = (
        2 * np.sin(np.arange(330) * 2 * np.pi / 365 - 2.4) ** 3
        + X["price"]
        + rng.normal(0, 0.3, 330)
    )
    model = TabGrowRegressor(mode="instant").fit(X[:230], y[:230])
    assert model.predict(X[300:].assign(price=0)).max() < 1
    assert compute_coverage(model, X[230:], y[230:]) > 0.75


def test_complete_seasons_are_forecast(rng):
    X = make_daily_table(rng, 550, "2D")
    y = 2 * np.sin(np.arange(550) * 4 * np.pi / 365.25) + X["price"] + rng.normal(0, 0.3, 550)
    assert TabGrowRegressor(mode="instant").fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.9


def test_time_role_does_not_change_predictions_within_training_period(rng):
    X = make_daily_table(rng, 300)
    y = np.sin(np.arange(300) / 9) + X["price"] > 0
    with_time, without_time = (
        TabGrowClassifier(mode="instant", roles=roles).fit(X[::2], y[::2])
        for roles in (None, {"date": "date"})
    )
    assert (with_time.roles_["date"], without_time.roles_["date"]) == ("time", "date")
    assert_allclose(
        with_time.predict_proba(X[1:-2:2]), without_time.predict_proba(X[1:-2:2]), atol=1e-9, rtol=0
    )


def test_date_of_birth_does_not_get_time_role(rng):
    X = make_daily_table(rng, 60).rename(columns={"date": "date_of_birth"})
    assert TabGrowClassifier().fit(X, X["price"] > 0).roles_["date_of_birth"] == "date"


@pytest.fixture(scope="module")
def nonlinear_regressor():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (400, 2))
    y = 3 * x[:, 0] + 3 * np.sin(x[:, 1]) + rng.normal(0, 0.3, 400)
    return TabGrowRegressor(mode="instant").fit(x, y)


@given(st.floats(10.5, 40), st.sampled_from([1, -1]))
def test_linear_trend_is_followed_outside_training_range(nonlinear_regressor, value, side):
    x = 5 + side * (value - 5)
    low, high = predict_interval(nonlinear_regressor, [[x, np.pi]])
    assert low < 3 * x < high
    assert nonlinear_regressor.predict([[x, np.pi]]) == pytest.approx(3 * x, abs=0.5 + 0.05 * value)


def test_nonlinear_effect_widens_interval_outside_training_range(nonlinear_regressor):
    rows = [[5, 9.5], [5, 12], [5, 20]]
    widths = np.diff(predict_interval(nonlinear_regressor, rows), axis=0)[0]
    assert widths[0] < widths[1] < widths[2]
    assert np.abs(nonlinear_regressor.predict(rows) - 15).max() < 6


@pytest.mark.filterwarnings("ignore:Column .* is empty in 100%")
def test_new_missing_value_is_imputed_from_correlated_columns(rng):
    x = rng.normal(size=(1000, 3))
    x[:, 2] = x[:, 1] + 0.2 * x[:, 2]
    y = 5 * x[:, 0] + 3 * x[:, 1] + 0.3 * rng.normal(size=1000)
    model = TabGrowRegressor(mode="instant").fit(x[:600], y[:600])
    without_independent, without_correlated = (
        np.where(np.arange(3) == index, np.nan, x[600:]) for index in (0, 1)
    )
    assert 0.8 < compute_coverage(model, without_independent, y[600:]) < 0.97
    assert model.score(without_correlated, y[600:]) > 0.95
    assert_allclose(
        model.predict(without_correlated[7:8]), model.predict(without_correlated)[7], rtol=1e-9
    )


def test_interval_of_unknown_level_spans_known_levels(rng):
    level = rng.integers(6, size=300)
    X, y = (
        pd.DataFrame({"region": np.array(list("abcdef"))[level], "n": rng.normal(size=300)}),
        level * 10.0,
    )
    low, high = predict_interval(
        TabGrowRegressor(mode="instant").fit(X, y + X["n"]), X[:1].assign(region="z")
    )
    assert low < 12 < 38 < high
