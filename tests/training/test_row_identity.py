"""Which rows `update` and `forget` treat as identical, and when they raise an error."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from tabgrow import TabGrowClassifier, TabGrowRegressor, evaluate, load
from tabgrow.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Ignored columns")


def fit_model(X, y, sample_weight=None, **roles):
    estimator = TabGrowRegressor if np.asarray(y).dtype.kind == "f" else TabGrowClassifier
    return estimator(mode="instant", roles=roles or None).fit(X, y, sample_weight)


def make_members(row_count, seed=0, start=0):
    """Different members often have equal features."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "member_id": [f"M{number:05}" for number in range(start, start + row_count)],
            "tier": rng.choice(["free", "paid", "gold"], row_count, p=[0.7, 0.2, 0.1]),
            "visits": rng.poisson(1.5, row_count),
            "devices": rng.integers(1, 5, row_count),
        }
    )
    return X, rng.random(row_count) < 0.3


def count_changes(model):
    change = model.change_
    return change.n_rows, change.added, change.relabelled, change.modified


def test_id_is_no_feature_and_is_stored_as_a_salted_hash(reload_model):
    X, y = make_members(60)
    first, second = (reload_model(fit_model(X, y, member_id="id")) for _ in range(2))
    assert first.roles_["member_id"] == "id"
    without_id = X.drop(columns="member_id")
    assert_allclose(
        first.predict_proba(without_id), fit_model(without_id, y).predict_proba(without_id)
    )
    hashes = [set(model.model_.data["member_id"].to_pylist()) for model in (first, second)]
    assert len(hashes[0] | hashes[1] | set(X["member_id"])) == 180


def test_update_with_id_is_an_upsert():
    X, y = make_members(80)
    model = fit_model(X[:60], y[:60], member_id="id")
    X.loc[:9, "visits"] += 7
    y[5:15] = ~y[5:15]
    updated = model.update(X[::-1], y[::-1])
    assert count_changes(updated) == (80, 20, 10, 10)
    assert_allclose(updated.predict_proba(X), clone(model).fit(X, y).predict_proba(X), atol=1e-6)


def test_update_with_id_alone_changes_labels_and_keeps_columns():
    X, y = make_members(60)
    model = fit_model(X, y, member_id="id")
    updated = model.update(X[["member_id"]][:4], ~y[:4])
    assert (count_changes(updated), updated.roles_) == ((60, 0, 4, 0), model.roles_)
    with pytest.raises(ValueError, match="only 'member_id'"):
        model.update({"member_id": ["unknown"]}, [True])


def test_ids_are_compared_exactly():
    ids = ["a7", "A7", "7", "07", "007", str(2**63 + 1), str(2**63 + 2)]
    X = pd.DataFrame({"code": ids, "x": np.arange(7.0)})
    model = fit_model(X, np.arange(7) % 2, code="id")
    assert [model.forget({"code": [value]}).change_.forgotten for value in ids] == [1] * 7


@pytest.mark.parametrize("stored_as", ["padded", "integer", "float"])
def test_numeric_ids_match_across_types(stored_as):
    numbers = np.arange(30)
    forms = {"padded": [f"{n:04}" for n in numbers], "integer": numbers, "float": 1.0 * numbers}
    X = pd.DataFrame({"code": forms[stored_as], "x": numbers % 7})
    model = fit_model(X, numbers % 2, code="id")
    for form in forms.values():
        assert count_changes(model.update(X.assign(code=form), numbers % 2)) == (30, 0, 0, 0)


def test_id_and_time_identify_a_row_together():
    X, y = make_members(40)
    january, february = X.assign(month="2026-01-31"), X.assign(month="2026-02-28")
    model = fit_model(january, y, member_id="id", month="time").update(february, ~y)
    assert count_changes(model) == (80, 40, 0, 0)
    assert count_changes(model.update(february[:3], y[:3])) == (80, 0, 3, 0)
    assert model.forget(january[["member_id", "month"]][:1]).change_.forgotten == 1
    assert model.forget(january[["member_id"]][:1]).change_.forgotten == 2
    with pytest.raises(ValueError, match="is missing 'month'"):
        model.update(X, y)


@pytest.mark.parametrize(
    ("first", "second", "role"), [("2026-01-31", "2026-02-28", "date"), (202601, 202602, "number")]
)
def test_update_rejects_snapshot_whose_period_has_no_role(first, second, role):
    X, y = make_members(40)
    model = fit_model(X.assign(month=first), y, member_id="id")
    february = X.assign(month=second)
    with pytest.raises(ValueError, match="'month' the role \"time\""):
        model.update(february, y)
    assert model.update(february, y, roles={"month": "time"}).change_.n_rows == 80
    assert model.update(february, y, roles={"month": role}).change_.n_rows == 40


def test_update_rejects_snapshot_whose_period_is_ignored():
    X, y = make_members(40)
    model, february = fit_model(X.assign(month="Jan"), y, month="ignored"), X.assign(month="Feb")
    with pytest.raises(ValueError, match="ignored column 'month'"):
        model.update(february, ~y)
    assert model.update(february, ~y, equal_rows="new").change_.n_rows == 80


def test_id_must_be_present_and_unique():
    X, y = make_members(40)
    model, changed = fit_model(X, y, member_id="id"), X.assign(visits=X["visits"] + 1)
    both, labels = pd.concat([X, changed]), np.tile(y, 2)
    for call in (clone(model).fit, model.update):
        with pytest.raises(ValueError, match="'member_id' must identify each row, but 40"):
            call(both, labels)
        with pytest.raises(ValueError, match=r"'member_id'.*empty in 1 rows, first at index 3"):
            call(X.assign(member_id=X["member_id"].mask(X.index == 3)), y)
    with pytest.raises(ValueError, match="is missing 'member_id'"):
        model.update(X.drop(columns="member_id"), y)
    assert len(clone(model).fit(pd.concat([X, X]), labels).model_.data) == 40


def test_id_can_be_declared_later():
    X, y = make_members(60)
    inferred = fit_model(X, y)
    changed = X[:5].assign(visits=20)
    assert inferred.update(changed, y[:5]).change_.n_rows == 65
    declared = inferred.update(changed, y[:5], roles={"member_id": "id"})
    assert (count_changes(declared), declared.roles) == ((60, 0, 0, 5), {"member_id": "id"})
    without = fit_model(X.drop(columns="member_id"), y).update(X, y, roles={"member_id": "id"})
    assert without.forget(X[["member_id"]][:2]).change_.n_rows == 58


def test_evaluate_accepts_an_id_that_repeats_over_an_inferred_time(rng):
    dates = np.repeat(pd.date_range("2025-01", periods=8, freq="MS"), 20)
    X = pd.DataFrame(
        {"member": np.tile(np.arange(20), 8), "date": dates, "x": rng.normal(size=160)}
    )
    model = TabGrowRegressor(mode="instant", roles={"member": "id"})
    result = evaluate(model, X, X["x"] + rng.normal(0, 0.1, 160), folds=2)
    assert "forward in 'date'" in result.split
    assert result.scores["r2"].mean > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_restarting_row_counter_overwrites_nothing(seed):
    (first, first_y), (second, second_y) = make_members(300, seed), make_members(300, seed + 10)
    first, second = (X.assign(member_id=np.arange(300)) for X in (first, second))
    assert (first == second).all(axis=1).sum() > 3
    model = fit_model(first, first_y).update(second, second_y)
    assert count_changes(model) == (600, 300, 0, 0)
    assert count_changes(model.update(second, second_y)) == (600, 0, 0, 0)


@pytest.mark.parametrize("with_id", [True, False])
def test_resent_rows_change_nothing_in_any_order(with_id, rng):
    X, y = make_members(300)
    X = (
        X
        if with_id
        else X.assign(member_id=rng.integers(12, size=300)).rename(columns={"member_id": "floor"})
    )
    model = fit_model(X, y)
    for rows in (slice(100), slice(None, None, -1), rng.permutation(300)[:150]):
        updated = model.update(X.iloc[rows], y[rows])
        assert count_changes(updated) == (300, 0, 0, 0)
        assert_array_equal(updated.predict_proba(X), model.predict_proba(X))


def test_new_rows_that_equal_old_ones_by_coincidence_are_added():
    X, y = make_members(900)
    X = X.drop(columns="member_id")
    model = fit_model(X[:300], y[:300]).update(X[300:600], y[300:600])
    assert count_changes(model) == (600, 300, 0, 0)
    for start in (0, 450):  # the whole table, or an overlapping extract
        assert count_changes(model.update(X[start:], y[start:])) == (900, 300, 0, 0)


def test_duplicates_that_are_as_common_as_among_stored_rows_overwrite_nothing(rng):
    X = rng.normal(size=(400, 3))[rng.integers(400, size=600)]
    y = rng.integers(3, size=600)
    assert count_changes(fit_model(X[:300], y[:300]).update(X[300:], y[300:])) == (600, 300, 0, 0)


def test_corrections_apply_beside_new_rows_and_duplicates(rng):
    X = rng.normal(size=(400, 4)).round(2)
    X[190:200] = X[180:190]
    y, rows = X[:, 0] > 0, rng.permutation(np.r_[rng.permutation(150)[:12], 200:400])
    updated = fit_model(X[:200], y[:200]).update(X[rows], y[rows] ^ (rows < 200))
    assert count_changes(updated) == (400, 200, 12, 0)


def test_update_raises_where_equal_rows_are_ambiguous(rng):
    X = pd.DataFrame({"store": np.repeat(list("abcdefgh"), 7), "weekday": np.tile(range(7), 8)})
    model, next_week = fit_model(X, rng.normal(size=56)), rng.normal(size=56)
    with pytest.raises(ValueError, match=r"'store', 'weekday'.*equal_rows"):
        model.update(X, next_week)
    assert count_changes(model.update(X, next_week, equal_rows="new")) == (112, 56, 0, 0)
    assert count_changes(model.update(X, next_week, equal_rows="same")) == (56, 0, 56, 0)
    with pytest.raises(ValueError, match="equal_rows must be"):
        model.update(X, next_week, equal_rows="skip")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (20, 30),
        ("north", "south"),
        ("2026-01-31 12:00:00", "2026-01-31 12:00:01"),
        (10_000_000.01, 10_000_000.02),
        (2**60, 2**60 + 1),
        ("NA", "EU"),
    ],
)
def test_rows_that_differ_only_in_a_constant_column_are_different(first, second, rng):
    X, y = pd.DataFrame(rng.normal(size=(30, 2)), columns=["a", "b"]), rng.normal(size=60)
    both = pd.concat([X.assign(batch=first), X.assign(batch=second)])
    updated = fit_model(both[:30], y[:30]).update(both[30:], y[30:])
    assert count_changes(updated) == (60, 30, 0, 0)
    assert_allclose(updated.predict(both), fit_model(both, y).predict(both), atol=1e-5)


def test_rows_match_after_float32_and_after_fifteen_digits(rng):
    X, y = pd.DataFrame(rng.lognormal(size=(40, 2)), columns=["a", "b"]), np.arange(40) % 2
    X.loc[:3, "a"] = 0.1 + 0.2, 0.3, 30.005000000000003, 30.005
    model = fit_model(X, y)
    for form in (X, X.astype("float32"), X.map(lambda value: f"{value:.15g}")):
        assert count_changes(model.update(form, y)) == (40, 0, 0, 0)


def test_resent_rows_keep_their_weights_unless_they_bring_others(rng):
    X, y, weight = rng.normal(size=(40, 2)), np.arange(40) % 2, 1.0 + np.arange(40) % 3
    model = fit_model(X, y, weight)
    assert_array_equal(model.update(X[:9], y[:9]).model_.data.weight, weight)
    weight[:4] = 0, 0, 5, 7
    updated = model.update(X[:4], y[:4], weight[:4])
    assert (updated.change_.forgotten, updated.change_.modified) == (2, 2)
    assert_allclose(updated.predict_proba(X), fit_model(X, y, weight).predict_proba(X), atol=1e-6)


def test_missing_values_in_every_column_are_filled(rng):
    X, y = rng.normal(size=(120, 6)), np.arange(120) % 2
    incomplete = X.copy()
    incomplete[np.arange(60), np.arange(60) % 6] = np.nan
    model = fit_model(incomplete, y).update(X[::-1], y[::-1])
    assert count_changes(model) == (120, 0, 0, 60)
    assert count_changes(model.update(incomplete, y)) == (120, 0, 0, 0)


def test_forget_by_inferred_id_needs_no_other_column():
    X, y = make_members(100)
    assert fit_model(X, y).forget(X[["member_id"]][:3]).change_.forgotten == 3


def test_forget_raises_if_rows_differ_in_column_missing_from_request():
    X, y = make_members(200)
    request = X.drop(columns="member_id").mode()[:1]
    with pytest.raises(ValueError, match="differ in 'member_id'"):
        fit_model(X, y).forget(request)


def test_forget_does_not_delete_a_group_for_one_email_address(rng):
    X = pd.DataFrame(
        {"email": [f"user{n}@example.org" for n in range(60)], "store_id": np.arange(60) % 12}
    )
    X["x"] = rng.normal(size=60)
    model, request = fit_model(X, np.arange(60) % 2, store_id="group"), X[["email", "store_id"]][:1]
    assert model.model_.data.columns["email"].values is None
    with pytest.raises(ValueError, match="does not hold the values of 'email'"):
        model.forget(request)
    assert fit_model(X, np.arange(60) % 2, email="id").forget(request).change_.forgotten == 1


def test_forget_deletes_all_duplicates_of_a_record(rng):
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    X[58] = X[56] = X[0]
    assert fit_model(X, y).forget(X[:1]).change_.forgotten == 3


def test_forget_by_id_leaves_nothing_of_the_row(reload_model):
    X, y = make_members(80)
    X = X.assign(visits=X["visits"].astype(str), serial=2**60 + np.arange(80) % 60)
    X.loc[40, ["tier", "visits"]] = " Lighthouse ", "ask Zebulon"
    with pytest.warns(UserWarning, match="count as missing"):
        model = reload_model(fit_model(X, y, member_id="id", serial="number"))

    def dump_model(model):
        model.save(buffer := io.BytesIO())
        columns = model.model_.data.columns.values()
        stored = [(c.spec, c.values.to_pylist(), c.get_raw().to_pylist()) for c in columns]
        return buffer.getvalue() + str(stored).encode()

    secrets = [b"Lighthouse", b"Zebulon", str(2**60 + 40).encode()]
    assert all(secret in dump_model(model) for secret in secrets)
    after = dump_model(model.forget(X[["member_id"]][40:41]))
    assert not any(secret in after for secret in secrets)


def test_commands_accept_id_in_fit_update_and_forget(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_members(90)
    table = X.assign(member_id=[f"{n:04}" for n in range(90)], left=y)
    table[:60].to_csv("first.csv", index=False)
    table[50:].assign(visits=9).to_csv("later.csv", index=False)
    table[["member_id"]][:2].to_csv("gone.csv", index=False)
    assert main("fit first.csv --target left --id member_id --mode instant -o first".split()) == 0
    assert main("update first later.csv --forget gone.csv -o second".split()) == 0
    assert "different value or weight: 10." in capsys.readouterr().out
    assert load("second").change_.n_rows == 88

    table[:60].drop(columns="member_id").to_csv("anonymous.csv", index=False)
    assert main("fit anonymous.csv --target left --mode instant -o third".split()) == 0
    assert main("update third anonymous.csv --equal-rows new -o fourth".split()) == 0
    assert load("fourth").change_.n_rows == 120


def test_update_corrects_labels_in_a_panel_of_few_values():
    X, y = make_members(40)
    panel = pd.concat([X.assign(month=f"2026-0{month}-01") for month in range(1, 7)])
    model = fit_model(panel, np.tile(y, 6), member_id="group", month="time")
    assert count_changes(model.update(panel[3:5], ~y[3:5])) == (240, 0, 2, 0)


def test_forget_does_not_delete_a_group_for_one_of_its_members():
    X, y = make_members(120)
    X = X.assign(member_id=[f"M{n % 40}" for n in range(120)], branch=np.arange(120) % 10)
    with pytest.raises(ValueError, match="'member_id' has more values than the group 'branch'"):
        fit_model(X, y, branch="group").forget(X[["member_id", "branch"]][:1])


def test_forget_reports_other_rows_of_an_inferred_id():
    X, y = make_members(100)
    model = fit_model(X, y).update(X[:1].assign(visits=30), y[:1])
    with pytest.warns(UserWarning, match="keeps 1 other rows with the same 'member_id'"):
        assert model.forget(X[:1]).change_.forgotten == 1
    with pytest.raises(ValueError, match=r"in 'member_id', and differ in 'visits'"):
        model.forget(X[["member_id"]][:1])


def test_forget_deletes_the_level_of_an_absent_column():
    X, y = make_members(60)
    X.loc[0, "tier"] = "founder"
    with pytest.warns(UserWarning, match="is missing 'tier'"):
        model = fit_model(X, y, member_id="id").update(X.drop(columns="tier"), y)
    assert "founder" in model.model_.data.columns["tier"].spec.categories
    column = model.forget(X[:1]).model_.data.columns["tier"]
    assert "founder" not in [*column.spec.categories, *column.values.to_pylist()]
