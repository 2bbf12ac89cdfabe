"""`update` and `forget` give the model that `fit` gives for the same rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from tabgrow import TabGrowClassifier, TabGrowRegressor, TabIIRecipe

pytestmark = pytest.mark.filterwarnings("ignore:Ignored columns", "ignore:.*count as missing")

ROW_COUNT, FIRST_COUNT = 120, 30
RNG = np.random.default_rng(0)
WORDS = ["".join(letters) for letters in RNG.choice(list("abcdefghik"), (150, 4))]
SIGNAL = RNG.normal(size=ROW_COUNT)
IS_LATER = np.arange(ROW_COUNT) >= FIRST_COUNT
GRADES = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)
NOTES = [" ".join([*RNG.choice(WORDS, 5), "good" if value > 0 else "bad"]) for value in SIGNAL]
COLUMNS = {
    "text": NOTES,
    "text with PII": [f"{note} call 415-555-01{n % 99:02}" for n, note in enumerate(NOTES)],
    "constant, then text": np.where(IS_LATER, NOTES, "none"),
    "constant, then levels": np.where(IS_LATER & (SIGNAL > 0), "DE", "US"),
    "constant, then numbers": np.where(IS_LATER, SIGNAL.round(2).astype(str), "unknown"),
    "numbers, then levels": np.where(IS_LATER, RNG.choice(["red", "blue"], ROW_COUNT), "0"),
    "constant, then dates": pd.Timestamp("2025")
    + pd.to_timedelta(IS_LATER * np.arange(ROW_COUNT), "D"),
    "ordered": pd.Categorical.from_codes(
        np.where(IS_LATER, RNG.integers(4, size=ROW_COUNT), 1), dtype=GRADES
    ),
    "spellings": np.where(
        SIGNAL > 0, np.where(IS_LATER, "Y", "yes"), RNG.choice(["no", "N"], ROW_COUNT)
    ),
    "product_id": np.where(IS_LATER, RNG.integers(500, 530, ROW_COUNT), 500 + np.arange(ROW_COUNT)),
    "customer": [f"c-{n % 30}" for n in range(ROW_COUNT)],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_update_and_forget_equal_a_fresh_fit(name, reload_model):
    X = pd.DataFrame({name: COLUMNS[name], "x": SIGNAL + np.sin(np.arange(ROW_COUNT))})
    model = TabGrowRegressor(mode="instant").fit(X[:FIRST_COUNT], SIGNAL[:FIRST_COUNT])
    updated = reload_model(model).update(X[FIRST_COUNT:], SIGNAL[FIRST_COUNT:])
    fresh = clone(model).fit(X, SIGNAL)
    assert updated.roles_ == fresh.roles_
    assert name not in updated.set_aside_
    assert_allclose(updated.predict(X), fresh.predict(X), atol=1e-5)
    assert updated.update(X, SIGNAL).change_.n_rows == ROW_COUNT
    forgotten, fresh = reload_model(updated).forget(X[-5:]), clone(model).fit(X[:-5], SIGNAL[:-5])
    assert_allclose(forgotten.predict(X), fresh.predict(X), atol=1e-5)


def test_id_that_repeats_beside_a_group_becomes_a_category(rng):
    codes = np.append(np.arange(40), rng.integers(40, size=200))
    X = pd.DataFrame({"sku": [f"X-{code}" for code in codes], "store_id": np.arange(240) % 12})
    y = rng.normal(size=40)[codes] + rng.normal(0, 0.1, 240)
    model = TabGrowRegressor(mode="instant", roles={"store_id": "group"}).fit(X[:40], y[:40])
    assert "sku" in model.set_aside_
    updated = model.update(X[40:200], y[40:200])
    assert updated.roles_ == {"sku": "category", "store_id": "group"}
    assert updated.score(X[200:], y[200:]) > 0.8


def test_model_with_a_group_depends_on_neither_salt_nor_row_order(rng):
    X = pd.DataFrame({"patient": np.arange(120) // 4, "dose": rng.normal(size=120)})
    y, order = X["dose"].to_numpy() + X["patient"].to_numpy() % 3, rng.permutation(120)
    model = TabGrowRegressor(mode="instant", roles={"patient": "group"})
    first, second = clone(model).fit(X, y), clone(model).fit(X.iloc[order], y[order])
    assert_array_equal(first.predict(X), second.predict(X))


def test_update_keeps_the_raw_strings_of_levels_for_export(rng):
    X = pd.DataFrame({"answer": [" no", " yes"] * 15 + ["N", "Y"] * 5, "x": rng.normal(size=40)})
    model = TabGrowClassifier(mode="instant").fit(X[:30], X["x"][:30] > 0)
    column = model.update(X[30:], X["x"][30:] > 0).columns_["answer"]
    assert (column.categories, column.raw_values) == (["no", "yes"], [" no", " yes", "N", "Y"])


@pytest.mark.parametrize("call", ["update", "forget", "drop"])
def test_growth_method_is_kept_by_refit(call, make_patients, reload_model):
    X, y = make_patients(160, 0)
    recipe = TabIIRecipe(language_model=None, steps=2, width=8, blocks=1)
    base = TabGrowClassifier(mode="instant").fit(X[["pulse", "ward"]][:100], y[:100])
    grown = reload_model(base.grow(X[100:150], method=recipe))
    arguments = {"update": (X[150:], y[150:]), "forget": (X[100:101],), "drop": ("scan",)}
    result = getattr(grown, call)(*arguments[call])
    assert result.growth_.method == "tabii"
    assert result.model_.stages[0].method.recipe == recipe


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("labels", [SIGNAL, SIGNAL > 0, np.where(SIGNAL > 0, "up", "down")])
def test_fit_excludes_the_target_inside_the_table(labels, as_array):
    table = pd.DataFrame({"x": SIGNAL + np.sin(np.arange(ROW_COUNT)), "outcome": labels})
    estimator = TabGrowRegressor if labels.dtype.kind == "f" else TabGrowClassifier
    with pytest.warns(UserWarning, match=r"'outcome' \(it equals the target\)") as caught:
        model = estimator(mode="instant").fit(table, labels if as_array else table["outcome"])
    assert caught[0].filename == __file__
    expected = clone(model).fit(table[["x"]], labels).predict(table[["x"]])
    assert_array_equal(model.predict(table[["x"]]), expected)
