"""The pretraining configuration and loss of the built-in backbone."""

from dataclasses import dataclass, field

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy

from tabgrow.backbones.gaussian_process.inference import MAX_EXACT_ROWS
from tabgrow.backbones.gaussian_process.network import (
    MAX_ROUNDS,
    Architecture,
    GaussianProcessBackbone,
)
from tabgrow.backbones.loading import load_backbone
from tabgrow.backbones.quantiles import QUANTILE_LEVELS
from tabgrow.research.pretraining.backbone_tasks import BackboneTask, sample_backbone_task
from tabgrow.research.pretraining.loop import PretrainingConfig
from tabgrow.research.pretraining.prior.sampling import sample_log_integer
from tabgrow.research.pretraining.prior.structured_tables import sample_structure_names
from tabgrow.research.pretraining.width_expansion import copy_expanded_weights

MIN_SMALL_TASK_ROWS = 100
MAX_SMALL_TASK_ROWS = 1600


@dataclass(frozen=True, kw_only=True)
class BackboneConfig(PretrainingConfig):
    """The defaults produced the bundled weights, from those of 0.1.0 at twice the widths."""

    steps: int = 1770
    tasks_per_step: int = 13
    learning_rate: float = 1e-3
    seed: int = 1
    large_tasks_per_step: int = 1
    max_staleness: int = 3
    max_rows: int = 6000
    architecture: Architecture = field(default_factory=Architecture)
    structured_fraction: float = 0.2  # of tasks with entities, time or distribution shift
    # "builtin" or "builtin:FILE", with the same widths or half of them. None initializes randomly.
    initial_weights: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.structured_fraction <= 1:
            raise ValueError(
                f"--structured-share must be from 0 to 1, but got {self.structured_fraction}."
            )

    def build_network(self) -> GaussianProcessBackbone:
        network = GaussianProcessBackbone(self.architecture)
        if self.initial_weights is not None:
            copy_expanded_weights(load_initial_network(self.initial_weights), network)
        return network

    def sample_loss(
        self, network: GaussianProcessBackbone, rng: Generator, is_large: bool, device: torch.device
    ) -> Tensor:
        # The number of rounds is random, so that the network can stop after any of them.
        if is_large:
            row_count = sample_log_integer(rng, MAX_EXACT_ROWS + 1, self.max_rows)
            round_count = sample_log_integer(rng, 4, 7)
        else:
            max_rows = min(self.max_rows, MAX_SMALL_TASK_ROWS)
            row_count = sample_log_integer(rng, MIN_SMALL_TASK_ROWS, max_rows)
            round_count = sample_log_integer(rng, 3, MAX_ROUNDS)
        network = network.for_training().with_rounds(round_count)
        is_structured = rng.random() < self.structured_fraction
        structure_names = sample_structure_names(rng) if is_structured else ()
        task = sample_backbone_task(rng, row_count, device, structure_names)
        query_loss, leave_one_out_loss = compute_task_losses(network, task)
        # With a relative loss, halving a small error counts nearly as much as halving a large one.
        return query_loss / (leave_one_out_loss + 0.08)


def load_initial_network(name: str) -> GaussianProcessBackbone:
    # The name is checked first, since loading a plug-in may download it.
    network = load_backbone(name) if name.partition(":")[0] == "builtin" else None
    if not isinstance(network, GaussianProcessBackbone):
        raise ValueError(f'--start must be "builtin" or "builtin:FILE", but got {name!r}.')
    return network


def compute_task_losses(
    network: GaussianProcessBackbone, task: BackboneTask
) -> tuple[Tensor, Tensor]:
    """Return the weighted mean loss of the queries, and the leave-one-out loss of the support."""
    context = network.build_context(task.support)
    outputs = network.predict(task.support, context, task.query_x)
    if task.support.regression:  # twice the mean pinball loss approximates the CRPS
        residuals = (task.query_y[:, None] - outputs) / (task.support.y.std(correction=0) + 0.05)
        levels = QUANTILE_LEVELS.to(residuals.device)
        losses = 2 * torch.maximum(levels * residuals, (levels - 1) * residuals).mean(1)
    else:
        losses = cross_entropy(outputs, task.query_y, reduction="none")
    return losses @ task.query_weight / task.query_weight.sum(), context["loss"].mean()
