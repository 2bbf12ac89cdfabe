"""The baselines that BETA's paper compares with. No named mode uses them."""

import copy
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from tabgrow.backbones.protocol import Backbone
from tabgrow.utils.stored_names import StoredNamesModule


class ColumnPermutations(StoredNamesModule):
    """Replaces `EncoderNetwork` with one permutation of the columns for each encoder."""

    STORED_NAMES: ClassVar = {"permutations": "orders"}

    def __init__(self, permutations: Tensor) -> None:
        super().__init__()
        self.permutations = nn.Buffer(permutations)  # (encoder, column)

    @classmethod
    def from_kind(
        cls, kind: str, encoder_count: int, column_count: int, generator: Generator
    ) -> ColumnPermutations:
        """Return random permutations for `kind="shuffled"`, and otherwise the identity."""
        if kind == "shuffled":
            return cls(torch.rand(encoder_count, column_count, generator=generator).argsort(1))
        return cls(torch.arange(column_count).repeat(encoder_count, 1))

    def get_categorical_mask(self, input_categorical: Tensor, encoder_index: int) -> Tensor:
        return input_categorical[self.permutations[encoder_index]]

    def forward(
        self, x: Tensor, encoder_index: int, dropout_generator: Generator | None = None
    ) -> Tensor:
        return x[:, self.permutations[encoder_index]]


def make_trainable_copy(backbone: Backbone) -> nn.Module:
    if not isinstance(backbone, nn.Module):
        raise ValueError(
            "backbone_learning_rate > 0 requires a backbone that is a torch.nn.Module, not "
            f"{type(backbone).__name__}. Set backbone_learning_rate=0."
        )
    return copy.deepcopy(backbone).requires_grad_(True)
