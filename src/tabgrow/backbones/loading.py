"""Load a backbone by name."""

from pathlib import Path

import torch

from tabgrow.backbones.gaussian_process.weights import BUNDLED_WEIGHTS_PATH, load_network
from tabgrow.backbones.plugins.checkpoints import PLUGINS, load_plugin
from tabgrow.backbones.protocol import Backbone


def load_backbone(
    choice: str | Backbone = "builtin", device: torch.device | str = "cpu", regression: bool = False
) -> Backbone:
    """Load a frozen backbone.

    Parameters
    ----------
    choice : str or Backbone, default="builtin"
        `"NAME"` for the official weights, or `"NAME:FILE"` for a local file. The names are
        "builtin", "tabpfn-v1", "tabpfn-v2" and "tabicl-v2". A `Backbone` is returned unchanged.
    device : torch.device or str, default="cpu"
        The device for the weights.
    regression : bool, default=False
        Whether to select the official regression weights of "tabpfn-v2" or "tabicl-v2".

    Returns
    -------
    Backbone
        An object that the estimators accept as `backbone`.
    """
    if isinstance(choice, Backbone):
        return choice
    name, _, file_name = str(choice).partition(":")
    path = Path(file_name).expanduser() if file_name else None
    if name == "builtin":
        return load_network(path or BUNDLED_WEIGHTS_PATH, device)
    if name not in PLUGINS:
        raise ValueError(
            f'backbone must be one of {["builtin", *PLUGINS]}, optionally followed by ":FILE", '
            f"or a Backbone object, not {choice!r}."
        )
    return load_plugin(name, path, regression).to(device)
