"""Generate synthetic rows that resemble the training rows, and the queries that may follow."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.data.column_types import Column
from tabgrow.data.encoding import encode_rows
from tabgrow.data.parsing.strings import to_float_array
from tabgrow.data.schema import Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.input_encoding import Indices
from tabgrow.distillation.student import DEFAULT_MIN_COUNT
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.training.model import Model

type Doubles = NDArray[np.float64]
type Mask = NDArray[np.bool_]

NEIGHBOR_COUNT = 12
MAX_NEIGHBOR_CANDIDATES = 12_000
MAX_DISTANCE_FEATURES = 200
DISTANCE_BLOCK_ROWS = 256

MAX_NEIGHBOR_SWAP_RATE = 0.4  # of a row's values; each row has a uniform rate up to this one
RANDOM_SWAP_RATE = 0.02
INTERPOLATION_RANGE = (-0.3, 0.6)  # 0 is the base row, and 1 is its neighbor
MIN_CONTINUOUS_VALUES = 24  # unique values, among the first `MAX_CARDINALITY_ROWS`
MAX_CARDINALITY_ROWS = 20_000

FUTURE_ROW_FRACTION = 0.25
OUT_OF_RANGE_ROW_FRACTION = 0.02
UNSEEN_GROUP_ROW_FRACTION = 0.15
UNSEEN_GROUP_HASH = "f" * 12


def generate_synthetic_rows(
    model: Model, data: TrainingData, row_count: int, rng: Generator
) -> TrainingData:
    """Return `row_count` unlabelled rows, in random order.

    Each is a training row, its base, in which some values are swapped for those of a nearest
    neighbor or interpolated towards them, and a few are swapped for those of a random row.
    """
    added_names = [name for stage in model.stages for name in stage.schema.used_names]
    base_indices = _sample_base_rows(data.has_value(added_names), row_count, rng)
    neighbor_indices = _sample_neighbors(model.schema, data, base_indices, rng)
    swap_rates = rng.uniform(0, MAX_NEIGHBOR_SWAP_RATE, row_count)
    interpolation_weights = rng.uniform(*INTERPOLATION_RANGE, row_count)
    has_outlier = rng.random(row_count) < OUT_OF_RANGE_ROW_FRACTION
    outlier_column_indices = rng.integers(len(data.columns), size=row_count)
    sampler = _ColumnSampler(
        data, base_indices, neighbor_indices, swap_rates, interpolation_weights, rng
    )

    columns = []
    for index, (name, stored) in enumerate(data.columns.items()):
        is_outlier = has_outlier & (outlier_column_indices == index)
        values = sampler.sample_values(model.columns[name], name in added_names, is_outlier)
        columns.append(replace(stored, values=values, raw=None))
    return TrainingData.from_columns(columns, data.target, np.full(row_count, np.nan))


def _sample_base_rows(has_added_columns: Mask, row_count: int, rng: Generator) -> Indices:
    """Return indices of training rows by systematic sampling, in random order.

    At least half of them have the columns that `grow` added, since later queries will have those.
    """
    weights = np.ones(len(has_added_columns))
    added_count = has_added_columns.sum()
    if 0 < added_count < len(weights) / 2:
        weights[has_added_columns] = (len(weights) - added_count) / added_count
    cumulative_weights = weights.cumsum() / weights.sum()
    levels = (np.arange(row_count) + rng.random()) / row_count
    return rng.permutation(cumulative_weights.searchsorted(levels))


def _sample_neighbors(
    schema: Schema, data: TrainingData, base_indices: Indices, rng: Generator
) -> Indices:
    """Return the index of a random one of the `NEIGHBOR_COUNT` nearest rows to each base row."""
    row_indices, inverse = np.unique(base_indices, return_inverse=True)
    x = torch.as_tensor(encode_rows(schema, data.take(row_indices)))[:, :MAX_DISTANCE_FEATURES]
    is_categorical = torch.as_tensor(schema.categorical[:MAX_DISTANCE_FEATURES])
    scaler = InputScaler.from_features(x, is_categorical)
    points = scaler(x)[:, : 2 * MAX_DISTANCE_FEATURES]

    candidate_indices = rng.permutation(len(row_indices))[:MAX_NEIGHBOR_CANDIDATES]
    candidates = points[candidate_indices]
    rank_count = min(NEIGHBOR_COUNT + 1, len(candidates))
    nearest_blocks = [
        compute_squared_distances(block, candidates).topk(rank_count, largest=False).indices
        for block in points.split(DISTANCE_BLOCK_ROWS)
    ]
    nearest = torch.cat(nearest_blocks).numpy()
    # Rank 0 is normally the row itself, so it is skipped unless there is no other.
    ranks = rng.integers(min(1, rank_count - 1), rank_count, size=len(base_indices))
    return row_indices[candidate_indices[nearest[inverse, ranks]]]


@dataclass(frozen=True)
class _ColumnSampler:
    """The random draws that all columns share. Each array has one element per synthetic row."""

    data: TrainingData
    base_indices: Indices
    neighbor_indices: Indices
    swap_rates: Doubles
    interpolation_weights: Doubles
    rng: Generator

    def sample_values(self, column: Column, is_added: bool, is_outlier: Mask) -> pa.Array:
        """`is_added` says whether `grow` added the column."""
        stored_values = self.data[column.name]
        has_value = self.data.has_value([column.name])
        source_indices, is_random = self._sample_source_rows(has_value if is_added else None)
        if column.value_type in ("number", "date") and has_value.any():
            training_values = to_float_array(stored_values)
            numbers = self._sample_numbers(
                column, training_values, source_indices, is_random, is_outlier
            )
            return pa.array(numbers, from_pandas=True)
        values = stored_values.take(source_indices)
        if column.is_hashed:
            is_unseen = self.rng.random(len(values)) < UNSEEN_GROUP_ROW_FRACTION
            values = pc.if_else(is_unseen, UNSEEN_GROUP_HASH, values).cast(stored_values.type)
        return values

    def _sample_source_rows(self, is_swappable: Mask | None) -> tuple[Indices, Mask]:
        """Return the training row that each value is copied from, and whether it is a random row.

        Only training rows in `is_swappable` exchange values. This preserves the property that a
        row has all the columns of one `grow`, or none.
        """
        row_count = len(self.base_indices)
        random_indices = self.rng.integers(len(self.data), size=row_count)
        uses_neighbor = self.rng.random(row_count) < self.swap_rates
        uses_random_row = self.rng.random(row_count) < RANDOM_SWAP_RATE
        source_indices = np.where(uses_neighbor, self.neighbor_indices, self.base_indices)
        source_indices = np.where(uses_random_row, random_indices, source_indices)
        if is_swappable is not None:
            is_allowed = is_swappable[source_indices] & is_swappable[self.base_indices]
            source_indices = np.where(is_allowed, source_indices, self.base_indices)
        return source_indices, source_indices == random_indices

    def _sample_numbers(
        self,
        column: Column,
        training_values: Doubles,
        source_indices: Indices,
        is_random: Mask,
        is_outlier: Mask,
    ) -> Doubles:
        values = training_values[source_indices]
        is_continuous = column.value_type == "number" and _is_continuous(training_values)
        if is_continuous:
            values = self._interpolate_values(training_values, source_indices, is_random)
        if column.role == "time":
            return _shift_to_future(values, training_values, self.rng)
        if is_continuous:
            return _insert_outliers(values, training_values, is_outlier, self.rng)
        return values

    def _interpolate_values(
        self, training_values: Doubles, source_indices: Indices, is_random: Mask
    ) -> Doubles:
        """Move the copied values along the line from the base row to its neighbor.

        In every third row all numbers move together, which preserves their sums and ratios. In
        the other rows, a rare value is jittered. Otherwise the row could equal a training row,
        for which the teacher predicts the memorized label.
        """
        values = training_values[source_indices]
        base_values = training_values[self.base_indices]
        shifts = self.interpolation_weights * (training_values[self.neighbor_indices] - base_values)
        is_interpolated = ~is_random & (np.arange(len(values)) % 3 == 0)
        _, inverse, counts = np.unique(training_values, return_inverse=True, return_counts=True)
        is_rare = counts[inverse[source_indices]] < DEFAULT_MIN_COUNT
        moved = np.where(is_interpolated, base_values + shifts, values + is_rare * shifts / 4)
        clipped = moved.clip(np.nanmin(training_values), np.nanmax(training_values))
        return np.where(np.isfinite(moved + values), clipped, values)


def _is_continuous(values: Doubles) -> bool:
    return len(np.unique(values[:MAX_CARDINALITY_ROWS])) >= MIN_CONTINUOUS_VALUES


def _shift_to_future(times: Doubles, training_times: Doubles, rng: Generator) -> Doubles:
    """Move some of `times` past the last training time, by up to the training period."""
    first, last = np.nanmin(training_times), np.nanmax(training_times)
    horizons = np.ceil((last - first) * rng.random(len(times)) ** 2)
    if last - first > 2:  # a shift by whole days preserves the time of day
        future_times = times + np.floor(last - times) + horizons
    else:
        future_times = times + last - first
    return np.where(rng.random(len(times)) < FUTURE_ROW_FRACTION, future_times, times)


def _insert_outliers(
    values: Doubles, training_values: Doubles, is_outlier: Mask, rng: Generator
) -> Doubles:
    """Move the values at `is_outlier` outside the training range, by up to its width."""
    minimum, maximum = np.nanmin(training_values), np.nanmax(training_values)
    offsets = rng.uniform(-1, 1, len(values)) * (maximum - minimum)
    outliers = offsets + np.where(offsets > 0, maximum, minimum)
    return np.where(is_outlier & np.isfinite(values), outliers, values)
