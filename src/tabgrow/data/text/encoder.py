"""Encode text as features: its length, word indicators, LSA components and label scores."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy  # imports its submodules lazily
from numpy.typing import NDArray

from tabgrow.data.pii import remove_pii
from tabgrow.data.text.ngrams import (
    BAG_TYPE,
    HashBuckets,
    compute_text_keys,
    estimate_term_counts,
    find_unique_bags,
    get_text_lengths,
    iter_blocks,
)
from tabgrow.data.text.scores import (
    N_FOLDS,
    AggregatedLabels,
    TextScorer,
    count_scores,
    is_predictive,
)
from tabgrow.data.text.tokens import find_indices

MIN_WORDS = 16
MAX_WORDS = 192
MAX_INDICATOR_ELEMENTS = 2**24  # rows times words, so that a long table gets fewer words
MIN_WORD_COVERAGE = 0.5  # the fraction of texts that share a word, for a signal without labels
N_COMPONENTS = 16
SUBSPACE_ITERATIONS = 4
MAX_BUCKETS = 2**17
MAX_COEFFICIENTS = 2**22
MAX_TERMS = 2**24  # in the sample of training texts
MAX_PRODUCTS = 2**29  # those terms, times folds and scores


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """The fitted features of one text column. It accepts strings or their bags (see `to_bags`)."""

    buckets: HashBuckets
    word_indices: NDArray[np.int32]  # the buckets that get an indicator feature
    components: NDArray[np.float32]  # (bucket, component)
    scorer: TextScorer | None  # None if it was fitted without labels

    @classmethod
    def fit(
        cls,
        texts: pa.Array,
        weight: NDArray[np.float64],
        y: NDArray[Any] | None,
        require_signal: bool = False,
        max_buckets: int = MAX_BUCKETS,
    ) -> TextEncoder | None:
        """Fit an encoder to a column, which may have nulls.

        With `require_signal`, return None if the texts do not predict `y` or, if `y` is None, if
        they share few words.
        """
        n_regressions = 1 if y is None else N_FOLDS * count_scores(y)
        max_terms = min(MAX_TERMS, MAX_PRODUCTS // n_regressions)
        sample, keys, text_indices = _sample_unique_texts(texts, max_terms)
        if texts.type != BAG_TYPE:
            sample = remove_pii(sample)
        max_buckets = min(max_buckets, MAX_COEFFICIENTS // (n_regressions + N_COMPONENTS))
        buckets = HashBuckets.from_texts(sample, max_buckets)
        tf_idf = scipy.sparse.vstack([*map(buckets.compute_tf_idf, iter_blocks(sample))], "csr")
        word_indices = buckets.find_word_indices()

        scorer = None
        if y is not None:
            labels = AggregatedLabels.from_rows(text_indices, y, weight, len(sample))
            coefficients, bloom_filter = TextScorer.fit(tf_idf, keys, labels)
            scorer = TextScorer(_round_to_float16(coefficients), bloom_filter)
            if require_signal and not is_predictive(scorer.predict(tf_idf, keys), labels):
                return None
        elif require_signal and (tf_idf[:, word_indices].sum(1) > 0).mean() < MIN_WORD_COVERAGE:
            return None

        word_count = max(MIN_WORDS, min(MAX_WORDS, MAX_INDICATOR_ELEMENTS // len(texts)))
        components = _round_to_float16(_fit_components(tf_idf))
        return cls(buckets, word_indices[:word_count], components, scorer)

    @property
    def n_features(self) -> int:
        n_scores = self.scorer.coefficients.shape[2] if self.scorer else 0
        return int(1 + len(self.word_indices) + self.components.shape[1] + n_scores)

    def transform(self, texts: pa.Array) -> NDArray[np.float32]:
        """Return the features (text, feature) of `texts`, which must have no nulls."""
        return np.vstack([self._transform_block(block) for block in iter_blocks(texts)])

    def _transform_block(self, texts: pa.Array) -> NDArray[np.float32]:
        tf_idf = self.buckets.compute_tf_idf(texts)
        log_lengths = np.log1p(get_text_lengths(texts).astype(float), dtype=np.float32)
        has_word = tf_idf[:, self.word_indices].toarray() > 0
        features = [log_lengths, has_word, tf_idf @ self.components]
        if self.scorer:
            features.append(self.scorer.predict(tf_idf, compute_text_keys(texts)))
        return np.column_stack(features)

    def average_folds(self) -> TextEncoder:
        """Return an encoder that scores every text as unseen, and so has no training keys."""
        if self.scorer is None:
            return self
        coefficients = _round_to_float16(self.scorer.coefficients.mean(0, keepdims=True))
        return replace(self, scorer=TextScorer(coefficients, np.zeros(1, np.uint8)))

    def to_json(self) -> dict[str, Any]:
        """Serialize the encoder. Model files store these keys, so they must never change."""
        stored = {
            "buckets": _serialize_array(self.buckets.ids, "<i4"),
            "idf": _serialize_array(self.buckets.idf, "<f4"),
            "words": _serialize_array(self.word_indices, "<i4"),
            "components": _serialize_array(self.components, "<f2"),
        }
        if self.scorer:
            stored["ridges"] = _serialize_array(self.scorer.coefficients, "<f2")
            stored["known"] = _serialize_array(self.scorer.bloom_filter, "u1")
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TextEncoder:
        arrays = {name: _deserialize_array(**fields) for name, fields in stored.items()}
        scorer = None
        if "ridges" in arrays:
            scorer = TextScorer(_round_to_float16(arrays["ridges"]), arrays["known"])
        buckets = HashBuckets(arrays["buckets"], arrays["idf"])
        return cls(buckets, arrays["words"], _round_to_float16(arrays["components"]), scorer)


def _sample_unique_texts(
    texts: pa.Array, max_terms: int
) -> tuple[pa.Array, NDArray[np.int64], NDArray[Any]]:
    """Return unique texts with up to `max_terms` terms, their keys, and each row's index or -1.

    The texts are selected and sorted by key, so row order cannot affect the sample.
    """
    if texts.type == BAG_TYPE:
        row_indices, bag_indices = find_unique_bags(texts)
        unique_bags = texts.take(row_indices)
        sample_size = int((estimate_term_counts(unique_bags).cumsum() <= max_terms).sum())
        sample = unique_bags[:sample_size]
        bag_indices = np.where(bag_indices < sample_size, bag_indices, -1)
        return sample, compute_text_keys(sample), bag_indices
    unique_texts = texts.unique().drop_null()
    keys = compute_text_keys(unique_texts)
    table = pa.table({"key": keys, "text": unique_texts})
    order = np.asarray(pc.sort_indices(table, [("key", "ascending"), ("text", "ascending")]))
    order = order[estimate_term_counts(unique_texts)[order].cumsum() <= max_terms]
    sample = unique_texts.take(order)
    return sample, keys[order], find_indices(texts, sample)


def _fit_components(tf_idf: scipy.sparse.csr_array) -> NDArray[np.float32]:
    """Return the leading right singular vectors (bucket, component): latent semantic analysis.

    They are approximated by subspace iteration from a fixed random start.
    """
    basis = np.random.default_rng(0).standard_normal((tf_idf.shape[1], N_COMPONENTS), np.float32)
    for _ in range(SUBSPACE_ITERATIONS):
        product = (tf_idf.T @ (tf_idf @ basis)).astype(np.float64)
        vectors, singular_values, _ = np.linalg.svd(product, full_matrices=False)
        is_nonzero = singular_values > 1e-5 * singular_values.max(initial=0)
        basis = vectors[:, is_nonzero].astype(np.float32)
    return basis


def _round_to_float16(values: NDArray[Any]) -> NDArray[np.float32]:
    """Round to the precision of model files, so that saving changes no prediction."""
    return values.astype(np.float16).astype(np.float32, order="C")


def _serialize_array(array: NDArray[Any], dtype: str) -> dict[str, Any]:
    content = b64encode(array.astype(dtype).tobytes()).decode()
    return {"dtype": dtype, "shape": list(array.shape), "base64": content}


def _deserialize_array(dtype: str, shape: list[int], base64: str) -> NDArray[Any]:
    return np.frombuffer(b64decode(base64), dtype).reshape(shape)
