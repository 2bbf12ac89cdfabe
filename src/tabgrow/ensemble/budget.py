"""Build contexts before any query needs them, within the time limit and the memory budget."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from safetensors.torch import load, save

from tabgrow.backbones.protocol import Context
from tabgrow.ensemble.cache import get_context_nbytes
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.encoders.encoder_ensemble import MemberView
from tabgrow.ensemble.options import BUILDING_DEADLINE, FitOptions
from tabgrow.ensemble.runtime import MemberRuntime, Partition
from tabgrow.utils.threads import parallel_map

PROGRESS_LABEL = "Building contexts"


class ContextBudget:
    def __init__(self, options: FitOptions) -> None:
        self.options = options
        self.remaining_bytes = options.recipe.context_mib * 2**20

    def build_members(
        self, runtime: MemberRuntime, members: Sequence[ContextMember]
    ) -> list[ContextMember]:
        """Return the members with as many of their contexts built as the budgets allow."""
        jobs = [
            (runtime.views[member.view_index], partition)
            for member in members
            for partition in member.partitions
            if partition.context is None
        ]
        serialized = self._build_serialized_contexts(jobs, runtime.raw_backbone.limits.at_once)
        built = {}
        for _, partition in reversed(jobs):
            if (content := serialized.pop()) is not None:
                tensors = sorted(load(content).items())
                context = {name: t.to(runtime.rows.x.device, copy=True) for name, t in tensors}
                built[partition] = replace(partition, context=context)
        return [
            replace(member, partitions=[built.get(each, each) for each in member.partitions])
            for member in members
        ]

    def _build_serialized_contexts(
        self, jobs: Sequence[tuple[MemberView, Partition]], max_workers: int | None
    ) -> list[bytes | None]:
        """Contexts stay serialized until the workers finish.

        Small live tensors fragment the heap between the workers' large matrices, which would add
        megabytes of resident memory per context.
        """

        @torch.no_grad()
        def build_context(job: tuple[MemberView, Partition]) -> Context | None:
            if self.remaining_bytes <= 0 or self.options.deadline.is_expired(BUILDING_DEADLINE):
                return None
            view, partition = job
            return view.predictor.build_context(view.make_support(partition.selection))

        def serialize_context(context: Context | None, completed_count: int) -> bytes | None:
            self.options.report_progress(PROGRESS_LABEL, completed_count, len(jobs))
            if context is None or self.remaining_bytes <= 0:
                return None
            self.remaining_bytes -= get_context_nbytes(context)
            return save({name: t.cpu().contiguous().clone() for name, t in context.items()})

        return parallel_map(build_context, jobs, serialize_context, max_workers)
