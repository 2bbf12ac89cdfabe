"""The estimators work with shap, scikit-learn's meta-estimators and MLflow."""

import pickle
import subprocess
import sys
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

import tabgrow
from tabgrow import TabGrowClassifier, TabGrowRegressor

MLFLOW_SCRIPT = """
import mlflow.pyfunc, mlflow.sklearn, pandas, tabgrow
model, X = tabgrow.load("model"), pandas.read_parquet("rows")
mlflow.sklearn.save_model(model, "logged", serialization_format="cloudpickle", pip_requirements=[])
loaded = mlflow.sklearn.load_model("logged")
assert abs(loaded.predict_proba(X) - model.predict_proba(X)).max() < 1e-9
assert (mlflow.pyfunc.load_model("logged").predict(X) == model.predict(X)).all()
"""


@pytest.mark.filterwarnings("ignore:Ignored columns")
@parametrize_with_checks([TabGrowClassifier(), TabGrowRegressor()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_grown_classifier_pickles_clones_and_hides_unavailable_methods(make_patients):
    X, y = make_patients(60, 0)
    grown = tabgrow.grow(LogisticRegression().fit(X[["pulse"]], y), X, random_state=3)
    assert_array_equal(pickle.loads(pickle.dumps(grown)).predict_proba(X), grown.predict_proba(X))
    assert clone(grown).random_state == 3
    unavailable = ["update", "forget", "check", "compact", "explain", "feature_importances_"]
    assert [name for name in unavailable if hasattr(grown, name)] == []
    with pytest.raises(TypeError, match="Fit the external estimator"):
        grown.fit(X, y)


@pytest.mark.filterwarnings("ignore:::shap", "ignore:::matplotlib")
def test_shap_plots_explanation(fitted_classifier, unseen_customers):
    import shap

    plt.switch_backend("agg")
    X = unseen_customers[0][:4]
    explanation = fitted_classifier.explain(X).to_shap("left")
    totals = explanation.base_values + explanation.values.sum(1)
    assert_allclose(totals, fitted_classifier.predict_proba(X)[:, 0])
    assert explanation[:, "age"].data.tolist() == X["age"].tolist()

    shap.plots.waterfall(explanation[0], show=False)
    tick_labels = [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()]
    assert f"{X['plan'][0]} = plan" in tick_labels
    for plot, data in [
        (shap.plots.beeswarm, explanation),
        (shap.plots.bar, explanation),
        (shap.plots.scatter, explanation[:, "age"]),
    ]:
        plt.close("all")
        plot(data, show=False)
        assert plt.gcf().axes[0].has_data()
    plt.close("all")


@pytest.mark.parametrize(
    "make_selector",
    [SelectFromModel, partial(RFE, n_features_to_select=2, step=2)],
    ids=["SelectFromModel", "RFE"],
)
@pytest.mark.filterwarnings("ignore:Ignored columns")
def test_feature_selector_finds_informative_columns(make_selector, rng):
    X = np.column_stack([np.ones(80), rng.normal(size=(80, 4))])
    y = X[:, 1] + np.abs(2 * X[:, 4])
    selector = make_selector(TabGrowRegressor(mode="instant")).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [1, 4]


def test_mlflow_saves_and_loads_model(fitted_classifier, unseen_customers, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    fitted_classifier.save(tmp_path / "model")
    unseen_customers[0][:20].to_parquet(tmp_path / "rows")
    subprocess.run([sys.executable, "-c", MLFLOW_SCRIPT], cwd=tmp_path, check=True)
