"""Columns of numbers and of dates."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.categories import parse_boolean
from tabgrow.data.column_types.base import (
    Column,
    Role,
    UnscaledFeatures,
    encode_unique_values,
    warn_of_invalid_values,
)
from tabgrow.data.names import format_names
from tabgrow.data.parsing.dates import (
    DEFAULT_CENTURY_START,
    extract_date_parts,
    has_time_zone,
    parse_dates,
)
from tabgrow.data.parsing.strings import (
    matches_pattern,
    nullify_missing_tokens,
    parse_large_integers,
    parse_plain_numbers,
    to_float_array,
)
from tabgrow.data.parsing.units import ANY_UNIT, split_units
from tabgrow.data.pii import contains_pii


@dataclass(kw_only=True)
class ContinuousColumn(Column):
    """A column whose values are stored as float64: numbers, or days since 1970."""

    storage_type: ClassVar[pa.DataType] = pa.float64()

    missing_tokens: list[str] = field(default_factory=list)  # unparsable strings seen in training
    is_time: bool = False  # whether it has the role "time"
    coerce_invalid: bool = False  # whether every unparsable string is missing, never an error
    # Set by distillation when it removes `missing_tokens`, so that those cause no warning.
    accept_unknown: bool = False
    knots: list[list[float]] = field(default_factory=list)  # of a piecewise-linear rescaling

    @property
    def role(self) -> Role:
        return "time" if self.is_time else self.value_type

    @property
    def preserves_magnitude(self) -> bool:
        return not self.knots

    def remove_group_or_time_role(self) -> Self:
        return replace(self, is_time=False)

    def remove_training_values(self) -> Self:
        """Return a column that accepts the same strings, but stores no value of any row."""
        tokens = pa.array(self.missing_tokens, pa.large_string())
        coerce_invalid = bool(self.missing_tokens) and bool(_has_value(tokens, True).any())
        return replace(self, missing_tokens=[], knots=[], coerce_invalid=coerce_invalid)

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        value_format = value_format or self.value_format
        return encode_unique_values(
            nullify_missing_tokens(text),
            lambda strings: self._compute_features(self._parse_checked(strings, value_format)),
        )

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return self._compute_features(to_float_array(values))

    def parse_strings(self, text: pa.Array, value_format: str | None = None) -> NDArray[np.float64]:
        """Return the values (row,) that the training data stores for `text`."""
        value_format = value_format or self.value_format
        values = encode_unique_values(
            nullify_missing_tokens(text),
            lambda strings: self._parse_checked(strings, value_format)[:, None],
        )
        return np.asarray(values[:, 0], np.float64)

    def warn_of_invalid_values(self, values: pa.Array) -> None:
        if not self.accept_unknown:
            warn_of_invalid_values(self.name, f"{self.value_type}s", values)

    @abstractmethod
    def _parse_values(self, strings: pa.Array, value_format: str) -> NDArray[np.float64]:
        """Return the value of each string, or NaN if it is unparsable."""

    @abstractmethod
    def _compute_features(self, values: NDArray[np.float64]) -> UnscaledFeatures: ...

    @abstractmethod
    def _describe_expected_values(self, value_format: str) -> tuple[str, str]:
        """Return, for an error message, what the column contains and how to write it."""

    def _parse_checked(self, strings: pa.Array, value_format: str) -> NDArray[np.float64]:
        """Parse unique `strings`, and report those that are neither values nor known tokens."""
        is_token = np.asarray(pc.is_in(strings, pa.array(self.missing_tokens, strings.type)))
        values = np.full(len(strings), np.nan)
        values[~is_token] = self._parse_values(strings.filter(~is_token), value_format)
        is_invalid = np.isnan(values) & ~is_token
        if is_invalid.any():
            self._report_invalid(strings.filter(is_invalid), value_format, bool(is_invalid.all()))
        return values

    def _report_invalid(self, invalid: pa.Array, value_format: str, is_whole_column: bool) -> None:
        """Warn of words, which are missing as in `fit`. Raise if a real value would be lost."""
        invalid = invalid.filter(~contains_pii(invalid))
        has_value = _has_value(invalid, is_whole_column)
        if self.coerce_invalid or not has_value.any():
            self.warn_of_invalid_values(invalid)
            return
        expected, example = self._describe_expected_values(value_format)
        rejected = format_names(invalid.filter(has_value).to_pylist(), 3)
        raise ValueError(
            f"Column {self.name!r} holds {expected}, so {rejected} cannot be read safely. "
            f"Write {example}, or leave such values empty."
        )


@dataclass(kw_only=True)
class NumberColumn(ContinuousColumn):
    value_type: ClassVar[Role] = "number"
    feature_count: ClassVar[int] = 1

    decimal_separator: str = ""  # "point" or "comma", if the training data determined it
    is_binary: bool = False  # whether it has only 0 and 1, so that "no" and "yes" are valid too
    unit: str = ""
    accept_unitless: bool = True  # whether a number without a unit is taken to be in `unit`
    currency: str = ""
    offset: int = 0  # subtracted from integers that have too many digits for float64

    @property
    def description(self) -> str:
        missing = f"missing: {format_names(self.missing_tokens)}" if self.missing_tokens else ""
        return "; ".join(filter(None, [self._describe_unit(), missing]))

    @property
    def value_format(self) -> str:
        return self.decimal_separator

    @property
    def accepts_raw_numbers(self) -> bool:
        return self.unit in ("", ANY_UNIT) and not self.offset

    @property
    def preserves_magnitude(self) -> bool:
        return super().preserves_magnitude and not self.offset

    @property
    def encoding_signature(self) -> tuple[object, ...]:
        return *super().encoding_signature, self.offset

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        return self.parse_strings(text, value_format)[:, None]

    def parse_strings(self, text: pa.Array, value_format: str | None = None) -> NDArray[np.float64]:
        can_cast = self.accepts_raw_numbers and (value_format or self.value_format) != "comma"
        if can_cast and (numbers := parse_plain_numbers(text)) is not None:
            return numbers
        return super().parse_strings(text, value_format)

    def _parse_values(self, strings: pa.Array, value_format: str) -> NDArray[np.float64]:
        if self.offset:
            return parse_large_integers(strings, self.offset)
        quantities = split_units(strings)
        magnitudes = quantities.parse_magnitudes(value_format)
        values = quantities.convert_to_base_unit(magnitudes, self.unit, self.accept_unitless)
        if self.currency:
            values[~np.isin(quantities.currencies, ["", self.currency])] = np.nan
        if self.is_binary:
            is_word = np.isnan(values)
            values[is_word] = [parse_boolean(word) for word in strings.filter(is_word).to_pylist()]
        return values

    def _compute_features(self, values: NDArray[np.float64]) -> UnscaledFeatures:
        return values[:, None]

    def _describe_expected_values(self, value_format: str) -> tuple[str, str]:
        if unit := self._describe_unit():
            return f"numbers {unit}", "them with that unit"
        return "numbers", "plain numbers there"

    def _describe_unit(self) -> str:
        unit = "" if self.unit in (ANY_UNIT, "one") else self.unit
        label = " ".join(filter(None, [self.currency, unit]))
        return f"in {label}" if label else ""


@dataclass(kw_only=True)
class DateColumn(ContinuousColumn):
    value_type: ClassVar[Role] = "date"

    date_order: str = ""  # "day-first" or "month-first", if the training data determined it
    parts: list[str] = field(default_factory=list)  # the calendar features that vary
    has_time_zone: bool | None = None  # None accepts values with and without one
    century_start: int = DEFAULT_CENTURY_START  # the earliest year that two digits can denote

    @property
    def feature_count(self) -> int:
        return len(self.parts)

    @property
    def description(self) -> str:
        return ", ".join(self.parts)

    @property
    def value_format(self) -> str:
        return self.date_order

    @property
    def encoding_signature(self) -> tuple[object, ...]:
        return *super().encoding_signature, self.parts

    def _parse_values(self, strings: pa.Array, value_format: str) -> NDArray[np.float64]:
        if not {"day of year", "time of day"} & {*self.parts}:  # a yearly period is only a year
            strings = pc.replace_substring_regex(strings, r"^([12]\d{3})$", r"\1-01")
        days = parse_dates(strings, self.century_start).select_order(value_format)
        if self.has_time_zone is not None:
            self._check_time_zones(strings, days)
        return days

    def _check_time_zones(self, strings: pa.Array, days: NDArray[np.float64]) -> None:
        is_mismatched = np.isfinite(days) & (has_time_zone(strings) != self.has_time_zone)
        if not self.has_time_zone and "time of day" not in self.parts:
            is_mismatched &= days % 1 != 0  # many tools write a plain date as midnight in UTC
        if is_mismatched.any():
            fitted, remedy = ("with", "Add") if self.has_time_zone else ("without", "Drop")
            example = strings.filter(is_mismatched)[0].as_py()
            raise ValueError(
                f"Column {self.name!r} was fitted on times {fitted} a time zone, so {example!r} "
                f"could be off by hours. {remedy} the zone, as in the training data."
            )

    def _compute_features(self, values: NDArray[np.float64]) -> UnscaledFeatures:
        parts = extract_date_parts(values)
        return np.column_stack([parts[name] for name in self.parts])

    def _describe_expected_values(self, value_format: str) -> tuple[str, str]:
        return f"{value_format} dates".strip(), "dates as 2024-01-31"


def _has_value(invalid: pa.Array, is_whole_column: bool) -> NDArray[np.bool_]:
    """Return which `invalid` strings are a date or a number, although not a valid one here.

    If the whole column is invalid, any string with a digit may be a value in an unknown format.
    """
    is_date = np.isfinite(np.fmax(*parse_dates(invalid)))
    is_number = np.isfinite(split_units(invalid).parse_magnitudes())
    return is_date | is_number | (is_whole_column & matches_pattern(invalid, r"\d"))
