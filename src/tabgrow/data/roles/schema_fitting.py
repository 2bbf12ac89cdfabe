"""Fit a schema to unscaled features: exclude uninformative columns, scale, and sort the rest."""

import numpy as np
from numpy.typing import NDArray

from tabgrow.data import exclusions
from tabgrow.data.column_types import Column, ContinuousColumn, NumberColumn
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.pii import is_numeric_pii_column
from tabgrow.data.roles.identifiers import is_row_number
from tabgrow.data.scaling import apply_knots, compute_sort_keys, fit_knots, fit_origins_and_scales
from tabgrow.data.schema import Features, Schema


def fit_schema(
    columns: list[Column],
    values: NDArray[np.float64],
    weight: NDArray[np.float64],
    is_named: bool,
    keep_one: bool,
) -> tuple[Schema, Features]:
    """Return the schema and the features of `columns`, whose unscaled features are `values`.

    This overwrites `values`, and sets `is_binary` and `knots` of `columns` in place. With
    `keep_one`, constant columns and counters are used if there is no other column.
    """
    schema = Schema(columns, [], [], list(range(len(columns))))
    reasons = _find_constant_columns(schema, values)
    reasons |= _inspect_integer_columns(schema, values, is_named)
    if keep_one and len(reasons) == len(schema.used_names):
        reasons = {index: reason for index, reason in reasons.items() if reason == exclusions.PII}
    _fit_scaling(schema, values)
    schema, x = schema.exclude_columns(reasons, schema.scale_features(values))
    return _sort_features(schema, x, weight)


def _find_constant_columns(
    schema: Schema, values: NDArray[np.float64]
) -> dict[int, ExclusionReason]:
    """Return the empty and the constant columns, by index.

    A column with one value and missing values is not constant, as missingness can be informative.
    """
    feature_masks = {
        exclusions.EMPTY: np.isnan(values).all(0),
        exclusions.CONSTANT: (values == values[0]).all(0),
    }
    reasons: dict[int, ExclusionReason] = {}
    for reason, mask in feature_masks.items():
        indices = np.setdiff1d(schema.source_indices[mask], schema.source_indices[~mask])
        reasons |= dict.fromkeys(indices.tolist(), reason)
    return reasons


def _inspect_integer_columns(
    schema: Schema, values: NDArray[np.float64], is_named: bool
) -> dict[int, ExclusionReason]:
    """Mark the binary columns, and return the integer columns that are IDs or PII, by index."""
    is_missing = np.isnan(values)
    is_integer = ((values == np.floor(values)) | is_missing).all(0)
    is_binary = ((values == 0) | (values == 1) | is_missing).all(0)
    reasons = {}
    for feature_index in np.flatnonzero(is_integer).tolist():
        column = schema.get_source_column(feature_index)
        if not isinstance(column, NumberColumn):
            continue
        if is_binary[feature_index]:
            column.is_binary = column.accepts_raw_numbers
        elif reason := _find_integer_exclusion(column, values[:, feature_index], is_named):
            reasons[int(schema.source_indices[feature_index])] = reason
    return reasons


def _find_integer_exclusion(
    column: NumberColumn, values: NDArray[np.float64], is_named: bool
) -> ExclusionReason | None:
    is_unitless = not column.currency and (column.accepts_raw_numbers or column.offset)
    if column.user_specified or not is_unitless:
        return None
    values = values[np.isfinite(values)]
    if is_numeric_pii_column(column.name, values):
        return exclusions.PII
    return exclusions.IDENTIFIER if is_named and is_row_number(column.name, values) else None


def _fit_scaling(schema: Schema, values: NDArray[np.float64]) -> None:
    """Set the origins, scales and knots of the numbers and dates in `schema`."""
    is_continuous = np.array([isinstance(c, ContinuousColumn) for c in schema.columns], bool)
    indices = np.flatnonzero(is_continuous[schema.source_indices])
    origins = np.zeros(len(schema.source_indices))
    scales = np.ones(len(schema.source_indices))
    origins[indices], scales[indices], loses_precision = fit_origins_and_scales(values[:, indices])

    # Knots apply only to a column's first feature.
    for index in set(indices[loses_precision].tolist()) & set(schema.feature_starts.values()):
        if knots := fit_knots(values[:, index]):
            column = schema.get_source_column(index)
            assert isinstance(column, ContinuousColumn)
            column.knots = knots
            refitted = fit_origins_and_scales(apply_knots(values[:, [index]], knots))
            origins[index] = refitted.origins[0]
            scales[index] = refitted.scales[0]
    schema.origins = origins.tolist()
    schema.scales = scales.tolist()


def _sort_features(
    schema: Schema, x: Features, weight: NDArray[np.float64]
) -> tuple[Schema, Features]:
    """Order the columns by their values, so that the user's column order cannot affect a model."""
    keys = compute_sort_keys(x, weight).tolist()
    starts = schema.feature_starts
    order = sorted(starts, key=lambda index: (keys[starts[index]], schema.columns[index].name))
    return schema.reorder_features(order, x)
