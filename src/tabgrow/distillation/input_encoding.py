"""The student's input layer: piecewise-linear encoding of numbers, and indices of embeddings.

Saved compact models depend on these computations, so they must never change. `onnx/network.py`
expresses the same steps as ONNX nodes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Indices = NDArray[np.int64]

# The layout of one categorical feature's block of rows in the embedding table.
MISSING_INDEX = 0
UNSEEN_INDEX = 1
FIRST_LEVEL_INDEX = 2

MAX_INTERACTION_MAGNITUDE = 1e9


class NumericFeatures(NamedTuple):
    """The numeric features that the student uses, followed by interactions of pairs of features."""

    feature_indices: Indices
    pair_indices: Indices  # (interaction, 2) indices into all features
    is_ratio: NDArray[np.bool_]  # (interaction,) False for a difference

    def compute_values(self, x: Floats) -> Floats:
        """Map `x` (row, feature) to values of shape (numeric feature, row). NaN means missing."""
        values = x.T[self.feature_indices]
        if not len(self.pair_indices):
            return values
        left, right = x.T[self.pair_indices.T]
        with np.errstate(all="ignore"):
            ratios = left / np.maximum(right, 0)
            interactions = np.where(self.is_ratio[:, None], ratios, left - right)
        interactions = interactions.clip(-MAX_INTERACTION_MAGNITUDE, MAX_INTERACTION_MAGNITUDE)
        return np.vstack([values, interactions])


class PiecewiseLinearEncoding(NamedTuple):
    """Bins of numeric features, followed by missing-value indicators.

    A bin's output is `clip((value - lower_edge) / (upper_edge - lower_edge), 0, 1)`. The bins of
    one feature can overlap.
    """

    source_indices: Indices  # (bin,) indices into the numeric features
    lower_edges: Floats  # (bin,)
    upper_edges: Floats  # (bin,)
    fill_values: Floats  # (numeric feature,) replace missing values
    indicator_indices: Indices  # the numeric features that have a missing-value indicator

    def encode_values(self, values: Floats) -> Floats:
        """Map `values` (numeric feature, row) to an array of shape (bin + indicator, row)."""
        bin_count = len(self.source_indices)
        is_missing = np.isnan(values)
        imputed = np.where(is_missing, self.fill_values[:, None], values)
        encoded = np.empty((bin_count + len(self.indicator_indices), values.shape[1]), np.float32)
        # In the default mode, `take` would write to a temporary buffer first.
        bins = imputed.take(self.source_indices, axis=0, out=encoded[:bin_count], mode="clip")
        bins -= self.lower_edges[:, None]
        bins *= 1 / (self.upper_edges - self.lower_edges)[:, None]
        bins.clip(0, 1, out=bins)
        encoded[bin_count:] = is_missing[self.indicator_indices]
        return encoded


class CategoricalFeatures(NamedTuple):
    """The categorical features, each of which has a block of rows in one embedding table."""

    feature_indices: Indices
    offsets: Indices  # (categorical feature,) the first row of each block

    def compute_embedding_indices(self, x: Floats) -> Indices:
        """Map `x` (row, feature) to rows of the table, of shape (row, categorical feature)."""
        # Every negative code is an unseen level. `maximum` propagates NaN, and `fmax` replaces it.
        codes = np.maximum(x[:, self.feature_indices], UNSEEN_INDEX - FIRST_LEVEL_INDEX)
        block_indices = np.fmax(codes + FIRST_LEVEL_INDEX, MISSING_INDEX)
        return block_indices.astype(np.int64) + self.offsets


class InputEncoder(NamedTuple):
    numeric: NumericFeatures
    piecewise: PiecewiseLinearEncoding
    categorical: CategoricalFeatures

    def encode_numeric(self, x: Floats) -> Floats:
        """Map `x` (row, feature) to the dense inputs, of shape (bin + indicator, row)."""
        return self.piecewise.encode_values(self.numeric.compute_values(x))
