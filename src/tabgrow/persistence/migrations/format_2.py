"""Convert the tree of a format 2 file, from tabgrow 0.2.0, to format 3.

Format 2 had the base model's corrections as optional fields of "first", and a list of "stages".
Format 3 nests them as a tree of tagged predictors.
"""

from dataclasses import asdict
from typing import Any

import torch

from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.data.schema import Schema
from tabgrow.features.interactions import DIFFERENCE, RATIO
from tabgrow.persistence.migrations.columns import migrate_schema
from tabgrow.training.base_predictor import find_numeric_features
from tabgrow.training.model import list_group_and_time_features
from tabgrow.utils.codec import TYPE_KEY, Tree


def convert_to_format_3(tree: Tree) -> Tree:
    """The training data is left empty, for `restore_training_data` to fill."""
    model = tree["model"]
    stored_schema = migrate_schema(model["schema"])
    schema = Schema.from_json(stored_schema)
    base = model["first"]
    predictor = _convert_base_model(base, schema) if base else _make_node("external")
    feature_count = len(schema.source_indices)
    for stage in model["stages"]:
        predictor = _convert_stage(stage, predictor, feature_count, schema)
        feature_count += len(Schema.from_json(predictor["schema"]).source_indices)
    converted = {
        "schema": stored_schema,
        "predictor": predictor,
        "groups": base and base["entities"],
        "change": model["change"] and model["change"] | {"modified": 0},
        "training_data": torch.zeros(0, dtype=torch.uint8),
    }
    return tree | {"model": model | converted}


def _make_node(tag: str, **fields: Any) -> Tree:
    return {TYPE_KEY: tag, **fields}


def _convert_base_model(old: Tree, schema: Schema) -> Tree:
    ensemble, forecast = old["ensemble"], old["forecast"]
    predictor = _add_calibration(_convert_ensemble(ensemble), old["calibration"])
    period = forecast and {
        "duration": forecast["period"],
        "clamped_features": forecast["stopped"],
        "last_values": forecast["last"],
    }
    if forecast and (time_invariant := forecast["timeless"]):
        alternative = _select_features(
            _convert_ensemble(time_invariant["ensemble"]), time_invariant
        )
        predictor = _make_node(
            "horizon_mixture", base=predictor, alternative=alternative, period=period
        )
    if unseen_groups := old["newcomers"]:
        alternative = _select_features(_convert_unseen_group_model(unseen_groups), unseen_groups)
        predictor = _make_node(
            "unseen_group_mixture", base=predictor, alternative=alternative, groups=old["entities"]
        )
    predictor = _make_node(
        "extrapolation",
        base=predictor,
        is_numeric=find_numeric_features(schema, ensemble["rows"]["x"].device),
        period=period,
        time_trend=forecast and forecast["drift"],
    )
    return _make_node(
        "multiple_imputation",
        base=predictor,
        group_feature=schema.find_role_feature("group"),
        target_encoded_features=[each["column"] for each in ensemble["derived"]["statistics"]],
    )


def _convert_ensemble(old: Tree) -> Tree:
    members = [
        _make_node(
            "context",
            partitions=member["neighbourhoods"],
            router=member["router"],
            view_index=member["path"],
        )
        for member in old["members"]
    ]
    return _make_node(
        "ensemble",
        rows=old["rows"],
        source_indices=old["positions"],
        backbone=old["backbone"],
        recipe=old["recipe"],
        generated_features=_convert_generated_features(old["derived"]),
        members=members,
        weights=[member["weight"] for member in old["members"]],
        embedding=old["pilot"],
        encoders=old["paths"],
        group_effects=old["cells"],
        duplicate_counts=old["copies"],
    )


def _convert_generated_features(old: Tree) -> Tree:
    if interactions := old["combinations"]:
        operators = torch.where(interactions["divides"], RATIO, DIFFERENCE)
        interactions = interactions | {"operators": operators}
    return old | {"combinations": interactions, "group_encodings": [], "relative_values": []}


def _add_calibration(predictor: Tree, old: Tree | None) -> Tree:
    if old is None or (old["scores"] is None and old["stack"] is None):
        return predictor
    log_linear = old["log_linear"]
    poisson_model = log_linear and {
        "linear": {
            "basis": log_linear["basis"],
            "coefficients": log_linear["coefficients"][:, None],
        },
        "origin": log_linear["start"],
        "scale": log_linear["scale"],
        "max_exponent": log_linear["ceiling"],
    }
    calibration = {"scores": old["scores"], "stack": old["stack"]}
    return _make_node(
        "calibrated", base=predictor, calibration=calibration, poisson_model=poisson_model
    )


def _select_features(predictor: Tree, old: Tree) -> Tree:
    """Both auxiliary models had their "calibration", and their features under "shown"."""
    calibrated = _add_calibration(predictor, old["calibration"])
    return _make_node("feature_subset", base=calibrated, feature_indices=old["shown"])


def _convert_unseen_group_model(old: Tree) -> Tree:
    has_classes = old["bag"][0]["rows"]["n_classes"] > 0
    return _make_node(
        "unseen_group_classifier" if has_classes else "unseen_group_regressor",
        bag=[_convert_ensemble(ensemble) for ensemble in old["bag"]],
        full_ensemble=old["whole"] and _convert_ensemble(old["whole"]),
        linear_model=old["linear"],
        weights=old["weights"],
        center=old["centre"],
    )


def _convert_stage(old: Tree, base: Tree, base_feature_count: int, base_schema: Schema) -> Tree:
    bins = old["ranges"] and {
        "edges": old["ranges"]["edges"],
        "means": old["ranges"]["means"],
        "calibration": {"scores": old["ranges"]["scores"], "stack": old["ranges"]["stack"]},
    }
    return _make_node(
        "stage",
        base=base,
        schema=migrate_schema(old["schema"]),
        report=old["growth"],
        config={"tabii": _recover_tabii_recipe(old), "group_column": None, "time_column": None},
        base_feature_count=base_feature_count,
        masked_features=list_group_and_time_features(base_schema),
        method=old["predictor"] and _convert_method(old["predictor"]),
        bins=bins,
        sample=old["sample"],
    )


def _convert_method(old: Tree) -> Tree:
    if "residuals" not in old:
        return _make_node("tabii", **old)
    return _make_node(
        "discriminant",
        residualizer=old["residuals"],
        discriminants=old["discriminants"],
        ensemble=old["learner"] and _convert_ensemble(old["learner"]),
        weights=old["weights"],
    )


def _recover_tabii_recipe(stage: Tree) -> Tree | None:
    if stage["growth"]["method"] != "tabii":
        return None
    recipe = stage["predictor"]["recipe"] if stage["predictor"] else asdict(TabIIRecipe())
    return recipe | {"language_model": None}
