import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_diabetes

from tabgrow import EncoderRecipe, Recipe, TabGrowRegressor, load
from tabgrow.backbones.quantiles import (
    NORMAL_SCORES,
    convert_scores_to_values,
    convert_values_to_scores,
)
from tabgrow.predictors.calibration import Calibrated
from tabgrow.predictors.protocol import find_predictors

# Each returns the target and its conditional mean, from a signal and standard normal noise.
TARGET_DISTRIBUTIONS = {
    "skewed": lambda signal, noise: (np.exp(signal + 0.4 * noise), np.exp(signal + 0.08)),
    "heavy_tailed": lambda signal, noise: (signal + 0.2 * np.sinh(1.5 * noise), signal),
    "large_offset": lambda signal, noise: (
        1e15 + 1e6 * (signal + 0.3 * noise),
        1e15 + 1e6 * signal,
    ),
    "small_scale": lambda signal, noise: (1e-20 * (signal + 0.3 * noise), 1e-20 * signal),
    "zero_inflated": lambda signal, noise: ((signal > 0.5) * (5 + noise), (signal > 0.5) * 5.0),
}


def make_target(X, seed):
    noise = np.random.default_rng(seed).normal(size=len(X))
    return X["age"] + 30 * (X["plan"] == "plus") + 3 * noise


def test_score_is_high_on_real_dataset():
    X, y = load_diabetes(return_X_y=True)
    assert TabGrowRegressor().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.45


def test_every_recipe_learns_increasing_quantiles_that_survive_load(
    strategy_mode, customers, unseen_customers, tmp_path
):
    X_train = customers[0][:200]
    X_test = unseen_customers[0][:80]
    levels = [0.001, 0.3, 0.5, 0.99]
    model = TabGrowRegressor(mode=strategy_mode).fit(X_train, make_target(X_train, 0))
    is_beta = getattr(strategy_mode, "routings", None) == 0  # which trains for only two steps
    assert model.score(X_test, make_target(X_test, 1)) > (0.4 if is_beta else 0.9)
    quantiles = model.predict_quantiles(X_test, levels)
    assert (np.diff(quantiles) > 0).all()
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_allclose(loaded.predict_quantiles(X_test[9:10], levels), quantiles[9:10], rtol=1e-9)


@pytest.mark.parametrize("distribution", TARGET_DISTRIBUTIONS)
def test_means_and_intervals_are_accurate_for_target_distribution(distribution, rng):
    X = rng.normal(size=(1100, 3))
    y, true_mean = TARGET_DISTRIBUTIONS[distribution](X[:, 0], rng.normal(size=1100))
    model = TabGrowRegressor(mode="instant").fit(X[:500], y[:500])
    mean, quantiles = model.predict_with_quantiles(X[500:], [0.001, 0.05, 0.95])
    minimum, lower, upper = quantiles.T
    assert np.abs(mean - true_mean[500:]).mean() < 0.12 * true_mean.std()
    coverage = np.mean((lower <= y[500:]) & (y[500:] <= upper))
    assert 0.84 < coverage < (1 if distribution == "zero_inflated" else 0.96)
    if y.min() >= 0:
        assert minimum.min() >= 0


def test_one_extreme_outlier_does_not_distort_predictions(rng):
    X = rng.normal(size=(200, 2))
    y = np.append(1e9, X[1:, 0] + rng.normal(0, 0.1, 199))
    model = TabGrowRegressor().fit(X[:120], y[:120])
    assert np.median(np.abs(model.predict(X[120:]) - y[120:])) < 0.15


def test_constant_target_is_predicted_exactly(rng):
    X = rng.normal(size=(30, 2))
    model = TabGrowRegressor().fit(X, np.full(30, 0.3))
    assert_allclose(model.predict(X), 0.3)
    assert_array_equal(model.predict_quantiles(X), 0.3)


def test_validation_rows_calibrate_stacked_quantiles(rng):
    X = rng.normal(size=(3400, 2))
    y = np.sin(3 * X[:, 0]) + rng.exponential(0.3, 3400)
    encoders = EncoderRecipe(
        paths=1, hidden=16, latent=4, through="vote", steps=30, steps_per_check=30
    )
    recipe = Recipe(
        whole_rows=100,
        context_rows=200,
        routings=1,
        rounds=2,
        encoders=encoders,
        held_out_share=0.4,
    )
    model = TabGrowRegressor(mode=recipe).fit(X[:2000], y[:2000])
    levels = [0.05, 0.3, 0.7, 0.95]
    observed_levels = (y[2000:, None] <= model.predict_quantiles(X[2000:], levels)).mean(0)
    assert find_predictors(model.model_.predictor, Calibrated)[0].calibration.scores is not None
    assert_allclose(observed_levels, levels, atol=0.045)


def test_high_cardinality_category_is_target_encoded(rng):
    codes = rng.integers(130, size=1200)
    y = rng.normal(size=130)[codes] + rng.normal(0, 0.1, 1200)
    X = pd.DataFrame({"shop": pd.Categorical(codes), "noise": rng.normal(size=1200)})
    recipe = Recipe(whole_rows=200, context_rows=200, routings=1, rounds=2)
    model = TabGrowRegressor(mode=recipe).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.8


def test_error_identifies_invalid_target_or_quantile_level():
    model = TabGrowRegressor().fit(np.eye(4), [1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"\(0, 1\).*\[5, 95\]"):
        model.predict_quantiles(np.eye(4), [5, 95])
    for y, message in [(list("abcd"), "needs numbers"), ([1, 2, None, 4], "(position|index) 2")]:
        with pytest.raises(ValueError, match=message):
            clone(model).fit(np.eye(4), y)
    assert model.predict_quantiles(np.eye(4)[:0]).shape == (0, 3)


@given(mean=st.floats(-100, 100), std=st.floats(0.01, 100), z_score=st.floats(-5, 5))
def test_normal_quantiles_interpolate_and_extrapolate_exactly(mean, std, z_score):
    quantiles = (mean + std * NORMAL_SCORES)[None]
    z_scores = torch.tensor([z_score]).double()
    values = convert_scores_to_values(quantiles, z_scores)
    assert_allclose(values[0], mean + std * z_scores, atol=1e-6)
    assert_allclose(convert_values_to_scores(quantiles, values)[0], z_scores, atol=1e-6)
