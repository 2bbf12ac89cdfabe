"""Fit a stage to encoded rows, with the default method or with TabII."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from tabgrow.adaptation.discriminant.fitting import DiscriminantFitResult, fit_discriminant_model
from tabgrow.adaptation.discriminant.model import DiscriminantModel
from tabgrow.adaptation.discriminant.validation import Gain
from tabgrow.adaptation.report import GrowthReport
from tabgrow.adaptation.rows import UNLABELLED, AdaptationRows
from tabgrow.adaptation.stage import Stage, StageConfig, mask_features
from tabgrow.adaptation.stage_rows import StageRows
from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.prompt import EncodedPrompts, build_prompts, encode_prompts
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.tabii.training import fit_tabii
from tabgrow.adaptation.target_bins import ClassLabels, TargetBins
from tabgrow.data import exclusions
from tabgrow.data.schema import Schema
from tabgrow.ensemble.importance import compute_permutation_importance
from tabgrow.predictors.calibration import compute_mean_and_variance
from tabgrow.predictors.imputation import MAX_DONOR_ROWS
from tabgrow.predictors.protocol import PredictOptions
from tabgrow.tasks.regression import RegressionTask
from tabgrow.training.model import Model, list_group_and_time_features
from tabgrow.training.validation_groups import find_validation_groups
from tabgrow.utils.progress import ProgressCallback


class StageFit(NamedTuple):
    stage: Stage
    prediction: Any  # of the model with the stage, for the stage's rows
    classes: Tensor  # (row,) the labels as classes or target bins
    group_ids: Tensor  # (row,) as in `ValidationGroups`
    validation_indices: Tensor  # the rows that were predicted without their labels
    validation_log_proba: Tensor


def make_empty_stage(base: Model, rows: StageRows, config: StageConfig) -> Stage:
    """Return the stage for columns that have no usable row."""
    unused = dict.fromkeys(rows.schema.source_indices.tolist(), exclusions.WEAK_EVIDENCE)
    return _make_identity_stage(base, rows.exclude_columns(unused).schema, config, rows.y)


def add_gain(report: GrowthReport, gain: Gain) -> GrowthReport:
    return replace(
        report, confirmed=gain.is_confirmed, gain=gain.mean, gain_error=gain.standard_error
    )


def _make_identity_stage(base: Model, schema: Schema, config: StageConfig, y: Tensor) -> Stage:
    """Return a stage that records its columns and rows, and changes no prediction."""
    method_name = "tabii" if config.tabii else "auto"
    label_count = int(y.isfinite().sum())
    report = GrowthReport(
        method_name, {}, schema.exclusion_descriptions, len(y), label_count, changed=0
    )
    if config.tabii is not None:  # the method keeps the encoded prompts, not their sources
        config = config._replace(tabii=replace(config.tabii, language_model=None, descriptions={}))
    masked_features = list_group_and_time_features(base.schema)
    return Stage(base.predictor, schema, report, config, len(base.feature_columns), masked_features)


def fit_stage(
    base: Model,
    stage_rows: StageRows,
    config: StageConfig,
    prompts: EncodedPrompts | None,
    generator: Generator,
    report_progress: ProgressCallback,
) -> StageFit:
    """There must be rows. TabII uses `prompts`, if given, instead of a language model."""
    y, task = stage_rows.y, base.task
    options = PredictOptions(base_proba=stage_rows.base_proba)
    base_prediction: Any = base.make_out_of_fold().predict(stage_rows.base_features, options)
    bins = None
    if isinstance(task, RegressionTask):
        bins = TargetBins.from_prediction(task, base_prediction)
    discretization: Any = bins or ClassLabels()
    base_proba = discretization.compute_proba(base_prediction)
    base_features = mask_features(
        stage_rows.base_features, list_group_and_time_features(base.schema)
    )
    rows = AdaptationRows(base_features, stage_rows.new_features, base_proba.float())
    classes = torch.where(y.isnan(), UNLABELLED, discretization.assign_classes(y)).long()

    schema = stage_rows.schema
    categorical = torch.cat([base.categorical, base.categorical.new_tensor(schema.categorical)])
    sources = torch.as_tensor(schema.source_indices, device=y.device)
    method: DiscriminantModel | TabIIModel | None
    if config.tabii is None:
        groups = find_validation_groups(base, stage_rows, classes)
        group_ids = groups.group_ids
        result = fit_discriminant_model(
            rows, categorical, sources, classes, groups, generator, report_progress
        )
        method = result.predictor
    else:
        prompt = _encode_prompt(base, schema, config.tabii, prompts).to(base_features)
        method = _fit_tabii(
            base,
            rows,
            categorical,
            classes,
            discretization,
            prompt,
            config.tabii,
            generator,
            report_progress,
        )
        group_ids = classes[:0]  # TabII selects every feature, and has no validation rows
        result = DiscriminantFitResult(None, sources >= 0, classes[:0], base_proba[:0].double())

    unselected = dict.fromkeys(sources[~result.is_selected].tolist(), exclusions.WEAK_EVIDENCE)
    selected = stage_rows.exclude_columns(unselected)
    stage = _make_identity_stage(base, selected.schema, config, y)
    report = stage.report if result.gain is None else add_gain(stage.report, result.gain)
    prediction = base_prediction
    if method is not None:
        rows = rows._replace(new_features=selected.new_features)
        proba = method.predict_proba(rows._replace(base_proba=base_proba))
        if bins is not None:
            discretization = bins = _calibrate_bins(bins, base, base_prediction, proba, y, result)
        prediction = discretization.make_prediction(base_prediction, proba)
        importances = _compute_importances(method, rows, selected.schema)
        changed_count = task.count_changed_rows(base_prediction, prediction)
        report = replace(report, used=importances, changed=changed_count)
        sample = torch.cat([part[:MAX_DONOR_ROWS] for part in rows], 1)
        stage = replace(stage, method=method, bins=bins, sample=sample)
    return StageFit(
        replace(stage, report=report),
        prediction,
        classes,
        group_ids,
        result.validation_indices,
        result.validation_log_proba,
    )


def _calibrate_bins(
    bins: TargetBins,
    base: Model,
    base_prediction: Any,
    proba: Tensor,
    y: Tensor,
    result: DiscriminantFitResult,
) -> TargetBins:
    rows, indices = base.predictor.rows, result.validation_indices
    _, variance = compute_mean_and_variance(bins.task.decode_labels(rows.y), rows.weight)
    validation_proba = result.validation_log_proba.exp()
    return bins.fit_calibration(
        base_prediction, proba, indices, y[indices], validation_proba, variance
    )


def _encode_prompt(
    base: Model, schema: Schema, recipe: TabIIRecipe, prompts: EncodedPrompts | None
) -> Tensor:
    """Return (1 + feature, width): the task's vector, and that of each feature's column."""
    columns = [*base.feature_columns, *(schema.names[index] for index in schema.source_indices)]
    if prompts is not None:
        return prompts.stack_vectors(columns)
    if recipe.language_model is None:
        return torch.zeros(1, 0)
    target = recipe.target or base.target.name or "the label"
    names = [name for name, column in base.columns.items() if column.feature_count]
    task_prompt, column_prompts = build_prompts(target, names, schema.names, recipe.descriptions)
    texts = [task_prompt, *(column_prompts[name] for name in columns)]
    return encode_prompts(texts, str(recipe.language_model))


def _fit_tabii(
    base: Model,
    rows: AdaptationRows,
    categorical: Tensor,
    classes: Tensor,
    discretization: TargetBins | ClassLabels,
    prompt: Tensor,
    recipe: TabIIRecipe,
    generator: Generator,
    report_progress: ProgressCallback,
) -> TabIIModel:
    """TabII also learns from the base model's training rows, and starts from an earlier stage."""
    base_rows = None
    if base.ensemble is not None:
        base_rows = base.ensemble.rows
        x = mask_features(base_rows.x, list_group_and_time_features(base.schema))
        base_rows = replace(base_rows, x=x, y=discretization.assign_classes(base_rows.y))
    last_method = base.stages[-1].method if base.stages else None
    previous = last_method if isinstance(last_method, TabIIModel) else None
    return fit_tabii(
        rows,
        categorical,
        classes,
        base_rows,
        prompt,
        base.backbone,
        previous,
        recipe,
        generator,
        report_progress,
    )


@torch.no_grad()
def _compute_importances(
    method: DiscriminantModel | TabIIModel, rows: AdaptationRows, schema: Schema
) -> dict[str, float]:
    """Return the permutation importance of each new column that is used."""
    widths = [part.shape[1] for part in rows]
    sources = torch.full((sum(widths),), -1, device=rows.base_features.device)
    sources[widths[0] : widths[0] + widths[1]] = sources.new_tensor(schema.source_indices)

    def predict_proba(x: Tensor) -> Tensor:
        return method.predict_proba(AdaptationRows(*x.split(widths, 1)))

    by_index = compute_permutation_importance(predict_proba, torch.cat(rows, 1), sources)
    importances = {schema.names[index]: importance for index, importance in by_index.items()}
    return importances | {name: 0.0 for name in schema.used_names if name not in importances}
