"""Encode rows as a fixed number of slots, with zero as the placeholder for an absent value."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.scaling import compute_mean_and_std, find_frequent_levels

MAX_LEVELS = 32
MAX_Z_SCORE = 6
WINSORIZING_QUANTILES = (0.005, 0.995)


class SlotEncoder(NamedTuple):
    categorical: Tensor  # (slot,); the spare slots come last
    mean: Tensor  # (column,)
    scale: Tensor  # (column,)
    levels: Tensor  # (column, MAX_LEVELS) the most frequent codes, padded with NaN

    @classmethod
    def from_features(cls, x: Tensor, categorical: Tensor, slot_count: int) -> SlotEncoder:
        # Outliers would inflate the scale, and compress all other values.
        lower, upper = x.nanquantile(x.new_tensor(WINSORIZING_QUANTILES), 0)
        winsorized = torch.where(lower < upper, x.clamp(lower, upper), x)
        mean, std = compute_mean_and_std(winsorized.nan_to_num(), winsorized.isfinite(), 0)
        levels = x.new_full((x.shape[1], MAX_LEVELS), torch.nan)
        for column_index in categorical.nonzero()[:, 0]:
            frequent_levels = find_frequent_levels(x[:, column_index], MAX_LEVELS)
            levels[column_index, : len(frequent_levels)] = frequent_levels
        return cls(pad(categorical, (0, slot_count - x.shape[1])), mean, std + 1e-12, levels)

    @property
    def slot_count(self) -> int:
        return len(self.categorical)

    def __call__(self, x: Tensor) -> Tensor:
        """Return z-scores and level numbers from 1, of shape (row, slot).

        Missing values, rare levels and spare slots are zero.
        """
        column_count = x.shape[1]
        z_scores = ((x - self.mean) / self.scale).nan_to_num().clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        is_level = x[:, :, None] == self.levels
        level_numbers = (is_level.int().argmax(2) + 1) * is_level.any(2)
        values = torch.where(self.categorical[:column_count], level_numbers, z_scores)
        return pad(values, (0, self.slot_count - column_count))
