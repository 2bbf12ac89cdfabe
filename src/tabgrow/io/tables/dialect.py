"""Detect the delimiter and the header of a text file from its first lines."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tabgrow.io.tables.header import (
    Header,
    count_non_empty,
    find_header,
    find_modal_width,
    find_name_matches,
)
from tabgrow.io.tables.header_votes import Row, classify_value

DELIMITERS = ",;\t| "


class Dialect(NamedTuple):
    delimiter: str
    column_count: int
    has_backslash_escapes: bool  # whether a quote inside quotes is \", as R writes it
    header_line_count: int  # the lines up to and including the header row


class _ParsedSample(NamedTuple):
    """The first rows of a file, parsed with one candidate delimiter."""

    delimiter: str
    rows: list[Row]
    line_offsets: list[int]  # the number of lines that the first 0, 1, 2, ... rows occupy


def detect_dialect(
    path: Path, lines: list[str], expected_names: Sequence[str], has_header: bool | None
) -> tuple[Dialect, Header]:
    """Return the dialect and the header of a file that begins with `lines`."""
    samples = [_parse_sample(lines, delimiter) for delimiter in DELIMITERS]
    # In this second variant of spaces, two consecutive spaces enclose an empty value.
    samples.append(_parse_sample(lines, " ", skip_padding=False))
    searched_names = () if has_header is False else expected_names
    sample = max(samples, key=lambda sample: _score_sample(sample, searched_names))
    rows, has_row_names = _pad_short_header(sample.rows, expected_names, lines[0].startswith('"'))
    header = find_header(path, rows, expected_names, has_header)
    dialect = Dialect(
        delimiter=sample.delimiter,
        column_count=len(header.names),
        has_backslash_escapes=has_row_names or sample.delimiter == " ",
        header_line_count=sample.line_offsets[header.row_count],
    )
    return dialect, header


def _parse_sample(lines: list[str], delimiter: str, skip_padding: bool = True) -> _ParsedSample:
    if delimiter == " ":
        lines = [line.replace('\\"', '""') for line in lines]
        if skip_padding:
            lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_padding)
    sample = _ParsedSample(delimiter, rows=[], line_offsets=[0])
    with suppress(csv.Error):  # with the wrong delimiter, a wide row exceeds the field size limit
        for record in reader:
            sample.rows.append([value.strip() for value in record])
            sample.line_offsets.append(reader.line_num)
    return sample


def _score_sample(sample: _ParsedSample, expected_names: Sequence[str]) -> tuple[float, ...]:
    """Return a sort key: first the matched names, and otherwise the uniformity of row lengths."""
    modal_width, uniformity = find_modal_width(sample.rows)
    name_count, row_indices = find_name_matches(sample.rows, expected_names)
    header_rows = [sample.rows[index] for index in row_indices]
    is_space = sample.delimiter == " "
    if is_space:  # titles and names contain spaces too
        header_rows = [row for row in header_rows if 0 <= modal_width - len(row) <= 1]
    if header_rows:
        header_width = max(map(count_non_empty, header_rows))
        return name_count, header_width > 1, not is_space, uniformity if is_space else header_width
    values = [value for row in sample.rows[:20] for value in row[:40]]
    number_count = sum(classify_value(value) == "number" for value in values)
    is_tabular = modal_width > 1 and uniformity >= 0.5
    return 0, is_tabular, round(uniformity, 1), number_count / max(1, len(values)), not is_space


def _pad_short_header(
    rows: list[Row], expected_names: Sequence[str], is_quoted: bool
) -> tuple[list[Row], bool]:
    """Add an empty name to a header that is one value shorter than the data rows.

    Such rows end in a delimiter, or begin with a row name as R writes them. Returns the rows, and
    whether they have row names.
    """
    for index in find_name_matches(rows, expected_names).row_indices:
        header_row = rows[index]
        body = [row for row in rows[index + 1 :] if any(row)]
        if not body or find_modal_width(body)[0] != len(header_row) + 1:
            continue
        first_values = [row[0] for row in body]
        if not any(row[-1] for row in body):
            if not _is_row_number_sequence(first_values):  # which would fit both explanations
                return [[*row, ""] if row == header_row else row for row in rows], False
        # An unquoted comma also adds a value, but rarely to every one of several rows.
        elif len(set(first_values)) == len(body) and (len(body) > 2 or is_quoted):
            return [["", *row] if row == header_row else row for row in rows], True
    return rows, False


def _is_row_number_sequence(values: list[str]) -> bool:
    return any(values == [str(start + index) for index in range(len(values))] for start in (0, 1))
