"""`drop` and `rename`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tabgrow.adaptation.stage import Stage, StageConfig
from tabgrow.data.change import Change
from tabgrow.data.editing import find_useful_rows
from tabgrow.data.frame import check_unique_names
from tabgrow.data.names import find_columns, format_names
from tabgrow.data.schema import Schema
from tabgrow.predictors.protocol import Predictor, map_predictors
from tabgrow.training.config import FitConfig
from tabgrow.training.fit import fit_model
from tabgrow.training.model import Model


def drop_columns(model: Model, requested: Sequence[str], config: FitConfig) -> Model:
    """Delete the columns and their values. The other columns of an array are renumbered."""
    names = _resolve_names(model, requested)
    data = replace(model.data.drop_columns(names), target=model.target)
    if not any(name in data.columns for name in model.schema.used_names):
        data = data.move_columns(list(data.columns), 0)
    if not any(column.is_usable for column in data.columns.values()):
        raise ValueError(f"No column would be left to learn from without {format_names(names)}.")
    data = data.take(find_useful_rows(data))
    result = fit_model(data, config, previous=model)
    if not config.has_feature_names:
        result = rename_columns(result, {name: f"x{i}" for i, name in enumerate(data.columns)})
    change = Change(int(data.is_labelled.sum()), dropped=names)
    dropped = [*model.dropped_columns, *names] if config.has_feature_names else []
    return replace(result, dropped_columns=dropped, change=change)


def rename_columns(model: Model, requested: Mapping[str, str]) -> Model:
    """Predictions stay exactly as they were."""
    mapping = dict(zip(_resolve_names(model, list(requested)), requested.values(), strict=True))
    names = [mapping.get(name, name) for name in model.columns]
    check_unique_names([*names, *{model.target.name or ""} & {*mapping.values()}])

    def rename_keys[Value](by_name: Mapping[str, Value]) -> dict[str, Value]:
        return {mapping.get(name, name): value for name, value in by_name.items()}

    def rename_schema(schema: Schema) -> Schema:
        columns = [replace(c, name=mapping.get(c.name, c.name)) for c in schema.columns]
        return replace(schema, columns=columns)

    def rename_stage(node: Predictor[Any]) -> Predictor[Any]:
        if not isinstance(node, Stage):
            return node
        report, (tabii, group, time) = node.report, node.config
        report = replace(
            report, used=rename_keys(report.used), set_aside=rename_keys(report.set_aside)
        )
        config = StageConfig(
            tabii, group and mapping.get(group, group), time and mapping.get(time, time)
        )
        return replace(node, schema=rename_schema(node.schema), report=report, config=config)

    return replace(
        model,
        schema=rename_schema(model.schema),
        predictor=map_predictors(model.predictor, rename_stage),
        stored_data=model.data.rename_columns(mapping),
        dropped_columns=[name for name in model.dropped_columns if name not in names],
    )


def _resolve_names(model: Model, requested: Sequence[str]) -> list[str]:
    names = list(model.columns)
    indices = find_columns(requested, names)
    if unknown := [name for name in requested if name not in indices]:
        raise ValueError(
            f"The model has no column {format_names(unknown)}. It has {format_names(names, 20)}."
        )
    return [names[indices[name]] for name in requested]
