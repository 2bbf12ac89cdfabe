"""Match the names of columns and levels, and format them for messages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

MAX_DISPLAYED_NAME_LENGTH = 80
_CAMEL_CASE_BOUNDARY = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2}|Id$|No$)"


def match_names(requested: Sequence[str], available: Sequence[str]) -> list[int | None]:
    """Return the index in `available` of each requested name, or None if it has no match.

    A name without an exact match is compared ignoring case and whitespace, unless that is
    ambiguous.
    """
    exact_indices = {name: index for index, name in enumerate(available)}
    if all(name in exact_indices for name in requested):
        return [exact_indices[name] for name in requested]
    normalized_indices: dict[str, int | None] = {}
    for index, name in enumerate(available):
        key = _normalize_name(name)
        normalized_indices[key] = None if key in normalized_indices else index
    return [
        exact_indices.get(name, normalized_indices.get(_normalize_name(name))) for name in requested
    ]


def find_columns(requested: Sequence[str], available: Sequence[str]) -> dict[str, int]:
    """Map each requested name that has a match to its index in `available`.

    A column that matches several requested names is assigned only to an exact match.
    """
    indices = match_names(requested, available)
    match_counts = Counter(indices)
    return {
        name: index
        for name, index in zip(requested, indices, strict=True)
        if index is not None and (match_counts[index] == 1 or available[index] == name)
    }


def require_columns(requested: Sequence[str], available: Sequence[str]) -> list[int]:
    """Return the index in `available` of each requested name, or raise a `ValueError`."""
    indices = find_columns(requested, available)
    if missing := [name for name in requested if name not in indices]:
        raise ValueError(
            f"The table has no column {format_names(missing)}. "
            f"It has {format_names(available, 20)}."
        )
    return [indices[name] for name in requested]


def split_name_words(name: str) -> str:
    """Return the lower-case words: "customer id 2" for `CustomerID2` or `customer_id.2`."""
    spaced = re.sub(_CAMEL_CASE_BOUNDARY, " ", name)
    normalized = unicodedata.normalize("NFKC", spaced).lower()
    return " ".join(re.findall(r"[^\W\d_]+|\d+|#", normalized))


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Return up to `max_count` quoted names, followed by the count of the omitted ones."""
    text = ", ".join(repr(name[:MAX_DISPLAYED_NAME_LENGTH]) for name in names[:max_count])
    omitted_count = len(names) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _normalize_name(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    # pandas writes the level 3 as 3.0 if its column has a missing value.
    return "".join(folded.split()).removesuffix(".0")
