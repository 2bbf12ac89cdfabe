"""Multilayer perceptrons as members, and the cross-validated stacking of a small table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

from tabgrow import NetworkRecipe, Recipe, SolveRecipe, TabGrowClassifier, TabGrowRegressor
from tabgrow.ensemble.candidates import networks
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.early_stopping import is_uncompetitive
from tabgrow.ensemble.member import predict_members
from tabgrow.ensemble.networks.member import NetworkMember
from tabgrow.ensemble.networks.training import NetworkRows, Schedule, train_perceptron

SOLVE = SolveRecipe(rounds=2, tuning_rows=40, ascents=0, routings=0, max_rows=40)
NETWORKS = NetworkRecipe(count=1, max_steps=300, max_unexplained=2)
RECIPE = Recipe(whole_rows=100, solve=SOLVE, networks=NETWORKS)
SMALL_RECIPE = Recipe(
    rounds=2, forest_trees=20, networks=replace(NETWORKS, max_steps=30), stacking_folds=3
)


def list_networks(model):
    return [member for member in model.ensemble_.members if isinstance(member, NetworkMember)]


def test_network_learns_the_mean_and_the_noise_of_each_row(rng):
    X = rng.uniform(-1, 1, size=(3000, 3))
    mean = 3 * np.sin(3 * X[:, 0]) * X[:, 2]
    y = mean + np.where(X[:, 1] > 0, 0.6, 0.1) * rng.normal(size=3000)
    ensemble = (model := TabGrowRegressor(mode=RECIPE).fit(X[:2000], y[:2000])).ensemble_
    assert model.score(X[2000:], mean[2000:]) > 0.95
    batch = ensemble.make_query_batch(ensemble.rows.x)
    widths = predict_members(list_networks(model), batch)[0].std(1).numpy()
    is_noisy = X[ensemble.source_indices, 1] > 0
    assert widths[is_noisy].mean() > 2 * widths[~is_noisy].mean()


def test_network_of_few_rows_has_calibrated_intervals(make_support, rng):
    x = rng.normal(size=(1400, 3))
    rows = make_support(x, x[:, 0] + rng.normal(0, 0.05, 1400), n_classes=0)
    inputs = NetworkRows.from_support(rows.select_rows(slice(200)))
    validation_rows, test_rows = (
        rows.select_rows(slice(*ends)) for ends in [(200, 400), (400, 1400)]
    )
    member = networks.fit_network_member(inputs, validation_rows, NETWORKS, 0, lambda losses: False)
    quantiles = member.predict_outputs(test_rows.x)
    is_covered = (quantiles[:, 1] < test_rows.y) & (test_rows.y < quantiles[:, -2])
    assert is_covered.float().mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(("noise", "is_trained"), [(0.1, True), (2, False)])
def test_networks_train_only_on_tables_with_little_noise(rng, monkeypatch, noise, is_trained):
    calls, fit_member = [], networks.fit_network_member
    monkeypatch.setattr(
        networks, "fit_network_member", lambda *args: calls.append(args) or fit_member(*args)
    )
    X = rng.normal(size=(500, 2))
    recipe = replace(RECIPE, networks=NetworkRecipe(count=1, max_steps=5))
    TabGrowRegressor(mode=recipe).fit(X, X[:, 0] + rng.normal(0, noise, 500))
    assert bool(calls) == is_trained


def test_schedule_of_best_checkpoint_reproduces_its_weights(make_support, rng):
    x = rng.normal(size=(200, 3))
    rows = make_support(x, x[:, 0] + rng.normal(0, 2, 200) > 0)
    inputs = NetworkRows.from_support(rows.select_rows(slice(100)))
    best, schedule = train_perceptron(
        inputs, Schedule(600, 600, 0), rows.select_rows(slice(100, None))
    )
    assert schedule.steps < 300
    repeated, _ = train_perceptron(inputs, schedule)
    assert all(map(torch.equal, best.list_parameters(), repeated.list_parameters(), strict=True))


def test_update_retrains_networks_on_new_rows(rng):
    X = pd.DataFrame(rng.uniform(-1, 1, size=(1100, 2)), columns=["load", "price"])
    X = pd.concat([X[:1000][lambda frame: frame["price"] < 0.8], X[1000:].assign(price=0.95)])
    y = (np.sin(5 * X["load"]) > 0) & (X["price"] < 0.8)
    model = TabGrowClassifier(mode=RECIPE).fit(X[:-100], y[:-100])
    updated = model.update(X[-100:], y[-100:])
    assert list_networks(updated)[0].schedule == list_networks(model)[0].schedule
    assert model.score(X[-100:], y[-100:]) < 0.8 < updated.score(X[-100:], y[-100:])


def test_falling_loss_is_competitive_and_flat_loss_is_not():
    assert not is_uncompetitive([8, 5, 4, 3.2, 2.8], stack_loss=1)
    assert is_uncompetitive([8, 3, 2.9, 2.85, 2.8], stack_loss=1)


def test_cross_validation_prunes_a_forest_only_where_it_raises_the_loss(rng):
    def get_forest_weight(X, y):
        ensemble = TabGrowRegressor(mode=SMALL_RECIPE).fit(X, y).ensemble_
        assert sum(ensemble.weights) == pytest.approx(1)
        pairs = zip(ensemble.members, ensemble.weights, strict=True)
        return sum(weight for member, weight in pairs if member.type_tag == "forest")

    X, clusters = rng.normal(size=(400, 4)), np.arange(400) // 5
    assert get_forest_weight(X, X.sum(1)) == 0
    assert get_forest_weight(X[clusters] + X / 100, rng.normal(size=80)[clusters]) > 0.1


@pytest.mark.parametrize("options", [{"time_limit": 1e-6}, {"row_count": 100}])
def test_cross_validation_is_skipped_without_time_or_rows(rng, options):
    X = rng.normal(size=(options.get("row_count", 300), 3))
    model = TabGrowClassifier(mode=SMALL_RECIPE, time_limit=options.get("time_limit"))
    contexts_only = TabGrowClassifier(mode=Recipe(rounds=2))
    assert_array_equal(
        *(each.fit(X, X[:, 0] > 0).predict_proba(X) for each in (model, contexts_only))
    )


def test_default_solve_refines_only_the_better_kernel(rng, monkeypatch):
    refined_views, refine_kernel = [], ContextMember.refine_kernel

    def record_view(self, *args):
        refined_views.append(self.view_index)
        return refine_kernel(self, *args)

    monkeypatch.setattr(ContextMember, "refine_kernel", record_view)
    owed, shortfall = rng.lognormal(6, 1, 800), rng.normal(size=800)
    solve = SolveRecipe(rounds=2, ascents=2, routings=0, selects_kernel=True)
    recipe = Recipe(whole_rows=100, solve=solve, combinations=True)
    TabGrowRegressor(mode=recipe).fit(np.column_stack([owed, owed - shortfall]), shortfall)
    assert refined_views == [None]  # the view with the difference of the two columns
