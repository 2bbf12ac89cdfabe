"""The pretraining configuration and loss of the discriminant network, which `grow` uses."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import nll_loss

from tabgrow.adaptation.discriminant.network import MAX_EFFECTIVE_LABELS, DiscriminantNetwork
from tabgrow.backbones.loading import load_backbone
from tabgrow.research.pretraining.adaptation_tasks import AdaptationTask, sample_adaptation_task
from tabgrow.research.pretraining.loop import PretrainingConfig
from tabgrow.research.pretraining.prior.sampling import sample_log_integer


@dataclass(frozen=True, kw_only=True)
class AdaptationConfig(PretrainingConfig):
    """The defaults produced the bundled weights."""

    steps: int = 2500
    tasks_per_step: int = 8
    learning_rate: float = 2e-3
    # Tasks are reused, since sampling one takes far longer than computing its gradient.
    task_pool_size: int = 5000
    unlabelled_fraction: float = 0.55  # of tasks in which no adaptation row has a label
    degradation_weight: float = 1.5  # of an increase in loss, relative to an equal decrease

    def build_network(self) -> DiscriminantNetwork:
        return DiscriminantNetwork()

    def sample_loss(
        self, network: DiscriminantNetwork, rng: Generator, is_large: bool, device: torch.device
    ) -> Tensor:
        """Return the relative change from the base model's log loss, for a new sample of labels."""
        task = _get_task(self.seed, int(rng.integers(self.task_pool_size)))
        label_count = 0
        if rng.random() > self.unlabelled_fraction:
            label_count = sample_log_integer(rng, 10, MAX_EFFECTIVE_LABELS)
        labelled_indices = torch.as_tensor(rng.permutation(len(task.y))[:label_count])
        discriminant = network(task.moments, labelled_indices, task.y[labelled_indices])
        log_proba = discriminant(task.query_residuals, task.query_base_log_proba)

        base_loss = nll_loss(task.query_base_log_proba, task.query_y)
        adapted_loss = nll_loss(log_proba, task.query_y)
        change = (adapted_loss - base_loss) / (base_loss + 0.15)
        return change * (self.degradation_weight if change > 0 else 1.0)


@cache
def _get_task(seed: int, task_index: int) -> AdaptationTask:
    return sample_adaptation_task(np.random.default_rng([seed, task_index]), load_backbone())
