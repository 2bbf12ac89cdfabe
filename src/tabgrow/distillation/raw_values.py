"""The strings that a category maps to its levels, for formats that only look up exact strings."""

from collections.abc import Iterable
from dataclasses import replace
from unicodedata import normalize

import pyarrow as pa

from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE, CategoryColumn
from tabgrow.data.parsing.strings import MISSING_TOKENS

BOOLEAN_TOKENS = "true false yes no y n t f on off 1 0".split()


def generate_variants(levels: Iterable[str]) -> list[str]:
    """Return common formats of `levels`, of booleans and of missing-value tokens.

    They are candidates: `encode_values` determines which level, if any, each one denotes.
    """
    values = {*levels, *BOOLEAN_TOKENS, *MISSING_TOKENS.to_pylist(), "NaN", "NaT"}
    values |= {f"{value}.0" for value in values if value.removeprefix("-").isdecimal()}
    values |= {value.lstrip("0") for value in values if value.isdecimal()}
    values |= {normalize("NFD", value) for value in values}
    case_functions = str.lower, str.upper, str.title, str.capitalize
    values |= {change_case(value) for value in values for change_case in case_functions}
    return sorted(padded for value in values for padded in (value, f" {value}", f"{value} "))


def encode_values(column: CategoryColumn, values: list[str]) -> dict[str, float]:
    """Return the code of each of `values` in a category, or NaN for a missing value.

    Values that `column` encodes as an unseen level are omitted.
    """
    unordered = replace(column, is_ordered=False, encoder=None, accept_unknown=True)
    codes = unordered.encode_strings(pa.array(values, pa.large_string()))[:, 0].tolist()
    return {
        value: code
        for value, code in zip(values, codes, strict=True)
        if code != UNKNOWN_CATEGORY_CODE
    }
