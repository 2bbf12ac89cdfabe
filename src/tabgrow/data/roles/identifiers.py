"""Recognize identifier columns by their names and by the uniqueness of their values."""

import re

import numpy as np
from numpy.typing import NDArray

from tabgrow.data.names import split_name_words

MIN_VALUE_COUNT = 20  # with fewer values, a category may look like an ID by chance
MIN_COUNTER_LENGTH = 50
MAX_COUNTER_START = 5  # counters start at 0 or 1, but a sample of the rows may omit the first few
MIN_UNIQUE_FRACTION = 0.9
MIN_NAMED_UNIQUE_FRACTION = 0.7  # if the column is named like an ID

_NUMBERED_NOUNS = (
    "account acct app applicant application booking card case claim client contract cust customer "
    "device doc document emp employee entry event household inv invoice item lead line listing "
    "loan member obs observation order participant passenger patient person player policy post "
    "product receipt rec record ref reference reg registration request reservation respondent "
    "response roll row sample seq sequence serial session shipment sl sr staff student subject "
    "ticket tracking trans transaction trip txn user vehicle visit"
).replace(" ", "|")
_TIME_NOUNS = "year|quarter|month|week|day|hour|minute|second|date|time|step|period|epoch|cycle"
_MEASUREMENT_NOUNS = (
    "age altitude amount angle area atomic balance capacity concentration cost count depth "
    "distance dist dosage dose duration elevation experience floor frequency height humidity "
    "income km length level load mass measurement mileage percent percentile pct point position "
    "power pressure price qty quantity rank rate rating reading salary sale score size speed temp "
    "temperature tenure total value voltage volume weight width t x y z"
).replace(" ", "|")
_ID_NAME = re.compile(
    r"(^| )(id|[gu]?uid)( |$)|(^| )(pk|identifier|key|no|nr|nbr|idx|serial)( \d+)?$"
    r"|^unnamed|^(row|row ?names?|index|level 0|index level 0|#|)$"
    rf"|(^| )({_NUMBERED_NOUNS})s? ?(id|key|no|nr|num|number|code|ref|index|#)$"
)
_COUNTER_NAME = re.compile(
    rf"(^| )({_NUMBERED_NOUNS}|num|number|index|code|#)$|^(v|c|col|column|) ?\d+$"
)
_ENTITY_NAME = re.compile(
    r"^(account|animal|child|client|company|customer|device|employee|family|farm|firm|hospital|"
    r"household|individual|machine|member|participant|patient|person|player|respondent|school|"
    r"sensor|shop|site|station|store|student|subject|user)( name)?$"
)
_PERSON_NAME = re.compile(
    r"(^| )(sur|fore|nick|(first|last|middle|given|family|maiden|full|applicant|client|contact|"
    r"cust|customer|emp|employee|guest|holder|member|owner|passenger|patient|person|student|user)"
    r" ?)names?( |$)"
)
_CATEGORY_NAME = re.compile(
    r"(type|status|category|class|kind|level|reason|source)( id| no| key)?$"
)
_TIME_NAME = re.compile(rf"(^| )({_TIME_NOUNS})s?( |$)")
_PERIOD_NUMBER_NAME = re.compile(rf"(^| )({_TIME_NOUNS}) \S+$")  # such as week_no
_MEASUREMENT_NAME = re.compile(rf"(^| )({_MEASUREMENT_NOUNS})s?( |$)")


def is_mostly_unique(name: str, unique_count: int, value_count: int) -> bool:
    """Return whether a string column has as many unique values as a column of IDs or names."""
    min_fraction = MIN_NAMED_UNIQUE_FRACTION if _has_id_name(name) else MIN_UNIQUE_FRACTION
    return unique_count >= MIN_VALUE_COUNT and unique_count >= min_fraction * value_count


def is_row_number(name: str, values: NDArray[np.float64]) -> bool:
    """Return whether the non-missing integers `values`, in any order, are IDs or a counter."""
    count = len(values)
    if count < MIN_VALUE_COUNT:
        return False
    if _has_id_name(name):
        return len(np.unique(values)) >= MIN_NAMED_UNIQUE_FRACTION * count
    if count < MIN_COUNTER_LENGTH or not count / 2 < np.ptp(values) < 2 * count:
        return False
    words = split_name_words(name)
    # R's `read.csv` gives the name "X" to a column of row numbers.
    if _TIME_NAME.search(words) or (_MEASUREMENT_NAME.search(words) and name != "X"):
        return False
    if not _COUNTER_NAME.search(words) and not 0 <= values.min() <= MAX_COUNTER_START:
        return False
    return len(np.unique(values)) >= MIN_UNIQUE_FRACTION * count


def is_entity_name(name: str, require_id_name: bool) -> bool:
    """Return whether `name` is like `customer_id` or, unless `require_id_name`, like `customer`."""
    if _has_id_name(name):
        return True
    return not require_id_name and bool(_ENTITY_NAME.search(split_name_words(name)))


def is_person_name(name: str) -> bool:
    """Return whether `name` is like `surname` or `customer_name`."""
    return bool(_PERSON_NAME.search(split_name_words(name)))


def is_row_label_name(name: str) -> bool:
    """Return whether `name` is just `name`, or is like `customer` or `customer_id`."""
    is_just_name = split_name_words(name) in ("name", "names")
    return is_just_name or is_entity_name(name, require_id_name=False)


def is_attribute_name(name: str) -> bool:
    """Return whether `name` denotes a measurement, a time or a category rather than an entity."""
    words = split_name_words(name)
    is_quantity = _MEASUREMENT_NAME.search(words) or _TIME_NAME.search(words)
    return bool(_CATEGORY_NAME.search(words) or (is_quantity and not _has_id_name(name)))


def _has_id_name(name: str) -> bool:
    words = split_name_words(name)
    return bool(_ID_NAME.search(words)) and not _PERIOD_NUMBER_NAME.search(words)
