"""Look up rows in a table that is keyed by their hashes."""

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows


def look_up_rows(sorted_keys: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """Return the row of `values` for each row of `x`, or zeros if its hash is not a key."""
    indices, is_found = find_keys(sorted_keys, hash_rows(x))
    return values[indices] * is_found[:, None]


def find_keys(sorted_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return a valid index into `sorted_keys` for each key, and whether the key is at it."""
    indices = torch.searchsorted(sorted_keys, keys).clamp(max=len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == keys
