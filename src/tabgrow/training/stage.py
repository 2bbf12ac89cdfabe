"""Fit one growth stage to the rows and columns that the training data assigns to it."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from tabgrow.adaptation.discriminant.validation import MIN_VALIDATION_LABELS, Gain
from tabgrow.adaptation.report import GrowthReport
from tabgrow.adaptation.rows import compute_log_proba
from tabgrow.adaptation.stage import StageConfig
from tabgrow.adaptation.stage_rows import StageRows, sample_row_indices
from tabgrow.adaptation.tabii.prompt import EncodedPrompts
from tabgrow.data import exclusions
from tabgrow.data.encoding import encode_rows
from tabgrow.data.parsing.strings import to_float_array
from tabgrow.data.roles.schema_inference import infer_schema
from tabgrow.data.schema import Features, Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.training.config import Baseline, FitConfig
from tabgrow.training.model import Model
from tabgrow.training.screening import screen_columns
from tabgrow.training.stage_fitting import StageFit, add_gain, fit_stage, make_empty_stage


def add_stage(
    base: Model, stage_config: StageConfig, prompts: EncodedPrompts | None, config: FitConfig
) -> Model:
    """Return `base` with the next stage of its training data."""
    number = len(base.stages) + 1
    generator = torch.Generator().manual_seed(config.options.seed)
    data = base.data
    names = [name for name, column in data.columns.items() if column.stage == number]
    is_included = find_stage_rows(data, number)
    stage_config = _resolve_columns(stage_config, data)
    has_group = stage_config.group_column or base.schema.find_role_feature("group") is not None
    schema, new_features, data = _infer_stage_schema(
        data, names, is_included, config.has_feature_names, not has_group
    )
    stage_config = _resolve_columns(stage_config, data)

    rows = _encode_stage_rows(base, data, is_included, schema, new_features, stage_config)
    rows = screen_columns(rows, base)
    usable = rows.new_features.isfinite().any(1).nonzero()[:, 0]
    rows = rows.take(usable[sample_row_indices(rows.y[usable].cpu().numpy(), generator).tolist()])
    if len(rows.y):
        progress = config.options.report_progress
        fit = fit_stage(base, rows, stage_config, prompts, generator, progress)
        stage = fit.stage
        if config.baseline is not None:
            stage = replace(stage, report=_compare_with_baseline(fit, rows, config.baseline))
    else:
        stage = make_empty_stage(base, rows, stage_config)
        if config.baseline is not None:
            stage = replace(stage, report=reset_validation(stage.report))
    leaks = {
        name: reason
        for name, reason in stage.schema.exclusions.items()
        if reason == exclusions.TARGET_LEAKAGE
    }
    return replace(base, stored_data=data.erase_columns(leaks), predictor=stage)


def find_stage_rows(data: TrainingData, number: int) -> NDArray[np.bool_]:
    """Return a mask of the rows that came with a value in a column of this stage."""
    names = [name for name, c in data.columns.items() if c.stage == number and c.is_usable]
    return (data.row_stage >= number) & data.has_value(names)


def reset_validation(report: GrowthReport) -> GrowthReport:
    """Return the report of a stage that has gained rows, before any comparison."""
    return replace(report, changed=0, confirmed=None, gain=None, gain_error=None, again=True)


def _resolve_columns(config: StageConfig, data: TrainingData) -> StageConfig:
    """Leave out columns that are no longer stored. By default, the group is the inferred one."""
    stored = {name: column for name, column in data.columns.items() if column.values is not None}
    groups = [config.group_column]
    groups += [
        name for name, column in stored.items() if column.exclusion == exclusions.GROUP_IDENTIFIER
    ]
    return config._replace(
        group_column=next((name for name in groups if name in stored), None),
        time_column=config.time_column if config.time_column in stored else None,
    )


def _infer_stage_schema(
    data: TrainingData,
    names: list[str],
    rows: NDArray[np.bool_],
    has_feature_names: bool,
    infer_group: bool,
) -> tuple[Schema, Features, TrainingData]:
    """A stage would memorize groups, so a group column only decides the validation folds."""
    if not rows.any():
        reasons = {name: data.columns[name].exclusion or exclusions.EMPTY for name in names}
        return (
            Schema([], [], [], []).reindex_columns(names, reasons),
            np.empty((0, 0), np.float32),
            data,
        )
    roles = ("group",) if infer_group else ()
    schema, x, data = infer_schema(data, names, rows, None, has_feature_names, roles)
    for index, column in enumerate(schema.columns):
        if column.role == "group":
            stored = data.columns[column.name]
            excluded = replace(
                stored,
                spec=stored.spec.remove_group_or_time_role(),
                exclusion=exclusions.GROUP_IDENTIFIER,
            )
            data = data.replace_columns([excluded])
            schema, x = schema.exclude_columns({index: exclusions.GROUP_IDENTIFIER}, x)
    return schema, x, data


def _encode_stage_rows(
    base: Model,
    data: TrainingData,
    is_included: NDArray[np.bool_],
    schema: Schema,
    new_features: Features,
    config: StageConfig,
) -> StageRows:
    subset, target = data.take(is_included), base.target
    group, time = np.full((2, len(subset)), np.nan)
    if config.group_column is not None:
        group = to_float_array(subset[config.group_column].dictionary_encode().indices)
    if config.time_column is not None:
        time = to_float_array(subset[config.time_column])
    base_features = np.hstack([encode_rows(earlier, subset) for earlier in base.schemas])
    y = target.encode_numeric(subset.y)
    arrays = (
        np.flatnonzero(is_included),
        base_features,
        new_features,
        subset.base_proba,
        group,
        time,
        y,
    )
    return StageRows(schema, *(torch.tensor(array, device=base.device) for array in arrays))


def _compare_with_baseline(fit: StageFit, rows: StageRows, baseline: Baseline) -> GrowthReport:
    """Return the report of a stage that replaces another, against the model that had that one.

    Only the batch's labels can measure a gain, because that model was fitted to the earlier ones.
    """
    stage = fit.stage
    batch_positions = {row: position for position, row in enumerate(baseline.indices.tolist())}
    positions = rows.indices.new_tensor([batch_positions.get(i, -1) for i in rows.indices.tolist()])
    is_in_batch = positions >= 0
    before = baseline.prediction.select_rows(positions[is_in_batch])
    changed_count = stage.task.count_changed_rows(before, fit.prediction.select_rows(is_in_batch))
    report = replace(reset_validation(stage.report), changed=changed_count)

    is_compared = is_in_batch[fit.validation_indices]
    if stage.method is None or is_compared.sum() < MIN_VALIDATION_LABELS:
        return report
    indices = fit.validation_indices[is_compared]
    baseline_prediction = baseline.validation_prediction.select_rows(positions[indices])
    gain = Gain.from_log_proba(
        compute_log_proba(stage.discretization.compute_proba(baseline_prediction)),
        fit.validation_log_proba[is_compared],
        fit.classes[indices],
        fit.group_ids[indices],
    )
    return add_gain(report, gain)
