"""The candidate of multilayer perceptrons, for a table with a global context and little noise."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.candidates.concurrent import ConcurrentCandidate, MemberJob
from tabgrow.ensemble.candidates.state import FitState
from tabgrow.ensemble.early_stopping import is_uncompetitive
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.networks.member import NetworkMember
from tabgrow.ensemble.networks.training import BATCH_SIZE, NetworkRows, Schedule, train_perceptron
from tabgrow.ensemble.options import BUILDING_DEADLINE, TRAINING_DEADLINE
from tabgrow.ensemble.recipe import NetworkRecipe
from tabgrow.utils.threads import parallel_map

PRIOR_FRACTION = 0.12
MIN_UNCONDITIONAL_ROWS = 200_000  # so many rows average out the noise, and the steps are bounded
MIN_STEPS = 600
MIN_FORECAST_VALIDATIONS = 5


class Networks(ConcurrentCandidate[NetworkMember]):
    member_type: ClassVar[type[Member]] = NetworkMember

    def is_applicable(self, state: FitState) -> bool:
        return (
            (recipe := state.recipe.networks) is not None
            and not state.deadline.is_expired(TRAINING_DEADLINE)
            and state.solve is not None
            and (
                len(state.rows.y) > MIN_UNCONDITIONAL_ROWS
                or state.compute_unexplained_fraction() < recipe.max_unexplained
            )
        )

    def get_prior_weight(self, state: FitState) -> float:
        return state.compute_weight_for_fraction(self, PRIOR_FRACTION)

    def make_jobs(self, state: FitState) -> list[MemberJob[NetworkMember]]:
        recipe = state.recipe.networks
        assert recipe is not None
        rows = state.make_runtime().base_rows
        inputs = NetworkRows.from_support(rows.select_rows(state.train_indices))
        validation_rows = rows.select_rows(state.validation_indices)
        is_truncated = _count_epoch_steps(inputs, recipe) > recipe.max_steps
        network_count = recipe.count * (2 if is_truncated else 1)
        stack_loss = state.compute_validation_loss()

        def should_stop(losses: list[float]) -> bool:
            can_forecast = len(losses) >= MIN_FORECAST_VALIDATIONS
            is_expired = state.deadline.is_expired(BUILDING_DEADLINE)
            return is_expired or (can_forecast and is_uncompetitive(losses, stack_loss))

        def fit_member(index: int) -> NetworkMember | None:
            if state.deadline.is_expired(BUILDING_DEADLINE):
                return None
            seed = state.options.seed + index
            return fit_network_member(inputs, validation_rows, recipe, seed, should_stop)

        return [partial(fit_member, index) for index in range(network_count)]

    def finalize_members(
        self, state: FitState, members: list[NetworkMember], weight: float
    ) -> list[NetworkMember]:
        if state.options.time_feature is None or state.deadline.is_expired(BUILDING_DEADLINE):
            return members
        # The validation rows are the latest, which later queries resemble most.
        rows = state.make_runtime().base_rows
        return parallel_map(lambda member: member.refit_perceptron(rows), members)


def fit_network_member(
    inputs: NetworkRows,
    validation_rows: Support,
    recipe: NetworkRecipe,
    seed: int,
    should_stop: Callable[[list[float]], bool],
) -> NetworkMember:
    steps = min(recipe.max_steps, max(MIN_STEPS, _count_epoch_steps(inputs, recipe)))
    perceptron, schedule = train_perceptron(
        inputs, Schedule(steps, steps, seed), validation_rows, should_stop
    )
    is_regression = inputs.rows.regression
    member = NetworkMember(inputs.scaler, inputs.means, perceptron, schedule, is_regression)
    return member.calibrate_spread(validation_rows)


def _count_epoch_steps(inputs: NetworkRows, recipe: NetworkRecipe) -> int:
    return recipe.epochs * len(inputs.rows.y) // BATCH_SIZE
