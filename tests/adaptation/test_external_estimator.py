"""`tabgrow.grow` on classifiers of other libraries."""

import numpy as np
import polars as pl
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import tabgrow

CATBOOST_OPTIONS = {
    "depth": 2,
    "iterations": 30,
    "verbose": 0,
    "allow_writing_files": False,
    "thread_count": 1,
}
ONE_HOT = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")


@pytest.mark.parametrize(
    ("estimator", "base_columns"),
    [
        (CatBoostClassifier(cat_features=["ward"], **CATBOOST_OPTIONS), ["ward", "pulse"]),
        (make_pipeline(ONE_HOT, LogisticRegression()), ["pulse", "ward"]),
        (LinearSVC(), ["pulse"]),
    ],
    ids=["catboost", "pipeline", "decision_function_only"],
)
def test_external_classifier_grows_saves_and_loads(
    estimator, base_columns, make_patients, tmp_path
):
    X, y = make_patients(600, 0)
    X_new, y_new = make_patients(600, 1)
    X_test, y_test = make_patients(600, 2)
    estimator.fit(X[base_columns], y)
    model = tabgrow.grow(estimator, X_new, y_new.where(y_new.index < 40))
    base_predictions = estimator.predict(X_test[base_columns]).tolist()
    assert model.score(X_test, y_test) > np.mean(base_predictions == y_test) + 0.1
    assert model.predict(X_test[base_columns]).tolist() == base_predictions

    model.save(tmp_path / "grown")
    with pytest.raises(ValueError, match="estimator="):
        tabgrow.load(tmp_path / "grown")
    loaded = tabgrow.load(tmp_path / "grown", estimator=estimator)
    assert loaded.growth_ == model.growth_
    assert_array_equal(loaded.predict(X_test[:50]), model.predict(X_test[:50]))

    estimator.fit(X[base_columns][::-1], y)  # the grown model must have its own copy
    assert model.predict(X_test[base_columns]).tolist() == base_predictions


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(20, min_samples_leaf=30, random_state=0),
        CatBoostClassifier(**CATBOOST_OPTIONS),
        LGBMClassifier(n_estimators=20, num_leaves=3, verbose=-1, n_jobs=1),
    ],
    ids=["random_forest", "catboost", "lightgbm"],
)
def test_array_classifier_takes_first_columns_or_old_columns(estimator, make_patients):
    X, y = make_patients(600, 0)
    estimator.fit(X[["pulse"]].to_numpy(), y)
    X_new = make_patients(300, 1)[0][["pulse", "marker"]]
    by_position = tabgrow.grow(estimator, X_new.to_numpy())
    by_name = tabgrow.grow(estimator, X_new[["marker", "pulse"]], old_columns=["pulse"])
    assert list(by_name.growth_.used) == ["marker"]
    assert_allclose(by_name.predict_proba(X_new), by_position.predict_proba(X_new.to_numpy()))


def test_grow_rejects_unfitted_classifier_and_regressor(make_patients):
    X, _ = make_patients(50, 0)
    for estimator in (LogisticRegression(), LinearRegression().fit(X[["pulse"]], X["marker"])):
        with pytest.raises(TypeError, match="fitted classifier"):
            tabgrow.grow(estimator, X)


@pytest.mark.parametrize(
    "convert", [lambda X: X, pl.from_pandas, np.asarray], ids=["pandas", "polars", "numpy"]
)
def test_load_rejects_different_estimator_of_same_type(convert, make_patients, tmp_path):
    X, y = make_patients(200, 0)
    original, different = (
        LogisticRegression(alpha=alpha).fit(convert(X[["pulse"]]), y) for alpha in (1, 10)
    )
    tabgrow.grow(original, convert(X[["pulse", "marker"]])).save(tmp_path / "grown")
    assert tabgrow.load(tmp_path / "grown", estimator=original).growth_.used
    with pytest.raises(ValueError, match="the same estimator"):
        tabgrow.load(tmp_path / "grown", estimator=different)


def test_saved_model_omits_pii_columns_of_estimator(make_patients, tmp_path):
    X, y = make_patients(200, 0)
    X = X.assign(email=[f"user{index}@example.org" for index in X.index])
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["pulse"])), LinearSVC())
    model = tabgrow.grow(pipeline.fit(X[["email", "pulse"]], y), X)
    model.save(tmp_path / "grown")
    assert model.sample_
    assert b"example.org" not in (tmp_path / "grown").read_bytes()


def test_grow_matches_lightgbm_column_names_with_spaces(make_patients):
    X, y = make_patients(300, 0)
    X = X.rename(columns={"pulse": "resting pulse"})[["marker", "resting pulse"]]
    estimator = LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1).fit(X[["resting pulse"]], y)
    assert list(tabgrow.grow(estimator, X).growth_.used) == ["marker"]
