"""Locate a model's columns in a table that is passed after `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tabgrow.data.column_types import Column
from tabgrow.data.frame import Frame
from tabgrow.data.names import find_columns, format_names, match_names
from tabgrow.utils.diagnostics import emit_warning


@dataclass(frozen=True)
class ColumnResolver:
    """Matches columns by name if both tables have names, and otherwise by position."""

    names_by_stage: Sequence[Sequence[str]]  # the columns of `fit`, then those of each `grow`
    required: Sequence[str]  # the columns that a table must have
    is_named: bool  # whether the table of `fit` had column names
    target_name: str | None
    estimator_name: str  # the estimator's class name, for error messages
    dropped: Sequence[str] = ()  # the dropped columns, which a table may still have

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.names_by_stage for name in names))

    def resolve_columns(self, frame: Frame) -> tuple[dict[str, int], dict[str, int]]:
        """Return the indices in `frame` of the model's columns, and of the unknown columns.

        The target and the dropped columns are in neither result.
        """
        if self._matches_by_name(frame):
            known = find_columns(self.names, frame.column_labels)
        elif frame.n_columns < len(self.names_by_stage[0]):
            raise self._make_column_count_error(frame)
        else:
            known = dict(zip(self.names, range(frame.n_columns), strict=False))
        if missing := [name for name in self.required if name not in known]:
            raise ValueError(
                "The table is missing columns that the model was fitted on: "
                f"{format_names(missing)}. Add them, with missing values where they are unknown. "
                "If they were removed or renamed, `drop` or `rename` them: "
                "`tabgrow update --drop` or `--rename`."
            )
        return known, self._find_unknown_columns(frame, known)

    def resolve_query_columns(self, frame: Frame, columns: Mapping[str, Column]) -> dict[str, int]:
        """Return the indices of the model's `columns` in a table to predict; warn of the rest."""
        known, unknown = self.resolve_columns(frame)
        if not self._matches_by_name(frame):
            self._check_positional_columns(frame)
        elif unknown:
            emit_warning(
                f"The model was not fitted on the columns {format_names(list(unknown))}, so it "
                "ignores them. Use `grow` or `update` to add them."
            )
        for stage_names in self.names_by_stage[1:]:
            used = [name for name in stage_names if columns[name].feature_count]
            absent = [name for name in used if name not in known]
            if 0 < len(absent) < len(used):
                emit_warning(
                    f"The table is missing the grown columns {format_names(absent)}. Their values "
                    "are treated as missing."
                )
        return known

    def _matches_by_name(self, frame: Frame) -> bool:
        """A model of an array matches the names x0, x1 and so on, if a table has exactly those."""
        return frame.names is not None and (self.is_named or set(frame.names) == set(self.names))

    def _find_unknown_columns(self, frame: Frame, known: Mapping[str, int]) -> dict[str, int]:
        matched: set[int | None] = set(known.values())
        if len(matched) == frame.n_columns:
            return {}
        if self.target_name is not None:
            matched.update(match_names([self.target_name], frame.column_labels))
        matched.update(match_names(self.dropped, frame.column_labels))
        labels = frame.column_labels
        if not self.is_named:
            labels = [f"x{index}" for index in range(frame.n_columns)]
        return {label: index for index, label in enumerate(labels) if index not in matched}

    def _check_positional_columns(self, frame: Frame) -> None:
        # Only whole stages may be absent. Otherwise the remaining columns could have shifted.
        stage_counts = range(1, len(self.names_by_stage) + 1)
        valid_counts = [len(set().union(*self.names_by_stage[:count])) for count in stage_counts]
        if frame.n_columns not in valid_counts:
            raise self._make_column_count_error(frame)
        if frame.names not in (None, [str(index) for index in range(frame.n_columns)]):
            emit_warning(
                "The model was fitted on a table without column names, so it matches these "
                "columns by position. Pass them in the same order as to `fit`."
            )

    def _make_column_count_error(self, frame: Frame) -> ValueError:
        return ValueError(  # scikit-learn's estimator checks require this wording
            f"X has {frame.n_columns} features, but {self.estimator_name} is expecting "
            f"{len(self.names)} features as input."
        )
