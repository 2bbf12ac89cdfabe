"""Match strings to a column's categories when they are written in another format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from tabgrow.data.names import format_names, match_names
from tabgrow.data.parsing.strings import matches_pattern, normalize_strings

MAX_CATEGORY_COUNT = 10_000
MAX_BOOLEAN_CATEGORY_COUNT = 5  # among more categories, "Y" and "N" are ordinary letters

_BOOLEAN_PAIRS = [
    pair.split("/")
    for pair in "no/yes n/y false/true f/t 0/1 0.0/1.0 off/on nein/ja non/oui no/sí no/si".split()
]
_BOOLEAN_VALUES = {word: float(value) for pair in _BOOLEAN_PAIRS for value, word in enumerate(pair)}
# Midnight, the time zone UTC, seconds or percent, which a type conversion can add or remove.
_OPTIONAL_SUFFIX = re.compile(r"(?<=\d)([ T]00:00:00(\.0+)?Z?|Z| s| ?%)$")
_SCIENTIFIC_NOTATION = re.compile(r"\d(\.\d+)?[eE]\+\d\d")
_REGIONS = "emea|apac|latam|amer|anz|mena|row|asia|africa|europe|oceania"
# A missing-value token, and the pattern of the codes among which it is a category: North America
# or Namibia, and sodium.
_CODE_PATTERNS = {"NA": f"^([A-Z][A-Z]|(?i:{_REGIONS}))$", "Na": "^([A-Z][a-z]?)$"}

type _Candidates = dict[str, set[int]]  # the indices of the categories that each string may denote


def match_categories(
    name: str, values: Sequence[str], categories: Sequence[str]
) -> list[int | None]:
    """Return the index of each of `values` in `categories`, or None for an unknown category.

    Raises ValueError, naming column `name`, if a value has lost what distinguishes the categories.
    """
    indices = match_names(values, categories)
    unknown = [value for value, index in zip(values, indices, strict=True) if index is None]
    if not unknown:
        return indices
    candidates = _match_booleans(unknown, categories)
    candidates |= _match_equal_values([v for v in unknown if v not in candidates], categories)
    ambiguous = [value for value, matches in candidates.items() if len(matches) > 1]
    ambiguous += _find_corrupt_values(unknown, categories)
    # If the list of categories was truncated, those values may be rare categories.
    if ambiguous and len(categories) < MAX_CATEGORY_COUNT:
        raise ValueError(
            f"Column {name!r} has {format_names(sorted(ambiguous), 3)}, where digits or letters "
            "that distinguish its categories were lost. Read the column as text, in the character "
            "encoding of its file."
        )
    resolved = {value: min(matches) for value, matches in candidates.items() if len(matches) == 1}
    return [resolved.get(value, index) for value, index in zip(values, indices, strict=True)]


def parse_boolean(value: str) -> float:
    """Return 1 for a word such as "yes", 0 for one such as "no", and otherwise NaN."""
    return _BOOLEAN_VALUES.get(value.lower(), float("nan"))


def merge_boolean_categories(categories: list[str]) -> list[str]:
    """Return ["no", "yes"] if `categories` are several formats of those, or else `categories`."""
    words = {category.lower() for category in categories}
    if len(categories) <= 2 or not words <= _BOOLEAN_VALUES.keys():
        return categories
    if words & {"t", "f"} and words & {"y", "n"}:  # together they may be arbitrary letter codes
        return categories
    has_both_values = {_BOOLEAN_VALUES[word] for word in words} == {0, 1}
    return ["no", "yes"] if has_both_values else categories


def find_category_tokens(values: pa.Array) -> list[str]:
    """Return the missing-value tokens that are categories among a column's other `values`."""
    tokens = []
    if matches_pattern(values, r"^(\d?\++|\+/-|---+)$").any():  # a rating or a test result
        tokens += ["-", "--"]
    for token, pattern in _CODE_PATTERNS.items():
        codes = values.filter(matches_pattern(values, pattern))
        is_mostly_codes = 3 * len(codes) >= 2 * len(values)
        if is_mostly_codes and set(codes.to_pylist()) - {"NO", "OK", "No"}:
            tokens.append(token)
    return tokens


def repair_encoding(text: pa.Array, categories: Sequence[str]) -> pa.Array:
    """Replace each incorrectly decoded form of one of `categories` with that category."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    encoded = text.dictionary_encode()
    values = encoded.dictionary
    known = pa.array(categories, text.type)
    is_valid = pc.or_(pc.string_is_ascii(values), pc.is_in(normalize_strings(values), known))
    is_candidate = pc.invert(is_valid)
    if not pc.any(is_candidate).as_py():
        return text
    from ftfy import fix_encoding  # slow to import, and rarely needed

    candidates = values.filter(is_candidate)
    repaired = normalize_strings(pa.array([*map(fix_encoding, candidates.to_pylist())], text.type))
    repaired = pc.if_else(pc.is_in(repaired, known), repaired, candidates)
    return pc.replace_with_mask(values, is_candidate, repaired).take(encoded.indices)


def _match_booleans(values: Sequence[str], categories: Sequence[str]) -> _Candidates:
    """Match values such as "1" or "true" to categories such as "yes"."""
    if len(categories) > MAX_BOOLEAN_CATEGORY_COUNT:
        return {}
    indices = {category.lower(): index for index, category in enumerate(categories)}
    for no, yes in _BOOLEAN_PAIRS:
        # A checkbox column has only one category, and missing values.
        if {no, yes} <= indices.keys() or indices.keys() in ({yes}, {no}):
            by_boolean = {parse_boolean(w): indices[w] for w in (no, yes) if w in indices}
            booleans = ((value, parse_boolean(value)) for value in values)
            return {value: {by_boolean[b]} for value, b in booleans if b in by_boolean}
    return {}


def _match_equal_values(values: Sequence[str], categories: Sequence[str]) -> _Candidates:
    """Match strings that denote the same number or date, such as "007" and "7"."""
    values_by_key = defaultdict(list)
    for value in values:
        values_by_key[_compute_value_key(value)].append(value)
    candidates: _Candidates = {}
    for index, category in enumerate(categories):
        for value in values_by_key.get(_compute_value_key(category), ()):
            candidates.setdefault(value, set()).add(index)
    return candidates


def _compute_value_key(text: str) -> Decimal | str:
    text = _OPTIONAL_SUFFIX.sub("", text)
    return Decimal(text) if re.fullmatch(r"[-+]?\d*\.?\d+", text) else text


def _find_corrupt_values(values: Sequence[str], categories: Sequence[str]) -> list[str]:
    """Return the `values` with undecodable characters, and long codes that were rounded."""
    corrupt = [value for value in values if "\N{REPLACEMENT CHARACTER}" in value]
    rounded = [value for value in values if _SCIENTIFIC_NOTATION.fullmatch(value)]
    # Spreadsheets write integers of 12 digits or more in scientific notation.
    if rounded and any(len(category) >= 12 and category.isdigit() for category in categories):
        corrupt += rounded
    return corrupt
