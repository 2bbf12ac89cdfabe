"""TabPFN v2, through the upstream `tabpfn` package."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tabpfn import TabPFNClassifier, TabPFNRegressor
from tabpfn.architectures.interface import PerformanceOptions
from tabpfn.architectures.tabpfn_v2 import TabPFNV2, TabPFNV2Config, get_architecture, parse_config
from tabpfn.base import ModelSpecs
from tabpfn.model_loading import load_model
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.plugins.estimators import MultiViewTransformer
from tabgrow.backbones.protocol import Limits
from tabgrow.backbones.quantiles import QUANTILE_LEVELS, interpolate_rows


class TabPFNv2(MultiViewTransformer):
    temperature = 0.9
    outlier_sigmas = 12.0
    borders: Tensor  # of the histogram buckets for which a regressor predicts logits

    def __init__(self, config: TabPFNV2Config) -> None:
        super().__init__()
        self.limits = Limits(
            columns=500,
            classes=config.max_num_classes,
            regression=not config.max_num_classes,
            latent=16,  # each pair of columns is a token, so 100 would cost six times as much
            at_once=1,
            rows=10_000,
        )
        self.network = _use_cpu_embeddings(get_architecture(config))
        self.state_width = config.emsize

    @classmethod
    def from_checkpoint(cls, checkpoint: Any) -> Self:
        if (name := checkpoint.get("architecture_name", "tabpfn_v2")) != "tabpfn_v2":
            raise ValueError(f"its architecture is {name!r}, which is a later TabPFN version")
        config, _ = parse_config(checkpoint["config"])
        plugin = cls(config)
        state = checkpoint["state_dict"]
        plugin.network.load_state_dict(
            {key: tensor for key, tensor in state.items() if "criterion." not in key}
        )
        if plugin.limits.regression:
            plugin.register_buffer("borders", state["criterion.borders"].float())
        return plugin

    def make_estimator(self, categorical_indices: list[int], device: torch.device) -> Any:
        regression = self.limits.regression
        # Pass a loaded model: given the path of a missing file, the estimator would download it.
        network, buckets, *configs = load_model(
            path=self.checkpoint_path, estimator_type="regressor" if regression else "classifier"
        )
        specs = ModelSpecs(_use_cpu_embeddings(network), *configs, buckets if regression else None)
        estimator_class = TabPFNRegressor if regression else TabPFNClassifier
        return estimator_class(
            model_path=specs,
            categorical_features_indices=categorical_indices,
            device=device,
            inference_precision=torch.float32,
            ignore_pretraining_limits=True,  # for its CPU row limit; `limits` enforces the others
        )

    def predict_estimator_quantiles(
        self, estimator: Any, x: NDArray[Any], levels: list[float]
    ) -> NDArray[Any]:
        return np.column_stack(estimator.predict(x, output_type="quantiles", quantiles=levels))

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        results = self.network(
            x[:, None],
            y[:, None],
            only_return_standard_out=False,
            # Storing every layer's activations for the backward pass would take several GB.
            performance_options=PerformanceOptions(force_recompute_layer=torch.is_grad_enabled()),
        )
        outputs = results["standard"][:, 0]
        if self.limits.regression:
            cdf = pad((outputs / self.temperature).softmax(1).cumsum(1), (1, 0))
            outputs = interpolate_rows(QUANTILE_LEVELS, cdf, self.borders.expand_as(cdf))
        return outputs, results["test_embeddings"][:, 0]


class _DeviceIndependentNetwork(TabPFNV2):  # type: ignore[misc]
    def add_column_embeddings(self, tokens: Tensor) -> Tensor:
        """Sample on the CPU. Upstream uses the input's device, and a GPU gives other numbers."""
        *_, n_columns, width = tokens.shape
        generator = torch.Generator().manual_seed(self.seed)
        embeddings = torch.randn(n_columns, width // 4, generator=generator)
        return tokens + self.feature_positional_embedding_embeddings(embeddings.to(tokens))


def _use_cpu_embeddings(network: Any) -> Any:
    network.__class__ = _DeviceIndependentNetwork
    return network
