"""Represent text as hashed words and character n-grams, weighted by TF-IDF (the hashing trick).

A parameter named `texts` accepts strings or the bags that `to_bags` makes of them.
Model files store coefficients by hash bucket, so the hash functions must never change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy  # imports its submodules lazily
from numpy.typing import NDArray

from tabgrow.data.pii import remove_pii
from tabgrow.data.text.tokens import (
    MAX_TEXT_LENGTH,
    MIN_DOCUMENT_FREQUENCY,
    UNSPACED_SCRIPT_PATTERN,
    find_indices,
    split_words,
    truncate_and_lower,
)
from tabgrow.utils.hashing import mix_bits

HASH_BITS = 24  # a bucket ID has these bits, and one higher bit that is set for words
MAX_NGRAM_LENGTH = 5
NGRAM_PREFIX_LENGTH = 300  # n-grams come only from this many characters at the start of a text
NGRAM_NORM_FRACTION = 0.7  # of the squared norm of a text within that length; words have the rest
TERMS_PER_BLOCK = 2**19
BAG_TYPE = pa.struct({"terms": pa.large_list(pa.int32()), "length": pa.int64(), "key": pa.int64()})


class HashBuckets(NamedTuple):
    """The hash buckets that are used as features, with their inverse document frequencies."""

    ids: NDArray[np.int32]  # in ascending order
    idf: NDArray[np.float32]

    @classmethod
    def from_texts(
        cls, texts: pa.Array, max_buckets: int, min_frequency: int = MIN_DOCUMENT_FREQUENCY
    ) -> HashBuckets:
        """Select the buckets with the highest document frequencies in unique `texts`."""
        occurrences = [_hash_terms(block)[1] for block in iter_blocks(texts)]
        ids, frequencies = np.unique(np.concatenate(occurrences), return_counts=True)
        bucket_count = min(max_buckets, (frequencies >= min_frequency).sum())
        selected = np.sort(np.argsort(-frequencies, kind="stable")[:bucket_count])
        idf = 1 + np.log(len(texts) / frequencies[selected], dtype=np.float32)
        return cls(ids[selected], idf)

    def find_word_indices(self) -> NDArray[np.int32]:
        """Return the indices of word buckets, most frequent first, except those in every text."""
        indices = np.flatnonzero((self.ids >> HASH_BITS > 0) & (self.idf > 1))
        return indices[np.argsort(self.idf[indices], kind="stable")].astype(np.int32)

    def compute_tf_idf(self, texts: pa.Array) -> scipy.sparse.csr_array:
        """Return the matrix (text, bucket), with binary term frequencies and rows of unit norm."""
        text_indices, ids = _hash_terms(texts)
        bucket_indices = find_indices(ids, pa.array(self.ids))
        is_known = bucket_indices >= 0
        text_indices = text_indices[is_known]
        bucket_indices = bucket_indices[is_known]
        is_word = ids[is_known] >> HASH_BITS
        values = self.idf[bucket_indices]

        # Each text's n-grams and its words are two groups, which are normalized separately.
        # The n-grams' part of the norm shrinks with the part of the text that they cover.
        lengths = _get_truncated_lengths(texts).clip(min=NGRAM_PREFIX_LENGTH)
        ngram_fractions = NGRAM_NORM_FRACTION * NGRAM_PREFIX_LENGTH / lengths
        group_fractions = np.column_stack([ngram_fractions, 1 - ngram_fractions]).ravel()
        groups = 2 * text_indices + is_word
        squared_norms = np.bincount(groups, values**2, 2 * len(texts)).clip(min=1)
        values *= np.sqrt(group_fractions / squared_norms)[groups]

        offsets = _compute_offsets(text_indices, len(texts)).astype(np.int32)
        shape = len(texts), len(self.ids)
        return scipy.sparse.csr_array((values, bucket_indices, offsets), shape)


def to_bags(strings: pa.Array, keep_pii: bool = False) -> pa.Array:
    """Return all that a model uses of each string: its terms' bucket IDs, length and key."""
    bags = []
    for block in iter_blocks(strings):
        text_indices, ids = _hash_terms(block if keep_pii else remove_pii(block))
        terms = _to_list_array(text_indices, ids, len(block))
        fields = [terms, pa.array(get_text_lengths(block)), pa.array(compute_text_keys(block))]
        bags.append(pa.StructArray.from_arrays(fields, fields=list(BAG_TYPE)))
    return pa.concat_arrays(bags)


def drop_rare_terms(bags: pa.Array, min_frequency: int = MIN_DOCUMENT_FREQUENCY) -> pa.Array:
    """Remove the terms that occur in fewer than `min_frequency` unique texts.

    Those are uninformative, and may identify a person.
    """
    row_indices, _ = find_unique_bags(bags)
    all_bucket_count = 2 ** (HASH_BITS + 1)
    buckets = HashBuckets.from_texts(bags.take(row_indices), all_bucket_count, min_frequency)
    frequent_ids = pa.array(buckets.ids)
    terms = []
    for block in iter_blocks(bags):
        text_indices, ids = _hash_terms(block)
        is_frequent = np.asarray(pc.is_in(ids, frequent_ids))
        terms.append(_to_list_array(text_indices[is_frequent], ids[is_frequent], len(block)))
    fields = [pa.concat_arrays(terms), bags.field("length"), bags.field("key")]
    return pa.StructArray.from_arrays(fields, fields=list(BAG_TYPE), mask=bags.is_null())


def find_unique_bags(bags: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the first row of each unique bag in key order, and each row's index among those.

    The index of a null row is -1.
    """
    valid_rows = np.flatnonzero(np.asarray(bags.is_valid()))
    keys = np.asarray(pc.struct_field(bags, "key").drop_null())
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    bag_indices = np.full(len(bags), -1)
    bag_indices[valid_rows] = inverse
    return valid_rows[first_indices], bag_indices


def get_text_lengths(texts: pa.Array) -> NDArray[np.int64]:
    """Return the character count of each text before truncation, or zero for null."""
    lengths = pc.struct_field(texts, "length") if texts.type == BAG_TYPE else pc.utf8_length(texts)
    return np.asarray(lengths.fill_null(0), np.int64)


def estimate_term_counts(texts: pa.Array) -> NDArray[np.int64]:
    """Estimate each text's number of n-grams and words, which determines time and memory use."""
    lengths = _get_truncated_lengths(texts)
    ngram_counts = MAX_NGRAM_LENGTH * (lengths.clip(max=NGRAM_PREFIX_LENGTH) + 2)
    word_counts = lengths // 5
    return ngram_counts + word_counts


def iter_blocks(texts: pa.Array) -> Iterator[pa.Array]:
    """Yield at least one slice, each of about `TERMS_PER_BLOCK` terms, to bound memory use."""
    block_indices = estimate_term_counts(texts).cumsum() // TERMS_PER_BLOCK
    starts = [0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist()]
    stops = [*starts[1:], len(texts)]
    return (texts[start:stop] for start, stop in zip(starts, stops, strict=True))


def compute_text_keys(texts: pa.Array) -> NDArray[np.int64]:
    """Return a case-insensitive 32-bit hash of each text."""
    if texts.type == BAG_TYPE:
        return np.asarray(texts.field("key"))
    hashes = [
        _hash_strings(truncate_and_lower(block, MAX_TEXT_LENGTH)) for block in iter_blocks(texts)
    ]
    return (np.concatenate(hashes) >> np.uint64(32)).astype(np.int64)


def _hash_terms(texts: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return the text indices and bucket IDs of all unique (text, bucket) pairs, sorted."""
    if texts.type == BAG_TYPE:
        terms = pc.struct_field(texts, "terms")
        term_counts = np.asarray(pc.list_value_length(terms).fill_null(0))
        return np.repeat(np.arange(len(terms)), term_counts), np.asarray(terms.flatten())
    pairs = np.sort(np.concatenate([_hash_words(texts), *_hash_ngrams(texts)]))
    unique_pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return unique_pairs >> 32, unique_pairs.astype(np.int32)


def _hash_words(strings: pa.Array) -> NDArray[np.int64]:
    """Return a packed pair for each word. Each character of an unspaced script is a word."""
    strings = truncate_and_lower(strings, MAX_TEXT_LENGTH)
    spaced = pc.replace_substring_regex(strings, UNSPACED_SCRIPT_PATTERN, r" \0 ")
    words, text_indices = split_words(spaced)
    return _pack_pairs(text_indices, _hash_strings(words)) | 1 << HASH_BITS


def _hash_ngrams(strings: pa.Array) -> Iterator[NDArray[np.int64]]:
    """Yield the packed pairs of the character n-grams of each length, by a rolling hash."""
    strings = truncate_and_lower(strings, NGRAM_PREFIX_LENGTH)
    # Mask the digits, as those of a counter would leak the row's position.
    strings = pc.replace_substring_regex(strings, r"[1-9]", "0")
    strings = pc.replace_substring_regex(strings, r"\s\s+|[^\S ]", " ")
    space = pa.scalar(" ", strings.type)
    padded = pc.binary_join_element_wise(space, strings, space, pa.scalar("", strings.type))
    code_points, text_indices = _to_code_points(padded)
    hashes = np.zeros_like(code_points)
    for offset in range(MAX_NGRAM_LENGTH):
        last_characters = code_points[offset:]
        hashes = mix_bits(hashes[: len(last_characters)] + last_characters)
        is_within_text = text_indices[: len(hashes)] == text_indices[offset:]
        yield _pack_pairs(text_indices[offset:], hashes)[is_within_text]


def _hash_strings(strings: pa.Array) -> NDArray[np.uint64]:
    """Hash each string as the sum of the hashes of its (character, position) pairs."""
    code_points, string_indices = _to_code_points(strings)
    offsets = _compute_offsets(string_indices, len(strings))
    positions = np.arange(len(code_points)) - offsets[string_indices]
    hashes = np.zeros(len(strings), np.uint64)
    np.add.at(hashes, string_indices, mix_bits(mix_bits(code_points) + positions.astype(np.uint64)))
    return hashes


def _pack_pairs(text_indices: NDArray[np.int64], hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Pack each text index into the upper 32 bits, and its hash's bucket ID into the lower 32."""
    return text_indices << 32 | (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)


def _to_code_points(strings: pa.Array) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Return the code points of all strings, and the index of each code point's string."""
    code_points = np.frombuffer("".join(strings.to_pylist()).encode("utf-32-le"), "<u4")
    string_indices = np.repeat(np.arange(len(strings)), np.asarray(pc.utf8_length(strings)))
    return code_points.astype(np.uint64), string_indices


def _to_list_array(
    text_indices: NDArray[np.int64], ids: NDArray[np.int32], text_count: int
) -> pa.Array:
    return pa.LargeListArray.from_arrays(_compute_offsets(text_indices, text_count), ids)


def _compute_offsets(text_indices: NDArray[np.int64], text_count: int) -> NDArray[np.int64]:
    """Return where each text starts in the sorted `text_indices`, and where the last one ends."""
    return np.searchsorted(text_indices, np.arange(text_count + 1))


def _get_truncated_lengths(texts: pa.Array) -> NDArray[np.int64]:
    return get_text_lengths(texts).clip(max=MAX_TEXT_LENGTH)
