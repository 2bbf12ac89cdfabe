"""Notebook display, `dir` and `help`."""

import inspect
import pydoc

import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import tabgrow
from tabgrow import TabGrowClassifier, TabGrowRegressor
from tabgrow.analysis.drift.result import DriftReport
from tabgrow.analysis.evaluation.result import Evaluation, Score
from tabgrow.analysis.explanations.explainer import Explainer
from tabgrow.analysis.explanations.result import Explanation
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.estimators.compact import CompactClassifier, CompactModel, CompactRegressor
from tabgrow.estimators.external import GrownClassifier

ESTIMATOR_CLASSES = [TabGrowClassifier, TabGrowRegressor]
OTHER_CLASSES = [GrownClassifier, CompactClassifier, CompactRegressor]
RESULT_CLASSES = [DriftReport, Evaluation, Explanation, Score]


@pytest.mark.parametrize("kind", ["classifier", "regressor", "grown", "external", "compact"])
def test_display_does_not_predict(kind, make_patients, monkeypatch):
    X, y = make_patients(40, 0)
    if kind == "regressor":
        model = TabGrowRegressor(mode="instant").fit(X[["pulse"]], X["marker"])
    elif kind == "external":
        model = tabgrow.grow(LogisticRegression().fit(X[["pulse"]], y), X)
    else:
        model = TabGrowClassifier(mode="instant").fit(X[["pulse"]], y)
        model = model.grow(X) if kind == "grown" else model
        model = model.compact() if kind == "compact" else model
    calls = []
    methods = [(Explainer, "__init__"), (Ensemble, "predict"), (type(model), "_predict_outputs")]
    for owner, name in methods:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: calls.append(name))
    assert "roles_" in dict(inspect.getmembers(model))
    assert type(model).__name__ in make_pipeline(model)._repr_html_()
    if not isinstance(model, CompactModel):
        assert "n_features_in_" in model._repr_html_()
        assert "n_features_in_" in model._repr_mimebundle_()["text/html"]
    assert calls == []


def test_unfitted_model_lists_no_fitted_attributes():
    model = TabGrowClassifier()
    assert "classes_" not in dir(model)
    assert "TabGrowClassifier" in model._repr_html_()


def list_undocumented_parameters(function):
    docstring = inspect.getdoc(function)
    names = set(inspect.signature(function).parameters) - {"self", "settings"}
    return [f"{function.__name__}: {name}" for name in names if f"\n{name} : " not in docstring]


def test_docstrings_list_every_parameter():
    functions = [tabgrow.load, tabgrow.grow, tabgrow.evaluate, GrownClassifier, *ESTIMATOR_CLASSES]
    for public_class in ESTIMATOR_CLASSES + RESULT_CLASSES:
        functions += [
            method
            for name, method in inspect.getmembers(public_class, inspect.isfunction)
            if not name.startswith("_") and method.__module__.startswith("tabgrow")
        ]
    assert [name for function in functions for name in list_undocumented_parameters(function)] == []


@pytest.mark.parametrize("public_class", ESTIMATOR_CLASSES + OTHER_CLASSES + RESULT_CLASSES)
def test_help_lists_attributes(public_class):
    assert "Attributes" in pydoc.render_doc(public_class)
