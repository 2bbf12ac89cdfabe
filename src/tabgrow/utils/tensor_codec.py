"""Codecs for tensors, and a bounds check for the indices that a file holds."""

from torch import Tensor

from tabgrow.utils.codec import DictOf, Plain

TENSOR = Plain(Tensor)
TENSOR_DICT = DictOf(TENSOR)


def check_indices(indices: Tensor, stop: Tensor | int, name: str, start: int = 0) -> None:
    """Raise IndexError unless `start <= indices < stop`. `name` identifies them in the message."""
    if not ((indices >= start) & (indices < stop)).all():
        raise IndexError(f"{name} has an index that is out of range")
