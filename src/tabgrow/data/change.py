"""The summary of what `update`, `forget` or `drop` changed in a model."""

from dataclasses import dataclass, field

from tabgrow.data.names import format_names

MAX_LISTED_COLUMNS = 8


@dataclass(frozen=True)
class Change:
    """What `update`, `forget` or `drop` changed. This is a model's `change_`.

    Attributes
    ----------
    n_rows : int
        The number of labelled rows that the model now has.
    added : int
        The number of labelled rows that were added.
    repeated : int
        The number of passed rows that the model already had.
    relabelled : int
        The number of repeated rows that had a different label.
    modified : int
        The number of repeated rows that had a different value or weight.
    unlabelled : int
        The number of passed rows without a label.
    forgotten : int
        The number of rows that were deleted.
    new_classes : list of str
        The classes that were added.
    new_levels : dict of str to int
        The number of new categories, by column.
    new_columns : list of str
        The columns that were added.
    ordinary : list of str
        The columns that the base model started to use.
    absent : list of str
        The columns that are no longer used because the update did not have them.
    dropped : list of str
        The columns that were deleted.
    old_scores : dict of str to float
        The previous model's metrics on the labels that were new to it.
    """

    n_rows: int = 0
    added: int = 0
    repeated: int = 0
    relabelled: int = 0
    modified: int = 0
    unlabelled: int = 0
    forgotten: int = 0
    new_classes: list[str] = field(default_factory=list)
    new_levels: dict[str, int] = field(default_factory=dict)
    new_columns: list[str] = field(default_factory=list)
    ordinary: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    old_scores: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        row_counts = {
            "Labelled rows added": self.added,
            "Rows already stored": self.repeated,
            "Of those, with a different label": self.relabelled,
            "Of those, with a different value or weight": self.modified,
            "Rows without a label": self.unlabelled,
            "Rows forgotten": self.forgotten,
        }
        level_counts = list(self.new_levels.items())[:MAX_LISTED_COLUMNS]
        scores = self.old_scores.items()
        details = {
            "New classes": format_names(self.new_classes),
            "New levels": ", ".join(f"{name!r} ({count:,})" for name, count in level_counts),
            "New columns": format_names(self.new_columns),
            "Columns moved to the base model": format_names(self.ordinary),
            "Absent, so no longer used": format_names(self.absent),
            "Dropped": format_names(self.dropped),
            "Previous model on the new labels": ", ".join(f"{n} {v:.4g}" for n, v in scores),
        }
        lines = [f"{label}: {count:,}." for label, count in row_counts.items() if count]
        lines += [f"{label}: {text}." for label, text in details.items() if text]
        return "\n".join([*lines, f"The model has {self.n_rows:,} labelled rows."])
