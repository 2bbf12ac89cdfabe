"""Decouple the attribute names of a PyTorch module from its keys in released files."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn


class StoredNamesModule(nn.Module):
    """A module that registers its parameters, buffers and submodules under `STORED_NAMES`.

    Unlike `state_dict` hooks, this also covers optimizer checkpoints, which use parameter names.
    """

    # Maps an attribute name to its stored name, where the two differ.
    STORED_NAMES: ClassVar[Mapping[str, str]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(self.STORED_NAMES.get(name, name), value)

    def __getattr__(self, name: str) -> Any:
        if name in self.STORED_NAMES:  # an optional part that is None is a plain attribute
            return getattr(self, self.STORED_NAMES[name])
        return super().__getattr__(name)
