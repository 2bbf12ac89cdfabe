"""Features that describe a row's group: the training rows that agree with it in some features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import sum_by_index
from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Support
from tabgrow.features.lookup import find_keys, look_up_rows
from tabgrow.features.target_encoding import OutOfFoldEncoder


class GroupEncoding(NamedTuple):
    """The target and frequency encoding of a set of features, as in `TargetEncoding`."""

    feature_indices: Tensor
    keys: Tensor  # (group,) sorted hashes
    group_values: Tensor  # (group, statistic) for queries
    out_of_fold_values: Tensor  # (training row, statistic)

    def encode_queries(self, x: Tensor) -> Tensor:
        """Return (row, statistic). An unseen group gets 0, as a training row alone in one does."""
        return look_up_rows(self.keys, self.group_values, x[:, self.feature_indices])


class RelativeValue(NamedTuple):
    """A numeric feature minus its mean over the rows with the same value of another feature."""

    feature_index: int
    group_feature_index: int
    keys: Tensor  # (group,) sorted hashes
    means: Tensor  # (group + 1,) the last is that of all rows, for an unseen group

    @classmethod
    def from_rows(
        cls, x: Tensor, weight: Tensor, feature_index: int, group_feature_index: int
    ) -> RelativeValue:
        keys, group_ids = hash_rows(x[:, [group_feature_index]]).unique(return_inverse=True)
        values = x[:, feature_index].double()
        weight = weight * values.isfinite()
        sums = sum_by_index(torch.stack([values.nan_to_num() * weight, weight], 1), group_ids)
        sums = torch.cat([sums, sums.sum(0, keepdim=True)])
        means = sums[:, 0] / sums[:, 1]
        means = means.where(sums[:, 1] > 0, means[-1])
        return cls(feature_index, group_feature_index, keys, means.float())

    def __call__(self, x: Tensor) -> Tensor:
        """Return the values (row, 1)."""
        indices, is_found = find_keys(self.keys, hash_rows(x[:, [self.group_feature_index]]))
        return x[:, [self.feature_index]] - self.means[indices.where(is_found, -1), None]


def fit_group_encodings(
    table: Support, train_indices: Tensor, feature_sets: Sequence[Tensor]
) -> list[GroupEncoding]:
    """Encode the rows of `table` from the labels at `train_indices`, and queries from all."""
    if not feature_sets:
        return []
    encoder = OutOfFoldEncoder(table, train_indices)
    encodings = []
    for feature_indices in feature_sets:
        keys, group_ids = hash_rows(table.x[:, feature_indices]).unique(return_inverse=True)
        statistics = encoder.encode_levels(group_ids, len(keys), min_z_score=None)
        encodings.append(GroupEncoding(feature_indices, keys, *statistics))
    return encodings
