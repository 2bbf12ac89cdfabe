"""Validate the user's labels and sample weights, and convert them to arrays."""

from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from tabgrow.data.frame import Frame
from tabgrow.data.parsing.conversion import to_label_array
from tabgrow.utils.diagnostics import emit_warning


@dataclass(frozen=True)
class NamedLabels:
    """The target column of a table file, with its name."""

    name: str
    values: NDArray[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


def validate_labels(y: Any, n_rows: int) -> NDArray[Any]:
    """Return a copy of `y` as an array of shape (n_rows,). It may contain missing labels."""
    # scikit-learn's estimator checks match the messages for None, column vectors and complex data.
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    if isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), np.array(None), y.data)
    labels = to_label_array(y).copy()  # the caller's array may be read-only, or change later
    if labels.dtype.kind == "T":  # NumPy's variable-width strings
        labels = labels.astype(object)
    has_mixed_types = isinstance(y, list | tuple) and len({type(label) for label in y}) > 1
    if has_mixed_types and labels.dtype.kind not in "iuf":  # NumPy coerces [1, "a"] to strings
        labels = np.array(y, dtype=object)
    if labels.ndim == 2 and labels.shape[1] == 1:
        from sklearn.exceptions import DataConversionWarning  # slow to import

        emit_warning(
            "A column-vector y was passed when a 1d array was expected.", DataConversionWarning
        )
        labels = labels[:, 0]
    if labels.shape != (n_rows,):
        raise ValueError(
            f"y must have one label for each of {n_rows} rows, but has shape {labels.shape}."
        )
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported: y holds complex numbers.")
    return labels


def validate_weights(sample_weight: Any, n_rows: int) -> NDArray[np.float64]:
    """Return a writable, contiguous copy, as PyTorch shares the memory of a NumPy array."""
    weight = np.asarray(1.0 if sample_weight is None else sample_weight, dtype=np.float64).copy()
    if weight.ndim == 0:
        weight = np.full(n_rows, weight)
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), not {weight.shape}.")
    invalid_indices = np.flatnonzero(~np.isfinite(weight) | (weight < 0))
    if len(invalid_indices):
        index = invalid_indices[0]
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {weight[index]} at "
            f"position {index}."
        )
    if not weight.any():
        raise ValueError("Every sample weight is zero. At least one must be positive.")
    return weight


def check_index_alignment(frame: Frame, y: Any, parameter_name: str = "y") -> None:
    """Raise a `ValueError` if the pandas index of `y` is a permutation of that of `frame`.

    Rows are paired by position here, but by index label in pandas, so users may expect either.
    """
    is_pandas = nw.dependencies.is_pandas_series(y) or nw.dependencies.is_pandas_dataframe(y)
    index = frame.index
    if index is None or not is_pandas or len(index) != len(y) or index.equals(y.index):
        return
    if index.nlevels == y.index.nlevels and index.isin(y.index).all() and y.index.isin(index).all():
        raise ValueError(
            f"X and {parameter_name} have the same index labels in different orders. Pass "
            f"{parameter_name}.loc[X.index] to pair them by label, or "
            f"{parameter_name}.to_numpy() to pair them by position."
        )


def get_target_name(y: Any) -> str | None:
    """Return the name of a series or of a one-column table, or None if it has none."""
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    return names[0] if names and isinstance(names[0], str) and names[0] else None


def is_missing_label(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the labels that are null, NaN, infinite or blank."""
    if labels.dtype.kind in "biuf":
        return ~np.isfinite(labels)
    values = labels.tolist() if labels.dtype != object else list(labels)
    missing_values = {value for value in set(values) if _is_missing(value)}
    return np.array([value in missing_values for value in values], dtype=bool)


def check_no_missing_labels(labels: NDArray[Any], is_used: NDArray[np.bool_]) -> None:
    missing_indices = np.flatnonzero(is_missing_label(labels) & is_used)
    if len(missing_indices):
        raise ValueError(
            f"y is missing a label (NaN, infinity or empty) in {len(missing_indices)} rows, first "
            f"at position {missing_indices[0]}. Drop those rows."
        )


def _is_missing(label: Any) -> bool:
    if isinstance(label, float | np.floating):
        return not np.isfinite(label)
    if isinstance(label, str):
        return not label.strip()
    return label is None or str(label) in {"<NA>", "NaT", "NaN"}
