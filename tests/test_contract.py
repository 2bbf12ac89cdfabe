"""The guarantees of every model, tested on one cached model of each predictor type."""

import io
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import r2_score, roc_auc_score

import tabgrow
from tabgrow import (
    EncoderRecipe,
    NetworkRecipe,
    Recipe,
    SolveRecipe,
    TabGrowClassifier,
    TabGrowRegressor,
    TabIIRecipe,
    TreeRecipe,
)
from tabgrow.ensemble.fitting import CANDIDATES
from tabgrow.persistence import model_file
from tabgrow.persistence.registry import make_predictor_codec
from tabgrow.predictors.protocol import walk_predictors

pytestmark = pytest.mark.filterwarnings("ignore:Column .* matters to the predictions")

ENCODERS = EncoderRecipe(paths=2, hidden=16, latent=6, context_rows=80, check_rows=80, steps=4)
NEIGHBOR_ENCODERS = replace(ENCODERS, through="vote", steps=60, learning_rate=0.03)
SMALL = Recipe(rounds=2, halvings=1, ascents=2, class_kernels=3, combinations=True)
ROUTED = Recipe(whole_rows=80, context_rows=90, rounds=2)
GLOBAL = replace(ROUTED, solve=SolveRecipe(rounds=2, ascents=2, context_rows=90), combinations=True)
TREES = replace(
    GLOBAL,
    solve=SolveRecipe(rounds=2, ascents=0, routings=0, max_rows=100),
    trees=TreeRecipe(learning_rate=0.4),
)
FOREST_AND_NETWORKS = replace(
    TREES,
    solve=replace(TREES.solve, max_rows=20),
    trees=None,
    forest_trees=12,
    networks=NetworkRecipe(count=1, max_steps=200, max_unexplained=2),
)
TABII = TabIIRecipe(language_model=None, width=8, blocks=1, batch_rows=24, steps=4)
SINGLE_CONTEXT = Recipe(rounds=2)
BASE_COLUMNS = ["load", "price", "plan"]


def make_table(row_count, seed, store_effect=1):
    """Return features and a score. A positive seed adds later dates and new stores."""
    rng = np.random.default_rng(seed)
    store = rng.integers(16 if seed else 12, size=row_count)
    day = rng.integers(400 if seed else 250, size=row_count)
    X = pd.DataFrame(
        {
            "load": rng.uniform(-2, 2, row_count).round(3),
            "price": rng.normal(size=row_count).round(3),
            "plan": rng.choice(["basic", "plus", "équipe"], row_count),
            "store": [f"S{index}" for index in store],
            "date": pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D"),
        }
    )
    score = 1.5 * X["load"] + X["price"] + (X["plan"] == "plus") + store_effect * np.sin(3 * store)
    score += np.sin(day / 25) / 2 + rng.normal(0, 0.2, row_count)
    X["marker"] = (score + rng.normal(0, 0.5, row_count)).round(3)
    X.loc[rng.random(row_count) < 0.1, "price"] = np.nan
    return X, score.to_numpy()


def make_queries():
    """Return new rows, of which the first have values that never occurred in training."""
    X, _ = make_table(40, seed=1)
    X.loc[:2, "load"] = np.nan, 9, -1e300
    X.loc[3, "plan"] = "trial"
    X.loc[4, "marker"] = np.nan
    X.loc[5, ["load", "price"]] = np.inf, np.nan
    return X


def to_binary(score):
    return score > 0


def to_multiclass(score):
    return np.digitize(score, [-1, 1.5])


def to_skewed(score):
    return np.exp(score / 2)


class Case(NamedTuple):
    make_labels: Callable
    mode: Recipe | None  # None: the base model is an external estimator
    columns: list = BASE_COLUMNS
    growth_method: object = None
    row_count: int = 160
    store_effect: float = 1
    min_score: float = 0.9  # AUC, or R²


GROUP_COLUMNS = [*BASE_COLUMNS, "store", "date"]
CASES = {
    "small-multiclass": Case(to_multiclass, SMALL, row_count=380),
    "small-skewed": Case(to_skewed, SMALL, min_score=0.55),
    "routed": Case(to_binary, ROUTED),
    "stacked-encoders": Case(
        to_binary, replace(ROUTED, encoders=NEIGHBOR_ENCODERS, held_out_share=0.4)
    ),
    "global-context": Case(to_multiclass, GLOBAL),
    "global-context-skewed": Case(to_skewed, GLOBAL, min_score=0.55),
    "trees": Case(to_multiclass, TREES),
    "trees-regression": Case(np.asarray, TREES, min_score=0.7),
    "forest-and-networks": Case(to_multiclass, FOREST_AND_NETWORKS),
    "forest-and-networks-regression": Case(np.asarray, FOREST_AND_NETWORKS, min_score=0.7),
    "encoders-only": Case(
        to_binary, Recipe(routings=0, rounds=2, encoders=ENCODERS), min_score=0.85
    ),
    "groups-and-time": Case(to_binary, SINGLE_CONTEXT, GROUP_COLUMNS, store_effect=4),
    "groups-and-time-regression": Case(
        np.asarray, SINGLE_CONTEXT, GROUP_COLUMNS, store_effect=4, min_score=0.7
    ),
    "grown": Case(to_multiclass, SINGLE_CONTEXT, growth_method="auto", min_score=0.93),
    "grown-regression": Case(np.asarray, SINGLE_CONTEXT, growth_method="auto", min_score=0.85),
    "grown-tabii": Case(to_binary, SINGLE_CONTEXT, growth_method=TABII),
    "grown-external": Case(to_binary, None, ["load"], growth_method="auto", min_score=0.95),
}
TRAINED_CASES = [name for name, case in CASES.items() if case.mode is not None]


def make_training_rows(case):
    """Return a table, its labels, and how many times each row occurs in training."""
    X, score = make_table(case.row_count, 0, case.store_effect)
    counts = np.random.default_rng(0).choice(3, case.row_count, p=[0.1, 0.8, 0.1])
    return X[case.columns], case.make_labels(score), counts


@cache
def fit_external_estimator():
    X, y, _ = make_training_rows(CASES["grown-external"])
    return HistGradientBoostingClassifier(max_iter=10, max_depth=2).fit(X, y)


def fit_model(case, X, y, sample_weight=None):
    if case.mode is None:
        model = fit_external_estimator()
    else:
        estimator = TabGrowRegressor if y.dtype.kind == "f" else TabGrowClassifier
        roles = {"store": "group"} if "store" in case.columns else None
        model = estimator(mode=case.mode, roles=roles, n_jobs=1).fit(X, y, sample_weight)
    if case.growth_method is None:
        return model
    later, score = make_table(120, seed=2)
    later = later[[*case.columns, "marker"]]
    return tabgrow.grow(model, later, case.make_labels(score), method=case.growth_method, n_jobs=1)


@cache
def get_model(name):
    X, y, counts = make_training_rows(CASES[name])
    indices = np.repeat(np.arange(len(y)), counts)
    return fit_model(CASES[name], X.iloc[indices], y[indices])


def predict_outputs(model, X):
    X = X[model.feature_names_in_]
    if isinstance(model, TabGrowRegressor):
        return np.column_stack(model.predict_with_quantiles(X, [0.05, 0.5, 0.95]))
    return model.predict_proba(X)


@cache
def get_expected_outputs(name):
    return predict_outputs(get_model(name), make_queries())


def serialize_model(model):
    model.save(buffer := io.BytesIO())
    return buffer.getvalue()


def assert_outputs_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def test_cases_cover_every_predictor_type_and_member_type():
    models = [get_model(name).model_ for name in CASES]
    codec = make_predictor_codec(models[0].task, models[0].backbone, {})
    node_types = {type(node) for model in models for node in walk_predictors(model.predictor)}
    assert node_types == set(codec.tags)
    ensembles = [ensemble for model in models for ensemble in model.ensembles]
    member_types = {type(member) for ensemble in ensembles for member in ensemble.members}
    assert member_types == {candidate.member_type for candidate in CANDIDATES}
    assert get_model("stacked-encoders").ensemble_.encoders is not None


@pytest.mark.parametrize("name", CASES)
def test_model_predicts_new_rows_accurately(name):
    case, model = CASES[name], get_model(name)
    X, score = make_table(300, 3, case.store_effect)
    y, outputs = case.make_labels(score), predict_outputs(model, X)
    if isinstance(model, TabGrowRegressor):
        assert r2_score(y, outputs[:, 0]) > case.min_score
    else:
        assert roc_auc_score(pd.get_dummies(y), outputs) > case.min_score


@pytest.mark.parametrize("name", CASES)
def test_outputs_are_valid_for_out_of_distribution_rows(name):
    outputs = get_expected_outputs(name)
    assert np.isfinite(outputs).all()
    if isinstance(get_model(name), TabGrowRegressor):
        assert (np.diff(outputs[:, 1:]) >= 0).all()
    else:
        assert (outputs > 0).all()
        assert_allclose(outputs.sum(1), 1)


@pytest.mark.parametrize("name", CASES)
def test_prediction_is_independent_of_batch(name):
    model, X, expected = get_model(name), make_queries(), get_expected_outputs(name)
    assert_outputs_close(predict_outputs(model, X[:5:-1]), expected[:5:-1])
    single_rows = [predict_outputs(model, X[index : index + 1]) for index in range(8)]
    assert_outputs_close(np.vstack(single_rows), expected[:8])


@pytest.mark.parametrize("name", TRAINED_CASES)
def test_fit_is_independent_of_row_order_and_frame_library(name):
    X, y, counts = make_training_rows(CASES[name])
    indices = np.repeat(np.arange(len(y)), counts)[::-1]
    model = fit_model(CASES[name], pl.from_pandas(X.iloc[indices]), y[indices])
    assert_array_equal(predict_outputs(model, make_queries()), get_expected_outputs(name))


@pytest.mark.parametrize("name", TRAINED_CASES)
def test_sample_weight_equals_repeated_rows_up_to_scale(name):
    X, y, counts = make_training_rows(CASES[name])
    model = fit_model(CASES[name], X, y, sample_weight=counts / 1024)
    assert_array_equal(predict_outputs(model, make_queries()), get_expected_outputs(name))


@pytest.mark.parametrize("name", CASES)
def test_concurrent_multithreaded_predictions_match_serial_ones(name):
    model = pickle.loads(pickle.dumps(get_model(name))).set_params(n_jobs=2)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(predict_outputs, [model] * 2, [make_queries()] * 2))
    for outputs in results:
        assert_outputs_close(outputs, get_expected_outputs(name))


@pytest.mark.parametrize("name", CASES)
def test_loaded_model_has_same_predictions_parameters_and_file(name, monkeypatch):
    model = get_model(name)
    loaded = tabgrow.load(io.BytesIO(serialize_model(model)), estimator=fit_external_estimator())
    assert_outputs_close(predict_outputs(loaded, make_queries()), get_expected_outputs(name))
    assert repr(loaded.set_params(n_jobs=1).get_params()) == repr(model.get_params())
    assert_array_equal(loaded.feature_names_in_, model.feature_names_in_)
    # A file's reference predictions may differ in their last bit, with the memory layout.
    monkeypatch.setattr(model_file, "make_reference_predictions", lambda model: None)
    assert serialize_model(loaded) == serialize_model(model)
