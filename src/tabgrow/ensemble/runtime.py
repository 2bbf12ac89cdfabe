"""What the members of one ensemble share: the training rows, their views, and context caches."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.adapters.limits import adapt_to_limits
from tabgrow.backbones.adapters.one_vs_rest import OneVsRestAdapter
from tabgrow.backbones.protocol import (
    Backbone,
    Context,
    IterativeBackbone,
    MultiViewBackbone,
    PreparableBackbone,
    Support,
)
from tabgrow.ensemble.cache import SizeBoundedCache, get_context_nbytes
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble, MemberView
from tabgrow.ensemble.recipe import Recipe
from tabgrow.ensemble.sampling import ContextSelection
from tabgrow.predictors.batching import compute_block_size
from tabgrow.tasks.protocol import Task

MAX_SMALL_CONTEXT_ROWS = 2048
MAX_PREPARED_BYTES = 2**27  # of the contexts that stay prepared between calls
MAX_EMBEDDING_BLOCK_ROWS = 4096
# View indices from 0 are those of encoders. These are views of the features as they are.
RAW_VIEW = None
ONE_VS_REST_VIEW = -1  # with one kernel per class
BASE_VIEW = -2  # without the features that were generated from several columns
FEATURE_VIEWS = {RAW_VIEW, ONE_VS_REST_VIEW, BASE_VIEW}

type ViewIndex = int | None


@dataclass(frozen=True, eq=False)
class Partition:
    """The rows of one context."""

    selection: ContextSelection
    context: Context | None = None  # None: it is built when a query needs it

    @property
    def is_large(self) -> bool:
        """Whether the backbone parallelizes a batch itself, so that it must get all queries."""
        return len(self.selection.row_indices) > MAX_SMALL_CONTEXT_ROWS and bool(self.context)


class RoutingEmbedding(NamedTuple):
    """The principal directions of a context's embedding, by which raw rows are routed."""

    partition: Partition
    directions: Tensor  # (embedding width, direction)


def configure_rounds(backbone: Backbone, rounds: int | None) -> Backbone:
    return backbone.with_rounds(rounds) if isinstance(backbone, IterativeBackbone) else backbone


class MemberRuntime:
    """Builds, prepares and caches the members' contexts. Only its caches change."""

    def __init__(
        self,
        rows: Support,
        task: Task[Any],
        backbone: Backbone,
        recipe: Recipe,
        embedding: RoutingEmbedding | None = None,
        encoders: EncoderEnsemble | None = None,
        combined_count: int = 0,
    ) -> None:
        """`rows` have the generated features. The last `combined_count` come from the search."""
        self.rows = rows
        self.task = task
        self.embedding = embedding
        backbone = configure_rounds(backbone, recipe.rounds)
        averaged = backbone.with_views() if isinstance(backbone, MultiViewBackbone) else backbone
        # The backbone that predicts from the features as they are.
        self.raw_backbone = adapt_to_limits(averaged, rows, recipe.classes)
        raw_view = MemberView(rows, self.raw_backbone, rows.categorical)
        base_features = slice(rows.x.shape[1] - combined_count)
        self.views: dict[ViewIndex, MemberView] = {
            RAW_VIEW: raw_view,
            BASE_VIEW: replace(
                raw_view,
                categorical=rows.categorical[base_features],
                encode=itemgetter((slice(None), base_features)),
            ),
            ONE_VS_REST_VIEW: replace(raw_view, predictor=OneVsRestAdapter(backbone)),
        }
        if encoders is not None:
            self.views.update(enumerate(encoders.make_views(rows, backbone)))
        self.built_contexts = SizeBoundedCache(recipe.context_mib * 2**20, get_context_nbytes)
        self.prepared_contexts = SizeBoundedCache(MAX_PREPARED_BYTES, _get_added_bytes)

    @property
    def base_rows(self) -> Support:
        """`rows` without the combined features."""
        return self.rows.select_columns(slice(len(self.views[BASE_VIEW].categorical)))

    def embed_rows(self, x: Tensor) -> Tensor:
        """Return the routing coordinates of raw rows, of shape (row, direction)."""
        assert self.embedding is not None
        partition, directions = self.embedding
        support, context = self.open_partition(self.views[RAW_VIEW], partition)
        block_size = compute_block_size(max(16 * len(directions), x.shape[1]))
        blocks = x.split(min(MAX_EMBEDDING_BLOCK_ROWS, block_size))
        embeddings = (self.raw_backbone.embed(support, context, block.double()) for block in blocks)
        return torch.cat([embedding @ directions for embedding in embeddings])

    @torch.no_grad()
    def open_partition(self, view: MemberView, partition: Partition) -> tuple[Support, Context]:
        """Return the support and the context, ready to predict float64 queries."""

        def prepare_partition() -> tuple[Support, Context, int]:
            support = view.make_support(partition.selection)
            backbone = view.predictor
            context = partition.context
            if context is None:
                context = self.built_contexts.get_or_create(
                    partition, lambda: backbone.build_context(support)
                )
            if isinstance(backbone, PreparableBackbone):
                context = backbone.prepare_context(support, context, torch.float64)
            resident = [self.rows.x, *(partition.context or {}).values()]
            return support, context, _count_added_bytes([support.x, *context.values()], resident)

        support, context, _ = self.prepared_contexts.get_or_create(partition, prepare_partition)
        return support, context


class QueryBatch:
    """Query rows, and the transformations of them that several members share."""

    def __init__(self, runtime: MemberRuntime, x: Tensor) -> None:
        self.runtime = runtime
        self.x = x
        self._encoded: dict[ViewIndex, Tensor] = {}

    def encode_rows(self, view_index: ViewIndex) -> Tensor:
        """Return the rows as this view presents them, in float64.

        In float32, the rounding of a matrix product depends on the batch size enough to show.
        """
        if view_index not in self._encoded:
            self._encoded[view_index] = self.runtime.views[view_index].encode(self.x.double())
        return self._encoded[view_index]

    def get_routing_points(self, view_index: ViewIndex) -> Tensor:
        return self._raw_points if view_index is RAW_VIEW else self.encode_rows(view_index)

    @cached_property
    def _raw_points(self) -> Tensor:
        return self.runtime.embed_rows(self.x)


def _get_added_bytes(prepared: tuple[Support, Context, int]) -> int:
    return prepared[2]


def _count_added_bytes(tensors: Iterable[Tensor], resident: Iterable[Tensor]) -> int:
    resident_ids = {id(tensor) for tensor in resident}
    return sum(tensor.nbytes for tensor in tensors if id(tensor) not in resident_ids)
