"""Convert encoded training rows to tensors."""

from typing import Any

import torch
from numpy.typing import NDArray

from tabgrow.backbones.protocol import Support
from tabgrow.data.schema import Features, Schema
from tabgrow.data.training_data import TrainingData


def make_support(
    data: TrainingData, schema: Schema, x: Features, y: NDArray[Any], device: torch.device
) -> Support:
    """`x` and `y` are the features and the encoded labels of the labelled rows of `data`."""
    arrays = (x, y, data.weight[data.is_labelled], schema.categorical)
    features, labels, weight, categorical = (torch.as_tensor(a, device=device) for a in arrays)
    return Support(features, labels, weight, categorical, data.target.n_classes)
