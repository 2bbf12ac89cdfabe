"""The group random effects of models from version 0.2.0, where new ones have group encodings."""

from typing import NamedTuple

from torch import Tensor

from tabgrow.features.lookup import look_up_rows


class GroupEffects(NamedTuple):
    """A shift for each group of rows that agree in some features."""

    feature_indices: Tensor
    keys: Tensor  # (group,) sorted hashes
    effects: Tensor  # (group, class) added to logits, or (group, 1) added to quantiles

    def look_up_effects(self, x: Tensor) -> Tensor:
        return look_up_rows(self.keys, self.effects, x[:, self.feature_indices])
