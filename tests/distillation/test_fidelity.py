import numpy as np
import pytest

from tabgrow.data.targets import ClassificationTarget
from tabgrow.distillation.fidelity import RegressionFidelity, compute_fidelity


def compare_probabilities(actual, expected):
    """Both are probabilities of the class "fraud"."""
    matrices = (np.column_stack([values, 1 - values]) for values in (actual, expected))
    target = ClassificationTarget(None, np.array(["fraud", "valid"]))
    return compute_fidelity(*matrices, target, is_synthetic=False)


@pytest.mark.parametrize("student", ["constant", "reversed"])
def test_class_agreement_is_low_when_a_rare_class_is_ranked_wrongly(student):
    expected = np.linspace(0.1, 0, 1000)
    actual = np.full(1000, 0.05) if student == "constant" else expected[::-1]
    fidelity = compare_probabilities(actual, expected)
    assert fidelity.agreement == 1
    assert fidelity.class_agreement["fraud"] <= 0.06
    assert "'fraud'" in str(fidelity)
    assert "100.0%" not in str(fidelity)


@pytest.mark.parametrize("row_count", [1, 1000])
def test_class_agreement_is_one_for_the_same_ranking_with_ties(row_count, rng):
    expected = rng.choice([0.001, 0.01, 0.2], row_count)
    fidelity = compare_probabilities(expected + rng.normal(0, 1e-6, row_count), expected)
    assert fidelity.class_agreement == {"fraud": 1, "valid": 1}


def test_regression_fidelity_is_root_mean_squared_error_and_r_squared():
    expected = np.array([[-4.0], [4.0]])
    fidelity = RegressionFidelity.from_means(expected + 2, expected, is_synthetic=True)
    assert fidelity.difference == 2
    assert fidelity.agreement == 0.75
    assert str(fidelity).startswith("On 2 synthetic rows")
    assert "by 2 (root mean square), and explain 75.0%" in str(fidelity)
