"""Mixtures of two predictors, in which a gate sets the weights for each row."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from tabgrow.predictors.batching import merge_predictions, replace_rows
from tabgrow.predictors.groups import GroupDetector
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor, Wrapper
from tabgrow.predictors.time_trend import TrainingPeriod
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.utils.tensor_codec import check_indices

LEVEL_DECAY_TIME = 0.07  # in training periods: how long the last observed level persists


@dataclass(frozen=True, eq=False)
class GatedMixture[P: BasePrediction](Wrapper[P], ABC):
    """`alternative` predicts out-of-distribution rows. Neither is called for a weight of 0."""

    alternative: Predictor[P]

    @abstractmethod
    def compute_alternative_weights(self, x: Tensor) -> Tensor:
        """Return a float64 weight in [0, 1] for each row."""

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        gate_x = x if options.unclamped_x is None else options.unclamped_x
        weights = self.compute_alternative_weights(gate_x)
        uses_alternative = weights > 0
        if not uses_alternative.any():
            return self.base.predict(x, options)
        alternative = self.alternative.predict(x[uses_alternative])
        uses_base = weights < 1
        if not uses_base.any():
            return alternative

        base = self.base.predict(x[uses_base], options._replace(unclamped_x=gate_x[uses_base]))
        uses_both = uses_base & uses_alternative
        interpolated = _interpolate_predictions(
            base.select_rows(uses_both[uses_base]),
            alternative.select_rows(uses_both[uses_alternative]),
            weights[uses_both],
        )
        alternative_only = alternative.select_rows(~uses_base[uses_alternative])
        prediction = merge_predictions([base, alternative_only], ~uses_base)
        return replace_rows(prediction, uses_both, interpolated)

    def get_children(self) -> Sequence[Predictor[Any]]:
        return [self.base, self.alternative]

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        base, alternative = children
        return replace(self, base=base, alternative=alternative)


@dataclass(frozen=True, eq=False)
class UnseenGroupMixture[P: BasePrediction](GatedMixture[P]):
    """Sends the rows of groups that did not occur in training to `alternative`."""

    groups: GroupDetector

    def compute_alternative_weights(self, x: Tensor) -> Tensor:
        return (~self.groups.find_known_rows(x, self._known_groups)).double()

    def validate_state(self) -> None:
        check_indices(self.groups.feature_indices, self.rows.x.shape[1], "the group key")

    @cached_property
    def _known_groups(self) -> Tensor:
        return self.groups.build_index(self.rows.x)


@dataclass(frozen=True, eq=False)
class HorizonMixture[P: BasePrediction](GatedMixture[P]):
    """Moves from `base` to a time-invariant `alternative` as the forecast horizon grows."""

    period: TrainingPeriod

    def compute_alternative_weights(self, x: Tensor) -> Tensor:
        return 1 - (-self.period.compute_horizon(x) / LEVEL_DECAY_TIME).exp()


def _interpolate_predictions[P: BasePrediction](start: P, end: P, weights: Tensor) -> P:
    def interpolate_arrays(first: Tensor, second: Tensor) -> Tensor:
        return first.lerp(second, weights if first.ndim == 1 else weights[:, None])

    return type(start).from_predictions(interpolate_arrays, start, end)
