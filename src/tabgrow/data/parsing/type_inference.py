"""Infer whether a column of strings holds numbers or dates, and in which format.

Functions here take a column's unique non-null `values`, and the total `weight` of each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.parsing.dates import parse_dates
from tabgrow.data.parsing.strings import (
    find_ambiguous_numbers,
    find_decimal_separators,
    matches_pattern,
)
from tabgrow.data.parsing.units import ANY_UNIT, infer_unit, split_units

INFERENCE_SAMPLE_SIZE = 1000  # a type is rejected if none of this many values has it
MAX_RARE_WEIGHT_FRACTION = 0.05

# Fast necessary conditions, which let most columns skip parsing.
_POSSIBLE_NUMBER_OR_DATE_PATTERN = r"(?i)\d|^(true|false|inf)"
_POSSIBLE_DATE_PATTERN = r"\d\D+\d|[a-zA-Z]\D*\d\d|\d{4}\D"


class InferredType(NamedTuple):
    """The result of parsing a column's unique values as numbers or as dates."""

    role: str  # "number" or "date"
    is_parsable: NDArray[np.bool_]  # (value,)
    required_formats: set[str]  # each decimal separator or date order that some value needs
    ambiguous_value: str | None  # an example whose meaning depends on the format
    unit: str = ""
    accepts_unitless: bool = True  # whether a number without a unit is taken to be in `unit`
    currencies: Sequence[str] = ()


def infer_type(
    values: pa.Array, weight: NDArray[np.float64], role: str | None, is_categorical: bool = False
) -> InferredType | None:
    """Return the column's type, or None if it holds neither numbers nor dates.

    A user-specified `role` fixes the type, so that only the format is inferred.
    """
    if role is not None:
        infer_format = {"number": infer_number_format, "date": _infer_date_format}.get(role)
        return infer_format(values, weight) if infer_format else None
    sample = values[:INFERENCE_SAMPLE_SIZE]
    if not matches_pattern(sample, _POSSIBLE_NUMBER_OR_DATE_PATTERN).any():
        return None
    # Dates come first to win a tie: 13:30:00 is a time of day, not a duration.
    candidates = [_infer_date_format]
    if not is_categorical:  # numbers in a categorical dtype are codes
        candidates.append(infer_number_format)
    best = None
    for infer_format in candidates:
        inferred = infer_format(sample, weight[:INFERENCE_SAMPLE_SIZE])
        if not inferred.is_parsable.any():
            continue
        if len(values) > INFERENCE_SAMPLE_SIZE:
            inferred = infer_format(values, weight)
        if inferred.is_parsable.all():
            return inferred
        if best is None or inferred.is_parsable.sum() > best.is_parsable.sum():
            best = inferred
    return best if best is not None and is_mostly_parsable(best.is_parsable, weight) else None


def is_mostly_parsable(is_parsable: NDArray[np.bool_], weight: NDArray[np.float64]) -> bool:
    """Return whether the unparsable values are few enough to be treated as missing.

    They may be a tenth of the unique values, or a third if they are rare by weight.
    """
    is_unparsable = ~is_parsable
    is_rare = weight[is_unparsable].sum() <= MAX_RARE_WEIGHT_FRACTION * weight.sum()
    return bool(is_unparsable.sum() * (3 if is_rare else 10) <= len(is_parsable))


def infer_number_format(values: pa.Array, weight: NDArray[np.float64]) -> InferredType:
    """Infer the unit, currencies and decimal separator of a column that is read as numbers."""
    quantities = split_units(values)
    magnitudes = quantities.parse_magnitudes()
    unit, accepts_unitless = _infer_column_unit(magnitudes, quantities.units, weight)
    is_parsable = ~np.isnan(quantities.convert_to_base_unit(magnitudes, unit, accepts_unitless))
    digits = quantities.digits.filter(is_parsable)
    ambiguous = find_ambiguous_numbers(digits)
    ambiguous_with_comma = ambiguous.filter(matches_pattern(ambiguous, ","))
    return InferredType(
        role="number",
        is_parsable=is_parsable,
        required_formats=find_decimal_separators(digits),
        ambiguous_value=_get_first(ambiguous_with_comma) or _get_first(ambiguous),
        unit=unit,
        accepts_unitless=accepts_unitless,
        currencies=sorted(set(np.unique(quantities.currencies[is_parsable]).tolist()) - {""}),
    )


def make_ambiguous_format_error(name: str, inferred: InferredType) -> ValueError:
    prefix = f"Column {name!r} has {inferred.ambiguous_value!r}"
    if inferred.role == "date":
        return ValueError(
            f"{prefix}, which could begin with the day or the month. Write dates as 2024-01-31, "
            "or on the command line pass --dates day-first or --dates month-first."
        )
    return ValueError(
        f"{prefix}, which could have a decimal separator or a thousands separator. "
        "Pass --decimal point or --decimal comma."
    )


def _infer_column_unit(
    magnitudes: NDArray[np.float64], units: NDArray[np.str_], weight: NDArray[np.float64]
) -> tuple[str, bool]:
    """Return the fields `unit` and `accepts_unitless` of an `InferredType`."""
    is_number = ~np.isnan(magnitudes)
    is_unitless = is_number & (units == "")
    has_unit = is_number & ~is_unitless
    if not has_unit.any():
        return "", True
    unit, is_uniform = infer_unit(units[has_unit])
    max_unitless = np.abs(magnitudes[is_unitless]).max(initial=0)
    accepts_unitless = bool(max_unitless) and (is_uniform or unit == "one")
    if unit == "%" and 0 < max_unitless <= 1:  # fractions mixed with percentages
        return ANY_UNIT, accepts_unitless
    if unit not in ("%", "one") and is_mostly_parsable(is_unitless, weight):
        return "", True  # the unit is an exception, such as "6 months" among ages in years
    return unit, accepts_unitless


def _infer_date_format(values: pa.Array, weight: NDArray[np.float64]) -> InferredType:
    if not matches_pattern(values, _POSSIBLE_DATE_PATTERN).any():
        return InferredType("date", np.zeros(len(values), bool), set(), None)
    dates = parse_dates(values)
    return InferredType(
        role="date",
        is_parsable=np.isfinite(np.fmax(dates.day_first, dates.month_first)),
        required_formats=dates.required_orders,
        ambiguous_value=_get_first(values.filter(dates.is_ambiguous)),
    )


def _get_first(values: pa.Array) -> str | None:
    return values[0].as_py() if len(values) else None
