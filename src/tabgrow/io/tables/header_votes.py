"""Score how much a row resembles a header, by comparing each value with the rest of its column."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from tabgrow.data.parsing.strings import MISSING_TOKENS

type Row = list[str]  # values without surrounding whitespace
type Vote = Literal["type_mismatch", "outlier", "data"]

# Only this many columns from the left and from the right vote.
LEADING_VOTING_COLUMNS = 30
TRAILING_VOTING_COLUMNS = 10
MAX_CLASSIFIED_CHARACTERS = 200
_MISSING_TOKENS = set(MISSING_TOKENS.to_pylist())
# The first pattern that matches is the kind of a value.
_KIND_PATTERNS = {
    "date": re.compile(r"\d+[-/:]\d.*|\d\d?\.\d\d?\.\d\d+( .*)?"),
    "number": re.compile(r"[-+(<>$€£¥ ]*[.,]?\d[\d.,']*( \d{3}[\d.,]*)*([eE][-+]?\d+)?[ %$€£)]*"),
    "code": re.compile(r".*\d.*", re.S),
    "phrase": re.compile(r"(\S+\s+){3}.*", re.S),
    "word": re.compile(r".*", re.S),
}


class VoteCounts(NamedTuple):
    """The number of values of a row with each vote. The first two indicate a header."""

    type_mismatch: int  # such as a word in a column of numbers
    outlier: int  # a category that no other row has, or a number far from the others
    data: int

    @property
    def header_margin(self) -> int:
        return self.type_mismatch + self.outlier - self.data


@lru_cache(2**14)
def classify_value(value: str) -> str:
    """Return a key of `_KIND_PATTERNS`, or "" for a missing value."""
    if value.lower() in _MISSING_TOKENS:
        return ""
    prefix = value[:MAX_CLASSIFIED_CHARACTERS]
    return next(kind for kind, pattern in _KIND_PATTERNS.items() if pattern.fullmatch(prefix))


def count_votes(
    row: Row, other_rows: Sequence[Row], *, allow_numeric_names: bool = True
) -> VoteCounts:
    """Count the votes of the values of `row`, each against its column in `other_rows`.

    With `allow_numeric_names`, years and monotonic numbers, such as wavelengths, can be names.
    """
    duplicate_count = other_rows.count(row)
    other_rows = [other for other in other_rows if other != row]
    is_monotonic, is_significant = _test_monotonicity(row)
    votes: Counter[Vote] = Counter()
    for index, value in enumerate(row):
        if LEADING_VOTING_COLUMNS <= index < len(row) - TRAILING_VOTING_COLUMNS:
            continue
        kind = classify_value(value)
        column = [other[index] for other in other_rows if index < len(other)]
        column = [other_value for other_value in column if classify_value(other_value)]
        if not kind or not column:
            continue
        vote = _compute_vote(value, column, allow_numeric_names)
        if kind == "number":
            is_sequence_member = is_monotonic and (is_significant or value not in column)
            abstains = vote == "data" and allow_numeric_names and is_sequence_member
        else:
            abstains = vote == "outlier" and duplicate_count > 0
        if vote and not abstains:
            votes[vote] += 1
    if duplicate_count > 2 and not votes["type_mismatch"] and not votes["outlier"]:
        votes["data"] += 1
    return VoteCounts(votes["type_mismatch"], votes["outlier"], votes["data"])


def _test_monotonicity(row: Row) -> tuple[bool, bool]:
    """Return whether the numbers of `row` are monotonic, and whether chance is ruled out."""
    numbers = [number for value in row if (number := _parse_number(value)) is not None]
    steps = [second - first for first, second in pairwise(numbers)]
    is_monotonic = steps == [1] or (len(steps) > 1 and (min(steps) > 0 or max(steps) < 0))
    is_significant = len(set(steps)) == 1 or len(steps) > 6
    return is_monotonic, is_significant


def _compute_vote(value: str, column: list[str], allow_numeric_names: bool) -> Vote | None:
    """Return the vote of `value` against the non-missing values `column`, or None to abstain."""
    kind = classify_value(value)
    kind_counts = Counter(map(classify_value, column))
    value_counts = Counter(column)
    is_quantitative = kind_counts["number"] + kind_counts["date"] > len(column) / 2
    max_rare_count = len(column) / 10 + int(is_quantitative and len(column) > 3)
    if kind_counts[kind] <= max_rare_count and value_counts[value] < 2:
        if is_quantitative:
            return "type_mismatch"
        return None if value_counts[value] else "outlier"
    if allow_numeric_names and _is_numeric_outlier(value, list(value_counts)):
        return "outlier"
    if value_counts[value] or kind in ("number", "date"):
        return "data"
    # Good-Turing estimate: an unseen category is improbable if few categories occur only once.
    singleton_count = sum(count == 1 for count in value_counts.values())
    return "outlier" if len(column) >= 10 and singleton_count <= len(column) / 20 else None


def _is_numeric_outlier(value: str, column: list[str]) -> bool:
    """Return whether `value` is far outside the range of `column`, or its only year."""
    if (number := _parse_number(value)) is None:
        return False
    numbers = [parsed for parsed in map(_parse_number, column) if parsed is not None] or [number]
    minimum, maximum = min(numbers), max(numbers)
    if re.fullmatch(r"(19|20)\d\d", value) and not 1900 <= minimum <= maximum < 2100:
        return True
    span = maximum - minimum
    return not minimum - span <= number <= maximum + span


def _parse_number(value: str) -> float | None:
    return float(value.replace(",", ".")) if re.fullmatch(r"-?\d+([.,]\d+)?", value) else None
