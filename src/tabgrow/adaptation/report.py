"""The summary of one call to `grow`."""

from dataclasses import dataclass

MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class GrowthReport:
    """The new columns that a model uses, and the measured gain. A model has it as `growth_`.

    Attributes
    ----------
    method : {"auto", "tabii"}
    used : dict of str to float
        The new columns in use, by descending permutation importance: the mean change in the
        predicted probabilities when the column takes another row's value.
    set_aside : dict of str to str
        The excluded new columns, each with the reason.
    n_rows : int
        The number of rows that the new columns were learned from.
    n_labels : int
        The number of those rows that had a label.
    changed : int
        The number of the passed rows whose prediction differs from the base model's.
    confirmed : bool or None
        Whether the gain is statistically significant. None if no gain was measured.
    gain : float or None
        The cross-validated decrease in log loss from the base model's. None without enough labels,
        and with TabII.
    gain_error : float or None
        The standard error of `gain`.
    again : bool
        Whether the base model already had these columns, so that only rows were added.
    """

    method: str
    used: dict[str, float]
    set_aside: dict[str, str]
    n_rows: int
    n_labels: int
    changed: int
    confirmed: bool | None = None
    gain: float | None = None
    gain_error: float | None = None
    again: bool = False

    @property
    def verdict(self) -> str:
        """A summary of the measured gain."""
        if self.gain is None:
            return 'No gain was measured: that requires labels, and method="auto".'
        conclusion = "confirm" if self.confirmed else "do not confirm"
        source = "added rows" if self.again else "new columns"
        return (
            f"Held-out labels {conclusion} a gain from the {source}. In cross-validation, log loss "
            f"decreased by {self.gain:.3f} ± {self.gain_error:.3f}."
        )

    def __str__(self) -> str:
        lines = [f"Grown on {self.n_rows:,} rows, {self.n_labels:,} of them labelled."]
        if self.used:
            used = [f"{name} ({importance:.3f})" for name, importance in self.used.items()]
            lines.append(f"Used: {_format_columns(used)}.")
        else:
            lines.append("No new column is used, so the base model's predictions are unchanged.")
        if self.set_aside:
            excluded = [f"{name} ({reason})" for name, reason in self.set_aside.items()]
            lines.append(f"Excluded: {_format_columns(excluded)}.")
        lines += [f"Predictions changed: {self.changed:,}.", self.verdict]
        return "\n".join(lines)


def _format_columns(descriptions: list[str]) -> str:
    omitted_count = len(descriptions) - MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(descriptions[:MAX_LISTED_COLUMNS]) + suffix
