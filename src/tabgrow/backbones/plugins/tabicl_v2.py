"""TabICL v2, through the upstream `tabicl` package."""

from typing import Any, Self

import torch
from numpy.typing import NDArray
from tabicl import TabICLClassifier, TabICLRegressor
from tabicl._model.tabicl import TabICL
from torch import Tensor, nn

from tabgrow.backbones.plugins.estimators import MultiViewTransformer
from tabgrow.backbones.protocol import Limits
from tabgrow.backbones.quantiles import QUANTILE_LEVELS, interpolate_rows


class TabICLv2(MultiViewTransformer):
    temperature = 0.9
    variance_correction = 0

    def __init__(self, network: TabICL) -> None:
        super().__init__()
        self.network = network
        max_classes = network.max_classes
        self.limits = Limits(
            columns=500, classes=max_classes, regression=not max_classes, latent=32, at_once=1
        )
        self.state_width = self.network.embed_dim * self.network.row_num_cls
        # Without its decoder, the network returns its last hidden state.
        self.decoder = self.network.icl_predictor.decoder
        self.network.icl_predictor.decoder = nn.Identity()

    @classmethod
    def from_checkpoint(cls, checkpoint: Any) -> Self:
        # Recomputing activations in the backward pass saves several GB.
        network = TabICL(**checkpoint["config"] | {"recompute": True, "dropout": 0.0})
        network.load_state_dict(checkpoint["state_dict"])
        return cls(network)

    def make_estimator(self, categorical_indices: list[int], device: torch.device) -> Any:
        estimator_class = TabICLRegressor if self.limits.regression else TabICLClassifier
        return estimator_class(
            model_path=self.checkpoint_path, allow_auto_download=False, use_amp=False, device=device
        )

    def predict_estimator_quantiles(
        self, estimator: Any, x: NDArray[Any], levels: list[float]
    ) -> NDArray[Any]:
        return estimator.predict(x, "quantiles", levels)

    def train(self, mode: bool = True) -> Self:
        """Stay in training mode. In eval mode the network has no gradients, and uses bfloat16."""
        return super().train(True)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        state = self.network(x.nan_to_num()[None], y[None])[0]
        outputs = self.decoder(state)
        if self.limits.regression:  # the outputs are quantiles at other levels, and may cross
            levels = torch.linspace(0, 1, outputs.shape[1] + 2)[1:-1].to(outputs).expand_as(outputs)
            outputs = interpolate_rows(QUANTILE_LEVELS, levels, outputs.sort().values)
        return outputs, state
