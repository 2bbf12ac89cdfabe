"""In-context baselines at full size with random weights, so that only their timings are valid."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import torch

# The upstream estimators load their weights only from a file.
_CHECKPOINT_DIRECTORY = tempfile.TemporaryDirectory()


def build_lightpfn(X: pd.DataFrame, thread_count: int) -> Any:
    from lightpfn import Config, LightPFN, LightPFNClassifier

    network = LightPFN(Config(row_refine=True, row_mode="summary", icl_drop_blocks=1))
    return LightPFNClassifier(model=network, device="cpu", n_threads=thread_count)


def build_tabicl(X: pd.DataFrame, thread_count: int) -> Any:
    from tabicl import TabICLClassifier
    from tabicl._model.tabicl import TabICL

    config = {"row_rope_interleaved": False}
    path = _write_checkpoint("tabicl", config, TabICL(**config))
    return TabICLClassifier(
        model_path=path, allow_auto_download=False, device="cpu", n_jobs=thread_count
    )


def build_tabpfn(X: pd.DataFrame, thread_count: int) -> Any:
    from tabpfn import TabPFNClassifier
    from tabpfn.architectures.tabpfn_v2 import get_architecture, parse_config

    torch.set_num_threads(thread_count)
    config = {"max_num_classes": 10, "num_buckets": 1000}
    path = _write_checkpoint("tabpfn", config, get_architecture(parse_config(config)[0]))
    return TabPFNClassifier(model_path=path, device="cpu", ignore_pretraining_limits=True)


def _write_checkpoint(name: str, config: dict[str, Any], network: torch.nn.Module) -> Path:
    path = Path(_CHECKPOINT_DIRECTORY.name, f"{name}.ckpt")
    torch.save({"config": config, "state_dict": network.state_dict()}, path)
    return path
