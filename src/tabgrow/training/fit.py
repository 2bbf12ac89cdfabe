"""`fit`, `grow`, `update`, `forget` and `drop` edit the training data, then call `fit_model`."""

from dataclasses import replace

import numpy as np

from tabgrow.adaptation.stage import StageConfig
from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.prompt import EncodedPrompts
from tabgrow.data import exclusions
from tabgrow.data.deduplication.keys import check_keys_unique
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.training_data import TrainingData
from tabgrow.training.base_model import fit_base_model
from tabgrow.training.config import FitConfig
from tabgrow.training.model import Model
from tabgrow.training.stage import add_stage


def fit_model(
    data: TrainingData,
    config: FitConfig,
    *,
    previous: Model | None = None,
    freeze_base: bool = False,
) -> Model:
    """Fit a base model to the labelled rows, and one stage to the grown columns.

    The growth method is that of `previous`, whose kernels stay if few rows were appended. With
    `freeze_base`, only the last of `config.stages` is fitted, on top of the rest of `previous`.
    """
    if freeze_base:
        assert previous is not None
        check_keys_unique(data)
        frozen = previous.truncate_stages(len(config.stages) - 1)
        model = replace(frozen, stored_data=data, change=None)
        return add_stage(model, config.stages[-1], None, config)

    data = data.replace_columns(column.prune_spec() for column in data.columns.values())
    data = data.move_columns([data.id_column] if data.id_column else [], 0)
    grown = [name for name, column in data.columns.items() if column.stage]
    data = replace(data.move_columns(grown, 1), row_stage=np.minimum(data.row_stage, 1))
    model = fit_base_model(data, config, previous)
    reasons: dict[str, ExclusionReason] = {}
    if grown:
        stage_config, prompts = _get_growth_method(previous)
        model = add_stage(model, stage_config, prompts, config)
        (stage,) = model.stages
        if not stage.report.n_rows:  # no grown column varies, so there is no growth to report
            model, reasons = model.truncate_stages(0), stage.schema.exclusions
    return replace(
        _list_all_columns(model, reasons),
        dropped_columns=previous.dropped_columns if previous else (),
    )


def _get_growth_method(model: Model | None) -> tuple[StageConfig, EncodedPrompts | None]:
    """Return the settings of the last stage that is in use, or else of the last stage."""
    if model is None or not model.stages:
        return StageConfig(), None
    count = model.used_stage_count or len(model.stages)
    stage, prompts = model.stages[count - 1], None
    if isinstance(stage.method, TabIIModel) and stage.method.prompt.shape[1]:
        task, *vectors = stage.method.prompt
        prompts = EncodedPrompts(task, dict(zip(model.feature_columns, vectors, strict=False)))
    return stage.config, prompts


def _list_all_columns(model: Model, stage_reasons: dict[str, ExclusionReason]) -> Model:
    """Give the base schema the table's columns in their order, which an array depends on.

    The grown columns at the end are left out, because an array may omit them.
    """
    names = list(model.data.columns)
    grown = set(model.stages[0].schema.names) if model.stages else set()
    while names[-1] in grown:
        names.pop()
    reasons = dict.fromkeys(grown, exclusions.TOO_FEW_LABELS) if grown else stage_reasons
    return replace(model, schema=model.schema.reindex_columns(names, reasons))
