"""Find the training rows that are nearest to a query in the embeddings of a model's contexts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from torch import Tensor

from tabgrow.analysis.explanations.result import InfluentialRows
from tabgrow.analysis.tasks.factory import make_task_analysis
from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.backbones.soft_neighbors import SoftNearestNeighbors, compute_neighbor_weights
from tabgrow.ensemble.context_member import ContextJob, ContextMember, is_global_member
from tabgrow.ensemble.sampling import ContextSelection
from tabgrow.training.model import Model

QUERY_BLOCK_SIZE = 1024
MAX_NEIGHBORS = 4096  # per query and context
# Per member, so that a row which every member ranks slightly lower can still have the largest sum.
EXTRA_CANDIDATES = 20
MIN_BANDWIDTH = 2e-3  # a squared distance
MIN_WEIGHT = 1e-300  # so that a weight that underflows is still stored in a sparse matrix


class Candidates(NamedTuple):
    """The weights of some training rows for some queries. Each field has shape (pair,)."""

    weights: Tensor
    query_indices: Tensor
    row_indices: Tensor  # in the ensemble's rows


def find_influential_rows(model: Model, x: Tensor, count: int) -> InfluentialRows:
    """Return up to `count` rows of the main ensemble for each row of the features `x`."""
    ensemble = model.ensemble
    assert ensemble is not None
    member_weights = {
        member: weight
        for member, weight in zip(ensemble.members, ensemble.weights, strict=True)
        if isinstance(member, ContextMember)
    }
    total_weight = sum(member_weights.values())
    partitions = next(iter(member_weights)).partitions
    min_context_size = min(len(partition.selection.row_indices) for partition in partitions)
    count = min(count, MAX_NEIGHBORS, min_context_size)

    base_features = x[:, : len(model.schema.source_indices)]
    batch = ensemble.make_query_batch(base_features)
    candidates: list[Candidates] = []
    for member, weight in member_weights.items():
        # A global context may be a sample of the rows from which the trees learned.
        includes_all_rows = is_global_member(member)
        for job in member.make_jobs(batch):
            candidates += _find_candidates(
                job, weight / total_weight, count + EXTRA_CANDIDATES, includes_all_rows
            )
    row_indices, weights = _select_top_rows(candidates, len(x), count)

    y = ensemble.rows.y.cpu().numpy()[row_indices]
    return InfluentialRows(
        positions=ensemble.source_indices.cpu().numpy()[row_indices],
        shares=weights,
        labels=make_task_analysis(model.target).decode_labels(y),
    )


def _find_candidates(
    job: ContextJob, member_weight: float, count: int, includes_all_rows: bool
) -> Iterator[Candidates]:
    """Yield, for each block of the job's queries, the `count` rows with the largest weights.

    With `includes_all_rows`, the rows outside the job's context are compared in its embedding too.
    """
    predictor = job.view.predictor
    support, context = job.runtime.open_partition(job.view, job.partition)
    embed = partial(predictor.embed, support, context)
    selection = job.partition.selection
    if includes_all_rows:
        table = job.view.table
        selection = ContextSelection.from_indices(
            table, torch.arange(len(table.y)).to(table.y.device)
        )
        support = job.view.make_support(selection)
    for query_indices in job.query_indices.split(QUERY_BLOCK_SIZE):
        queries = embed(job.encoded_batch[query_indices].double())
        squared_distances, neighbors = _find_nearest_neighbors(embed, queries, support.x)
        if isinstance(predictor, SoftNearestNeighbors):
            similarities = compute_neighbor_weights(squared_distances)
        else:
            similarities = _compute_adaptive_similarities(squared_distances)
        weights = similarities * support.weight[neighbors]
        weights = weights / weights.sum(1, keepdim=True) * member_weight
        top = (weights + MIN_WEIGHT).topk(min(count, neighbors.shape[1]))
        row_indices = selection.row_indices[neighbors.gather(1, top.indices)]
        yield Candidates(
            weights=top.values.flatten(),
            query_indices=query_indices[:, None].expand_as(row_indices).flatten(),
            row_indices=row_indices.flatten(),
        )


def _select_top_rows(
    candidates: Sequence[Candidates], query_count: int, count: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Sum the weights over members, and return the top row indices and weights (query, count)."""
    weights, query_indices, row_indices = (
        torch.cat(field).cpu().numpy() for field in zip(*candidates, strict=True)
    )
    totals = coo_array((weights, (query_indices, row_indices))).tocsr()
    entry_queries = np.repeat(np.arange(query_count), np.diff(totals.indptr))
    order = np.lexsort((-totals.data, entry_queries))
    top_entries = order[totals.indptr[:-1, None] + np.arange(count)]
    return totals.indices[top_entries], totals.data[top_entries]


def _find_nearest_neighbors(
    embed: Callable[[Tensor], Tensor], queries: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices (query, neighbor) of the nearest rows of `x`."""
    squared_distances = queries.new_empty(len(queries), 0)
    neighbors = squared_distances.long()
    for block in torch.arange(len(x), device=x.device).split(MAX_NEIGHBORS):
        block_distances = compute_squared_distances(queries, embed(x[block].double()))
        squared_distances = torch.cat([squared_distances, block_distances], 1)
        neighbors = torch.cat([neighbors, block.expand(len(queries), -1)], 1)
        if squared_distances.shape[1] > MAX_NEIGHBORS:
            nearest = squared_distances.topk(MAX_NEIGHBORS, largest=False, sorted=False)
            squared_distances = nearest.values
            neighbors = neighbors.gather(1, nearest.indices)
    return squared_distances.clamp_(min=0), neighbors


def _compute_adaptive_similarities(squared_distances: Tensor) -> Tensor:
    """Apply a Gaussian kernel scaled to the nearest row, like the built-in backbone's windows."""
    bandwidths = squared_distances.amin(1, keepdim=True) + MIN_BANDWIDTH
    return (squared_distances / -bandwidths).softmax(1)
