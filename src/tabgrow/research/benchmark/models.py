"""The registry of benchmarked models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, Self

import pandas as pd

from tabgrow.ensemble.recipe import RECIPES, Recipe
from tabgrow.research.benchmark.baselines import classical
from tabgrow.utils.extras import require_extra

# "instant" with the backbone limited to ten classes, so that it uses output codes for more.
OUTPUT_CODES_RECIPE = replace(RECIPES["instant"], classes=replace(Recipe.classes, above=10))


@dataclass(frozen=True)
class ModelSpec:
    package: str  # a change of its version invalidates cached results
    build_model: Callable[[pd.DataFrame, int, bool], Any]  # (X, thread_count, is_regression)
    is_timing_only: bool = False  # for a model with random weights

    @property
    def is_baseline(self) -> bool:
        return self.package != "tabgrow"


def _build_tabgrow(
    X: pd.DataFrame, thread_count: int, is_regression: bool, *, mode: str | Recipe
) -> Any:
    from tabgrow import TabGrowClassifier, TabGrowRegressor

    estimator_type = TabGrowRegressor if is_regression else TabGrowClassifier
    return estimator_type(mode=mode, n_jobs=thread_count)


class _DistilledModel:
    """Fits the default model, distills it, and then delegates to the compact model."""

    def __init__(self, X: pd.DataFrame, thread_count: int, is_regression: bool) -> None:
        self.model = _build_tabgrow(X, thread_count, is_regression, mode="auto")

    def set_params(self, **parameters: Any) -> Self:
        self.model.set_params(**parameters)
        return self

    def fit(self, X: pd.DataFrame, y: Any) -> Self:
        self.model = self.model.fit(X, y).compact()
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def _build_neural_baseline(
    module_name: str, name: str, X: pd.DataFrame, thread_count: int, is_regression: bool
) -> Any:
    """Call `build_<name>`, imported lazily so that PyTorch adds nothing to other models' memory."""
    if is_regression:
        raise ValueError(f"The baseline {name!r} supports only classification tables.")
    with require_extra("peers"):
        module = import_module(f"tabgrow.research.benchmark.baselines.{module_name}")
        return getattr(module, f"build_{name}")(X, thread_count)


def _make_transformer_spec(package: str) -> ModelSpec:
    build_model = partial(_build_neural_baseline, "transformers", package)
    return ModelSpec(package, build_model, is_timing_only=True)


MODEL_SPECS = {
    "tabgrow": ModelSpec("tabgrow", partial(_build_tabgrow, mode="auto")),
    "tabgrow-best": ModelSpec("tabgrow", partial(_build_tabgrow, mode="best")),
    "tabgrow-instant": ModelSpec("tabgrow", partial(_build_tabgrow, mode="instant")),
    "tabgrow-beta": ModelSpec("tabgrow", partial(_build_tabgrow, mode="beta")),
    "tabgrow-codes": ModelSpec("tabgrow", partial(_build_tabgrow, mode=OUTPUT_CODES_RECIPE)),
    "tabgrow-compact": ModelSpec("tabgrow", _DistilledModel),
    "catboost": ModelSpec("catboost", classical.build_catboost),
    "catboost-stopped": ModelSpec("catboost", classical.build_early_stopping_catboost),
    "lightgbm": ModelSpec("lightgbm", classical.build_lightgbm),
    "forest": ModelSpec("scikit-learn", classical.build_random_forest),
    "logistic": ModelSpec("scikit-learn", classical.build_linear_model),
    "tabm": ModelSpec("tabm", partial(_build_neural_baseline, "tabm", "tabm")),
    "lightpfn": _make_transformer_spec("lightpfn"),
    "tabicl-v2": _make_transformer_spec("tabicl"),
    "tabpfn-v2": _make_transformer_spec("tabpfn"),
}


def get_model_spec(name: str) -> ModelSpec:
    if name not in MODEL_SPECS:
        raise ValueError(f"Unknown model {name!r} in --models. Choose from {list(MODEL_SPECS)}.")
    return MODEL_SPECS[name]
