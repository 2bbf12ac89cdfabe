"""Predict from real tables without tuning, on an ordinary CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tabgrow.adaptation.tabii.recipe import TabIIRecipe
    from tabgrow.analysis.evaluation.cross_validation import evaluate
    from tabgrow.backbones.adapters.class_recipe import ClassRecipe
    from tabgrow.backbones.loading import load_backbone
    from tabgrow.backbones.protocol import Backbone, Limits, Support
    from tabgrow.ensemble.recipe import (
        EncoderRecipe,
        NetworkRecipe,
        Recipe,
        SolveRecipe,
        TreeRecipe,
    )
    from tabgrow.estimators.classifier import TabGrowClassifier
    from tabgrow.estimators.external import grow
    from tabgrow.estimators.loading import load
    from tabgrow.estimators.regressor import TabGrowRegressor
    from tabgrow.io.cluster import predict_on_cluster as predict_on_cluster
    from tabgrow.research.studies.bias_variance import bias_variance
    from tabgrow.research.studies.mutual_information import mutual_information

__version__ = "0.2.0"
__all__ = [
    "Backbone",
    "ClassRecipe",
    "EncoderRecipe",
    "Limits",
    "NetworkRecipe",
    "Recipe",
    "SolveRecipe",
    "Support",
    "TabGrowClassifier",
    "TabGrowRegressor",
    "TabIIRecipe",
    "TreeRecipe",
    "bias_variance",
    "evaluate",
    "grow",
    "load",
    "load_backbone",
    "mutual_information",
]

_MODULES = {
    "backbones.loading": "load_backbone",
    "backbones.protocol": "Backbone Limits Support",
    "estimators.classifier": "TabGrowClassifier",
    "estimators.external": "grow",
    "estimators.loading": "load",
    "estimators.regressor": "TabGrowRegressor",
    "analysis.evaluation.cross_validation": "evaluate",
    "adaptation.tabii.recipe": "TabIIRecipe",
    "backbones.adapters.class_recipe": "ClassRecipe",
    "ensemble.recipe": "EncoderRecipe NetworkRecipe Recipe SolveRecipe TreeRecipe",
    "io.cluster": "predict_on_cluster",  # it needs an extra, so `import *` leaves it out
    "research.studies.bias_variance": "bias_variance",
    "research.studies.mutual_information": "mutual_information",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tabgrow --help` does not wait for PyTorch."""
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"tabgrow.{module}"), name)
    raise AttributeError(f"module 'tabgrow' has no attribute {name!r}")
