"""Compute the data of a report's charts. The templates draw them as SVG."""

from typing import Any, NamedTuple

import numpy as np
import sklearn  # imports its submodules lazily
from numpy.typing import NDArray

from tabgrow.analysis.formatting import format_number

type Values = NDArray[np.float64]

MAX_POINTS = 500
MAX_MATRIX_CLASSES = 20
CALIBRATION_BIN_COUNT = 10
TICK_INTERVAL_COUNT = 4
TICK_SUFFIXES = ((1e9, "bn"), (1e6, "M"), (1e3, "k"))


class Axis(NamedTuple):
    """The scale that both axes of a chart share."""

    start: float
    step: float  # between ticks

    @classmethod
    def from_range(cls, lower: float, upper: float) -> Axis:
        """Return an axis with round ticks that covers the range."""
        span = upper - lower or abs(upper) or 1
        magnitude = 10 ** np.floor(np.log10(span / TICK_INTERVAL_COUNT))
        for factor in (1, 2, 2.5, 5, 10, 20):
            step = magnitude * factor
            if (np.floor(lower / step) + TICK_INTERVAL_COUNT) * step >= upper:
                break
        return cls(float(np.floor(lower / step) * step), float(step))

    @property
    def ticks(self) -> list[str]:
        indices = range(TICK_INTERVAL_COUNT + 1)
        return [self._format_tick(self.start + index * self.step) for index in indices]

    def normalize_points(self, x: Values, y: Values) -> list[list[float]]:
        """Return the (x, y) pairs as fractions of the axis length."""
        points = (np.column_stack([x, y]) - self.start) / (TICK_INTERVAL_COUNT * self.step)
        return np.nan_to_num(points).round(4).tolist()

    def _format_tick(self, value: float) -> str:
        unit, suffix = next((pair for pair in TICK_SUFFIXES if self.step >= pair[0]), (1, ""))
        text = format_number(round(value / self.step) * self.step / unit, 7)
        if "." in text and "e" not in text:
            text = text.rstrip("0").rstrip(".")
        return text if text == "0" else text + suffix


class Chart(NamedTuple):
    """A square plot with a dashed reference line."""

    title: str
    caption: str
    x_label: str
    y_label: str
    axis: Axis
    x: Values
    y: Values
    has_line: bool = True
    has_markers: bool = True
    reference_level: float | None = None  # of a horizontal reference line; None: the diagonal

    @property
    def points(self) -> list[list[float]]:
        return self.axis.normalize_points(self.x, self.y)


class ConfusionMatrix(NamedTuple):
    labels: list[str]
    counts: list[list[int]]  # (actual class, predicted class)


def make_precision_recall_chart(
    is_positive: NDArray[np.bool_], scores: Values, label: str
) -> Chart:
    precision, recall, _ = sklearn.metrics.precision_recall_curve(is_positive, scores)
    indices = _subsample_curve(len(recall) - 1)  # the last point has no threshold
    return Chart(
        title="Precision-recall curve",
        caption=f"The positive class is {label}. The dashed line is a random classifier.",
        x_label="Recall",
        y_label="Precision",
        axis=Axis.from_range(0, 1),
        x=recall[indices],
        y=precision[indices],
        has_markers=False,
        reference_level=float(is_positive.mean()),
    )


def make_roc_chart(is_positive: NDArray[np.bool_], scores: Values, label: str) -> Chart:
    false_positive_rate, true_positive_rate, _ = sklearn.metrics.roc_curve(is_positive, scores)
    indices = _subsample_curve(len(true_positive_rate))
    return Chart(
        title="ROC curve",
        caption=f"The positive class is {label}. Closer to the top left corner is better.",
        x_label="False positive rate",
        y_label="True positive rate",
        axis=Axis.from_range(0, 1),
        x=false_positive_rate[indices],
        y=true_positive_rate[indices],
        has_markers=False,
    )


def make_calibration_chart(
    y: NDArray[np.int64], proba: Values, labels: list[str], class_index: int | None
) -> Chart:
    """Return the reliability diagram of one class, or else of each row's most probable class."""
    if class_index is None:
        subject = "the predicted class"
        predicted, observed = _compute_bin_means(proba.max(1), proba.argmax(1) == y)
    else:
        subject = labels[class_index]
        predicted, observed = _compute_bin_means(proba[:, class_index], y == class_index)
    return Chart(
        title="Calibration",
        caption=f"For {subject}, in bins of equal size. A calibrated model lies on the diagonal.",
        x_label="Predicted probability",
        y_label="Observed frequency",
        axis=Axis.from_range(0, min(1, float(np.max([predicted, observed])))),
        x=predicted,
        y=observed,
    )


def make_regression_charts(y: Values, y_predicted: Values) -> list[Chart]:
    """Return a scatter plot and a calibration plot with the same axis."""
    sample = np.random.default_rng(0).permutation(len(y))[:MAX_POINTS]
    predicted_means, actual_means = _compute_bin_means(y_predicted, y)
    plotted = np.concatenate([y[sample], y_predicted[sample], predicted_means, actual_means])
    axis = Axis.from_range(plotted.min(), plotted.max())
    scatter = Chart(
        title="Predictions",
        caption=f"{len(sample):,} test rows. An exact prediction lies on the diagonal.",
        x_label="Predicted",
        y_label="Actual",
        axis=axis,
        x=y_predicted[sample],
        y=y[sample],
        has_line=False,
    )
    calibration = Chart(
        title="Calibration",
        caption="In bins of equal size. An unbiased model lies on the diagonal.",
        x_label="Mean prediction",
        y_label="Mean actual value",
        axis=axis,
        x=predicted_means,
        y=actual_means,
    )
    return [scatter, calibration]


def make_confusion_matrix(
    y: NDArray[np.int64], y_predicted: NDArray[np.int64], labels: list[str]
) -> ConfusionMatrix:
    """Beyond the `MAX_MATRIX_CLASSES` most frequent classes, the rest share a row and a column."""
    class_counts = np.bincount(y, minlength=len(labels))
    listed = np.sort(np.argsort(-class_counts)[:MAX_MATRIX_CLASSES])
    names = [labels[index] for index in listed]
    if len(listed) < len(labels):
        names.append("(other classes)")
    matrix_indices = np.full(len(labels), len(listed))
    matrix_indices[listed] = np.arange(len(listed))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (matrix_indices[y], matrix_indices[y_predicted]), 1)
    return ConfusionMatrix(names, counts.tolist())


def _subsample_curve(point_count: int) -> NDArray[np.int64]:
    return np.unique(np.linspace(0, point_count - 1, MAX_POINTS).astype(int))


def _compute_bin_means(predicted: Values, actual: NDArray[Any]) -> tuple[Values, Values]:
    """Return the means of both arrays in equal-frequency bins of `predicted`."""
    bins = np.array_split(np.argsort(predicted), min(CALIBRATION_BIN_COUNT, len(predicted)))
    predicted_means = np.array([predicted[indices].mean() for indices in bins])
    actual_means = np.array([actual[indices].mean() for indices in bins])
    return predicted_means, actual_means
