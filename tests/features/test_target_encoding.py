"""Target and frequency encoding of high-cardinality categorical columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from tabgrow import Recipe, TabGrowClassifier
from tabgrow.features.target_encoding import fit_target_encodings


def make_shops(rng, row_count, level_count, effect_std=1.5):
    """The label depends on the shop, and not on `size`."""
    levels = rng.integers(level_count, size=row_count)
    names = [f"s{level}" for level in levels]
    X = pd.DataFrame({"shop": names, "size": rng.normal(size=row_count)})
    effects = effect_std * rng.normal(size=level_count)[levels]
    return X, effects + rng.logistic(size=row_count) > 0.8


@pytest.fixture(scope="module")
def shops():
    return make_shops(np.random.default_rng(0), 1500, 100)


@pytest.fixture(scope="module")
def model(shops):
    X, y = shops
    return TabGrowClassifier(mode="instant").fit(X[:600], y[:600])


@pytest.fixture
def table(make_support, rng):
    levels = rng.integers(100, size=1000)
    y = (levels % 2) ^ (rng.random(1000) < 0.05)
    return make_support(np.column_stack([levels, rng.normal(size=1000)]), y, categorical=[0])


def test_predictions_are_continuous_in_numeric_columns(model, shops, rng):
    names = [f"s{level}" for level in range(120)]  # the last 20 are unseen
    random_rows = pd.DataFrame({"shop": names, "size": rng.uniform(-4, 4, len(names))})
    X = pd.concat([random_rows, shops[0][:30]])
    perturbed = X.assign(size=X["size"] + rng.uniform(-1e-6, 1e-6, len(X)))
    assert_allclose(model.predict_proba(perturbed), model.predict_proba(X), atol=2e-3)


def test_importance_of_noise_column_is_small(model, shops):
    importances = model.importance(shops[0][600:900])
    assert importances["size"] < 0.25 * importances["shop"]


def test_routed_model_learns_levels_from_rows_outside_its_context(rng):
    levels = rng.integers(100, size=1000)
    X = pd.DataFrame({"shop": pd.Categorical(levels), "noise": rng.normal(size=1000)})
    y = levels % 2
    model = TabGrowClassifier(mode=Recipe(whole_rows=150, context_rows=150, routings=1))
    assert model.fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.95


def test_uninformative_category_does_not_raise_loss(rng):
    X, y = make_shops(rng, 2600, 90, effect_std=0)
    proba = TabGrowClassifier().fit(X[:600], y[:600]).predict_proba(X[600:])
    assert log_loss(y[600:], proba) < log_loss(y[600:], np.full(2000, y.mean())) + 0.01


def test_table_with_only_one_category_retains_its_levels(rng):
    levels = rng.integers(80, size=500)
    X = pd.DataFrame({"shop": pd.Categorical(levels)})
    assert TabGrowClassifier().fit(X, levels % 2).score(X, levels % 2) > 0.95


def test_validation_labels_affect_only_query_encodings(table):
    train_indices = torch.arange(800)
    flipped_table = replace(table, y=torch.cat([table.y[:800], 1 - table.y[800:]]))
    (original,) = fit_target_encodings(table, train_indices)
    (flipped,) = fit_target_encodings(flipped_table, train_indices)
    assert original.out_of_fold_values.shape[1] == 2
    assert torch.equal(original.out_of_fold_values, flipped.out_of_fold_values)
    assert not torch.equal(original.level_values, flipped.level_values)
    # A validation row is encoded as a query of a model that was fitted without it.
    (training_only,) = fit_target_encodings(table.select_rows(train_indices), train_indices)
    expected = training_only.encode_queries(table.x[800:])
    torch.testing.assert_close(original.out_of_fold_values[800:], expected)


def test_label_changes_encoding_of_other_rows_in_its_level_only(table):
    flipped_table = replace(table, y=torch.cat([1 - table.y[:1], table.y[1:]]))
    (original,) = fit_target_encodings(table, torch.arange(1000))
    (flipped,) = fit_target_encodings(flipped_table, torch.arange(1000))
    changes = (original.out_of_fold_values - flipped.out_of_fold_values)[:, 0].abs()
    assert changes[0] < 0.003  # the class priors still change, by one row in a thousand
    assert changes[table.x[:, 0] == table.x[0, 0]].max() > 0.05


def test_code_above_training_levels_gets_prior_and_zero_frequency(table):
    (encoding,) = fit_target_encodings(table, torch.arange(1000))
    assert encoding.encode_queries(torch.tensor([[500.0, 0.0]])).tolist() == [[0, 0]]


def test_grow_handles_levels_without_labelled_rows(model, shops, rng):
    X, y = shops
    X_grown = X.assign(extra=y + rng.normal(0, 0.6, len(y)))
    grown = model.grow(X_grown[600:740], y[600:740])
    assert not set(X["shop"][1000:]) <= set(X["shop"][600:740])
    assert grown.score(X_grown[1000:], y[1000:]) > model.score(X[1000:], y[1000:]) + 0.05
