"""Candidates for a large table and a scalable backbone: contexts of all rows, and local ones.

Kernels are learned from the training rows. After stacking, the validation rows join the contexts.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from tabgrow.ensemble.candidates.routing import fit_routing_embedding, make_routed_member
from tabgrow.ensemble.candidates.state import Candidate, FitState
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.member import Member, predict_members
from tabgrow.ensemble.options import BUILDING_DEADLINE, TRAINING_DEADLINE
from tabgrow.ensemble.runtime import (
    BASE_VIEW,
    RAW_VIEW,
    Partition,
    QueryBatch,
    ViewIndex,
    configure_rounds,
)
from tabgrow.ensemble.sampling import ContextSelection, sample_stratified_indices
from tabgrow.tasks.protocol import compute_total_loss
from tabgrow.utils.threads import parallel_map

MAX_TUNING_ELEMENTS = 2_000_000  # so a wide table learns its kernel from fewer rows
MIN_TUNING_ROWS = 4000
GLOBAL_PRIOR_WEIGHT = 0.7  # shared by the global contexts
LOCAL_PRIOR_WEIGHT = 0.3
MIN_LOCAL_WEIGHT = 0.3  # from which local structure justifies further members
PROGRESS_LABEL = "Fitting the global kernel"
REFINING_LABEL = "Refining the global kernel"


class GlobalContext(Candidate[ContextMember]):
    """Contexts of all rows, or of a bounded sample, with kernels that the backbone's tuner gives.

    Generated features help some tables and distract on others, so one kernel goes without them.
    """

    member_type: ClassVar[type[Member]] = ContextMember
    is_stacked_by_member: ClassVar[bool] = True

    def is_applicable(self, state: FitState) -> bool:
        return state.solve is not None

    def get_prior_weight(self, state: FitState) -> float:
        return GLOBAL_PRIOR_WEIGHT / state.count_members(GlobalContext)

    def fit_members(self, state: FitState) -> list[ContextMember]:
        solve = state.solve
        assert solve is not None
        state.global_indices = _sample_rows(state, state.train_indices, solve.max_rows)
        max_rows = max(MIN_TUNING_ROWS, MAX_TUNING_ELEMENTS // state.rows.x.shape[1])
        indices = _sample_rows(state, state.global_indices, min(solve.tuning_rows, max_rows))
        selection = ContextSelection.from_indices(state.rows, indices.sort().values)
        backbone = configure_rounds(state.backbone, solve.rounds)
        views = state.make_runtime().views

        @torch.no_grad()
        def tune_member(view_index: ViewIndex) -> ContextMember:
            context = backbone.build_context(views[view_index].make_support(selection))
            return ContextMember([Partition(selection, context)], view_index=view_index)

        state.options.report_progress(PROGRESS_LABEL, 0, 2)
        has_base_kernel = state.combined_count and len(state.validation_indices)
        members = parallel_map(
            tune_member, [RAW_VIEW, BASE_VIEW] if has_base_kernel else [RAW_VIEW]
        )
        if solve.selects_kernel and len(state.validation_indices):
            members = _refine_best_member(state, members)
        state.tuned_members = members
        state.options.report_progress(PROGRESS_LABEL, 1, 2)
        members = _extend_members(state, members, state.global_indices)
        state.options.report_progress(PROGRESS_LABEL, 2, 2)
        return members

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        if _is_sampled(state) and state.options.time_feature is None:  # else they are the latest
            return members
        return _extend_members(state, members, state.validation_indices)


class RefinedGlobalContext(GlobalContext):
    """The same rows, with each kernel refined by gradient ascent on the marginal likelihood."""

    def is_applicable(self, state: FitState) -> bool:
        return _can_refine(state) and not (state.solve and state.solve.selects_kernel)

    def fit_members(self, state: FitState) -> list[ContextMember]:
        assert state.solve is not None
        refine = partial(
            ContextMember.refine_kernel, runtime=state.make_runtime(), steps=state.solve.ascents
        )
        state.options.report_progress(REFINING_LABEL, 0, 1)
        members = parallel_map(refine, state.tuned_members)
        members = _extend_members(state, members, state.global_indices)
        state.options.report_progress(REFINING_LABEL, 1, 1)
        return members


class LocalContexts(Candidate[ContextMember]):
    """Contexts routed in the global kernel's embedding, each with a kernel of its own."""

    member_type: ClassVar[type[Member]] = ContextMember

    def is_applicable(self, state: FitState) -> bool:
        solve = state.solve
        return (
            solve is not None
            and solve.routings > 0
            and len(state.rows.y) <= solve.routed_rows
            and not state.deadline.is_expired(TRAINING_DEADLINE)
        )

    def get_prior_weight(self, state: FitState) -> float:
        return LOCAL_PRIOR_WEIGHT

    def fit_members(self, state: FitState) -> list[ContextMember]:
        assert state.solve is not None
        fit_routing_embedding(state, state.fits[0].members[0].partitions[0])
        member = make_routed_member(state, state.train_indices, state.solve.context_rows)
        return [member for member in state.build_members([member]) if member.is_built]

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        solve = state.solve
        assert solve is not None
        assert state.embedding is not None
        routing_count = 1
        if weight >= MIN_LOCAL_WEIGHT and not state.deadline.is_expired(BUILDING_DEADLINE):
            routing_count = min(solve.routings, round(solve.rows_in_routings / len(state.rows.y)))
        further_members = [
            make_routed_member(state, state.all_indices, solve.context_rows)
            for _ in range(routing_count - 1)
        ]
        validated = members[0].add_rows(state.make_runtime(), state.validation_indices)
        members = state.build_members([validated, *further_members])
        # The final global context has the same kernel, so the model need not store both.
        global_member = state.final_members[0]
        assert isinstance(global_member, ContextMember)
        state.embedding = state.embedding._replace(partition=global_member.partitions[0])
        return members


def _sample_rows(state: FitState, row_indices: Tensor, max_rows: int | None) -> Tensor:
    if max_rows is None or len(row_indices) <= max_rows:
        return row_indices
    return sample_stratified_indices(state.rows, row_indices, max_rows, state.generator)


def _is_sampled(state: FitState) -> bool:
    return len(state.global_indices) < len(state.train_indices)


def _can_refine(state: FitState) -> bool:
    has_steps = state.solve is not None and state.solve.ascents > 0
    return has_steps and not state.deadline.is_expired(TRAINING_DEADLINE / 2)


def _refine_best_member(state: FitState, members: list[ContextMember]) -> list[ContextMember]:
    """Return two members: the better one with its kernel refined, and the worse or only one.

    Contexts of a sample matter less beside the trees, so there only the better member remains.
    """
    assert state.solve is not None
    runtime = state.make_runtime()
    if len(members) > 1:
        rows = state.rows.select_rows(state.validation_indices)
        outputs = predict_members(members, QueryBatch(runtime, rows.x))
        losses = [compute_total_loss(state.task, each, rows) for each in outputs]
        members = members[::-1] if losses[1] < losses[0] else members
    if _is_sampled(state):
        return members[:1]
    if not _can_refine(state):
        return members
    return [members[0].refine_kernel(runtime, state.solve.ascents), members[-1]]


def _extend_members(
    state: FitState, members: list[ContextMember], row_indices: Tensor
) -> list[ContextMember]:
    """Return the global `members` with those of `row_indices` that they do not have yet."""
    runtime = state.make_runtime()

    def extend_member(member: ContextMember) -> ContextMember:
        is_present = torch.isin(row_indices, member.partitions[0].selection.row_indices)
        return member.add_rows(runtime, row_indices[~is_present])

    return parallel_map(extend_member, members)
