import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.metrics import log_loss

from tabgrow import EncoderRecipe, Recipe, TabGrowClassifier, load
from tabgrow.tasks.classification import fit_logit_weights


def list_context_labels(ensemble, member):
    return [ensemble.rows.y[partition.selection.row_indices] for partition in member.partitions]


def save_and_load(model):
    file = io.BytesIO()
    model.save(file)
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_wine])
def test_score_is_high_on_real_dataset(load_dataset):
    X, y = load_dataset(return_X_y=True)
    assert TabGrowClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.94


def test_every_recipe_learns_from_raw_frame(strategy_classifier, unseen_customers):
    X, y = unseen_customers
    is_beta = (
        getattr(strategy_classifier.mode, "routings", None) == 0
    )  # which trains for only two steps
    assert strategy_classifier.score(X, y) > (0.7 if is_beta else 0.93)


def test_predict_proba_is_normalized_for_extreme_and_unseen_values(strategy_classifier):
    row = {"age": np.inf, "spend": -1e300, "plan": "new", "noise": np.nan, "shop": "new"}
    proba = strategy_classifier.predict_proba(pd.DataFrame([row]))
    assert (proba >= 0).all()
    assert_allclose(proba.sum(1), 1)


def test_singleton_class_is_in_every_context(strategy_mode, customers):
    X, y = customers
    model = TabGrowClassifier(mode=strategy_mode).fit(X[:200], np.append(y[:199], "singleton"))
    for member in model.ensemble_.members:
        for labels in list_context_labels(model.ensemble_, member):
            assert len(labels.unique()) == 4
    assert (model.predict_proba(X[:200]) > 0).all()


@pytest.mark.parametrize(
    "X",
    [np.ones((40, 2)), np.full((40, 2), np.nan), np.array([["a"], ["b"]] * 20)],
    ids=["constant", "empty", "unrelated"],
)
def test_uninformative_columns_give_class_frequencies(X):
    proba = TabGrowClassifier().fit(X, np.arange(40) >= 30).predict_proba(X)
    assert_allclose(proba[:, 1], 0.25, atol=0.15)


def test_duplicate_rows_give_empirical_frequencies():
    X = np.repeat(["a", "a", "b", "b"], [900, 100, 200, 800])[:, None]
    y = np.repeat([0, 1, 0, 1], [900, 100, 200, 800])
    proba = TabGrowClassifier().fit(X, y).predict_proba([["a"], ["b"]])
    assert_allclose(proba[:, 1], [0.1, 0.8], atol=0.01)


def test_duplicate_counts_of_random_labels_are_shrunk(rng):
    X = rng.integers(2, size=(2000, 7))
    model = TabGrowClassifier().fit(X, rng.integers(2, size=2000))
    assert len(model.ensemble_.duplicate_counts.keys) > 100
    # The empirical frequencies of the duplicates have a standard deviation of 0.125.
    assert model.predict_proba(X[:300])[:, 1].std() < 0.05


def test_large_sample_weights_add_no_confidence(rng):
    X = rng.integers(2, size=(300, 7))
    y = rng.integers(2, size=300)
    model = TabGrowClassifier().fit(X, y, sample_weight=rng.integers(500, 2000, size=300))
    assert log_loss(rng.integers(2, size=300), model.predict_proba(X)) < 0.8


def test_single_class_partitions_are_stacked_with_global_sample(rng):
    y = np.arange(400) % 2
    X = rng.normal(size=(400, 3)) + 4 * y[:, None]
    recipe = Recipe(whole_rows=100, context_rows=100, rounds=2)
    ensemble = TabGrowClassifier(mode=recipe).fit(X, y).ensemble_
    routed, *_, sampled = (list_context_labels(ensemble, member) for member in ensemble.members)
    assert min(labels.bincount().min() for labels in routed) == 1
    assert sampled[0].bincount().min() > 30
    assert sum(ensemble.weights) == pytest.approx(1)


def test_routing_uses_all_rows_and_beats_one_context(rng):
    X = rng.uniform(size=(1500, 2))
    y = np.sin(14 * X[:, 0]) * np.sin(14 * X[:, 1]) > 0
    recipe = Recipe(whole_rows=100, context_rows=100, routings=1, rounds=3)
    routed = TabGrowClassifier(mode=recipe).fit(X[:1200], y[:1200])
    sampled = TabGrowClassifier(mode="instant").fit(X[:100], y[:100])
    accuracy = routed.score(X[1200:], y[1200:])
    assert accuracy > 0.9
    assert accuracy > sampled.score(X[1200:], y[1200:]) + 0.1
    partitions = routed.ensemble_.members[0].partitions
    row_indices = torch.cat([partition.selection.row_indices for partition in partitions])
    assert len(row_indices.unique()) == 1200


def test_encoders_without_validation_gain_are_dropped(rng):
    X = rng.normal(size=(900, 6))
    y = X[:, 0] * X[:, 1] > 0
    untrained = EncoderRecipe(paths=1, through="vote", steps=0)
    recipe = Recipe(
        whole_rows=100, context_rows=300, routings=1, encoders=untrained, held_out_share=0.4
    )
    model = TabGrowClassifier(mode=recipe).fit(X[:700], y[:700])
    assert model.ensemble_.encoders is None
    assert log_loss(y[700:], model.predict_proba(X[700:])) < 0.2


def test_stacking_drops_uninformative_logits_and_scales_overconfident_ones(rng):
    first, second, uninformative = rng.normal(0, 1.5, size=(3, 4000))
    y = rng.random(4000) < 1 / (1 + np.exp(-first - second))
    logits = torch.tensor(np.stack([np.zeros((3, 4000)), [first, 2 * second, uninformative]], 2))
    weights = fit_logit_weights(
        logits.log_softmax(2), torch.tensor(y).long(), torch.ones(4000), [1 / 3] * 3, penalty=0
    )
    assert weights == pytest.approx([1, 0.5, 0], abs=0.08)
    assert weights[2] == 0


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-7, 2**60 + 1]),
        np.array([False, True]),
        np.array([0.5, 1.5], dtype=np.float32),
        np.array(["007", "7"]),
        np.array([b"no", b"yes"]),
        np.array(["2024-01-01", "2025-01-01"], dtype="datetime64[ns]"),
        np.array([1, "one"], dtype=object),
        np.array([pd.Timestamp(2024, 1, 1), pd.Timestamp(2025, 1, 1)], dtype=object),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_predict_preserves_label_type_before_and_after_load(labels):
    class_indices = np.arange(20) % 2
    X = (class_indices + np.arange(20) / 100)[:, None]
    y = labels[class_indices]
    model = TabGrowClassifier(mode="instant").fit(X, y)
    for predicted in (model.predict(X), save_and_load(model).predict(X)):
        assert predicted.dtype == y.dtype
        assert predicted.tolist() == y.tolist()


def test_class_weight_multiplies_odds_after_load_and_in_explanations(rng):
    X = rng.normal(size=(80, 2))
    y = np.where(X[:, 0] + rng.normal(size=80) > 1, "default", "paid")

    def fit_classifier(class_weight):
        return TabGrowClassifier(mode="instant", class_weight=class_weight).fit(X, y)

    def predict_odds(model):
        return np.divide(*model.predict_proba(X).T)

    odds = predict_odds(fit_classifier(None))
    assert_allclose(predict_odds(save_and_load(fit_classifier({"default": 4}))), 4 * odds)
    balanced = save_and_load(fit_classifier("balanced"))
    class_ratio = (y == "paid").sum() / (y == "default").sum()
    assert_allclose(predict_odds(balanced), odds * class_ratio, rtol=1e-5)
    explanation = balanced.explain(X[:2])
    totals = explanation.baseline + explanation.contributions.sum(1)
    assert_allclose(totals, balanced.predict_proba(X[:2]))


@pytest.mark.parametrize("class_weight", [{"misspelled": 4}, {"a": -1}, "even"])
def test_invalid_class_weight_raises_and_leaves_model_unfitted(class_weight):
    model = TabGrowClassifier(mode="instant", class_weight=class_weight)
    with pytest.raises(ValueError, match="class_weight"):
        model.fit(np.eye(4), list("abab"))
    assert not hasattr(model, "classes_")


@pytest.mark.parametrize(
    ("y", "sample_weight", "message"),
    [
        (["a", "b", None, "a"], None, "label.* (position|index) 2"),
        (pd.Series([1, 0, 1, None], dtype="Int64"), None, "label.* (position|index) 3"),
        (pl.Series([1.0, float("nan"), 0.0, 1.0]), None, "label.* (position|index) 1"),
        (["a"] * 4, None, "only one class, 'a'"),
        ([0.1, 0.2, 0.3, 0.4], None, "looks continuous"),
        ([0, 1, 0], None, r"4 rows.*\(3,\)"),
        ([0, 1, 0, 1], [1, 1, -2, 1], r"-2\.0 at (position|index) 2"),
    ],
)
def test_error_identifies_invalid_label_or_weight(y, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        TabGrowClassifier().fit(np.eye(4), y, sample_weight)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "fast"),
        ("backbone", "other"),
        ("device", "cuda:99"),
        ("n_jobs", 0),
        ("time_limit", -1),
    ],
)
def test_error_shows_invalid_parameter_value(name, value):
    with pytest.raises(ValueError, match=repr(value)):
        TabGrowClassifier(**{name: value}).fit(np.eye(4), [0, 1, 0, 1])


def test_fit_rejects_too_many_columns_or_classes():
    with pytest.raises(ValueError, match="100,001 columns"):
        TabGrowClassifier().fit(np.zeros((2, 100_001)), [0, 1])
    with pytest.raises(ValueError, match=r"1,?001 classes"):
        TabGrowClassifier().fit(np.zeros((1001, 1)), np.arange(1001))


def test_predict_proba_accepts_zero_rows(fitted_classifier, customers):
    assert fitted_classifier.predict_proba(customers[0][:0]).shape == (0, 3)


def test_beta_fits_four_rows_and_rejects_two(rng):
    recipe = Recipe(routings=0, encoders=EncoderRecipe(paths=2, steps=2), held_out_share=0.5)
    X = rng.normal(size=(4, 2))
    assert_allclose(TabGrowClassifier(mode=recipe).fit(X, [0, 0, 1, 1]).predict_proba(X).sum(1), 1)
    with pytest.raises(ValueError, match="too few"):
        TabGrowClassifier(mode="beta").fit(X[:2], [0, 1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_model_learns_and_loads_on_cpu(strategy_classifier, customers, unseen_customers):
    X, y = unseen_customers
    model = clone(strategy_classifier).set_params(device="cuda").fit(*customers)
    assert model.score(X, y) > strategy_classifier.score(X, y) - 0.1
    assert_allclose(save_and_load(model).predict_proba(X), model.predict_proba(X), atol=1e-4)
