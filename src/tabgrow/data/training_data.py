"""The only store of a model's rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.stored_column import Rows, StoredColumn
from tabgrow.data.targets import Target


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Columns, labels and weights, with the rows in insertion order.

    It is immutable. `editing.py` inserts and updates rows, and `deletion.py` finds rows to delete.
    """

    columns: dict[str, StoredColumn]  # all of the table's, in the user's order
    target: Target  # gives the class indices in `y` their meaning
    y: NDArray[np.float64]  # class indices, or numbers in their original unit; NaN if unlabelled
    weight: NDArray[np.float64]
    row_stage: NDArray[np.int64]  # the last growth stage that may learn from each row
    base_proba: NDArray[np.float64]  # (row, class) by an external estimator; else (row, 0)
    kernel_row_count: int = 0  # the rows that the base model's kernels were learned from
    is_base_current: bool = False  # whether the base model has all labelled rows as they now are

    @classmethod
    def from_columns(
        cls,
        columns: Iterable[StoredColumn],
        target: Target,
        y: NDArray[np.float64],
        weight: NDArray[np.float64] | None = None,
    ) -> TrainingData:
        weight = np.ones(len(y)) if weight is None else weight
        by_name = {column.name: column for column in columns}
        return cls(by_name, target, y, weight, np.zeros(len(y), np.int64), np.empty((len(y), 0)))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, name: str) -> pa.Array:
        return self.columns[name].get_values()

    @property
    def is_labelled(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.y)

    @property
    def id_column(self) -> str | None:
        """The column that the user gave the role "id"."""
        return next((name for name, column in self.columns.items() if column.is_declared_id), None)

    def find_role_column(self, role: str) -> str | None:
        """Return the stored column with the role "group" or "time"."""
        stored = (column for column in self.columns.values() if column.values is not None)
        return next((column.name for column in stored if column.spec.role == role), None)

    def has_value(self, names: Iterable[str]) -> NDArray[np.bool_]:
        """Return a mask of the rows with a value in any of these columns."""
        mask = np.zeros(len(self), bool)
        for name in names:
            if (values := self.columns[name].values) is not None:
                mask |= np.asarray(values.is_valid()) if values.null_count else True
        return mask

    def take(self, rows: Rows) -> TrainingData:
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        indices = pa.array(rows, pa.int64())
        return replace(
            self,
            columns={name: column.take(indices) for name, column in self.columns.items()},
            y=self.y[rows],
            weight=self.weight[rows],
            row_stage=self.row_stage[rows],
            base_proba=self.base_proba[rows],
        )

    def replace_columns(self, columns: Iterable[StoredColumn]) -> TrainingData:
        """Each column replaces the one of its name, or comes last."""
        return replace(self, columns=self.columns | {column.name: column for column in columns})

    def select_columns(self, names: Iterable[str]) -> TrainingData:
        return replace(self, columns={name: self.columns[name] for name in names})

    def drop_columns(self, names: Collection[str]) -> TrainingData:
        dropped = set(names)
        return self.select_columns(name for name in self.columns if name not in dropped)

    def rename_columns(self, mapping: Mapping[str, str]) -> TrainingData:
        renamed = (
            replace(column, spec=replace(column.spec, name=mapping.get(name, name)))
            for name, column in self.columns.items()
        )
        return replace(self, columns={column.name: column for column in renamed})

    def move_columns(self, names: Iterable[str], stage: int) -> TrainingData:
        return self.replace_columns(replace(self.columns[name], stage=stage) for name in names)

    def erase_columns(self, reasons: Mapping[str, ExclusionReason]) -> TrainingData:
        """Delete the values of these columns, and record why."""
        return self.replace_columns(
            replace(StoredColumn.from_exclusion(name, reason), stage=self.columns[name].stage)
            for name, reason in reasons.items()
        )
