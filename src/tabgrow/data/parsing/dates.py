"""Parse dates and times as days since 1970-01-01 UTC, and extract their calendar parts."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.parsing.strings import extract_groups, matches_pattern, to_float_array

SECONDS_PER_DAY = 86_400
DEFAULT_CENTURY_START = 1950  # the two-digit year 50 is 1950, and 49 is 2049
# Model files store the values of both tuples.
DATE_ORDERS = ("day-first", "month-first")
DATE_PARTS = ("days", "weekday", "day of year", "day of month", "time of day")

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
).split()
_MONTH_ABBREVIATIONS = pa.array([name[:3] for name in _MONTH_NAMES])
# Any short word that starts with a month's abbreviation.
_MONTH = f"(?:{'|'.join(_MONTH_ABBREVIATIONS.to_pylist())})[a-z]{{0,6}}"
# Exact names only, for formats in which a code such as Deck-12 would match `_MONTH`.
_ENGLISH_MONTH = "|".join([*_MONTH_NAMES, *_MONTH_ABBREVIATIONS.to_pylist(), "sept"])
_YEAR = r"(?P<year>[12]\d{3})"
_SHORT_OR_FULL_YEAR = r"(?P<year>(?:19|20)?\d\d)"
_PERIOD_PATTERNS = [
    rf"{_YEAR}[-/m](?P<month>\d\d)",
    rf"{_YEAR}[-/ ](?P<month>{_ENGLISH_MONTH})",
    r"(?P<month>\d\d)[-/](?P<year>(?:19|20)\d\d)",
    rf"(?P<month>{_MONTH})(?:[-/]|,? ){_YEAR}",
    rf"(?P<month>{_ENGLISH_MONTH})(?:[-/]| ?')?(?P<year>\d\d|\d{{4}})",
    rf"{_YEAR}[-/ ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[-/ ']+{_SHORT_OR_FULL_YEAR}",
    rf"(?P<quarter>[1-4])q[- ]?{_SHORT_OR_FULL_YEAR}",
    rf"{_YEAR}[- ]?w(?P<week>\d\d?)(?:-?(?P<weekday>[1-7]))?",
    rf"w(?:eek|k)? ?(?P<week>\d\d?)[-/, ]+{_YEAR}",
    rf"{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)/\d{{4}}-\d\d-\d\d",  # a week, as pandas formats it
]
_ANY_PERIOD_PATTERN = re.sub(r"\?P<\w+>", "", f"^({'|'.join(_PERIOD_PATTERNS)})$")
_DATE_REPLACEMENTS = [
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),  # a weekday
    (r"(\d)(st|nd|rd|th)\b", r"\1"),  # an ordinal suffix
    (r"^(\d\d?:\d\d)", r"1970-01-01 \1"),  # a time without a date
]
# The fields a, b and c are the year, month and day in an unknown order.
_DATE_TIME_PATTERN = (
    rf"^(?P<a>\d{{1,4}}|{_MONTH})(?P<separator>[-/. ]) ?"
    rf"(?P<b>\d\d?|{_MONTH})[-/., ]+(?P<c>\d{{1,4}})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<am_pm>[ap]m)?)? ?(?:z|utc|gmt|(?P<zone_hour>[-+]\d\d):?(?P<zone_minute>\d\d)?)?$"
)

type FloatArray = NDArray[np.float64]


class ParsedDates(NamedTuple):
    """The days since 1970 of each string under each of `DATE_ORDERS`, or NaN if it is invalid."""

    day_first: FloatArray
    month_first: FloatArray

    def select_order(self, order: str) -> FloatArray:
        """Return the dates under `order`. If it is empty, ambiguous dates are NaN."""
        if order:
            return self[DATE_ORDERS.index(order)]
        return np.where(self.is_ambiguous, np.nan, np.fmax(self.day_first, self.month_first))

    @property
    def is_ambiguous(self) -> NDArray[np.bool_]:
        """A mask of the strings that are valid under both orders, with different values."""
        return np.abs(self.day_first - self.month_first) > 0

    @property
    def required_orders(self) -> set[str]:
        """Each order that is the only valid one for some string."""
        return {
            order
            for order, days, other_days in zip(DATE_ORDERS, self, reversed(self), strict=True)
            if (np.isnan(other_days) & ~np.isnan(days)).any()
        }


def parse_dates(strings: pa.Array, century_start: int = DEFAULT_CENTURY_START) -> ParsedDates:
    """Parse dates, times and periods. A period is represented by its first day.

    Two-digit years are placed in the 100 years from `century_start`.
    """
    if (days := _parse_iso_dates(strings)) is not None:
        return ParsedDates(days, days)
    fields = extract_groups(_normalize_dates(strings), _DATE_TIME_PATTERN)
    if fields["a"].null_count == len(strings):
        days = np.full(len(strings), np.nan)
        return ParsedDates(days, days)
    dates = _parse_date_fields(fields, century_start)
    seconds = _parse_time_fields(fields)
    return ParsedDates(*((days * SECONDS_PER_DAY + seconds) / SECONDS_PER_DAY for days in dates))


def has_time_zone(strings: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the strings that end in a time zone. All must be valid dates."""
    return matches_pattern(strings, r"(?i):\d\d.*(z|utc|gmt|[-+]\d\d(:?\d\d)?)$")


def infer_century_start(days: FloatArray) -> int:
    """Return the first year of the 100 that best cover `days`, parsed with the default start."""
    years = np.unique(days[np.isfinite(days)] // 365.2425 + 1970)
    in_range = years[(years >= DEFAULT_CENTURY_START) & (years < DEFAULT_CENTURY_START + 100)]
    if len(in_range) > 1 and in_range[0] < 1960 and in_range[-1] >= 2040:
        # Consecutive years such as 48 to 51 wrapped around. Unwrap them at the largest interval.
        last_year = in_range[np.diff(in_range).argmax()]
        years = np.where(in_range > last_year, in_range - 100, in_range)
    # A margin of five years for future rows has half the weight of the observed years.
    years = np.concatenate([years, years, years - 5, years + 5])
    starts = sorted(range(1900, 2000), key=lambda start: abs(start - DEFAULT_CENTURY_START))
    return max(starts, key=lambda start: ((years >= start) & (years < start + 100)).sum())


def extract_date_parts(days: FloatArray) -> dict[str, FloatArray]:
    """Return each of `DATE_PARTS`, with NaN for missing dates."""
    # Round to milliseconds, so that floating-point error does not vary the time of day.
    seconds = np.round(days * SECONDS_PER_DAY, 3)
    whole_days, time_of_day = np.divmod(seconds, SECONDS_PER_DAY)
    dates = np.nan_to_num(whole_days).astype(np.int64).astype("datetime64[D]")
    nan_if_missing = 0 * days
    weekday = (whole_days + 3) % 7  # 1970-01-01 was a Thursday
    day_of_year = (dates - dates.astype("datetime64[Y]")).astype(float) + nan_if_missing
    day_of_month = (dates - dates.astype("datetime64[M]")).astype(float) + nan_if_missing
    parts = days, weekday, day_of_year, day_of_month, time_of_day.round(3)
    return dict(zip(DATE_PARTS, parts, strict=True))


def find_varying_parts(days: FloatArray) -> list[str]:
    """Return the `DATE_PARTS` that are not constant, or "days" if all are."""
    parts = extract_date_parts(days)
    return [part for part, values in parts.items() if np.ptp(values) > 0] or ["days"]


def _parse_iso_dates(strings: pa.Array) -> FloatArray | None:
    """Parse by a fast cast. Return None unless all strings are ISO 8601."""
    for time_zone in (None, "UTC"):
        timestamp_type = pa.timestamp("us", time_zone)
        try:
            strings[:100].cast(timestamp_type)  # a failing cast still scans the whole array
            microseconds = to_float_array(strings.cast(timestamp_type).cast(pa.int64()))
        except pa.ArrowInvalid:
            continue
        return microseconds / 1e6 / SECONDS_PER_DAY
    return None


def _normalize_dates(strings: pa.Array) -> pa.Array:
    """Rewrite periods, weekdays, ordinals and times in the form of `_DATE_TIME_PATTERN`."""
    strings = pc.utf8_lower(strings)
    is_period = matches_pattern(strings, _ANY_PERIOD_PATTERN)
    if is_period.any():
        starts = [_format_period_start(period) for period in strings.filter(is_period).to_pylist()]
        strings = pc.replace_with_mask(strings, pa.array(is_period), pa.array(starts, strings.type))
    for pattern, replacement in _DATE_REPLACEMENTS:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings


def _format_period_start(period: str) -> str:
    """Return the first day of a week, month or quarter. An invalid period gives an invalid date."""
    matches = (re.fullmatch(pattern, period) for pattern in _PERIOD_PATTERNS)
    fields = next(filter(None, matches)).groupdict()
    if "week" in fields:
        week = int(fields["week"])
        weekday = int(fields.get("weekday") or 1)
        first_monday = datetime.date.fromisocalendar(int(fields["year"]), 1, 1)
        date = first_monday + datetime.timedelta(weeks=week - 1, days=weekday - 1)
        return date.isoformat() if week <= 53 else ""
    month = fields.get("month") or str(3 * int(fields["quarter"]) - 2)
    if month.isdigit():
        month = _MONTH_NAMES[int(month) - 1] if 1 <= int(month) <= 12 else "?"
    return f"{fields.get('day', 1)} {month} {fields['year']}"


def _parse_date_fields(fields: dict[str, pa.Array], century_start: int) -> ParsedDates:
    """Return the whole days that the fields a, b and c represent."""
    a, b, c = (_parse_field(fields[name]) for name in "abc")
    a_digits, b_digits, c_digits = (_count_digits(fields[name]) for name in "abc")
    has_month_name = (a_digits == 0) | (b_digits == 0)
    # A two-digit year needs more evidence of a date: 1.2.10 is a version, and 1 2 10 a list.
    has_short_year = (c_digits == 2) & (
        _is_equal(fields["separator"], "/") | has_month_name | (a_digits + b_digits == 4)
    )
    year = np.where(c_digits == 4, c, np.nan)
    year = np.where(has_short_year, century_start + (c - century_start) % 100, year)
    year_first = _count_days(year=a, month=b, day=c)
    day_first = _count_days(year=year, month=b, day=a)
    month_first = _count_days(year=year, month=a, day=b)
    # These formats fix the order: 2024-01-31; Jan 31 2024; and 31 Jan 2024 or 31.01.2024.
    formats = [a_digits == 4, a_digits == 0, (b_digits == 0) | _is_equal(fields["separator"], ".")]
    days_by_format = [year_first, month_first, day_first]
    return ParsedDates(
        day_first=np.select(formats, days_by_format, day_first),
        month_first=np.select(formats, days_by_format, month_first),
    )


def _parse_time_fields(fields: dict[str, pa.Array]) -> FloatArray:
    """Return the seconds since midnight UTC, or zero for a date without a time."""
    hour, minute, second, zone_hour, zone_minute = (
        np.nan_to_num(_parse_field(fields[name]))
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    is_am = _is_equal(fields["am_pm"], "am")
    is_pm = _is_equal(fields["am_pm"], "pm")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    utc_minutes = (hour - zone_hour) * 60 + minute - np.copysign(zone_minute, zone_hour)
    return utc_minutes * 60 + second


def _count_days(year: FloatArray, month: FloatArray, day: FloatArray) -> FloatArray:
    """Return the days since 1970-01-01, or NaN for a date that does not exist."""
    is_valid = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64)
    month_start, next_month_start = (
        (months + offset).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        for offset in (0, 1)
    )
    is_valid &= day <= next_month_start - month_start
    return np.where(is_valid, month_start + day - 1, np.nan)


def _parse_field(field: pa.Array) -> FloatArray:
    """Parse numbers, and month names as 1 to 12."""
    encoded = field.dictionary_encode()
    strings = encoded.dictionary
    digits = pc.if_else(pc.match_substring_regex(strings, r"\d"), strings, None)
    month_index = pc.index_in(pc.utf8_slice_codeunits(strings, 0, 3), _MONTH_ABBREVIATIONS)
    values = pc.coalesce(digits.cast(pa.float64()), pc.add(month_index, 1.0))
    return to_float_array(values.take(encoded.indices))


def _count_digits(field: pa.Array) -> FloatArray:
    """Return the length of each numeric field, and zero for a month name."""
    return to_float_array(pc.if_else(pc.utf8_is_digit(field), pc.utf8_length(field), 0))


def _is_equal(field: pa.Array, value: str) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(field, value).fill_null(False))
