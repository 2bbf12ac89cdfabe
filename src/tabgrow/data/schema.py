"""The fitted columns of a table, which encode any later table as the same features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.column_types import (
    CategoricalColumn,
    Column,
    ContinuousColumn,
    IgnoredColumn,
    Role,
)
from tabgrow.data.column_types.serialization import deserialize_column, serialize_column
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.frame import Frame
from tabgrow.data.names import format_names, require_columns
from tabgrow.data.scaling import apply_knots, scale_to_float32

type Features = NDArray[np.float32]  # (row, feature)


@dataclass
class Schema:
    """Each feature is `(value - origin) / scale`, which keeps its precision in float32."""

    columns: list[Column]  # in the user's order
    origins: list[float]  # (feature,)
    scales: list[float]  # (feature,)
    order: list[int]  # indices into `columns`, in the order of their features

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def used_names(self) -> list[str]:
        return [column.name for column in self.columns if column.feature_count]

    @property
    def exclusions(self) -> dict[str, ExclusionReason]:
        return {column.name: column.exclusion for column in self.columns if column.exclusion}

    @property
    def exclusion_descriptions(self) -> dict[str, str]:
        return {name: reason.description for name, reason in self.exclusions.items()}

    @cached_property
    def source_indices(self) -> NDArray[np.int64]:
        """The index (feature,) of the column that each feature comes from. It is not sorted."""
        feature_counts = [self.columns[index].feature_count for index in self.order]
        return np.repeat(np.array(self.order, dtype=np.int64), feature_counts)

    @cached_property
    def feature_starts(self) -> dict[int, int]:
        """The index of each used column's first feature, by column index."""
        column_indices, starts = np.unique(self.source_indices, return_index=True)
        return dict(zip(column_indices.tolist(), starts.tolist(), strict=True))

    @property
    def categorical(self) -> NDArray[np.bool_]:
        """A mask (feature,) of the codes of unordered categories."""
        is_nominal = [
            isinstance(column, CategoricalColumn) and column.ordered_categories is None
            for column in self.columns
        ]
        # Any further features of a categorical column are text features.
        return np.array(is_nominal, bool)[self.source_indices] & self._is_first_feature

    @property
    def _is_first_feature(self) -> NDArray[np.bool_]:
        return np.diff(self.source_indices, prepend=-1) != 0

    def get_source_column(self, feature_index: int) -> Column:
        column_index: int = self.source_indices[feature_index]
        return self.columns[column_index]

    def count_categories(self, feature_index: int) -> int:
        """Return the number of categories of the categorical feature at `feature_index`."""
        column = self.get_source_column(feature_index)
        assert isinstance(column, CategoricalColumn)
        return len(column.categories)

    def find_role_feature(self, role: str) -> int | None:
        """Return the index of the first feature of the column with the role "group" or "time".

        The first feature of a date is its number of days.
        """
        starts = self.feature_starts.items()
        return next((start for index, start in starts if self.columns[index].role == role), None)

    def encode(self, frame: Frame, column_indices: Mapping[str, int]) -> Features:
        """Return the features of `frame`, whose columns are located by `column_indices`.

        Missing values and absent columns are NaN. No row affects the features of another.
        """
        frame_indices = np.array(
            [column_indices.get(c.name, -1) if c.feature_count else -1 for c in self.columns], int
        )
        is_present = frame_indices >= 0
        accepts_numbers = np.array([column.accepts_raw_numbers for column in self.columns], bool)
        is_numeric = accepts_numbers & is_present & frame.is_numeric[frame_indices]
        # Column-major, as it is written by column.
        values = np.full((frame.n_rows, len(self.source_indices)), np.nan, order="F")

        # Numeric columns are copied in bulk, which matters for wide tables.
        is_numeric_feature = is_numeric[self.source_indices]
        numeric_indices = frame_indices[self.source_indices[is_numeric_feature]]
        values[:, is_numeric_feature] = frame.get_numbers(numeric_indices.tolist())

        for index in np.flatnonzero(is_present & ~is_numeric).tolist():
            column = self.columns[index]
            frame_index = int(frame_indices[index])
            value_format = frame.formats.get(frame.column_labels[frame_index])
            features = column.encode_strings(frame.get_strings(frame_index), value_format)
            start = self.feature_starts[index]
            values[:, start : start + column.feature_count] = features
        return self.scale_features(values)

    def scale_features(self, values: NDArray[np.float64]) -> Features:
        """Return the unscaled `values` (row, feature) as features. This overwrites `values`."""
        for index, start in self.feature_starts.items():
            column = self.columns[index]
            if isinstance(column, ContinuousColumn) and column.knots:
                values[:, start] = apply_knots(values[:, start], column.knots)
        return scale_to_float32(values, self.origins, self.scales)

    def exclude_columns(
        self, reasons: Mapping[int, ExclusionReason], x: Features
    ) -> tuple[Schema, Features]:
        """Return the schema and `x` with nothing but the names of the columns in `reasons`.

        The keys of `reasons` are column indices.
        """
        if not reasons:
            return self, x
        columns = [
            IgnoredColumn(column.name, reasons[index]) if index in reasons else column
            for index, column in enumerate(self.columns)
        ]
        feature_indices = np.flatnonzero(~np.isin(self.source_indices, list(reasons)))
        return replace(self, columns=columns)._select_features(feature_indices, x)

    def remove_text_features(self, x: Features) -> tuple[Schema, Features]:
        """Return the schema and `x` with only the length of a text and the code of a category."""
        has_encoder = np.array([bool(column.text_encoder) for column in self.columns], bool)
        if not has_encoder.any():
            return self, x
        columns = [column.remove_text_features() for column in self.columns]
        is_retained = ~has_encoder[self.source_indices] | self._is_first_feature
        return replace(self, columns=columns)._select_features(np.flatnonzero(is_retained), x)

    def reorder_features(self, order: list[int], x: Features) -> tuple[Schema, Features]:
        """Return the schema and `x` with the features of the used columns in `order`."""
        feature_indices = [
            self.feature_starts[index] + offset
            for index in order
            for offset in range(self.columns[index].feature_count)
        ]
        return replace(self, order=order)._select_features(np.array(feature_indices, np.int64), x)

    def reindex_columns(self, names: list[str], reasons: Mapping[str, ExclusionReason]) -> Schema:
        """Return a schema with the same features for a table with the columns `names`.

        The columns in `reasons` are ignored. This schema must have all the others.
        """
        columns = {column.name: column for column in self.columns}
        columns |= {name: IgnoredColumn(name, reason) for name, reason in reasons.items()}
        new_indices = {name: index for index, name in enumerate(names)}
        ordered_columns = (self.columns[index] for index in self.order)
        order = [new_indices[column.name] for column in ordered_columns if column.feature_count]
        return replace(self, columns=[columns[name] for name in names], order=order)

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [serialize_column(column) for column in self.columns],
            "order": self.order,
            "origins": self.origins,
            "units": self.scales,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Schema:
        columns = [deserialize_column(column) for column in stored["columns"]]
        return cls(columns, stored["origins"], stored["units"], stored["order"])

    def _select_features(self, indices: NDArray[np.int64], x: Features) -> tuple[Schema, Features]:
        origins = np.array(self.origins)[indices].tolist()
        scales = np.array(self.scales)[indices].tolist()
        return replace(self, origins=origins, scales=scales), x.take(indices, 1)


def resolve_role_overrides(overrides: Mapping[str, Role], names: list[str]) -> dict[str, Role]:
    """Validate the user's `roles`, and return them by the column names in `names`."""
    for name, role in overrides.items():
        if role not in get_args(Role):
            raise ValueError(
                f"The role of column {name!r} must be one of {list(get_args(Role))}, not {role!r}."
            )
    for unique_role in ("id", "group", "time"):
        columns = [str(name) for name, role in overrides.items() if role == unique_role]
        if len(columns) > 1:
            raise ValueError(
                f"Only one column can have the role {unique_role!r}, not {format_names(columns)}."
            )
    indices = require_columns([str(name) for name in overrides], names)
    return {names[index]: role for index, role in zip(indices, overrides.values(), strict=True)}
