"""Validate and prepare a PyTorch device before any work is done."""

import threading
from functools import cache

import torch

_LINEAR_ALGEBRA_LOCK = threading.Lock()


def resolve_device(name: torch.device | str) -> torch.device:
    """Return the device `name`, or raise a `ValueError` if it is unsupported or unavailable."""
    if str(name).partition(":")[0] not in {"cpu", "cuda"}:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {name!r}.')
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f'PyTorch finds no device {name!r} on this machine. Use "cpu".')
        with _LINEAR_ALGEBRA_LOCK:
            _load_linear_algebra(device)
    return device


@cache
def _load_linear_algebra(device: torch.device) -> None:
    """Trigger PyTorch's lazy loading of CUDA linear algebra, which is not thread-safe."""
    torch.linalg.cholesky_ex(torch.eye(2, device=device))


def raise_mmap_threshold() -> None:
    """Make glibc reuse freed matrices, instead of unmapping them and page-faulting on new ones.

    Freeing a mapped block raises the dynamic threshold to that block's size, up to 32 MiB (see
    M_MMAP_THRESHOLD in mallopt(3)). The block is never accessed, so it costs no memory or time.
    """
    torch.empty(2**25 - 2**14, dtype=torch.uint8, device="cpu")
