"""Validate, apply and serialize the classifier's `class_weight` parameter."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.targets import ClassificationTarget, Target

ClassWeight = Literal["balanced"] | Mapping[Any, float] | None


def validate_class_weight(class_weight: object) -> None:
    if isinstance(class_weight, Mapping):
        is_valid = all(
            isinstance(weight, Real) and 0 < float(weight) < np.inf
            for weight in class_weight.values()
        )
    else:
        is_valid = class_weight in (None, "balanced")
    if not is_valid:
        raise ValueError(
            'class_weight must be None, "balanced" or a dict of finite, positive weights by class, '
            f"not {class_weight!r}."
        )


def check_weighted_classes(class_weight: ClassWeight, target: ClassificationTarget) -> None:
    """Raise if `class_weight` has an unknown label while a class of `target` has no weight.

    As in scikit-learn, an unknown label alone is accepted, since a fold may be missing a class.
    """
    if not isinstance(class_weight, Mapping):
        return
    unknown = target.find_unknown_labels(np.array(list(class_weight), object))
    if unknown and len(class_weight) - len(unknown) < target.n_classes:
        raise ValueError(
            f"class_weight has the labels {unknown}, which are not among the classes of y: "
            f"{target.classes.tolist()}."
        )


def index_class_weights(class_weight: Mapping[Any, float], target: Target) -> dict[int, float]:
    """Return the weights by class index, without those of unknown labels."""
    class_indices = target.to_numeric(np.array(list(class_weight), object))
    return {
        int(index): float(weight)
        for index, weight in zip(class_indices, class_weight.values(), strict=True)
        if not np.isnan(index)
    }


def reweight_proba(proba: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Multiply each class's prior by its weight and renormalize, by Bayes' rule."""
    return proba * weights / (proba @ weights)[:, None]


def serialize_class_weight(class_weight: ClassWeight, target: Target) -> Any:
    """A dict becomes (class index, weight) pairs, since a label need not be a JSON value."""
    if isinstance(class_weight, Mapping):
        return list(index_class_weights(class_weight, target).items())
    return class_weight


def deserialize_class_weight(stored: Any, classes: NDArray[Any]) -> ClassWeight:
    if stored == "balanced":
        return "balanced"
    labels = classes.tolist()
    return {labels[index]: weight for index, weight in stored}
