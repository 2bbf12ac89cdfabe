"""Parse numbers that have a unit or a currency, and convert between units of one dimension."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.parsing.strings import (
    extract_groups,
    matches_pattern,
    parse_numbers,
    to_float_array,
)

# The unit of a column that mixes fractions with percentages, or that version 0.1.0 fitted.
ANY_UNIT = "any unit"
MAX_UNKNOWN_UNIT_LENGTH = 12

# Each line is a dimension, such as length. Each item is a unit's aliases, followed by its
# conversion factor. Earlier lines win ties, so `m` is a length unless other units say otherwise.
_UNIT_TABLE = """
% percent pct 1e-2, ‰ 1e-3, bp 1e-4
meter metre m 1, km kilometer kilometre 1e3, cm centimeter centimetre 1e-2, mm 1e-3, μm 1e-6, \
nm 1e-9, in inch inches " .0254, ft foot feet ' .3048, yd yard .9144, mi mile 1609.344
s sec second 1, ms msec millisecond 1e-3, us μs microsecond 1e-6, ns nanosecond 1e-9, \
m min minute 60, h hr hour 3600, d day 86400, w wk week 604800, mo month 2629800, \
y yr year 31557600
kg kilo kilogram 1, g gm gr gram 1e-3, mg milligram 1e-6, μg ug mcg 1e-9, t tonne 1e3, \
lb pound .45359237, oz ounce .028349523125, stone 6.35029318
m2 sqm 1, cm2 1e-4, km2 sqkm 1e6, ha hectare 1e4, ft2 sqft .09290304, yd2 sqyd .83612736, \
acre 4046.8564224, mi2 sqmi 2589988.110336
l L liter litre ltr 1, ml cc cm3 1e-3, cl 1e-2, dl .1, m3 1e3, gal gallon 3.785411784
byte B 1, kb 1e3, mb 1e6, gb 1e9, tb 1e12, kib 1024, mib 1048576, gib 1073741824, \
tib 1099511627776
one 1, k K thousand 1e3, m M mn million 1e6, B bn billion 1e9, lakh lac 1e5, cr crore 1e7
km/h kmh kph kmph 1, m/s 3.6, mph 1.609344, kt knot 1.852
W watt 1, mW 1e-3, kw 1e3, mw 1e6, hp bhp 745.69987158
wh 1, kwh 1e3, mwh 1e6, gwh 1e9, kj .27777777777778, kcal 1.16222222222222
hz 1, khz 1e3, mhz 1e6, ghz 1e9
pa 1, hpa mbar 1e2, kpa 1e3, mpa 1e6, bar 1e5, psi 6894.757293, mmhg 133.322387
°c celsius 1, °f fahrenheit .55555555555555556
"""
# For each dimension, the conversion factor of each alias.
_DIMENSIONS = [
    {name: float(factor) for *names, factor in map(str.split, line.split(",")) for name in names}
    for line in _UNIT_TABLE.strip().splitlines()
]
# Length, time and mass, whose values can have several terms.
_COMPOUND_DIMENSIONS = [factors for factors in _DIMENSIONS if factors.keys() & {"ft", "s", "lb"}]
_KNOWN_UNITS = set().union(*_DIMENSIONS)
_UNIT_OFFSETS = {"°f": 32, "fahrenheit": 32}
_CURRENCY_ALIASES = {
    "US$": "$",
    "USD": "$",
    "EUR": "€",
    "GBP": "£",
    "JPY": "¥",
    "INR": "₹",
    "BRL": "R$",
}

_CURRENCY_PATTERN = (
    r"(?P<symbol>[A-Z]{0,2}\p{Sc}|(?i:usd|eur|gbp|jpy|inr|cny|chf|cad|aud|sek|pln|brl)\b)"
)
_LETTER = r"[^\x00-@\[-`{-~]"  # an ASCII letter or any non-ASCII character; \pL is slow to compile
_NUMBER_WITH_UNIT_PATTERN = (
    r"^(?P<digits>[^a-zA-Z:]*\d(?:[eE][-+]?\d+)?\)?)"
    rf"(?:\+?(?P<unit> ?(?:{_LETTER}|['\"/])(?:{_LETTER}|[/. ^])*[23]?))?$"
)
_TERM_PATTERN = r"(-?\d+(?:\.\d+)?) ?([a-zμ]+|['\"])[, ]*"
_FEET_AND_INCHES_PATTERN = r"^\d' ?\d\d?\"$"
_HOURS_MINUTES_SECONDS_PATTERN = r"\+?(\d+):(\d\d):(\d\d(?:\.\d+)?)$"
_ISO_DURATION_PATTERN = r"^-?P(-?\d+[WD]|(-?\d+D)?T(-?[\d.]+[HMS])+)$"


class Quantities(NamedTuple):
    """The parts of each string in an array."""

    digits: pa.Array  # the string without its unit and currency
    units: NDArray[np.str_]  # "" if there is none
    currencies: NDArray[np.str_]  # "" if there is none
    compound_totals: NDArray[np.float64]  # the sum of terms such as `1h 30min`, or else NaN

    def parse_magnitudes(self, decimal_separator: str = "") -> NDArray[np.float64]:
        """Return each value in the unit that `units` gives for it, or NaN if it is unparsable."""
        numbers = parse_numbers(self.digits, decimal_separator)
        return np.where(np.isnan(self.compound_totals), numbers, self.compound_totals)

    def convert_to_base_unit(
        self, magnitudes: NDArray[np.float64], unit: str, accepts_unitless: bool
    ) -> NDArray[np.float64]:
        """Convert to the base unit of the dimension of `unit`. Other dimensions give NaN.

        A number without a unit is taken to be in `unit` if `accepts_unitless`, and is otherwise
        valid only if it is zero.
        """
        factors = next((factors for factors in _DIMENSIONS if unit in factors), {unit: 1.0})
        if unit == ANY_UNIT:
            factors = factors | {"%": 0.01, "s": 1.0}
        effective_units = {name: name for name in factors if name}
        if accepts_unitless:
            effective_units[""] = unit
        values = np.where((magnitudes == 0) & (self.units == ""), 0.0, np.nan)
        for name, effective_unit in effective_units.items():
            if (has_unit := self.units == name).any():
                offset = _UNIT_OFFSETS.get(effective_unit, 0)
                values[has_unit] = (magnitudes[has_unit] - offset) * factors[effective_unit]
        return values


def split_units(strings: pa.Array) -> Quantities:
    """Split each string into its number, unit and currency."""
    digits, currencies = _split_currencies(strings)
    is_percentage = np.asarray(pc.match_substring(digits, "%"))
    if is_percentage.any():
        digits = pc.replace_substring_regex(digits, " ?% ?", "")
    units = np.full(len(strings), "")
    compound_totals = np.full(len(strings), np.nan)
    if matches_pattern(digits, r"\d.*[^-\d.,)]").any():
        groups = extract_groups(digits, _NUMBER_WITH_UNIT_PATTERN)
        suffixes, codes = _dictionary_encode(groups["unit"])
        units = np.array([_normalize_unit(suffix) for suffix in suffixes])[codes]
        digits = pc.if_else(units != "", groups["digits"], digits)
        may_be_compound = np.asarray(groups["digits"].is_null())
        may_be_compound = may_be_compound | matches_pattern(strings, _FEET_AND_INCHES_PATTERN)
        if may_be_compound.any():
            base_units = np.full(len(strings), "", "U8")
            parsed = _parse_compound_values(strings.filter(may_be_compound))
            compound_totals[may_be_compound], base_units[may_be_compound] = parsed
            units = np.where(may_be_compound, base_units, units)
    units = np.where(is_percentage & (units == ""), "%", units)
    return Quantities(digits, units, currencies, compound_totals)


def infer_unit(units: NDArray[np.str_]) -> tuple[str, bool]:
    """Return a unit of the most frequent dimension, and whether its values all have that unit."""
    counts = Counter(units.tolist())
    dimensions = _DIMENSIONS + [{unit: 1.0} for unit in sorted(set(counts) - _KNOWN_UNITS)]
    factors = max(dimensions, key=lambda factors: sum(counts[unit] for unit in factors))
    observed_units = [unit for unit in factors if counts[unit]]
    is_multiplier = "one" in factors  # such as the k of $30k
    if not is_multiplier and len({factors[unit] for unit in observed_units}) == 1:
        return observed_units[0], True
    return next(iter(factors)), False


def _split_currencies(strings: pa.Array) -> tuple[pa.Array, NDArray[np.str_]]:
    """Return the strings without their currencies, and the currency symbol of each or ""."""
    has_symbols = matches_pattern(strings, r"[^-+\d.,]").any()  # much faster than the next test
    if not has_symbols or not matches_pattern(strings, _CURRENCY_PATTERN).any():
        return strings, np.full(len(strings), "")
    groups = extract_groups(strings, _CURRENCY_PATTERN)
    symbols, codes = _dictionary_encode(pc.utf8_upper(groups["symbol"]))
    currencies = np.array([_CURRENCY_ALIASES.get(symbol, symbol) for symbol in symbols])[codes]
    return pc.replace_substring_regex(strings, f" ?{_CURRENCY_PATTERN} ?", ""), currencies


def _normalize_unit(suffix: str) -> str:
    """Return the unit that the `suffix` of a number names, or "" if it is not a unit."""
    name = suffix.translate(dict.fromkeys(map(ord, " .^")))
    if name not in _KNOWN_UNITS and len(name) > 1:
        name = name.lower()
        if name not in _KNOWN_UNITS and len(name) >= 3:
            name = name.removesuffix("s")
    # An unknown unit must be one separate word: `12A` is a code, and `12 Main St` an address.
    is_separate = suffix.startswith(" ") or "/" in name or not name.isascii()
    is_one_word = len(suffix.split()) == 1 and len(name) <= MAX_UNKNOWN_UNIT_LENGTH
    return name if name in _KNOWN_UNITS or (is_separate and is_one_word) else ""


def _parse_compound_values(strings: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.str_]]:
    """Parse values such as `1h 30m`, `2 days 01:30:00`, `PT90M` and `5'11"`.

    Return each total and its base unit, or NaN and "" for an unparsable string.
    """
    totals = np.full(len(strings), np.nan)
    units = np.full(len(strings), "", "U8")
    normalized = _normalize_durations(strings)
    indices = np.flatnonzero(matches_pattern(normalized, f"^({_TERM_PATTERN})+$"))
    if not len(indices):
        return totals, units
    spaced = pc.replace_substring_regex(normalized.take(indices), _TERM_PATTERN, r"\1 \2 ")
    token_lists = pc.utf8_split_whitespace(pc.utf8_rtrim(spaced, " "))
    tokens = pc.list_flatten(token_lists)  # numbers alternate with units
    parent_indices = np.asarray(pc.list_parent_indices(token_lists))[::2]
    numbers = to_float_array(tokens[::2].cast(pa.float64()))
    # A leading minus applies to all terms, except in Python's `-1 day, 23:00:00` for -1 hour.
    originals = strings.take(indices)
    is_negated = matches_pattern(originals, "^-[^-]*$") & ~matches_pattern(originals, "day.*:")
    numbers = np.where(is_negated[parent_indices], -np.abs(numbers), numbers)
    suffixes, codes = _dictionary_encode(tokens[1::2])
    unit_names = [_normalize_unit(suffix) for suffix in suffixes]
    for factors in reversed(_COMPOUND_DIMENSIONS):  # so that earlier dimensions take precedence
        term_factors = np.array([factors.get(name, np.nan) for name in unit_names])[codes]
        sums = np.bincount(parent_indices, numbers * term_factors)
        is_parsed = np.isfinite(sums)
        totals[indices[is_parsed]] = sums[is_parsed]
        units[indices[is_parsed]] = next(iter(factors))
    return totals, units


def _normalize_durations(strings: pa.Array) -> pa.Array:
    """Rewrite ISO 8601 durations and `H:MM:SS` as terms such as `1h 30min 0s`."""
    is_iso = matches_pattern(strings, _ISO_DURATION_PATTERN)
    if is_iso.any():
        terms = pc.replace_substring_regex(pc.utf8_lower(strings), "[pt]", "")
        strings = pc.if_else(is_iso, pc.replace_substring(terms, "m", "min"), strings)
    return pc.replace_substring_regex(strings, _HOURS_MINUTES_SECONDS_PATTERN, r"\1h \2min \3s")


def _dictionary_encode(strings: pa.Array) -> tuple[list[str], NDArray[np.int32]]:
    """Return the unique strings, and the index of each string among them. Null becomes ""."""
    encoded = strings.fill_null("").dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
