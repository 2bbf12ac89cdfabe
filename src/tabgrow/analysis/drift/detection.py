"""Find the shifted columns of a table, and rank them by their effect on the predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.analysis.drift.column_shift import describe_shift, is_severely_shifted, undo_shift
from tabgrow.analysis.drift.reference import MIN_ROW_LIMIT, ColumnReference, get_column_references
from tabgrow.analysis.drift.result import ColumnShift, DriftReport
from tabgrow.analysis.tasks.factory import make_task_analysis, score_model
from tabgrow.data.frame import Frame
from tabgrow.ensemble.importance import select_important_columns
from tabgrow.training.model import Model
from tabgrow.utils.diagnostics import emit_warning, suppress_warnings

# For `detect_drift`.
MAX_COMPARED_ROWS = 20_000
MAX_COMPARED_ELEMENTS = 2**23
MAX_PREDICTED_ROWS = 1000
MAX_SCORED_ROWS = 5000
EFFECT_ROW_BUDGET = 4000  # predicted rows, over all shifted columns
MIN_ALERT_EFFECT = 0.05

# For `warn_of_severe_drift`.
MIN_WARNING_ROWS = 30
MAX_WARNING_COLUMNS = 500
WARNING_SAMPLE_ROWS = 300
WARNING_EFFECT_ROWS_PER_COLUMN = 64
MIN_WARNING_EFFECT = 0.2

# The number of rows on which one column's effect is measured.
MIN_EFFECT_ROWS = 24
MAX_EFFECT_ROWS = 400


def detect_drift(
    model: Model, frame: Frame, column_indices: Mapping[str, int], labels: NDArray[Any]
) -> DriftReport:
    """Compare a sample of `frame` with the training rows. Any of `labels` may be missing."""
    assert model.ensemble is not None
    errors = _find_unparsable_columns(model, frame, column_indices)
    errors |= {name: "is missing" for name in model.required_columns if name not in column_indices}
    valid_columns = {name: index for name, index in column_indices.items() if name not in errors}
    y = model.target.to_numeric(labels)

    order = np.random.default_rng(0).permutation(frame.n_rows)
    row_limit = max(MIN_ROW_LIMIT, MAX_COMPARED_ELEMENTS // len(model.feature_columns))
    x = model.encode_frame(frame.take(order[: min(MAX_COMPARED_ROWS, row_limit)]), valid_columns)
    shifts = [ColumnShift(name, error, None, True) for name, error in errors.items()]
    shifts += _find_shifts(model, x, valid_columns)

    analysis = make_task_analysis(model.target)
    label_means = analysis.compute_label_mean(model.ensemble.rows)
    prediction_means = model.predict(x[:MAX_PREDICTED_ROWS]).expected_value.mean(0).tolist()
    scored_indices = order[~np.isnan(y[order])][:MAX_SCORED_ROWS]
    scores = {}
    if len(scored_indices) > 1:
        x_scored = model.encode_frame(frame.take(scored_indices), valid_columns)
        scores = score_model(model, x_scored, y[scored_indices])
    return DriftReport(
        n_rows=frame.n_rows,
        shifts=shifts,
        expected=dict(zip(analysis.output_names, label_means, strict=True)),
        predicted=dict(zip(analysis.output_names, prediction_means, strict=True)),
        scores=scores,
    )


def warn_of_severe_drift(model: Model, x: Tensor, column_indices: Mapping[str, int]) -> None:
    """Warn of the severely shifted column of `x` that affects the predictions most, if any does.

    `predict` calls this, so it makes predictions only after it has found such a shift.
    """
    if (
        len(x) < MIN_WARNING_ROWS
        or len(column_indices) > MAX_WARNING_COLUMNS
        or model.ensemble is None
    ):
        return
    x = x[:: max(1, len(x) // WARNING_SAMPLE_ROWS)]
    features = x.cpu().numpy()
    base_feature_count = len(model.schema.source_indices)
    shifted = []
    for reference in get_column_references(model):
        if reference.column.name not in column_indices:
            continue
        values = features[:, reference.first_feature_index]
        is_optional = reference.first_feature_index >= base_feature_count  # `grow` added it
        if not (is_optional and np.isnan(values).all()) and is_severely_shifted(reference, values):
            shifted.append(reference)

    effects = _measure_effects(model, x, shifted, WARNING_EFFECT_ROWS_PER_COLUMN * len(shifted))
    if effects and max(effects) >= MIN_WARNING_EFFECT:
        reference = shifted[int(np.argmax(effects))]
        change = describe_shift(reference, features[:, reference.first_feature_index])
        emit_warning(
            f"Column {reference.column.name!r} {change or 'is out of distribution'}, which affects "
            "the predictions. Use `check` to compare the table with the training rows."
        )


def _find_unparsable_columns(
    model: Model, frame: Frame, column_indices: Mapping[str, int]
) -> dict[str, str]:
    """Return the error for each column in which `predict` would reject a value of any row."""
    errors = {}
    for name, column in model.columns.items():
        index = column_indices.get(name)
        if index is None or not column.feature_count or column.role == "text" or column.is_hashed:
            continue
        if column.accepts_raw_numbers and frame.is_numeric[index]:
            continue
        value_format = frame.formats.get(frame.column_labels[index])
        try:
            with suppress_warnings():
                column.encode_strings(frame.get_strings(index).unique(), value_format)
        except ValueError as error:
            errors[name] = f"cannot be parsed: {str(error).rstrip('.')}"
    return errors


def _find_shifts(model: Model, x: Tensor, column_indices: Mapping[str, int]) -> list[ColumnShift]:
    """Return the significant shifts of the given columns, by descending effect."""
    features = x.cpu().numpy()
    shifted = []
    changes = []
    for reference in get_column_references(model):
        if reference.column.name not in column_indices:
            continue
        if change := describe_shift(reference, features[:, reference.first_feature_index]):
            shifted.append(reference)
            changes.append(change)
    effects = _measure_effects(model, x, shifted, EFFECT_ROW_BUDGET)
    shifts = [
        ColumnShift(reference.column.name, change, effect, effect >= MIN_ALERT_EFFECT)
        for reference, change, effect in zip(shifted, changes, effects, strict=True)
    ]
    return sorted(shifts, key=lambda shift: -(shift.effect or 0))


def _measure_effects(
    model: Model, x: Tensor, references: Sequence[ColumnReference], row_budget: int
) -> list[float]:
    """Return each column's `ColumnShift.effect`, or 0 if `select_important_columns` omits it."""
    if not references:
        return []

    def predict_expected_value(rows: Tensor) -> Tensor:
        return model.predict(rows).expected_value

    reference_indices = x.new_full(x.shape[1:], -1, dtype=torch.long)  # of each feature
    unshifted = x.clone()
    for index, reference in enumerate(references):
        features = reference.feature_slice
        reference_indices[features] = index
        unshifted[:, features] = x.new_tensor(undo_shift(reference, x[:, features].cpu().numpy()))
    selected = select_important_columns(predict_expected_value, unshifted, reference_indices)

    row_count = max(MIN_EFFECT_ROWS, min(MAX_EFFECT_ROWS, row_budget // (len(selected) + 1)))
    baseline = predict_expected_value(unshifted[:row_count])
    deviation = float((baseline - baseline.mean(0)).abs().sum(1).mean()) + 1e-12
    effects = [0.0] * len(references)
    # Each shift is applied alone to the unshifted rows, so that one cannot mask another.
    for index in selected.tolist():
        rows = torch.where(reference_indices == index, x[:row_count], unshifted[:row_count])
        change = predict_expected_value(rows) - baseline
        effects[index] = float(change.abs().sum(1).mean()) / deviation
    return effects
