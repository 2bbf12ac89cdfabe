"""Convert a model's predictions and explanations to the columns of an output table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.frame import Frame
from tabgrow.data.names import find_columns, format_names, match_names
from tabgrow.data.parsing.conversion import to_arrow

type OutputColumns = dict[str, NDArray[Any]]  # each of shape (row,)


class DecisionThreshold(NamedTuple):
    """Selects one class if it reaches `probability`, or else the most probable other class."""

    label: str
    class_index: int
    probability: float

    def __str__(self) -> str:
        return f"Predicting {self.label!r} if its probability is at least {self.probability:g}."

    def __call__(self, proba: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return the selected class index for each row of `proba`, of shape (row, class)."""
        is_threshold_class = np.arange(proba.shape[1]) == self.class_index
        fallback_indices = np.where(is_threshold_class, -1, proba).argmax(1)
        is_positive = proba[:, self.class_index] >= self.probability
        return np.where(is_positive, self.class_index, fallback_indices)


def parse_threshold(model: Any, text: str | None) -> DecisionThreshold | None:
    """Parse `CLASS=0.2`, or `0.2` for the minority class of a binary classifier."""
    if text is None:
        return None
    if model.target_.regression:
        raise ValueError(f"threshold={text!r} is for classification, but the model is a regressor.")
    labels = [str(label) for label in model.classes_]
    label, separator, number = text.rpartition("=")
    if separator:
        (class_index,) = match_names([label], labels)
    else:
        class_index = find_minority_class(model.class_shares_) if len(labels) == 2 else None
    if class_index is None:
        raise ValueError(
            f"Write the threshold as CLASS={number}, with one of {format_names(labels)}."
        )
    if not 0 <= (probability := float(number)) <= 1:
        raise ValueError(f"The threshold must be a probability from 0 to 1, but got {number}.")
    return DecisionThreshold(labels[class_index], class_index, probability)


def find_minority_class(counts: NDArray[Any]) -> int:
    """Return the index of the less frequent of two classes, or 1 if they are nearly balanced."""
    return int(counts[0] > 0.9 * counts[1])


def compute_prediction_columns(
    model: Any, table: Any, quantiles: Sequence[float], threshold: DecisionThreshold | None = None
) -> OutputColumns:
    """Return `prediction`, followed by `proba_<class>` or `quantile_<level>` columns."""
    if model.target_.regression:
        mean, values = model.predict_with_quantiles(table, quantiles)
        return {"prediction": mean} | _name_columns("quantile", quantiles, values)
    if quantiles:
        raise ValueError(
            f"quantiles={list(quantiles)} is for regression, but the model is a classifier."
        )
    proba = model.predict_proba(table)
    class_indices = threshold(proba) if threshold else proba.argmax(1)
    labels = _get_output_labels(model)[class_indices]
    return {"prediction": labels} | _name_columns("proba", model.classes_, proba)


def compute_explanation_columns(model: Any, table: Any) -> OutputColumns:
    """Return `prediction`, `baseline` and `from_<column>` columns.

    For a classifier, they explain the `probability` of the most probable class.
    """
    explanation = model.explain(table)
    contributions = explanation.contributions  # (row, column) or (row, column, class)
    totals = explanation.baseline + contributions.sum(1)
    if model.target_.regression:
        columns = {"prediction": totals, "baseline": explanation.baseline + np.zeros_like(totals)}
    else:
        row_indices = np.arange(len(totals))
        class_indices = totals.argmax(1)
        contributions = contributions[row_indices, :, class_indices]
        columns = {
            "prediction": _get_output_labels(model)[class_indices],
            "probability": totals[row_indices, class_indices],
            "baseline": explanation.baseline[class_indices],
        }
    return columns | _name_columns("from", explanation.columns, contributions)


def build_prediction_table(
    model: Any,
    frame: Frame,
    passthrough: pa.Table,
    quantiles: Sequence[float],
    threshold: DecisionThreshold | None = None,
) -> pa.Table:
    """Return the `passthrough` columns, followed by the predictions for `frame`."""
    frame = drop_passthrough_columns(model, frame, passthrough.column_names)
    columns = compute_prediction_columns(model, frame, quantiles, threshold)
    return append_output_columns(passthrough, columns)


def drop_passthrough_columns(model: Any, frame: Frame, passthrough_names: Sequence[str]) -> Frame:
    """Drop the passthrough columns that `model` does not know, so that it does not warn of them."""
    model_indices = set(find_columns(list(model.columns_), frame.column_labels).values())
    indices = [
        index
        for index, name in enumerate(frame.column_labels)
        if index in model_indices or name not in passthrough_names
    ]
    if len(indices) == frame.n_columns:
        return frame
    return Frame(frame.to_native(columns=indices), frame.formats)


def append_output_columns(passthrough: pa.Table, columns: Mapping[str, NDArray[Any]]) -> pa.Table:
    if duplicate_names := sorted(set(passthrough.column_names) & set(columns)):
        raise ValueError(
            f"Cannot keep {format_names(duplicate_names)}: the output has a column of that name. "
            "Rename it in the input."
        )
    names = [*passthrough.column_names, *columns]
    return pa.table([*passthrough.columns, *columns.values()], names)


def _name_columns(prefix: str, suffixes: Sequence[object], values: NDArray[Any]) -> OutputColumns:
    return {f"{prefix}_{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}


def _get_output_labels(model: Any) -> NDArray[Any]:
    """Return the classes, as strings if no Arrow type can represent all of them."""
    labels = model.classes_
    if labels.dtype != object:
        return labels
    is_mixed = len({type(label) for label in labels}) > 1
    if is_mixed or pa.types.is_large_string(to_arrow(labels).type):
        return np.array([str(label) for label in labels], object)
    return labels
