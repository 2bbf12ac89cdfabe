"""Convert the columns of formats 1 and 2, and of compact format 1, to tagged column types.

Those formats stored every column as one record with a "role", and omitted the fields that had
their default value. This module must not import PyTorch.
"""

import re
from ast import literal_eval
from typing import Any

from tabgrow.data.parsing.units import ANY_UNIT

type Json = dict[str, Any]

# The fields of each type, as {old name: new name}. Fields of other types are discarded.
_CONTINUOUS_FIELDS = {"words": "missing_tokens", "forgiving": "coerce_invalid", "knots": "knots"}
_FIELD_NAMES = {
    "number": _CONTINUOUS_FIELDS
    | {
        "spelling": "decimal_separator",
        "binary": "is_binary",
        "unit": "unit",
        "bare": "accept_unitless",
        "currency": "currency",
        "offset": "offset",
    },
    "date": _CONTINUOUS_FIELDS
    | {
        "spelling": "date_order",
        "parts": "parts",
        "zoned": "has_time_zone",
        "first_year": "century_start",
    },
    "category": {
        "words": "categories",
        "ordered": "is_ordered",
        "gaps_are_na": "missing_is_na",
        "encoder": "encoder",
    },
    "hashed_category": {"words": "categories"},
    "text": {"encoder": "encoder"},
    "vocabulary_text": {"words": "vocabulary"},
    "ignored": {},
}
# The old formats stored the displayed text of a reason.
_REASON_CODES = {
    "empty": "empty",
    "constant": "constant",
    "by request": "user_request",
    "an ID or a name": "identifier",
    "personal data": "pii",
    "it gives the target away": "target_leakage",
    "it names entities": "group_identifier",
    "too little evidence": "weak_evidence",
    "in too few labelled rows": "too_few_labels",
    "absent from an update": "absent",
}


def migrate_schema(old: Json) -> Json:
    return old | {"columns": [migrate_column(column) for column in old["columns"]]}


def migrate_column(old: Json) -> Json:
    """Return the JSON that `deserialize_column` reads as the same column."""
    tag = _get_type_tag(old)
    new = {"type": tag, "name": old["name"], "user_specified": old.get("chosen", False)}
    new |= {name: old[old_name] for old_name, name in _FIELD_NAMES[tag].items() if old_name in old}
    if old.get("axis"):
        new["is_group" if old["axis"] == "group" else "is_time"] = True
    if tag == "number":
        new.setdefault("unit", ANY_UNIT)  # the old default, because 0.1.0 recorded no units
    elif tag == "ignored":
        new["reason"] = _migrate_reason(old["reason"])
    return new


def _get_type_tag(old: Json) -> str:
    role: str = old.get("role", "number")
    if old.get("axis") == "group":
        return "hashed_category"
    return "vocabulary_text" if role == "text" and "encoder" not in old else role


def _migrate_reason(text: str) -> Json:
    if match := re.fullmatch("a copy of (.+)", text):  # the name is quoted as by `repr`
        return {"code": "duplicate", "original_column": literal_eval(match[1])}
    return {"code": _REASON_CODES[text]}
