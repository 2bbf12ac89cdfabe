"""Infer a schema from the stored rows. Every fit does this, so an update equals a fresh fit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data import exclusions
from tabgrow.data.column_types import (
    CategoryColumn,
    Column,
    ContinuousColumn,
    DateColumn,
    HashedCategoryColumn,
    IdColumn,
    IgnoredColumn,
    NumberColumn,
    Role,
    TextColumn,
)
from tabgrow.data.encoding import encode_columns
from tabgrow.data.frame import Frame
from tabgrow.data.ingestion import (
    change_role,
    find_tokens_used_as_categories,
    parse_columns,
    parse_text,
)
from tabgrow.data.parsing.dates import find_varying_parts
from tabgrow.data.parsing.strings import matches_pattern, normalize_strings, to_float_array
from tabgrow.data.roles import column_inference
from tabgrow.data.roles.identifiers import is_mostly_unique
from tabgrow.data.roles.schema_fitting import fit_schema
from tabgrow.data.roles.structure import infer_group_and_time
from tabgrow.data.schema import Features, Schema, resolve_role_overrides
from tabgrow.data.stored_column import REDACTED, StoredColumn
from tabgrow.data.targets import ClassificationTarget
from tabgrow.data.text.encoder import TextEncoder
from tabgrow.data.training_data import TrainingData
from tabgrow.utils.hashing import mix_bits

type Mask = NDArray[np.bool_]


class InferredSchema(NamedTuple):
    schema: Schema
    features: Features  # of the rows that it was inferred from
    data: TrainingData  # all rows, with IDs and texts hashed and PII erased


def infer_schema(
    data: TrainingData,
    names: Sequence[str],
    rows: Mask,
    y: NDArray[Any] | None,
    is_named: bool,
    inferable_roles: Collection[str] = (),
    keep_one: bool = False,
) -> InferredSchema:
    """Infer the roles of the columns `names` from `rows`.

    Text learns from the encoded labels `y` of those rows, if they are given. `inferable_roles`
    says which of "group" and "time" may be inferred. With `keep_one`, constant columns and counters
    are used if there is no other column.
    """
    weight = data.weight[rows]
    inferred = [_infer_column(data.columns[name], rows, weight, y) for name in names]
    columns = [column for column, _ in inferred]
    data = data.replace_columns(stored for _, stored in inferred)
    schema, features = _build_schema(columns, data, rows, y, is_named, keep_one)

    if is_named:
        schema, features, data = _assign_group_and_time(
            schema, features, data, rows, y, inferable_roles
        )
    return InferredSchema(schema, features, _apply_schema(data, schema))


def infer_frame_schema(
    frame: Frame,
    weight: NDArray[np.float64] | None = None,
    role_overrides: Mapping[str, Role] | None = None,
    column_indices: Mapping[str, int] | None = None,
    y: NDArray[Any] | None = None,
    inferable_roles: Collection[str] = (),
    keep_one: bool = True,
) -> InferredSchema:
    """Apply `infer_schema` to all rows of a frame, and by default to all its columns."""
    if column_indices is None:
        column_indices = {name: index for index, name in enumerate(frame.column_labels)}
    names = list(column_indices)
    no_labels = np.full(frame.n_rows, np.nan)
    weight = np.ones(frame.n_rows) if weight is None else weight
    overrides = resolve_role_overrides(role_overrides or {}, names)
    pairs = parse_columns(frame, column_indices, weight, overrides, {}, 0).values()
    target = ClassificationTarget(None, np.empty(0))
    data = TrainingData.from_columns((new for _, new in pairs), target, no_labels, weight)
    all_rows = np.ones(frame.n_rows, bool)
    return infer_schema(data, names, all_rows, y, bool(frame.names), inferable_roles, keep_one)


def _apply_schema(data: TrainingData, schema: Schema) -> TrainingData:
    """Hash the IDs, erase the PII, and record which columns may be written as yes and no."""
    changed = []
    erased = {}
    for column in schema.columns:
        stored = data.columns[column.name]
        if column.exclusion == exclusions.PII:
            erased[column.name] = exclusions.PII
        elif column.exclusion == exclusions.IDENTIFIER and stored.is_usable:
            changed.append(stored.to_hashed(IdColumn(column.name)))
        elif (
            isinstance(column, NumberColumn)
            and isinstance(stored.spec, NumberColumn)
            and column.is_binary != stored.spec.is_binary
        ):
            changed.append(replace(stored, spec=replace(stored.spec, is_binary=column.is_binary)))
    return data.replace_columns(changed).erase_columns(erased)


def _build_schema(
    columns: list[Column],
    data: TrainingData,
    rows: Mask,
    y: NDArray[Any] | None,
    is_named: bool,
    keep_one: bool,
) -> tuple[Schema, Features]:
    used_names = [column.name for column in columns if column.feature_count]
    subset = data.select_columns(used_names).take(rows)
    values = encode_columns(columns, subset)
    columns = _sort_hashed_categories(columns, values, subset.weight, y)
    return fit_schema(columns, values, subset.weight, is_named, keep_one)


def _assign_group_and_time(
    schema: Schema,
    features: Features,
    data: TrainingData,
    rows: Mask,
    y: NDArray[Any] | None,
    inferable_roles: Collection[str],
) -> InferredSchema:
    """Assign the roles "group" and "time" to the inferred columns, and exclude group aliases."""
    roles: dict[str, Role] = {}
    aliases: list[str] = []
    if inferable_roles:
        roles, aliases = infer_group_and_time(*schema.remove_text_features(features))
        roles = {name: role for name, role in roles.items() if role in inferable_roles}
    columns = {column.name: column for column in schema.columns}
    for name, role in roles.items():
        converted = change_role(data.columns[name], role)
        assert converted is not None
        inferred_spec = replace(converted.spec, user_specified=False)
        data = data.replace_columns([replace(converted, spec=inferred_spec)])
        if isinstance(column := columns[name], ContinuousColumn) and role == "time":
            columns[name] = replace(column, is_time=True)
        else:
            columns[name] = _infer_column(data.columns[name], rows, data.weight[rows], y)[0]
    # A numeric ID whose values repeat, and which is not the group, is a counter that restarts.
    counters = [
        name
        for name, column in columns.items()
        if data.columns[name].is_numeric_source
        and column.feature_count
        and not column.is_group_or_time
    ]
    columns |= {name: IgnoredColumn(name, exclusions.IDENTIFIER) for name in [*aliases, *counters]}
    if aliases or counters or "group" in roles.values():
        unscaled = [
            replace(column, knots=[]) if isinstance(column, ContinuousColumn) else column
            for column in columns.values()
        ]
        schema, features = _build_schema(unscaled, data, rows, y, is_named=True, keep_one=False)
    else:
        schema = replace(schema, columns=list(columns.values()))
    return InferredSchema(schema, features, data)


def _infer_column(
    stored: StoredColumn, rows: Mask, weight: NDArray[np.float64], y: NDArray[Any] | None
) -> tuple[Column, StoredColumn]:
    """Return the schema's column, and the stored one in the storage type that it needs."""
    name = stored.name
    spec = stored.spec
    if isinstance(spec, NumberColumn) and stored.raw is not None:
        stored = _reparse_long_integers(stored, spec)
        spec = stored.spec
    if not stored.is_usable:
        return IgnoredColumn(name, stored.exclusion or exclusions.EMPTY), stored
    if stored.is_declared_id:
        return IdColumn(name, user_specified=True), stored
    if isinstance(spec, CategoryColumn):
        return _infer_string_column(stored, spec, rows, weight, y)
    if isinstance(spec, ContinuousColumn):
        return _infer_continuous_column(stored, spec, rows)
    values = stored.get_values().filter(rows)
    count = len(values) - values.null_count
    if isinstance(spec, TextColumn):
        if not count:
            return IgnoredColumn(name, exclusions.EMPTY), stored
        return replace(spec, salt="", encoder=TextEncoder.fit(values, weight, y)), stored
    hashes = values.unique().drop_null()
    if isinstance(spec, IdColumn):
        if len(hashes) == count or is_mostly_unique(name, len(hashes), count):
            return IgnoredColumn(name, exclusions.IDENTIFIER), stored
        spec = HashedCategoryColumn(name, salt=spec.salt)
    if not count:
        return IgnoredColumn(name, exclusions.EMPTY), stored
    assert isinstance(spec, HashedCategoryColumn)
    return replace(spec, categories=hashes.to_pylist()), stored


def _reparse_long_integers(stored: StoredColumn, spec: NumberColumn) -> StoredColumn:
    """The offset that keeps long integers exact is one of their values, so it is refitted too."""
    if not spec.offset:
        has_long_integers = matches_pattern(stored.get_raw(), r"\d{16}").any()
        if not (spec.accepts_raw_numbers and has_long_integers):
            return stored
    role: Role | None = "number" if spec.user_specified else None
    parsed = parse_text(spec.name, stored.to_text(), role, "point")
    if parsed.values is None:
        return stored
    new_spec = parsed.spec
    if isinstance(new_spec, NumberColumn):
        new_spec = replace(new_spec, decimal_separator=spec.decimal_separator, is_time=spec.is_time)
    return replace(stored, spec=new_spec, values=parsed.values, raw=parsed.raw)


def _infer_continuous_column(
    stored: StoredColumn, spec: ContinuousColumn, rows: Mask
) -> tuple[Column, StoredColumn]:
    values = stored.get_values()
    if spec.missing_tokens or stored.raw is not None:
        tokens = stored.get_raw().filter(values.is_null()).unique().drop_null()
        spec = replace(spec, missing_tokens=sorted(set(normalize_strings(tokens).to_pylist())))
    if isinstance(spec, DateColumn):
        days = to_float_array(values.filter(rows).drop_null())
        if len(days):
            spec = replace(spec, parts=find_varying_parts(days))
    if spec is not stored.spec:
        stored = replace(stored, spec=spec)
    # `fit_schema` modifies the schema's column in place, so that one is a copy.
    column = replace(spec, is_binary=False) if isinstance(spec, NumberColumn) else replace(spec)
    return column, stored


def _infer_string_column(
    stored: StoredColumn,
    spec: CategoryColumn,
    rows: Mask,
    weight: NDArray[np.float64],
    y: NDArray[Any] | None,
) -> tuple[Column, StoredColumn]:
    name = stored.name
    if spec.is_ordered:
        stored = stored.redact_pii()
        return _add_raw_values(spec, stored), stored
    tokens = find_tokens_used_as_categories(stored.get_values().filter(rows))
    stored = stored.resolve_missing_tokens(tokens)
    values = stored.get_values().filter(rows)
    text = pc.if_else(pc.equal(values, REDACTED), None, values)
    if text.null_count == len(text):
        reason = exclusions.PII if values.null_count < len(values) else exclusions.EMPTY
        empty = replace(stored, spec=replace(spec, categories=[], missing_is_na=False))
        return IgnoredColumn(name, reason), empty.redact_pii()
    role: Role | None = "category" if spec.user_specified else None
    column = column_inference.infer_string_role(name, text, weight, role, y)
    if isinstance(column, TextColumn):
        return _infer_column(stored.to_bags(column), rows, weight, y)
    if isinstance(column, IgnoredColumn):
        return column, stored
    column = replace(column, user_specified=spec.user_specified)
    stored = replace(stored, spec=column.remove_text_features()).redact_pii()
    return _add_raw_values(column, stored), stored


def _add_raw_values(column: CategoryColumn, stored: StoredColumn) -> CategoryColumn:
    strings = {*stored.get_values().unique().to_pylist(), *stored.get_raw().unique().to_pylist()}
    return replace(column, raw_values=sorted(strings - {*column.categories, REDACTED, None}))


def _sort_hashed_categories(
    columns: list[Column],
    values: NDArray[np.float64],
    weight: NDArray[np.float64],
    y: NDArray[Any] | None,
) -> list[Column]:
    """Order each hashed column's categories by the values of their rows, and recode `values`.

    The model then depends neither on the random salt nor on the order of the rows or columns.
    """
    starts = np.cumsum([0, *(column.feature_count for column in columns)]).tolist()
    hashed_features = {
        start
        for start, column in zip(starts, columns, strict=False)
        if isinstance(column, HashedCategoryColumn)
    }
    if not hashed_features:
        return columns
    features = [feature for index, feature in enumerate(values.T) if index not in hashed_features]
    row_hashes = _hash_rows(features if y is None else [*features, y], len(values))
    result = list(columns)
    for index, column in enumerate(columns):
        if isinstance(column, HashedCategoryColumn):
            result[index] = _sort_categories(column, values[:, starts[index]], row_hashes, weight)
    return result


def _hash_rows(features: list[NDArray[Any]], row_count: int) -> NDArray[np.uint64]:
    """Return a hash (row,) of the float32 values that is invariant to the order of `features`."""
    hashes = np.zeros(row_count, np.uint64)
    for feature in features:
        with np.errstate(over="ignore"):  # adding zero turns -0.0 into 0.0
            rounded = np.nan_to_num(feature.astype(np.float32), nan=3e38) + np.float32(0)
        hashes += mix_bits(rounded.view(np.uint32).astype(np.uint64))
    return hashes


def _sort_categories(
    column: HashedCategoryColumn,
    feature: NDArray[np.float64],
    row_hashes: NDArray[np.uint64],
    weight: NDArray[np.float64],
) -> HashedCategoryColumn:
    """Sort the categories by their rows' hashes, then by weight. Recode `feature` in place."""
    category_count = len(column.categories)
    is_present = np.isfinite(feature)
    codes = feature[is_present].astype(np.int64)
    hashes = mix_bits(row_hashes[is_present])
    # Only unique rows count, so that a weight is equivalent to duplicate rows.
    unique_rows = np.unique(hashes + codes.astype(np.uint64), return_index=True)[1]
    category_hashes = np.zeros(category_count, np.uint64)
    np.add.at(category_hashes, codes[unique_rows], hashes[unique_rows])
    fractions = np.bincount(codes, weight[is_present], category_count) / weight.sum()
    order = np.lexsort([fractions.round(12), category_hashes])
    feature[is_present] = order.argsort()[codes]
    return replace(column, categories=[column.categories[code] for code in order])
