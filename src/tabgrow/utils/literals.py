"""Validate the `Literal` fields of a dataclass."""

from dataclasses import fields
from typing import Any, Literal, get_args, get_origin


def check_literal_fields(instance: Any) -> None:
    for field in fields(instance):
        value = getattr(instance, field.name)
        choices = get_args(field.type)
        if get_origin(field.type) is Literal and value not in choices:
            raise ValueError(f"{field.name} must be one of {list(choices)}, not {value!r}.")
