"""Infer the task from the target column of a file, and parse that column as labels."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.categories import find_category_tokens
from tabgrow.data.column_types import Role
from tabgrow.data.labels import is_missing_label
from tabgrow.data.names import format_names
from tabgrow.data.parsing.conversion import to_label_array, to_strings
from tabgrow.data.parsing.strings import (
    MAX_EXACT_INTEGER,
    matches_pattern,
    nullify_missing_tokens,
    parse_numbers,
)
from tabgrow.data.parsing.type_inference import is_mostly_parsable
from tabgrow.data.targets import MAX_FRACTIONAL_CLASSES, looks_continuous

type TaskName = Literal["classification", "regression"]
type LabelParser = ClassLabelParser | NumericLabelParser

_CANONICAL_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d+)?$"
_INFINITY = r"(?i)^[-+]?inf(inity)?$"


def infer_task(column: pa.Array) -> TaskName:
    """Return "regression" for over 20 distinct numbers, unless they are codes such as `007`."""
    if pa.types.is_dictionary(column.type):
        return "classification"
    labels = nullify_missing_tokens(to_strings(column)).drop_null()
    values, counts = labels.value_counts().flatten()
    numbers = parse_numbers(values)
    is_parsable = ~np.isnan(numbers)
    has_leading_zeros = pc.any(pc.match_substring_regex(values, r"^0\d")).as_py()
    if has_leading_zeros or not is_mostly_parsable(is_parsable, np.asarray(counts, dtype=float)):
        return "classification"
    distinct_numbers = np.unique(numbers[is_parsable])
    has_many_values = len(distinct_numbers) > MAX_FRACTIONAL_CLASSES
    is_continuous = has_many_values or looks_continuous(distinct_numbers, len(labels))
    return "regression" if is_continuous else "classification"


@dataclass(frozen=True)
class NumericLabelParser:
    """Parses the labels of a regression target."""

    role: ClassVar[Role] = "number"

    def find_missing_labels(self, column: pa.Array) -> NDArray[np.bool_]:
        """Return a mask of the missing and infinite labels."""
        if pa.types.is_floating(column.type):
            return ~np.isfinite(column.to_numpy(zero_copy_only=False))
        labels = nullify_missing_tokens(to_strings(column))
        return np.asarray(labels.is_null()) | matches_pattern(labels.fill_null(""), _INFINITY)

    def parse_labels(self, name: str, column: pa.Array, value_format: str) -> NDArray[Any]:
        """Return floats, with NaN for missing labels. `value_format` is the decimal separator."""
        if pa.types.is_floating(column.type):
            return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        labels = nullify_missing_tokens(to_strings(column))
        numbers = parse_numbers(labels, value_format)
        if unparsable := labels.filter(np.isnan(numbers)).drop_null().unique().to_pylist():
            raise ValueError(
                f"Column {name!r} has {format_names(unparsable)}, but regression needs numbers. "
                "Correct those values, or pass --task classification."
            )
        return numbers


@dataclass(frozen=True)
class ClassLabelParser:
    """Parses the labels of a classification target."""

    role: ClassVar[Role] = "category"

    is_untyped: bool  # whether the file stores every value as a string
    known_classes: Sequence[Any] | None = None  # those of a fitted model
    keep_missing_tokens: bool = False  # whether tokens such as NA are always classes

    def find_missing_labels(self, column: pa.Array) -> NDArray[np.bool_]:
        """Return a mask of the missing labels.

        `NA` is a class next to codes such as `EU`, and `-` is a class next to `+`.
        """
        if not self.is_untyped:
            return is_missing_label(to_label_array(column))
        strings = to_strings(column)
        if self.keep_missing_tokens:
            return np.asarray(pc.equal(strings, ""))
        labels = nullify_missing_tokens(strings)
        class_tokens = pa.array(find_category_tokens(labels.unique().drop_null()), strings.type)
        return np.asarray(labels.is_null()) & ~np.asarray(pc.is_in(strings, class_tokens))

    def parse_labels(self, name: str, column: pa.Array, value_format: str) -> NDArray[Any]:
        """Return the labels. With `known_classes`, strings are not converted to numbers."""
        if not self.is_untyped:
            return to_label_array(column)
        if self.known_classes is None:
            return to_label_array(_convert_numeric_classes(column))
        classes = pa.array([str(label) for label in self.known_classes], column.type)
        is_class = pc.is_in(column, classes)
        return to_label_array(pc.if_else(is_class, column, nullify_missing_tokens(column)))


def _convert_numeric_classes(strings: pa.Array) -> pa.Array:
    """Return numbers if all labels are plain numbers. With `007` or `1.10`, all remain strings."""
    labels = nullify_missing_tokens(strings)
    classes = labels.unique()
    if classes.null_count or not matches_pattern(classes, _CANONICAL_NUMBER).all():
        return pc.coalesce(labels, strings)
    numbers = cast_plain_numbers(labels)
    merges_classes = len(numbers.unique()) < len(classes)
    if pa.types.is_floating(numbers.type):
        has_trailing_zeros = matches_pattern(classes, r"\.\d+0$").any()  # 1.10 may be a version
        return labels if merges_classes or has_trailing_zeros else numbers
    if merges_classes:  # many programs write 1 as 1.0 if its column has a missing value
        warnings.warn("Labels such as 1 and 1.0 are merged into one class.", stacklevel=1)
    return numbers


def cast_plain_numbers(strings: pa.Array) -> pa.Array:
    """Cast to int64 if all values are integers, and otherwise to float64. "" becomes null."""
    numbers = pc.if_else(pc.equal(strings, ""), None, strings).cast(pa.float64())
    is_exact = pc.less(pc.abs(numbers), MAX_EXACT_INTEGER)
    is_integer = pc.and_(pc.equal(numbers, pc.floor(numbers)), is_exact)
    return numbers if is_integer.false_count else numbers.cast(pa.int64())
