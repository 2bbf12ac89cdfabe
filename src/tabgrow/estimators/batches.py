"""Validate the table and labels of a call on a fitted estimator, and convert them to a `Batch`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Generator

from tabgrow.adaptation.stage_rows import sample_row_indices
from tabgrow.data import labels
from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import Role
from tabgrow.data.frame import Frame, check_table_size, to_frame
from tabgrow.data.names import find_columns
from tabgrow.data.targets import Target
from tabgrow.training.batch import Batch
from tabgrow.training.model import Model


def read_partial_batch(
    resolver: ColumnResolver, X: Any, y: Any, restored_columns: Iterable[object] = ()
) -> Batch:
    """Return the known and new columns of `X`, in its order. No column is required.

    Columns that were dropped from the model are skipped, unless they are in `restored_columns`.
    """
    frame = _read_frame(X, y)
    restored = find_columns(resolver.dropped, [str(name) for name in restored_columns])
    dropped = [name for name in resolver.dropped if name not in restored]
    known, new = replace(resolver, required=(), dropped=dropped).resolve_columns(frame)
    column_indices = dict(sorted((known | new).items(), key=lambda item: item[1]))
    return Batch(frame, column_indices, _read_optional_labels(y, frame.n_rows))


def read_update_batch(
    model: Model,
    resolver: ColumnResolver,
    X: Any,
    y: Any,
    sample_weight: Any,
    roles: Mapping[str, Role],
) -> Batch:
    """Return the batch for `update`. Giving a role to a dropped column restores that column."""
    batch = read_partial_batch(resolver, X, y, restored_columns=roles)
    labels.check_index_alignment(batch.frame, sample_weight, "sample_weight")
    weight = None
    if sample_weight is not None:
        weight = labels.validate_weights(sample_weight, batch.frame.n_rows)
    column_indices = {
        name: index
        for name, index in batch.column_indices.items()
        if name != model.target.name or name in model.columns
    }
    return batch._replace(column_indices=column_indices, weight=weight, role_overrides=roles)


def read_growth_batch(
    target: Target, resolver: ColumnResolver, X: Any, y: Any, roles: Mapping[str, Role], seed: int
) -> Batch:
    """Return the batch for `grow`, which has a sample of the rows if `X` is large."""
    frame = _read_frame(X, y)
    batch_labels = _read_optional_labels(y, frame.n_rows)
    encoded_labels = target.encode(batch_labels)
    known, new = replace(resolver, target_name=target.name).resolve_columns(frame)
    label_name = labels.get_target_name(y)
    column_indices = known | {name: index for name, index in new.items() if name != label_name}

    row_indices = np.sort(sample_row_indices(encoded_labels, Generator().manual_seed(seed)))
    if len(row_indices) < frame.n_rows:
        frame = frame.take(row_indices)
    return Batch(frame, column_indices, batch_labels[row_indices], role_overrides=roles)


def fill_target_name(model: Model, y: Any) -> Model:
    """Return `model` with the name of `y` as its target's name, unless that has one."""
    name = model.target.name or labels.get_target_name(y)
    # `replace` discards cached properties, so pass on the data that may have been deserialized.
    return replace(model, target=replace(model.target, name=name), stored_data=model.data)


def _read_frame(X: Any, y: Any) -> Frame:
    frame = to_frame(X)
    check_table_size(frame.n_rows, frame.n_columns)
    labels.check_index_alignment(frame, y)
    return frame


def _read_optional_labels(y: Any, row_count: int) -> NDArray[Any]:
    return np.full(row_count, np.nan) if y is None else labels.validate_labels(y, row_count)
