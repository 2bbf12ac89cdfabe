"""The member of gradient-boosted trees, and its validation."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import Recipe, SolveRecipe, TabGrowClassifier, TabGrowRegressor, TreeRecipe, load
from tabgrow.ensemble.member import predict_members
from tabgrow.ensemble.splitting import split_by_time
from tabgrow.ensemble.tree_member import TreeMember
from tabgrow.features import boosting

SOLVE = SolveRecipe(rounds=2, tuning_rows=60, ascents=0, routings=0, max_rows=60)
# The kernel sees so few rows that the trees get most of the weight.
RECIPE = Recipe(whole_rows=100, solve=SOLVE, trees=TreeRecipe(learning_rate=0.3))


def make_steps(row_count, seed):
    x = np.random.default_rng(seed).uniform(-1, 1, size=(row_count, 3))
    return x, np.floor(5 * x[:, 0]) % 2 + (x[:, 1] > 0)


def list_trees(model):
    return [member for member in model.ensemble_.members if isinstance(member, TreeMember)]


@pytest.mark.parametrize("class_count", [2, 3])
def test_trees_learn_from_rows_outside_the_context(class_count):
    (X, y), (X_test, y_test) = make_steps(1500, seed=0), make_steps(300, seed=1)
    y, y_test = y.clip(max=class_count - 1), y_test.clip(max=class_count - 1)
    model = TabGrowClassifier(mode=RECIPE).fit(X, y)
    kernel_only = TabGrowClassifier(mode=replace(RECIPE, trees=None)).fit(X, y)
    assert model.score(X_test, y_test) > 0.9 > kernel_only.score(X_test, y_test)
    assert model.influential_rows(X[:20], 1).positions.ravel().tolist() == list(range(20))

    model.save(buffer := io.BytesIO())
    loaded = load(io.BytesIO(buffer.getvalue()))
    assert_array_equal(loaded.predict_proba(X_test), model.predict_proba(X_test))


def test_tree_quantiles_follow_the_noise_of_each_row(rng):
    X = rng.uniform(-1, 1, size=(5000, 3))
    y = 3 * X[:, 0] + np.where(X[:, 1] > 0, 1, 0.25) * rng.normal(size=5000)
    ensemble = (model := TabGrowRegressor(mode=RECIPE).fit(X[:3000], y[:3000])).ensemble_
    rows = ensemble.rows
    quantiles = predict_members(list_trees(model)[:1], ensemble.make_query_batch(rows.x))[0]
    widths = (quantiles[:, -2] - quantiles[:, 1]).numpy()
    is_noisy = X[ensemble.source_indices, 1] > 0
    assert widths[is_noisy].mean() > 2 * widths[~is_noisy].mean()
    lower, upper = model.predict_quantiles(X[3000:], [0.05, 0.95]).T
    assert 0.85 < ((lower < y[3000:]) & (y[3000:] < upper)).mean() < 0.95


def test_trees_follow_sample_weights(rng):
    X, y = rng.normal(size=(800, 2)), rng.integers(2, size=800)
    model = TabGrowClassifier(mode=RECIPE).fit(X, y, sample_weight=1 + 8 * y)
    batch = model.ensemble_.make_query_batch(torch.tensor(rng.normal(size=(200, 2))).float())
    assert predict_members(list_trees(model), batch).exp()[..., 1].mean() == pytest.approx(
        0.9, abs=0.05
    )


def test_update_retrains_trees_on_new_rows():
    X, y = make_steps(1000, seed=0)
    X_new = make_steps(100, seed=1)[0] * [1, 1, 0.02] + [0, 0, 0.98]
    is_old = X[:, 2] < 0.95
    model = TabGrowClassifier(mode=RECIPE).fit(X[is_old], y[is_old] > 0)
    round_counts = [member.booster.round_count for member in list_trees(model)]
    before = model.predict_proba(X_new)[:, 0].mean()
    updated = model.update(X_new, np.zeros(100, dtype=bool))
    assert [member.booster.round_count for member in list_trees(updated)] == round_counts
    batch = updated.ensemble_.make_query_batch(
        updated.ensemble_.rows.x[updated.ensemble_.source_indices >= is_old.sum()]
    )
    assert before < 0.5 < predict_members(list_trees(updated), batch).exp()[..., 0].mean()


def test_trees_accept_unknown_levels_and_missing_values(rng):
    X = pd.DataFrame({"plan": rng.choice(list("abcdefghijkl"), 600), "load": rng.normal(size=600)})
    X.loc[:20, "plan"], X.loc[10:30, "load"] = None, np.nan
    model = TabGrowClassifier(mode=RECIPE).fit(X, X["plan"].isin(list("acfk")))
    codes = torch.tensor([[-1.0, -1], [torch.nan, torch.nan], [500, 500]])
    outputs = predict_members(list_trees(model), model.ensemble_.make_query_batch(codes))
    assert_allclose(outputs.exp().sum(2), 1)


def test_boosting_stops_early_where_the_kernel_is_far_better(rng, monkeypatch):
    X = rng.normal(size=(600, 8))
    round_counts = []
    original_init = boosting.Booster.__init__

    def record_booster(self, *args):
        original_init(self, *args)
        round_counts.append(self.round_count)

    monkeypatch.setattr(boosting.Booster, "__init__", record_booster)
    solve = SolveRecipe(rounds=4, ascents=0, routings=0)
    recipe = replace(RECIPE, solve=solve, trees=TreeRecipe(boosters=1))
    model = TabGrowRegressor(mode=recipe).fit(X, X.sum(1))
    assert not list_trees(model)
    assert round_counts[0] < 50


def test_expired_time_limit_skips_trees():
    model = TabGrowClassifier(mode=RECIPE, time_limit=1e-6).fit(*make_steps(300, seed=0))
    assert not list_trees(model)


@given(seed=st.integers(0, 10**6), time_count=st.sampled_from([2, 12, 1000]))
def test_time_split_validates_on_strictly_later_rows(make_support, seed, time_count):
    rng = np.random.default_rng(seed)
    times = rng.integers(time_count, size=(1000, 1))
    split = split_by_time(make_support(times, rng.integers(2, size=1000)), 0, 0.1)
    if time_count == 2:
        assert split is None
    else:
        train_indices, validation_indices = split
        assert times[train_indices].max() < times[validation_indices].min()
        assert len(train_indices) + len(validation_indices) == 1000


def test_forget_equals_fresh_fit_and_compact_follows_trees():
    (X, y), (X_test, y_test) = make_steps(600, seed=0), make_steps(300, seed=1)
    model = TabGrowClassifier(mode=RECIPE).fit(X, y > 0).forget(X[:20])
    fresh = TabGrowClassifier(mode=RECIPE).fit(X[20:], y[20:] > 0)
    assert list_trees(model)
    assert_allclose(model.predict_proba(X_test), fresh.predict_proba(X_test), atol=1e-9)
    assert model.compact().score(X_test, y_test > 0) > 0.9
