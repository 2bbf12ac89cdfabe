"""A model is a tree of immutable predictors."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.tasks.protocol import Task
from tabgrow.utils.progress import ProgressCallback, ignore_progress


class PredictOptions(NamedTuple):
    report_progress: ProgressCallback = ignore_progress
    # (row, class) from an external estimator, for a model that was grown from one.
    base_proba: Tensor | None = None
    # The query rows before `Extrapolation` clamped them. A mixture's gate reads these.
    unclamped_x: Tensor | None = None


DEFAULT_OPTIONS = PredictOptions()


class Predictor[P: BasePrediction](Protocol):
    """A node of a model. A row's prediction does not depend on the other rows of its batch."""

    @property
    def task(self) -> Task[P]: ...

    @property
    def rows(self) -> Support:
        """The unique training rows."""

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        """Return the prediction for `x` (row, feature), in float64."""

    def get_children(self) -> Sequence[Predictor[Any]]:
        """Return the predictors that this one calls. The first is the one that it corrects."""

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        """Return a copy with other children, given in the order of `get_children`."""

    def validate_state(self) -> None:
        """Raise an error if this node's arrays are inconsistent, as in a corrupt file."""


@dataclass(frozen=True, eq=False)
class Wrapper[P: BasePrediction]:
    """The base class of predictors that correct the input or the prediction of `base`."""

    base: Predictor[P]

    @property
    def task(self) -> Task[P]:
        return self.base.task

    @property
    def rows(self) -> Support:
        return self.base.rows

    def get_children(self) -> Sequence[Predictor[Any]]:
        return [self.base]

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        (base,) = children
        if base.rows is not self.rows or base.task is not self.task:
            return replace(self, base=base)
        # Cached properties depend only on the rows and the task, so a shallow copy keeps them.
        wrapper = copy(self)
        vars(wrapper)["base"] = base
        return wrapper

    def validate_state(self) -> None:
        pass


def walk_predictors(root: Predictor[Any]) -> Iterator[Predictor[Any]]:
    """Yield every node of the tree in pre-order."""
    yield root
    for child in root.get_children():
        yield from walk_predictors(child)


def find_predictors[Node](root: Predictor[Any], node_type: type[Node]) -> list[Node]:
    """Return the nodes of this type in pre-order."""
    return [node for node in walk_predictors(root) if isinstance(node, node_type)]


def map_predictors(
    root: Predictor[Any], function: Callable[[Predictor[Any]], Predictor[Any]]
) -> Predictor[Any]:
    """Return the tree with `function` applied to every node, children first.

    An unchanged subtree is reused, so it keeps its caches.
    """
    children = root.get_children()
    mapped = [map_predictors(child, function) for child in children]
    if any(new is not old for new, old in zip(mapped, children, strict=True)):
        root = root.replace_children(mapped)
    return function(root)
