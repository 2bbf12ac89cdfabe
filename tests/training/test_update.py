import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

from tabgrow import TabGrowClassifier, TabGrowRegressor

WORDS = "account bill call data email fee gift help item job key line mail note offer".split()


def make_estimator(kind=TabGrowClassifier, **settings):
    return kind(mode="instant", **settings)


@pytest.mark.parametrize("kind", [TabGrowClassifier, TabGrowRegressor])
def test_monthly_updates_equal_one_fit(kind, make_accounts, reload_model):
    (X, y), (X_test, _) = make_accounts(360, 0), make_accounts(50, 1)
    y, weight = y if kind is TabGrowRegressor else y > 0, 1 + np.arange(360) % 3
    model = first = make_estimator(kind).fit(X[:60], y[:60], weight[:60])
    before = first.predict(X_test)
    for month in (slice(start, start + 100) for start in range(60, 360, 100)):
        model = reload_model(model).update(X[month], y[month], weight[month])
    method = "predict" if kind is TabGrowRegressor else "predict_proba"
    refitted = make_estimator(kind).fit(X, y, weight)
    assert_allclose(getattr(model, method)(X_test), getattr(refitted, method)(X_test), atol=1e-6)
    assert_array_equal(first.predict(X_test), before)
    assert (model.change_.n_rows, model.change_.added) == (360, 100)
    assert model.change_.old_scores["r2" if kind is TabGrowRegressor else "auc"] > 0.7
    assert reload_model(model).change_ == model.change_


def test_resent_rows_count_once_and_can_add_labels(make_accounts):
    X, y = make_accounts(200, 0)
    y = (y > 0).astype(float)
    model = (
        make_estimator().fit(X[:100], y[:100]).update(X[:150], y[:150].where(y.index[:150] < 130))
    )
    assert (model.change_.repeated, model.change_.added, model.change_.unlabelled) == (100, 30, 20)
    y[0] = 1 - y[0]
    model = model.update(X[::-1], y[::-1])
    assert (model.change_.n_rows, model.change_.relabelled) == (200, 1)
    assert_allclose(model.predict_proba(X), make_estimator().fit(X, y).predict_proba(X), atol=1e-6)


def test_low_cardinality_rows_match_only_as_contiguous_sequence(rng):
    X = pd.DataFrame({"a": rng.choice(["x", "y"], 600), "b": rng.choice(["p", "q"], 600)})
    y = rng.random(600) < 0.3
    model = make_estimator().fit(X[:200], y[:200]).update(X[200:400], y[200:400])
    assert model.change_.n_rows == 400
    assert model.update(X[200:400], y[200:400]).change_.n_rows == 400
    assert model.update(X[300:], y[300:]).change_.n_rows == 600


@pytest.mark.parametrize("classes", [[3, 7, 5], ["no", "yes", "maybe not"]])
def test_update_learns_new_class_and_new_level(classes, make_accounts, reload_model):
    X, score = make_accounts(300, 0)
    y = pd.Series(np.array(classes)[(score > 0).astype(int)])
    X.loc[250:, "plan"], y[250:] = "trial", classes[2]
    model = (
        make_estimator().fit(X[:200], y[:200]).update(X[200:], y[200:].where(y.index[200:] != 200))
    )
    assert model.classes_.tolist() == sorted(classes)
    assert (model.change_.new_classes, model.change_.new_levels) == ([str(classes[2])], {"plan": 1})
    assert reload_model(model).score(X[201:], y[201:]) > 0.85


def test_update_rejects_unrelated_labels_and_unrelated_columns(make_accounts):
    X, y = make_accounts(80, 0)
    model = make_estimator().fit(X, y > 0)
    with pytest.raises(ValueError, match="None of the labels"):
        model.update(X, np.where(y > 0, "left", "stayed"))
    with pytest.raises(ValueError, match="rename"):
        model.update(X.add_prefix("new "), y > 0)


def test_update_ignores_labels_with_selection_bias(make_accounts):
    X, y = make_accounts(300, 0)
    with pytest.warns(UserWarning, match="unbiased sample"):
        model = (
            make_estimator()
            .fit(X[:150], y[:150] > 0)
            .update(X[150:], np.where(y[150:] > 0, 1, np.nan))
        )
    assert model.change_.added == 0


def test_new_column_is_grown_and_then_promoted_to_base_model(make_accounts, reload_model):
    (X, y), (X_test, y_test) = make_accounts(600, 0), make_accounts(400, 1)
    first = make_estimator().fit(X.drop(columns="minutes")[:200], y[:200] > 0)
    grown = reload_model(first.update(X[200:300], y[200:300] > 0))
    assert (grown.change_.new_columns, list(grown.growth_.used)) == (["minutes"], ["minutes"])
    later = grown.update(X[300:], y[300:] > 0)
    assert (later.change_.ordinary, len(later.model_.stages)) == (["minutes"], 0)
    losses = [
        log_loss(y_test > 0, m.predict_proba(X_test[m.feature_names_in_]))
        for m in (first, grown, later)
    ]
    assert max(losses[1:]) < 0.7 * losses[0]


def test_update_merges_stages_and_their_rows(make_accounts):
    X, y = make_accounts(500, 0)
    model = make_estimator().fit(X[["plan", "noise"]][:260], y[:260] > 0)
    model = model.grow(X[["plan", "noise", "minutes"]][260:360], y[260:360] > 0)
    model = model.grow(X[360:440].drop(columns="born"), y[360:440] > 0)
    updated = model.update(X[440:450].drop(columns="born"), y[440:450] > 0)
    assert (len(model.model_.stages), len(updated.model_.stages)) == (2, 1)
    assert updated.change_.n_rows == 450
    assert set(updated.growth_.used) == {"minutes", "calls"}


def test_absent_column_is_unused_until_it_returns(make_accounts, reload_model):
    X, y = make_accounts(300, 0)
    with pytest.warns(UserWarning, match="is missing 'calls'"):
        model = (
            make_estimator()
            .fit(X[:200], y[:200] > 0)
            .update(X[200:220].drop(columns="calls"), y[200:220] > 0)
        )
    assert model.change_.absent == ["calls"]
    assert model.score(X[220:].drop(columns="calls"), y[220:] > 0) > 0.7
    restored = reload_model(model).update(X[220:], y[220:] > 0)
    assert restored.change_.ordinary == ["calls"]
    assert list(restored.feature_names_in_) == list(X)


def test_new_column_with_target_leakage_is_ignored(make_accounts):
    X, y = make_accounts(400, 0)
    model = (
        make_estimator()
        .fit(X[:100], y[:100] > 0)
        .update(X[100:].assign(closed=y[100:] > 0), y[100:] > 0)
    )
    assert model.set_aside_ == {"closed": "target leakage"}


def test_constant_month_becomes_time_and_groups_stay_hashed(rng):
    def make_month(number):
        X = pd.DataFrame({"customer": [f"c{index}" for index in range(30 + number)]})
        X = X.assign(month=pd.Timestamp(2024, number, 1), spend=rng.normal(size=len(X)))
        return X, X["spend"] + 0.3 * number + rng.normal(0, 0.2, len(X))

    with pytest.warns(UserWarning, match="constant"):
        model = make_estimator(TabGrowRegressor, roles={"customer": "group"}).fit(*make_month(1))
    later = [make_month(number) for number in range(2, 11)]
    model = model.update(*map(pd.concat, zip(*later, strict=True)))
    assert model.roles_ == {"customer": "group", "month": "time", "spend": "number"}
    assert model.change_.new_levels == {"customer": 9}
    assert "c1" not in model.model_.data["customer"].to_pylist()


def test_update_learns_terms_of_later_texts(rng, reload_model):
    def make_notes(row_count, keyword):
        y = rng.random(row_count) < 0.5
        texts = [" ".join([*rng.choice(WORDS, 5), keyword if label else "thanks"]) for label in y]
        return pd.DataFrame({"note": texts}), y

    model = reload_model(make_estimator().fit(*make_notes(100, "cancel"))).update(
        *make_notes(100, "refund")
    )
    assert model.roles_ == {"note": "text"}
    assert min(model.score(*make_notes(60, word)) for word in ("cancel", "refund")) > 0.95


def test_array_columns_are_added_and_dropped_by_position(rng):
    x = rng.normal(size=(400, 3))
    y = x[:, 0] + x[:, 2] > 0
    model = make_estimator().fit(x[:200, :2], y[:200]).update(x[200:300], y[200:300])
    assert model.score(x[300:], y[300:]) > 0.9 > model.score(x[300:, :2], y[300:])
    assert model.drop([1]).score(x[300:, [0, 2]], y[300:]) > 0.9


def test_new_rows_with_frequent_values_are_kept_beside_resent_rows(rng):
    x = np.where(rng.random((900, 1)) < 0.7, 0, rng.normal(size=(900, 2)))
    y = rng.random(900) < 0.5
    model = make_estimator().fit(x[:600], y[:600]).update(x[500:], y[500:])
    assert model.change_.n_rows == 900
