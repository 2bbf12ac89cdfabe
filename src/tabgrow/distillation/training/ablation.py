"""Mask the values that the student omits in the teacher's features, and estimate their effect."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE, CategoricalColumn, Column
from tabgrow.data.hashing import UNSEEN_CODE
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.fidelity import ExpectedValues
from tabgrow.distillation.input_encoding import Floats, Indices
from tabgrow.distillation.training.effect_size import (
    estimate_added_variance,
    estimate_level_variance,
)
from tabgrow.distillation.training.schema import extract_frequent_terms, find_removed_levels
from tabgrow.distillation.training.tasks import DistillationTask
from tabgrow.distillation.training.teacher import Teacher

# Limits of a sample of training rows.
MIN_ROWS = 256
MAX_ROWS = 4000
MAX_ELEMENTS = 2**22


@dataclass(frozen=True)
class FeatureMask:
    """Replacement values for a block of the teacher's features."""

    column_name: str
    is_masked: NDArray[np.bool_]  # (row,)
    feature_indices: Indices
    values: NDArray[np.floating]  # (masked row, feature)


class Ablation:
    """The teacher's predictions for a random sample of training rows, with and without masks."""

    def __init__(
        self, teacher: Teacher, data: TrainingData, task: DistillationTask[Any], seed: int
    ) -> None:
        self.teacher = teacher
        self.data = data
        self.task = task
        self.max_rows = min(MAX_ROWS, max(MIN_ROWS, MAX_ELEMENTS // teacher.feature_count))
        self.row_indices = np.random.default_rng(seed).permutation(len(data))[: self.max_rows]
        self.x = teacher.encode_rows(data.take(self.row_indices))
        self.unmasked_values: ExpectedValues = teacher.predict(self.x).expected_value
        self.total_variance = float(self.unmasked_values.var(0).sum()) or np.inf

    def predict_masked(self, masks: Iterable[FeatureMask]) -> ExpectedValues:
        masked_x = _apply_masks(self.x, masks)
        is_changed = ((masked_x != self.x) & ~np.isnan(self.x)).any(1)
        values = self.unmasked_values.copy()
        if is_changed.any():
            values[is_changed] = self.teacher.predict(masked_x[is_changed]).expected_value
        return values

    def compute_loss(self, masked_values: ExpectedValues) -> float:
        """Return the mean squared change of the predictions, as a fraction of their variance."""
        squared_change = np.square(masked_values - self.unmasked_values).mean(0).sum()
        return float(squared_change) / self.total_variance

    def mask_terms(self, column: Column, min_count: int) -> FeatureMask:
        """Remove the rare terms of the teacher's `column`."""
        encoder = column.text_encoder
        assert encoder is not None
        bags = extract_frequent_terms(column, self.data, min_count).take(self.row_indices)
        feature_indices = self._find_features(column.name)[-encoder.n_features :]
        values = encoder.transform(bags.drop_null())
        return FeatureMask(column.name, np.asarray(bags.is_valid()), feature_indices, values)

    def mask_levels(self, column: CategoricalColumn, row_indices: Indices) -> FeatureMask:
        """Make the levels that the student's `column` omits unseen, or missing if it is ordered."""
        code: float = UNKNOWN_CATEGORY_CODE
        if column.is_hashed:
            code = UNSEEN_CODE
        elif column.ordered_categories is not None:
            code = np.nan
        is_removed = find_removed_levels(column, self.data[column.name].take(row_indices))
        codes = np.full((is_removed.sum(), 1), code, np.float64)
        return FeatureMask(column.name, is_removed, self._find_features(column.name)[:1], codes)

    def estimate_term_effect(self, mask: FeatureMask) -> float:
        """Return the label variance that the terms removed by `mask` explain; inf if unknown."""
        encoder = self.teacher.model.columns[mask.column_name].text_encoder
        is_labelled = self.data.is_labelled[self.row_indices]
        is_used = mask.is_masked & is_labelled
        if not (encoder and encoder.scorer and is_used.any()):
            return np.inf
        score_features = slice(-encoder.scorer.coefficients.shape[2], None)
        variance = estimate_added_variance(
            labels=self.task.make_label_matrix(self.data.y[self.row_indices[is_used]]),
            base_scores=mask.values[is_labelled[mask.is_masked], score_features],
            added_scores=self.x[np.ix_(is_used, mask.feature_indices[score_features])],
        )
        return variance * float(mask.is_masked.mean())

    def estimate_level_effect(self, column: CategoricalColumn) -> float:
        """Return the label variance that the levels which `column` omits explain; inf if unknown.

        An ordered level has an effect by its rank, even if only one row has it.
        """
        if column.ordered_categories is not None:
            return np.inf
        is_removed = find_removed_levels(column, self.data[column.name])
        row_indices, levels = self._select_repeated_levels(column.name, is_removed)
        if not len(row_indices):
            return 0.0
        x = self.teacher.encode_rows(self.data.take(row_indices))
        masked_x = _apply_masks(x, [self.mask_levels(column, row_indices)])
        labels = self.task.make_label_matrix(self.data.y[row_indices])
        residuals = labels - self.teacher.predict(masked_x).expected_value
        label_variance = self.task.compute_label_variance(self.data.y[self.data.is_labelled])
        return estimate_level_variance(residuals, levels, label_variance) * float(is_removed.mean())

    def _select_repeated_levels(
        self, column_name: str, is_removed: NDArray[np.bool_]
    ) -> tuple[Indices, Indices]:
        """Return the labelled rows that share a removed level, and their sorted level codes."""
        row_indices = np.flatnonzero(is_removed & self.data.is_labelled)
        values = self.data[column_name].take(row_indices)
        levels = np.asarray(values.dictionary_encode().indices, np.int64)
        repeated = np.flatnonzero(np.bincount(levels)[levels] > 1)
        selected = repeated[np.argsort(levels[repeated], kind="stable")][: self.max_rows]
        return row_indices[selected], levels[selected]

    def _find_features(self, column_name: str) -> Indices:
        return np.flatnonzero([name == column_name for name in self.teacher.model.feature_columns])


def _apply_masks(x: Floats, masks: Iterable[FeatureMask]) -> Floats:
    masked_x = x.copy()
    for mask in masks:
        masked_x[np.flatnonzero(mask.is_masked)[:, None], mask.feature_indices] = mask.values
    return masked_x
