"""The sample of a model's training data with which a table is compared."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.data.column_types import Column
from tabgrow.data.schema import Schema
from tabgrow.training.model import Model

MAX_SAMPLE_ROWS = 10_000
MAX_SAMPLE_ELEMENTS = 2**22
MIN_ROW_LIMIT = 200  # an element limit never reduces a sample below this
MAX_OVERSAMPLING = 10  # sampled rows per unique training row


class ColumnReference(NamedTuple):
    """The training sample of one column.

    Only its first feature is compared: the number, the date, the level or the text length.
    """

    column: Column
    feature_slice: slice  # of the model's features
    features: NDArray[np.float32]  # (row, feature of this column)
    encoded_zero: float  # the first feature's value for the number 0
    scale: float  # of the first feature, in the column's original units

    @property
    def first_feature_index(self) -> int:
        return int(self.feature_slice.start)

    @property
    def values(self) -> NDArray[np.float32]:
        """The first feature, of shape (row,)."""
        return self.features[:, 0]

    @property
    def is_categorical(self) -> bool:
        return self.column.value_type == "category"


_cache: WeakKeyDictionary[Model, list[ColumnReference]] = WeakKeyDictionary()


def get_column_references(model: Model) -> list[ColumnReference]:
    """Return the reference of each used column. They are built once per model."""
    if model not in _cache:
        _cache[model] = _build_references(model)
    return _cache[model]


def _build_references(model: Model) -> list[ColumnReference]:
    assert model.ensemble is not None
    samples = [_sample_by_weight(model.ensemble.rows), *(stage.sample for stage in model.stages)]
    references: list[ColumnReference] = []
    offset = 0
    for schema, sample in zip(model.schemas, samples, strict=True):
        feature_count = len(schema.source_indices)
        if sample is not None:
            features = sample[:, offset : offset + feature_count].cpu().numpy()
            references.extend(_split_by_column(schema, features, offset))
        offset += feature_count
    return references


def _sample_by_weight(rows: Support) -> Tensor:
    """Return a shuffled systematic sample, in which duplicates have their original frequency."""
    unique_count, feature_count = rows.x.shape
    order = torch.randperm(unique_count, generator=Generator().manual_seed(0))
    cumulative_weights = rows.weight.cpu()[order].double().cumsum(0)
    total_weight = cumulative_weights[-1]
    original_count = round(float(total_weight / rows.weight.min()))
    row_limit = min(MAX_SAMPLE_ROWS, max(MIN_ROW_LIMIT, MAX_SAMPLE_ELEMENTS // feature_count))
    sample_size = min(original_count, MAX_OVERSAMPLING * unique_count, row_limit)
    midpoints = torch.randperm(sample_size, generator=Generator().manual_seed(0)) + 0.5
    indices = order[torch.searchsorted(cumulative_weights, midpoints / sample_size * total_weight)]
    return rows.x[indices.to(rows.x.device)]


def _split_by_column(
    schema: Schema, features: NDArray[np.float32], offset: int
) -> Iterator[ColumnReference]:
    """`features` are those of `schema`, and start at index `offset` of the model's features."""
    column_indices, starts = np.unique(schema.source_indices, return_index=True)
    for column_index, start in zip(column_indices, starts, strict=True):
        column = schema.columns[column_index]
        stop = start + column.feature_count
        yield ColumnReference(
            column=column,
            feature_slice=slice(offset + start, offset + stop),
            features=features[:, start:stop],
            encoded_zero=-schema.origins[start] / schema.scales[start],
            scale=schema.scales[start],
        )
