"""The rows that both adaptation methods take: base features, new features and base predictions."""

from typing import NamedTuple

import torch
from torch import Tensor

UNLABELLED = -1
FOLD_COUNT = 5
MIN_PROBABILITY = 1e-5  # so that new evidence can override a base probability of 0 or 1


class ValidationGroups(NamedTuple):
    """Sets of dependent rows, which cross-validation never splits.

    A group is an entity, a time bin, or the duplicates of one row.
    """

    group_ids: Tensor  # (row,)
    fold_ids: Tensor  # (row,)
    independent_indices: Tensor  # the rows that significance tests may treat as independent


class AdaptationRows(NamedTuple):
    base_features: Tensor  # (row, base feature); NaN where missing
    new_features: Tensor  # (row, new feature); NaN where missing
    base_proba: Tensor  # (row, class) the base model's prediction

    def take(self, indices: Tensor | slice) -> AdaptationRows:
        return AdaptationRows(*(field[indices] for field in self))

    def split(self, block_size: int) -> list[AdaptationRows]:
        starts = range(0, len(self.base_features), block_size)
        return [self.take(slice(start, start + block_size)) for start in starts]

    @property
    def all_features(self) -> Tensor:
        return torch.cat([self.base_features, self.new_features], 1)

    @property
    def base_log_proba(self) -> Tensor:
        return compute_log_proba(self.base_proba)


def compute_log_proba(proba: Tensor) -> Tensor:
    """Return finite, normalized log probabilities for `proba` (row, class)."""
    return (proba + MIN_PROBABILITY).log().log_softmax(1)
