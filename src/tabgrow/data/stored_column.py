"""One column of the training data, and conversions between its storage types."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.column_types import (
    CategoryColumn,
    Column,
    ContinuousColumn,
    HashedCategoryColumn,
    IdColumn,
    IgnoredColumn,
    TextColumn,
)
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.frame import to_strings
from tabgrow.data.hashing import generate_salt, hash_values
from tabgrow.data.parsing.strings import normalize_strings, nullify_missing_tokens
from tabgrow.data.pii import contains_pii
from tabgrow.data.text.ngrams import to_bags

STRING = pa.large_string()
REDACTED = "\ue000"  # replaces a category that contains PII

type Rows = NDArray[np.int64] | NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """The values of one column, and the specification by which later values are parsed.

    | `spec`         | `values`                | `raw`                                          |
    | -------------- | ----------------------- | ---------------------------------------------- |
    | number or date | float64                 | the strings that `values` cannot reproduce     |
    | category       | normalized strings      | the original strings, where they differ        |
    | hashed         | salted hashes           | None                                           |
    | text           | bags of hashed terms    | salted hashes of the whole texts               |

    Everything that a model knows of a row comes from these two arrays, so deleting the row
    deletes all of it.
    """

    spec: Column
    values: pa.Array | None = None  # None: the column is not stored, and `exclusion` says why
    raw: pa.Array | None = None
    stage: int = 0  # 0 for the base model, and n for the nth growth stage
    exclusion: ExclusionReason | None = None  # why no model may use the column
    is_numeric_source: bool = False  # hashed from numbers, which have no leading zeros
    is_approximate: bool = False  # recovered from the float32 features of an older model file

    @classmethod
    def from_exclusion(cls, name: str, reason: ExclusionReason) -> StoredColumn:
        return cls(IgnoredColumn(name, reason), exclusion=reason)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_usable(self) -> bool:
        return self.values is not None and not self.exclusion

    @property
    def is_declared_id(self) -> bool:
        return self.spec.role == "id" and self.spec.user_specified and self.values is not None

    @property
    def has_strings(self) -> bool:
        return self.values is not None and isinstance(self.spec, CategoryColumn)

    def get_values(self) -> pa.Array:
        assert self.values is not None, f"Column {self.name!r} is not stored."
        return self.values

    def get_raw(self) -> pa.Array:
        return pa.nulls(len(self.get_values()), STRING) if self.raw is None else self.raw

    def take(self, indices: pa.Array) -> StoredColumn:
        """Return these rows. A null index gives a missing value."""
        if self.values is None:
            return self
        raw = None if self.raw is None else self.raw.take(indices)
        return replace(self, values=self.values.take(indices), raw=raw)

    def to_text(self) -> pa.Array:
        """Return the strings that give this column of numbers or categories if they are parsed."""
        return pc.coalesce(self.get_raw(), to_strings(self.get_values()))

    def to_hashed(self, spec: IdColumn | HashedCategoryColumn) -> StoredColumn:
        """Return the column as hashes, under `spec` with this column's salt or a new one."""
        if isinstance(self.spec, IdColumn | HashedCategoryColumn):
            return replace(self, spec=replace(spec, salt=self.spec.salt))
        spec = replace(spec, salt=generate_salt())
        text = self.get_values() if self.has_strings else nullify_missing_tokens(self.to_text())
        text = pc.if_else(pc.equal(text, REDACTED), None, text)
        return replace(
            self,
            spec=spec,
            values=hash_values(text, spec.salt),
            raw=None,
            is_numeric_source=not self.has_strings,
        )

    def to_bags(self, spec: TextColumn) -> StoredColumn:
        """Return this column of strings as text under `spec`."""
        text = self.get_values()
        spec = replace(spec, salt=generate_salt())
        return replace(
            self, spec=spec, values=make_bags(text, spec), raw=hash_values(text, spec.salt)
        )

    def resolve_missing_tokens(self, categories: Sequence[str]) -> StoredColumn:
        """Return these strings with tokens such as `NA` missing, except for `categories`."""
        text = self.to_text()
        # A value that was matched to a known category stays that category.
        values = nullify_missing_tokens(pc.coalesce(self.values, text), categories)
        return self.replace_strings(values, text)

    def replace_strings(self, values: pa.Array, text: pa.Array) -> StoredColumn:
        """Return the column with the normalized `values` of the original strings `text`."""
        is_changed = pc.not_equal(text, values.fill_null(""))
        return replace(self, values=values, raw=select_raw(text, is_changed))

    def prune_spec(self) -> StoredColumn:
        """Return the column without the categories and tokens in `spec` that no row has.

        The categories of an ordered type belong to the type, and are not removed.
        """
        spec = self.spec
        if isinstance(spec, ContinuousColumn) and spec.missing_tokens:
            present = set(normalize_strings(self.get_raw().drop_null()).unique().to_pylist())
            tokens = [token for token in spec.missing_tokens if token in present]
            return replace(self, spec=replace(spec, missing_tokens=tokens))
        if isinstance(spec, HashedCategoryColumn):  # only an older model file lists hashes here
            return replace(self, spec=replace(spec, categories=[]))
        if isinstance(spec, CategoryColumn) and spec.categories and not spec.is_ordered:
            present = set(self.get_values().unique().to_pylist())
            categories = [category for category in spec.categories if category in present]
            return replace(self, spec=replace(spec, categories=categories))
        return self

    def redact_pii(self) -> StoredColumn:
        """Return the column without the categories that are PII, unless its role is the user's."""
        if not self.has_strings or self.spec.user_specified:
            return self
        encoded = self.get_values().dictionary_encode()
        is_pii = contains_pii(encoded.dictionary)
        if not is_pii.any():
            return self
        mask = pa.array(is_pii).take(encoded.indices).fill_null(False)
        return replace(
            self,
            values=pc.if_else(mask, pa.scalar(REDACTED, STRING), self.values),
            raw=None if self.raw is None else pc.if_else(mask, None, self.raw),
        )


def make_bags(text: pa.Array, spec: TextColumn) -> pa.Array:
    encoded = text.dictionary_encode()
    return to_bags(encoded.dictionary, keep_pii=not spec.redacts_pii).take(encoded.indices)


def select_raw(text: pa.Array, mask: pa.Array) -> pa.Array | None:
    """Return `text` where `mask` is true and null elsewhere, or None if that is all null."""
    raw = pc.if_else(mask.fill_null(False), text, None)
    return None if raw.null_count == len(raw) else raw
