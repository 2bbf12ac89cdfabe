"""Default models of tables that are too large for one exact solve."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from tabgrow import Recipe, SolveRecipe, TabGrowClassifier, TabGrowRegressor, load
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.recipe import RECIPES
from tabgrow.persistence.validation import validate_model

ROW_COUNT = 2400


def compute_true_mean(X):
    return np.sin(2 * X["a"]) * X["b"] + (X["kind"] == "x")


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    X["kind"] = rng.choice(list("xyz"), row_count)
    X.loc[rng.random(row_count) < 0.1, "d"] = np.nan
    return X, compute_true_mean(X) + 0.3 * rng.normal(size=row_count)


def reload_model(model):
    model.save(buffer := io.BytesIO())
    return load(io.BytesIO(buffer.getvalue()))


def list_context_members(model):
    return [member for member in model.ensemble_.members if isinstance(member, ContextMember)]


def count_member_rows(model):
    members = list_context_members(model)
    indices = ([part.selection.row_indices for part in member.partitions] for member in members)
    return [len(torch.cat(parts).unique()) for parts in indices]


@pytest.fixture
def small_exact_limit(monkeypatch):
    """Make a few hundred rows take the approximate solve of a large context."""
    monkeypatch.setattr("tabgrow.backbones.gaussian_process.inference.MAX_EXACT_ROWS", 300)


@pytest.fixture(scope="module")
def model():
    X, y = make_table(ROW_COUNT, 0)
    return TabGrowClassifier().fit(X, y > 0.3)


def test_auc_is_near_bayes_optimum_and_members_hold_all_rows(model):
    X, y = make_table(1000, 1)
    optimum = roc_auc_score(y > 0.3, compute_true_mean(X))
    assert roc_auc_score(y > 0.3, model.predict_proba(X)[:, 1]) > optimum - 0.01
    assert len(model.ensemble_.members[0].partitions) == 1
    assert set(count_member_rows(model)) == {ROW_COUNT}


def test_large_context_is_independent_of_batch_and_of_saving(model):
    X, _ = make_table(1100, 1)  # more than one prediction job
    expected = model.predict_proba(X)
    single_rows = np.vstack([model.predict_proba(X[index : index + 1]) for index in range(10)])
    assert_allclose(single_rows, expected[:10], atol=1e-9)
    assert_allclose(reload_model(model).predict_proba(X[-50:]), expected[-50:], atol=1e-9, rtol=0)


def test_large_context_supports_all_explanations(model):
    X, _ = make_table(40, 1)
    assert set(list(model.importance(X))[:3]) == {"a", "b", "kind"}
    explanation = model.explain(X[:1])
    reconstructed = explanation.baseline + explanation.contributions.sum(1)
    assert_allclose(reconstructed, model.predict_proba(X[:1]), atol=1e-6)
    training_rows = make_table(ROW_COUNT, 0)[0][5:7]
    assert model.influential_rows(training_rows, 1).positions.ravel().tolist() == [5, 6]


def test_validation_rejects_cycle_in_routing_tree_of_context(model):
    loaded = reload_model(model)
    children = loaded.ensemble_.members[0].partitions[0].context["children"]
    children[-1] = len(children) - 1
    with pytest.raises(IndexError, match="routing tree"):
        validate_model(loaded.model_)


def test_update_appends_few_rows_without_refitting_kernels(model):
    (X, y), (X_test, y_test) = make_table(200, 2), make_table(500, 1)
    updated = reload_model(model).update(X, y > 0.3)
    for before, after in zip(
        list_context_members(model), list_context_members(updated), strict=True
    ):
        assert before.partitions[0].context["gains"].equal(after.partitions[0].context["gains"])
    assert set(count_member_rows(updated)) == {ROW_COUNT + 200}
    assert updated.score(X_test, y_test > 0.3) > model.score(X_test, y_test > 0.3) - 0.01
    assert updated.influential_rows(X[150:151], 1).positions.item() == ROW_COUNT + 150


def test_kernel_from_sample_predicts_from_all_rows_with_calibrated_intervals():
    (X, y), (X_test, y_test) = make_table(2500, 0), make_table(1500, 1)
    recipe = replace(RECIPES["auto"], solve=SolveRecipe(tuning_rows=600, routed_rows=1000))
    model = TabGrowRegressor(mode=recipe).fit(X[:2400], y[:2400])
    updated = reload_model(model).update(X[2400:], y[2400:])
    assert ({*count_member_rows(model)}, {*count_member_rows(updated)}) == ({2400}, {2500})
    gains = [each.ensemble_.members[0].partitions[0].context["gains"] for each in (model, updated)]
    assert gains[0].equal(gains[1])
    for regressor in (model, reload_model(updated)):
        mean, quantiles = regressor.predict_with_quantiles(X_test, [0.05, 0.95])
        assert np.sqrt(np.mean((mean - y_test) ** 2)) < 0.34
        assert 0.86 < np.mean((quantiles[:, 0] < y_test) & (y_test < quantiles[:, 1])) < 0.94


@pytest.mark.usefixtures("small_exact_limit")
@pytest.mark.parametrize("mode", ["auto", "instant"])
def test_global_context_keeps_sample_weights_and_singleton_class(mode):
    X, _ = make_table(600, 0)
    labels = np.append(2, np.arange(599) % 2)
    recipe = replace(RECIPES[mode], whole_rows=300)
    model = TabGrowClassifier(mode=recipe).fit(X, labels, np.where(labels == 1, 4.0, 1.0))
    assert "duals" in model.ensemble_.members[0].partitions[0].context
    assert_allclose(model.predict_proba(make_table(300, 1)[0]).mean(0), [0.2, 0.8, 0], atol=0.04)


@pytest.mark.usefixtures("small_exact_limit")
def test_fit_works_with_float64_as_default_dtype():
    X, y = make_table(500, 0)
    recipe = Recipe(
        whole_rows=300, solve=SolveRecipe(rounds=4, context_rows=250), combinations=True
    )
    torch.set_default_dtype(torch.float64)
    try:
        assert TabGrowRegressor(mode=recipe).fit(X, y).score(X, y) > 0.8
    finally:
        torch.set_default_dtype(torch.float32)
