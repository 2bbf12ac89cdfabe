"""The type tag and the stored fields of each predictor. Once released, these never change."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from tabgrow.adaptation.discriminant.model import DiscriminantModel
from tabgrow.adaptation.stage import Stage
from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.target_bins import TargetBins
from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.backbones.protocol import Backbone
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.input_scaler import INPUT_SCALER_CODEC
from tabgrow.ensemble.encoders.network import EncoderNetwork
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import CANDIDATES
from tabgrow.ensemble.recipe import EncoderRecipe
from tabgrow.ensemble.runtime import configure_rounds
from tabgrow.ensemble.unseen_groups import UnseenGroupClassifier, UnseenGroupRegressor
from tabgrow.persistence import components
from tabgrow.persistence.codecs import GROWTH_REPORT, SCHEMA, STAGE_TAG
from tabgrow.predictors.calibration import Calibrated
from tabgrow.predictors.external import ExternalPredictor
from tabgrow.predictors.extrapolation import Extrapolation
from tabgrow.predictors.feature_subset import FeatureSubset
from tabgrow.predictors.imputation import MultipleImputation
from tabgrow.predictors.mixture import HorizonMixture, UnseenGroupMixture
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.tasks.protocol import Task
from tabgrow.tasks.regression import RegressionTask
from tabgrow.utils.codec import (
    FLOAT,
    INTEGER,
    Codec,
    Custom,
    ListOf,
    Nullable,
    Record,
    TaggedUnion,
    Tree,
)
from tabgrow.utils.tensor_codec import TENSOR

ENSEMBLE_TAG = "ensemble"
TABII_TAG = "tabii"


def make_predictor_codec(
    task: Task[Any], backbone: Backbone, backbones: Mapping[str, Backbone]
) -> TaggedUnion:
    """Return the codec for a tree of predictors.

    `task` and `backbone` are the model's. The file refers to backbones by their key in `backbones`.
    """
    predictor = TaggedUnion()
    backbone_codec = make_backbone_codec(backbones)

    def register_predictor(tag: str, predictor_type: type, **fields: Codec) -> None:
        predictor.register_type(tag, predictor_type, Record(predictor_type, **fields))

    predictor.register_type(ENSEMBLE_TAG, Ensemble, _make_ensemble_codec(task, backbone_codec))
    register_predictor("external", ExternalPredictor)
    register_predictor(
        "calibrated",
        Calibrated,
        base=predictor,
        calibration=components.CALIBRATION,
        poisson_model=Nullable(components.POISSON_MODEL),
    )
    register_predictor("feature_subset", FeatureSubset, base=predictor, feature_indices=TENSOR)
    for tag, model_type in [
        ("unseen_group_classifier", UnseenGroupClassifier),
        ("unseen_group_regressor", UnseenGroupRegressor),
    ]:
        register_predictor(
            tag,
            model_type,
            bag=ListOf(predictor),
            full_ensemble=Nullable(predictor),
            linear_model=components.LINEAR_MODEL,
            weights=ListOf(FLOAT),
            center=FLOAT,
        )
    register_predictor(
        "horizon_mixture",
        HorizonMixture,
        base=predictor,
        alternative=predictor,
        period=components.TRAINING_PERIOD,
    )
    register_predictor(
        "unseen_group_mixture",
        UnseenGroupMixture,
        base=predictor,
        alternative=predictor,
        groups=components.GROUP_DETECTOR,
    )
    register_predictor(
        "extrapolation",
        Extrapolation,
        base=predictor,
        is_numeric=TENSOR,
        period=Nullable(components.TRAINING_PERIOD),
        time_trend=Nullable(components.TIME_TREND),
    )
    register_predictor(
        "multiple_imputation",
        MultipleImputation,
        base=predictor,
        group_feature=Nullable(INTEGER),
        target_encoded_features=ListOf(INTEGER),
    )
    bins = Record(
        partial(_decode_bins, task), edges=TENSOR, means=TENSOR, calibration=components.CALIBRATION
    )
    register_predictor(
        STAGE_TAG,
        Stage,
        base=predictor,
        schema=SCHEMA,
        report=GROWTH_REPORT,
        config=components.STAGE_CONFIG,
        base_feature_count=INTEGER,
        masked_features=ListOf(INTEGER),
        method=Nullable(_make_method_codec(predictor, backbone)),
        bins=Nullable(bins),
        sample=Nullable(TENSOR),
    )
    return predictor


def make_backbone_codec(backbones: Mapping[str, Backbone]) -> Codec:
    keys = {id(backbone): key for key, backbone in backbones.items()}
    return Custom(lambda each: keys.get(id(each)) or each.fingerprint, backbones.__getitem__)


def _make_ensemble_codec(task: Task[Any], backbone: Codec) -> Codec:
    member = TaggedUnion()
    for member_type in {candidate.member_type for candidate in CANDIDATES}:
        member.register_type(member_type.type_tag, member_type, member_type.codec)
    return Record(
        partial(_decode_ensemble, task),
        rows=components.SUPPORT,
        source_indices=TENSOR,
        backbone=backbone,
        recipe=components.RECIPE,
        generated_features=components.GENERATED_FEATURES,
        members=ListOf(member),
        weights=ListOf(FLOAT),
        embedding=Nullable(components.ROUTING_EMBEDDING),
        encoders=Nullable(Custom(_encode_encoders, dict)),
        group_effects=ListOf(components.GROUP_EFFECTS),
        duplicate_counts=Nullable(components.DUPLICATE_COUNTS),
    )


def _make_method_codec(predictor: Codec, backbone: Backbone) -> Codec:
    discriminant = Record(
        DiscriminantModel,
        residualizer=components.RESIDUALIZER,
        discriminants=ListOf(components.DISCRIMINANT),
        ensemble=Nullable(predictor),
        weights=ListOf(FLOAT),
    )
    method = TaggedUnion()
    method.register_type("discriminant", DiscriminantModel, discriminant)
    method.register_type(
        TABII_TAG, TabIIModel, Custom(_encode_tabii, partial(_decode_tabii, backbone))
    )
    return method


def _decode_bins(task: Task[Any], **fields: Any) -> TargetBins:
    if not isinstance(task, RegressionTask):
        raise TypeError("a classifier has target bins")
    return TargetBins(task, **fields)


def _encode_encoders(encoders: EncoderEnsemble) -> Tree:
    scaler = encoders.columns.inputs if isinstance(encoders.columns, EncoderNetwork) else None
    return {
        "recipe": asdict(encoders.recipe),
        "classes": asdict(encoders.classes),
        "inputs": Nullable(INPUT_SCALER_CODEC).encode(scaler),
        "weights": dict(encoders.state_dict()),
    }


def _decode_ensemble(model_task: Task[Any], encoders: Tree | None, **fields: Any) -> Ensemble:
    """Encoders take their shapes from the rows and the backbone, so they are decoded last."""
    # A stage of a regression has an ensemble that classifies target bins.
    task = model_task if fields["rows"].regression else ClassificationTask()
    ensemble = Ensemble(task, **fields)
    if encoders is None:
        return ensemble
    decoded = EncoderEnsemble(
        ensemble.generated_features.transform_training_rows(ensemble.rows),
        Nullable(INPUT_SCALER_CODEC).decode(encoders["inputs"]),
        configure_rounds(ensemble.backbone, ensemble.recipe.rounds),
        EncoderRecipe(**encoders["recipe"]),
        ClassRecipe(**encoders["classes"]),
        torch.Generator(),
    )
    decoded.requires_grad_(False).load_state_dict(encoders["weights"])
    return replace(ensemble, encoders=decoded)


def _encode_tabii(model: TabIIModel) -> Tree:
    return {
        # The prompt is stored in its encoded form, so its sources are not needed again.
        "recipe": asdict(replace(model.recipe, language_model=None, descriptions={})),
        "slots": components.SLOT_ENCODER.encode(model.slots),
        "prompt": model.prompt,
        "support": components.SUPPORT.encode(model.support),
        "references": model.references,
        "context": model.context,
        "network": dict(model.network.state_dict()),
        "adapter": dict(model.low_rank.state_dict()) if model.low_rank else None,
    }


def _decode_tabii(backbone: Backbone, stored: Tree) -> TabIIModel:
    model = TabIIModel(
        TabIIRecipe(**stored["recipe"]),
        components.SLOT_ENCODER.decode(stored["slots"]),
        stored["prompt"],
        components.SUPPORT.decode(stored["support"]),
        stored["references"],
        backbone,
    )
    model.network.load_state_dict(stored["network"], assign=True)
    if model.low_rank and stored["adapter"]:
        model.low_rank.load_state_dict(stored["adapter"], assign=True)
    model.freeze(stored["context"])
    return model
