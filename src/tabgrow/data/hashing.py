"""Salted hashes of identifiers, so that a model file does not hold them as plain text.

A hash has 32 hexadecimal digits. The first half is of the normalized value, without case or leading
zeros, and the second half is of the exact value. Equal hashes therefore mean equal values.

Model files fix this scheme. Columns from file format 2 have no salt, and only a normalized hash of
12 digits.
"""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

NORMALIZED_LENGTH = 16
UNSEEN_CODE = -2.0


def generate_salt() -> str:
    return secrets.token_hex(16)


def hash_values(values: pa.Array, salt: str) -> pa.Array:
    """Return the hash of each string, and null for null."""
    encoded = values.dictionary_encode()
    # A missing value makes pandas write the integer 7 as 7.0.
    exact = pc.replace_substring_regex(encoded.dictionary, r"^(\d+)\.0$", r"\1")
    normalized = pc.replace_substring_regex(pc.utf8_lower(exact), r"^0*(\d+)$", r"\1")
    if salt:
        hashes = _compute_salted_hashes(exact, normalized, salt)
    else:
        texts = normalized.to_pylist()
        hashes = pa.array([hashlib.blake2b(t.encode(), digest_size=6).hexdigest() for t in texts])
    return hashes.cast(pa.large_string()).take(encoded.indices)


def get_normalized_hashes(hashes: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(hashes, 0, NORMALIZED_LENGTH)


class HashIndex:
    """Finds the code of a hash: its index among the hashes of the training rows.

    Case and leading zeros are ignored, unless they distinguish two of those hashes.
    """

    def __init__(self, known_hashes: Sequence[str]) -> None:
        self._codes = {known[:NORMALIZED_LENGTH]: code for code, known in enumerate(known_hashes)}
        self._key_length: int | None = NORMALIZED_LENGTH
        if len(self._codes) < len(known_hashes):
            self._codes = {known: code for code, known in enumerate(known_hashes)}
            self._key_length = None

    def find_codes(self, hashes: pa.Array) -> NDArray[np.float64]:
        """Return the code of each hash, or `UNSEEN_CODE`. There must be no nulls."""
        keys = (value[: self._key_length] for value in hashes.to_pylist())
        return np.fromiter((self._codes.get(key, UNSEEN_CODE) for key in keys), float, len(hashes))


def _compute_salted_hashes(exact: pa.Array, normalized: pa.Array, salt: str) -> pa.Array:
    exact_digests = _compute_digests(exact, salt)
    # Most values equal their normalized form, and need not be hashed twice.
    is_different = pc.not_equal(exact, normalized)
    replacements = _compute_digests(normalized.filter(is_different), salt)
    normalized_digests = pc.replace_with_mask(exact_digests, is_different, replacements)
    prefixes = get_normalized_hashes(normalized_digests)
    suffixes = pc.utf8_slice_codeunits(exact_digests, NORMALIZED_LENGTH)
    return pc.binary_join_element_wise(prefixes, suffixes, "")


def _compute_digests(strings: pa.Array, salt: str) -> pa.Array:
    salt_bytes = bytes.fromhex(salt)
    digests = [
        hashlib.blake2b(text.encode(), digest_size=16, salt=salt_bytes).hexdigest()
        for text in strings.to_pylist()
    ]
    return pa.array(digests, pa.string())
