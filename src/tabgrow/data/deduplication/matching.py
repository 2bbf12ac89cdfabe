"""Row identity for `update` and `grow`: which stored row, if any, each row of a batch is."""

from typing import Literal, NamedTuple, NoReturn, get_args

import numpy as np

from tabgrow.data.deduplication.coincidence import (
    compute_evidence,
    estimate_coincidence_rates,
    find_overlap,
    has_excess_matches,
)
from tabgrow.data.deduplication.comparison import (
    MISSING,
    NO_MATCH,
    Codes,
    Comparison,
    Indices,
    Mask,
    list_comparable_columns,
    make_no_matches,
)
from tabgrow.data.deduplication.keys import match_by_key
from tabgrow.data.names import format_names
from tabgrow.data.training_data import TrainingData

type EqualRows = Literal["auto", "same", "new"]


class _Candidates(NamedTuple):
    """Three sets of possible matches (batch row,), each of which contains the one before."""

    comparison: Comparison
    keys: tuple[Codes, Codes]  # of the stored rows and the batch's
    overlap: Indices  # a long run of rows in the stored order
    equal: Indices  # rows that are equal in every compared column
    compatible: Indices  # rows that differ only in missing values
    adds_columns: bool  # whether the batch has values in a column that no stored row has
    has_counter: bool  # whether there is an inferred ID, which may restart in each file


def match_rows(stored: TrainingData, batch: TrainingData, equal_rows: EqualRows) -> Indices:
    """Return the index of the stored row that each batch row is, or `NO_MATCH`.

    Rows match by their ID if they have one, and otherwise by all their values.
    """
    if equal_rows not in get_args(EqualRows.__value__):
        raise ValueError(f'equal_rows must be "auto", "same" or "new", not {equal_rows!r}.')
    if stored.id_column is None:
        return _match_by_values(stored, batch, equal_rows)
    matches = match_by_key(stored, batch)
    # Rows that were stored before the table had an ID can be found by their values alone.
    without_id = np.flatnonzero(~stored.has_value([stored.id_column]))
    unmatched = np.flatnonzero(matches == NO_MATCH)
    value_matches = _match_by_values(stored.take(without_id), batch.take(unmatched), equal_rows)
    matches[unmatched] = np.append(without_id, NO_MATCH)[value_matches]
    return matches


def _match_by_values(stored: TrainingData, batch: TrainingData, equal_rows: EqualRows) -> Indices:
    names = list_comparable_columns(stored, batch)
    if equal_rows == "new" or not names:
        return make_no_matches(len(batch))
    candidates = _find_candidates(stored, batch, names)
    if (candidates.compatible == NO_MATCH).all():
        return candidates.compatible
    identified, may_be_correction = _identify_rows(stored, candidates)
    is_uncertain = (candidates.equal != NO_MATCH) & (identified == NO_MATCH)
    if equal_rows == "same":
        return np.where(is_uncertain, candidates.equal, identified)
    _check_unique_labels(candidates.comparison, candidates.keys[0], identified)

    # An unlabelled row must not get the label of a row that may be another.
    is_labelled = batch.is_labelled[is_uncertain].any()
    if not is_uncertain.any() or (candidates.adds_columns and not is_labelled):
        return identified
    matches = _resolve_by_batch(candidates, identified, is_uncertain, may_be_correction)
    if matches is not None:
        return matches
    if candidates.adds_columns or not is_labelled:  # they differ, or no label counts twice
        return identified
    _raise_ambiguous(names, int(is_uncertain.sum()))


def _find_candidates(stored: TrainingData, batch: TrainingData, names: list[str]) -> _Candidates:
    comparison = Comparison.from_data(stored, batch, names)
    keys = comparison.compute_keys()
    overlap = _find_compatible_overlap(comparison, keys)
    equal = comparison.pair_equal_rows(keys, overlap)
    return _Candidates(
        comparison,
        keys,
        overlap,
        equal,
        compatible=comparison.pair_compatible_rows(equal),
        adds_columns=bool(batch.has_value(batch.columns.keys() - names).any()),
        has_counter=any(stored.columns[name].spec.value_type == "id" for name in names),
    )


def _identify_rows(stored: TrainingData, candidates: _Candidates) -> tuple[Indices, Mask]:
    """Return the matches that the rows' values alone establish, and the possible corrections."""
    comparison, keys, matches = candidates.comparison, candidates.keys, candidates.compatible
    has_conflict = comparison.has_label_conflict(matches)
    has_overlap = candidates.overlap != NO_MATCH
    evidence = compute_evidence(comparison, keys, matches, ~has_overlap)
    is_identified = evidence.is_identified | _is_panel(stored, comparison)
    if has_overlap.any():
        is_identified |= compute_evidence(comparison, keys, matches, has_overlap).is_specific
    # The columns are a key if neither table has a duplicate.
    is_key = not candidates.has_counter and all(len(np.unique(k)) == len(k) for k in keys)
    if is_key and not candidates.adds_columns:
        is_identified |= (candidates.equal != NO_MATCH) & ~has_conflict
    may_be_correction = has_conflict & (evidence.is_unexpected | has_overlap | is_key)
    return np.where(is_identified, matches, NO_MATCH), may_be_correction


def _resolve_by_batch(
    candidates: _Candidates, identified: Indices, is_uncertain: Mask, may_be_correction: Mask
) -> Indices | None:
    """Decide the uncertain rows by the batch as a whole, or return None. It overwrites no label."""
    comparison, keys, overlap, equal = candidates[:4]
    if _is_contained(keys, equal):
        if not (is_uncertain & comparison.has_label_conflict(equal)).any():
            return np.where(is_uncertain, equal, identified)
        if (overlap == NO_MATCH).all():
            return None
    if (is_uncertain & may_be_correction).any():
        return None
    if (overlap != NO_MATCH).any():
        return np.where(overlap != NO_MATCH, overlap, identified)
    return identified if _is_new(comparison, keys, equal, candidates.has_counter) else None


def _is_panel(stored: TrainingData, comparison: Comparison) -> bool:
    """Return whether both tables have a group and a time, which no two of their rows share."""
    names = [stored.find_role_column(axis) for axis in ("group", "time")]
    columns = [index for index, name in enumerate(comparison.names) if name in names]
    if len(np.intersect1d(columns, comparison.find_complete_columns())) < 2:
        return False
    return all(len(np.unique(keys)) == len(keys) for keys in comparison.compute_keys(columns))


def _find_compatible_overlap(comparison: Comparison, keys: tuple[Codes, Codes]) -> Indices:
    overlap, complete = find_overlap(*keys), comparison.find_complete_columns()
    if (overlap == NO_MATCH).all() and 0 < len(complete) < len(comparison.names):
        candidates = find_overlap(*comparison.compute_keys(complete))
        rows = np.flatnonzero(candidates != NO_MATCH)
        return candidates if comparison.are_compatible(candidates[rows], rows).all() else overlap
    return overlap


def _is_contained(keys: tuple[Codes, Codes], equal: Indices) -> bool:
    """Return whether one table contains the other, which new rows would not do by chance."""
    stored_count, batch_count = map(len, keys)
    if (equal != NO_MATCH).sum() < min(stored_count, batch_count):
        return False
    if stored_count > batch_count:
        return has_excess_matches(*keys)
    return stored_count == batch_count or has_excess_matches(*keys[::-1])


def _is_new(
    comparison: Comparison, keys: tuple[Codes, Codes], equal: Indices, has_counter: bool
) -> bool:
    """Return whether neither table can contain the other, and rows are equal only by chance."""
    consistent_count = ((equal != NO_MATCH) & ~comparison.has_label_conflict(equal)).sum()
    if consistent_count == min(map(len, keys)):
        return False
    rate = estimate_coincidence_rates(comparison, equal)[1].mean() if has_counter else 0
    return not has_excess_matches(*keys, min_rate=float(rate))


def _check_unique_labels(comparison: Comparison, stored_keys: Codes, matches: Indices) -> None:
    """A correction cannot say which of several equal rows with different labels it is for."""
    overwritten = matches[comparison.has_label_conflict(matches)]
    labels = comparison.stored_labels
    others = np.setdiff1d(np.flatnonzero(labels != MISSING), matches)
    overwritten_label = np.full(stored_keys.max() + 1, MISSING)
    overwritten_label[stored_keys[overwritten]] = labels[overwritten]
    paired_label = overwritten_label[stored_keys[others]]
    if count := int(((paired_label != MISSING) & (paired_label != labels[others])).sum()):
        _raise_ambiguous(comparison.names, count)


def _raise_ambiguous(names: list[str], row_count: int) -> NoReturn:
    raise ValueError(
        f"{row_count:,} rows equal rows of the model in {format_names(names)}, but those columns "
        "do not determine whether they are the same rows or new ones. Give a column that "
        'identifies each row the role "id", or pass equal_rows="new" or equal_rows="same" '
        "(--equal-rows)."
    )
