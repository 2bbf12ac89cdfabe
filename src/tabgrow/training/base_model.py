"""Fit the base model to the labelled rows of the training data."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tabgrow.backbones.protocol import Support
from tabgrow.data import exclusions
from tabgrow.data.deduplication.keys import check_keys_unique
from tabgrow.data.names import format_names
from tabgrow.data.roles.schema_inference import infer_schema
from tabgrow.data.schema import Schema
from tabgrow.data.targets import ClassificationTarget, RegressionTarget
from tabgrow.data.training_data import TrainingData
from tabgrow.ensemble.fitting import fit_ensemble
from tabgrow.tasks.factory import make_task
from tabgrow.training.appending import append_to_model
from tabgrow.training.base_predictor import compose_base_predictor
from tabgrow.training.config import FitConfig
from tabgrow.training.model import Model
from tabgrow.training.support import make_support
from tabgrow.utils.diagnostics import emit_warning


class BaseRows(NamedTuple):
    data: TrainingData  # with the fitted target, and IDs and texts hashed
    schema: Schema
    support: Support  # the labelled rows


def fit_base_model(data: TrainingData, config: FitConfig, previous: Model | None) -> Model:
    """Return a model without stages. It reuses the kernels of `previous` if few rows are new."""
    data, schema, support = encode_base_rows(data, config.has_feature_names, config.device)
    data = replace(data, is_base_current=True)
    if previous is not None and (model := append_to_model(previous, data, schema, config)):
        return model
    options = config.options._replace(time_feature=schema.find_role_feature("time"))
    fit = fit_ensemble(support, make_task(data.target), config.backbone, options)
    predictor, groups = compose_base_predictor(fit, schema, config.options)
    data = replace(data, kernel_row_count=len(support.y))
    return Model(data.target, schema, config.backbone, predictor, data, groups)


def encode_base_rows(data: TrainingData, has_feature_names: bool, device: torch.device) -> BaseRows:
    """Fit the target and the schema of the base columns, and encode the labelled rows."""
    data, y = _fit_target(data)
    time = data.find_role_column("time")
    # A time that is part of the rows' key must stay one.
    if time is not None and not data.columns[time].spec.user_specified and data.id_column is None:
        column = data.columns[time]
        data = data.replace_columns([replace(column, spec=column.spec.remove_group_or_time_role())])
    names = [name for name, column in data.columns.items() if not column.stage]
    schema, x, data = infer_schema(
        data, names, data.is_labelled, y, has_feature_names, ("group", "time"), keep_one=True
    )
    if not schema.used_names:
        raise ValueError(f"No column is left to learn from. {_describe_exclusions(schema)}".strip())
    check_keys_unique(data)
    return BaseRows(data, schema, make_support(data, schema, x, y, device))


def warn_of_ignored_columns(schema: Schema) -> None:
    if set(schema.exclusions.values()) - {exclusions.USER_REQUEST}:
        emit_warning(_describe_exclusions(schema))


def _describe_exclusions(schema: Schema) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in schema.exclusion_descriptions.items():
        by_reason.setdefault(reason, []).append(name)
    groups = "; ".join(f"{format_names(names)} ({reason})" for reason, names in by_reason.items())
    return groups and f"Ignored columns: {groups}. To use one of them, give it a role."


def _fit_target(data: TrainingData) -> tuple[TrainingData, NDArray[Any]]:
    """Return the data without the classes that no row has, and the encoded labels."""
    is_labelled, previous = data.is_labelled, data.target
    if not is_labelled.any():
        raise ValueError("The training data would have no labelled rows.")
    y, weight = data.y[is_labelled], data.weight[is_labelled]
    if isinstance(previous, RegressionTarget):
        regression_target, encoded = RegressionTarget.fit(previous.name, y, weight)
        return replace(data, target=regression_target), encoded
    present, indices = np.unique(y.astype(np.int64), return_inverse=True)
    if len(present) < 2:
        label = previous.classes.tolist()[present[0]]
        raise ValueError(f"Only one class, {label!r}, would be left; two or more are needed.")
    renumbered = data.y.copy()
    renumbered[is_labelled] = indices
    target = ClassificationTarget(previous.name, previous.classes[present])
    return replace(data, target=target, y=renumbered), indices
