"""Measure how closely a compact model's predictions match those of the full model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.targets import ClassificationTarget, Target

type ExpectedValues = NDArray[np.float64]  # a prediction's `expected_value`

MIN_TOP_ROWS = 10  # compared per class, if that is at most a tenth of the rows
TIE_TOLERANCE = 1e-4  # relative; float32 rounding separates equal rows by less


@dataclass(frozen=True)
class Fidelity(ABC):
    """How closely a compact model matches the full model, on rows that it was not trained on.

    Attributes
    ----------
    n_rows : int
        The number of rows on which the two models were compared.
    is_synthetic : bool
        False if the rows are the `X` that was passed to `compact`.
    difference : float
        For classification, the mean total variation distance between the probabilities. For
        regression, the root mean squared difference between the means, in the target's units.
    agreement : float
        For classification, the fraction of rows with the same predicted label. For regression,
        the R² of the compact model's means against the full model's.
    class_agreement : mapping of str to float
        For each class label, as a string, the overlap of the rows that the two models rank
        highest for that class. It is empty for regression.
    column_loss : mapping of str to float
        For each column name, the fraction of the variance of the full model's predictions that
        depends on values which the compact model omits. It is empty if the total is under 0.02.
    """

    n_rows: int
    is_synthetic: bool
    difference: float
    agreement: float
    class_agreement: Mapping[str, float] = field(default_factory=dict)
    column_loss: Mapping[str, float] = field(default_factory=dict)

    is_regression: ClassVar[bool]

    def __str__(self) -> str:
        source = "synthetic" if self.is_synthetic else "user-supplied"
        text = f"On {self.n_rows:,} {source} rows, {self._describe_metrics()}"
        if self.column_loss:
            text += f" Removing rare values lost signal in {format_column_loss(self.column_loss)}."
        return text

    @abstractmethod
    def _describe_metrics(self) -> str:
        """Return the text that follows "On ... rows, "."""


class ClassificationFidelity(Fidelity):
    is_regression = False

    @classmethod
    def from_proba(
        cls,
        actual: ExpectedValues,
        expected: ExpectedValues,
        target: ClassificationTarget,
        is_synthetic: bool,
    ) -> Self:
        """Compare two arrays of probabilities, of shape (row, class)."""
        class_agreement = {
            str(label): _compute_top_overlap(actual[:, index], expected[:, index])
            for index, label in enumerate(target.classes)
        }
        return cls(
            n_rows=len(actual),
            is_synthetic=is_synthetic,
            difference=float(np.abs(actual - expected).sum(1).mean() / 2),
            agreement=float((actual.argmax(1) == expected.argmax(1)).mean()),
            class_agreement=class_agreement,
        )

    def _describe_metrics(self) -> str:
        # `agreement` is omitted: it is 100% if neither model predicts a rare class.
        text = (
            "the compact model's probabilities differ from the full model's by "
            f"{self.difference:.3f} (mean total variation distance)."
        )
        if self.class_agreement:  # files of format 1 have none
            label = min(self.class_agreement, key=self.class_agreement.__getitem__)
            text += (
                f" The two agree on {self.class_agreement[label]:.1%} of the top-ranked rows for "
                f"class {label!r}, the lowest of any class."
            )
        return text


class RegressionFidelity(Fidelity):
    is_regression = True

    @classmethod
    def from_means(
        cls, actual: ExpectedValues, expected: ExpectedValues, is_synthetic: bool
    ) -> Self:
        """Compare two arrays of predicted means, of shape (row, 1)."""
        mean_squared_error = float(np.square(actual - expected).mean())
        variance = float(expected.var()) or np.inf
        return cls(
            n_rows=len(actual),
            is_synthetic=is_synthetic,
            difference=mean_squared_error**0.5,
            agreement=1 - mean_squared_error / variance,
        )

    def _describe_metrics(self) -> str:
        return (
            f"the compact model's predictions differ from the full model's by {self.difference:.4g}"
            f" (root mean square), and explain {self.agreement:.1%} of their variance."
        )


def compute_fidelity(
    actual: ExpectedValues, expected: ExpectedValues, target: Target, is_synthetic: bool
) -> Fidelity:
    """Compare the student's `actual` values with the teacher's `expected` ones."""
    if isinstance(target, ClassificationTarget):
        return ClassificationFidelity.from_proba(actual, expected, target, is_synthetic)
    return RegressionFidelity.from_means(actual, expected, is_synthetic)


def select_worst_metrics(first: Fidelity, second: Fidelity) -> Fidelity:
    """Return `first` with the worse value of `difference`, `agreement` and `class_agreement`."""
    return replace(
        first,
        difference=max(first.difference, second.difference),
        agreement=min(first.agreement, second.agreement),
        class_agreement={
            label: min(value, second.class_agreement[label])
            for label, value in first.class_agreement.items()
        },
    )


def format_column_loss(column_loss: Mapping[str, float]) -> str:
    return ", ".join(f"{name!r} ({loss:.0%})" for name, loss in column_loss.items())


def _compute_top_overlap(actual: NDArray[np.float64], expected: NDArray[np.float64]) -> float:
    """Return the fraction of the top k rows by `actual` that are in the top k by `expected`.

    Both are probabilities of one class, and k is its expected row count. Ties are included, so a
    constant `actual` scores the base rate.
    """
    top_count = max(1, round(expected.sum()), min(MIN_TOP_ROWS, len(expected) // 10))
    actual_cutoff, expected_cutoff = np.sort([actual, expected])[:, -top_count]
    is_expected = expected >= expected_cutoff * (1 - TIE_TOLERANCE)
    return float(is_expected[actual >= actual_cutoff].mean())
