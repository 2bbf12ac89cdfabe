"""Solvers for stacking weights: non-negative, with a ridge penalty towards prior weights."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # imports its submodules lazily
from numpy.typing import NDArray

MIN_STACKING_WEIGHT = 0.08  # a model with a lower weight does not justify its prediction time
MAX_STACKING_WEIGHT = 2.0

type LossFunction = Callable[[NDArray[np.float64]], tuple[float, NDArray[np.float64]]]


def minimize_stacking_loss(
    compute_loss: LossFunction, prior_weights: Sequence[float], penalty: float, *, sum_to_one: bool
) -> list[float]:
    """Minimize `loss + penalty * |weights - prior_weights|^2`, and prune the small weights.

    `compute_loss` returns the loss and its gradient. The first model is never pruned.
    """
    prior = np.array(prior_weights, dtype=np.float64)
    constraints = [scipy.optimize.LinearConstraint(np.ones(len(prior)), 1, 1)] if sum_to_one else []
    loss_scale = abs(compute_loss(prior)[0]) + 1e-9  # makes the solver's tolerance relative

    def compute_objective(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        loss, gradient = compute_loss(weights)
        deviation = weights - prior
        objective = loss + penalty * np.square(deviation).sum()
        return objective / loss_scale, (gradient + 2 * penalty * deviation) / loss_scale

    def solve_weights(is_active: NDArray[np.bool_]) -> NDArray[np.float64]:
        bounds = [(MIN_STACKING_WEIGHT, MAX_STACKING_WEIGHT)]
        bounds += [(0, MAX_STACKING_WEIGHT if active else 0) for active in is_active[1:]]
        return scipy.optimize.minimize(
            compute_objective, prior, jac=True, bounds=bounds, constraints=constraints, tol=1e-10
        ).x

    is_active = solve_weights(np.ones(len(prior), dtype=bool)) >= MIN_STACKING_WEIGHT
    is_active[0] = True
    return np.where(is_active, solve_weights(is_active), 0.0).tolist()


def solve_nonnegative_ridge(
    estimates: NDArray[np.float64],
    y: NDArray[np.float64],
    prior_weights: Sequence[float],
    penalty: float,
) -> NDArray[np.float64]:
    """Minimize `|estimates @ weights - y|^2 + penalty * |weights - prior_weights|^2` exactly."""
    ridge = penalty**0.5 * np.eye(len(prior_weights))
    return scipy.optimize.nnls(np.vstack([estimates, ridge]), np.append(y, ridge @ prior_weights))[
        0
    ]
