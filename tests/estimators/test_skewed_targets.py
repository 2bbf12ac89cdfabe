"""For skewed, heavy-tailed and zero-inflated targets, `predict` is the expected value."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabgrow import EncoderRecipe, Recipe, TabGrowRegressor
from tabgrow.data.targets import RegressionTarget

ENCODERS = EncoderRecipe(paths=1, hidden=16, latent=4, through="vote", steps=30, steps_per_check=30)
STACKED = Recipe(
    whole_rows=100, context_rows=300, routings=1, rounds=3, encoders=ENCODERS, held_out_share=0.3
)


# Each of these returns the target and its conditional mean.
def make_zero_inflated(X, rng):
    probability = (0.05 * np.exp(0.8 * X[:, 0])).clip(max=1)
    return (rng.random(len(X)) < probability) * rng.gamma(2, 500, len(X)), 1000 * probability


def make_negative_zero_inflated(X, rng):
    y, mean = make_zero_inflated(X, rng)
    return -y, -mean


def make_log_normal(X, rng):
    y = np.exp(8 + 0.7 * X[:, 0] + 1.3 * rng.normal(size=len(X)))
    return y, np.exp(8.845 + 0.7 * X[:, 0])


def make_rare_spikes(X, rng):
    probability = np.where(X[:, 1] > 0.5, 0.07, 0.0)
    base = 2 + X[:, 0]
    y = base + rng.normal(size=len(X)) + 100 * (rng.random(len(X)) < probability)
    return y, base + 100 * probability


@pytest.mark.parametrize(
    ("make_target", "mode"),
    [
        # "instant" has no validation rows, so its mean is calibrated on folds.
        (make_negative_zero_inflated, "instant"),
        (make_log_normal, "instant"),
        (make_zero_inflated, STACKED),
        (make_log_normal, STACKED),
        (make_rare_spikes, STACKED),
    ],
    ids=lambda value: "stacked" if value is STACKED else None,
)
def test_predictions_are_unbiased_and_follow_true_mean(make_target, mode, rng):
    X = rng.normal(size=(4500, 3))
    y, true_mean = make_target(X, rng)
    train = slice(1500)
    test = slice(1500, 2500)
    model = TabGrowRegressor(mode=mode).fit(X[train], y[train])
    mean, interval = model.predict_with_quantiles(X[test], [0.05, 0.95])
    assert mean.mean() == pytest.approx(y[train].mean(), rel=0.12)
    assert np.corrcoef(mean, true_mean[test])[0, 1] > 0.75
    assert np.mean((interval[:, 0] <= y[test]) & (y[test] <= interval[:, 1])) > 0.86


def test_levels_with_many_duplicate_rows_keep_their_means(rng):
    codes = rng.integers(12, size=8000)
    is_high_risk = codes % 3 == 0
    y = (rng.random(8000) < 0.005 + 0.1 * is_high_risk) * rng.gamma(2, 500, 8000)
    X = pd.DataFrame({"segment": pd.Categorical(codes)})
    model = TabGrowRegressor().fit(X, y)
    predicted = model.predict(pd.DataFrame({"segment": pd.Categorical(range(12))}))[codes]
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.1)
    assert predicted[is_high_risk].mean() == pytest.approx(y[is_high_risk].mean(), rel=0.2)


def test_count_predictions_are_bounded_outside_training_range(rng):
    calls = rng.poisson(np.exp(-2 + 1.8 * rng.normal(size=250)))
    y = rng.poisson(0.05 + calls * rng.gamma(2, 0.5, 250))
    model = TabGrowRegressor().fit(np.column_stack([calls, rng.normal(size=250)]), y)
    queries = [[count, 0.0] for count in (30, 100, 1e4, 1e9)]
    mean, quantiles = model.predict_with_quantiles(queries, [0.999])
    assert max(mean.max(), quantiles.max()) <= 2 * y.max()


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40), st.floats(-1e3, 1e3))
def test_any_output_decodes_near_label_range(labels, encoded):
    target, _ = RegressionTarget.fit(None, np.array(labels), np.ones(len(labels)))
    (decoded,) = target.clip_predictions(target.decode(np.array([encoded])))
    margin = 1.01 * np.ptp(labels)
    assert min(labels) - margin <= decoded <= max(labels) + margin
