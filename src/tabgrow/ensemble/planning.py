"""Adapt a recipe to a table and a backbone, before any member is fitted."""

from typing import Any

import torch
from torch import Generator, Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Backbone, Limits, ScalableBackbone, Support
from tabgrow.ensemble.candidates.state import Plan
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.recipe import Recipe
from tabgrow.ensemble.splitting import split_by_feature_groups, split_by_time
from tabgrow.tasks.protocol import Task
from tabgrow.utils.diagnostics import emit_warning

MAX_GLOBAL_CONTEXT_FEATURES = 2500  # the cost per row is quadratic in them
# A conservative estimate for up to 50 features. The solve cannot be interrupted by a time limit.
GLOBAL_CONTEXT_ROWS_PER_SECOND = 2000


def limit_recipe(recipe: Recipe, rows: Support, limits: Limits) -> Recipe:
    """Keep contexts within the backbone's row limit, even after a row of each absent class."""
    if limits.rows and len(rows.y) > limits.rows:
        return recipe.limit_context_rows(max(limits.rows // 2, limits.rows - rows.n_classes))
    return recipe


def make_plan(rows: Support, backbone: Backbone, options: FitOptions, generator: Generator) -> Plan:
    recipe = options.recipe
    strategy = recipe.select_strategy(len(hash_rows(rows.x).unique_consecutive()))
    solve = None
    if strategy != "encoders_only" and _supports_global_context(rows, backbone, options):
        solve = recipe.solve
    trains_encoders = recipe.encoders is not None and (
        strategy == "stacked" or (strategy == "encoders_only" and recipe.encoders.is_trainable)
    )
    if trains_encoders or (
        solve and (solve.ascents or solve.routings or recipe.has_stacked_members)
    ):
        train_indices, validation_indices = split_validation_rows(
            rows, recipe, generator, options.time_feature if solve else None
        )
        if not len(validation_indices):
            raise ValueError(
                f"X has {len(rows.y)} unique rows, which are too few to hold out validation rows "
                'for training encoders. Use mode="auto".'
            )
        return Plan(strategy, solve, train_indices, validation_indices)
    all_indices = torch.arange(len(rows.y), device=rows.y.device)
    return Plan(strategy, solve, all_indices, all_indices[:0])


def split_validation_rows(
    rows: Support, recipe: Recipe, generator: Generator, time_feature: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the training and the validation indices."""
    fraction = min(recipe.held_out_share, recipe.most_held_out / len(rows.y))
    if time_feature is not None and (split := split_by_time(rows, time_feature, fraction)):
        return split
    return split_by_feature_groups(rows, fraction, generator)


def check_backbone_limits(rows: Support, task: Task[Any], limits: Limits, recipe: Recipe) -> None:
    is_supported = limits.regression if rows.regression else limits.classes != 0
    if not is_supported:
        raise ValueError(f"backbone does not support {task.name}, at least with this checkpoint.")
    if limits.columns is None:
        return
    encoders = recipe.encoders
    if encoders and encoders.through == "backbone" and (encoders.latent or 0) > limits.columns:
        raise ValueError(
            f"latent must be at most {limits.columns}, which is the backbone's limit on columns, "
            f"not {encoders.latent}."
        )
    is_encoded = encoders is not None and encoders.kind == "mlp" and recipe.routings < 1
    if rows.x.shape[1] > limits.columns and not is_encoded:
        emit_warning(
            f"The backbone supports {limits.columns} columns, and the table has "
            f"{rows.x.shape[1]:,}. Each context uses those most correlated with its labels. "
            'mode="beta" uses them all.'
        )


def _supports_global_context(rows: Support, backbone: Backbone, options: FitOptions) -> bool:
    row_count, feature_count = rows.x.shape
    solve = options.recipe.solve
    context_row_count = min(row_count, (solve and solve.max_rows) or row_count)
    seconds = context_row_count * max(1, feature_count / 50) / GLOBAL_CONTEXT_ROWS_PER_SECOND
    return (
        isinstance(backbone, ScalableBackbone)
        and row_count > options.recipe.whole_rows
        and feature_count <= MAX_GLOBAL_CONTEXT_FEATURES
        and rows.n_classes <= options.recipe.classes.get_max_classes(backbone.limits.classes)
        and options.deadline.allows_duration(seconds)
    )
