"""Find the header row of a text file or sheet, and the subheader rows below it."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tabgrow.data.names import format_names, match_names
from tabgrow.io.tables.header_votes import Row, VoteCounts, classify_value, count_votes

SAMPLE_ROWS = 300
MAX_SEARCHED_VALUES = 2**14  # the row that crosses this limit is still searched in full
MAX_SEARCHED_NAMES = 20
MAX_CANDIDATE_ROWS = 10
MAX_SUBHEADERS = 3
_NO_HEADER_HINT = "Add a header, or pass --no-header, which names the columns x0, x1 and so on."
_SURVEY_MARKER = re.compile(r'(Open-Ended )?Response$|\{["\']ImportId')  # SurveyMonkey, Qualtrics


class Header(NamedTuple):
    names: Row
    row_count: int  # the rows up to and including the header row
    subheaders: list[Row]  # directly below the header row: units, or the questions of a survey
    repeated_row: Row | None  # the header row, if a later row that equals it cannot be data


class NameMatches(NamedTuple):
    name_count: int  # the maximum number of expected names in one row
    row_indices: list[int]  # the rows with that many; empty if `name_count` is 0


def find_header(
    path: Path, rows: Sequence[Row], expected_names: Sequence[str], has_header: bool | None
) -> Header:
    """Return the header of a table that begins with `rows`.

    `has_header` is True for --header, False for --no-header, and None to detect it.
    """
    if not any(map(any, rows)):
        raise ValueError(f"{path} is empty.")
    if has_header is False:
        column_count, _ = find_modal_width(rows)
        names = [f"x{index}" for index in range(column_count)]
        return Header(names, 0, _find_subheaders([row for row in rows if any(row)]), None)

    header_index, votes = _select_header_row(path, rows, expected_names, bool(has_header))
    if skipped_count := sum(map(any, rows[:header_index])):
        warnings.warn(f"Rows above the header are skipped: {skipped_count}.", stacklevel=1)
    names = rows[header_index]
    body = [row for row in rows[header_index + 1 :] if any(row) and row != names]
    subheaders = _find_subheaders(body)
    text_count = sum(classify_value(name) not in ("", "number") for name in names)
    differs_from_data = text_count > 1 or votes.type_mismatch or votes.outlier
    return Header(
        names=_complete_survey_names(names, subheaders),
        row_count=header_index + 1,
        subheaders=subheaders,
        repeated_row=names if differs_from_data else None,
    )


def find_name_matches(rows: Sequence[Row], expected_names: Sequence[str]) -> NameMatches:
    """Return the rows near the top that contain the largest number of `expected_names`."""
    match_counts = []
    searched_count = 0
    for row in rows:
        if searched_count >= MAX_SEARCHED_VALUES:
            break
        searched_count += len(row)
        indices = match_names(expected_names[:MAX_SEARCHED_NAMES], row)
        match_counts.append(sum(index is not None for index in indices))
    max_count = max(match_counts, default=0)
    row_indices = [index for index, count in enumerate(match_counts) if count == max_count > 0]
    return NameMatches(max_count, row_indices[:MAX_CANDIDATE_ROWS])


def find_modal_width(rows: Sequence[Row]) -> tuple[int, float]:
    """Return the most frequent length of the non-empty rows, and its relative frequency."""
    width_counts = Counter(len(row) for row in rows if any(row)) or Counter([0])
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width))
    return modal_width, width_counts[modal_width] / width_counts.total()


def count_non_empty(row: Row) -> int:
    return sum(map(bool, row))


def _select_header_row(
    path: Path, rows: Sequence[Row], expected_names: Sequence[str], is_forced: bool
) -> tuple[int, VoteCounts]:
    """Return the index and the votes of the header row.

    A name match is not sufficient, because titles and data rows can contain the target's name.
    """
    name_count, matching_indices = find_name_matches(rows, expected_names)
    value_counts = [count_non_empty(row) for row in rows]
    median_count = median(filter(None, value_counts))
    dense_indices = [index for index, count in enumerate(value_counts) if count >= median_count]
    if not name_count:
        raise _make_missing_name_error(path, rows[dense_indices[0] :], expected_names[0])

    votes = {
        index: count_votes(rows[index], [*rows[:index], *rows[index + 1 :]])
        for index in matching_indices
    }
    # Each matched name after the first counts as one more vote for a header.
    candidates = [index for index in votes if votes[index].header_margin + name_count - 1 >= 0]
    modal_width, _ = find_modal_width(rows)
    candidates = [index for index in candidates if len(rows[index]) == modal_width] or candidates
    if is_forced and not candidates:
        candidates = matching_indices[:1]
    if candidates:
        best = max(candidates, key=lambda index: (votes[index].header_margin, value_counts[index]))
        selected = next(index for index in candidates if value_counts[index] >= value_counts[best])
        has_data_above = any(
            count_votes(rows[index], rows[selected + 1 :]).header_margin < 0
            for index in dense_indices[:MAX_CANDIDATE_ROWS]
            if index < selected
        )
        if is_forced or not has_data_above:
            return selected, votes[selected]
    raise ValueError(
        f"The row of {path} that contains {expected_names[0]!r} looks like data, or follows data "
        f"rows. {_NO_HEADER_HINT} If that row is the header, pass --header."
    )


def _make_missing_name_error(path: Path, rows: Sequence[Row], name: str) -> ValueError:
    """Return an error that quotes `rows[0]` only if it is a header, as data may be personal."""
    votes = count_votes(rows[0], rows[1:])
    is_header = 2 * votes.header_margin > min(40, len(rows[0])) and not votes.data
    hint = f"Its columns are {format_names(rows[0], 20)}." if is_header else _NO_HEADER_HINT
    return ValueError(f"{path} has no header row with a column named {name!r}. {hint}")


def _find_subheaders(rows: Sequence[Row]) -> list[Row]:
    """Return the leading rows that have survey markers, or no value that resembles its column."""
    subheader_count = 0
    for index in range(min(MAX_SUBHEADERS, len(rows) - 1)):
        row = rows[index]
        body = rows[max(index + 1, min(MAX_SUBHEADERS, len(rows) - 3)) :]
        if _is_survey_subheader(row, body):
            subheader_count = index + 1  # includes the questions above, which can resemble answers
        elif subheader_count == index and len(body) >= 3:
            votes = count_votes(row, body, allow_numeric_names=False)
            if not votes.data and (votes.type_mismatch or votes.outlier > 1):
                subheader_count += 1
    return list(rows[:subheader_count])


def _is_survey_subheader(row: Row, body: Sequence[Row]) -> bool:
    """An answer can also be "Response", but then it recurs or its row contains numbers."""
    markers = {value for value in row if _SURVEY_MARKER.match(value)}
    if not markers or "number" in map(classify_value, row):
        return False
    return not any(markers.intersection(other) for other in body if other != row)


def _complete_survey_names(names: Row, subheaders: Sequence[Row]) -> Row:
    """Name each unnamed column "Question: Answer".

    A survey export has a question above its first column only, and the answers in the next row.
    """
    completed_names = list(names)
    question = ""
    for index, answer in enumerate(subheaders[0][: len(names)] if subheaders else ()):
        question = names[index] or question
        if question and answer and not names[index]:
            completed_names[index] = f"{question}: {answer}"
    return completed_names
