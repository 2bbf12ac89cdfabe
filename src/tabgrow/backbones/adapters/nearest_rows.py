"""A context of each query's nearest rows. It is slow; routing approximates it with shared ones."""

import torch
from torch import Tensor

from tabgrow.backbones.adapters.base import BackboneAdapter
from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.protocol import Backbone, Context, Support
from tabgrow.backbones.scaling import standardize_columns

MISSING_LEVEL = -2  # differs from every category code


class NearestRowsAdapter(BackboneAdapter):
    """Measures the Euclidean distance between z-scores and one-hot encoded levels."""

    def __init__(self, inner: Backbone, n_rows: int) -> None:
        super().__init__(inner)
        self.n_rows = n_rows

    def build_context(self, support: Support) -> Context:
        return self.inner.build_context(support) if len(support.y) <= self.n_rows else {}

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        n_support = len(support.y)
        if n_support <= self.n_rows:
            return self.inner.predict(support, context, x)
        rows = torch.cat([support.x.to(x.dtype), x]).detach()
        z_scores = standardize_columns(rows[:, ~support.categorical], n_support).nan_to_num()
        levels = rows[:, support.categorical].nan_to_num(MISSING_LEVEL)
        outputs = []
        for query_index, row_index in enumerate(range(n_support, len(rows))):
            distances = compute_squared_distances(z_scores[row_index, None], z_scores[:n_support])[
                0
            ]
            distances += 2 * (levels[:n_support] != levels[row_index]).sum(1)
            neighbors = support.select_rows(distances.argsort(stable=True)[: self.n_rows])
            local_context = self.inner.build_context(neighbors)
            outputs.append(self.inner.predict(neighbors, local_context, x[[query_index]]))
        return torch.cat(outputs)
