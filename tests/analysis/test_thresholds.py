import json

import numpy as np
import pandas as pd
import pytest

from tabgrow import TabGrowClassifier, TabGrowRegressor, evaluate, load
from tabgrow.analysis.evaluation.thresholds import Costs, make_decision
from tabgrow.cli import main

TABLE_OPTIONS = "loans.csv --target outcome --mode instant"


def write_loans(row_count):
    """Write an imbalanced table whose minority class sorts first."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["debt", "noise"])
    is_default = rng.random(row_count) < 1 / (1 + np.exp(3.2 - 1.5 * X["debt"]))
    X.assign(outcome=np.where(is_default, "default", "paid")).to_csv("loans.csv", index=False)


def test_evaluate_reports_minority_metrics_and_cost_threshold(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_loans(600)
    command = f"evaluate {TABLE_OPTIONS} --folds 2 --costs 10 1 --json --report report.html"
    assert main(command.split()) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["scores"])[:2] == ["average_precision", "lift"]
    assert result["scores"]["lift"]["mean"] > 2
    assert result["baseline"]["lift"]["mean"] == pytest.approx(1)

    decision = result["decision"]
    assert decision["label"] == result["rarer_class"] == "default"
    assert 0.05 < decision["threshold"] < 0.15
    assert decision["cost"] < 0.9 * min(decision["cost_at_half"], decision["cost_without_model"])

    page = (tmp_path / "report.html").read_text("utf-8")
    texts = ["choose a lower threshold", "Average precision", "True positives", "Precision-recall"]
    offsets = [page.index(text) for text in texts]
    assert offsets == sorted(offsets)


def test_predict_command_applies_threshold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_loans(100)
    assert main(f"fit {TABLE_OPTIONS} -o model --class-weight default=2".split()) == 0
    assert load("model").class_weight == {"default": 2}
    command = "predict model loans.csv -o out.csv --threshold".split()
    for threshold in ("0.1", "default=0.1"):
        assert main([*command, threshold]) == 0
        output = pd.read_csv("out.csv")
        assert output["proba_default"].between(0.1, 0.5).any()
        assert ((output["prediction"] == "default") == (output["proba_default"] >= 0.1)).all()
    for invalid_threshold in ("20", "late=0.1", "high"):
        assert main([*command, invalid_threshold]) == 1


@pytest.mark.parametrize(
    ("model", "costs", "message"),
    [
        (TabGrowRegressor(), (1, 1), "two classes, but y has numeric values"),
        (TabGrowClassifier(), (1, 1), "two classes, but y has 3 classes"),
        (TabGrowClassifier(), (1, 0), r"positive numbers.*not \(1, 0\)"),
    ],
)
def test_evaluate_rejects_invalid_costs(model, costs, message, rng):
    with pytest.raises(ValueError, match=message):
        evaluate(model, rng.normal(size=(30, 2)), np.arange(30) % 3, costs=costs)


def test_decision_corrects_miscalibration_without_overfitting(rng):
    true_proba = rng.random(4000) ** 4
    is_positive = rng.random(4000) < true_proba
    fold_indices = np.arange(4000) % 5
    miscalibrated = make_decision("", is_positive, true_proba / 4, fold_indices, Costs(4, 1))
    assert 0.03 < miscalibrated.threshold < 0.07
    uninformative = make_decision("", is_positive, rng.random(4000), fold_indices, Costs(4, 1))
    assert uninformative.cost > 0.97 * uninformative.cost_without_model
