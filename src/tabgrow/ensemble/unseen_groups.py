"""A model for the rows of groups that did not occur in training.

A kernel that is fitted to all rows memorizes their groups, and is then overconfident on new ones.
This model stacks three components by cross-validation over groups: bagged contexts with one row per
group, an ensemble of all rows, and a ridge regression.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import scipy  # imports its submodules lazily
import torch
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.features.linear_model import LinearModel, fit_least_squares_path, fit_logistic_path
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor
from tabgrow.tasks.predictions import BasePrediction, ClassPrediction, QuantilePrediction
from tabgrow.tasks.protocol import Task
from tabgrow.tasks.stacking import MIN_STACKING_WEIGHT, solve_nonnegative_ridge

PRIOR_WEIGHTS = (0.4, 0.2, 0.4)  # of the three components
MIN_PROBABILITY = 1e-5


@dataclass(frozen=True, eq=False)
class UnseenGroupModel[P: BasePrediction](ABC):
    bag: Sequence[Predictor[P]]
    full_ensemble: Predictor[P] | None  # None: its stacking weight is 0
    linear_model: LinearModel
    weights: Sequence[float] = PRIOR_WEIGHTS
    center: float = 0.0  # the mean encoded label of a regression

    @property
    def task(self) -> Task[P]:
        return self.bag[0].task

    @property
    def rows(self) -> Support:
        return self.bag[0].rows

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        components = self.predict_components(x, [self.linear_model])
        return self.task.make_prediction(self.combine_components(components))

    def get_children(self) -> Sequence[Predictor[Any]]:
        return [*self.bag] if self.full_ensemble is None else [*self.bag, self.full_ensemble]

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        full_ensemble = None if self.full_ensemble is None else children[-1]
        return replace(self, bag=children[: len(self.bag)], full_ensemble=full_ensemble)

    def validate_state(self) -> None:
        if not self.bag or len(self.weights) != len(PRIOR_WEIGHTS):
            raise ValueError("the model for unseen groups is missing a component")

    def predict_components(self, x: Tensor, linear_models: Sequence[LinearModel]) -> Tensor:
        """Return the outputs of the bag, the full ensemble and each linear model, stacked."""
        predictions = [ensemble.predict(x) for ensemble in self.bag]
        bagged = type(predictions[0]).from_predictions(_average_tensors, *predictions)
        full = bagged if self.full_ensemble is None else self.full_ensemble.predict(x)
        return self.stack_outputs(bagged, full, [model.predict(x) for model in linear_models])

    @staticmethod
    @abstractmethod
    def fit_linear_models(rows: Support, penalties: Sequence[float]) -> list[LinearModel]: ...

    @abstractmethod
    def stack_outputs(self, bagged: P, full: P, linear_outputs: Sequence[Tensor]) -> Tensor:
        """Return a tensor of shape (component, row, output)."""

    @abstractmethod
    def combine_components(self, components: Tensor) -> Tensor:
        """Return the outputs (row, output) for the stacking weights."""

    @abstractmethod
    def fit_weights(self, components: Tensor, rows: Support, penalty: float) -> list[float]:
        """Return non-negative stacking weights, whose sum is unconstrained."""


class UnseenGroupClassifier(UnseenGroupModel[ClassPrediction[Tensor]]):
    fit_linear_models = staticmethod(fit_logistic_path)

    def stack_outputs(
        self,
        bagged: ClassPrediction[Tensor],
        full: ClassPrediction[Tensor],
        linear_outputs: Sequence[Tensor],
    ) -> Tensor:
        logits = [(prediction.proba + MIN_PROBABILITY).log() for prediction in (bagged, full)]
        return torch.stack([*logits, *linear_outputs]).log_softmax(2)

    def combine_components(self, components: Tensor) -> Tensor:
        return torch.tensordot(components.new_tensor(self.weights), components, 1)

    def fit_weights(self, components: Tensor, rows: Support, penalty: float) -> list[float]:
        return self.task.fit_stacking_weights(components, rows, PRIOR_WEIGHTS, penalty)


class UnseenGroupRegressor(UnseenGroupModel[QuantilePrediction[Tensor]]):
    """The components estimate the location. The shape of the distribution is the bag's."""

    fit_linear_models = staticmethod(fit_least_squares_path)

    def stack_outputs(
        self,
        bagged: QuantilePrediction[Tensor],
        full: QuantilePrediction[Tensor],
        linear_outputs: Sequence[Tensor],
    ) -> Tensor:
        outputs = [bagged.quantiles, full.quantiles, *linear_outputs]
        means = torch.stack([output.mean(1, keepdim=True) for output in outputs])
        return bagged.quantiles + means - means[0]

    def combine_components(self, components: Tensor) -> Tensor:
        means = components.mean(2, keepdim=True)
        stacked = torch.tensordot(components.new_tensor(self.weights), means - self.center, 1)
        return components[0] - means[0] + (self.center + stacked)

    def fit_weights(self, components: Tensor, rows: Support, penalty: float) -> list[float]:
        """A sum below 1 shrinks predictions towards the mean label."""
        row_scale = (rows.weight / rows.weight.mean()).sqrt()
        estimates = ((components.mean(2) - self.center) * row_scale).T.cpu().numpy()
        y = ((rows.y - self.center) * row_scale).cpu().numpy()
        residual_std = scipy.optimize.nnls(estimates, y)[1] / len(y) ** 0.5 + 1e-9
        weights = solve_nonnegative_ridge(
            estimates, y, PRIOR_WEIGHTS, 2 * penalty * residual_std**2
        )
        bag_weight, full_weight, linear_weight = weights.tolist()
        if full_weight < MIN_STACKING_WEIGHT:
            return [bag_weight + full_weight, 0.0, linear_weight]
        return [bag_weight, full_weight, linear_weight]


def _average_tensors(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors).mean(0)
