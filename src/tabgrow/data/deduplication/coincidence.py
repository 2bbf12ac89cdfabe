"""Without an ID, test whether equal rows are the same row or are equal by coincidence.

The null hypothesis is that a batch holds new rows. The stored rows validate it: a new row equals a
stored one as often as a held-out stored row equals another.
"""

from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import NDArray

from tabgrow.data.deduplication.comparison import (
    MISSING,
    NO_MATCH,
    Codes,
    Comparison,
    Indices,
    Mask,
    make_no_matches,
)
from tabgrow.utils.hashing import mix_bits

SIGNIFICANCE_LEVEL = 1e-4
# Bounds on the expected number of coincidences, as fractions of the observed number of matches.
MAX_ERROR_RATE = 0.05
MAX_EXPECTED_FRACTION = 0.5
NEGLIGIBLE_COUNT = 0.01
MIN_DUPLICATE_FRACTION = 0.5  # of the stored duplicates, that count against any match
MAX_OVERLAP_ATTEMPTS = 100


class Evidence(NamedTuple):
    """Masks (batch row,) of the matches, from the weakest evidence to the strongest."""

    is_specific: Mask  # independent columns would rarely give these values again
    is_unexpected: Mask  # held-out stored rows are also matched significantly less often
    is_identified: Mask  # so much less often that the match may overwrite a label


def estimate_coincidence_rates(
    comparison: Comparison, matches: Indices
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the chance that a new row equals each stored row's duplicate, and each batch row.

    It assumes independent columns, and is 0 for a pair of rows with a value that no other has.
    """
    stored_count = len(comparison.stored_labels)
    is_matched = matches != NO_MATCH
    stored_rates, batch_rates = np.ones(stored_count), np.ones(len(matches))
    for stored, batch in zip(comparison.stored, comparison.batch, strict=True):
        counts = np.bincount(stored, minlength=batch.max() + 1)
        # A row counter is unique among the stored rows, but recurs in other batches.
        recurrence = np.mean(~is_matched & (counts[batch] > 0) & (batch != MISSING))
        stored_rates *= np.maximum(counts[stored] - 2, recurrence) / stored_count
        frequencies = np.maximum(counts[batch] - is_matched, recurrence) / stored_count
        batch_rates *= np.where(is_matched & (stored[matches] != batch), 1, frequencies)
    return (stored_rates * stored_count).clip(max=1), (batch_rates * stored_count).clip(max=1)


def compute_evidence(
    comparison: Comparison, keys: tuple[Codes, Codes], matches: Indices, rows: Mask
) -> Evidence:
    """Compare the matches of the batch's `rows` with the coincidences among equally rare rows."""
    stored_rates, rates = estimate_coincidence_rates(comparison, matches)
    stored_keys = keys[0]
    labelled_keys = comparison.add_labels(keys)[0]
    key_counts, labelled_counts = (np.bincount(k)[k] for k in (stored_keys, labelled_keys))
    has_conflict = comparison.has_label_conflict(matches)
    is_equal = (matches != NO_MATCH) & (stored_keys[matches] == keys[1])
    evidence = Evidence(*np.zeros((3, len(matches)), bool))
    # A match that would overwrite a label is validated on the stored rows with conflicting labels.
    # If it also fills a missing value, only a value that no other row has is sufficient.
    for is_candidate, is_duplicate, max_fraction in [
        ((matches != NO_MATCH) & ~has_conflict, labelled_counts > 1, MAX_EXPECTED_FRACTION),
        (has_conflict & (is_equal | (rates == 0)), key_counts > labelled_counts, MAX_ERROR_RATE),
    ]:
        is_candidate &= rows
        thresholds, counts = np.unique(rates[is_candidate], return_counts=True)
        observed = scipy.special.gammaincinv(counts.cumsum(), 0.01)  # a lower confidence bound
        remaining = np.sort(rates[rows & ~evidence.is_identified])
        assumed = np.append(0, remaining.cumsum())[remaining.searchsorted(thresholds, "right")]
        held_out = np.sort(stored_rates[is_duplicate]).searchsorted(thresholds, "right")
        # The rarest rows alone are too few to show that a table has no duplicates.
        held_out = np.maximum(held_out, is_duplicate.sum() * MIN_DUPLICATE_FRACTION)
        held_out = held_out * len(remaining) / len(stored_keys)
        is_specific = assumed <= MAX_ERROR_RATE * observed
        conditions = (
            is_specific,
            is_specific & (held_out <= MAX_EXPECTED_FRACTION * observed),
            is_specific & (held_out <= np.maximum(max_fraction * observed, NEGLIGIBLE_COUNT)),
        )
        for mask, condition in zip(evidence, conditions, strict=True):
            mask |= is_candidate & (rates <= thresholds[condition].max(initial=-1))
    return evidence


def has_excess_matches(stored_keys: Codes, batch_keys: Codes, min_rate: float = 0) -> bool:
    """Return whether significantly more batch rows equal a stored row than new rows would."""
    stored_count, batch_count = len(stored_keys), len(batch_keys)
    duplicate_count = int((np.bincount(stored_keys)[stored_keys] > 1).sum())
    duplicate_count = max(duplicate_count, round(min_rate * stored_count))
    match_count = int(np.isin(batch_keys, stored_keys).sum())
    table = [
        [match_count, batch_count - match_count],
        [duplicate_count, stored_count - duplicate_count],
    ]
    return bool(scipy.stats.fisher_exact(table, "greater").pvalue < SIGNIFICANCE_LEVEL)


def find_overlap(stored_keys: Codes, batch_keys: Codes) -> Indices:
    """Match the rows that both tables have in the same order, as overlapping extracts do.

    The overlap begins with one of the tables, and must be too long to be a coincidence.
    """
    matches = make_no_matches(len(batch_keys))
    stored_rows = _find_prefix(batch_keys, stored_keys)
    batch_rows = _find_prefix(stored_keys, batch_keys)
    if len(stored_rows) >= len(batch_rows):
        matches[: len(stored_rows)] = stored_rows
    else:
        matches[batch_rows] = np.arange(len(batch_rows))
    return matches


def _find_prefix(keys: Codes, other_keys: Codes) -> Indices:
    """Return the longest run of indices at which `other_keys` has the start of `keys`."""
    counts = np.bincount(np.concatenate([keys, other_keys]))
    # A sorted table has long runs of one key, so only a change of key is evidence.
    evidence = -np.log(counts[keys] / counts.sum()) * (np.diff(keys, prepend=-1) != 0)
    min_length = evidence.cumsum().searchsorted(np.log(len(other_keys) / SIGNIFICANCE_LEVEL)) + 1
    if min_length > len(keys):
        return keys[:0]
    needle, haystack = (
        mix_bits(part.astype(np.uint64) + np.uint64(1)).tobytes()
        for part in (keys[:min_length], other_keys)
    )
    longest = keys[:0]
    offset = -1
    for _ in range(MAX_OVERLAP_ATTEMPTS):
        if (offset := haystack.find(needle, offset + 1)) < 0:
            break
        rows = np.arange(offset // 8, len(other_keys))[: len(keys)]
        rows = rows[np.logical_and.accumulate(other_keys[rows] == keys[: len(rows)])]
        longest = max(longest, rows, key=len)
    return longest
