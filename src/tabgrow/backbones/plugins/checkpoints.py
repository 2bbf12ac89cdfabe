"""Locate, download and load upstream checkpoints. Loading one runs no code from the file."""

import pickle
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import torch

from tabgrow.backbones.plugins.estimators import MultiViewTransformer
from tabgrow.backbones.plugins.transformer import TableTransformer
from tabgrow.utils.extras import require_extra
from tabgrow.utils.memory import raise_if_out_of_memory
from tabgrow.utils.seeding import use_private_generator
from tabgrow.utils.tensor_file import compute_tensor_checksum


@dataclass(frozen=True)
class CheckpointSource:
    location: str  # a repository on the Hugging Face hub, or the URL of a directory
    file_name: str

    @property
    def is_on_hub(self) -> bool:
        return "://" not in self.location

    @property
    def url(self) -> str:
        if self.is_on_hub:
            return f"https://huggingface.co/{self.location}/resolve/main/{self.file_name}"
        return f"{self.location}/{self.file_name}"


@dataclass(frozen=True)
class Plugin:
    module_name: str
    class_name: str
    extra: str  # of the tabgrow package, which installs the upstream one
    classifier: CheckpointSource
    regressor: CheckpointSource | None = None


PLUGINS = {
    "tabpfn-v1": Plugin(
        "tabpfn_v1",
        "TabPFNv1",
        extra="",
        classifier=CheckpointSource(
            "https://github.com/PriorLabs/TabPFN/raw/refs/tags/v1.0.0/tabpfn/models_diff",
            "prior_diff_real_checkpoint_n_0_epoch_42.cpkt",
        ),
    ),
    "tabpfn-v2": Plugin(
        "tabpfn_v2",
        "TabPFNv2",
        extra="tabpfn",
        classifier=CheckpointSource(
            "Prior-Labs/TabPFN-v2-clf", "tabpfn-v2-classifier-finetuned-zk73skhh.ckpt"
        ),
        regressor=CheckpointSource("Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt"),
    ),
    "tabicl-v2": Plugin(
        "tabicl_v2",
        "TabICLv2",
        extra="tabicl",
        classifier=CheckpointSource("jingang/TabICL", "tabicl-classifier-v2-20260212.ckpt"),
        regressor=CheckpointSource("jingang/TabICL", "tabicl-regressor-v2-20260212.ckpt"),
    ),
}


def load_plugin(name: str, path: Path | None, regression: bool) -> TableTransformer:
    """Return a frozen network on the CPU, from `path` or, if that is None, the official file."""
    plugin = PLUGINS[name]
    source = plugin.regressor if regression else plugin.classifier
    if source is None:
        raise ValueError(
            f'backbone="{name}" does not support regression. Use another one, such as "builtin".'
        )
    with require_extra(plugin.extra):
        module = import_module(f"{__package__}.{plugin.module_name}")
    path = path or _fetch_official_checkpoint(name, source)
    checkpoint = _read_checkpoint(name, path, source)
    try:
        with use_private_generator():
            network_class: type[TableTransformer] = getattr(module, plugin.class_name)
            network = network_class.from_checkpoint(checkpoint)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error)
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not a {name} checkpoint: {reason}") from error
    if isinstance(network, MultiViewTransformer):
        network.checkpoint_path = path.absolute()
    network.fingerprint = f"{name} {compute_tensor_checksum(name, network.state_dict())}"
    return network.eval().requires_grad_(False)


def _read_checkpoint(name: str, path: Path, source: CheckpointSource) -> Any:
    if not path.is_file():
        raise FileNotFoundError(
            f'There is no {name} checkpoint at {path}. Pass its path as backbone="{name}:FILE".'
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, OSError) as error:
        raise_if_out_of_memory(error)
        raise ValueError(
            f"{path} is truncated, is not a checkpoint, or contains objects other than tensors and "
            f"primitive values, which are unsafe to load. The official file is {source.url}."
        ) from error


def _fetch_official_checkpoint(name: str, source: CheckpointSource) -> Path:
    """Return the path of the cached file, after downloading it if necessary."""
    path = Path(torch.hub.get_dir(), "checkpoints", source.file_name)
    if path.exists():
        return path
    try:
        if source.is_on_hub:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(source.location, source.file_name))
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(source.url, str(path), progress=False)
    except Exception as error:  # the HTTP libraries' errors have no narrower base class
        if isinstance(error, HTTPError):  # it holds the open response
            error.close()
        raise OSError(
            f"The {name} weights could not be downloaded ({type(error).__name__}). Download "
            f'{source.url} and save it as {path}, or pass a local file as backbone="{name}:FILE".'
        ) from error
    return path
