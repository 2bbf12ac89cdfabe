"""The candidate of gradient-boosted trees, for a table of more than `Recipe.whole_rows` rows.

Each booster stops early on other rows, so every row trains some of them and none needs a refit. The
first one stops on the validation rows, and represents all of them in stacking.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tabgrow.backbones.quantiles import QUANTILE_LEVELS
from tabgrow.ensemble.candidates.concurrent import ConcurrentCandidate, MemberJob
from tabgrow.ensemble.candidates.state import FitState
from tabgrow.ensemble.early_stopping import is_uncompetitive
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.options import BUILDING_DEADLINE
from tabgrow.ensemble.planning import split_validation_rows
from tabgrow.ensemble.recipe import LOW_NOISE_FRACTION
from tabgrow.ensemble.tree_member import Spread, TreeMember
from tabgrow.features.boosting import Booster, TreeRows, TreeSettings, train_booster

PRIOR_FRACTION = 1 / 3  # of its weight and the kernels' together
MAX_BAGGED_ROWS = 50_000
MAX_ROUNDS = 5000
MAX_DEPTHS = (8, 8, 10, 6, 12, 4)  # in rotation over the boosters
MAX_BASE_RATE_ROWS = 100_000  # beyond which the learning rate grows
MIN_REGRESSION_LEAF_ROWS = 10
MULTICLASS_BINS = 32
# These count rounds times the learning rate.
EARLY_STOPPING_DISTANCE = 2.0  # without a lower validation loss
MIN_FORECAST_DISTANCE = 2.0  # before the final loss is forecast
SPREAD_SETTINGS = TreeSettings(
    learning_rate=0.2, max_depth=4, max_bin=32, colsample_bynode=0.5, min_child_weight=50
)
SPREAD_ROUNDS = 20
MAX_SPREAD_ROWS = 10_000


class BoostedTrees(ConcurrentCandidate[TreeMember]):
    member_type: ClassVar[type[Member]] = TreeMember
    is_validated_by_first_member: ClassVar[bool] = True

    def is_applicable(self, state: FitState) -> bool:
        return (
            state.recipe.trees is not None
            and state.strategy != "encoders_only"
            and len(state.rows.y) > state.recipe.whole_rows
            and not state.deadline.is_expired(BUILDING_DEADLINE)
        )

    def get_prior_weight(self, state: FitState) -> float:
        return state.compute_weight_for_fraction(self, PRIOR_FRACTION)

    def make_jobs(self, state: FitState) -> list[MemberJob[TreeMember]]:
        fit_member = _Trainer(state).fit_member
        return [partial(fit_member, *job) for job in enumerate(_choose_holdouts(state))]

    def finalize_members(
        self, state: FitState, members: list[TreeMember], weight: float
    ) -> list[TreeMember]:
        is_forecast = state.options.time_feature is not None
        if is_forecast and not state.deadline.is_expired(BUILDING_DEADLINE):
            # The validation rows are the latest, which later queries resemble most.
            return [members[0].refit_booster(state.rows), *members[1:]]
        return members


def _choose_holdouts(state: FitState) -> list[Tensor]:
    """Return, for each booster, the indices of the rows on which it stops early."""
    assert state.recipe.trees is not None
    booster_count = state.recipe.trees.boosters
    # Averaging gains little on many rows. With little noise, a booster needs many rounds.
    has_little_noise = state.compute_unexplained_fraction() < LOW_NOISE_FRACTION
    if len(state.rows.y) > MAX_BAGGED_ROWS or has_little_noise:
        booster_count = max(1, booster_count // 2)
    holdouts = [state.validation_indices] if len(state.validation_indices) else []
    while len(holdouts) < booster_count:
        holdouts.append(split_validation_rows(state.rows, state.recipe, state.generator)[1])
    return holdouts


class _Trainer:
    def __init__(self, state: FitState) -> None:
        self.state = state
        self.rows = TreeRows.from_support(state.rows)
        self.stack_loss = state.compute_validation_loss()

    def fit_member(self, index: int, holdout: Tensor) -> TreeMember | None:
        """Return None if there is no time or holdout."""
        state = self.state
        if not len(holdout) or (index and state.deadline.is_expired(BUILDING_DEADLINE)):
            return None
        is_held_out = torch.isin(state.all_indices, holdout).cpu().numpy()
        settings = self._make_settings(index)
        seed = (state.options.seed + index) % 2**31
        booster = train_booster(
            self.rows.select_rows(~is_held_out),
            settings,
            MAX_ROUNDS,
            seed=seed,
            thread_count=torch.get_num_threads(),
            validation_rows=self.rows.select_rows(is_held_out),
            should_stop=lambda losses: self._should_stop(losses, settings.learning_rate),
        )
        spread = self._fit_spread(booster, holdout) if state.rows.regression else None
        return TreeMember(booster, settings, seed, spread)

    def _make_settings(self, index: int) -> TreeSettings:
        recipe, rows = self.state.recipe.trees, self.state.rows
        assert recipe is not None
        # Each round costs more on more rows, and its trees are less noisy.
        rate = recipe.learning_rate * max(1, len(rows.y) / MAX_BASE_RATE_ROWS) ** 0.3
        rate *= max(1, rows.n_classes / 2) ** 0.5  # each round also costs more with more classes
        settings = TreeSettings(min(rate, 0.5), max_depth=MAX_DEPTHS[index % len(MAX_DEPTHS)])
        if rows.regression:
            return replace(settings, min_child_weight=MIN_REGRESSION_LEAF_ROWS)
        if rows.n_classes > 2:  # the search for splits takes time for each node, bin and class
            return replace(settings, max_depth=settings.max_depth - 2, max_bin=MULTICLASS_BINS)
        return settings

    def _should_stop(self, losses: list[float], learning_rate: float) -> bool:
        rounds_since_best = len(losses) - 1 - np.argmin(losses)
        can_forecast = len(losses) * learning_rate >= MIN_FORECAST_DISTANCE
        return bool(
            rounds_since_best * learning_rate >= EARLY_STOPPING_DISTANCE
            or (can_forecast and is_uncompetitive(losses, self.stack_loss))
            or self.state.deadline.is_expired(BUILDING_DEADLINE)
        )

    def _fit_spread(self, booster: Booster, holdout: Tensor) -> Spread:
        """All rows give the relative scale of the errors, and the held-out ones their quantiles."""
        all_rows = self.state.rows
        rows = all_rows.select_rows(slice(None, None, 1 + len(all_rows.y) // MAX_SPREAD_ROWS))
        errors = (rows.y - booster.predict_margins(rows.x)[:, 0]).abs()
        log_errors = (errors + 0.05 * errors.mean() + 1e-12).log().float()
        tree_rows = TreeRows.from_support(replace(rows, y=log_errors))
        log_scale = train_booster(tree_rows, SPREAD_SETTINGS, SPREAD_ROUNDS)

        rows = all_rows.select_rows(holdout)
        errors = rows.y[:, None] - booster.predict_margins(rows.x)
        scaled_errors = errors / log_scale.predict_margins(rows.x).exp()
        offsets = np.quantile(
            scaled_errors[:, 0].cpu().numpy(),
            QUANTILE_LEVELS.numpy(),
            weights=rows.weight.cpu().numpy(),
            method="inverted_cdf",
        )
        return Spread(log_scale, errors.new_tensor(offsets - offsets.mean()))
