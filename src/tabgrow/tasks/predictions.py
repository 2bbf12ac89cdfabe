"""Typed predictions, which hold either tensors or NumPy arrays.

Compact models use these types, so this module must not import PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.quantiles import locate_quantile_levels
from tabgrow.data.targets import RegressionTarget


class BasePrediction:
    """A dataclass of arrays whose first axis is the row."""

    @classmethod
    def from_predictions(cls, function: Callable[..., Any], *predictions: Self) -> Self:
        """Call `function` for each field, with that field of each prediction as an argument."""
        fields = zip(*(vars(prediction).values() for prediction in predictions), strict=True)
        return cls(*(function(*arrays) for arrays in fields))

    def map_arrays(self, function: Callable[[Any], Any]) -> Self:
        return self.from_predictions(function, self)

    def select_rows(self, rows: Any) -> Self:
        """`rows` is a slice, a mask or an array of indices."""
        return self.map_arrays(lambda array: array[rows])

    def to_numpy(self) -> Any:
        """Return the same type of prediction, with each tensor converted to a NumPy array."""
        return self.map_arrays(lambda tensor: tensor.cpu().numpy())


@dataclass(frozen=True, eq=False)
class ClassPrediction[Array](BasePrediction):
    proba: Array  # (row, class)

    @property
    def expected_value(self) -> Array:
        """The expected one-hot label, of shape (row, class)."""
        return self.proba


@dataclass(frozen=True, eq=False)
class QuantilePrediction[Array](BasePrediction):
    quantiles: Array  # (row, level) at evenly spaced levels, on the scale of `target.encode`
    mean: Array  # (row,) in the target's original units

    @property
    def expected_value(self) -> Array:
        """The mean, of shape (row, 1)."""
        mean: Any = self.mean
        return mean[:, None]


type Prediction[Array] = ClassPrediction[Array] | QuantilePrediction[Array]
type NumpyPrediction = Prediction[NDArray[np.float64]]


def interpolate_quantiles(
    prediction: QuantilePrediction[NDArray[np.float64]],
    levels: Sequence[float],
    target: RegressionTarget,
) -> NDArray[np.float64]:
    """Return the quantiles at `levels` in the target's original units, of shape (row, level)."""
    lower_indices, fractions = locate_quantile_levels(levels, prediction.quantiles.shape[1])
    lower = prediction.quantiles[:, lower_indices]
    upper = prediction.quantiles[:, lower_indices + 1]
    values = target.decode(lower + (upper - lower) * fractions)
    return target.clip_predictions(values, prediction.expected_value)
