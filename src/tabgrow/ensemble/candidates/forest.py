"""The candidate of extremely randomized trees, for a table with a global context.

Many tables give it no weight, so a small forest is validated first.
"""

import math
from functools import partial
from typing import ClassVar

from tabgrow.ensemble.candidates.concurrent import ConcurrentCandidate, MemberJob
from tabgrow.ensemble.candidates.state import FitState
from tabgrow.ensemble.forest_member import ForestMember
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.options import BUILDING_DEADLINE, TRAINING_DEADLINE

PRIOR_FRACTION = 0.15
VALIDATED_FRACTION = 0.3  # of the trees
MAX_ROWS = 200_000  # a tree's sample would be too small a part of a larger table
MAX_CLASSES = 100  # every node has a value for each class


class RandomizedTrees(ConcurrentCandidate[ForestMember]):
    member_type: ClassVar[type[Member]] = ForestMember

    def is_applicable(self, state: FitState) -> bool:
        return (
            state.recipe.forest_trees > 0
            and state.solve is not None
            and len(state.rows.y) <= MAX_ROWS
            and state.rows.n_classes <= MAX_CLASSES
            and not state.deadline.is_expired(TRAINING_DEADLINE)
        )

    def get_prior_weight(self, state: FitState) -> float:
        return state.compute_weight_for_fraction(self, PRIOR_FRACTION)

    def make_jobs(self, state: FitState) -> list[MemberJob[ForestMember]]:
        rows = state.make_runtime().base_rows.select_rows(state.train_indices)
        tree_count = math.ceil(VALIDATED_FRACTION * state.recipe.forest_trees)
        return [partial(ForestMember.from_rows, rows, tree_count, state.options.seed)]

    def finalize_members(
        self, state: FitState, members: list[ForestMember], weight: float
    ) -> list[ForestMember]:
        if state.deadline.is_expired(BUILDING_DEADLINE):
            return members
        rows = state.make_runtime().base_rows
        return [ForestMember.from_rows(rows, state.recipe.forest_trees, state.options.seed)]
