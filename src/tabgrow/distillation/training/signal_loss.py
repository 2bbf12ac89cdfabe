"""Measure the signal in the levels, entities and terms that a compact model omits.

The teacher predicts training rows with and without those values. The student is not used: it can
memorize a training row by its other columns, which would hide the loss. The teacher memorizes too,
which would inflate the loss, so the effect of those values on other rows' labels bounds it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tabgrow.data.column_types import CategoricalColumn
from tabgrow.data.schema import Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.fidelity import Fidelity, compute_fidelity, format_column_loss
from tabgrow.distillation.training.ablation import Ablation, FeatureMask
from tabgrow.distillation.training.schema import MAX_LEVELS
from tabgrow.distillation.training.tasks import DistillationTask
from tabgrow.distillation.training.teacher import Teacher
from tabgrow.utils.diagnostics import emit_warning

MIN_MATERIAL_LOSS = 0.02  # fraction of the variance of the teacher's predictions


def measure_signal_loss(
    teacher: Teacher,
    schema: Schema,
    data: TrainingData,
    task: DistillationTask[Any],
    min_count: int,
    seed: int,
) -> Fidelity | None:
    """Return the teacher's fidelity to itself under `schema`, or None if the loss is immaterial."""
    originals = teacher.model.columns
    text_columns = [originals[column.name] for column in schema.columns if column.text_encoder]
    reduced_columns = [
        column
        for column in schema.columns
        if isinstance(column, CategoricalColumn)
        if isinstance(original := originals[column.name], CategoricalColumn)
        if column.categories != original.categories
    ]
    if not text_columns and not reduced_columns:
        return None
    ablation = Ablation(teacher, data, task, seed)
    term_masks = [ablation.mask_terms(column, min_count) for column in text_columns]
    level_masks = [ablation.mask_levels(column, ablation.row_indices) for column in reduced_columns]
    masks = term_masks + level_masks
    if ablation.compute_loss(ablation.predict_masked(masks)) < MIN_MATERIAL_LOSS:
        return None
    effects = [ablation.estimate_term_effect(mask) for mask in term_masks]
    effects += [ablation.estimate_level_effect(column) for column in reduced_columns]
    return _measure_bounded_loss(ablation, masks, effects)


def warn_of_signal_loss(column_loss: Mapping[str, float], min_count: int) -> None:
    remedy = "Use the full model"
    if min_count > 1:
        remedy += ", or pass a lower min_count (--min-count) to `compact` to store rarer values"
    emit_warning(
        f"The compact model loses signal in {format_column_loss(column_loss)}, as a percentage of "
        "the variance of the full model's predictions on training rows. It stores no level, entity "
        f"or word of fewer than min_count={min_count} rows, and at most {MAX_LEVELS:,} levels of "
        f"a column. {remedy}."
    )


def _measure_bounded_loss(
    ablation: Ablation, masks: Sequence[FeatureMask], effects: Sequence[float]
) -> Fidelity | None:
    """Bound the loss of each mask by its effect, which is the label variance that it removes."""
    significant_masks = []
    max_losses = defaultdict[str, float](float)
    for mask, effect in zip(masks, effects, strict=True):
        if effect:
            significant_masks.append(mask)
            max_losses[mask.column_name] += effect / ablation.total_variance
    masked_values = ablation.predict_masked(significant_masks)
    unbounded_loss = ablation.compute_loss(masked_values)
    total_loss = min(unbounded_loss, sum(max_losses.values()))
    if total_loss < MIN_MATERIAL_LOSS:
        return None
    # Shrink the change of the predictions so that its mean square equals the bounded loss.
    expected = ablation.unmasked_values
    actual = expected + (masked_values - expected) * np.sqrt(total_loss / unbounded_loss)
    fidelity = compute_fidelity(actual, expected, ablation.teacher.model.target, is_synthetic=False)
    return replace(fidelity, column_loss=_attribute_loss(ablation, significant_masks, max_losses))


def _attribute_loss(
    ablation: Ablation, masks: Sequence[FeatureMask], max_losses: Mapping[str, float]
) -> dict[str, float]:
    """Return the loss from masking each column alone, for the main columns, in descending order."""
    losses = {}
    for name, max_loss in max_losses.items():
        masked_values = ablation.predict_masked(mask for mask in masks if mask.column_name == name)
        losses[name] = min(1.0, max_loss, ablation.compute_loss(masked_values))
    # The total can be material although no single column's loss is.
    min_loss = min(MIN_MATERIAL_LOSS, max(losses.values()) / 2)
    ranked = sorted(losses.items(), key=lambda item: -item[1])
    return {name: loss for name, loss in ranked if loss >= min_loss}
