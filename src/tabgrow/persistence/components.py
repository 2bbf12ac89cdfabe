"""The stored fields of the predictors' components. Once released, a key here never changes.

Contexts and network weights are tensors under the keys that their own code gives them. The
backbone's version and the stored predictions guard those.
"""

from dataclasses import asdict
from typing import Any

from tabgrow.adaptation.discriminant.network import Discriminant
from tabgrow.adaptation.discriminant.residuals import NeighbourFeatures, Residualizer
from tabgrow.adaptation.stage import StageConfig
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.tabii.slots import SlotEncoder
from tabgrow.backbones.gaussian_process.features import FeatureMap
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.context_member import PARTITION_CODEC
from tabgrow.ensemble.duplicate_counts import DuplicateCounts
from tabgrow.ensemble.group_effects import GroupEffects
from tabgrow.ensemble.recipe import Recipe
from tabgrow.ensemble.runtime import RoutingEmbedding
from tabgrow.features.basis import Basis
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.features.group_statistics import GroupEncoding, RelativeValue
from tabgrow.features.interactions import Interactions
from tabgrow.features.linear_model import LinearModel, PoissonModel
from tabgrow.features.target_encoding import TargetEncoding
from tabgrow.predictors.calibration import Calibration, MeanStack
from tabgrow.predictors.groups import GroupDetector
from tabgrow.predictors.time_trend import TimeTrend, TrainingPeriod
from tabgrow.utils.codec import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    STRING,
    Custom,
    ListOf,
    Nullable,
    Record,
    StoredAs,
)
from tabgrow.utils.tensor_codec import TENSOR


def _make_tensor_record(constructor: Any, *names: str, **stored_keys: str) -> Record:
    """All fields are tensors. `stored_keys` has those whose key differs from their name."""
    renamed = {name: StoredAs(key, TENSOR) for name, key in stored_keys.items()}
    return Record(constructor, **dict.fromkeys(names, TENSOR), **renamed)


SUPPORT = Record(Support, x=TENSOR, y=TENSOR, weight=TENSOR, categorical=TENSOR, n_classes=INTEGER)
RECIPE = Custom(asdict, Recipe.from_dict)

TARGET_ENCODING = Record(
    TargetEncoding,
    feature_index=StoredAs("column", INTEGER),
    level_values=StoredAs("of_level", TENSOR),
    out_of_fold_values=StoredAs("of_row", TENSOR),
    is_level_retained=StoredAs("shown", TENSOR),
)
INTERACTIONS = _make_tensor_record(
    Interactions, left_indices="first", right_indices="second", operators="operators"
)
GROUP_ENCODING = _make_tensor_record(
    GroupEncoding, "feature_indices", "keys", "group_values", "out_of_fold_values"
)
RELATIVE_VALUE = Record(
    RelativeValue, feature_index=INTEGER, group_feature_index=INTEGER, keys=TENSOR, means=TENSOR
)
GENERATED_FEATURES = Record(
    GeneratedFeatures,
    target_encodings=StoredAs("statistics", ListOf(TARGET_ENCODING)),
    interactions=StoredAs("combinations", Nullable(INTERACTIONS)),
    group_encodings=ListOf(GROUP_ENCODING),
    relative_values=ListOf(RELATIVE_VALUE),
)
ROUTING_EMBEDDING = Record(
    RoutingEmbedding, partition=StoredAs("neighbourhood", PARTITION_CODEC), directions=TENSOR
)
GROUP_EFFECTS = _make_tensor_record(GroupEffects, "keys", "effects", feature_indices="columns")
DUPLICATE_COUNTS = _make_tensor_record(DuplicateCounts, "keys", "counts", "concentration")

FEATURE_MAP = _make_tensor_record(
    FeatureMap, "kind", "column", "axis", "start", "width", "mean", "terms"
)
BASIS = Record(Basis, features=FEATURE_MAP, scale=TENSOR)
LINEAR_MODEL = Record(LinearModel, basis=BASIS, coefficients=TENSOR)
POISSON_MODEL = Record(
    PoissonModel, linear=LINEAR_MODEL, origin=FLOAT, scale=FLOAT, max_exponent=FLOAT
)
CALIBRATION = Record(
    Calibration,
    scores=Nullable(TENSOR),
    stack=Nullable(Record(MeanStack, weights=TENSOR, offset=FLOAT)),
)

GROUP_DETECTOR = Record(
    GroupDetector,
    feature_indices=StoredAs("features", TENSOR),
    scale=StoredAs("spread", TENSOR),
    radius=FLOAT,
)
TRAINING_PERIOD = Record(
    TrainingPeriod, duration=FLOAT, clamped_features=TENSOR, last_values=TENSOR
)
TIME_TREND = Record(
    TimeTrend,
    slope=TENSOR,
    slope_variance=FLOAT,
    level_variance=FLOAT,
    length_scale=StoredAs("length", FLOAT),
    noise_variance=FLOAT,
    is_linear=StoredAs("straight", BOOLEAN),
)

RESIDUALIZER = Record(
    Residualizer,
    base_basis=StoredAs("old", BASIS),
    new_basis=StoredAs("new", BASIS),
    neighbours=_make_tensor_record(
        NeighbourFeatures, "points", "proba", feature_weights="emphasis"
    ),
    coefficients=StoredAs("slopes", TENSOR),
)
DISCRIMINANT = _make_tensor_record(
    Discriminant, "weights", "covariance", "gate_input", "gate_bias", "gate_output"
)
SLOT_ENCODER = _make_tensor_record(SlotEncoder, "categorical", "mean", "levels", scale="spread")
STAGE_CONFIG = Record(
    StageConfig,
    tabii=Nullable(Custom(asdict, lambda stored: TabIIRecipe(**stored))),
    group_column=Nullable(STRING),
    time_column=Nullable(STRING),
)
