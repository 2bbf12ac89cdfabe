"""The methods that the paper compares, each as a `Recipe`."""

from dataclasses import replace
from functools import partial
from typing import Any

from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.ensemble.recipe import RECIPES, EncoderRecipe, Recipe

FINE_TUNING_LEARNING_RATE = 1e-5  # that of the paper's fully fine-tuned baseline
ENCODER_COUNTS = (1, 2, 4, 8)
SUBSAMPLE_SETTINGS: dict[str, Any] = {"paths": 1, "kind": "raw", "contexts": "subsample"}


def make_beta_recipe(context_rows: int, **overrides: Any) -> Recipe:
    """Return the paper's recipe, with its batch size and latent width scaled to `context_rows`.

    It runs all steps and keeps the best weights, so that early stopping cannot affect a result.
    `overrides` are fields of `EncoderRecipe`.
    """
    defaults = EncoderRecipe()
    encoders = EncoderRecipe(
        context_rows=context_rows,
        check_rows=context_rows,
        latent=max(4, context_rows // 10) if context_rows < defaults.context_rows else None,
        query_rows=defaults.query_rows * context_rows // defaults.context_rows,
        patience=defaults.steps,
        **overrides,
    )
    return replace(RECIPES["beta"], encoders=encoders)


def make_bias_variance_recipes(context_rows: int) -> dict[str, Recipe]:
    """Return the methods of Figure 2, by label."""
    make_recipe = partial(make_beta_recipe, context_rows)
    return {
        "Subsample": make_recipe(**SUBSAMPLE_SETTINGS),
        "Whole table": make_beta_recipe(10**9, **SUBSAMPLE_SETTINGS),
        "Shuffled columns": make_recipe(kind="shuffled", contexts="subsample"),
        "Bagging": make_recipe(kind="raw"),
        "Nearest rows": make_recipe(paths=1, kind="raw", contexts="nearest"),
        "Fine-tuned": make_recipe(
            **SUBSAMPLE_SETTINGS, backbone_learning_rate=FINE_TUNING_LEARNING_RATE
        ),
        "BETA": make_recipe(),
    }


def make_ablation_recipes(context_rows: int) -> dict[str, Recipe]:
    """Return the methods of Figure 8, by label. The first is the baseline."""
    make_recipe = partial(make_beta_recipe, context_rows)
    return {
        "Subsample": make_recipe(**SUBSAMPLE_SETTINGS),
        **{f"K = {count}": make_recipe(paths=count) for count in ENCODER_COUNTS},
        "BETA, K = 16": make_recipe(),
        "No periodic activation": make_recipe(frequencies=0),
        "No batch ensemble": make_recipe(batch_ensemble=False),
        "Full tuning": make_recipe(backbone_learning_rate=FINE_TUNING_LEARNING_RATE),
    }


def make_many_class_recipes(context_rows: int) -> dict[str, Recipe]:
    """Return recipes by label. All but the first limit the backbone to ten classes, like TabPFN."""
    recipe = make_beta_recipe(context_rows)
    return {"No limit": recipe} | {
        method.title(): replace(recipe, classes=ClassRecipe(method, above=10))
        for method in ("codes", "head", "choose")
    }
