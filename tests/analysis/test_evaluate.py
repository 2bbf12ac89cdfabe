import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator
from sklearn.neighbors import KNeighborsClassifier

from tabgrow import TabGrowClassifier, TabGrowRegressor, evaluate
from tabgrow.analysis.evaluation.metrics import (
    compute_classification_metrics,
    compute_regression_metrics,
)
from tabgrow.analysis.evaluation.splitting import SplitKeys, make_folds
from tabgrow.cli import main


class NearestNeighborClassifier(BaseEstimator):
    """Memorizes the rows of a numeric table, so any leakage between folds raises its score."""

    target_type = TabGrowClassifier.target_type

    def __init__(self, roles=None):
        self.roles = roles

    def fit(self, frame, y):
        self.classifier_ = KNeighborsClassifier(1).fit(self._to_array(frame), np.asarray(y))
        return self

    def predict_proba(self, frame):
        return self.classifier_.predict_proba(self._to_array(frame))

    def _to_array(self, frame):
        columns = [index for index, name in enumerate(frame.column_labels) if name != "group_id"]
        return np.asarray(frame.to_native(columns=columns), dtype=float)


def test_metrics_match_known_values():
    positive_proba = np.array([0.1, 0.6, 0.4, 0.9])
    proba = np.column_stack([1 - positive_proba, positive_proba])
    metrics = compute_classification_metrics(np.array([0, 0, 0, 1]), proba)
    expected = {"accuracy": 0.75, "balanced_accuracy": 5 / 6, "auc": 1, "log_loss": 0.4095}
    assert metrics == pytest.approx(expected, abs=1e-4)
    metrics = compute_regression_metrics(np.array([0.0, 4]), np.array([[1, -1, 2], [3, 2, 3.5]]))
    assert metrics == {"rmse": 1, "mae": 1, "r2": 0.75, "coverage_90": 0.5}


def test_folds_follow_inferred_groups_unless_random(rng):
    patient = np.repeat(np.arange(40), 5)
    X = pd.DataFrame({"patient": patient, "height": rng.normal(size=40)[patient]})
    X["visit"] = np.arange(200) % 5 / 1000
    y = rng.integers(2, size=40)[patient]
    model = NearestNeighborClassifier()
    assert evaluate(model, X, y, folds=3, random=True).scores["accuracy"].mean > 0.9

    named = evaluate(model, X, y, folds=3)
    assert named.split == "3 folds, by 'patient'"
    assert named.to_json()["roles"]["patient"] == "group"
    assert named.scores["accuracy"].mean < 0.7

    unnamed = evaluate(model, X.drop(columns="patient").assign(weight=X["height"] ** 2), y, folds=3)
    assert unnamed.split == "3 folds, by groups inferred from near-duplicate rows"
    assert unnamed.scores["accuracy"].mean < 0.7


def test_folds_follow_inferred_time(rng):
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=90), "size": rng.normal(size=90)})
    y = X["size"] + rng.normal(size=90)
    result = evaluate(TabGrowRegressor(mode="instant"), X, y, folds=2)
    assert result.split == "2 folds, forward in 'day'"
    assert_allclose(np.sort(result.y), np.sort(y[30:]))  # the first period is never tested


def has_enough_days_and_groups(rows):
    days, groups = zip(*rows, strict=True)
    return len(set(days)) > 10 and len(set(groups)) > 15


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 30), st.integers(0, 25)), min_size=40, max_size=80
    ).filter(has_enough_days_and_groups),
    by_group=st.booleans(),
    by_time=st.booleans(),
)
def test_no_fold_trains_on_test_rows_test_groups_or_future(rows, by_group, by_time):
    times, groups = np.array(rows).T
    row_indices = np.arange(len(rows))
    keys = SplitKeys(row_indices, groups if by_group else None, times if by_time else None)
    folds = make_folds(keys, row_indices % 2, 4)
    tested = np.concatenate([fold.test_indices for fold in folds])
    assert len(set(tested)) == len(tested)
    assert by_time or len(tested) == len(rows)
    for train, test in folds:
        assert not set(train) & set(test)
        assert not by_group or not set(groups[train]) & set(groups[test])
        assert not by_time or times[train].max() < times[test].min()


@pytest.mark.parametrize("group", [None, "group_id"])
def test_duplicate_rows_stay_in_one_fold(rng, group):
    X = pd.DataFrame(rng.normal(size=(150, 3))).add_prefix("c")
    y = rng.random(150) < 0.5
    X = pd.concat([X, X])
    if group:
        X[group] = np.arange(300) // 3
    result = evaluate(NearestNeighborClassifier(), X, np.tile(y, 2), group=group)
    assert result.scores["auc"].mean < 0.62
    assert result.split.endswith("duplicates together")


def test_coincidental_duplicates_are_split_at_random(rng):
    codes = rng.integers(8, size=400)
    y = (codes % 2) ^ (rng.random(400) < 0.05)
    X = pd.DataFrame({"shop": pd.Categorical(codes)})
    result = evaluate(TabGrowClassifier(mode="instant"), X, y, folds=2)
    assert result.split == "2 folds, at random"
    assert result.scores["accuracy"].mean > 0.9


def test_only_leaking_columns_are_flagged(customers, rng):
    X = customers[0][:200]
    has_left = customers[1][:200] == "left"
    leaking = X.assign(
        reason=np.where(has_left, "moved", "none"),
        left_on=np.where(has_left, rng.random(200), np.nan),
    )
    result = evaluate(TabGrowClassifier(mode="instant"), leaking, has_left, folds=2)
    assert set(result.leaks) == {"reason", "left_on"}

    price = rng.uniform(1, 9, size=200)
    result = evaluate(TabGrowRegressor(mode="instant"), X.assign(tax=0.2 * price), price, folds=2)
    assert list(result.leaks) == ["tax"]
    assert result.scores["rmse"].mean < 0.2 * result.baseline["rmse"].mean


def test_singleton_class_is_scored(customers):
    X, y = customers
    labels = np.append(y[:89], "singleton")
    result = evaluate(TabGrowClassifier(mode="instant"), X[:90], labels, folds=2)
    assert result.predicted.shape == (90, 4)
    assert (result.predicted > 0).all()
    assert_allclose(result.predicted.sum(1), 1)
    assert result.scores["log_loss"].mean < result.baseline["log_loss"].mean


def test_verdict_distinguishes_signal_from_noise(rng):
    X = rng.normal(size=(100, 2))
    model = TabGrowRegressor(mode="instant")
    assert "not significantly better" in evaluate(model, X, rng.normal(size=100), folds=3).verdict
    verdict = evaluate(model, X, 1e5 * (2 * X[:, 0] + rng.normal(size=100)), folds=3).verdict
    assert "of the variance" in verdict
    assert "e+" not in verdict


def test_evaluate_command_prints_table_or_json_and_rejects_invalid_splits(
    customers, tmp_path, capsys
):
    X, y = customers
    path = tmp_path / "table.csv"
    X.assign(y=y, copy=y).to_csv(path, index=False)
    command = ["evaluate", str(path), *"--target y --folds 2 --mode instant".split()]
    assert main(command) == 0
    captured = capsys.readouterr()
    assert "baseline" in captured.out
    assert "Warning: Column 'copy' alone explains 100%" in captured.err

    assert main([*command, "--json", "--ignore", "copy", "--time", "noise"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["split"] == "2 folds, forward in 'noise'"
    assert result["leaks"] == {}
    accuracy = result["scores"]["accuracy"]
    assert accuracy["mean"] > 0.9 > 0.6 > result["baseline"]["accuracy"]["mean"]
    assert accuracy["spread"] == pytest.approx(np.std(accuracy["folds"], ddof=1))

    for option, message in [("--group=plan", "missing values"), ("--time=shop", "Column 'shop'")]:
        assert main([*command, option]) == 1
        assert message in capsys.readouterr().err
