"""A member that predicts with the backbone, from one context or from routed local contexts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.partition import Router
from tabgrow.backbones.protocol import ScalableBackbone
from tabgrow.ensemble.encoders.encoder_ensemble import MemberView
from tabgrow.ensemble.runtime import (
    FEATURE_VIEWS,
    RAW_VIEW,
    MemberRuntime,
    Partition,
    QueryBatch,
    ViewIndex,
)
from tabgrow.ensemble.sampling import ContextSelection
from tabgrow.utils.codec import INTEGER, Codec, ListOf, Nullable, Record, StoredAs
from tabgrow.utils.tensor_codec import TENSOR, TENSOR_DICT, check_indices
from tabgrow.utils.threads import parallel_map

MAX_JOB_QUERIES = 1024

PARTITION_CODEC = Record(
    Partition,
    selection=Record(
        ContextSelection,
        row_indices=StoredAs("rows", TENSOR),
        weight=TENSOR,
        logit_shift=StoredAs("shift", TENSOR),
    ),
    context=Nullable(TENSOR_DICT),
)


class ContextJob(NamedTuple):
    """The queries that one partition predicts. It implements `PredictionJob`."""

    runtime: MemberRuntime
    view: MemberView
    partition: Partition
    query_indices: Tensor
    encoded_batch: Tensor  # all queries, as `view` presents them

    @property
    def is_multithreaded(self) -> bool:
        return self.partition.is_large

    @property
    def is_ready(self) -> bool:
        return self.partition.context is not None

    def compute_outputs(self) -> Tensor:
        support, context = self.runtime.open_partition(self.view, self.partition)
        queries = self.encoded_batch[self.query_indices]
        outputs = self.view.predictor.predict(support, context, queries).double()
        return self.partition.selection.correct_output(outputs, self.runtime.task)


@dataclass(frozen=True, eq=False)
class ContextMember:
    """`Member` documents the methods."""

    partitions: Sequence[Partition]
    router: Router | None = None  # None: there is one partition
    view_index: ViewIndex = RAW_VIEW

    type_tag: ClassVar[str] = "context"
    codec: ClassVar[Codec]

    @property
    def is_built(self) -> bool:
        return all(partition.context is not None for partition in self.partitions)

    def make_jobs(self, batch: QueryBatch) -> list[ContextJob]:
        view = batch.runtime.views[self.view_index]
        encoded = batch.encode_rows(self.view_index)
        jobs = []
        for partition, indices in zip(self.partitions, self._route_queries(batch), strict=True):
            if len(indices):
                blocks = indices.split(len(indices) if partition.is_large else MAX_JOB_QUERIES)
                jobs += [ContextJob(batch.runtime, view, partition, b, encoded) for b in blocks]
        return jobs

    def reindex_rows(self, new_indices: Tensor) -> Self:
        def reindex_partition(partition: Partition) -> Partition:
            row_indices = new_indices[partition.selection.row_indices]
            return replace(
                partition, selection=partition.selection._replace(row_indices=row_indices)
            )

        return replace(self, partitions=[reindex_partition(each) for each in self.partitions])

    def add_rows(self, runtime: MemberRuntime, row_indices: Tensor) -> Self:
        """Each row joins the partition that it is routed to. The kernels are not fitted again."""
        if not len(row_indices):
            return self
        routed = self._route_queries(QueryBatch(runtime, runtime.rows.x[row_indices]))
        view = runtime.views[self.view_index]

        def extend_partition(index: int) -> Partition:
            return _extend_partition(view, self.partitions[index], row_indices[routed[index]])

        return replace(self, partitions=parallel_map(extend_partition, range(len(routed))))

    @torch.no_grad()
    def refine_kernel(self, runtime: MemberRuntime, steps: int) -> Self:
        """Refine the one built context by `steps` of ascent on the marginal likelihood."""
        (partition,) = self.partitions
        view = runtime.views[self.view_index]
        assert isinstance(view.predictor, ScalableBackbone)
        assert partition.context is not None
        support = view.make_support(partition.selection)
        context = view.predictor.refine_kernel(support, partition.context, steps)
        return replace(self, partitions=[replace(partition, context=context)])

    def validate_state(self, row_count: int) -> None:
        for partition in self.partitions:
            check_indices(partition.selection.row_indices, row_count, "a context")
            _validate_large_context(partition)
        if self.router is not None:
            _validate_routing_tree(self.router.children, len(self.partitions))

    def _route_queries(self, batch: QueryBatch) -> Sequence[Tensor]:
        """Return the indices of each partition's queries."""
        if self.router is None:
            return [torch.arange(len(batch.x), device=batch.x.device)]
        partition_indices = self.router.route_points(batch.get_routing_points(self.view_index))
        counts = partition_indices.bincount(minlength=len(self.partitions))
        return partition_indices.argsort(stable=True).split(counts.tolist())


ContextMember.codec = Record(
    ContextMember,
    partitions=ListOf(PARTITION_CODEC),
    router=Nullable(Record(Router, normals=TENSOR, offsets=TENSOR, children=TENSOR)),
    view_index=Nullable(INTEGER),
)


def is_global_member(member: object) -> bool:
    """Return whether `member` predicts every query from one built context, without encoders."""
    if not isinstance(member, ContextMember) or member.view_index not in FEATURE_VIEWS:
        return False
    return member.router is None and bool(member.partitions[0].context)


@torch.no_grad()
def _extend_partition(view: MemberView, partition: Partition, added: Tensor) -> Partition:
    if not len(added):
        return partition
    previous = partition.selection.row_indices
    row_indices, permutation = torch.cat([previous, added]).sort()
    selection = ContextSelection.from_indices(view.table, row_indices)
    if not partition.context:  # soft nearest neighbors have an empty context
        return Partition(selection, {})
    backbone = view.predictor
    assert isinstance(backbone, ScalableBackbone)
    previous_positions = permutation.argsort()[: len(previous)]
    support = view.make_support(selection)
    context = backbone.extend_context(support, partition.context, previous_positions)
    return Partition(selection, context)


def _validate_large_context(partition: Partition) -> None:
    """A large context of the built-in backbone has row indices and a routing tree of its own."""
    context = partition.context or {}
    if ContextKey.PARTITION_ALPHAS in context:
        partition_indices = context[ContextKey.PARTITION_INDICES].flatten()
        row_indices = torch.cat([partition_indices, context[ContextKey.LANDMARK_INDICES]])
        check_indices(row_indices, len(partition.selection.row_indices), "a large context")
        _validate_routing_tree(context["children"], len(context[ContextKey.PARTITION_ALPHAS]))


def _validate_routing_tree(children: Tensor, leaf_count: int) -> None:
    """Leaves are negative. Each child must precede its parent, or routing might never end."""
    node_indices = torch.arange(len(children), device=children.device)[:, None]
    check_indices(children, node_indices, "a routing tree", start=-leaf_count)
