import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tabgrow import TabGrowClassifier, TabGrowRegressor


def test_contributions_sum_to_prediction_independently_of_batch(
    strategy_classifier, unseen_customers
):
    X = unseen_customers[0][:2]
    explanation = strategy_classifier.explain(X)
    assert explanation.columns == list(X)
    totals = explanation.baseline + explanation.contributions.sum(1)
    assert_allclose(totals, strategy_classifier.predict_proba(X), atol=1e-9)
    single_row = strategy_classifier.explain(X[1:])
    assert_allclose(single_row.contributions, explanation.contributions[1:], atol=1e-8)


def test_contributions_and_importance_recover_additive_target(rng):
    X = pd.DataFrame({"a": rng.normal(size=200), "noise": rng.normal(size=200)})
    X["day"] = pd.to_datetime(rng.integers(1000, size=200), unit="D")
    is_weekend = X["day"].dt.day_of_week > 4
    terms = np.column_stack([2 * X["a"], np.zeros(200), 3 * is_weekend])
    model = TabGrowRegressor(mode="instant").fit(X, terms.sum(1))

    explanation = model.explain(X[:10])
    assert explanation.columns == ["a", "noise", "day"]
    centered = explanation.contributions - explanation.contributions.mean(0)
    assert_allclose(centered, terms[:10] - terms[:10].mean(0), atol=0.25)
    mean_differences = np.abs(terms[:, None] - terms).mean((0, 1))
    expected = dict(zip(X, mean_differences, strict=True))
    assert model.importance(X) == pytest.approx(expected, abs=0.25)


def test_noise_is_unimportant_on_training_rows(rng):
    X = rng.normal(size=(300, 3))
    importance = TabGrowClassifier().fit(X, X[:, 1] + rng.normal(size=300) > 0).importance(X)
    assert importance["x1"] > 6 * max(importance["x0"], importance["x2"])


def test_wide_table_lists_top_columns_and_sums_others(rng):
    X = rng.normal(size=(60, 130))
    model = TabGrowClassifier(mode="instant").fit(X, X[:, 123] > 0)
    assert next(iter(model.importance(X[:8]))) == "x123"
    explanation = model.explain(X[:1])
    assert explanation.columns[100:] == ["(other columns)"]
    assert explanation.columns[np.abs(explanation.contributions[0, :, 0]).argmax()] == "x123"
    totals = explanation.baseline + explanation.contributions.sum(1)
    assert_allclose(totals, model.predict_proba(X[:1]))


def test_added_column_contributes_only_when_present(make_patients):
    X, y = make_patients(200, 0)
    X_new, _ = make_patients(500, 1)
    grown = TabGrowClassifier().fit(X[["pulse"]], y).grow(X_new[["pulse", "marker"]])
    queries = pd.DataFrame({"pulse": 0.5, "marker": [4, -2, np.nan]})
    class_index = list(grown.classes_).index("ill")
    high, low, missing = grown.explain(queries).contributions[:, 1, class_index]
    assert high > 0.1 > -0.1 > low
    assert missing == pytest.approx(0, abs=1e-9)


def test_influential_rows_ranks_training_query_first(strategy_classifier, customers):
    X, y = customers
    rows = strategy_classifier.influential_rows(X[:40], n=3)
    assert (rows.labels == y[rows.positions]).all()
    assert (np.diff(rows.shares) <= 0).all()
    assert (rows.shares.sum(1) <= 1 + 1e-9).all()
    is_beta = getattr(strategy_classifier.mode, "routings", None) == 0  # whose contexts are samples
    assert np.mean(rows.positions[:, 0] == np.arange(40)) > (0.1 if is_beta else 0.9)


def test_influential_rows_index_original_table_and_affect_prediction(rng):
    X = rng.uniform(size=(220, 2))
    y = np.sin(9 * X).sum(1) + rng.normal(0, 0.2, 220)
    sample_weight = np.arange(220) >= 20
    query = [[0.5, 0.5]]
    model = TabGrowRegressor(mode="instant").fit(X, y, sample_weight)
    rows = model.influential_rows(query, n=10)
    assert_allclose(rows.labels, y[rows.positions], atol=1e-5)

    def measure_label_effect(row_indices):
        perturbed = y + 0.5 * np.isin(np.arange(220), row_indices)
        refitted = TabGrowRegressor(mode="instant").fit(X, perturbed, sample_weight)
        return abs(refitted.predict(query) - model.predict(query))

    farthest_indices = np.abs(X - 0.5).sum(1).argsort()[-10:]
    assert measure_label_effect(rows.positions) > 5 * measure_label_effect(farthest_indices)
