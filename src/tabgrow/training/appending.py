"""Add a few rows to a large base model, and keep its kernels and its encoding."""

from dataclasses import replace
from typing import Any

import numpy as np

from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE, CategoricalColumn, CategoryColumn
from tabgrow.data.encoding import encode_rows
from tabgrow.data.schema import Features, Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.ensemble.appending import append_rows
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.features.target_encoding import MIN_TARGET_ENCODING_LEVELS
from tabgrow.predictors.extrapolation import Extrapolation
from tabgrow.predictors.protocol import Predictor, find_predictors, map_predictors
from tabgrow.tasks.factory import make_task
from tabgrow.training.config import FitConfig
from tabgrow.training.model import Model
from tabgrow.training.support import make_support

MAX_APPENDED_FRACTION = 0.15  # relative to the rows that the kernels were learned from
MAX_NEW_LEVEL_FRACTION = 0.005  # of all rows, in a target-encoded category


def append_to_model(
    previous: Model, data: TrainingData, inferred: Schema, config: FitConfig
) -> Model | None:
    """Return the base model of `previous` with the rows of `data`, or None if it needs a refit.

    `inferred` is the schema that a refit would use.
    """
    ensemble = previous.ensemble
    if ensemble is None or not _allows_appending(previous, data, inferred, config):
        return None
    if (target := data.target.reuse_encoding(previous.target)) is None:
        return None
    labelled = data.take(data.is_labelled)
    y = target.encode_numeric(labelled.y).astype(target.encoded_dtype)
    x = encode_rows(previous.schema, labelled)
    if _has_new_levels(previous.schema, labelled, x):
        return None
    support = make_support(data, previous.schema, x, y, previous.device)
    extended = append_rows(ensemble, support)
    if extended is None:
        return None
    task = make_task(target)

    def update_ensemble(node: Predictor[Any]) -> Predictor[Any]:
        if not isinstance(node, Ensemble):
            return node
        return replace(extended if node is ensemble else node, task=task)

    predictor = map_predictors(previous.base_predictor, update_ensemble)
    schema = _merge_schemas(previous.schema, inferred)
    data = replace(data, target=target)
    return Model(target, schema, config.backbone, predictor, data, previous.groups)


def _allows_appending(
    previous: Model, data: TrainingData, inferred: Schema, config: FitConfig
) -> bool:
    assert previous.ensemble is not None
    # The latest rows of a forecast are outside the range that the kernels were learned on.
    is_forecast = any(node.period for node in find_predictors(previous.predictor, Extrapolation))
    return (
        int(data.is_labelled.sum()) <= (1 + MAX_APPENDED_FRACTION) * data.kernel_row_count
        and config.options.recipe == previous.ensemble.recipe
        and not is_forecast
        and _get_encoding_signatures(inferred) == _get_encoding_signatures(previous.schema)
    )


def _get_encoding_signatures(schema: Schema) -> dict[str, tuple[object, ...]]:
    """Return what must be equal for stored values to give the same features in two schemas."""
    used = (column for column in schema.columns if column.feature_count)
    return {column.name: column.encoding_signature for column in used}


def _has_new_levels(schema: Schema, labelled: TrainingData, x: Features) -> bool:
    """A target-encoded category tolerates new levels in a few rows."""
    for feature_index in np.flatnonzero(schema.categorical).tolist():
        column = schema.columns[schema.source_indices[feature_index]]
        assert isinstance(column, CategoricalColumn)
        levels = labelled[column.name].unique().drop_null().to_pylist()
        is_target_encoded = len(column.categories) >= MIN_TARGET_ENCODING_LEVELS
        max_fraction = MAX_NEW_LEVEL_FRACTION if is_target_encoded else 0
        unknown_fraction = (x[:, feature_index] <= UNKNOWN_CATEGORY_CODE).mean()
        if unknown_fraction > max_fraction and set(levels) - set(column.categories):
            return True
    return False


def _merge_schemas(fitted: Schema, inferred: Schema) -> Schema:
    """Return the features of `fitted`, with the columns and the raw strings of `inferred`."""
    used = {column.name: column for column in fitted.columns if column.feature_count}
    for column in inferred.columns:
        if isinstance(column, CategoryColumn):
            category = used[column.name]
            assert isinstance(category, CategoryColumn)
            used[column.name] = replace(category, raw_values=column.raw_values)
    columns = [used.get(column.name, column) for column in inferred.columns]
    indices = {name: index for index, name in enumerate(inferred.names)}
    ordered_names = (fitted.names[index] for index in fitted.order)
    return replace(fitted, columns=columns, order=[indices[n] for n in ordered_names if n in used])
