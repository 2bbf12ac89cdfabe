"""Make members that route each query to a local context."""

import torch
from torch import Tensor

from tabgrow.backbones.directions import compute_leading_directions
from tabgrow.ensemble.candidates.state import FitState
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.routing import partition_contexts
from tabgrow.ensemble.runtime import RAW_VIEW, Partition, RoutingEmbedding

ROUTING_DIRECTION_COUNT = 32
DIRECTION_SAMPLE_SIZE = 2000


def fit_routing_embedding(state: FitState, partition: Partition) -> None:
    """Set `state.embedding` from a built partition, and `state.routing_points` from that."""
    assert partition.context is not None
    runtime = state.make_runtime()
    support = runtime.views[RAW_VIEW].make_support(partition.selection)
    sample = support.x[:: max(1, len(support.x) // DIRECTION_SAMPLE_SIZE)]
    embedded = runtime.raw_backbone.embed(support, partition.context, sample)
    centered = embedded - embedded.mean(0)
    directions = compute_leading_directions(centered.T, ROUTING_DIRECTION_COUNT)
    orthonormal = torch.linalg.qr(directions.double()).Q.contiguous()
    state.embedding = RoutingEmbedding(partition, orthonormal)
    state.routing_points = state.make_runtime().embed_rows(state.rows.x)


def make_routed_member(state: FitState, row_indices: Tensor, context_rows: int) -> ContextMember:
    """Return a member with unbuilt contexts, from a new random partition of the routing points."""
    router, selections = partition_contexts(
        state.rows,
        row_indices,
        state.routing_points,
        context_rows,
        state.recipe.overlap,
        state.generator,
    )
    return ContextMember([Partition(selection) for selection in selections], router)
