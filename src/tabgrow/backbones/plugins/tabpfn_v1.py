"""A reimplementation of TabPFN v1, whose package fails to import with current PyTorch.

The layers have the names that they have in the upstream checkpoint.
"""

from typing import Any, Self

from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from tabgrow.backbones.plugins.transformer import TableTransformer
from tabgrow.backbones.protocol import Limits

OFFICIAL_CONFIG = {
    "emsize": 512,
    "nhead": 4,
    "nlayers": 12,
    "nhid_factor": 2,
    "num_features": 100,
    "max_num_classes": 10,
}
# A checkpoint that was trained with any of these options has different input layers.
UNSUPPORTED_OPTIONS = (
    "canonical_y_encoder",
    "nan_prob_no_reason",
    "nan_prob_a_reason",
    "nan_prob_unknown_reason",
)


class _TransformerLayer(nn.Module):
    """Every row attends only to the support, so queries never affect each other."""

    def __init__(self, width: int, n_heads: int, hidden_width: int) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(width, n_heads)
        self.linear1 = nn.Linear(width, hidden_width)
        self.linear2 = nn.Linear(hidden_width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, rows: Tensor, support: Tensor) -> Tensor:
        rows = self.norm1(rows + self.self_attn(rows, support, support, need_weights=False)[0])
        return self.norm2(rows + self.linear2(gelu(self.linear1(rows))))


class TabPFNv1(TableTransformer):
    temperature = 0.8

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["emsize"]
        hidden_width = width * config["nhid_factor"]
        max_columns = config["num_features"]
        max_classes = config["max_num_classes"]
        self.limits = Limits(
            columns=max_columns, classes=max_classes, latent=max_columns, at_once=1, rows=1024
        )
        self.state_width = width
        self.encoder = nn.Linear(max_columns, width)
        self.y_encoder = nn.Linear(1, width)
        self.layers = nn.ModuleList(
            _TransformerLayer(width, config["nhead"], hidden_width)
            for _ in range(config["nlayers"])
        )
        self.decoder = nn.Sequential(
            nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, max_classes)
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Any) -> Self:
        state, _, config = checkpoint
        if options := [name for name in UNSUPPORTED_OPTIONS if config.get(name)]:
            raise ValueError(f"it was trained with the unsupported options {options}")
        state = {
            name.replace("module.", "").removeprefix("transformer_encoder."): tensor
            for name, tensor in state.items()
            if "criterion." not in name
        }
        network = cls(config)
        network.load_state_dict(state)
        return network

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        n_support = len(y)
        n_columns = x.shape[1]
        max_columns = self.encoder.in_features
        # In pretraining, tables were zero-padded to `max_columns` and scaled up to compensate.
        x = pad(x.nan_to_num() * (max_columns / n_columns), (0, max_columns - n_columns))
        rows = self.encoder(x) + pad(self.y_encoder(y[:, None]), (0, 0, 0, len(x) - n_support))
        for layer in self.layers[:-1]:
            rows = layer(rows, rows[:n_support])
        queries = self.layers[-1](rows[n_support:], rows[:n_support])
        return self.decoder(queries), queries
