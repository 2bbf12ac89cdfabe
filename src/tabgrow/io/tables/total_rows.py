"""Detect rows of totals and subtotals.

A keyword such as "Total" only makes a row a candidate. The sums of the other rows confirm it.
Arrays named `numbers` have the shape (column, row), and NaN for missing values.
"""

import warnings
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data.names import format_names
from tabgrow.data.parsing.strings import find_decimal_separators, parse_numbers

type Mask = NDArray[np.bool_]
type Numbers = NDArray[np.float64]
type MarkerKind = Literal["keyword", "phrase", "blank"]

MAX_COLUMNS = 6  # that are inspected, of numbers and of text
MAX_KEYWORDS = 6  # in one column
MAX_TESTED_SUBTOTALS = 1000  # of one marker, which saves most of the work on a long table
MAX_MAGNITUDE = 1e100  # the squares of larger numbers could overflow
RELATIVE_TOLERANCE = 0.002  # for the rounding error of a sum
_KEYWORDS = (
    r"(sub|grand|running)?[- ]?(totals?|tota(le|al)|sums?|summa|suma|soma)|\pL*summe|\pL*gesamt\pL*"
    r"|\pL*ergebnis|all|overall|average|avg|mean|итого|всего|[合总總小][计計]"
)
_KEYWORD_PATTERN = rf"(?i)^\PL*({_KEYWORDS})\PL*$"
# A keyword at either end, as in "North Total".
_PHRASE_PATTERN = rf"(?i)^\PL*({_KEYWORDS})\PL.{{1,60}}$|^.{{1,60}}\PL({_KEYWORDS})\PL*$"


class _Marker(NamedTuple):
    """A value of a text column that may mark rows of totals."""

    row_mask: Mask
    kind: MarkerKind
    text: str


def drop_total_rows(
    table: pa.Table, target_index: int | None, decimal_separator: str, has_semicolons: bool
) -> pa.Table:
    """Return a table of strings without its totals. `decimal_separator` is "" if unspecified."""
    numbers, text_columns = _select_columns(table, target_index, decimal_separator, has_semicolons)
    if table.num_rows < 3 or not numbers.size:
        return table
    markers = [marker for column in text_columns for marker in _find_markers(column)]
    is_total = _find_total_rows(numbers, markers)
    if not is_total.any():
        return table
    keywords = [
        marker.text for marker in markers if marker.text and (marker.row_mask & is_total).any()
    ]
    examples = f" ({format_names(keywords, 3)})" if keywords else ""
    warnings.warn(
        f"Rows of totals{examples} are skipped: {is_total.sum():,}, first in data row "
        f"{is_total.argmax() + 1:,}. Pass --all-rows to treat them as data.",
        stacklevel=1,
    )
    return table.filter(~is_total)


def _find_total_rows(numbers: Numbers, markers: list[_Marker]) -> Mask:
    has_keyword = np.zeros(numbers.shape[1], bool)
    for marker in markers:
        if marker.kind != "blank":
            has_keyword |= marker.row_mask
    is_total = _find_grand_totals(numbers, has_keyword)
    for marker in markers:
        is_excluded = is_total if marker.kind == "blank" else has_keyword | is_total
        is_total |= _find_subtotals(numbers, marker.row_mask & ~is_total, marker.kind, is_excluded)
    if is_total.any():  # a grand total may match only once the subtotals are excluded
        is_total |= _find_grand_totals(numbers, is_total)
    for marker in markers:
        if _is_summary_footer(numbers, marker, markers, is_total):
            is_total |= marker.row_mask
    return is_total


def _select_columns(
    table: pa.Table, target_index: int | None, decimal_separator: str, has_semicolons: bool
) -> tuple[Numbers, list[pa.Array]]:
    """Return numeric columns from the right, where amounts usually are, and text from the left."""
    all_indices = range(table.num_columns)
    indices = [*all_indices[:20], *all_indices[-20:]]
    if target_index is not None:
        indices.append(target_index)
    samples = {}
    for index in dict.fromkeys(indices):
        sample = table[index][:200].combine_chunks()
        samples[index] = sample.filter(pc.not_equal(sample, ""))
    numeric_indices = [
        index
        for index, sample in samples.items()
        if 2 * np.isfinite(parse_numbers(sample)).sum() > len(sample)
    ]
    text_indices = [index for index in samples if index not in numeric_indices or index == 0]
    text_columns = [
        table[index].combine_chunks()
        for rank, index in enumerate(text_indices)
        if rank < MAX_COLUMNS or index == target_index
    ]

    def get_priority(index: int) -> tuple[bool, bool, int]:
        has_last_value = bool(table[index][-1].as_py())
        return has_last_value, index == target_index, index

    numeric_indices.sort(key=get_priority, reverse=True)
    separators = set().union(*(find_decimal_separators(samples[i]) for i in numeric_indices))
    if not decimal_separator and "point" not in separators and (separators or has_semicolons):
        decimal_separator = "comma"
    numeric_columns = [table[index].combine_chunks() for index in numeric_indices[:MAX_COLUMNS]]
    numbers = np.array(
        [parse_numbers(column, decimal_separator) for column in numeric_columns], dtype=float
    )
    numbers[abs(numbers) > MAX_MAGNITUDE] = np.nan
    return numbers, text_columns


def _find_markers(column: pa.Array) -> list[_Marker]:
    """Return one marker for each keyword, one for all phrases, and one for blank values."""
    encoded = column.dictionary_encode()
    values = encoded.dictionary
    codes = np.asarray(encoded.indices)
    is_keyword = np.asarray(pc.match_substring_regex(values, _KEYWORD_PATTERN))
    is_phrase = np.asarray(pc.match_substring_regex(values, _PHRASE_PATTERN)) & ~is_keyword
    markers = [
        _Marker(codes == code, "keyword", values[code].as_py())
        for code in np.flatnonzero(is_keyword)[:MAX_KEYWORDS]
    ]
    if is_phrase.any():
        markers.append(_Marker(is_phrase[codes], "phrase", values[is_phrase.argmax()].as_py()))
    if (blank_code := values.index("").as_py()) >= 0:
        markers.append(_Marker(codes == blank_code, "blank", ""))
    return markers


def _find_grand_totals(numbers: Numbers, is_candidate: Mask) -> Mask:
    """Test the first row and the last four for being the sum of the other rows.

    The sums are computed both with and without the rows of `is_candidate`.
    """
    row_count = len(is_candidate)
    is_total = np.zeros(row_count, bool)
    exclusion_masks = [np.zeros(row_count, bool)]
    if is_candidate.any():
        exclusion_masks.append(is_candidate)
    for is_excluded in exclusion_masks:
        terms = np.where(is_excluded | np.isnan(numbers), 0, numbers)
        sums = terms.sum(1)
        absolute_sums = np.abs(terms).sum(1)
        square_sums = np.einsum("ij,ij->i", terms, terms)
        for index in {0, *range(max(0, row_count - 4), row_count)}:
            row_terms = terms[:, index]
            matches_sum = _matches_sum(numbers[:, index], sums - row_terms)
            if is_candidate[index]:
                is_total[index] |= matches_sum.any()
            elif row_count > 5:
                # Without a keyword, two similar outliers would match each other. So the effective
                # number of terms, sum(|x|)^2 / sum(x^2), must exceed 3.
                other_magnitude = absolute_sums - abs(row_terms)
                has_many_terms = other_magnitude**2 > 3 * (square_sums - row_terms**2)
                match_count = (matches_sum & has_many_terms).sum()
                nonzero_count = np.count_nonzero(np.nan_to_num(numbers[:, index]))
                is_total[index] |= 2 * match_count >= nonzero_count > 0
    return is_total


def _find_subtotals(numbers: Numbers, is_marked: Mask, kind: MarkerKind, is_excluded: Mask) -> Mask:
    """Return the marked rows, if over two thirds of them sum the rows above, or the rows below.

    The rows of `is_excluded` may be sums themselves, so they are not terms.
    """
    row_count = len(is_marked)
    is_subtotal = np.zeros(row_count, bool)
    marked_indices = np.flatnonzero(is_marked)
    min_marked_count = 2 if kind == "blank" else 1
    if not min_marked_count <= len(marked_indices) <= row_count / 2:
        return is_subtotal
    tested_indices = marked_indices[:MAX_TESTED_SUBTOTALS]
    if len(marked_indices) > MAX_TESTED_SUBTOTALS:
        numbers = numbers[:, : marked_indices[MAX_TESTED_SUBTOTALS] + 1]
    is_excluded = (is_marked | is_excluded)[: numbers.shape[1]]
    terms = np.where(is_excluded | np.isnan(numbers), 0, numbers)
    prefix_sums = np.pad(terms, [(0, 0), (1, 0)]).cumsum(1)
    tested_numbers = numbers[:, tested_indices]
    is_zero = np.nan_to_num(tested_numbers) == 0
    # Subtotals can be nested, so a range ends at any excluded row, or only at a marked row.
    boundary_sets = [np.flatnonzero(is_excluded), marked_indices]
    for sums_rows_above in (True, False):
        is_match = np.zeros(len(tested_indices), bool)
        has_multirow_match = False  # whether any match is more than a duplicate of one row
        for boundaries in boundary_sets:
            start, stop = _find_ranges(tested_indices, boundaries, row_count, sums_rows_above)
            is_multirow = stop - start > 1
            matches_sum = _matches_sum(tested_numbers, prefix_sums[:, stop] - prefix_sums[:, start])
            is_match |= matches_sum.any(0) & (matches_sum | is_zero).all(0)
            if kind != "blank":  # a row with a keyword may also contain a rate or a year
                is_match |= matches_sum.any(0) & is_multirow
            has_multirow_match |= bool((is_match & is_multirow).any())
        if has_multirow_match and is_match.mean() > 2 / 3:
            is_subtotal[marked_indices] = True
            is_subtotal[tested_indices] = is_match | (kind == "keyword")
    return is_subtotal


def _find_ranges(
    indices: NDArray[np.intp], boundaries: NDArray[np.intp], row_count: int, is_above: bool
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the start and stop of the rows between each of `indices` and the adjacent boundary."""
    boundaries = np.r_[-1, boundaries, row_count]
    if is_above:
        return boundaries[np.searchsorted(boundaries, indices, "left") - 1] + 1, indices
    return indices + 1, boundaries[np.searchsorted(boundaries, indices, "right")]


def _is_summary_footer(
    numbers: Numbers, marker: _Marker, markers: list[_Marker], is_total: Mask
) -> bool:
    """Return whether a keyword's only row is near the end, and has means or inexact totals."""
    indices = np.flatnonzero(marker.row_mask & ~is_total)
    if marker.kind != "keyword" or len(indices) != 1 or indices[0] < max(5, len(is_total) - 3):
        return False
    footer_index = indices[0]
    is_data = ~marker.row_mask & ~is_total
    is_data[footer_index:] = False
    footer = numbers[:, footer_index]
    data = np.ma.masked_invalid(numbers[:, is_data])
    is_mean = np.isclose(footer, data.mean(1).filled(np.nan), rtol=0.01, atol=0.005)
    has_means = (is_mean | np.isnan(footer)).all()
    has_uncomputed_formulas = not np.nan_to_num(footer).any()  # libraries store 0 as the result
    has_large_value = (footer > 2 * abs(data).max(1).filled(np.inf)).any()
    has_unique_blank = any(
        other.kind == "blank" and other.row_mask[footer_index] and not other.row_mask[is_data].any()
        for other in markers
    )
    return bool(has_means or has_uncomputed_formulas or has_large_value or has_unique_blank)


def _matches_sum(numbers: Numbers, sums: Numbers) -> Mask:
    return (sums != 0) & (np.abs(numbers - sums) <= RELATIVE_TOLERANCE * np.abs(sums))
