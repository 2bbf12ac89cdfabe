"""`grow`: fit a stage to new columns, and leave the rest of the model as it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.adaptation.stage import Stage, StageConfig
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.data import exclusions
from tabgrow.data.column_types import Role
from tabgrow.data.editing import read_batch, upsert_rows
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.schema import resolve_role_overrides
from tabgrow.data.stored_column import StoredColumn
from tabgrow.data.training_data import TrainingData
from tabgrow.predictors.protocol import PredictOptions
from tabgrow.tasks.predictions import Prediction
from tabgrow.training.batch import Batch, remove_biased_labels
from tabgrow.training.config import Baseline, FitConfig
from tabgrow.training.fit import fit_model
from tabgrow.training.model import Model
from tabgrow.training.roles import apply_roles
from tabgrow.training.stage import find_stage_rows, reset_validation
from tabgrow.utils.diagnostics import suppress_warnings

VALIDATION_ROLES = ("group", "time")
UNLABELLED_ROWS_PER_LABEL = 50  # that are about as informative as one label


def parse_method(method: str | TabIIRecipe) -> TabIIRecipe | None:
    """Return None for the default method."""
    if isinstance(method, TabIIRecipe):
        return method
    if method not in ("auto", "tabii"):
        raise ValueError(f'method must be "auto", "tabii" or a TabIIRecipe, not {method!r}.')
    return TabIIRecipe() if method == "tabii" else None


def grow_model(
    model: Model, batch: Batch, base_proba: Tensor, tabii: TabIIRecipe | None, config: FitConfig
) -> Model:
    """Further columns get a stage of their own. Without any, the last stage is fitted again.

    `base_proba` (row, class) are an external estimator's predictions for the batch.
    """
    overrides = resolve_role_overrides(batch.role_overrides, list(batch.column_indices))
    y = model.target.to_numeric(batch.labels)
    if not model.target.regression:
        y = remove_biased_labels(
            y, lambda rows: _predict_base_proba(model, batch, base_proba, rows)
        )
    used_count = model.used_stage_count
    number = max(used_count, 1)
    if used_count and _has_new_features(model, batch, overrides):
        number = len(model.stages) + 1

    data, rows = _read_rows(model, batch, y, overrides, number)
    rows = replace(rows, row_stage=np.full(len(rows), number), base_proba=base_proba.cpu().numpy())
    upsert = upsert_rows(data, rows, batch.equal_rows)
    row_stage = upsert.data.row_stage.copy()
    row_stage[upsert.indices[upsert.indices >= 0]] = number
    data = replace(upsert.data, row_stage=row_stage, is_base_current=False)

    previous = model.stages[number - 1].config if number <= len(model.stages) else StageConfig()
    columns_by_role = {role: name for name, role in overrides.items()}
    stage_config = StageConfig(
        tabii,
        columns_by_role.get("group", previous.group_column),
        columns_by_role.get("time", previous.time_column),
    )
    stages = [*(stage.config for stage in model.stages[: number - 1]), stage_config]
    baseline = None
    if number == used_count:
        if not overrides and _has_fewer_stage_rows(model, data, number):
            last = replace(model.stages[-1], report=reset_validation(model.stages[-1].report))
            return replace(model, stored_data=data, predictor=last, change=None)
        baseline = _predict_baseline(model, batch, base_proba, upsert.indices)
    config = replace(config, stages=stages, baseline=baseline)
    return fit_model(data, config, previous=model, freeze_base=True)


def _has_new_features(model: Model, batch: Batch, overrides: Mapping[str, Role]) -> bool:
    """Return whether the batch has a column that the model has never seen, and could use."""
    unknown = {
        name: index
        for name, index in batch.column_indices.items()
        if name not in model.columns and overrides.get(name) not in VALIDATION_ROLES
    }
    if not unknown:
        return False
    overrides = {name: role for name, role in overrides.items() if name in unknown}
    with suppress_warnings():  # they are emitted when all columns are parsed
        schema = infer_frame_schema(
            batch.frame, None, overrides, unknown, inferable_roles=["group"], keep_one=False
        ).schema
    return any(column.feature_count and not column.is_group_or_time for column in schema.columns)


def _read_rows(
    model: Model, batch: Batch, y: NDArray[np.float64], overrides: Mapping[str, Role], number: int
) -> tuple[TrainingData, TrainingData]:
    """Read the batch, and assign to stage `number` every column that no frozen part uses."""
    frozen = {
        *model.required_columns,
        *(n for schema in model.schemas[:number] for n in schema.used_names),
    }
    data, overrides = _apply_grow_roles(replace(model.data, target=model.target), overrides, frozen)
    data, rows = read_batch(data, batch.frame, batch.column_indices, y, None, overrides, frozen)

    def is_stage_column(name: str) -> bool:
        if name not in model.columns or name in overrides:
            return True
        # A column that was constant, empty or without evidence is evaluated again.
        is_unused = model.columns[name].exclusion not in (*exclusions.PERMANENT_REASONS, None)
        return name not in frozen and (is_unused or data.columns[name].stage >= number)

    names = [name for name in batch.column_indices if is_stage_column(name)]
    if not names:
        raise ValueError("The table has no column that is new to the model, so it cannot grow.")
    names += [name for name, column in data.columns.items() if column.stage > number]
    columns = [_move_to_stage(data.columns[name], number, overrides.get(name)) for name in names]
    return replace(data.replace_columns(columns), row_stage=data.row_stage.clip(max=number)), rows


def _apply_grow_roles(
    data: TrainingData, overrides: Mapping[str, Role], frozen: Collection[str]
) -> tuple[TrainingData, dict[str, Role]]:
    """Convert the columns that no frozen part uses, and return their roles.

    A base column stays as it is when it decides the validation folds.
    """
    applied = {}
    for name, role in overrides.items():
        column = data.columns.get(name)
        if name in frozen and role == "id":
            raise ValueError(f"The model uses {name!r} as a feature. Give it the role in `update`.")
        is_base = column is not None and column.is_usable and not column.stage
        if column is None or not (name in frozen or (is_base and role in VALIDATION_ROLES)):
            applied[name] = role
        elif role == "time" and column.spec.value_type not in ("number", "date"):
            raise ValueError(
                f"Column {name!r} holds neither dates nor numbers, so it has no order."
            )
    for name, role in applied.items():
        # The base model may have a group and a time of its own, which stay.
        scope = (
            data.select_columns({name} & data.columns.keys()) if role in VALIDATION_ROLES else data
        )
        data = data.replace_columns(apply_roles(scope, {name: role}, ()).columns.values())
    return data, applied


def _move_to_stage(column: StoredColumn, number: int, role: Role | None) -> StoredColumn:
    column = replace(column, stage=number)
    if column.values is None:
        return column
    if role in VALIDATION_ROLES:
        reason = exclusions.GROUP_IDENTIFIER if role == "group" else exclusions.USER_REQUEST
        return replace(column, spec=column.spec.remove_group_or_time_role(), exclusion=reason)
    return (
        column
        if column.exclusion in exclusions.PERMANENT_REASONS
        else replace(column, exclusion=None)
    )


def _has_fewer_stage_rows(model: Model, data: TrainingData, number: int) -> bool:
    """Return whether a refit would have fewer rows than the stage, as after loading format 1."""
    report = model.stages[number - 1].report
    rows = find_stage_rows(data, number)
    row_count, label_count = int(rows.sum()), int((rows & data.is_labelled).sum())
    available = label_count + row_count / UNLABELLED_ROWS_PER_LABEL
    return available < report.n_labels + report.n_rows / UNLABELLED_ROWS_PER_LABEL


def _predict_base_proba(
    model: Model, batch: Batch, base_proba: Tensor, rows: NDArray[np.int64]
) -> Tensor:
    x = batch.encode_rows(model, rows)
    return _predict_base_out_of_fold(model, x, base_proba[torch.as_tensor(rows)]).expected_value


def _predict_base_out_of_fold(model: Model, x: Tensor, base_proba: Tensor) -> Prediction[Tensor]:
    base = model.truncate_stages(0).make_out_of_fold()
    base_x = x[:, : len(model.schema.source_indices)]
    return base.predict(base_x, PredictOptions(base_proba=base_proba))


def _predict_baseline(
    model: Model, batch: Batch, base_proba: Tensor, indices: NDArray[np.int64]
) -> Baseline:
    x = batch.encode_rows(model)
    base_prediction = _predict_base_out_of_fold(model, x, base_proba)  # slow, so it is shared

    def apply_stages(stages: Sequence[Stage]) -> Prediction[Tensor]:
        prediction = base_prediction
        for stage in stages:
            prediction = stage.adapt_prediction(x, prediction)
        return prediction

    prediction = apply_stages(model.stages)
    if np.isnan(model.target.to_numeric(batch.labels)).all():
        return Baseline(indices, prediction, prediction)
    return Baseline(indices, prediction, apply_stages(model.make_out_of_fold().stages))
