import io
import runpy
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from tabgrow import TabGrowClassifier, TabGrowRegressor, load

FORMATS = Path(__file__).parents[1] / "persistence" / "formats"


def dump_model(model):
    """Return the model file's bytes, followed by the decompressed training data."""
    model.save(file := io.BytesIO())
    columns = [c for c in model.model_.data.columns.values() if c.values is not None]
    stored = [(c.spec, c.values.to_pylist(), c.get_raw().to_pylist()) for c in columns]
    return file.getvalue() + str(stored).encode()


@pytest.mark.parametrize("kind", [TabGrowClassifier, TabGrowRegressor])
def test_forget_equals_fit_on_remaining_rows_and_purges_values(kind, make_accounts, reload_model):
    X, y = make_accounts(200, 0)
    X.loc[7, ["plan", "minutes"]] = "Zebulon's own", 0.0012345
    y = y if kind is TabGrowRegressor else (y > 0).map(str).where(y.index != 7, "expelled")
    model = kind(mode="instant").fit(X, y)
    secrets = [b"Zebulon", b"0.0012345"] + [b"expelled"] * (kind is TabGrowClassifier)
    assert all(secret in dump_model(model) for secret in secrets)
    result = reload_model(model).forget(X[5:10])
    assert (result.change_.forgotten, result.change_.n_rows) == (5, 195)
    assert not any(secret in dump_model(result) for secret in secrets)
    refitted = clone(model).fit(X.drop(range(5, 10)), y.drop(range(5, 10)))
    method = "predict" if kind is TabGrowRegressor else "predict_proba"
    assert_allclose(getattr(result, method)(X[20:]), getattr(refitted, method)(X[20:]), atol=1e-6)


def test_forget_removes_terms_of_deleted_texts(rng):
    words = "account bill call data email fee gift help item job".split()
    notes = [" ".join(rng.choice(words, 6)) + " zyzzyva" * (index < 4) for index in range(120)]
    X, y = pd.DataFrame({"note": notes}), ["fee" in note for note in notes]
    model = TabGrowClassifier(mode="instant").fit(X, y)
    result, refitted = model.forget(X[:2]), clone(model).fit(X[2:], y[2:])
    sizes = [len(m.columns_["note"].encoder.buckets.ids) for m in (model, result, refitted)]
    assert sizes[0] > sizes[1] == sizes[2]
    assert_allclose(result.predict_proba(X), refitted.predict_proba(X), atol=1e-6)


def test_forget_deletes_rows_given_to_grow(make_accounts):
    X, y = make_accounts(400, 0)
    X["shop"] = np.where(X.index == 300, "Zebulon", np.where(y > 0.3, "north", "south"))
    model = TabGrowClassifier(mode="instant").fit(X[["plan", "noise", "calls"]][:200], y[:200] > 0)
    grown = model.grow(X[200:])
    result = grown.forget(X[300:301])
    assert b"Zebulon" in dump_model(grown)
    assert b"Zebulon" not in dump_model(result)
    assert (result.change_.forgotten, result.growth_.n_rows) == (1, 199)


def test_forget_finds_group_by_identifier_and_warns_of_unknown_one(make_accounts):
    X, y = make_accounts(160, 0)
    X["customer"] = X.index // 4
    model = TabGrowClassifier(mode="instant", roles={"customer": "group"}).fit(X, y > 0)
    with pytest.warns(UserWarning, match="does not hold 1 of these 2"):
        assert model.forget({"customer": [3, 99]}).change_.forgotten == 4
    with pytest.raises(ValueError, match="is missing 'plan'"):
        model.forget(X[["minutes"]])


def test_forget_deletes_one_of_many_coincidentally_equal_rows(rng):
    X, y = pd.DataFrame({"a": rng.choice(["x", "y"], 200)}), rng.random(200) < 0.5
    model = TabGrowClassifier(mode="instant").fit(X, y)
    with pytest.warns(UserWarning, match="keeps .* other rows"):
        result = model.forget(X[:1], y[:1])
    assert result.model_.data.y.sum() == y[1:].sum()
    assert result.change_.forgotten == 1
    with pytest.raises(ValueError, match="differ in the label"):
        model.forget(X[:1])


def test_drop_equals_fit_on_remaining_columns(make_accounts, reload_model):
    X, y = make_accounts(150, 0)
    model = TabGrowClassifier(mode="instant", roles={"plan": "category"}).fit(X, y > 0)
    with pytest.raises(ValueError, match="`drop` or `rename`"):
        model.predict(X.drop(columns="plan"))
    result, remaining = reload_model(model).drop("plan"), X.drop(columns="plan")
    assert b"basic" not in dump_model(result)
    expected = clone(result).fit(remaining, y > 0).predict_proba(remaining)
    for table in (X, remaining):
        assert_allclose(reload_model(result).predict_proba(table), expected, atol=1e-6)
    assert "plan" not in result.update(X, y > 0).roles_
    assert result.update(X, y > 0, roles={"plan": "category"}).change_.ordinary == ["plan"]
    for columns, message in [(list(X), "No column"), (["fax"], "no column 'fax'")]:
        with pytest.raises(ValueError, match=message):
            model.drop(columns)


def test_rename_keeps_predictions_and_can_swap_names(make_accounts, reload_model):
    X, y = make_accounts(300, 0)
    model = TabGrowClassifier(mode="instant").fit(X.drop(columns="minutes")[:150], y[:150] > 0)
    grown, names = model.grow(X[150:], y[150:] > 0), {"minutes": "calls", "calls": "minutes"}
    renamed, table = reload_model(grown.rename(names)), X.rename(columns=names)
    assert_allclose(renamed.predict_proba(table), grown.predict_proba(X), rtol=0, atol=1e-9)
    assert list(renamed.growth_.used) == ["calls"]
    assert renamed.update(table, y > 0).change_.repeated == 300
    with pytest.raises(ValueError, match="more than one column"):
        grown.rename({"plan": "noise"})


def test_probabilities_stay_calibrated_without_one_grown_column(rng):
    x = rng.normal(size=(2400, 2))
    X = pd.DataFrame({"age": x[:, 0], "debt": x[:, 1], "late": rng.poisson(0.5, 2400)})
    X["region"] = rng.choice(list("abcd"), 2400)
    y = x.sum(1) + 2 * (X["late"] > 0) + 2 * (X["region"] == "a") + rng.normal(0, 0.5, 2400) > 2.6
    grown = (
        TabGrowClassifier(mode="instant")
        .fit(X[["age"]][:300], y[:300])
        .grow(X[300:900], y[300:900])
    )
    expected_rate = grown.predict_proba(X[900:1400])[:, 1].mean()
    for column in ("late", "region"):
        with pytest.warns(UserWarning, match="is missing the grown"):
            risk = grown.predict_proba(X[900:1400].drop(columns=column))[:, 1]
        assert risk.mean() == pytest.approx(expected_rate, abs=0.04)


@pytest.mark.parametrize("kind", ["whole", "amounts", "grown"])
def test_format_1_model_matches_its_rows(kind):
    writer = runpy.run_path(FORMATS / "write_fixtures.py")
    with tarfile.open(FORMATS / "1.tar.xz") as archive, warnings.catch_warnings(action="ignore"):
        model = load(io.BytesIO(archive.extractfile(f"{kind}.tabgrow").read()))
    X, targets = writer["make_table"](400 if kind == "amounts" else 150, 0)
    result = model.forget(X[writer["BASE_COLUMNS"]][:1])
    assert result.change_.forgotten == 1
    fresh, labels = writer["make_table"](1000, 2)
    assert writer["compute_error"](result, fresh, labels) < 1.1 * writer["compute_error"](
        model, fresh, labels
    )
    updated = model.update(X[writer["BASE_COLUMNS"]], targets[model.target_.name])
    assert (updated.change_.added, updated.change_.repeated) == (0, len(X))


def test_format_1_model_with_every_column_type_is_updated():
    rows = pd.read_csv(FORMATS / "1-everything.csv")
    with warnings.catch_warnings(action="ignore"):
        model = load(FORMATS / "1-everything.tabgrow")
        X = rows[model.feature_names_in_]
        result = model.update(X, labels := model.predict(X))
        assert set(result.model_.schema.used_names) >= set(model.model_.schema.used_names)
        assert result.score(X, labels) > 0.8


def test_forget_matches_row_with_or_without_later_column(make_accounts, reload_model):
    X, y = make_accounts(320, 0)
    old = X.drop(columns="minutes")[:60]
    model = TabGrowClassifier(mode="instant").fit(old, y[:60] > 0).update(X[60:], y[60:] > 0)
    assert model.change_.ordinary == ["minutes"]
    model = reload_model(model)
    assert [model.forget(table[:2]).change_.forgotten for table in (old, X)] == [2, 2]
    assert model.update(X, y > 0).change_.n_rows == 320
