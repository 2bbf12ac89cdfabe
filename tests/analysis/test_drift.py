import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import is_regressor

from tabgrow import TabGrowClassifier, TabGrowRegressor
from tabgrow.cli import main

SWAPPED_PLANS = {"<b>basic": "plus", "plus": "<b>basic"}
# The column, its corruption, and a part of the expected description.
SHIFTS = {
    "scaled_up": ("minutes", lambda values: values * 60, "times its median magnitude"),
    "scaled_down": ("minutes", lambda values: values / 2, "times its median magnitude"),
    "missing": ("minutes", lambda values: values * np.nan, "empty in 100%"),
    "unparsable": ("minutes", lambda values: values.map("{:.0f} kg".format), "cannot be parsed"),
    "sparse_scaled": ("debt", lambda values: values * 100, "times its median magnitude"),
    "unseen_levels": ("plan", lambda values: values.str[-1], "has unseen levels in 100%"),
    "swapped_levels": ("plan", lambda values: values.map(SWAPPED_PLANS), "of rows (training: "),
}


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"minutes": rng.gamma(3, 40, row_count), "noise": rng.gamma(3, 40, row_count)})
    X["plan"] = rng.choice(["<b>basic", "plus"], row_count, p=[0.7, 0.3])
    X["debt"] = rng.lognormal(size=row_count) * (rng.random(row_count) < 0.15)
    score = X["minutes"] / 60 + 2 * (X["plan"] == "plus") + X["debt"] - 2.8
    return X, (score + 0.5 * rng.normal(size=row_count)).rename("left")


@pytest.fixture(scope="module")
def models():
    X, y = make_table(400, 0)
    return {
        "classifier": TabGrowClassifier(mode="instant").fit(X, y > 0),
        "regressor": TabGrowRegressor(mode="instant").fit(X, y),
    }


@pytest.fixture(params=["classifier", "regressor"])
def model(request, models):
    return models[request.param]


def test_check_finds_no_shift_in_same_distribution_and_scores_labels(model):
    X, y = make_table(250, 1)
    assert model.check(X[:20]).scores == {}
    report = model.check(X, y if is_regressor(model) else y > 0)
    assert report.shifts == []
    assert report.scores["r2" if is_regressor(model) else "auc"] > 0.8
    assert report.predicted == pytest.approx(report.expected, abs=0.2)


@pytest.mark.parametrize(
    ("kind", "shift"), [*(("classifier", shift) for shift in SHIFTS), ("regressor", "scaled_down")]
)
def test_check_alerts_on_informative_column_but_not_on_noise(models, kind, shift):
    column, corrupt, description = SHIFTS[shift]
    X, _ = make_table(250, 1)
    report = models[kind].check(X.assign(**{column: corrupt(X[column])}, noise=X["noise"] * 1.5))
    assert list(report.alerts) == [column]
    assert description in report.alerts[column]
    assert [shift.column for shift in report.shifts] == [column, "noise"]


def test_check_alerts_on_missing_column_but_not_on_later_times_or_new_groups():
    X, y = make_table(160, 0)
    X = X.assign(day=pd.date_range("2024", periods=160), customer=X.index // 4)
    model = TabGrowClassifier(mode="instant", roles={"customer": "group"}).fit(X[:80], y[:80] > 0)
    assert model.roles_["day"] == "time"
    assert model.check(X[80:].drop(columns="plan")).alerts == {"plan": "is missing"}


def test_check_expects_unseen_levels_of_long_tailed_category(rng):
    codes = rng.zipf(1.2, 500) % 5000
    X = pd.DataFrame({"shop": codes.astype(str), "noise": rng.normal(size=500)})
    model = TabGrowClassifier(mode="instant", roles={"shop": "category"})
    model.fit(X[:250], codes[:250] % 2)
    assert model.check(X[250:]).shifts == []
    assert list(model.check(X[250:].assign(shop="s" + X["shop"])).alerts) == ["shop"]


def test_predict_warns_of_severe_shift_without_changing_predictions(model):
    X, _ = make_table(60, 1)
    shifted = X.assign(minutes=X["minutes"] * 60)
    predict = getattr(model, "predict_proba", model.predict)
    with pytest.warns(UserWarning, match="'minutes' has .* times its median") as records:
        predicted = predict(shifted)
    assert len(records) == 1
    assert_allclose(predicted[:5], predict(shifted[:5]), atol=1e-9)


def test_update_and_check_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_table(160, 0)
    table = X.assign(left=np.where(y > 0, 1, 0))
    table[:80].to_csv("first.csv", index=False)
    later = table.rename(columns={"minutes": "time used"}).drop(columns="noise")
    later.loc[155:, "left"] = 2
    later[30:].to_csv("later.csv", index=False)
    later[:3].to_csv("deleted.csv", index=False)
    later.assign(plan="?plus").to_csv("shifted.csv", index=False)

    assert main("fit first.csv --target left --mode instant -o old".split()) == 0
    update = "update old later.csv -o new --drop noise --forget deleted.csv --rename".split()
    assert main([*update, "minutes=time used"]) == 0
    assert main(["inspect", "new"]) == 0
    output = capsys.readouterr().out
    for text in ("Rows already stored: 50.", "New classes: '2'.", "Rows forgotten: 3.", "157 lab"):
        assert text in output
    assert main("update old -o unchanged".split()) == 1

    assert main("check new later.csv".split()) == 0
    assert "No alert." in capsys.readouterr().out
    assert main("check new shifted.csv --json --report page.html".split()) == 3
    assert list(json.loads(capsys.readouterr().out)["alerts"]) == ["plan"]
    assert "has unseen levels" in (tmp_path / "page.html").read_text("utf-8")
