"""Columns of free text. Their first feature is the logarithm of the length."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from tabgrow.data.column_types.base import Column, Role, UnscaledFeatures, encode_unique_values
from tabgrow.data.parsing.strings import nullify_missing_tokens
from tabgrow.data.pii import may_contain_pii
from tabgrow.data.text.encoder import TextEncoder
from tabgrow.data.text.ngrams import BAG_TYPE, HashBuckets, get_text_lengths, to_bags
from tabgrow.data.text.tokens import encode_word_indicators


@dataclass(kw_only=True)
class TextColumn(Column):
    """Text that is stored as bags of hashed terms. It can be encoded once `encoder` is fitted."""

    value_type: ClassVar[Role] = "text"
    storage_type: ClassVar[pa.DataType] = BAG_TYPE

    encoder: TextEncoder | None = None
    salt: str = ""  # of the hashes of whole texts, by which rows are compared
    redacts_pii: bool = False  # whether PII is removed before the terms are hashed

    @property
    def feature_count(self) -> int:
        return self.encoder.n_features if self.encoder else 1

    @property
    def description(self) -> str:
        term_count = len(self.encoder.buckets.ids) if self.encoder else 0
        return f"{term_count:,} hashed words and n-grams"

    @property
    def text_encoder(self) -> TextEncoder | None:
        return self.encoder

    def remove_text_features(self) -> Self:
        return replace(self, encoder=None)

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        return encode_unique_values(nullify_missing_tokens(text), self._encode_unique)

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return _encode_bags(values, self._get_encoder().transform, self.feature_count)

    def _get_encoder(self) -> TextEncoder:
        assert self.encoder is not None, f"Column {self.name!r} has no fitted encoder."
        return self.encoder

    def _encode_unique(self, strings: pa.Array) -> UnscaledFeatures:
        needs_redaction = self.redacts_pii and may_contain_pii(strings)
        return self._get_encoder().transform(to_bags(strings) if needs_redaction else strings)


@dataclass(kw_only=True)
class VocabularyTextColumn(Column):
    """Text in a model from tabgrow 0.1.0: its length, and an indicator for each common word."""

    value_type: ClassVar[Role] = "text"
    storage_type: ClassVar[pa.DataType] = BAG_TYPE

    vocabulary: list[str] = field(default_factory=list)

    @property
    def feature_count(self) -> int:
        return 1 + len(self.vocabulary)

    @property
    def description(self) -> str:
        return f"its length and {len(self.vocabulary)} words"

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        return encode_word_indicators(nullify_missing_tokens(text), self.vocabulary)

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return _encode_bags(values, self._encode_words, self.feature_count)

    def _encode_words(self, bags: pa.Array) -> UnscaledFeatures:
        words = pa.array(self.vocabulary, pa.large_string())
        term_lists = to_bags(words, keep_pii=True).field("terms").to_pylist()
        # The bucket of a word comes after those of its n-grams.
        bucket_ids, indices = np.unique([terms[-1] for terms in term_lists], return_inverse=True)
        buckets = HashBuckets(bucket_ids.astype(np.int32), np.ones(len(bucket_ids), np.float32))
        has_word = buckets.compute_tf_idf(bags).toarray()[:, indices] > 0
        return np.column_stack([np.log1p(get_text_lengths(bags)), has_word])


def _encode_bags(
    bags: pa.Array, encode: Callable[[pa.Array], UnscaledFeatures], feature_count: int
) -> UnscaledFeatures:
    """Call `encode` on the non-null `bags`. The other rows are NaN."""
    features = np.full((len(bags), feature_count), np.nan, np.float32)
    features[np.asarray(bags.is_valid())] = encode(bags.drop_null())
    return features
