"""Estimate Shapley values from a fixed, antithetic sample of permutations."""

import torch
from torch import Generator, Tensor

from tabgrow.backbones.deterministic import compute_cumsum
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.importance import MAX_BLOCK_ELEMENTS, PredictFunction
from tabgrow.utils.progress import ProgressCallback

PERMUTATION_COUNT = 24  # each has its own background row


def select_background_rows(rows: Support) -> Tensor:
    """Return the features of `PERMUTATION_COUNT` rows, at weighted quantiles of the labels."""
    order = rows.y.argsort(stable=True)
    cumulative_weights = compute_cumsum(rows.weight[order].double())
    levels = (torch.arange(PERMUTATION_COUNT).to(cumulative_weights) + 0.5) / PERMUTATION_COUNT
    return rows.x[order[torch.searchsorted(cumulative_weights, levels * cumulative_weights[-1])]]


def estimate_shapley_values(
    predict: PredictFunction,
    x: Tensor,
    background: Tensor,
    player_indices: Tensor,
    report_progress: ProgressCallback,
) -> tuple[Tensor, Tensor]:
    """Return the baseline (output,) and the Shapley values (row, player, output).

    A player is a set of features, and `player_indices` (feature,) numbers the players from 0. Each
    permutation changes one row of `background` into the query, one player at a time, and records
    the marginal contributions. All queries use the same permutations.
    """
    player_count = int(player_indices.max()) + 1
    ranks = _sample_player_ranks(player_count).to(x.device)
    steps = torch.arange(1, player_count + 1, device=x.device)
    is_from_query = ranks[:, None, player_indices] < steps[:, None]  # (permutation, step, feature)
    background_outputs = predict(background)

    row_width = max(x.shape[1], background_outputs.shape[1])
    elements_per_query = PERMUTATION_COUNT * player_count * row_width
    blocks = x.split(max(1, MAX_BLOCK_ELEMENTS // elements_per_query))
    shapley_values = []
    for block in blocks:
        # These have the axes (query, permutation, step, feature or output).
        coalitions = torch.where(is_from_query, block[:, None, None], background[:, None])
        outputs = predict(coalitions.flatten(0, 2)).unflatten(0, coalitions.shape[:3])
        initial_outputs = background_outputs[:, None].expand(len(block), -1, -1, -1)
        marginals = outputs.diff(dim=2, prepend=initial_outputs)
        shapley_values.append(marginals.take_along_dim(ranks[None, :, :, None], 2).mean(1))
        report_progress("Explaining", len(shapley_values), len(blocks))
    return background_outputs.mean(0), torch.cat(shapley_values)


def _sample_player_ranks(player_count: int) -> Tensor:
    """Return each player's step (permutation, player). Each permutation precedes its reverse."""
    generator = Generator().manual_seed(0)
    ranks = torch.rand(PERMUTATION_COUNT // 2, player_count, generator=generator).argsort(1)
    return torch.stack([ranks, player_count - 1 - ranks], 1).flatten(0, 1)
