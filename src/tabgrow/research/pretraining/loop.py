"""The pretraining loop, which is seeded, resumable and independent of the number of workers."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tabgrow.backbones.gaussian_process.weights import PRETRAINING_CONFIG_KEY
from tabgrow.utils.optimizers import SOAP
from tabgrow.utils.progress import ProgressCallback, ignore_progress
from tabgrow.utils.seeding import use_private_generator
from tabgrow.utils.tensor_file import read_tree, write_tree
from tabgrow.utils.threads import limit_threads

STEPS_PER_CHECKPOINT = 100
WARMUP_STEPS = 50
MAX_GRADIENT_NORM = 2.0  # of one task, so that an outlier cannot dominate a step
MAX_DEVICE_WORKERS = 5  # each allocates up to 12 GiB on the device
CPU = torch.device("cpu")

# The configuration fields that have another name in checkpoints and weight files.
_STORED_KEYS = {
    "large_tasks_per_step": "large_tasks",
    "max_staleness": "lag",
    "max_rows": "most_rows",
    "structured_fraction": "structured_share",
    "initial_weights": "start",
    "task_pool_size": "tasks",
    "unlabelled_fraction": "unlabelled_share",
    "degradation_weight": "harm_counts",
}

type FlatArray = NDArray[np.float32]  # one value for each parameter of a network


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(ABC):
    """A network, its task distribution and its training schedule."""

    steps: int
    tasks_per_step: int
    learning_rate: float
    seed: int = 0
    # Counted within `tasks_per_step`. Only these are faster on a GPU, so only they run on one.
    large_tasks_per_step: int = 0
    # A gradient may be applied this many steps late, so that no worker waits for a slow task.
    max_staleness: int = 0

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Return the network to train, initialized from PyTorch's global generator."""

    @abstractmethod
    def sample_loss(
        self, network: Any, rng: Generator, is_large: bool, device: torch.device
    ) -> Tensor:
        """Return the loss of `network` on one task that is sampled with `rng`."""

    def build_seeded_network(self, device: torch.device) -> nn.Module:
        with use_private_generator(self.seed):
            return self.build_network().to(device)

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate of a schedule with linear warmup and linear decay to 0."""
        return self.learning_rate * min(1.0, (step + 1) / WARMUP_STEPS) * (1 - step / self.steps)

    def to_tree(self) -> dict[str, Any]:
        """Return the form in which checkpoints and weight files store the configuration."""
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}


def pretrain_network(
    config: PretrainingConfig,
    output_path: Path,
    device: torch.device,
    worker_count: int = 1,
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Train a network and write its weights, resuming from any `<output_path>.checkpoint`."""
    network = config.build_seeded_network(CPU)
    optimizer = SOAP(dict(network.named_parameters()))
    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    first_step = 0
    if checkpoint_path.exists():
        first_step = _restore_checkpoint(checkpoint_path, config, network, optimizer)
    # The state dict shares memory with the parameters, so the tree is always current.
    tree = {PRETRAINING_CONFIG_KEY: config.to_tree(), "state": network.state_dict()}

    with _start_workers(config, device, worker_count) as submit_step, limit_threads(1):
        pending: deque[tuple[int, Iterator[FlatArray]]] = deque()
        for step in range(first_step, config.steps):
            if step % STEPS_PER_CHECKPOINT == 0:
                training_state = {"optimiser": optimizer.state, "step": step}
                write_tree(checkpoint_path, "checkpoint", tree | training_state)
            weights = parameters_to_vector(network.parameters()).detach().numpy()
            pending.append((step, submit_step(weights, step)))

            # No gradient is pending at a checkpoint, so that a resumed run takes the same steps.
            must_flush = (step + 1) % STEPS_PER_CHECKPOINT == 0 or step + 1 == config.steps
            while len(pending) > (0 if must_flush else config.max_staleness):
                oldest_step, gradients = pending.popleft()
                learning_rate = config.compute_learning_rate(oldest_step)
                optimizer.step(torch.as_tensor(sum(gradients)), learning_rate, oldest_step + 1)
            on_progress("Pretraining", step + 1, config.steps)

    write_tree(output_path, "weights", tree)
    checkpoint_path.unlink(missing_ok=True)


@contextmanager
def _start_workers(
    config: PretrainingConfig, device: torch.device, worker_count: int
) -> Iterator[Callable[[FlatArray, int], Iterator[FlatArray]]]:
    """Yield a function that submits the tasks of a step and returns an iterator of gradients."""
    large_count = config.large_tasks_per_step
    device_worker_count = 0
    if device != CPU and large_count:
        device_worker_count = min(MAX_DEVICE_WORKERS, worker_count // 3)

    with (
        _open_pool(worker_count - device_worker_count) as map_small_tasks,
        _open_pool(device_worker_count)
        if device_worker_count > 1
        else nullcontext(map_small_tasks) as map_large_tasks,
    ):

        def submit_step(weights: FlatArray, step: int) -> Iterator[FlatArray]:
            compute_gradient = partial(_compute_task_gradient, config, weights, step)
            task_indices = range(config.tasks_per_step)
            return chain(
                map_large_tasks(partial(compute_gradient, device), task_indices[:large_count]),
                map_small_tasks(partial(compute_gradient, CPU), task_indices[large_count:]),
            )

        yield submit_step


@contextmanager
def _open_pool(worker_count: int) -> Iterator[Callable[..., Iterator[FlatArray]]]:
    """Yield a `map` function. Workers are processes, since small tasks mostly hold the GIL."""
    if worker_count == 1:
        yield map
        return
    with ProcessPoolExecutor(
        worker_count, get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        yield pool.map


_get_worker_network = cache(PretrainingConfig.build_seeded_network)


def _compute_task_gradient(
    config: PretrainingConfig, weights: FlatArray, step: int, device: torch.device, task_index: int
) -> FlatArray:
    """Return the gradient of one task's loss at `weights`, clipped to `MAX_GRADIENT_NORM`."""
    network = _get_worker_network(config, device)
    parameters = list(network.parameters())
    vector_to_parameters(torch.tensor(weights, device=device), parameters)
    # The seed depends only on the task's position in the run, so resuming samples the same tasks.
    rng = np.random.default_rng([config.seed, step, task_index])
    try:
        loss = config.sample_loss(network, rng, task_index < config.large_tasks_per_step, device)
    except FloatingPointError:  # a kernel that float32 cannot factorize must not abort the run
        return np.zeros_like(weights)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    gradient = torch.cat([part.flatten() for part in gradients])
    clipped = gradient * (MAX_GRADIENT_NORM / gradient.norm()).clamp(max=1)
    return clipped.nan_to_num(0, 0, 0).cpu().numpy()


def _restore_checkpoint(
    path: Path, config: PretrainingConfig, network: nn.Module, optimizer: SOAP
) -> int:
    """Load the state of `network` and `optimizer`, and return the index of the next step."""
    checkpoint = read_tree(path, "checkpoint", CPU)
    stored_config = checkpoint[PRETRAINING_CONFIG_KEY]
    if stored_config != config.to_tree():
        raise ValueError(
            f"The checkpoint {path} was written with other settings: {stored_config}. "
            "Use those settings to resume, or delete the file to restart."
        )
    network.load_state_dict(checkpoint["state"])
    optimizer.state = checkpoint["optimiser"]
    return int(checkpoint["step"])
