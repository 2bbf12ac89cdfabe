"""Write a small model of every kind, with its predictions, in the format of the installed tabgrow.

Run it once with a release whose format is new: `python write_fixtures.py DIRECTORY`. The tests
open those files in every later release, so they are never written again.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import tabgrow
from tabgrow import EncoderRecipe, Recipe, TabGrowClassifier, TabGrowRegressor, TabIIRecipe

BASE_COLUMNS = ["age", "plan"]
QUERY_COUNT = 12
LEVELS = (0.1, 0.5, 0.9)


def make_table(row_count, seed):
    """Return features, and targets by name. `RandomState` is stable across NumPy releases."""
    rng = np.random.RandomState(seed)
    age, plan, shop = (
        rng.uniform(18, 80, row_count),
        rng.randint(3, size=row_count),
        rng.randint(80, size=row_count),
    )
    marker, noise = rng.normal(size=(2, row_count))
    risk = (age - 49) / 18 + (plan == 1) + marker + 0.3 * noise
    X = pd.DataFrame({"age": age.round(2), "plan": np.array(["basic", "plus", "team"])[plan]})
    X = X.assign(shop=[f"shop {index}" for index in shop], marker=(marker + age / 40).round(3))
    return X, {
        "state": pd.Series(np.where(risk > 0.3, "left", "stayed"), name="state"),
        "grade": pd.Series(np.digitize(risk, [-1, 0, 1]), name="grade"),
        "loyal": pd.Series(shop % 2 + age / 60 + 0.2 * noise > 1.3, name="loyal"),
        "score": pd.Series(risk.round(3), name="score"),
        "spend": pd.Series(np.where(risk > 1.5, np.exp(4 + noise).round(2), 0), name="spend"),
    }


def make_estimator(is_reversed=False):
    X, y = make_table(150, 0)
    return LogisticRegression().fit(X[["age"]], y["state"][:: -1 if is_reversed else 1].to_numpy())


def fit_format_2_models():
    """Return the kinds of model that format 1 did not have."""
    if not hasattr(tabgrow, "SolveRecipe"):
        return {}
    X, y = make_table(2400, 0)
    small_X, labels = make_table(320, 0)
    return {
        "solved": TabGrowClassifier().fit(X, y["state"]),
        "per-class": TabGrowClassifier().fit(small_X[BASE_COLUMNS], labels["grade"]),
        "compact": TabGrowClassifier(roles={"shop": "group"})
        .fit(small_X, labels["state"])
        .compact(),
        "compact-regressor": TabGrowRegressor(roles={"shop": "text"})
        .fit(small_X, labels["spend"])
        .compact(),
    }


def fit_models():
    (X, y), (later, labels) = make_table(150, 0), make_table(120, 1)
    (large_X, large_y), later = make_table(400, 0), later.drop(columns="shop")
    tiny = {"paths": 2, "hidden": 8, "latent": 4, "frequencies": 2, "context_rows": 60}
    encoders = EncoderRecipe(**tiny, through="vote", steps=60, learning_rate=0.05)
    routed = {"whole_rows": 50, "context_rows": 100, "rounds": 2}
    stacked = Recipe(**routed, encoders=encoders, held_out_share=0.4)

    def make_beta_recipe(method):
        classes = tabgrow.ClassRecipe(method, length=2, above=2)
        return Recipe(
            routings=0, rounds=2, encoders=EncoderRecipe(**tiny, steps=5), classes=classes
        )

    weights = 1 + np.arange(150) % 3
    classifier = TabGrowClassifier(roles={"plan": "category"}).fit(
        X[BASE_COLUMNS], y["state"], weights
    )
    regressor = TabGrowRegressor().fit(X[BASE_COLUMNS], y["score"])
    tabii = TabIIRecipe(language_model=None, width=8, blocks=1, batch_rows=24, steps=60)
    return fit_format_2_models() | {
        "whole": classifier,
        "routed": TabGrowClassifier(mode=Recipe(**routed)).fit(X[BASE_COLUMNS], y["state"]),
        "encoders": TabGrowClassifier(mode=stacked).fit(X[[*BASE_COLUMNS, "marker"]], y["grade"]),
        "levels": TabGrowClassifier().fit(large_X[["age", "shop"]], large_y["loyal"]),
        "regressor": regressor,
        "amounts": TabGrowRegressor().fit(large_X[BASE_COLUMNS], large_y["spend"]),
        "beta-codes": TabGrowClassifier(mode=make_beta_recipe("codes")).fit(
            X[BASE_COLUMNS], y["grade"]
        ),
        "beta-head": TabGrowClassifier(mode=make_beta_recipe("head")).fit(
            X[BASE_COLUMNS], y["grade"]
        ),
        "grown": classifier.grow(later, labels["state"]),
        "grown-regressor": regressor.grow(later, labels["score"]),
        "tabii": classifier.grow(later, labels["state"], method=tabii),
        "foreign": tabgrow.grow(make_estimator(), later, labels["state"]),
    }


def predict_outputs(model, X):
    X = X[model.feature_names_in_]
    if hasattr(model, "predict_quantiles"):
        return np.column_stack(model.predict_with_quantiles(X, LEVELS))
    return model.predict_proba(X)


def compute_error(model, X, targets):
    """Return the log loss, or the mean squared error."""
    y, predicted = targets[model.target_.name], predict_outputs(model, X)
    if hasattr(model, "predict_quantiles"):
        return float(np.mean((predicted[:, 0] - y) ** 2))
    return float(-np.log(predicted[y.to_numpy()[:, None] == model.classes_]).mean())


if __name__ == "__main__":
    warnings.simplefilter("error")
    output_directory, (X, targets), expected = Path(sys.argv[1]), make_table(1000, 2), {}
    for kind, model in fit_models().items():
        model.save(output_directory / f"{kind}.tabgrow")
        expected[kind] = {
            "answers": predict_outputs(model, X[:QUERY_COUNT]).round(7).tolist(),
            "error": compute_error(model, X, targets),
            "roles": model.roles_,
            "growth": str(getattr(model, "growth_", "")),
        }
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
