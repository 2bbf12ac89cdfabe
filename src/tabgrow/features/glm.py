"""Solvers for generalized linear models with canonical links and a ridge penalty.

`design` is (row, feature), `y` is (row, output), `weight` is (row,), `ridge` is (feature,) and
the coefficients are (feature, output).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # imports its submodules lazily
import torch
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.backbones.linear_algebra import multiply_matrices

MAX_LBFGS_ITERATIONS = 40
CONVERGENCE_TOLERANCE = 0.01  # on the change in the linear predictor


class Family(NamedTuple):
    inverse_link: Callable[[Tensor], Tensor]
    # Maps the means (row, output) and weights (row, 1) to one Hessian weight per row (row, 1).
    compute_hessian_weight: Callable[[Tensor, Tensor], Tensor]
    max_steps: int
    max_change: float | None = None  # of the linear predictor in one step; None: no damping


GAUSSIAN = Family(lambda linear: linear, lambda mean, weight: weight, max_steps=1)
# A full step can overshoot the exponential.
POISSON = Family(Tensor.exp, lambda mean, weight: weight * mean, max_steps=20, max_change=2.0)


def fit_glm(
    family: Family,
    design: Tensor,
    y: Tensor,
    weight: Tensor,
    ridge: Tensor,
    *,
    initial: Tensor | None = None,
) -> Tensor:
    """Return the coefficients after Newton's method. The outputs are independent models."""
    coefficients = design.new_zeros(design.shape[1], y.shape[1]) if initial is None else initial
    weight = weight[:, None]
    for _ in range(family.max_steps):
        mean = family.inverse_link(design @ coefficients)
        gradient = design.T @ (weight * (y - mean)) - ridge[:, None] * coefficients
        weighted_design = design * family.compute_hessian_weight(mean, weight)
        hessian = multiply_matrices(design.T, weighted_design) + ridge.diag()
        step = torch.linalg.solve(hessian, gradient)
        if family.max_change is None:
            coefficients = coefficients + step
            continue
        change = float((design @ step).abs().max())
        coefficients = coefficients + step / max(1, change / family.max_change)
        if change < CONVERGENCE_TOLERANCE:
            break
    return coefficients


def fit_multinomial(
    design: Tensor, y: Tensor, weight: Tensor, ridge: Tensor, initial: Tensor
) -> Tensor:
    """Return the coefficients of a softmax regression on the one-hot `y`.

    Its Hessian couples the classes and is too large to factorize, so this uses L-BFGS.
    """

    def compute_loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        coefficients = initial.new_tensor(flat).view_as(initial)
        log_proba = (design @ coefficients).log_softmax(1)
        loss = ridge @ coefficients.square().sum(1) / 2 - weight @ (y * log_proba).sum(1)
        gradient = design.T @ (weight[:, None] * (log_proba.exp() - y))
        gradient = gradient + ridge[:, None] * coefficients
        return float(loss), gradient.flatten().cpu().numpy()

    result = scipy.optimize.minimize(
        compute_loss,
        initial.flatten().cpu().numpy(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": MAX_LBFGS_ITERATIONS},
    )
    return initial.new_tensor(result.x).view_as(initial)
