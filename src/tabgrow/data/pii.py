"""Detect personally identifiable information (PII).

It covers e-mail addresses, and phone, card, bank account and social security numbers.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.names import split_name_words
from tabgrow.data.parsing.strings import extract_groups, matches_pattern

MAX_SAMPLE_SIZE = 2000  # of a column's unique values
MIN_PHONE_NUMBER = 1e6  # a local phone number has seven digits
MIN_CARD_NUMBER = 2e12

_PII_PATTERN = "|".join(
    [
        r"[^\s@]+@[^\s@.]+(\.[^\s@.]+)*\.[a-zA-Z]{2,}",
        r"(^|[^\w.:])\+ ?[1-9]([-. ()]{0,2}\d){8,14}\b",  # +44 20 7946 0958
        r"(\b1[-. ]?)?(\(\d{3}\) ?|\b\d{3}[-. /])\d{3}[-. ]?\d{4}(\b|x)",  # (415) 555-0123
        r"\(\d{2,4}\) ?\d{4,5}[- ]?\d{4}\b|\b1\d\d[- ]\d{4}[- ]\d{4}\b",  # (11) 91234-5678
        r"(^|[\s(])0[1-9]\d{0,3}\)?[- /]\d{3,4}[- ]?\d{3,4}\b",  # 020 7946 0958
        r"\b0[1-9]([-. ]\d\d){4}\b|\b0\d{2,3} \d{3} \d{2,3}( \d\d)?\b",  # 06 12 34 56 78
        r"^0[1-9]\d{8,9}$",  # 07911123456
        r"\b\d{3}[- ]\d\d[- ]\d{4}\b",  # a social security number
        r"\b\d{4}([- ]\d{4}){3}\b|\b\d{4}[- ]\d{6}[- ]\d{4,5}\b",  # a card
        r"\b[A-Z]{2}\d\d ?[A-Z\d]{4}( ?\d{4}){2,6}( ?\d{1,3})?\b",  # an IBAN
    ]
)
_DECIMAL_PATTERN = r"^[-+]?\d+[.,]\d*[1-9]\d*$"
_AMOUNT_PATTERN = rf"{_DECIMAL_PATTERN}|^[^\d+@]*[1-9]\d{{0,2}}([ .,']\d{{3}})+([.,]\d\d?)?[^\d@]*$"
_LONG_NUMBER_PATTERN = r"\d([-. ]?\d){6,}"
_DATE_PATTERN = r"^\d{4}-\d\d-\d\d|^\d\d[-./]\d\d[-./]\d{4}$"
_NUMBER_WORD = r"(no|nr|num|number|nbr|#)"
_PII_COLUMN_NAME = re.compile(
    r"(phone|telefone?|telefono|(^| )(tel|mobile|mob|cell|fax|msisdn|whatsapp|ssn|sin|nino|iban"
    r"|social security|national id|tax id|passport|(credit|debit)? ?card|cc|ccn|pan))"
    rf"( ?{_NUMBER_WORD})?( (home|work|office|mobile|primary|main|of \w+))?( \d)?$"
    r"|^(emergency )?contact$|^caller$"
    rf"|(contact|ss|social|insurance) ?{_NUMBER_WORD}$"
)


def may_contain_pii(values: pa.Array) -> bool:
    """Return whether any value has an @ or a long number. This is a fast, necessary condition."""
    return bool(matches_pattern(values, r"@|\d(\D{0,3}\d){6}").any())


def contains_pii(values: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the strings that contain PII."""
    mask = matches_pattern(values, r"@|\d(\D?\D?\d){8}")
    if mask.any():  # the full pattern is slow to compile
        candidates = values.filter(mask)
        card_numbers = extract_groups(candidates, r"[^\d.,](?P<n>[2-6]\d{14,15})\b")["n"]
        is_pii = matches_pattern(candidates, _PII_PATTERN) | _passes_luhn(card_numbers)
        mask[mask] = is_pii & ~matches_pattern(candidates, _AMOUNT_PATTERN)
    return mask


def remove_pii(values: pa.Array) -> pa.Array:
    """Return free text with all PII and all long numbers replaced by spaces."""
    return pc.replace_substring_regex(values, f"{_PII_PATTERN}|{_LONG_NUMBER_PATTERN}", " ")


def is_pii_column(name: str, unique_values: pa.Array) -> bool:
    """Return whether at least half of a column's `unique_values` are PII."""
    sample = unique_values[:: len(unique_values) // MAX_SAMPLE_SIZE + 1]
    if not may_contain_pii(sample):
        return False
    is_pii = contains_pii(sample)
    if _PII_COLUMN_NAME.search(split_name_words(name)):
        has_seven_digits = matches_pattern(sample, r"^[^\d$]*(\d[^\d,:]{0,5}){7,}$")
        is_decimal_or_date = matches_pattern(sample, f"{_DECIMAL_PATTERN}|{_DATE_PATTERN}")
        is_pii |= has_seven_digits & ~is_decimal_or_date
    # One number in ten has a valid check digit by chance, so several are required.
    has_card_length = matches_pattern(sample, r"^[2-6]\d{12,18}$")
    has_enough_cards = has_card_length.sum() >= min(3, len(sample))
    if has_enough_cards and _passes_luhn(sample.filter(has_card_length)).mean() >= 0.8:
        is_pii |= has_card_length
    return bool(2 * is_pii.sum() >= len(sample))


def is_numeric_pii_column(name: str, values: NDArray[np.float64]) -> bool:
    """Return whether a column's non-missing integer `values` are PII."""
    max_value = values.max(initial=0)
    if not MIN_PHONE_NUMBER <= max_value < 2.0**63:
        return False
    if max_value < MIN_CARD_NUMBER and not _PII_COLUMN_NAME.search(split_name_words(name)):
        return False
    unique_values = np.unique(values.clip(0)).astype(np.int64)
    sample = unique_values[:: len(unique_values) // MAX_SAMPLE_SIZE + 1]
    return is_pii_column(name, pa.array(sample).cast(pa.string()))


def _passes_luhn(numbers: pa.Array) -> NDArray[np.bool_]:
    """Return which strings of digits have a valid Luhn check digit, as card numbers do."""
    integers = np.asarray(numbers.fill_null("1").cast(pa.uint64()))
    digits = integers[:, None] // 10 ** np.arange(19, dtype=np.uint64) % 10
    doubled = 2 * digits[:, 1::2]
    checksums = digits[:, ::2].sum(1) + (doubled % 10 + doubled // 10).sum(1)
    return checksums % 10 == 0
