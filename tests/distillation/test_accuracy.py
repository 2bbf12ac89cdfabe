"""How closely a compact model's predictions match those of the full model."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from sklearn.metrics import get_scorer, log_loss, roc_auc_score

from tabgrow import TabGrowClassifier, TabGrowRegressor
from tabgrow.data.targets import RegressionTarget
from tabgrow.distillation.training.sizes import LARGE_STUDENT, SMALL_STUDENT
from tabgrow.distillation.training.tasks import ClassificationDistillation, RegressionDistillation
from tabgrow.tasks.predictions import ClassPrediction, QuantilePrediction


def measure_interval_width(model, X):
    return np.diff(model.predict_quantiles(X, [0.05, 0.95])).mean()


def test_classifier_has_nearly_the_log_loss_of_its_teacher(classifiers, unseen_loans):
    X, y, _ = unseen_loans
    full, compact = classifiers
    actual = compact.predict_proba(X)
    expected = full.predict_proba(X)
    assert log_loss(y, actual) < 1.06 * log_loss(y, expected)
    assert get_scorer("roc_auc")(compact, X, y) > 0.85
    assert compact.roles_ == full.roles_

    fidelity = compact.fidelity_
    assert fidelity.is_synthetic
    assert fidelity.difference == pytest.approx(np.abs(actual - expected)[:, 0].mean(), rel=0.5)
    assert min(fidelity.class_agreement.values()) > 0.8


def test_regressor_has_accurate_means_and_calibrated_intervals(regressors, unseen_loans):
    X, _, y = unseen_loans
    assert regressors.compact.score(X, y) > regressors.full.score(X, y) - 0.02
    quantiles = regressors.compact.predict_quantiles(X, [0.001, 0.05, 0.5, 0.95])
    assert (np.diff(quantiles) >= 0).all()
    coverage = np.mean((quantiles[:, 1] < y) & (y < quantiles[:, 3]))
    assert 0.86 < coverage < 0.95


@pytest.mark.parametrize("region", [None, "east"], ids=["missing", "unseen"])
def test_student_marginalizes_over_a_value_absent_from_training(classifiers, unseen_loans, region):
    X = unseen_loans.X[:100].assign(region=region)
    with warnings.catch_warnings(action="ignore"):  # the full model warns of distribution shift
        expected = classifiers.full.predict_proba(X)
    assert np.abs(classifiers.compact.predict_proba(X) - expected).mean() < 0.04


def test_student_of_a_grown_model_predicts_with_and_without_added_columns(
    make_patients, limit_distillation
):
    base_columns = ["pulse", "ward"]
    X, y = make_patients(300, seed=0)
    base = TabGrowClassifier(mode="instant").fit(X[base_columns], y)
    grown = base.grow(*make_patients(300, seed=1))
    with limit_distillation(step_count=60, row_count=2000):
        compact = grown.compact()

    X_test, y_test = make_patients(500, seed=2)
    assert roc_auc_score(y_test == "ill", compact.predict_proba(X_test)[:, 0]) > 0.94
    X_base = X_test[base_columns]
    assert np.abs(compact.predict_proba(X_base) - base.predict_proba(X_base)).mean() < 0.03


def test_student_matches_its_teacher_on_future_dates_and_unseen_groups(rng):
    """Uses the default numbers of rows and steps, since quantiles converge slower than means."""
    shop_effects = rng.normal(size=60)

    def make_sales(row_count, first_day, shop_ids):
        days = first_day + rng.integers(1100, size=row_count)
        shops = rng.choice(shop_ids, row_count)
        dates = pd.Timestamp("2020") + pd.to_timedelta(days, "D")
        X = pd.DataFrame({"shop": shops, "day": dates, "price": rng.normal(size=row_count)})
        return X, days / 200 + shop_effects[shops]

    X, means = make_sales(500, 0, range(30))
    full = TabGrowRegressor(mode="instant", roles={"shop": "group", "day": "time"})
    full.fit(X, means + 0.2 * rng.normal(size=len(X)))
    compact = full.compact()

    X_known, _ = make_sales(200, 0, range(30))
    X_future, _ = make_sales(200, 900, range(30))
    X_unseen, _ = make_sales(200, 0, range(30, 60))
    for X_test in (X_known, X_future, X_unseen):
        assert np.abs(compact.predict(X_test) - full.predict(X_test)).mean() < 0.1
        expected_width = measure_interval_width(full, X_test)
        assert measure_interval_width(compact, X_test) == pytest.approx(expected_width, rel=0.25)
    known_width = measure_interval_width(compact, X_known)
    assert measure_interval_width(compact, X_unseen) > 1.5 * known_width


@pytest.mark.parametrize("estimator_class", [TabGrowClassifier, TabGrowRegressor])
@pytest.mark.parametrize(("noise", "size"), [(2.0, SMALL_STUDENT), (0.0, LARGE_STUDENT)])
def test_student_is_small_only_if_its_error_is_close_to_the_teachers(
    estimator_class, noise, size, rng, limit_distillation
):
    X = rng.normal(size=(1000, 3))
    y = X[:, 0] + noise * rng.normal(size=len(X)) if noise else np.sin(3 * X).prod(1)
    if estimator_class is TabGrowClassifier:
        y = y > 0
    full = estimator_class(mode="instant").fit(X, y)
    with limit_distillation(step_count=250 if noise else 20, row_count=4000):
        compact = full.compact()
    assert len(compact.compact_.network.layers[0].bias) == size.hidden_size


@pytest.mark.parametrize(
    ("student", "teacher", "expected"),
    [
        (0.53, 0.5, True),
        (0.55, 0.5, False),
        (0.0105, 0.01, True),
        (0.02, 0.01, False),
        (0.01, 0, False),
    ],
)
def test_classifier_tolerance_is_relative_to_the_teachers_log_loss(student, teacher, expected):
    predictions = [ClassPrediction(np.array([[p, 1 - p]])) for p in (student, teacher)]
    assert ClassificationDistillation(target=None).is_close_to_teacher(*predictions) is expected


@pytest.mark.parametrize(
    ("mean", "median", "deviation", "expected"),
    [(0.08, 0.15, 1, True), (0.12, 0, 1, False), (0, 0.25, 1, False), (0.01, 0, 0, False)],
)
def test_regressor_tolerance_covers_the_mean_and_the_quantiles(mean, median, deviation, expected):
    target = RegressionTarget(None, 0, 1e3, None, None, -1, 1)  # its encoding is nearly linear

    def make_normal_prediction(level_count, mean, median):
        quantiles = median + deviation * ndtri((np.arange(level_count) + 0.5) / level_count)
        return QuantilePrediction(target.encode(quantiles)[None], np.full(1, mean))

    student = make_normal_prediction(16, mean, median)
    teacher = make_normal_prediction(32, mean=0, median=0)
    assert RegressionDistillation(target).is_close_to_teacher(student, teacher) is expected
