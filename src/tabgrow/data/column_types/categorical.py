"""Columns whose first feature is the index of a value in a list of categories."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.categories import match_categories, repair_encoding
from tabgrow.data.column_types.base import (
    Column,
    Role,
    UnscaledFeatures,
    encode_unique_values,
    warn_of_invalid_values,
)
from tabgrow.data.hashing import UNSEEN_CODE, HashIndex, hash_values
from tabgrow.data.parsing.strings import nullify_missing_tokens
from tabgrow.data.text.encoder import TextEncoder

UNKNOWN_CATEGORY_CODE = -1.0


@dataclass(kw_only=True)
class CategoricalColumn(Column):
    value_type: ClassVar[Role] = "category"

    categories: list[str] = field(default_factory=list)  # strings, or their hashes


@dataclass(kw_only=True)
class CategoryColumn(CategoricalColumn):
    """A categorical column that stores its categories as strings."""

    is_ordered: bool = False  # whether the codes 0, 1, 2 and so on are ranks
    # The training data had the category "NA" and no missing value. pandas reads "NA" as missing.
    missing_is_na: bool = False
    encoder: TextEncoder | None = None  # adds text features after the code
    # The unique training strings, before normalization, that are not in `categories`. Each is
    # encoded as a category or as a missing value.
    raw_values: list[str] = field(default_factory=list)
    # Set by distillation when it removes valid categories. An unknown string may be one of those,
    # so it causes no warning, and an ambiguous string causes no error.
    accept_unknown: bool = False

    @property
    def feature_count(self) -> int:
        return 1 + self.encoder.n_features if self.encoder else 1

    @property
    def description(self) -> str:
        noun = "ordered levels" if self.is_ordered else "levels"
        suffix = ", also read as text" if self.encoder else ""
        return f"{len(self.categories):,} {noun}{suffix}"

    @property
    def text_encoder(self) -> TextEncoder | None:
        return self.encoder

    @property
    def ordered_categories(self) -> list[str] | None:
        return self.categories if self.is_ordered else None

    def remove_text_features(self) -> Self:
        return replace(self, encoder=None)

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        text = nullify_missing_tokens(repair_encoding(text, self.categories), self.categories)
        if self.missing_is_na:
            text = text.fill_null("NA")
        return encode_unique_values(text, self._encode_unique)

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return self.encode_strings(values)

    def _encode_unique(self, strings: pa.Array) -> UnscaledFeatures:
        codes = np.array(self._find_codes(strings.to_pylist()), float)
        if self.is_ordered:  # an unknown category has no rank, so it is missing
            if not self.accept_unknown:
                warn_of_invalid_values(self.name, "ordered levels", strings.filter(np.isnan(codes)))
            return codes[:, None]
        codes = np.nan_to_num(codes, nan=UNKNOWN_CATEGORY_CODE)
        if self.encoder is None:
            return codes[:, None]
        return np.column_stack(
            [codes, self.encoder.transform(self._normalize_strings(strings, codes))]
        )

    def _find_codes(self, values: list[str]) -> list[int | None]:
        """With `accept_unknown`, bisect `values` to map only the ambiguous ones to None."""
        try:
            return match_categories(self.name, values, self.categories)
        except ValueError:
            if not self.accept_unknown:
                raise
        if not (middle := len(values) // 2):
            return [None]
        return self._find_codes(values[:middle]) + self._find_codes(values[middle:])

    def _normalize_strings(self, strings: pa.Array, codes: NDArray[np.float64]) -> pa.Array:
        """Replace each string that matches a category with that category as it was fitted."""
        pairs = zip(codes.astype(int), strings.to_pylist(), strict=True)
        normalized = [self.categories[code] if code >= 0 else string for code, string in pairs]
        return pa.array(normalized, strings.type)


@dataclass(kw_only=True)
class HashedCategoryColumn(CategoricalColumn):
    """A group column, or an inferred ID whose values repeat. `categories` are hashes."""

    is_hashed: ClassVar[bool] = True
    feature_count: ClassVar[int] = 1

    salt: str = ""  # empty for a group column from file format 2
    is_group: bool = False  # whether it has the role "group"

    @property
    def role(self) -> Role:
        return "group" if self.is_group else self.value_type

    @property
    def description(self) -> str:
        noun = "entities, stored as hashes" if self.is_group else "levels"
        return f"{len(self.categories):,} {noun}"

    def remove_group_or_time_role(self) -> Self:
        return replace(self, is_group=False)

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        return encode_unique_values(
            nullify_missing_tokens(text),
            lambda strings: self._hash_index.find_codes(hash_values(strings, self.salt))[:, None],
        )

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return encode_unique_values(values, self._encode_hashes)

    @cached_property
    def _hash_index(self) -> HashIndex:
        return HashIndex(self.categories)

    def _encode_hashes(self, hashes: pa.Array) -> UnscaledFeatures:
        """Validation must distinguish unseen groups, so each gets its own negative code."""
        codes = self._hash_index.find_codes(hashes)
        return np.where(codes == UNSEEN_CODE, UNSEEN_CODE - np.arange(len(codes)), codes)[:, None]
