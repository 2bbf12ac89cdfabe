"""Select the analysis for a target, and score a model with it."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.analysis.tasks.base import TaskAnalysis
from tabgrow.analysis.tasks.classification import ClassificationAnalysis
from tabgrow.analysis.tasks.regression import RegressionAnalysis
from tabgrow.data.targets import RegressionTarget, Target
from tabgrow.training.model import Model


def make_task_analysis(target: Target) -> TaskAnalysis:
    if isinstance(target, RegressionTarget):
        return RegressionAnalysis(target)
    return ClassificationAnalysis(target)


def score_model(model: Model, x: Tensor, y: NDArray[np.float64]) -> dict[str, float]:
    """Return the metrics that are defined for features `x` and class indices or values `y`."""
    analysis = make_task_analysis(model.target)
    predicted = analysis.to_matrix(model.predict(x).to_numpy())
    metrics = analysis.compute_metrics(analysis.cast_labels(y), predicted)
    return {name: value for name, value in metrics.items() if np.isfinite(value)}
