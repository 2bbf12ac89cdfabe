"""The rows that one adaptation stage is fitted to, encoded from the training data."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from tabgrow.data.editing import MAX_UNLABELLED_ROWS
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.schema import Schema


class StageRows(NamedTuple):
    schema: Schema  # of the stage's columns
    indices: Tensor  # (row,) into the training data
    base_features: Tensor  # (row, feature) encoded by the schemas before the stage
    new_features: Tensor  # (row, feature) encoded by `schema`
    base_proba: Tensor  # (row, class) from an external estimator; otherwise (row, 0)
    group: Tensor  # (row,) the code of the cross-validation group; NaN if there is none
    time: Tensor  # (row,) the time that decides the folds; NaN if there is none
    y: Tensor  # (row,) encoded; NaN if unlabelled

    def take(self, indices: Tensor) -> StageRows:
        return StageRows(self.schema, *(field[indices] for field in self[1:]))

    def exclude_columns(self, reasons: Mapping[int, ExclusionReason]) -> StageRows:
        """Return the rows without the new columns whose indices are the keys of `reasons`."""
        schema, features = self.schema.exclude_columns(reasons, self.new_features.cpu().numpy())
        return self._replace(schema=schema, new_features=self.new_features.new_tensor(features))


def sample_row_indices(y: NDArray[np.float64], generator: Generator) -> NDArray[np.int64]:
    """Return the indices of all labelled rows and a sample of the others, in random order."""
    order = torch.randperm(len(y), generator=generator).numpy()
    is_unlabelled = np.isnan(y[order])
    return order[~is_unlabelled | (is_unlabelled.cumsum() <= MAX_UNLABELLED_ROWS)]
