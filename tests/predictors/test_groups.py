"""Tables with several rows for each customer or patient."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

from tabgrow import TabGrowClassifier, TabGrowRegressor, load
from tabgrow.cli import main
from tabgrow.predictors.mixture import UnseenGroupMixture
from tabgrow.predictors.protocol import find_predictors


def make_visits(rng, patient_count=120, visit_count=5):
    """Each patient's random effect is larger than what the columns explain."""
    patient = np.repeat(np.arange(patient_count), visit_count)
    attributes, effects = rng.normal(size=(patient_count, 3)), rng.normal(0, 1.5, patient_count)
    X = pd.DataFrame(attributes[patient], columns=["age", "height", "pulse"]).assign(
        dose=rng.normal(size=len(patient))
    )
    X["patient"] = [f"Person {index:04}" for index in patient]
    return X, (
        X["age"] + 0.5 * X["dose"] + effects[patient] + rng.normal(0, 0.1, len(patient))
    ).to_numpy()


def compute_coverage(model, X, y):
    low, high = model.predict_quantiles(X, [0.05, 0.95]).T
    return np.mean((low <= y) & (y <= high))


X, Y = make_visits(np.random.default_rng(0), 400)
TRAIN, KNOWN, NEW = (
    (X.index < 500) & (X.index % 5 > 0),
    (X.index < 500) & (X.index % 5 == 0),
    X.index >= 500,
)
NOISE = np.random.default_rng(1).normal(0, 0.02, (2000, 3))
FORMS = {
    "named": X,
    "numbered": X.assign(patient=X.index // 5),
    "duplicates": X.drop(columns="patient"),
    "near-duplicates": X[["age", "height", "pulse"]] + NOISE,
}


@cache
def fit_regressor(form):
    return TabGrowRegressor(mode="instant").fit(FORMS[form][TRAIN], Y[TRAIN])


@pytest.mark.parametrize("form", FORMS)
def test_unseen_groups_get_calibrated_intervals_and_known_groups_their_effect(form):
    table, model = FORMS[form], fit_regressor(form)
    assert model.roles_.get("patient", "group") == "group"
    assert 0.83 < compute_coverage(model, table[NEW], Y[NEW]) < 0.97
    assert model.score(table[NEW], Y[NEW]) > 0.15
    assert model.score(table[KNOWN], Y[KNOWN]) > 0.8


@pytest.mark.parametrize("form", ["named", "near-duplicates"])
def test_unseen_groups_get_calibrated_probabilities(form):
    table, is_ill = FORMS[form], pd.Series(Y).groupby(X["patient"]).transform("mean") > 0
    model = TabGrowClassifier(mode="instant").fit(table[TRAIN], is_ill[TRAIN])
    assert log_loss(is_ill[NEW], model.predict_proba(table[NEW])) < 0.67
    assert model.score(table[KNOWN], is_ill[KNOWN]) > 0.95


def test_group_names_are_hashed_and_matched_case_insensitively(tmp_path):
    model = fit_regressor("named")
    model.save(tmp_path / "model")
    assert b"erson 00" not in (tmp_path / "model").read_bytes()
    rows = X[490:510]
    uppercase = rows.assign(patient=rows["patient"].str.upper())
    assert_allclose(
        load(tmp_path / "model").predict(uppercase), model.predict(rows), rtol=0, atol=1e-9
    )
    assert_allclose(
        [model.predict(rows[index:][:1])[0] for index in (0, 19)], model.predict(rows)[[0, 19]]
    )
    assert_array_equal(model.predict(X[NEW][:5].assign(patient=None)), model.predict(X[NEW][:5]))


@pytest.mark.filterwarnings("ignore:Ignored columns")
def test_second_identifier_of_same_groups_is_ignored():
    table = X[:300].assign(street=[f"Lane {index // 5}" for index in range(300)])
    model = TabGrowRegressor(mode="instant").fit(table, Y[:300])
    assert model.set_aside_ == {"street": "an ID or a name"}


def test_repeating_measurements_and_categories_are_not_groups(rng):
    table = pd.DataFrame({name: rng.integers(30, size=400) for name in ("age", "type_id", "shop")})
    table = table.assign(decade=table["age"] // 10, adult=table["age"] > 17)
    model = TabGrowClassifier(mode="instant").fit(table, rng.random(400) < table["age"] / 30)
    assert set(model.roles_.values()) == {"number"}
    assert not find_predictors(model.model_.predictor, UnseenGroupMixture)


def test_grow_does_not_confirm_column_that_only_identifies_groups(rng):
    old = TabGrowClassifier(mode="instant").fit(X[TRAIN], Y[TRAIN] > 0)
    later = X[500:1000].assign(
        **{f"mark {index}": np.repeat(rng.normal(size=100), 5) for index in range(2)}
    )
    assert not old.grow(later, Y[500:1000] > 0).growth_.confirmed
    useful = old.grow(later.assign(scan=Y[500:1000] + rng.normal(size=500)), Y[500:1000] > 0)
    assert useful.growth_.confirmed


def test_new_group_column_sets_validation_folds_and_is_hashed(rng, tmp_path):
    ungrouped = X[["dose"]].assign(noise=rng.normal(size=2000))
    old = TabGrowClassifier(mode="instant").fit(ungrouped[:300], Y[:300] > 0)
    later = ungrouped.assign(patient=X["patient"], mark=np.repeat(rng.normal(size=400), 5))
    grown = old.grow(later[500:700], Y[500:700] > 0).grow(later[700:900], Y[700:900] > 0)
    assert grown.set_aside_["patient"] == "it names entities"
    assert len(grown.model_.data["patient"].unique().drop_null()) == 80
    assert not grown.growth_.confirmed
    grown.save(tmp_path / "model")
    assert b"erson 01" not in (tmp_path / "model").read_bytes()


def test_commands_accept_group_option(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"code": np.arange(900) // 10, "dose": rng.normal(size=900)})
    table["y"] = rng.normal(size=90)[table["code"]] + 0.3 * table["dose"] > 0
    table[:300].to_csv("old.csv", index=False)
    table[300:].assign(mark=np.repeat(rng.normal(size=60), 10)).to_csv("new.csv", index=False)
    assert main("fit old.csv --target y --group code -o model".split()) == 0
    assert load("model").roles_["code"] == "group"
    assert main("fit old.csv --target y --ignore code -o ungrouped".split()) == 0
    assert main("grow ungrouped new.csv --group code -o grown".split()) == 0
    assert "do not confirm" in capsys.readouterr().out
