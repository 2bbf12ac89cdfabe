"""Columns as the JSON objects that model files store."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from tabgrow.data.column_types.base import Column
from tabgrow.data.column_types.categorical import CategoryColumn, HashedCategoryColumn
from tabgrow.data.column_types.continuous import DateColumn, NumberColumn
from tabgrow.data.column_types.metadata import DeclaredColumn, IdColumn, IgnoredColumn
from tabgrow.data.column_types.text import TextColumn, VocabularyTextColumn
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.text.encoder import TextEncoder

_COMMON_FIELDS = "name user_specified"
_CONTINUOUS_FIELDS = "missing_tokens is_time coerce_invalid accept_unknown knots"

# The type tag and the stored fields of each class. A field that has its default value is omitted,
# so the tags, the field names and the defaults are all part of the file format.
_LAYOUTS: dict[type[Column], tuple[str, str]] = {
    NumberColumn: (
        "number",
        f"{_CONTINUOUS_FIELDS} decimal_separator is_binary unit accept_unitless currency offset",
    ),
    DateColumn: ("date", f"{_CONTINUOUS_FIELDS} date_order parts has_time_zone century_start"),
    CategoryColumn: (
        "category",
        "categories is_ordered missing_is_na encoder raw_values accept_unknown",
    ),
    HashedCategoryColumn: ("hashed_category", "categories salt is_group"),
    TextColumn: ("text", "encoder salt redacts_pii"),
    VocabularyTextColumn: ("vocabulary_text", "vocabulary"),
    IdColumn: ("id", "salt"),
    IgnoredColumn: ("ignored", "reason"),
    DeclaredColumn: ("declared", "declared_role"),
}
_CLASSES_BY_TAG = {tag: column_class for column_class, (tag, _) in _LAYOUTS.items()}
# The fields whose values are objects with their own `to_json`.
_NESTED_READERS: dict[str, Callable[[Any], Any]] = {
    "encoder": TextEncoder.from_json,
    "reason": ExclusionReason.from_json,
}


def serialize_column(column: Column) -> dict[str, Any]:
    """Return the type tag and the non-default fields, which keeps a wide table's file small."""
    column_class: Any = type(column)
    stored: dict[str, Any] = {"type": _LAYOUTS[column_class][0]}
    for name, default in _get_stored_defaults(column_class).items():
        if (value := getattr(column, name)) != default:
            stored[name] = value.to_json() if name in _NESTED_READERS else value
    return stored


def deserialize_column(stored: dict[str, Any]) -> Column:
    arguments = {
        name: _NESTED_READERS[name](value) if name in _NESTED_READERS else value
        for name, value in stored.items()
        if name != "type"
    }
    return _CLASSES_BY_TAG[stored["type"]](**arguments)


@cache
def _get_stored_defaults(column_class: type[Column]) -> dict[str, Any]:
    """Return the default of each stored field, or `MISSING` if the field is required."""
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(column_class)
    }
    names = f"{_COMMON_FIELDS} {_LAYOUTS[column_class][1]}".split()
    return {name: defaults[name] for name in names}
