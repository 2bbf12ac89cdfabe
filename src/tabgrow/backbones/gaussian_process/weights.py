"""Read and write the built-in backbone's weights."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tabgrow.backbones.gaussian_process.network import (
    VERSION,
    Architecture,
    GaussianProcessBackbone,
)
from tabgrow.utils.seeding import SkipInitialization
from tabgrow.utils.tensor_file import read_tree

BUNDLED_WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
PRETRAINING_CONFIG_KEY = "course"  # in weight files and pretraining checkpoints


def serialize_network(backbone: object) -> dict[str, Any] | None:
    """Return the tree that a model file stores, or None if `backbone` is not the built-in one."""
    if type(backbone) is not GaussianProcessBackbone:
        return None
    return {
        "version": VERSION,
        "architecture": asdict(backbone.architecture),
        "weights": dict(backbone.state_dict()),
    }


def deserialize_network(tree: dict[str, Any]) -> GaussianProcessBackbone:
    """Return a frozen network, on the device of the tensors in `tree`."""
    with SkipInitialization():
        network = GaussianProcessBackbone(Architecture(**tree["architecture"]))
    network.load_state_dict(tree["weights"], assign=True)
    return network.requires_grad_(False)


def load_network(path: Path, device: torch.device | str) -> GaussianProcessBackbone:
    """Load the built-in backbone from the bundled weights, or a file from `tabgrow pretrain`."""
    tree = read_tree(path, "weights", device)
    return deserialize_network(tree[PRETRAINING_CONFIG_KEY] | {"weights": tree["state"]})
