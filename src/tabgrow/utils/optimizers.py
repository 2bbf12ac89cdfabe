"""The AdamW and SOAP optimizers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

SOAP_MOMENTUM_RATE = 0.05  # 1 - beta1
SOAP_SECOND_MOMENT_RATE = 0.01  # 1 - beta2, also for the preconditioners
SOAP_EPSILON = 1e-6
SOAP_MAX_UPDATE = 2  # for each coordinate of the eigenbasis, in units of the learning rate
SOAP_FIRST_BASIS_STEP = 10  # the eigenbases are computed at this step, whatever the interval
# The suffix of each field of `_SOAPState` in `SOAP.state`, and so in checkpoints.
_STATE_KEYS = ("momentum", "power", "left", "right", "left_basis", "right_basis")


class AdamW:
    """The state for PyTorch's functional `adamw`, with the default beta1 and epsilon.

    Unlike that function, `torch.optim.AdamW` imports PyTorch's compiler. That takes over a second,
    and with Triton installed it prints a page of warnings at exit.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        weight_decay: float = 0.0,
        second_moment_decay: float = 0.999,
    ) -> None:
        self.parameters = list(parameters)
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.second_moment_decay = second_moment_decay
        self.first_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.second_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.step_counts = [torch.zeros((), device="cpu") for _ in self.parameters]
        # The fused kernel is several times faster on a CPU. None selects PyTorch's default.
        is_fusable = all(p.is_cpu and p.is_contiguous() for p in self.parameters)
        self.fused = True if is_fusable else None

    @torch.no_grad()
    def step(self, learning_rate_multiplier: float = 1.0) -> None:
        """Update each parameter that has a gradient."""
        gradients = {
            index: parameter.grad.contiguous()
            for index, parameter in enumerate(self.parameters)
            if parameter.grad is not None
        }
        adamw(
            params=[self.parameters[index] for index in gradients],
            grads=list(gradients.values()),
            exp_avgs=[self.first_moments[index] for index in gradients],
            exp_avg_sqs=[self.second_moments[index] for index in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self.step_counts[index] for index in gradients],
            fused=self.fused,
            amsgrad=False,
            beta1=0.9,
            beta2=self.second_moment_decay,
            lr=learning_rate_multiplier * self.learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class _SOAPState(NamedTuple):
    """The state for one parameter, whose gradient G is reshaped to a matrix (m, n)."""

    momentum: Tensor  # (m, n), in the original basis
    second_moment: Tensor  # (m, n), in the eigenbasis
    left_preconditioner: Tensor  # (m, m), the moving average of G G^T
    right_preconditioner: Tensor  # (n, n), the moving average of G^T G
    left_basis: Tensor  # (m, m), the eigenvectors of `left_preconditioner`
    right_basis: Tensor  # (n, n), the eigenvectors of `right_preconditioner`

    @classmethod
    def from_parameter(cls, parameter: Tensor) -> _SOAPState:
        momentum = torch.zeros_like(parameter).reshape(len(parameter), -1)
        left_basis, right_basis = (torch.eye(n, device=parameter.device) for n in momentum.shape)
        return cls(
            momentum=momentum,
            second_moment=momentum.clone(),
            left_preconditioner=torch.zeros_like(left_basis),
            right_preconditioner=torch.zeros_like(right_basis),
            left_basis=left_basis,
            right_basis=right_basis,
        )

    def accumulate_gradient(self, gradient: Tensor) -> None:
        rotated_gradient = self.left_basis.T @ gradient @ self.right_basis
        self.momentum.lerp_(gradient, SOAP_MOMENTUM_RATE)
        self.second_moment.lerp_(rotated_gradient.square(), SOAP_SECOND_MOMENT_RATE)
        self.left_preconditioner.lerp_(gradient @ gradient.T, SOAP_SECOND_MOMENT_RATE)
        self.right_preconditioner.lerp_(gradient.T @ gradient, SOAP_SECOND_MOMENT_RATE)

    def compute_update(self, step_number: int) -> Tensor:
        """Return Adam's bias-corrected update, clipped in the eigenbasis and rotated back."""
        rotated_momentum = self.left_basis.T @ self.momentum @ self.right_basis
        first_moment = rotated_momentum / (1 - (1 - SOAP_MOMENTUM_RATE) ** step_number)
        second_moment = self.second_moment / (1 - (1 - SOAP_SECOND_MOMENT_RATE) ** step_number)
        update = first_moment / (second_moment.sqrt() + SOAP_EPSILON)
        update = update.clamp(-SOAP_MAX_UPDATE, SOAP_MAX_UPDATE)
        return self.left_basis @ update @ self.right_basis.T

    def update_bases(self) -> None:
        """Recompute the eigenbases, and rotate the second moment as a diagonal covariance."""
        left_basis = torch.linalg.eigh(self.left_preconditioner.double())[1].float()
        right_basis = torch.linalg.eigh(self.right_preconditioner.double())[1].float()
        left_rotation = left_basis.T @ self.left_basis
        right_rotation = self.right_basis.T @ right_basis
        rotated = left_rotation.square() @ self.second_moment @ right_rotation.square()
        self.second_moment.copy_(rotated)
        self.left_basis.copy_(left_basis)
        self.right_basis.copy_(right_basis)


class SOAP:
    """Adam in the eigenbasis of Shampoo's preconditioners.

    The networks are small, so the faster convergence outweighs the higher cost of a step.
    """

    def __init__(self, parameters: Mapping[str, Tensor], steps_per_basis: int = 10) -> None:
        self.parameters = parameters
        self.steps_per_basis = steps_per_basis
        # A flat dictionary, so that a checkpoint can store it unchanged.
        self.state = {
            f"{name}.{key}": tensor
            for name, parameter in parameters.items()
            for key, tensor in zip(_STATE_KEYS, _SOAPState.from_parameter(parameter), strict=True)
        }

    @torch.no_grad()
    def step(self, gradients: Tensor, learning_rate: float, step_number: int) -> None:
        """Update the parameters from their concatenated `gradients`. Steps are numbered from 1."""
        parts = gradients.split([parameter.numel() for parameter in self.parameters.values()])
        for (name, parameter), gradient in zip(self.parameters.items(), parts, strict=True):
            state = _SOAPState(*(self.state[f"{name}.{key}"] for key in _STATE_KEYS))
            state.accumulate_gradient(gradient.reshape(state.momentum.shape))
            update = state.compute_update(step_number)
            parameter.sub_(update.reshape(parameter.shape), alpha=learning_rate)
            if step_number % self.steps_per_basis == 0 or step_number == SOAP_FIRST_BASIS_STEP:
                state.update_bases()
