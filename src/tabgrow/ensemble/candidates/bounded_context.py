"""Candidates whose contexts have a bounded size.

They serve every small table, and a large one that cannot have a global context. Except beside
encoders, there are no validation rows, so their prior weights are final.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from tabgrow.backbones.protocol import ScalableBackbone
from tabgrow.ensemble.budget import PROGRESS_LABEL
from tabgrow.ensemble.candidates.routing import fit_routing_embedding, make_routed_member
from tabgrow.ensemble.candidates.state import Candidate, FitState
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.options import BUILDING_DEADLINE, TRAINING_DEADLINE
from tabgrow.ensemble.runtime import BASE_VIEW, ONE_VS_REST_VIEW, RAW_VIEW, Partition
from tabgrow.ensemble.sampling import ContextSelection, sample_balanced_context

MIN_ROWS_TO_SUBDIVIDE = 300  # by region, or by class
ONE_VS_REST_FRACTION = 0.4  # of the total weight
SAMPLE_CONTEXT_FRACTION = 0.2


class RawContexts(Candidate[ContextMember]):
    """A small table as one context and as overlapping halves, or a large one as routed contexts."""

    member_type: ClassVar[type[Member]] = ContextMember

    def is_applicable(self, state: FitState) -> bool:
        return state.solve is None and state.strategy != "encoders_only"

    def get_prior_weight(self, state: FitState) -> float:
        return state.count_members(RawContexts)

    def fit_members(self, state: FitState) -> list[ContextMember]:
        if (selection := self._select_embedding_rows(state)) is not None:
            view = state.make_runtime().views[RAW_VIEW]
            state.options.report_progress(PROGRESS_LABEL, 0, 1)
            # Built whatever the budgets, because a rebuilt context could round differently.
            with torch.no_grad():
                context = view.predictor.build_context(view.make_support(selection))
            fit_routing_embedding(state, Partition(selection, context))
        routing_count = _count_routings(state)
        if state.strategy == "backbone_only":
            return state.build_members(
                self._make_members(state, state.train_indices, routing_count)
            )
        # The last routing waits for the validation rows. `Encoders` builds these after training.
        return self._make_members(state, state.train_indices, max(1, routing_count - 1))

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        has_pending_routing = state.strategy != "backbone_only" and _count_routings(state) > 1
        if has_pending_routing and not state.deadline.is_expired(BUILDING_DEADLINE):
            return state.build_members(members + self._make_members(state, state.all_indices, 1))
        return members

    def _select_embedding_rows(self, state: FitState) -> ContextSelection | None:
        """Return the rows of the context that gives the routing embedding, if there is routing."""
        rows, recipe, row_indices = state.rows, state.recipe, state.train_indices
        if len(row_indices) > recipe.whole_rows:
            return sample_balanced_context(rows, row_indices, recipe.context_rows, state.generator)
        if recipe.halvings and len(row_indices) >= MIN_ROWS_TO_SUBDIVIDE:
            return ContextSelection.from_indices(rows, row_indices)
        return None

    def _make_members(
        self, state: FitState, row_indices: Tensor, routing_count: int
    ) -> list[ContextMember]:
        recipe = state.recipe
        if len(row_indices) > recipe.whole_rows:
            size = recipe.context_rows
            return [make_routed_member(state, row_indices, size) for _ in range(routing_count)]
        selection = ContextSelection.from_indices(state.rows, row_indices)
        first = state.embedding.partition if state.embedding else Partition(selection)
        members = [ContextMember([first])]
        # Generated features help some tables and distract on others, so the average is best.
        if state.combined_count:
            members.append(ContextMember([Partition(selection)], view_index=BASE_VIEW))
        if state.embedding is None:
            return members
        # Each half learns its own kernel, which helps where regions follow different functions.
        size = math.ceil(len(row_indices) * recipe.overlap / 2)
        halves = [make_routed_member(state, row_indices, size) for _ in range(recipe.halvings)]
        return members + halves


class _UnvalidatedCandidate(Candidate[ContextMember]):
    """The base class of candidates that apply only where there are no validation rows."""

    member_type: ClassVar[type[Member]] = ContextMember

    def is_applicable(self, state: FitState) -> bool:
        return state.solve is None and state.strategy == "backbone_only"

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        return members


class RefinedContext(_UnvalidatedCandidate):
    """A small table's context, with the kernel refined by ascent on the marginal likelihood."""

    def is_applicable(self, state: FitState) -> bool:
        return (
            super().is_applicable(state)
            and state.recipe.ascents > 0
            and _get_first_member(state).router is None
            and not state.deadline.is_expired(TRAINING_DEADLINE)
        )

    def get_prior_weight(self, state: FitState) -> float:
        return 1

    def fit_members(self, state: FitState) -> list[ContextMember]:
        members = state.fits[0].members
        member = next((each for each in members if each.view_index == BASE_VIEW), members[0])
        runtime = state.make_runtime()
        if not member.is_built or not isinstance(runtime.raw_backbone, ScalableBackbone):
            return []
        return [member.refine_kernel(runtime, state.recipe.ascents)]


class OneVsRestContext(_UnvalidatedCandidate):
    """A small table's context, with one kernel for each class against the rest."""

    def is_applicable(self, state: FitState) -> bool:
        return (
            super().is_applicable(state)
            and 2 < state.rows.n_classes <= state.recipe.class_kernels
            and len(state.rows.y) >= MIN_ROWS_TO_SUBDIVIDE
            and _get_first_member(state).router is None
            and isinstance(state.backbone, ScalableBackbone)
            and not state.deadline.is_expired(TRAINING_DEADLINE)
        )

    def get_prior_weight(self, state: FitState) -> float:
        return state.compute_weight_for_fraction(self, ONE_VS_REST_FRACTION)

    def fit_members(self, state: FitState) -> list[ContextMember]:
        (partition,) = _get_first_member(state).partitions
        member = ContextMember([Partition(partition.selection)], view_index=ONE_VS_REST_VIEW)
        return [member for member in state.build_members([member]) if member.is_built]


class SampleContext(_UnvalidatedCandidate):
    """The routing embedding's context, which has all classes, beside several routings.

    A local context that has nearly one class cannot rank its queries.
    """

    def is_applicable(self, state: FitState) -> bool:
        return (
            super().is_applicable(state)
            and state.rows.n_classes > 0
            and _get_first_member(state).router is not None
            and _count_routings(state) > 1
        )

    def get_prior_weight(self, state: FitState) -> float:
        return state.compute_weight_for_fraction(self, SAMPLE_CONTEXT_FRACTION)

    def fit_members(self, state: FitState) -> list[ContextMember]:
        assert state.embedding is not None
        return [ContextMember([state.embedding.partition])]


def _count_routings(state: FitState) -> int:
    recipe = state.recipe
    return max(1, min(recipe.routings, round(recipe.routed_rows / len(state.rows.y))))


def _get_first_member(state: FitState) -> ContextMember:
    return state.fits[0].members[0]
