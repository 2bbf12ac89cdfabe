"""Declare the stored form of an object once, for both writing and reading.

The stored form is a tree of JSON values and arrays. This module must not import PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

type Tree = dict[str, Any]
TYPE_KEY = "type"


class Codec(Protocol):
    def encode(self, value: Any, /) -> Any:
        """Return the stored form of `value`."""

    def decode(self, stored: Any, /) -> Any:
        """Return the value that `encode` was given."""


class Custom:
    """A codec made of two functions."""

    def __init__(self, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        self.encode = encode
        self.decode = decode


class Plain:
    """A value that is stored as it is, after a check of its type."""

    def __init__(self, *types: type) -> None:
        self.types = types

    def encode(self, value: Any) -> Any:
        if not isinstance(value, self.types):
            raise TypeError(f"expected {self.types[0].__name__}, but got {type(value).__name__}")
        return value

    decode = encode


class Nullable(NamedTuple):
    codec: Codec

    def encode(self, value: Any) -> Any:
        return None if value is None else self.codec.encode(value)

    def decode(self, stored: Any) -> Any:
        return None if stored is None else self.codec.decode(stored)


class ListOf(NamedTuple):
    codec: Codec

    def encode(self, values: Sequence[Any]) -> list[Any]:
        return [self.codec.encode(value) for value in values]

    def decode(self, stored: Sequence[Any]) -> list[Any]:
        return [self.codec.decode(item) for item in stored]


class DictOf(NamedTuple):
    codec: Codec

    def encode(self, values: Mapping[str, Any]) -> Tree:
        return {key: self.codec.encode(value) for key, value in values.items()}

    def decode(self, stored: Tree) -> dict[str, Any]:
        return {key: self.codec.decode(item) for key, item in stored.items()}


class StoredAs(NamedTuple):
    """A field of a `Record` whose key in the file differs from its attribute name."""

    key: str
    codec: Codec


class Record:
    """An object with named fields, each an attribute and a keyword parameter of `constructor`."""

    def __init__(self, constructor: Callable[..., Any], /, **fields: Codec | StoredAs) -> None:
        self.constructor = constructor
        self.fields = {
            name: field if isinstance(field, StoredAs) else StoredAs(name, field)
            for name, field in fields.items()
        }

    def encode(self, value: Any) -> Tree:
        fields = self.fields.items()
        return {key: codec.encode(getattr(value, name)) for name, (key, codec) in fields}

    def decode(self, stored: Tree) -> Any:
        fields = self.fields.items()
        return self.constructor(
            **{name: codec.decode(stored[key]) for name, (key, codec) in fields}
        )


class TaggedUnion:
    """One of several types, identified in the file by a tag under `TYPE_KEY`.

    Types are registered after construction, so that their codecs can contain the union itself.
    """

    def __init__(self) -> None:
        self.tags: dict[type, str] = {}
        self.codecs: dict[str, Codec] = {}

    def register_type(self, tag: str, value_type: type, codec: Codec) -> None:
        self.tags[value_type] = tag
        self.codecs[tag] = codec

    def encode(self, value: Any) -> Tree:
        tag = self.tags[type(value)]
        return {TYPE_KEY: tag} | self.codecs[tag].encode(value)

    def decode(self, stored: Tree) -> Any:
        if (tag := stored[TYPE_KEY]) not in self.codecs:
            raise ValueError(f"the type {tag!r} is not one of {list(self.codecs)}")
        return self.codecs[tag].decode(stored)


INTEGER = Plain(int)
FLOAT = Plain(float, int)
STRING = Plain(str)
BOOLEAN = Plain(bool)
