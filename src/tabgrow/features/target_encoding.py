"""Target and frequency encoding of high-cardinality categorical columns.

A context has too few rows to learn thousands of levels. So each level is also encoded by its
frequency and, if the levels' labels differ significantly, by its class fractions or mean label.
A query gets the statistics of all training rows. A training row gets out-of-fold statistics, which
never depend on its own label.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Support
from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE

MIN_TARGET_ENCODING_LEVELS = 64
MIN_REGRESSION_LEVELS = 97  # with fewer, the backbone's level effects are more accurate
MIN_REPEATED_LEVELS = 8  # an ID has many levels too, but they do not repeat
MAX_ENCODED_CLASSES = 8  # the most frequent classes get one feature each
MIN_RETAINED_LEVEL_ROWS = 50  # with fewer, the backbone would overfit the level's indicator
MIN_Z_SCORE = 2.0  # of the covariance of the labels within levels
MIN_PRIOR_WEIGHT = 0.25  # in rows
MAX_PRIOR_WEIGHT = 100
MAX_UNIQUENESS_SAMPLE_ROWS = 20_000

# With many folds, a value below those of the level's other rows would leak the row's label.
FOLD_COUNT = 8
VALIDATION_FOLD = FOLD_COUNT  # its labels contribute to no training row's encoding

# Statistics are indexed by slot: missing values, unknown levels, each level, and finally one slot
# for all codes above those of the training rows.
MISSING_SLOT = 0
FIRST_LEVEL_SLOT = 2


class TargetEncoding(NamedTuple):
    """The statistics of one column: any centered mean labels, and then the log frequency."""

    feature_index: int
    level_values: Tensor  # (slot, statistic) for queries
    out_of_fold_values: Tensor  # (training row, statistic)
    is_level_retained: Tensor  # (slot,) whether members also receive the level itself

    def encode_queries(self, x: Tensor) -> Tensor:
        """Return the statistics of each row's level, of shape (row, statistic)."""
        return self.level_values[self._find_slots(x)]

    def mask_rare_levels(self, x: Tensor) -> None:
        """Replace, in place, the levels that only their statistics represent."""
        is_retained = self.is_level_retained[self._find_slots(x)]
        x[~is_retained, self.feature_index] = UNKNOWN_CATEGORY_CODE

    def _find_slots(self, x: Tensor) -> Tensor:
        slots = _convert_codes_to_slots(x[:, self.feature_index])
        return slots.clamp(max=len(self.is_level_retained) - 1)


def fit_target_encodings(table: Support, train_indices: Tensor) -> list[TargetEncoding]:
    """Return an encoding for each high-cardinality column of `table`.

    The rows of `table` are encoded from the labels at `train_indices`, and queries from all labels.
    """
    if not table.categorical.any():
        return []
    encoder = OutOfFoldEncoder(table, train_indices)
    min_levels = MIN_REGRESSION_LEVELS if table.regression else MIN_TARGET_ENCODING_LEVELS
    encodings = []
    for feature_index in table.categorical.nonzero()[:, 0].tolist():
        slots = _convert_codes_to_slots(table.x[:, feature_index])
        row_counts = pad(slots.bincount(), (0, 1))
        repeated_level_count = (row_counts[FIRST_LEVEL_SLOT:] > 1).sum()
        if (row_counts > 0).sum() < min_levels or repeated_level_count < MIN_REPEATED_LEVELS:
            continue
        statistics = encoder.encode_levels(slots, len(row_counts), MIN_Z_SCORE)
        is_level_retained = _find_retained_levels(table, feature_index, row_counts)
        encodings.append(TargetEncoding(feature_index, *statistics, is_level_retained))
    return encodings


class OutOfFoldEncoder:
    """Computes the statistics of any assignment of a table's rows to levels."""

    def __init__(self, table: Support, train_indices: Tensor) -> None:
        self.weight = table.weight
        self.train_weight = torch.zeros_like(table.weight)
        self.train_weight[train_indices] = table.weight[train_indices]
        self.centered_targets = _center_targets(table, self.train_weight)
        # Folds follow from the features, so rows that differ only in their label share a fold.
        row_hashes = hash_rows(table.x)
        fold_ids = (row_hashes >> 32) % FOLD_COUNT
        self.fold_ids = fold_ids.where(self.train_weight > 0, VALIDATION_FOLD)
        duplicate_ids = row_hashes.unique(return_inverse=True)[1]
        self.duplicate_weight = sum_by_index(self.train_weight, duplicate_ids)[duplicate_ids]

    def encode_levels(
        self, slots: Tensor, slot_count: int, min_z_score: float | None
    ) -> tuple[Tensor, Tensor]:
        """Return the statistics of each slot for queries, and of each row out of fold.

        They omit the mean labels if those differ between slots by less than `min_z_score`.
        """
        level_means, out_of_fold_means = _compute_shrunk_means(
            self.centered_targets, self.weight, slots, self.fold_ids, slot_count, min_z_score
        )
        level_weight = sum_by_index(self.train_weight, slots, slot_count)
        other_rows_weight = (level_weight[slots] - self.duplicate_weight).clamp(min=0)
        return (
            torch.column_stack([level_means, level_weight.log1p()]).float(),
            torch.column_stack([out_of_fold_means, other_rows_weight.log1p()]).float(),
        )


def count_encoded_targets(table: Support) -> int:
    return max(1, min(MAX_ENCODED_CLASSES, table.n_classes - 1))  # the last class is redundant


def _center_targets(table: Support, weight: Tensor) -> Tensor:
    """Return the labels, or the indicators of the most frequent classes, minus their mean."""
    means = weight @ table.targets / weight.sum()
    target_indices = means.argsort(descending=True, stable=True)[: count_encoded_targets(table)]
    return table.targets[:, target_indices] - means[target_indices]


def _compute_shrunk_means(
    centered_targets: Tensor,
    weight: Tensor,
    slots: Tensor,
    fold_ids: Tensor,
    slot_count: int,
    min_z_score: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the levels' random effects: (slot, target), and out of fold (row, target).

    Both have zero columns if the labels within levels are not significantly correlated.
    """
    # The last column accumulates the weight, and the others the weighted targets.
    terms = pad(centered_targets, (0, 1), value=1).double() * weight[:, None]
    fold_slots = fold_ids * slot_count + slots
    shape = (FOLD_COUNT + 1, slot_count)
    fold_sums = sum_by_index(terms, fold_slots, shape[0] * shape[1]).unflatten(0, shape)
    level_sums = fold_sums.sum(0)

    is_training = fold_ids != VALIDATION_FOLD
    weight = weight * is_training
    terms = terms * is_training[:, None]
    fold_sums[VALIDATION_FOLD] = 0
    out_of_fold_sums = fold_sums.sum(0)[slots] - fold_sums[fold_ids, slots]

    # The intraclass correlation, estimated over the pairs of rows in one level and different folds.
    pair_sums = (terms * out_of_fold_sums).sum(0)
    cross_product, pair_weight = float(pair_sums[:-1].sum()), float(pair_sums[-1])
    variance = float(weight @ centered_targets.square().sum(1) / weight.sum())
    squared_weights = sum_by_index(weight.double().square(), fold_slots, shape[0] * shape[1])
    squared_weights = squared_weights.view(shape)
    squared_pair_weight = (squared_weights * (squared_weights.sum(0) - squared_weights)).sum()
    standard_error = variance * float(2 * squared_pair_weight) ** 0.5
    if min_z_score is not None and cross_product <= min_z_score * standard_error + 1e-9:
        return level_sums[:, :0], out_of_fold_sums[:, :0]

    correlation = max(1e-9, cross_product / (pair_weight * variance + 1e-30))
    prior_weight = min(MAX_PRIOR_WEIGHT, max(MIN_PRIOR_WEIGHT, (1 - correlation) / correlation))

    def shrink_means(sums: Tensor) -> Tensor:
        return sums[:, :-1] / (sums[:, -1:].clamp(min=0) + prior_weight)

    return shrink_means(level_sums), shrink_means(out_of_fold_sums)


def _find_retained_levels(table: Support, feature_index: int, row_counts: Tensor) -> Tensor:
    """Return a mask (slot,) of the levels that members receive in addition to their statistics."""
    if not _can_replace_rare_levels(table, feature_index, row_counts):
        return torch.ones_like(row_counts, dtype=torch.bool)
    is_retained = row_counts >= MIN_RETAINED_LEVEL_ROWS
    is_retained[MISSING_SLOT] = True
    return is_retained


def _can_replace_rare_levels(table: Support, feature_index: int, row_counts: Tensor) -> bool:
    """Return whether the statistics carry all the information of a rare level.

    They must cover every class, and the other columns must vary enough to distribute a level's rows
    over the folds.
    """
    if table.regression or table.n_classes > MAX_ENCODED_CLASSES + 1:
        return False
    sample = table.x[:MAX_UNIQUENESS_SAMPLE_ROWS]
    other_columns = sample.index_fill(1, row_counts.new_tensor([feature_index]), 0)
    median_level_rows = int(row_counts[row_counts > 0].median())
    return len(hash_rows(other_columns).unique()) >= FOLD_COUNT * median_level_rows


def _convert_codes_to_slots(codes: Tensor) -> Tensor:
    codes = codes.clamp(min=UNKNOWN_CATEGORY_CODE).nan_to_num(MISSING_SLOT - FIRST_LEVEL_SLOT)
    return codes.long() + FIRST_LEVEL_SLOT
