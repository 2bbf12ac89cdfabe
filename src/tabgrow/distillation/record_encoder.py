"""Encode a small batch value by value, as building Arrow arrays takes longer than predicting."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import narwhals as nw
import numpy as np

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.frame import to_strings
from tabgrow.data.schema import Features, Schema

MAX_ROWS = 8
MAX_CACHED_VALUES = 4096
MAX_RAW_MAGNITUDE = 1e300  # larger numbers, and infinities, go through the column's parser


class RecordEncoder:
    """A fast path for `Schema.encode`, for up to `MAX_ROWS` records or rows of a pandas frame."""

    def __init__(self, schema: Schema, resolver: ColumnResolver) -> None:
        self.schema = schema
        self.resolver = resolver
        ordered_columns = (schema.columns[index] for index in schema.order)
        self.columns = [column for column in ordered_columns if column.feature_count]
        self.accepts_raw_numbers = [column.accepts_raw_numbers for column in self.columns]
        # The columns of a `grow` may only be absent together, which the general path checks.
        self.required_names = {column.name for column in self.columns}
        self.allowed_names = {*resolver.names, *resolver.dropped, resolver.target_name}
        self._encode_cached_value = lru_cache(MAX_CACHED_VALUES, typed=True)(self._encode_value)

    def __reduce__(self) -> tuple[Any, ...]:
        """The cache cannot be pickled."""
        return RecordEncoder, (self.schema, self.resolver)

    def encode(self, table: Any) -> Features | None:
        """Return the features (row, feature), or None if `table` needs the general path."""
        rows = []
        for record in _extract_records(table):
            if (row := self._encode_record(record)) is None:
                return None
            rows.append(row)
        return self.schema.scale_features(np.array(rows, np.float64)) if rows else None

    def _encode_record(self, record: dict[str, Any]) -> list[float] | None:
        """Return the unscaled features, or None if a name or a value needs the general path."""
        if not self.required_names <= record.keys() <= self.allowed_names:
            return None
        row: list[float] = []
        for index, column in enumerate(self.columns):
            value = record[column.name]
            is_raw_number = self.accepts_raw_numbers[index] and type(value) in (float, int)
            if is_raw_number and not abs(value) > MAX_RAW_MAGNITUDE:  # `not >` includes NaN
                row.append(value)
                continue
            if not isinstance(value, Hashable) or isinstance(value, tuple):
                return None
            if isinstance(value, float) and np.isnan(value):
                value = None
            encode = self._encode_value if column.role == "text" else self._encode_cached_value
            row += encode(index, value)
        return row

    def _encode_value(self, column_index: int, value: object) -> list[float]:
        strings = to_strings([value], with_units=True)
        return self.columns[column_index].encode_strings(strings)[0].tolist()


def _extract_records(table: Any) -> Sequence[dict[str, Any]]:
    """Return the rows of `table`, or none if it is too long or of another type."""
    if type(table) is dict:
        return [table]
    if type(table) is list and len(table) <= MAX_ROWS:
        return table if all(type(row) is dict for row in table) else []
    if nw.dependencies.is_pandas_dataframe(table) and len(table) <= MAX_ROWS:
        names = table.columns.tolist()
        if len(set(names)) == len(names):
            return [dict(zip(names, row, strict=True)) for row in table.to_numpy(object)]
    return []
