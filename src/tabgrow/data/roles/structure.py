"""Infer the group column, which identifies each row's entity, and the time column.

The result depends neither on the labels nor on the order of the rows.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.categories import MAX_CATEGORY_COUNT
from tabgrow.data.column_types import CategoricalColumn, Column, DateColumn, NumberColumn, Role
from tabgrow.data.names import split_name_words
from tabgrow.data.roles.identifiers import is_attribute_name, is_entity_name
from tabgrow.data.schema import Features, Schema

MAX_SEARCHED_FEATURES = 100
MAX_PAIRS = 1000  # of rows, that are compared for each feature

MIN_UNIQUE_TIMES = 6
MIN_TIME_COVERAGE = 0.9  # the fraction of the rows that must have a time

MIN_GROUPS = 10
MIN_UNNAMED_GROUPS = 20  # if the column's name does not suggest a group
MIN_MEAN_GROUP_SIZE = 1.4
MAX_GROUP_FRACTION = 0.2  # of the rows, in the largest group
MIN_AGREEMENT = 0.9  # within groups, of a feature that the group determines
MIN_PANEL_COLLISIONS = 12  # expected by chance, for the absence of any to indicate a panel

_NON_EVENT_DATE_NAME = re.compile(r"birth|born|dob|bday|built|build|found|expir|due|since")
_NUMERIC_TIME_NAME = re.compile(
    r"^(fiscal |calendar |survey )?(year|yr|date|timestamp|unix time|epoch)$"
)


class RowPairs(NamedTuple):
    """Indices (pair, 2) of rows that are consecutive when sorted by one feature."""

    same: NDArray[np.int64]  # both rows have the same value
    adjacent: NDArray[np.int64]  # the second row has the next higher value

    @classmethod
    def from_feature(cls, values: NDArray[np.float32]) -> RowPairs:
        order = values.argsort(kind="stable")[: np.isfinite(values).sum()]
        pairs = np.column_stack([order[:-1], order[1:]])
        is_same = values[pairs[:, 0]] == values[pairs[:, 1]]
        return cls(_subsample_pairs(pairs[is_same]), _subsample_pairs(pairs[~is_same]))


def infer_group_and_time(schema: Schema, x: Features) -> tuple[dict[str, Role], list[str]]:
    """Return the inferred roles by column name, and the names of the group's aliases.

    A role that `schema` already has is not inferred. An alias identifies the same entities as the
    group column.
    """
    roles: dict[str, Role] = {}
    time_name = _infer_time(schema, x) if schema.find_role_feature("time") is None else None
    if time_name is not None:
        roles[time_name] = "time"

    group_index = schema.find_role_feature("group")
    candidates = _find_group_candidates(schema, x, time_name) if group_index is None else []
    if group_index is None and not candidates:
        return roles, []
    unique_rows = x[find_unique_rows(x)]
    if group_index is None:
        group_index = _select_group(schema, unique_rows, time_name)
        if group_index is None:
            group_index = _select_group_by_name(schema, candidates)
        if group_index is None:
            return roles, []
        roles[schema.get_source_column(group_index).name] = "group"
    is_mostly_duplicates = len(unique_rows) < len(x) / 2
    return roles, _find_aliases(schema, x if is_mostly_duplicates else unique_rows, group_index)


def find_unique_rows(x: Features) -> NDArray[np.int64]:
    """Return one index for each unique row, in the pseudorandom order of the rows' hashes."""
    # Adding zero turns -0.0 into 0.0.
    bits = (np.nan_to_num(x, nan=3e38) + np.float32(0)).view(np.uint32).astype(np.uint64)
    keys = bits @ np.random.default_rng(0).integers(2**63, size=x.shape[1], dtype=np.uint64)
    hashes = (keys ^ (keys >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.unique(hashes, return_index=True)[1]


def compute_agreement(x: Features, pairs: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the fraction (feature,) of the row `pairs` with equal values, or both missing."""
    first, second = x[pairs.T]
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return is_equal.sum(0) / max(1, len(pairs))


def find_dependent_features(
    x: Features, pairs: RowPairs, min_agreement: float = MIN_AGREEMENT
) -> NDArray[np.bool_]:
    """Return a mask (feature,) of the features that are a function of the one behind `pairs`.

    The statistic is the chance-corrected agreement, as in Cohen's kappa. The pairs with adjacent
    values give the chance level, so that a merely correlated feature does not count.
    """
    observed = compute_agreement(x, pairs.same)
    expected = compute_agreement(x, pairs.adjacent)
    expected_disagreements = (1 - expected) * min(len(pairs.same), len(pairs.adjacent))
    is_testable = (expected_disagreements >= 4) & (expected < 0.85)
    return is_testable & (observed - expected >= min_agreement * (1 - expected))


def find_repeating_features(x: Features, min_unique_count: int) -> list[int]:
    """Return the indices of the features whose values split the rows into many small groups."""
    indices = []
    for index, values in enumerate(x.T[:MAX_SEARCHED_FEATURES]):
        counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
        is_repeating = min_unique_count <= len(counts) <= counts.sum() / MIN_MEAN_GROUP_SIZE
        if is_repeating and counts.max() <= MAX_GROUP_FRACTION * counts.sum():
            indices.append(index)
    return indices


def _subsample_pairs(pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    return pairs[:: 1 + len(pairs) // MAX_PAIRS]


def _infer_time(schema: Schema, x: Features) -> str | None:
    """Return the time column's name. Dates take precedence over numbers, then the latest median."""
    candidates = []
    for column_index, feature_index in schema.feature_starts.items():
        column = schema.columns[column_index]
        if not _can_be_time(column):
            continue
        is_present = np.isfinite(x[:, feature_index])
        if is_present.mean() < MIN_TIME_COVERAGE:
            continue
        unique = np.unique(x[is_present, feature_index])
        values = unique * schema.scales[feature_index] + schema.origins[feature_index]
        is_date = isinstance(column, DateColumn)
        # Dates that span less than a day are only times of day.
        if len(values) >= MIN_UNIQUE_TIMES and (not is_date or np.ptp(values) >= 1):
            candidates.append((is_date, float(np.median(values)), column.name))
    return max(candidates)[-1] if candidates else None


def _can_be_time(column: Column) -> bool:
    if column.user_specified:
        return False
    if isinstance(column, DateColumn):
        words = split_name_words(column.name)
        return "days" in column.parts and not _NON_EVENT_DATE_NAME.search(words)
    # Testing the last character first is much faster for a wide table with numbered columns.
    if isinstance(column, NumberColumn) and column.name[-1:].isalpha():
        return bool(_NUMERIC_TIME_NAME.search(split_name_words(column.name)))
    return False


def _find_group_candidates(schema: Schema, x: Features, time_name: str | None) -> list[int]:
    """Return the indices of the categorical and integer features whose values repeat."""
    is_wide = len(schema.source_indices) > MAX_SEARCHED_FEATURES
    indices = []
    for index, column_index in enumerate(schema.source_indices.tolist()):
        column = schema.columns[column_index]
        if column.name != time_name and _can_be_group(column, is_wide):
            sample = x[:1000, index] * schema.scales[index]
            tolerance = 1e-3 + 1e-6 * np.abs(sample)  # for the rounding to float32
            is_integer = not (np.abs(sample - sample.round()) > tolerance).any()
            if is_integer and not is_attribute_name(column.name):
                indices.append(index)
    return [indices[index] for index in find_repeating_features(x[:, indices], MIN_GROUPS)]


def _can_be_group(column: Column, is_wide: bool) -> bool:
    """In a wide table, only the columns that are named like entities are searched."""
    is_plain_number = (
        isinstance(column, NumberColumn) and column.accepts_raw_numbers and not column.currency
    )
    if column.user_specified or not (is_plain_number or isinstance(column, CategoricalColumn)):
        return False
    if not is_wide:
        return True
    return column.name[-1:].isalpha() and is_entity_name(column.name, require_id_name=False)


def _select_group(schema: Schema, unique_rows: Features, time_name: str | None) -> int | None:
    """Return the index of the most likely group feature.

    It is named like an entity, determines several other columns, or indexes a panel.
    """
    row_count = len(unique_rows)
    # The rows are in pseudorandom order, so consecutive rows are random pairs.
    random_pairs = np.column_stack([np.arange(row_count - 1), np.arange(1, row_count)])[:MAX_PAIRS]
    candidates = []
    for index in _find_group_candidates(schema, unique_rows, time_name):
        column = schema.get_source_column(index)
        is_categorical = isinstance(column, CategoricalColumn)
        group_count = len(np.unique(unique_rows[:, index]))
        pairs = RowPairs.from_feature(unique_rows[:, index])
        dependent_columns = set(schema.source_indices[find_dependent_features(unique_rows, pairs)])
        dependent_count = len(dependent_columns - {schema.source_indices[index]})

        # In a panel, no entity has two rows for one time or one question.
        expected_collisions = compute_agreement(unique_rows, random_pairs) * len(pairs.same)
        never_collides = compute_agreement(unique_rows, pairs.same) == 0
        is_panel = (never_collides & (expected_collisions > MIN_PANEL_COLLISIONS)).any()

        has_many_groups = group_count >= max(MIN_UNNAMED_GROUPS, row_count**0.5)
        is_key = dependent_count >= 2 or (is_panel and (dependent_count or is_categorical))
        require_id_name = not (is_categorical or dependent_count or is_panel)
        has_entity_name = is_entity_name(column.name, require_id_name)
        if has_entity_name or (has_many_groups and is_key):
            score = group_count * (1 + dependent_count)
            candidates.append((has_entity_name, score, column.name, index))
    return max(candidates)[-1] if candidates else None


def _select_group_by_name(schema: Schema, candidates: list[int]) -> int | None:
    """If every column describes the entity, its rows are duplicates and only the name remains."""
    is_categorical = schema.categorical
    names = {index: schema.get_source_column(index).name for index in candidates}
    indices = [i for i in candidates if is_entity_name(names[i], not is_categorical[i])]
    return min(indices, key=names.__getitem__, default=None)


def _find_aliases(schema: Schema, x: Features, group_index: int) -> list[str]:
    """Return the categorical columns with about one category per group, such as a name."""
    pairs = RowPairs.from_feature(x[:, group_index])
    is_constant_within_groups = compute_agreement(x, pairs.same) > MIN_AGREEMENT
    differs_between_groups = compute_agreement(x, pairs.adjacent) < 0.1
    is_candidate = is_constant_within_groups & differs_between_groups & schema.categorical
    is_candidate[group_index] = False
    min_category_count = min(MAX_CATEGORY_COUNT, 0.8 * len(np.unique(x[:, group_index])))
    return [
        column.name
        for index in np.flatnonzero(is_candidate).tolist()
        if not (column := schema.get_source_column(index)).user_specified
        if schema.count_categories(index) >= min_category_count
    ]
