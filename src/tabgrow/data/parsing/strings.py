"""Operations on Arrow string arrays: normalization, missing value tokens and number parsing."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_TOKENS = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-", "--", "."]
    + [f"#{error}" for error in ("div/0!", "value!", "num!", "ref!", "name?")]  # from spreadsheets
)
MAX_EXACT_INTEGER = 2.0**53  # float64 cannot represent every integer above this
INTEGER_PATTERN = r"^-?\d{1,300}$"

_FLOAT_PATTERN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# A number with the given decimal separator, and optionally with digit group separators.
_DECIMAL_POINT_PATTERN, _DECIMAL_COMMA_PATTERN = (
    rf"^[-+]?([1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}|\d*)"
    rf"([{decimal}]\d+)?(e[-+]?\d+)?$"
    for decimal, group in [(".", r",'’\pZ"), (",", r".'’\pZ")]  # noqa: RUF001
)
_AMBIGUOUS_NUMBER_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_LONG_INTEGER_OR_PHONE_PATTERN = r"^(-?\d{16,}|[+0]\d{9,})$"
_NUMBER_REPLACEMENTS = [
    (r"[\pZ\s]*([\p{Sc}%≤≥]|[<>]=?)[\pZ\s]*", ""),  # currency, percent and comparison signs
    ("\N{MINUS SIGN}", "-"),
    (r"^\((.*)\)$", r"-\1"),  # accounting notation for a negative number
    (r"^(.*\d)-$", r"-\1"),  # a trailing minus sign
    ("^true$", "1"),
    ("^false$", "0"),
]
_INVISIBLE_CHARACTER_PATTERN = r"[\x00\x{200b}\x{200e}\x{200f}\x{feff}]"
_EMPTY_STRING = pa.scalar("", pa.large_string())
_NULL_STRING = pa.scalar(None, pa.large_string())


def normalize_strings(strings: pa.Array) -> pa.Array:
    """Remove invisible characters and outer whitespace, and apply NFKC and Unix line endings."""
    strings = pc.replace_substring_regex(strings, _INVISIBLE_CHARACTER_PATTERN, "")
    strings = pc.replace_substring_regex(strings, r"\r\n?", "\n")
    if pc.any(pc.invert(pc.string_is_ascii(strings))).as_py():  # much faster than normalizing
        strings = pc.utf8_normalize(strings, "NFKC")
    return pc.utf8_trim_whitespace(strings)


def nullify_missing_tokens(strings: pa.Array, levels: Sequence[str] = ()) -> pa.Array:
    """Return normalized strings, with null for each of `MISSING_TOKENS` that is not in `levels`."""
    encoded = strings.dictionary_encode()
    values = normalize_strings(encoded.dictionary)
    is_missing = pc.is_in(pc.utf8_lower(values), MISSING_TOKENS)
    if levels:
        is_missing = pc.and_not(is_missing, pc.is_in(values, pa.array(levels, values.type)))
    return pc.if_else(is_missing, pa.scalar(None, values.type), values).take(encoded.indices)


def sum_weights_by_value(
    strings: pa.Array, weight: NDArray[np.float64] | None = None
) -> tuple[pa.Array, NDArray[np.float64]]:
    """Return the unique non-null values, and the total weight of each."""
    encoded = strings.dictionary_encode()
    values = encoded.dictionary
    codes = np.asarray(encoded.indices.fill_null(len(values)))
    return values, np.bincount(codes, weight, len(values) + 1)[:-1].astype(float)


def matches_pattern(strings: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the strings that contain a match of `pattern`. Null does not match."""
    is_match = pc.match_substring_regex(strings, pattern)
    if is_match.null_count:
        is_match = is_match.fill_null(False)
    return is_match.to_numpy(zero_copy_only=False)


def extract_groups(strings: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return each named group of `pattern`, with null for the strings that do not match."""
    groups = pc.extract_regex(strings, pattern)
    return dict(zip((field.name for field in groups.type), groups.flatten(), strict=True))


def to_float_array(array: pa.Array) -> NDArray[np.float64]:
    """Convert a numeric Arrow array to NumPy, with NaN for null."""
    return np.asarray(array.to_numpy(zero_copy_only=False), dtype=np.float64)


def parse_plain_numbers(strings: pa.Array) -> NDArray[np.float64] | None:
    """Parse by a fast cast. Return None unless each string is a float literal, empty or null."""
    strings = pc.if_else(pc.equal(strings, _EMPTY_STRING), _NULL_STRING, strings)
    try:
        if len(strings) > 1000:  # a failing cast still scans the whole array, so try a prefix
            strings[:100].cast(pa.float64())
        return to_float_array(strings.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def parse_exact_numbers(strings: pa.Array) -> NDArray[np.float64] | None:
    """Like `parse_plain_numbers`, but return None if digits or a phone prefix would be lost."""
    numbers = parse_plain_numbers(strings)
    has_large_values = numbers is not None and (np.abs(numbers) >= 1e8).any()
    if has_large_values and matches_pattern(strings, _LONG_INTEGER_OR_PHONE_PATTERN).any():
        return None
    return numbers


def parse_large_integers(strings: pa.Array, offset: int) -> NDArray[np.float64]:
    """Return each integer minus `offset`, subtracted before rounding, and NaN for other strings."""
    integers = pc.if_else(matches_pattern(strings, INTEGER_PATTERN), strings, None).to_pylist()
    return np.array([text and float(int(text) - offset) for text in integers], dtype=np.float64)


def parse_numbers(strings: pa.Array, decimal_separator: str = "") -> NDArray[np.float64]:
    """Parse numbers such as `$1,200`, `(5)`, `12%`, `<0.1` and `true`. Other strings give NaN.

    `decimal_separator`, "point" or "comma", affects only ambiguous values: `1,234` and `1.234`.
    """
    if decimal_separator != "comma" and (numbers := parse_plain_numbers(strings)) is not None:
        return numbers
    encoded = strings.dictionary_encode()
    literals = _to_float_literals(_strip_number_symbols(encoded.dictionary), decimal_separator)
    literals = pc.if_else(matches_pattern(literals, _FLOAT_PATTERN), literals, None)
    numbers = to_float_array(literals.cast(pa.float64()))
    is_percentage = np.asarray(pc.ends_with(encoded.dictionary, "%"))
    numbers = np.where(is_percentage, numbers / 100, numbers)
    return to_float_array(pa.array(numbers).take(encoded.indices))


def find_decimal_separators(strings: pa.Array) -> set[str]:
    """Return each decimal separator, "point" or "comma", that some string needs to be parsed."""
    stripped = _strip_number_symbols(strings)
    allows_point = matches_pattern(stripped, _DECIMAL_POINT_PATTERN)
    allows_comma = matches_pattern(stripped, _DECIMAL_COMMA_PATTERN)
    masks = {"point": allows_point & ~allows_comma, "comma": allows_comma & ~allows_point}
    return {separator for separator, is_required in masks.items() if is_required.any()}


def find_ambiguous_numbers(strings: pa.Array) -> pa.Array:
    """Return the strings whose numeric value depends on the decimal separator."""
    stripped = _strip_number_symbols(strings)
    return strings.filter(matches_pattern(stripped, _AMBIGUOUS_NUMBER_PATTERN))


def _strip_number_symbols(strings: pa.Array) -> pa.Array:
    """Convert to lower case and apply `_NUMBER_REPLACEMENTS`."""
    strings = pc.utf8_lower(strings)
    if not matches_pattern(strings, r"[^-\d.,]|\d-").any():  # most columns need no replacement
        return strings
    for pattern, replacement in _NUMBER_REPLACEMENTS:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings


def _to_float_literals(strings: pa.Array, decimal_separator: str) -> pa.Array:
    """Remove digit group separators, and replace decimal commas with points."""
    allows_point = matches_pattern(strings, _DECIMAL_POINT_PATTERN)
    uses_comma = matches_pattern(strings, _DECIMAL_COMMA_PATTERN)
    if decimal_separator != "comma":
        uses_comma = uses_comma & ~allows_point
    comma_replaced = pc.replace_substring(pc.replace_substring(strings, ".", ""), ",", ".")
    with_point = pc.if_else(uses_comma, comma_replaced, strings)
    ungrouped = pc.replace_substring_regex(with_point, r"[^-+\d.e]", "")
    return pc.if_else(allows_point | uses_comma, ungrouped, strings)
