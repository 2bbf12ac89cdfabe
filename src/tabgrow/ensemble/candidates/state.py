"""The protocol of candidates, and the state that they share while an ensemble is fitted."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Generator, Tensor

from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.ensemble.budget import ContextBudget
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.member import Member, predict_members
from tabgrow.ensemble.options import BUILDING_DEADLINE, FitOptions
from tabgrow.ensemble.recipe import SolveRecipe, Strategy
from tabgrow.ensemble.runtime import (
    MemberRuntime,
    QueryBatch,
    RoutingEmbedding,
    configure_rounds,
)
from tabgrow.tasks.protocol import Task, compute_total_loss

# The stacking penalty, in units of one validation row's loss.
GLOBAL_CONTEXT_PENALTY = 15.0
DEFAULT_PENALTY = 4.0


class Candidate[M: Member = Any](Protocol):
    """One kind of member."""

    member_type: ClassVar[type[Member]]
    is_stacked_by_member: ClassVar[bool] = False  # False: its members are averaged first
    # True: only its first member was fitted without the validation rows, and represents the others.
    is_validated_by_first_member: ClassVar[bool] = False

    def is_applicable(self, state: FitState) -> bool:
        """Decide from the table's size, the recipe, the deadline and the validation losses."""

    def get_prior_weight(self, state: FitState) -> float:
        """Return the weight before stacking, relative to those of the other fitted candidates."""

    def fit_members(self, state: FitState) -> list[M]:
        """Fit to `state.train_indices`. An empty list withdraws the candidate."""

    def finalize_members(self, state: FitState, members: list[M], weight: float) -> list[M]:
        """Add the validation rows. This is called only if the stacking `weight` is positive."""


class CandidateFit(NamedTuple):
    candidate: Candidate
    members: list[Any]


class Validation(NamedTuple):
    """Rows, and the outputs for them of a model that was fitted without them."""

    row_indices: Tensor
    outputs: Tensor


class Stacking(NamedTuple):
    weights: list[float]  # of `FitState.fits`
    validation: Validation | None = None


class Plan(NamedTuple):
    """The decisions that precede all candidates."""

    strategy: Strategy
    solve: SolveRecipe | None  # None: the table gets no context of all of its rows
    train_indices: Tensor
    validation_indices: Tensor  # empty if no candidate needs them


class FitState:
    def __init__(
        self,
        rows: Support,
        task: Task[Any],
        backbone: Backbone,
        options: FitOptions,
        plan: Plan,
        generator: Generator,
        combined_count: int,
    ) -> None:
        """`rows` are unique. They have the generated features, as `MemberRuntime` describes."""
        self.rows = rows
        self.combined_count = combined_count
        self.task = task
        self.options = options
        self.recipe = options.recipe
        self.deadline = options.deadline
        self.backbone = configure_rounds(backbone, self.recipe.rounds)
        self.generator = generator
        self.strategy, self.solve, self.train_indices, self.validation_indices = plan
        self.all_indices = torch.arange(len(rows.y), device=rows.y.device)
        self.budget = ContextBudget(options)

        self.fits: list[CandidateFit] = []
        self.final_members: list[Member] = []
        # Candidates set these for their members, and for later candidates.
        self.global_indices = self.train_indices  # the training rows of the global contexts
        self.tuned_members: list[ContextMember] = []  # those with only the rows that tuned them
        self.embedding: RoutingEmbedding | None = None
        self.routing_points = rows.x[:, :0]
        self.encoders: EncoderEnsemble | None = None
        self.encoder_validation: Validation | None = None

        self._stacking: Stacking | None = None
        self._validation_outputs: list[Tensor] = []

    def make_runtime(self) -> MemberRuntime:
        """Return a new runtime, so that no step keeps the cached contexts of an earlier one."""
        return MemberRuntime(
            self.rows,
            self.task,
            self.backbone,
            self.recipe,
            self.embedding,
            self.encoders,
            self.combined_count,
        )

    def build_members(self, members: Sequence[ContextMember]) -> list[ContextMember]:
        """Build their contexts. Past the deadline, keep only the first and the complete ones."""
        first, *others = self.budget.build_members(self.make_runtime(), members)
        is_expired = self.deadline.is_expired(BUILDING_DEADLINE)
        return [first, *(member for member in others if member.is_built or not is_expired)]

    def add_fit(self, candidate: Candidate, members: list[Any]) -> None:
        groups = [[member] for member in members] if candidate.is_stacked_by_member else [members]
        self.fits += [CandidateFit(candidate, group) for group in groups]
        self._stacking = None

    def count_members(self, *candidate_types: type) -> int:
        """Return the number of members that candidates of these types have fitted."""
        fits = (fit for fit in self.fits if isinstance(fit.candidate, candidate_types))
        return sum(len(fit.members) for fit in fits)

    def compute_weight_for_fraction(self, candidate: Candidate, fraction: float) -> float:
        """Return the prior weight that gives `candidate` this fraction, beside the earlier fits."""
        earlier_fits = takewhile(lambda fit: fit.candidate is not candidate, self.fits)
        earlier_weight = sum(fit.candidate.get_prior_weight(self) for fit in earlier_fits)
        return earlier_weight * fraction / (1 - fraction)

    def compute_validation_loss(self) -> float:
        """Return the mean loss of the stack so far, or infinity if that would be slow to know."""
        if self.solve is None or (validation := self.get_stacking().validation) is None:
            return math.inf
        return self._compute_mean_loss(validation.outputs)

    def compute_unexplained_fraction(self) -> float:
        """Return the stack's validation loss over that of a constant: 1 - R² for regression."""
        if math.isinf(loss := self.compute_validation_loss()):
            return loss
        rows = self.rows.select_rows(self.train_indices)
        means = (rows.weight @ rows.targets / rows.weight.sum()).double()
        constant = means if rows.regression else self.task.clamp_outputs(means.log())
        outputs = constant.expand(len(self.validation_indices), -1)
        return loss / (self._compute_mean_loss(outputs) + 1e-12)

    def get_stacking(self) -> Stacking:
        """Return the weights of the candidates fitted so far, stacking them if they changed."""
        if self._stacking is None:
            self._stacking = self._stack_candidates()
        return self._stacking

    def _compute_mean_loss(self, validation_outputs: Tensor) -> float:
        rows = self.rows.select_rows(self.validation_indices)
        return compute_total_loss(self.task, validation_outputs, rows) / float(rows.weight.sum())

    def _stack_candidates(self) -> Stacking:
        priors = [fit.candidate.get_prior_weight(self) for fit in self.fits]
        priors = [prior / sum(priors) for prior in priors]
        if self.strategy == "encoders_only" or not len(self.validation_indices):
            return Stacking(priors, self.encoder_validation)

        outputs = self._predict_validation_rows()
        rows = self.rows.select_rows(self.validation_indices)
        penalty = GLOBAL_CONTEXT_PENALTY if self.solve else DEFAULT_PENALTY
        weights = self.task.fit_stacking_weights(outputs, rows, priors, penalty)
        stacked = torch.tensordot(outputs.new_tensor(weights), outputs, 1)
        return Stacking(weights, Validation(self.validation_indices, stacked))

    def _predict_validation_rows(self) -> Tensor:
        """Return (candidate, validation row, output). Each candidate predicts only once."""
        runtime = self.make_runtime()
        for index in range(len(self._validation_outputs), len(self.fits)):
            candidate, members = self.fits[index]
            if candidate.is_validated_by_first_member:
                members = members[:1]
            if index == 0 and not all(member.is_built for member in members):
                members = members[:1]
                self._keep_ready_validation_rows(runtime, members[0])
            outputs = predict_members(
                members, QueryBatch(runtime, self.rows.x[self.validation_indices])
            )
            self._validation_outputs.append(outputs.mean(0))
        return torch.stack(self._validation_outputs)

    def _keep_ready_validation_rows(self, runtime: MemberRuntime, member: Member) -> None:
        """A budget is exhausted, so validate only where that builds at most one context."""
        jobs = member.make_jobs(QueryBatch(runtime, self.rows.x[self.validation_indices]))
        ready_jobs = [job for job in jobs if job.is_ready] or jobs[:1]
        positions = torch.cat([job.query_indices for job in ready_jobs])
        self.validation_indices = self.validation_indices[positions]
