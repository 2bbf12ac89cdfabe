"""Draw random numbers without changing the global generators, which belong to the user."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch.overrides import TorchFunctionMode

# The "Random sampling" section of PyTorch's reference.
_SAMPLING_FUNCTIONS = frozenset(
    getattr(namespace, name)
    for namespace, names in [
        (torch, "bernoulli multinomial normal poisson rand randint randn randperm"),
        (torch, "rand_like randint_like randn_like"),
        (torch.Tensor, "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_"),
        (torch.Tensor, "multinomial normal_ random_ uniform_"),
    ]
    for name in names.split()
)


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    """Return an integer seed drawn from a scikit-learn `random_state` parameter."""
    # With None, scikit-learn would draw from NumPy's global generator and so change it.
    source = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(source.randint(2**31 - 1))


def use_private_generator(seed: int = 0) -> TorchFunctionMode:
    """Return a context manager in which the calling thread draws from a private CPU generator.

    Layer constructors take no generator. Seeding the global one and restoring it would race with
    other threads. The numbers equal those after `torch.manual_seed(seed)`. Dropout accepts no
    generator, so it is not covered.
    """
    return _PrivateGeneratorMode(seed)


class _PrivateGeneratorMode(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # The random functions of `torch.nn.init` always pass `generator`.
        is_random = "generator" in kwargs or function in _SAMPLING_FUNCTIONS
        if is_random and kwargs.get("generator") is None:
            device = args[0].device if args and torch.is_tensor(args[0]) else kwargs.get("device")
            if torch.device(device or torch.get_default_device()).type == "cpu":
                kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


class SkipInitialization(TorchFunctionMode):
    """A context manager that skips the random initialization of layers whose weights are loaded.

    The meta device also skips it, but takes longer to set up than a small table takes to fit.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.nn.init.uniform_, torch.nn.init.kaiming_uniform_):
            return None
        return function(*args, **kwargs or {})
