"""The generated features that ensemble members receive after the table's own columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.protocol import Support
from tabgrow.features.group_statistics import GroupEncoding, RelativeValue, fit_group_encodings
from tabgrow.features.interactions import Interactions
from tabgrow.features.target_encoding import TargetEncoding, fit_target_encodings


class GeneratedFeatures(NamedTuple):
    target_encodings: Sequence[TargetEncoding] = ()
    interactions: Interactions | None = None
    group_encodings: Sequence[GroupEncoding] = ()
    relative_values: Sequence[RelativeValue] = ()

    @property
    def encodings(self) -> list[TargetEncoding | GroupEncoding]:
        """The features that depend on labels."""
        return [*self.target_encodings, *self.group_encodings]

    @property
    def combined_count(self) -> int:
        """The number of features that come from a search over combinations. They are the last."""
        encoded_count = sum(encoding.group_values.shape[1] for encoding in self.group_encodings)
        interaction_count = len(self.interactions.operators) if self.interactions else 0
        return encoded_count + interaction_count + len(self.relative_values)

    def transform_queries(self, x: Tensor) -> Tensor:
        """Return `x` followed by the generated features, of shape (row, feature)."""
        return self._append_features(x, [encoding.encode_queries(x) for encoding in self.encodings])

    def transform_training_rows(self, rows: Support) -> Support:
        """Like `transform_queries`, with out-of-fold encodings for the fitted `rows`."""
        encoded = [encoding.out_of_fold_values for encoding in self.encodings]
        x = self._append_features(rows.x, encoded)
        generated_count = x.shape[1] - rows.x.shape[1]
        return replace(rows, x=x, categorical=pad(rows.categorical, (0, generated_count)))

    def refit_encodings(self, table: Support) -> GeneratedFeatures:
        """Return the same features, with the statistics of all labels of another `table`."""
        indices = torch.arange(len(table.y), device=table.y.device)
        feature_sets = [encoding.feature_indices for encoding in self.group_encodings]
        return self._replace(
            target_encodings=fit_target_encodings(table, indices),
            group_encodings=fit_group_encodings(table, indices, feature_sets),
        )

    def _append_features(self, x: Tensor, encoded: list[Tensor]) -> Tensor:
        computed = [compute(x) for compute in (self.interactions, *self.relative_values) if compute]
        if not encoded and not computed:
            return x
        x = torch.cat([x, *encoded, *computed], 1)
        for encoding in self.target_encodings:
            encoding.mask_rare_levels(x)
        return x
