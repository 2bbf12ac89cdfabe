"""What `min_count` removes from a compact model, and how `compact` reports the loss."""

import io
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import TabGrowClassifier, TabGrowRegressor, load
from tabgrow.data.frame import Frame
from tabgrow.data.text.ngrams import to_bags
from tabgrow.distillation.fidelity import compute_fidelity
from tabgrow.distillation.training import pipeline
from tabgrow.utils.diagnostics import UnparsableValueWarning, suppress_warnings


def fit_regressor(X, y, **parameters):
    return TabGrowRegressor(mode="instant", **parameters).fit(X, y)


def make_rare_values(rng, role):
    """Return 60 values of 4 rows each, beside a column whose rare level has no effect."""
    codes = np.repeat(np.arange(60), 4)
    names = np.array(["".join(rng.choice(list(ascii_lowercase), 9)) for _ in range(60)])
    values = names[codes]
    if role == "text":
        fillers = rng.choice("red green blue small large old new".split(), (240, 4))
        values = [" ".join([name, *words]) for name, words in zip(values, fillers, strict=True)]
    if role == "ordered":
        values = pd.Categorical(values, names, ordered=True)
    site = np.where(np.arange(240) == 7, "annex", rng.choice(["east", "west"], 240))
    return pd.DataFrame({"source": values, "site": site, "x": rng.normal(size=240)}), codes >= 30


@pytest.mark.parametrize("role", ["category", "group", "text", "ordered"])
@pytest.mark.usefixtures("minimal_distillation")
def test_compact_warns_of_the_column_that_loses_signal(role, rng, serialize_model):
    X, is_high = make_rare_values(rng, role)
    roles = None if role == "ordered" else {"source": role}
    full = fit_regressor(X, 6 * is_high + X["x"], roles=roles)
    with pytest.warns(UserWarning, match=r"loses signal in 'source' \(\d+%\), as .*min_count=5"):
        compact = full.compact(X)
    assert list(compact.fidelity_.column_loss) == ["source"]
    assert compact.fidelity_.column_loss["source"] > 0.4
    assert "'source'" in str(compact.fidelity_)
    assert load(io.BytesIO(serialize_model(compact))).fidelity_ == compact.fidelity_
    assert not full.compact(min_count=3).fidelity_.column_loss


@pytest.mark.usefixtures("minimal_distillation")
def test_fidelity_includes_the_loss_even_if_synthetic_rows_match_exactly(rng, monkeypatch):
    def compute_perfect_fidelity(actual, expected, target, is_synthetic):
        return compute_fidelity(expected, expected, target, is_synthetic)

    monkeypatch.setattr(pipeline, "compute_fidelity", compute_perfect_fidelity)
    X, is_high = make_rare_values(rng, "group")
    full = TabGrowClassifier(mode="instant", roles={"source": "group"}).fit(X, is_high)
    with pytest.warns(UserWarning, match="loses signal in 'source'"):
        fidelity = full.compact().fidelity_
    assert fidelity.difference > 0.4  # 0.5 if every probability moved from 0 or 1 to 0.5
    assert fidelity.agreement < 1
    assert min(fidelity.class_agreement.values()) < 1


@pytest.mark.parametrize("role", ["category", "group", "text"])
@pytest.mark.usefixtures("minimal_distillation")
def test_compact_does_not_warn_of_rare_values_that_only_memorize_noise(role, rng):
    X, _ = make_rare_values(rng, role)
    full = fit_regressor(X, X["x"] + rng.normal(0, 1.5, len(X)), roles={"source": role})
    assert not full.compact().fidelity_.column_loss


@pytest.mark.usefixtures("minimal_distillation")
def test_compact_warns_of_two_rare_levels_with_large_effects(rng):
    plans = ["trial"] * 4 + ["bespoke"] * 4 + ["basic", "plus"] * 50
    X = pd.DataFrame({"plan": plans, "x": rng.normal(size=len(plans))})
    effects = X["plan"].map({"trial": -6, "bespoke": 6, "basic": 0, "plus": 1})
    with pytest.warns(UserWarning, match="loses signal in 'plan'"):
        fit_regressor(X, effects + X["x"]).compact()


def test_removed_ordered_levels_count_as_missing_and_preserve_the_order(
    rng, limit_distillation, serialize_model
):
    levels = ["unused", "poor", "borderline", "fair", "good", "stellar"]
    grades = ["borderline"] * 2 + ["stellar"] * 4 + ["poor", "fair", "good"] * 30
    X = pd.DataFrame({"grade": pd.Categorical(grades, levels, ordered=True)})
    X["x"] = rng.normal(size=len(X))
    full = fit_regressor(X, 2.0 * X["grade"].cat.codes + X["x"])
    with (
        limit_distillation(step_count=80, row_count=3000),
        pytest.warns(UserWarning, match="loses signal in 'grade'"),
    ):
        content = serialize_model(full.compact())
    assert not any(level.encode() in content for level in ("borderline", "stellar"))
    compact = load(io.BytesIO(content))
    retained = pd.DataFrame({"grade": ["poor", "fair", "good", None], "x": 0.0})
    assert_allclose(compact.predict(retained), full.predict(retained), atol=0.6)
    removed = [{"grade": grade, "x": 0.0} for grade in ("unused", "borderline", "stellar")]
    for rows in (removed, removed * 10):  # `RecordEncoder`, and then the general path
        assert_allclose(compact.predict(rows), compact.predict(retained)[-1], atol=1e-4)


def test_unknown_ordered_level_warns_if_no_level_was_removed(classifiers, unseen_loans):
    with pytest.warns(UnparsableValueWarning, match="'z' count as missing"):
        classifiers.compact.predict(unseen_loans.X.assign(grade="z"))


@pytest.mark.usefixtures("minimal_distillation")
def test_compact_accepts_every_training_value_and_stores_no_rare_one(rng, serialize_model):
    X = pd.DataFrame(
        {
            "town": [" Quixley", "Quixley ", "AYR", *rng.choice([" Ayr", " Ely"], 97)],
            "code": ["7", *rng.choice(["07", "007", "x1"], 99)],  # "7" alone is ambiguous
            "dose": ["ask Mo", *rng.normal(size=99).round(2).astype(str)],
        }
    )
    with suppress_warnings():
        full = fit_regressor(X, (X["town"] == " Ayr") * 1.0, roles={"code": "category"})
        content = serialize_model(full.compact())
    assert not any(value in content for value in (b"Quixley", b"AYR", b"ask Mo"))
    compact = load(io.BytesIO(content))
    assert compact.columns_["town"].raw_values == [" Ayr", " Ely"]
    assert np.isfinite(compact.predict(X)).all()
    assert np.isfinite(compact.predict(X[:1])).all()


@pytest.mark.filterwarnings("ignore:Column 'dose'")
def test_compact_uses_frequent_terms_and_stores_no_rare_value(
    rng, limit_distillation, serialize_model
):
    def make_reviews(row_count):
        y = rng.integers(2, size=row_count)
        fillers = [f"word{letter}" for letter in ascii_lowercase]
        notes = [" ".join([*rng.choice(fillers, 5), ["fine", "awful"][label]]) for label in y]
        return pd.DataFrame({"note": notes, "town": rng.choice(["Ayr", "Ely"], row_count)}), y

    X, y = make_reviews(300)
    X["dose"] = rng.normal(size=300).round(2).astype(str)
    X.loc[:3, "note"] += " zanzibar"
    X.loc[:3, "town"] = "Quixley"
    X.loc[9:10, "dose"] = ["ask Mo", "6 months"]
    full = TabGrowClassifier(mode="instant").fit(X, y)
    X_test, y_test = make_reviews(200)
    X_test["dose"] = 0.5
    with limit_distillation(step_count=25, row_count=1000):
        compact = full.compact(X_test)

    assert compact.score(X_test, y_test) > 0.95
    assert compact.fidelity_.n_rows == 200
    assert not compact.fidelity_.is_synthetic
    assert_array_equal(compact.predict(X[9:11]), y[9:11])

    rare_term = to_bags(Frame({"word": ["zanzibar"]}).get_strings(0))[0]["terms"].as_py()[-1]
    compact_encoder = compact.columns_["note"].encoder
    assert rare_term in full.columns_["note"].encoder.buckets.ids
    assert rare_term not in compact_encoder.buckets.ids
    assert not compact_encoder.scorer.bloom_filter.any()
    full_content = serialize_model(full)
    compact_content = serialize_model(compact)
    for rare_value in (b"Quixley", b"ask Mo", b"6 months"):
        assert rare_value in full_content
        assert rare_value not in compact_content


@pytest.mark.parametrize("min_count", [0, 2.5, "5"])
def test_compact_rejects_an_invalid_min_count(classifiers, min_count):
    with pytest.raises(ValueError, match=f"min_count must be an integer .* got {min_count!r}"):
        classifiers.full.compact(min_count=min_count)
