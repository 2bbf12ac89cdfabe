"""Mutual information neural estimation (MINE; equation 7 of the TabII paper)."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tabgrow.utils.seeding import use_private_generator

MIN_ROWS = 40
BATCH_SIZE = 256
STEPS_PER_VALIDATION = 25
MAX_MARGINAL_ROWS = 2000  # whose pairs estimate the product of the marginal distributions


@torch.inference_mode(False)
def mutual_information(a: Any, b: Any, *, steps: int = 500, random_state: int = 0) -> float:
    """Estimate a lower bound on the mutual information between two sets of columns.

    A critic network is trained on half of the rows to distinguish true pairs from shuffled ones.
    A quarter of the rows selects its best step, and the last quarter gives the estimate, so
    overfitting does not inflate it. The estimate cannot far exceed `log(n_samples)`.

    Parameters
    ----------
    a : array-like of shape (n_samples,) or (n_samples, n_features_a)
        Finite numbers, with at least 40 rows. Encode classes as one-hot columns.
    b : array-like of shape (n_samples,) or (n_samples, n_features_b)
        Finite numbers, paired with `a` by row.
    steps : int, default=500
        The number of training steps.
    random_state : int, default=0
        The seed of the split, the initial weights and the batches.

    Returns
    -------
    float
        The lower bound in nats, which is at least 0.
    """
    x = _standardize_input(a, "a")
    y = _standardize_input(b, "b")
    if len(x) != len(y) or len(x) < MIN_ROWS:
        raise ValueError(
            f"a and b must have the same number of rows, {MIN_ROWS} or more, but have {len(x)} "
            f"and {len(y)}."
        )
    with use_private_generator(random_state):
        validation_indices, test_indices, *train_chunks = torch.randperm(len(x)).chunk(4)
        critic = _train_critic(x, y, torch.cat(train_chunks), validation_indices, steps)
    with torch.no_grad():
        return max(0.0, float(critic(x[test_indices], y[test_indices])))


class _Critic(nn.Module):
    """A separable critic: T(x, y) is an inner product, so all pairs take one matrix product."""

    def __init__(self, x_width: int, y_width: int) -> None:
        super().__init__()
        self.x_encoder, self.y_encoder = (
            nn.Sequential(nn.Linear(width, 64), nn.SiLU(), nn.Linear(64, 16))
            for width in (x_width, y_width)
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the Donsker-Varadhan bound, E_joint[T] - log E_marginals[exp T]."""
        x_embedding = self.x_encoder(x)
        y_embedding = self.y_encoder(y)
        pair_scores = x_embedding[:MAX_MARGINAL_ROWS] @ y_embedding[:MAX_MARGINAL_ROWS].T
        pair_scores.fill_diagonal_(-torch.inf)
        # Lower scores are negligible, and their gradients would be slow subnormal numbers.
        pair_scores = pair_scores.clamp(min=pair_scores.detach().max() - 40)
        pair_count = len(pair_scores) * (len(pair_scores) - 1)
        joint_mean = (x_embedding * y_embedding).sum(1).mean()
        return joint_mean - pair_scores.logsumexp((0, 1)) + math.log(pair_count)


def _train_critic(
    x: Tensor, y: Tensor, train_indices: Tensor, validation_indices: Tensor, step_count: int
) -> _Critic:
    """Return the critic from the step with the highest bound on the validation rows."""
    critic = _Critic(x.shape[1], y.shape[1])
    optimizer = torch.optim.AdamW(critic.parameters(), 3e-3)
    best_critic = copy.deepcopy(critic)
    best_bound = -math.inf
    for step in range(1, step_count + 1):
        batch_indices = train_indices[torch.randperm(len(train_indices))[:BATCH_SIZE]]
        loss = -critic(x[batch_indices], y[batch_indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % STEPS_PER_VALIDATION == 0:
            with torch.no_grad():
                bound = float(critic(x[validation_indices], y[validation_indices]))
            if bound > best_bound:
                best_critic = copy.deepcopy(critic)
                best_bound = bound
    return best_critic


def _standardize_input(values: Any, parameter_name: str) -> Tensor:
    """Return float32 z-scores clipped to 6, of shape (row, column)."""
    columns = torch.tensor(np.ascontiguousarray(values, np.float64)).reshape(len(values), -1)
    if not columns.isfinite().all():
        raise ValueError(f"{parameter_name} must contain only finite numbers, but has NaN or inf.")
    return ((columns - columns.mean(0)) / (columns.std(0) + 1e-12)).clamp(-6, 6).float()
