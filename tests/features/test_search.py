"""The search for generated features of several columns."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from tabgrow import Recipe, TabGrowClassifier, TabGrowRegressor, load
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.features.group_statistics import RelativeValue, fit_group_encodings
from tabgrow.features.interactions import DIFFERENCE, PRODUCT, RATIO
from tabgrow.features.screening import Residuals
from tabgrow.features.search import MAX_ENCODED_FEATURES, search_features


def search_all_rows(rows):
    return search_features(rows, torch.arange(len(rows.y)), GeneratedFeatures())


@pytest.mark.parametrize("operator", [DIFFERENCE, RATIO])
def test_interaction_of_two_nearly_equal_columns_is_found(make_support, rng, operator):
    x = rng.lognormal(3, 1.5, size=(1200, 6))
    deviation = rng.normal(size=1200)
    is_ratio = operator == RATIO
    x[:, 4] = x[:, 1] * np.exp(0.02 * deviation) if is_ratio else x[:, 1] + 0.05 * deviation
    y = deviation + 0.3 * rng.normal(size=1200) > 0.5
    left, right, operators = search_all_rows(make_support(x, y)).interactions
    assert ({int(left[0]), int(right[0])}, operators[0]) == ({1, 4}, operator)
    proba = TabGrowClassifier(mode="instant").fit(x[:600], y[:600]).predict_proba(x[600:])
    assert roc_auc_score(y[600:], proba[:, 1]) > 0.95


def test_product_is_found(make_support, rng):
    x = rng.normal(size=(800, 6))
    left, right, operators = search_all_rows(make_support(x, x[:, 2] * x[:, 5], 0)).interactions
    assert ({int(left[0]), int(right[0])}, operators[0]) == ({2, 5}, PRODUCT)


def test_value_relative_to_its_group_is_found(make_support, rng):
    region, deviation = rng.integers(30, size=1500), rng.normal(size=1500)
    x = np.column_stack([region, 50 * rng.normal(size=30)[region] + deviation])
    rows = make_support(x, deviation > 0, categorical=[0])
    (relative_value,) = search_all_rows(rows).relative_values
    assert np.corrcoef(relative_value(rows.x)[:, 0], deviation)[0, 1] > 0.95


def test_relative_value_of_unseen_or_empty_group_uses_overall_mean():
    x = torch.tensor([[0, 1.0], [0, 3], [1, 8], [2, torch.nan]])
    relative_value = RelativeValue.from_rows(x, torch.ones(4), 1, 0)
    queries = torch.tensor([[0, 5.0], [2, 5], [9, 5]])
    assert relative_value(queries)[:, 0].tolist() == [3, 1, 1]


def test_frequency_of_a_pair_is_found(make_support, rng):
    pairs = rng.permutation(np.repeat(rng.permutation(1600), rng.choice([1, 1, 1, 4], 1600)))
    y = np.bincount(pairs)[pairs] == 1  # so no row with label 1 has another in its group
    x = np.column_stack([rng.integers(5, size=len(y)), pairs // 40, pairs % 40])
    encoding = search_all_rows(make_support(x, y, categorical=[0, 1, 2])).group_encodings[0]
    assert encoding.feature_indices.tolist() == [1, 2]


def test_many_classes_get_bounded_number_of_encoded_features(make_support, rng):
    x = rng.integers(5, size=(3000, 6))
    y = sum(rng.integers(12, size=(5, 5))[x[:, i], x[:, i - 1]] for i in range(6)) // 6
    features = search_all_rows(make_support(x, y, 12, categorical=range(6)))
    assert 0 < features.combined_count <= MAX_ENCODED_FEATURES


@given(seed=st.integers(0, 10**6))
def test_group_encoding_of_training_row_ignores_its_label_and_validation_labels(make_support, seed):
    rng = np.random.default_rng(seed)
    x, y = np.column_stack([rng.integers(4, size=(200, 2)), np.arange(200)]), rng.normal(size=200)

    def encode_rows(labels):
        rows = make_support(x, labels, 0)
        (encoding,) = fit_group_encodings(rows, torch.arange(150), [torch.tensor([0, 1])])
        return encoding.out_of_fold_values

    y += 5 * (x[:, 0] == x[:, 1])
    expected = encode_rows(y)
    assert_allclose(encode_rows(y + 100 * (np.arange(200) >= 150)), expected, atol=1e-5)
    # A row's label reaches its own encoding only through the overall mean and the shrinkage.
    change = encode_rows(y + 2 * (np.arange(200) == 0)) - expected
    assert change[0, 0].abs() < change[:, 0].max() / 2


@given(seed=st.integers(0, 10**6), group_count=st.sampled_from([3, 30, 300]))
def test_independent_residuals_have_low_z_score(seed, group_count):
    rng = np.random.default_rng(seed)
    residuals = Residuals.from_errors(rng.standard_t(3, (800, 1)), rng.lognormal(0, 0.3, 800))
    assert residuals.compute_z_score(rng.integers(group_count, size=800)) < 4


def test_noise_gets_few_features(make_support, rng):
    tables = [
        np.hstack([rng.normal(size=(500, 6)), rng.integers(4, size=(500, 6))]) for _ in range(10)
    ]
    supports = [make_support(x, rng.normal(size=500), 0) for x in tables]
    assert np.mean([search_all_rows(rows).combined_count for rows in supports]) < 2


@pytest.mark.parametrize("estimator", [TabGrowClassifier, TabGrowRegressor])
def test_group_encodings_identify_customer_by_discrete_attributes(estimator, rng):
    customer, offer = rng.integers(150, size=2300), rng.integers(4, size=(2300, 4))
    x = np.hstack([rng.integers(3, size=(150, 6))[customer], offer])
    y = rng.normal(size=150)[customer] + 1.5 * rng.normal(size=(4, 4, 4, 4))[tuple(offer.T)]
    y = y + 0.3 * rng.normal(size=2300)
    y = y > 0 if estimator is TabGrowClassifier else y
    corrected, uncorrected = (
        estimator(mode=Recipe(rounds=3, combinations=enabled)).fit(x[:1800], y[:1800])
        for enabled in (True, False)
    )
    errors = [1 - model.score(x[1800:], y[1800:]) for model in (corrected, uncorrected)]
    assert errors[0] < 0.7 * errors[1]
    corrected.save(buffer := io.BytesIO())
    loaded = load(io.BytesIO(buffer.getvalue()))
    method = "predict_proba" if estimator is TabGrowClassifier else "predict"
    actual, expected = (getattr(model, method)(x[-50:]) for model in (loaded, corrected))
    assert_allclose(actual, expected, atol=1e-9, rtol=0)
