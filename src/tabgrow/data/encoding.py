"""Turn stored values into the features that `Schema.encode` gives for the original table."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.column_types import Column
from tabgrow.data.schema import Features, Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.utils.diagnostics import suppress_warnings


def encode_rows(schema: Schema, data: TrainingData) -> Features:
    columns = [schema.columns[index] for index in schema.order]
    return schema.scale_features(encode_columns(columns, data))


def encode_columns(columns: Sequence[Column], data: TrainingData) -> NDArray[np.float64]:
    """Return the unscaled features (row, feature) of `columns`, in that order."""
    feature_counts = [column.feature_count for column in columns]
    features = np.empty((len(data), sum(feature_counts)), order="F")
    start = 0
    with suppress_warnings():  # they were emitted when the values were parsed
        for column, count in zip(columns, feature_counts, strict=True):
            if count:
                features[:, start : start + count] = column.encode_stored(data[column.name])
                start += count
    return features
