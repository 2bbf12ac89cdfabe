"""Run a plug-in through its upstream estimator, which averages eight preprocessed views."""

import threading
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.plugins.transformer import TableTransformer, insert_absent_classes
from tabgrow.backbones.protocol import Backbone, Context, Support
from tabgrow.backbones.quantiles import QUANTILE_LEVELS
from tabgrow.backbones.scaling import MAX_ABS_VALUE
from tabgrow.utils.seeding import use_private_generator
from tabgrow.utils.warning_filters import ignore_all_warnings

# The upstream estimators save and restore process-wide state (warning filters, attention backend
# flags, and in TabPFN's SVD the global generator), which overlapping calls would leave changed.
_ESTIMATOR_LOCK = threading.Lock()


class MultiViewTransformer(TableTransformer):
    """A network whose upstream package also has a scikit-learn estimator for it."""

    checkpoint_path: Path  # set by `load_plugin`

    @abstractmethod
    def make_estimator(self, categorical_indices: list[int], device: torch.device) -> Any:
        """Return an unfitted upstream estimator with its default settings."""

    @abstractmethod
    def predict_estimator_quantiles(
        self, estimator: Any, x: NDArray[Any], levels: list[float]
    ) -> NDArray[Any]:
        """Return the quantiles (query, level) that the fitted `estimator` predicts."""

    def with_views(self) -> Backbone:
        return _UpstreamEstimatorBackbone(self)


class _UpstreamEstimatorBackbone:
    """Fits the upstream estimator in every call to `predict`. It is not differentiable."""

    def __init__(self, plugin: MultiViewTransformer) -> None:
        self.plugin = plugin
        self.limits = plugin.limits
        self.fingerprint = plugin.fingerprint

    def build_context(self, support: Support) -> Context:
        return {}

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        rows = support.select_rows(self.plugin.resample_by_weight(support))
        support_x = _mask_extreme_values(rows.x)
        unique_labels = rows.y.unique()
        if not _has_varying_column(support_x) or len(unique_labels) < 2:
            return self.plugin.predict(support, context, x)  # the estimators reject such a support
        queries = _mask_extreme_values(x).cpu().numpy()
        categorical_indices = support.categorical.nonzero()[:, 0].tolist()
        # Their warnings describe one context's features, which the user never sees.
        with _ESTIMATOR_LOCK, ignore_all_warnings():
            with use_private_generator():  # both calls can construct the network
                estimator = self.plugin.make_estimator(categorical_indices, x.device)
                estimator.fit(support_x.cpu().numpy(), rows.y.cpu().numpy())
            if support.regression:
                levels = QUANTILE_LEVELS.tolist()
                quantiles = self.plugin.predict_estimator_quantiles(estimator, queries, levels)
                return x.new_tensor(quantiles)
            proba = x.new_tensor(estimator.predict_proba(queries))
        return insert_absent_classes((proba + 1e-12).log(), unique_labels, support.n_classes)

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return self.plugin.embed(support, context, x)


def _mask_extreme_values(x: Tensor) -> Tensor:
    return x.where(x.abs() < MAX_ABS_VALUE, torch.nan).float()


def _has_varying_column(x: Tensor) -> bool:
    minimum = x.nan_to_num(torch.inf).amin(0)
    maximum = x.nan_to_num(-torch.inf).amax(0)
    return bool((minimum < maximum).any())
