"""`update`: take more rows, labels, classes and columns, or fewer columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.data import exclusions
from tabgrow.data.deduplication.keys import list_key_columns
from tabgrow.data.editing import find_useful_rows, read_batch, upsert_rows
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.leakage import find_leaking_columns
from tabgrow.data.names import format_names
from tabgrow.data.roles.schema_inference import infer_schema
from tabgrow.data.schema import resolve_role_overrides
from tabgrow.data.targets import ClassificationTarget, Target
from tabgrow.data.training_data import TrainingData
from tabgrow.training.batch import MAX_SCORED_ROWS, Batch, remove_biased_labels
from tabgrow.training.config import FitConfig
from tabgrow.training.fit import fit_model
from tabgrow.training.model import Model
from tabgrow.training.roles import apply_roles
from tabgrow.utils.diagnostics import emit_warning

# A grown column joins the base model once this fraction and number of labelled rows have it.
PROMOTION_THRESHOLDS = ((0.9, 0), (0.5, 200), (0.25, 2000))

type Scorer = Callable[[Model, Tensor, NDArray[np.float64]], dict[str, float]]


def update_model(model: Model, batch: Batch, config: FitConfig, score: Scorer) -> Model:
    """`score` takes a model, features and labels, and returns metrics by name."""
    batch_columns = batch.column_indices
    overrides = resolve_role_overrides(batch.role_overrides, list(batch_columns))
    data = apply_roles(model.data, overrides, protected=model.schema.used_names)
    key_columns = list_key_columns(data)
    if not any(name in batch_columns for name in [*model.schema.used_names, *key_columns]):
        raise ValueError(
            "The table has none of the model's columns, such as "
            f"{format_names(model.schema.used_names, 3)}. "
            "If they have new names, call `rename` first."
        )
    data, y = _read_labels(model, replace(data, target=model.target), batch)

    usable = {name for name, column in data.columns.items() if column.is_usable}
    data, rows = read_batch(data, batch.frame, batch_columns, y, batch.weight, overrides)
    last_stage = max(1, *(column.stage for column in data.columns.values()))
    data = _assign_columns(data, rows, usable, last_stage)
    rows = replace(rows, row_stage=np.full(len(rows), last_stage))
    upsert = upsert_rows(data, rows, batch.equal_rows)
    if upsert.change.relabelled and not key_columns and batch.equal_rows == "auto":
        _check_no_ignored_period(data, batch)
    data, absent = _mark_absent_columns(model, upsert.data, batch, usable, key_columns)
    data = _promote_columns(data, batch_columns, config.has_feature_names)
    data = data.take(find_useful_rows(data))

    if absent:
        emit_warning(
            f"The table is missing {format_names(absent)}, so the new model does not use that. The "
            "stored values are kept for a later update. To keep using a column, add it empty."
        )
    still_dropped = [name for name in model.dropped_columns if name not in batch_columns]
    result = replace(model, dropped_columns=still_dropped)
    if upsert.is_changed or overrides or not _is_current(model, data, config):
        result = fit_model(data, config, previous=result)
    previously_used = set(model.schema.used_names)
    change = replace(
        upsert.change,
        new_classes=_list_new_classes(model.target, data.target),
        new_columns=[name for name in batch_columns if name not in model.data.columns],
        ordinary=[name for name in result.schema.used_names if name not in previously_used],
        absent=absent,
        old_scores=_score_new_labels(model, batch, upsert.has_new_label, score),
    )
    return replace(result, change=change)


def _read_labels(
    model: Model, data: TrainingData, batch: Batch
) -> tuple[TrainingData, NDArray[np.float64]]:
    """Return `data` with any new classes, and the batch's labels as numbers or NaN."""
    labels = batch.labels
    if batch.weight is not None and not batch.weight.all():
        labels = np.where(batch.weight > 0, labels.astype(object), np.nan)
    data = _add_classes(data, labels)
    y = data.target.to_numeric(labels)

    def predict_proba(row_indices: NDArray[np.int64]) -> Tensor:
        return model.predict(batch.encode_rows(model, row_indices)).expected_value

    if np.isnan(y).any() and 0 < data.target.n_classes == model.target.n_classes:
        y = remove_biased_labels(y, predict_proba)
    return data, y


def _mark_absent_columns(
    model: Model, data: TrainingData, batch: Batch, usable: set[str], key_columns: Sequence[str]
) -> tuple[TrainingData, list[str]]:
    """Exclude the base columns that the batch does not have. Also return those that were used."""
    if batch.column_indices.keys() - key_columns:
        absent = {n for n in usable - batch.column_indices.keys() if _is_base_feature(data, n)}
        marked = (replace(data.columns[name], exclusion=exclusions.ABSENT) for name in absent)
        return data.replace_columns(marked), [n for n in model.schema.used_names if n in absent]
    # A table of keys alone changes labels or weights, and implies nothing about other columns.
    if (added_count := len(data) - len(model.data)) > 0:
        raise ValueError(
            f"The table has only {format_names(key_columns)}, and {added_count:,} of its rows "
            "are not in the model. Add their other columns."
        )
    return data, []


def _add_classes(data: TrainingData, labels: NDArray[Any]) -> TrainingData:
    previous = data.target
    if not isinstance(previous, ClassificationTarget) or not previous.find_unknown_labels(labels):
        return data
    target = previous.add_classes(labels)
    indices = np.append(target.encode(previous.classes), np.nan)
    return replace(data, target=target, y=indices[np.nan_to_num(data.y, nan=-1).astype(int)])


def _check_no_ignored_period(data: TrainingData, batch: Batch) -> None:
    """An ignored column is not stored, so it cannot show that a batch is a later snapshot."""
    for name, index in batch.column_indices.items():
        column, frame = data.columns[name], batch.frame
        is_ignored = column.values is None and column.exclusion == exclusions.USER_REQUEST
        if is_ignored and frame.n_rows > 1 and len(frame.get_strings(index).unique()) == 1:
            raise ValueError(
                f"Rows equal the model's except for their labels, and the ignored column {name!r} "
                'may distinguish them. Pass equal_rows="new" to keep both, or equal_rows="same" '
                "to replace the labels (--equal-rows)."
            )


def _list_new_classes(previous: Target, current: Target) -> list[str]:
    if isinstance(previous, ClassificationTarget) and isinstance(current, ClassificationTarget):
        return [str(label) for label in previous.find_unknown_labels(current.classes)]
    return []


def _assign_columns(
    data: TrainingData, batch: TrainingData, usable: set[str], last_stage: int
) -> TrainingData:
    """A column that is new, or returns, starts as a grown column. An ID needs no promotion."""
    changed = []
    for name in batch.columns.keys() - usable:
        column = data.columns[name]
        exclusion = None if column.exclusion == exclusions.ABSENT else column.exclusion
        if column.values is not None and not exclusion:
            stage = 0 if column.spec.role == "id" else last_stage
            changed.append(replace(column, exclusion=None, stage=stage))
    return data.replace_columns(changed)


def _is_base_feature(data: TrainingData, name: str) -> bool:
    column = data.columns[name]
    return not column.stage and column.is_usable and column.spec.role != "id"


def _promote_columns(
    data: TrainingData, batch_columns: Mapping[str, int], has_feature_names: bool
) -> TrainingData:
    """Move the grown columns that enough labelled rows have to the base model, unless they leak.

    A constant base column that varies only in unlabelled rows moves the other way.
    """
    is_labelled, promoted, demoted = data.is_labelled, [], []
    labelled_count = int(is_labelled.sum())
    min_count = min(max(f * labelled_count, count) for f, count in PROMOTION_THRESHOLDS)
    for name in batch_columns:
        column = data.columns[name]
        if column.is_usable and not column.stage and not is_labelled.all():
            demoted += [name] if _is_constant_where(data, name, is_labelled) else []
        elif column.is_usable and column.stage:
            count = (data.has_value([name]) & is_labelled).sum()
            promoted += [name] if column.spec.is_group_or_time or count >= min_count else []
    leaks: dict[str, ExclusionReason] = {}
    if unchecked := [name for name in promoted if not data.columns[name].spec.user_specified]:
        rows = is_labelled & data.has_value(unchecked)
        schema, x, _ = infer_schema(data, unchecked, rows, None, has_feature_names)
        leaking = find_leaking_columns(schema, x, data.y[rows], data.target.regression)
        leaks = dict.fromkeys(leaking, exclusions.TARGET_LEAKAGE)
    return data.move_columns(promoted, 0).move_columns(demoted, 1).erase_columns(leaks)


def _is_constant_where(data: TrainingData, name: str, rows: NDArray[np.bool_]) -> bool:
    """Return whether a column of numbers or levels is constant in `rows`, but not in all rows."""
    if data.columns[name].spec.role == "text":
        return False
    return len(data[name].filter(rows).unique()) == 1 < len(data[name].unique().drop_null())


def _is_current(model: Model, data: TrainingData, config: FitConfig) -> bool:
    """Return whether `model` is what a fit to the same rows in `data` would give."""

    def describe_columns(table: TrainingData) -> list[tuple[object, ...]]:
        return [
            (name, column.stage, column.exclusion, column.spec.ordered_categories)
            for name, column in table.columns.items()
        ]

    assert model.ensemble is not None
    return (
        data.is_base_current
        and config.options.recipe == model.ensemble.recipe
        and describe_columns(data) == describe_columns(model.data)
    )


def _score_new_labels(
    model: Model, batch: Batch, is_new: NDArray[np.bool_], score: Scorer
) -> dict[str, float]:
    y = np.full(len(is_new), np.nan)
    y[is_new] = model.target.to_numeric(batch.labels[is_new])
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(y)))[:MAX_SCORED_ROWS]
    return score(model, batch.encode_rows(model, rows), y[rows]) if len(rows) > 1 else {}
