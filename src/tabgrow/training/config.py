"""The settings of one call to `fit_model`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tabgrow.adaptation.stage import StageConfig
from tabgrow.backbones.protocol import Backbone
from tabgrow.ensemble.options import FitOptions


class Baseline(NamedTuple):
    """A grown model's predictions for a batch, with which its refitted last stage is compared."""

    indices: NDArray[np.int64]  # of the batch's rows in the training data
    prediction: Any
    validation_prediction: Any  # without the labels of those rows


@dataclass(frozen=True)
class FitConfig:
    options: FitOptions  # the recipe, the seed, the progress callback and the deadline
    backbone: Backbone
    device: torch.device
    has_feature_names: bool
    stages: Sequence[StageConfig] = ()  # by default, the method of the previous model
    baseline: Baseline | None = None
