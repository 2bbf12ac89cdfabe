"""Dependence between rows, and distribution shift between the support and the queries."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tabgrow.research.pretraining.prior.functions import (
    apply_random_function,
)
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    sample_log_uniform,
    sample_probabilities,
    standardize_columns,
)


class LatentTable(NamedTuple):
    """A table before observation and labelling. Each `add_*` function returns a modified copy."""

    features: Array  # (row, column)
    score_offsets: Array  # (row, score) added to the label scores, which have unit variance
    time: Array  # (row,) from 0 to 1 in the support
    support_count: int  # the rows from this index on are the queries
    # Additional columns, which bypass the observation model.
    numeric_columns: tuple[Array, ...] = ()
    categorical_columns: tuple[Array, ...] = ()

    @property
    def is_query(self) -> NDArray[np.bool_]:
        return np.arange(len(self.time)) >= self.support_count


def make_latent_table(
    rng: Generator, features: Array, support_count: int, score_count: int
) -> LatentTable:
    """Give each row a time. In 75% of the tables, the queries are later than the support."""
    time = rng.random(len(features))
    if rng.random() < 0.75:
        time[support_count:] = 1 + sample_log_uniform(rng, 0.05, 0.7) * time[support_count:]
    return LatentTable(features, np.zeros((len(features), score_count)), time, support_count)


def add_entities(rng: Generator, table: LatentTable) -> LatentTable:
    """Group the rows into entities, each with correlated features and a random effect."""
    row_count, column_count = table.features.shape
    rows_per_entity = sample_log_uniform(rng, 2, 20)
    seen_count = max(3, round(table.support_count / rows_per_entity))
    probabilities = sample_probabilities(rng, seen_count, 0.8)
    entities = rng.choice(seen_count, size=(row_count,), p=probabilities)
    is_selected = rng.random(row_count) < rng.choice([0, 0.5, 1], p=[0.25, 0.25, 0.5])
    is_unseen = table.is_query & is_selected
    unseen_count = 1 + round(is_unseen.sum() / rows_per_entity)
    entities[is_unseen] = seen_count + rng.integers(unseen_count, size=is_unseen.sum())

    # Some columns are constant within an entity, and the others vary around the entity's mean.
    within_std = rng.uniform(0, 1, column_count)
    within_std *= rng.random(column_count) > rng.uniform(0.1, 0.8)
    entity_means = np.sqrt(1 - within_std**2) * table.features[entities]
    features = entity_means + within_std * table.features[rng.permutation(row_count)]
    effects = sample_log_uniform(rng, 0.2, 2) * rng.normal(size=table.score_offsets.shape)
    table = table._replace(features=features, score_offsets=table.score_offsets + effects[entities])
    if rng.random() < 0.5:
        entity_ids = rng.permutation(row_count)[entities].astype(float)
        return table._replace(categorical_columns=(*table.categorical_columns, entity_ids))
    return table


def add_drift(rng: Generator, table: LatentTable) -> LatentTable:
    """Add label shift, concept drift and covariate shift, all as functions of time."""
    column_count = table.features.shape[1]
    score_count = table.score_offsets.shape[1]
    label_shift = sample_log_uniform(rng, 0.2, 1.5) * _sample_trends(rng, table.time, score_count)
    concept_trend = _sample_trends(rng, table.time, 1)
    concept_drift = concept_trend * apply_random_function(rng, table.features, score_count)
    covariate_shift = _sample_trends(rng, table.time, column_count)
    is_shifted = rng.random(column_count) < rng.uniform(0, 0.6)
    covariate_weight = sample_log_uniform(rng, 0.2, 1.5)
    concept_weight = sample_log_uniform(rng, 0.03, 0.7)
    return table._replace(
        features=table.features + covariate_weight * (covariate_shift * is_shifted),
        score_offsets=table.score_offsets + label_shift + concept_weight * concept_drift,
    )


def add_seasonality(rng: Generator, table: LatentTable) -> LatentTable:
    """Add a periodic effect, of which the support covers 0.7 to 40 periods."""
    column_count = table.features.shape[1]
    score_count = table.score_offsets.shape[1]
    step_count = rng.choice([7, 12, 24])  # weekdays, months or hours
    phase = (table.time * sample_log_uniform(rng, 0.7, 40) + rng.random()) % 1
    steps = np.floor(phase * step_count)
    effects = standardize_columns(_sample_periodic_curves(rng, steps / step_count, score_count))
    is_seasonal = rng.random(column_count) < rng.uniform(0, 0.4)
    table = table._replace(
        features=table.features + is_seasonal * _sample_periodic_curves(rng, phase, column_count),
        score_offsets=table.score_offsets + sample_log_uniform(rng, 0.3, 2) * effects,
    )
    if rng.random() < 0.25:
        return table._replace(categorical_columns=(*table.categorical_columns, steps))
    angle = 2 * np.pi * steps / step_count
    encodings = [(steps,), (np.sin(angle), np.cos(angle)), ()]
    calendar_columns = encodings[rng.choice(3, p=[0.5, 0.35, 0.15])]
    return table._replace(numeric_columns=table.numeric_columns + calendar_columns)


def add_extrapolation(rng: Generator, table: LatentTable) -> LatentTable:
    """Shift some queries, and add a column in which they are out of range or of unseen levels."""
    row_count, column_count = table.features.shape
    is_outside = table.is_query & (rng.random(row_count) < rng.uniform(0.3, 1))
    shift = rng.normal(0, 1.5, column_count) * (rng.random(column_count) < rng.uniform(0, 0.3))
    table = table._replace(features=table.features + is_outside[:, None] * shift)
    effect_scale = sample_log_uniform(rng, 0.2, 1.5)
    add_column = _add_unseen_levels if rng.random() < 0.3 else _add_out_of_range_values
    return add_column(rng, table, is_outside, effect_scale)


def mask_query_values(rng: Generator, x: Array, support_count: int) -> Array:
    """Return `x` with random query values missing, in columns that the support has in full."""
    complete_columns = rng.permutation(np.flatnonzero(~np.isnan(x[:support_count]).any(0)))
    masked_count = sample_log_integer(rng, 1, 1 + len(complete_columns) // 2)
    x = x.copy()
    queries = x[support_count:]
    for column in complete_columns[:masked_count]:
        is_missing = rng.random(len(queries)) < rng.uniform(0.1, 1.3)
        queries[is_missing, column] = np.nan
    return x


def _add_unseen_levels(
    rng: Generator, table: LatentTable, is_outside: NDArray[np.bool_], effect_scale: float
) -> LatentTable:
    row_count, score_count = table.score_offsets.shape
    level_count = sample_log_integer(rng, 2, 30)
    levels = rng.integers(level_count, size=row_count) + level_count * is_outside
    effects = effect_scale * rng.normal(size=(2 * level_count, score_count))[levels]
    codes = rng.permutation(2 * level_count)[levels].astype(float)
    return table._replace(
        score_offsets=table.score_offsets + effects,
        categorical_columns=(*table.categorical_columns, codes),
    )


def _add_out_of_range_values(
    rng: Generator, table: LatentTable, is_outside: NDArray[np.bool_], effect_scale: float
) -> LatentTable:
    row_count, score_count = table.score_offsets.shape
    bound = np.sqrt(3)  # of a uniform distribution with unit variance
    clipped = np.where(is_outside, bound, rng.uniform(-bound, bound, row_count))
    excess = is_outside * sample_log_uniform(rng, 0.3, 4) * rng.random(row_count)
    # Beyond the bound, the linear effect continues, saturates or changes its slope.
    outer_slope = rng.choice([1, 0, rng.normal(0.5, 0.7)], p=[0.5, 0.2, 0.3])
    effect = effect_scale * (clipped + outer_slope * excess)
    effects = effect[:, None] * rng.choice([-1, 1], score_count)
    column = (clipped + excess) * rng.choice([-1, 1])
    return table._replace(
        score_offsets=table.score_offsets + effects,
        numeric_columns=(*table.numeric_columns, column),
    )


def _sample_trends(rng: Generator, time: Array, trend_count: int) -> Array:
    """Return mixtures of a line and a Brownian motion, of shape (row, trend).

    Both components have a variance near 1 over the support's period.
    """
    order = time.argsort()
    intervals = np.diff(time[order], prepend=0)
    increments = rng.normal(size=(len(time), trend_count)) * np.sqrt(intervals)[:, None]
    brownian = np.sqrt(6) * increments.cumsum(0)[order.argsort()]
    brownian = brownian - brownian.mean(0)
    linear = np.sqrt(12) * (time[:, None] - 0.5) * rng.choice([-1, 1], trend_count)
    linear_fraction = rng.beta(0.5, 0.5, trend_count)
    return np.sqrt(linear_fraction) * linear + np.sqrt(1 - linear_fraction) * brownian


def _sample_periodic_curves(rng: Generator, phase: Array, curve_count: int) -> Array:
    """Return random Fourier series of one to five harmonics, of shape (row, curve)."""
    harmonics = np.arange(1, sample_log_integer(rng, 1, 5) + 1)
    angles = 2 * np.pi * phase[:, None] * harmonics
    basis = np.hstack([np.sin(angles) / harmonics, np.cos(angles) / harmonics])
    return basis @ rng.normal(size=(basis.shape[1], curve_count))
