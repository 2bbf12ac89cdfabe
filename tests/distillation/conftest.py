import io
import os
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from tabgrow import TabGrowClassifier, TabGrowRegressor
from tabgrow.distillation.training import pipeline, trainer

# ONNX Runtime reads this when a test module imports it, which is after this file.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Loans(NamedTuple):
    X: pd.DataFrame
    outcome: pd.Series
    risk: pd.Series


class ModelPair(NamedTuple):
    full: object
    compact: object


def make_loans(row_count, seed):
    """Return a table with every column type that ONNX supports, and an ID column."""
    rng = np.random.default_rng(seed)
    income = rng.lognormal(10, 0.6, row_count).round(2)
    days = rng.integers(0, 1500, row_count)
    X = pd.DataFrame(
        {
            "income": income,
            "age": rng.integers(18, 80, row_count),
            "region": rng.choice(["north", "south", "île"], row_count),
            "grade": pd.Categorical(rng.choice(list("cab"), row_count), list("cab"), ordered=True),
            "born": pd.Timestamp("1968-01-01") + pd.to_timedelta(days, "D"),
            "height": [f"{height} cm" for height in rng.integers(150, 200, row_count)],
            "ref": [f"R{seed}-{index}" for index in range(row_count)],
        }
    )
    risk = (X["region"] == "south") + 0.7 * X["grade"].cat.codes - 2 * np.log(income / 22_000)
    risk += X["born"].dt.day_of_week > 4
    X.loc[rng.random(row_count) < 0.1, "income"] = np.nan
    noise = rng.normal(size=row_count)
    outcome = pd.Series(np.where(risk + noise > 3, "default", "paid"), name="outcome")
    return Loans(X, outcome, risk + noise / 2)


@pytest.fixture(scope="session")
def limit_distillation():
    """Return a context manager that sets the number of training steps and of synthetic rows."""

    @contextmanager
    def apply_limits(step_count, row_count):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "MAX_STEPS", step_count)
            patch.setattr(pipeline, "MIN_SYNTHETIC_ROWS", row_count)
            patch.setattr(pipeline, "DEFAULT_SYNTHETIC_ROWS", row_count)
            yield

    return apply_limits


@pytest.fixture
def minimal_distillation(limit_distillation):
    """For tests that do not depend on the student's accuracy."""
    with limit_distillation(step_count=2, row_count=300):
        yield


@pytest.fixture(scope="session")
def training_loans():
    return make_loans(600, seed=0)


@pytest.fixture(scope="session")
def unseen_loans():
    return make_loans(1000, seed=1)


@pytest.fixture(scope="session")
def classifiers(training_loans, limit_distillation):
    with pytest.warns(UserWarning, match="'ref'"):
        full = TabGrowClassifier().fit(training_loans.X, training_loans.outcome)
    with limit_distillation(step_count=100, row_count=4000):
        return ModelPair(full, full.compact())


@pytest.fixture(scope="session")
def regressors(training_loans, limit_distillation):
    with pytest.warns(UserWarning, match="'ref'"):
        full = TabGrowRegressor(mode="instant").fit(training_loans.X, training_loans.risk)
    with limit_distillation(step_count=250, row_count=4000):
        return ModelPair(full, full.compact())


@pytest.fixture(params=["classifiers", "regressors"])
def compact_model(request):
    return request.getfixturevalue(request.param).compact


@pytest.fixture(scope="session")
def predict_matrix():
    """Return a function that gives the probabilities, or the mean and three quantiles."""

    def predict_all_outputs(model, X):
        if hasattr(model, "classes_"):
            return model.predict_proba(X)
        return np.column_stack(model.predict_with_quantiles(X, [0.05, 0.5, 0.95]))

    return predict_all_outputs


@pytest.fixture(scope="session")
def serialize_model():
    def save_to_bytes(model):
        file = io.BytesIO()
        model.save(file)
        return file.getvalue()

    return save_to_bytes
