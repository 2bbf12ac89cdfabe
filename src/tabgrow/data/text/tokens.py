"""Split text into words, and detect whether a column's values are natural language."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.parsing.strings import matches_pattern, to_float_array

MIN_DOCUMENT_FREQUENCY = 3  # a rarer term is uninformative, and may identify a person
MAX_TEXT_LENGTH = 5000  # in characters; longer texts are truncated
MAX_SAMPLE_SIZE = 1000
TEXTS_PER_BLOCK = 10_000
# A character of a script that is written without spaces.
UNSPACED_SCRIPT_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


def estimate_mean_word_count(texts: pa.Array) -> float:
    """Return the mean word count of unique, sorted `texts`.

    Three characters of an unspaced script count as one word.
    """
    word_start_pattern = rf"\s\pL|{UNSPACED_SCRIPT_PATTERN}{{3}}"
    counts = pc.count_substring_regex(_sample_evenly(texts), word_start_pattern)
    return float(pc.mean(counts).as_py() or 0) + 1


def is_natural_language(texts: pa.Array) -> bool:
    """Return whether unique, sorted `texts` consist of words.

    Codes such as `INV-0042` do not, nor do texts that differ only in a number, such as `Person 1`.
    """
    sample = _sample_evenly(texts)
    has_word = matches_pattern(sample, rf"[\pL\pM]{{3}}|{UNSPACED_SCRIPT_PATTERN}")
    is_code = matches_pattern(sample, r"^[!-~]*\d[!-~]*$")
    template_count = len(pc.replace_substring_regex(sample, r"\d", "").unique())
    return bool((has_word & ~is_code).mean() >= 0.5 and template_count > 1)


def encode_word_indicators(texts: pa.Array, vocabulary: list[str]) -> NDArray[np.float32]:
    """Return the log length and word indicators (text, 1 + word), with NaN for null.

    Models fitted by version 0.1.0 use these features.
    """
    features = np.zeros((len(texts), 1 + len(vocabulary)), np.float32)
    features[:, 0] = np.log1p(to_float_array(pc.utf8_length(texts)))
    for start in range(0, len(texts), TEXTS_PER_BLOCK):
        words, text_indices = split_words(texts[start : start + TEXTS_PER_BLOCK])
        word_indices = find_indices(words, pa.array(vocabulary, words.type))
        is_known = word_indices >= 0
        features[start + text_indices[is_known], 1 + word_indices[is_known]] = 1
    features[np.isnan(features[:, 0])] = np.nan
    return features


def split_words(texts: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the lower-case words of all texts, and the index of each word's text."""
    texts = truncate_and_lower(texts, MAX_TEXT_LENGTH)
    texts = pc.replace_substring_regex(texts, r"[^\pL\pM\pN\s]+", " ")
    word_lists = pc.utf8_split_whitespace(texts)
    words = pc.list_flatten(word_lists)
    is_nonempty = np.asarray(pc.not_equal(words, ""))
    return words.filter(is_nonempty), np.asarray(pc.list_parent_indices(word_lists))[is_nonempty]


def truncate_and_lower(texts: pa.Array, max_length: int) -> pa.Array:
    return pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, max_length))


def find_indices(values: pa.Array | NDArray[np.int32], value_set: pa.Array) -> NDArray[np.int32]:
    """Return the index of each value in `value_set`, or -1 if it is absent."""
    return np.asarray(pc.index_in(values, value_set).fill_null(-1))


def _sample_evenly(texts: pa.Array) -> pa.Array:
    """Return evenly spaced `texts`. If they are sorted, row order cannot affect the sample."""
    return texts[:: len(texts) // MAX_SAMPLE_SIZE + 1]
