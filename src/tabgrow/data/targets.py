"""Classification and regression targets, which encode labels as numbers for the model."""

import datetime
import decimal
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.labels import is_missing_label
from tabgrow.data.names import format_names, match_names

MAX_CLASSES = 1000
MAX_FRACTIONAL_CLASSES = 20  # ratings such as 3.5 are classes; measurements are not
LINEAR_RANGE = 3.0  # in typical deviations from the median; beyond it, encoding is logarithmic
# The minimum or maximum label is a hard bound if it has this fraction of the total weight, and
# the weight of this many rows.
MIN_BOUND_FRACTION = 0.02
MIN_BOUND_ROWS = 5
MIN_OUTLIER_RATIO = 100.0  # of an extreme outlier's deviation from the median to any other label's

# For each label type that an object array can store, the inverse of `str`.
_LABEL_PARSERS: dict[type, Callable[[str], object]] = {
    str: str,
    bool: lambda text: text == "True",
    int: int,
    float: float,
    decimal.Decimal: decimal.Decimal,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
}
# The key of each field of a `RegressionTarget` in model files.
_STORED_KEYS = {
    "name": "name",
    "median": "origin",
    "scale": "unit",
    "lower_bound": "lowest",
    "upper_bound": "highest",
    "min_label": "smallest",
    "max_label": "largest",
}


@dataclass
class ClassificationTarget:
    """Encodes each label as its index in the sorted array `classes`."""

    name: str | None
    classes: NDArray[Any]
    regression: ClassVar[bool] = False
    encoded_dtype: ClassVar[type[np.generic]] = np.int64

    @classmethod
    def fit(
        cls, name: str | None, labels: NDArray[Any], weight: NDArray[np.float64]
    ) -> tuple[ClassificationTarget, NDArray[np.int64]]:
        """Return the target and the encoded `labels`, none of which may be missing."""
        try:
            classes, indices = np.unique(labels, return_inverse=True)
        except TypeError:  # labels of several types are not comparable
            keys = [f"{type(label).__name__} {label}" for label in labels]
            _, first_indices, indices = np.unique(keys, return_index=True, return_inverse=True)
            classes = labels[first_indices]
        # scikit-learn's estimator checks match "Unknown label type" and "one class".
        if looks_continuous(classes, len(labels)):
            raise ValueError(
                f"Unknown label type: y looks continuous, with {len(classes)} different numbers "
                f"such as {classes[len(classes) // 2]}. Use TabGrowRegressor, or --task regression."
            )
        if len(classes) > MAX_CLASSES:
            raise ValueError(f"y has {len(classes)} classes, and the limit is {MAX_CLASSES}.")
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}; two or more are needed."
            )
        return cls(name, classes), indices.astype(np.int64)

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    def encode(self, labels: NDArray[Any]) -> NDArray[np.float64]:
        """Return class indices, with NaN for a missing label. An unknown label is an error."""
        if unknown_labels := self.find_unknown_labels(labels):
            raise ValueError(
                f"y has {_format_labels(unknown_labels)}, but the model's classes are "
                f"{_format_labels(self.classes.tolist())}. Leave unknown labels empty, or "
                "add their classes with `update`."
            )
        return self.to_numeric(labels)

    def to_numeric(self, labels: NDArray[Any]) -> NDArray[np.float64]:
        """Return class indices, with NaN for a missing or unknown label."""
        is_present = ~is_missing_label(labels)
        class_indices = self._match_classes(labels)
        codes = np.full(len(labels), np.nan)
        codes[is_present] = [class_indices[label] for label in labels[is_present].tolist()]
        return codes

    def encode_numeric(self, y: NDArray[np.float64]) -> NDArray[np.float64]:
        """Encode the result of `to_numeric`."""
        return y

    def reuse_encoding(self, previous: Target) -> Self | None:
        """Return this target if it can replace `previous` in a fitted model, or else None."""
        return self if self.n_classes == previous.n_classes else None

    def find_unknown_labels(self, labels: NDArray[Any]) -> list[Any]:
        class_indices = self._match_classes(labels)
        return sorted((label for label, index in class_indices.items() if index is None), key=str)

    def add_classes(self, labels: NDArray[Any]) -> ClassificationTarget:
        """Return a target that also has the classes in `labels`, in the same type if possible."""
        old_classes = self.classes.tolist()
        new_classes = self.find_unknown_labels(labels)
        if len(new_classes) > 1 and np.isnan(self.to_numeric(labels)).all():
            raise ValueError(
                f"None of the labels {_format_labels(new_classes)} is among the model's classes, "
                f"{_format_labels(old_classes)}. Use the same label values as at `fit`."
            )
        if all(type(label) in (int, float) for label in old_classes):
            number_type = type(old_classes[0])
            new_classes = [_parse_numeric_label(label, number_type) for label in new_classes]
        all_classes = old_classes + new_classes
        if len({type(label) for label in all_classes}) > 1:
            classes = np.array(all_classes, object)
        else:
            keeps_dtype = self.classes.dtype.kind in "OmM"  # objects, durations and dates
            classes = np.array(all_classes, self.classes.dtype if keeps_dtype else None)
        # With one row for each class, `fit` would take fractional classes for a continuous target.
        repeated = np.tile(classes, 2)
        target, _ = ClassificationTarget.fit(self.name, repeated, np.ones(len(repeated)))
        return target

    def _match_classes(self, labels: NDArray[Any]) -> dict[Any, int | None]:
        """Map each class and each unique label to a class index, or to None if it is unknown.

        Equal values match, since a missing value makes pandas convert 1 and True to 1.0.
        """
        classes = self.classes.tolist()
        indices: dict[Any, int | None] = {label: index for index, label in enumerate(classes)}
        unique_labels = set(labels[~is_missing_label(labels)].tolist())
        unmatched = [label for label in unique_labels if label not in indices]
        matches = match_names([*map(str, unmatched)], [*map(str, classes)])
        return indices | dict(zip(unmatched, matches, strict=True))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "classes": _serialize_classes(self.classes)}


@dataclass
class RegressionTarget:
    """Encodes y as `LINEAR_RANGE * asinh((y - median) / scale)`.

    This compresses the tails, so that a few extreme values do not dominate the fit.
    """

    name: str | None
    median: float
    scale: float
    lower_bound: float | None  # hard bounds, such as zero for a price
    upper_bound: float | None
    min_label: float  # the range of the training labels, without extreme outliers
    max_label: float
    regression: ClassVar[bool] = True
    encoded_dtype: ClassVar[type[np.generic]] = np.float32
    n_classes: ClassVar[int] = 0

    @classmethod
    def fit(
        cls, name: str | None, labels: NDArray[Any], weight: NDArray[np.float64]
    ) -> tuple[RegressionTarget, NDArray[np.float32]]:
        """Return the target and the encoded `labels`, none of which may be missing."""
        values = _to_floats(labels)
        median = float(np.quantile(values, 0.5, weights=weight, method="inverted_cdf"))
        scale = LINEAR_RANGE * _compute_typical_deviation(values, weight, median)
        lower_bound, upper_bound = _infer_bounds(values, weight)
        min_label, max_label = compute_robust_range(values, median)
        target = cls(name, median, scale, lower_bound, upper_bound, min_label, max_label)
        return target, target.encode(values).astype(np.float32)

    def encode(self, labels: NDArray[Any]) -> NDArray[np.float64]:
        """Return the transformed labels, with NaN for a missing label."""
        return LINEAR_RANGE * np.arcsinh((self.to_numeric(labels) - self.median) / self.scale)

    def to_numeric(self, labels: NDArray[Any]) -> NDArray[np.float64]:
        """Return the labels in their original units, with NaN for a missing label."""
        is_present = ~is_missing_label(labels)
        values = np.full(len(labels), np.nan)
        values[is_present] = _to_floats(labels[is_present])
        return values

    def encode_numeric(self, y: NDArray[np.float64]) -> NDArray[np.float64]:
        """Encode the result of `to_numeric`."""
        return self.encode(y)

    def reuse_encoding(self, previous: Target) -> Self | None:
        """Return this target with the encoding of `previous`, or None if their bounds differ."""
        assert isinstance(previous, RegressionTarget)
        if (self.lower_bound, self.upper_bound) != (previous.lower_bound, previous.upper_bound):
            return None
        return replace(self, median=previous.median, scale=previous.scale)

    def decode(self, encoded: NDArray[np.float64]) -> NDArray[np.float64]:
        """Invert `encode`. The argument of sinh is clipped to prevent overflow."""
        return self.median + self.scale * np.sinh((encoded / LINEAR_RANGE).clip(-80, 80))

    def clip_predictions(
        self, values: NDArray[np.float64], center: NDArray[np.float64] | None = None
    ) -> NDArray[np.float64]:
        """Clip `values` to the hard bounds, and to the label range plus `extrapolation_margins`.

        The range is first extended to include `center`, which a trend may have moved outside it.
        """
        if center is None:
            center = np.array(self.median)
        lower_margin, upper_margin = self.extrapolation_margins
        lower_limit = np.minimum(self.min_label, center) - lower_margin
        upper_limit = np.maximum(self.max_label, center) + upper_margin
        return self.clip_to_bounds(values.clip(lower_limit, upper_limit))

    @property
    def extrapolation_margins(self) -> tuple[float, float]:
        """How far predictions may lie below `min_label` and above `max_label`.

        They allow twice the labels' distance from the median, or one more typical deviation.
        """
        typical_deviation = self.scale / LINEAR_RANGE
        lower_margin = max(self.median - self.min_label, typical_deviation)
        upper_margin = max(self.max_label - self.median, typical_deviation)
        return lower_margin, upper_margin

    def clip_to_bounds(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        lower_bound = -np.inf if self.lower_bound is None else self.lower_bound
        return values.clip(lower_bound, self.upper_bound)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}


type Target = ClassificationTarget | RegressionTarget


def target_from_json(stored: dict[str, Any]) -> Target:
    if "classes" in stored:
        return ClassificationTarget(stored["name"], _deserialize_classes(stored["classes"]))
    return RegressionTarget(**{name: stored[key] for name, key in _STORED_KEYS.items()})


def looks_continuous(unique_labels: NDArray[Any], n_rows: int) -> bool:
    """Return whether the labels include fractions, and have too many values to be classes."""
    if len(unique_labels) <= min(MAX_FRACTIONAL_CLASSES, n_rows / 2):
        return False
    return any(isinstance(label, float) and label % 1 for label in unique_labels.tolist())


def compute_robust_range(values: NDArray[np.float64], median: float) -> tuple[float, float]:
    """Return the range without up to two extreme outliers, which are likely data entry errors."""
    deviations = np.abs(np.unique(values) - median)
    descending = np.sort(deviations[deviations > 0])[::-1]
    for count in (2, 1):
        if len(descending) > 5 and descending[count - 1] > MIN_OUTLIER_RATIO * descending[count]:
            values = values[np.abs(values - median) <= descending[count]]
            break
    return float(values.min()), float(values.max())


def _compute_typical_deviation(
    values: NDArray[np.float64], weight: NDArray[np.float64], median: float
) -> float:
    """Return the upper quartile of the non-zero absolute deviations from `median`, or 1."""
    deviations = np.abs(values - median)
    is_nonzero = deviations > 0
    if not is_nonzero.any():
        return 1.0
    return float(
        np.quantile(deviations[is_nonzero], 0.75, weights=weight[is_nonzero], method="inverted_cdf")
    )


def _infer_bounds(
    values: NDArray[np.float64], weight: NDArray[np.float64]
) -> tuple[float | None, float | None]:
    """Return the hard lower and upper bounds of a target, or None where it has none."""
    minimum, maximum = float(values.min()), float(values.max())
    if minimum == maximum:
        return minimum, maximum
    min_weight = float(max(MIN_BOUND_FRACTION * weight.sum(), MIN_BOUND_ROWS * weight.min()))
    lower_bound = minimum if weight[values == minimum].sum() >= min_weight else None
    upper_bound = maximum if weight[values == maximum].sum() >= min_weight else None
    if lower_bound is None and 0 <= minimum < maximum - minimum:  # non-negative, and near zero
        lower_bound = 0.0
    return lower_bound, upper_bound


def _format_labels(labels: Iterable[Any]) -> str:
    return format_names([str(label) for label in labels])


def _parse_numeric_label(label: Any, number_type: type) -> Any:
    """Convert `label` to `number_type` if that is lossless.

    Labels from a file are strings, and a missing value makes pandas convert 3 to 3.0.
    """
    if not re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", str(label)):
        return label
    if number_type is float or float(label) % 1:
        return float(label)
    return int(decimal.Decimal(str(label)))


def _to_floats(labels: NDArray[Any]) -> NDArray[np.float64]:
    try:
        if labels.dtype.kind in "mM":
            raise TypeError(f"its dtype is {labels.dtype}")
        values = labels.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Regression needs numbers, but y is not numeric: {error}.") from None
    if not np.isfinite(values).all():
        raise ValueError("y has strings that parse as NaN or infinity. Drop those rows.")
    return values


def _serialize_classes(classes: NDArray[Any]) -> dict[str, Any]:
    if classes.dtype.kind in "biuf":
        return {"dtype": classes.dtype.str, "values": classes.tolist()}
    if classes.dtype != object:
        converted = classes.astype(np.int64 if classes.dtype.kind in "mM" else str)
        return {"dtype": classes.dtype.str, "values": converted.tolist()}
    values = []
    for label in classes:
        label = label.item() if isinstance(label, np.generic) else label
        label_type = next((base for base in _LABEL_PARSERS if isinstance(label, base)), None)
        if label_type is None:
            type_name = type(label).__name__
            warnings.warn(f"Labels of type {type_name} are saved as their text.", stacklevel=3)
        values.append([(label_type or str).__name__, label if label_type is str else str(label)])
    return {"dtype": "object", "values": values}


def _deserialize_classes(stored: dict[str, Any]) -> NDArray[Any]:
    values = stored["values"]
    if stored["dtype"] == "object":
        parsers = {label_type.__name__: parse for label_type, parse in _LABEL_PARSERS.items()}
        values = [parsers[type_name](text) for type_name, text in values]
    return np.array(values, dtype=stored["dtype"])
