"""Read and write the files of `array_file.py` with PyTorch tensors in place of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tabgrow.utils.array_file import (
    ArrayFile,
    PathOrFile,
    compute_array_checksum,
    read_arrays,
    write_arrays,
)


def write_tree(target: PathOrFile, kind: str, tree: Any, mode: int | None = None) -> None:
    write_arrays(target, kind, tree, mode, _to_array)


def read_tree(source: PathOrFile, kind: str, device: torch.device | str = "cpu") -> Any:
    return decode_tensor_tree(read_arrays(source, kind), device)


def decode_tensor_tree(file: ArrayFile, device: torch.device | str) -> Any:
    # `torch.tensor` copies, which restores the memory alignment that the saved tensors had.
    return file.decode_tree(lambda array: torch.tensor(array, device=device))


def compute_tensor_checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    arrays = {name: _to_array(tensor) for name, tensor in tensors.items()}
    return compute_array_checksum(text, arrays)


def _to_array(value: object) -> Any:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else None
