"""The result of an estimator's `check`."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

MAX_PRINTED_MEANS = 5


class ColumnShift(NamedTuple):
    """A difference between one column of a table and the training rows.

    Attributes
    ----------
    column : str
        The column's name.
    change : str
        A description of the difference.
    effect : float or None
        The mean absolute change of the predictions that is due to the shift, divided by their mean
        absolute deviation between rows. None if the column is missing or cannot be parsed.
    alert : bool
        Whether `effect` is None or at least 0.05.
    """

    column: str
    change: str
    effect: float | None
    alert: bool


@dataclass(frozen=True)
class DriftReport:
    """The distribution shift of a table from a model's training rows.

    Attributes
    ----------
    n_rows : int
        The number of rows in the table.
    shifts : list of ColumnShift
        Missing and unparsable columns, and then every significant shift by descending effect.
    alerts : dict of str to str
        The description of each shift that affects the predictions, by column.
    expected : dict of str to float
        The mean training label: by class, or under the name of a numeric target.
    predicted : dict of str to float
        The mean prediction for the table, with the same keys.
    scores : dict of str to float
        The metrics on up to 5,000 labelled rows. It is empty without labels.
    """

    n_rows: int
    shifts: list[ColumnShift]
    expected: dict[str, float]
    predicted: dict[str, float]
    scores: dict[str, float]

    @property
    def alerts(self) -> dict[str, str]:
        """dict of str to str: The description of each shift that affects the predictions."""
        return {shift.column: shift.change for shift in self.shifts if shift.alert}

    @property
    def verdict(self) -> str:
        """str: A one-line summary."""
        summary = "No alert."
        if self.alerts:
            summary = f"Columns with a shift that affects the predictions: {len(self.alerts):,}."
        return f"Checked {self.n_rows:,} rows. {summary}"

    def to_json(self) -> dict[str, Any]:
        """Convert the report to JSON types.

        Returns
        -------
        report : dict
            What `tabgrow check --json` prints: one key per attribute.
        """
        shifts = [shift._asdict() for shift in self.shifts]
        return asdict(self) | {"shifts": shifts, "alerts": self.alerts}

    def __str__(self) -> str:
        lines = [self.verdict]
        for shift in self.shifts:
            severity = "Alert" if shift.alert else "Minor"
            effect = "" if shift.effect is None else f"; effect {shift.effect:.2f}"
            lines.append(f"{severity}: {shift.column!r} {shift.change}{effect}.")
        names = sorted(
            self.expected, key=lambda name: -abs(self.expected[name] - self.predicted[name])
        )
        lines.extend(
            f"Mean prediction for {name!r}: {self.predicted[name]:.4g}, against a training mean "
            f"of {self.expected[name]:.4g}."
            for name in names[:MAX_PRINTED_MEANS]
        )
        if self.scores:
            scores = ", ".join(f"{name} {value:.4g}" for name, value in self.scores.items())
            lines.append(f"Scores: {scores}.")
        return "\n".join(lines)
