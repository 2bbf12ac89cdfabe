"""Convert the network's raw outputs to predictions, with one class per task.

Saved compact models depend on these computations, so they must never change. `onnx/heads.py`
expresses the same steps as ONNX nodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.targets import ClassificationTarget, RegressionTarget, Target
from tabgrow.tasks.predictions import ClassPrediction, QuantilePrediction

type Outputs = NDArray[np.float64]  # (row, output)

QUANTILE_COUNT = 16


class ClassificationHead(NamedTuple):
    """The outputs are one logit per class."""

    target: ClassificationTarget

    def make_prediction(self, logits: Outputs) -> ClassPrediction[NDArray[np.float64]]:
        unnormalized = np.exp(logits - logits.max(1, keepdims=True))  # softmax
        return ClassPrediction(
            np.divide(unnormalized, unnormalized.sum(1, keepdims=True), order="C")
        )


class RegressionHead(NamedTuple):
    """The outputs are the standardized mean, the lowest quantile, and increments to the others.

    The increments are taken as absolute values, so that quantiles cannot cross.
    """

    target: RegressionTarget
    center: float  # the mean of the teacher's predicted means
    scale: float  # their standard deviation

    def make_prediction(self, outputs: Outputs) -> QuantilePrediction[NDArray[np.float64]]:
        mean = self.target.clip_to_bounds(self.center + self.scale * outputs[:, 0])
        increments = np.hstack([outputs[:, 1:2], np.abs(outputs[:, 2:])])
        return QuantilePrediction(increments.cumsum(1), mean)


type Head = ClassificationHead | RegressionHead


def make_head(target: Target, baseline: Sequence[float]) -> Head:
    """`baseline` is that of `Student`."""
    if isinstance(target, RegressionTarget):
        return RegressionHead(target, *baseline)
    return ClassificationHead(target)
