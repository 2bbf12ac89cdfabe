"""The tabular encoder and the condensation blocks (section 3.3.3)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.tabii.slots import MAX_LEVELS
from tabgrow.utils.stored_names import StoredNamesModule

ROW_WIDTH = 64  # of a row's representation, and of the attention across rows
NAME_GAIN = 6.0  # gives a column name's embedding the initial magnitude of the rest of its token


class RowAttention(StoredNamesModule):
    """Equation 10: a row attends to itself and to the reference rows, which are new rows."""

    STORED_NAMES: ClassVar = {"input_projection": "project", "output_projection": "out"}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.input_projection = nn.Linear(width, 3 * ROW_WIDTH)
        self.output_projection = nn.Linear(ROW_WIDTH, width)

    def forward(self, rows: Tensor, reference_count: int) -> Tensor:
        """Return an update for `rows` (row, width), which start with the reference rows."""
        query, key, value = self.input_projection(self.norm(rows)).chunk(3, 1)
        reference_scores = query @ key[:reference_count].T
        self_scores = (query * key).sum(1, keepdim=True)
        # A reference row would otherwise attend to itself twice.
        is_self = torch.eye(*reference_scores.shape, dtype=torch.bool, device=rows.device)
        scores = torch.cat([self_scores, reference_scores.masked_fill(is_self, -torch.inf)], 1)
        attention = (scores / ROW_WIDTH**0.5).softmax(1)
        attended = attention[:, :1] * value + attention[:, 1:] @ value[:reference_count]
        return self.output_projection(attended)


class TabIINetwork(StoredNamesModule):
    STORED_NAMES: ClassVar = {
        "value_embedding": "embedding",
        "slot_embedding": "column",
        "observed_embedding": "present",
        "prompt_projection": "prompt",
        "adapter_projection": "adapter",
        "column_attention": "across_columns",
        "row_attention": "across_rows",
        "row_projection": "condense",
    }

    def __init__(
        self,
        slot_count: int,
        n_classes: int,
        prompt_width: int,
        adapter_width: int,
        recipe: TabIIRecipe,
    ) -> None:
        """A `prompt_width` or `adapter_width` of 0 omits that input."""
        super().__init__()
        width = recipe.width

        def make_embedding(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(*shape, width) / width**0.5)

        self.value_embedding = make_embedding(slot_count, 1 + MAX_LEVELS)
        self.slot_embedding = make_embedding(slot_count)
        self.prompt_projection = nn.Linear(prompt_width, width) if prompt_width else None
        self.observed_embedding = make_embedding(slot_count)
        self.adapter_projection = nn.Linear(adapter_width, width) if adapter_width else None
        self.column_attention = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 2, dim_feedforward=2 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(recipe.blocks)
        )
        flat_width = (slot_count + bool(prompt_width) + bool(adapter_width)) * width
        row_block_count = recipe.blocks if recipe.row_attention else 0
        self.row_attention = nn.ModuleList(RowAttention(flat_width) for _ in range(row_block_count))
        self.row_projection = nn.Sequential(
            nn.LayerNorm(flat_width), nn.Linear(flat_width, ROW_WIDTH)
        )
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(ROW_WIDTH, n_classes))

    def build_tokens(
        self, x: Tensor, categorical: Tensor, prompt: Tensor, adapter_outputs: Tensor
    ) -> Tensor:
        """Return (row, token, width): a token per slot, then the task's and the adapter's.

        `x` is (row, slot). `prompt` has the task's embedding, and then one for each used slot.
        """
        slot_count = x.shape[1]
        levels = torch.where(categorical, x, 0).long()
        magnitudes = torch.where(categorical, (x > 0).to(x.dtype), x)[..., None]
        slot_indices = torch.arange(slot_count, device=x.device)
        values = magnitudes * self.value_embedding[slot_indices, levels]
        # This distinguishes a value near the mean, whose z-score is near zero, from a placeholder.
        values = values + (x != 0)[..., None] * self.observed_embedding
        slot_tokens = values + self.slot_embedding
        extra_tokens = []
        if self.prompt_projection is not None:
            projected = self.prompt_projection(prompt)
            names = NAME_GAIN * (projected[1:] - projected[:1])
            names = pad(names, (0, 0, 0, slot_count - len(names)))  # spare slots have no name
            slot_tokens = slot_tokens + names * (1 + magnitudes)
            extra_tokens.append(projected[0].expand(len(x), 1, -1))
        if self.adapter_projection is not None:
            extra_tokens.append(self.adapter_projection(adapter_outputs.asinh())[:, None])
        return torch.cat([slot_tokens, *extra_tokens], 1)

    def forward(self, tokens: Tensor, reference_count: int) -> Tensor:
        """Return the paper's representation Z (row, ROW_WIDTH), which `head` maps to logits."""
        for block_index, attend_to_columns in enumerate(self.column_attention):
            tokens = attend_to_columns(tokens)
            if self.row_attention:
                update = self.row_attention[block_index](tokens.flatten(1), reference_count)
                tokens = tokens + update.view_as(tokens)
        return self.row_projection(tokens.flatten(1))
