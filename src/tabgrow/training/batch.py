"""The table, labels, weights and roles of one call, and the checks that they get."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.data import exclusions, labels
from tabgrow.data.column_types import NumberColumn, Role
from tabgrow.data.deduplication.keys import check_ids_present, find_first_occurrences
from tabgrow.data.deduplication.matching import EqualRows
from tabgrow.data.editing import read_batch
from tabgrow.data.frame import Frame, check_table_size, to_strings
from tabgrow.data.parsing.strings import normalize_strings, parse_numbers, to_float_array
from tabgrow.data.schema import resolve_role_overrides
from tabgrow.data.stored_column import StoredColumn
from tabgrow.data.targets import ClassificationTarget, Target
from tabgrow.data.training_data import TrainingData
from tabgrow.training.model import Model
from tabgrow.utils.diagnostics import emit_warning, suppress_warnings

MAX_SCORED_ROWS = 2000
MIN_ROWS_FOR_TARGET_MATCH = 20  # in fewer, a column may equal the labels by chance
MAX_EXPECTED_OTHER_LABELS = 4.0  # the chance that none of so many occurs is under 2%


class Batch(NamedTuple):
    frame: Frame
    column_indices: Mapping[str, int]  # of every column but the target
    labels: NDArray[Any]  # as given, and NaN if there are none
    weight: NDArray[np.float64] | None = None
    role_overrides: Mapping[str, Role] = {}
    equal_rows: EqualRows = "auto"

    def encode_rows(self, model: Model, rows: NDArray[np.int64] | None = None) -> Tensor:
        """Return the features that `model` gives these rows, and by default all rows."""
        frame = self.frame if rows is None else self.frame.take(rows)
        with suppress_warnings():  # they are emitted when the batch is parsed
            return model.encode_frame(frame, self.column_indices)


def read_training_data(
    frame: Frame,
    y: Any,
    sample_weight: Any,
    target_type: type[Target],
    role_overrides: Mapping[str, Role] | None,
) -> tuple[TrainingData, NDArray[np.int64]]:
    """Return the training data for the arguments of `fit`, and each row's index in `frame`."""
    check_table_size(frame.n_rows, frame.n_columns)
    labels.check_index_alignment(frame, y)
    labels.check_index_alignment(frame, sample_weight, "sample_weight")
    raw_labels = labels.validate_labels(y, frame.n_rows)
    weight = labels.validate_weights(sample_weight, frame.n_rows)
    labels.check_no_missing_labels(raw_labels, weight > 0)
    indices = np.flatnonzero(weight > 0)
    if len(indices) < frame.n_rows:
        frame, raw_labels, weight = frame.take(indices), raw_labels[indices], weight[indices]
    target, codes = target_type.fit(labels.get_target_name(y), raw_labels, weight)
    numeric_y = target.to_numeric(raw_labels) if target.regression else codes.astype(np.float64)

    overrides = resolve_role_overrides(role_overrides or {}, frame.column_labels)
    column_indices = {name: index for index, name in enumerate(frame.column_labels)}
    empty = TrainingData.from_columns([], target, numeric_y[:0])
    data = read_batch(empty, frame, column_indices, numeric_y, weight, overrides)[1]
    if all(column.exclusion == exclusions.EMPTY for column in data.columns.values()):
        missing = pa.nulls(len(data), pa.float64())  # they stay, as there is no other column
        data = data.replace_columns(
            StoredColumn(NumberColumn(name), missing) for name in data.columns
        )
    target_columns = _find_target_columns(data) if frame.names else []
    data = data.erase_columns(
        {name: exclusions.TARGET_COPY for name in target_columns if name not in overrides}
    )
    if data.id_column is not None:
        check_ids_present(data, data.id_column)
    is_first = find_first_occurrences(data)
    return data.take(is_first), indices[is_first]


def remove_biased_labels(
    y: NDArray[np.float64], predict_proba: Callable[[NDArray[np.int64]], Tensor]
) -> NDArray[np.float64]:
    """Return the class indices `y`, or only NaN if just the cases of one class were recorded.

    Learning from those would shift every prediction. `predict_proba` takes row indices.
    """
    rows = np.flatnonzero(~np.isnan(y))
    if len(classes := np.unique(y[rows])) != 1:
        return y
    proba = predict_proba(rows[:MAX_SCORED_ROWS])[:, int(classes[0])]
    if float((1 - proba).sum()) <= MAX_EXPECTED_OTHER_LABELS:
        return y
    emit_warning(
        "All labels are of one class, though the model expects others among those rows. They "
        "are ignored, because labels must be an unbiased sample of the rows."
    )
    return np.full(len(y), np.nan)


def _find_target_columns(data: TrainingData) -> list[str]:
    """Return the columns that hold the labels themselves, as in `fit(table, table["churn"])`.

    If the labels have a name, only the column of that name is the target.
    """
    names, target = list(data.columns), data.target
    if target.name is not None or len(data) < MIN_ROWS_FOR_TARGET_MATCH:
        names = [name for name in names if name == target.name]
    numbers, strings = data.y, None
    if isinstance(target, ClassificationTarget):
        classes, indices = normalize_strings(to_strings(target.classes)), data.y.astype(np.int64)
        numbers, strings = parse_numbers(classes)[indices], classes.take(indices)
    target_columns = []
    for name in names:
        column = data.columns[name]
        if column.values is not None and column.spec.value_type == "number":
            has_same_start = column.values[0].as_py() == numbers[0]  # avoids most conversions
            if has_same_start and np.array_equal(to_float_array(column.values), numbers):
                target_columns.append(name)
        elif column.has_strings and strings is not None and strings.equals(column.values):
            target_columns.append(name)
    return target_columns if len(target_columns) < len(data.columns) else []
