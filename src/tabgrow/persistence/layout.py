"""The stored fields of a `Model` in format 3. Once released, a key here never changes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tabgrow.backbones.protocol import Backbone
from tabgrow.data.serialization import serialize_data
from tabgrow.data.targets import Target
from tabgrow.data.training_data import TrainingData
from tabgrow.persistence.codecs import CHANGE, SCHEMA, TARGET
from tabgrow.persistence.components import GROUP_DETECTOR
from tabgrow.persistence.registry import make_backbone_codec, make_predictor_codec
from tabgrow.tasks.factory import make_task
from tabgrow.training.model import Model
from tabgrow.utils.codec import STRING, Custom, ListOf, Nullable, Record, StoredAs, Tree
from tabgrow.utils.tensor_codec import TENSOR


def encode_model(model: Model, backbones: Mapping[str, Backbone]) -> Tree:
    """The file refers to each backbone by its key in `backbones`."""
    return _make_model_codec(model.target, model.backbone, backbones).encode(model)


def decode_model(stored: Tree, backbones: Mapping[str, Backbone]) -> Model:
    target, backbone = TARGET.decode(stored["target"]), backbones[stored["backbone"]]
    return _make_model_codec(target, backbone, backbones).decode(stored)


def _make_model_codec(
    target: Target, backbone: Backbone, backbones: Mapping[str, Backbone]
) -> Record:
    return Record(
        Model,
        target=TARGET,
        schema=SCHEMA,
        backbone=make_backbone_codec(backbones),
        predictor=make_predictor_codec(make_task(target), backbone, backbones),
        stored_data=StoredAs("training_data", Custom(_encode_data, _decode_data)),
        groups=Nullable(GROUP_DETECTOR),
        dropped_columns=StoredAs("dropped", ListOf(STRING)),
        change=Nullable(CHANGE),
    )


def _encode_data(data: TrainingData | bytes) -> Tensor:
    content = data if isinstance(data, bytes) else serialize_data(data)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _decode_data(stored: Tensor) -> bytes:
    return TENSOR.decode(stored).cpu().numpy().tobytes()
