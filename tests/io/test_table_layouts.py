"""Detection of the header, subheaders, totals and the delimiter."""

import csv
import warnings
from itertools import batched
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xlsxwriter import Workbook

from tabgrow.data.column_types import DeclaredColumn, NumberColumn
from tabgrow.data.targets import ClassificationTarget
from tabgrow.io.tables import sources
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.reading import read_labelled_table, read_query_blocks, read_table_for_model

_rng = np.random.default_rng(0)
NAMES = ["region", "qty", "sales", "y"]
ROWS = [
    [region, int(_rng.integers(1, 30)), round(_rng.lognormal(5), 2), str(_rng.choice(["up", "no"]))]
    for region in ["East", "North", "New Forest", "West"]
    for _ in range(10)
]


class ReadResult(NamedTuple):
    names: list  # without the target
    rows: list  # each with its label last
    warning_text: str


def read_table(path, target="y", **options):
    with warnings.catch_warnings(record=True, action="always") as records:
        frame, labels, _ = read_labelled_table(path, target, FileOptions(**options))
    columns = frame.to_native().to_pydict()
    rows = [list(row) for row in zip(*columns.values(), labels.values.tolist(), strict=True)]
    return ReadResult(list(columns), rows, " ".join(str(record.message) for record in records))


@pytest.fixture(params=["csv", "xlsx"])
def write_rows(request, tmp_path):
    def write_rows(rows):
        path = tmp_path / f"t.{request.param}"
        if request.param == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
            return path
        with Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        return path

    return write_rows


def test_label_equal_to_target_name_does_not_select_header(write_rows):
    rows = [[index, *row[:3], "y" if index % 5 == 1 else "n"] for index, row in enumerate(ROWS)]
    result = read_table(write_rows([["", *NAMES], *rows]))
    assert result.names == NAMES[:3]
    assert result.rows == [row[1:] for row in rows]


@pytest.mark.parametrize(
    ("rows", "target"),
    [
        (ROWS, ROWS[0][3]),
        (ROWS, "East"),
        (ROWS, "West"),
        (ROWS, str(ROWS[0][2])),
        (ROWS, "absent"),
        ([["East", 12, 99.5, "y"], *ROWS], "y"),
        ([*ROWS[:9], ["East", 12, 99.5, "y"], *ROWS], "y"),
        ([["red", "up"], ["blue", "no"]] * 9, "up"),
    ],
)
def test_file_without_header_requires_no_header_option(write_rows, rows, target):
    path = write_rows(rows)
    with pytest.raises(ValueError, match="--no-header") as error:
        read_table(path, target)
    message = str(error.value).replace(repr(target), "").replace(str(path), "")
    assert str(rows[0][-2]) not in message  # data is not quoted
    *feature_names, target_name = (f"x{index}" for index in range(len(rows[0])))
    result = read_table(path, target_name, header=False)
    assert result.names == feature_names
    assert result.rows == rows


@pytest.mark.parametrize(
    "names",
    [[2019, 2020, 2021], [0, 1, 2], [400.5, 401, 401.5], [7157, 672, "y"], [2020, 2019, "y"]],
)
def test_numeric_header_is_detected(write_rows, names, rng):
    scale = 3000 if names[0] == 2019 else 1  # these years are within the range of the data
    rows = (rng.normal(0, scale, (40, 3)).round(2) + 0.001).tolist()
    result = read_table(write_rows([names, *rows]), str(names[2]))
    assert result.names == [str(name) for name in names[:2]]
    np.testing.assert_allclose(result.rows, rows)


def test_header_that_resembles_data_requires_header_option(write_rows):
    rows = [row[1:] for row in ROWS]
    path = write_rows([[12, 99.5, "up"], *rows])
    with pytest.raises(ValueError, match="pass --header"):
        read_table(path, "up")
    result = read_table(path, "up", header=True)
    assert result.names == ["12", "99.5"]
    assert result.rows == rows


def test_missing_column_without_header_is_rejected_even_if_ignored(write_rows):
    columns = {"x1": NumberColumn("x1"), "x2": DeclaredColumn("x2", "ignored")}  # the target was x0
    with pytest.raises(ValueError, match="is missing 'x2'"):
        list(read_query_blocks(write_rows([[1, 2]]), columns, [], FileOptions(header=False)))


def test_unknown_target_error_lists_column_names(write_rows):
    with pytest.raises(ValueError, match=r"'z'\. Its columns are 'region', 'qty', 'sales', 'y'"):
        read_table(write_rows([NAMES, *ROWS]), "z")


def test_category_equal_to_single_column_name_is_data(write_rows):
    path = write_rows([["fraud"], ["ok"], ["fraud"], ["ok"]])
    columns = {"fraud": DeclaredColumn("fraud", "category")}
    ((frame, _),) = read_query_blocks(path, columns, [], FileOptions())
    assert frame.get_strings(0).to_pylist() == ["ok", "fraud", "ok"]


SUBHEADERS = {
    "Qualtrics": [
        ["Where do you live?", "Qty", "What did you spend last year?", "y"],
        [f'{{"ImportId":"QID{index}"}}' for index in range(4)],
    ],
    "SurveyMonkey": [["", "Open-Ended Response", "Open-Ended Response", "Response"]],
    "units": [["-", "pcs", "[€]", ""]],
    "one unit": [["", "", "m2", ""]],
    "types and units": [["string", "int", "float", "class"], ["", "pcs", "EUR", ""]],
}


@pytest.mark.parametrize("subheaders", SUBHEADERS.values(), ids=SUBHEADERS)
def test_subheaders_are_skipped_for_fit_and_preserved_for_predict(write_rows, subheaders):
    path = write_rows([NAMES, *subheaders, *ROWS[:20], NAMES, *subheaders, *ROWS[20:]])
    result = read_table(path)
    assert result.rows == ROWS
    assert f"are skipped: {len(subheaders)}. Pass --all-rows" in result.warning_text
    with pytest.warns(UserWarning, match="predicted too|repeated headers"):
        ((frame, _),) = read_query_blocks(path, {"qty": NumberColumn("qty")}, [], FileOptions())
    assert frame.n_rows == 40 + 2 * len(subheaders)


def test_survey_column_names_combine_question_and_answer(write_rows):
    rows = [
        ["Tea" if index % 2 else "", "Milk" if index % 3 else "", row[3]]
        for index, row in enumerate(ROWS)
    ]
    result = read_table(write_rows([["Drinks", "", "y"], ["Tea", "Milk", "Response"], *rows]))
    assert result.names == ["Drinks", "Drinks: Milk"]
    assert result.rows == rows


@pytest.mark.parametrize(
    "first_row",
    [["East", "unknown", "many", "up"], ["Isle", 3, "", "odd"], ["Isle", 3, "", "Response"]],
)
def test_unusual_first_row_is_data(write_rows, first_row):
    result = read_table(write_rows([NAMES, first_row, *ROWS]))
    assert [row[0] for row in result.rows] == [row[0] for row in [first_row, *ROWS]]


def compute_sums(rows):
    return [round(sum(row[index] for row in rows), 2) for index in (1, 2)]


def insert_subtotals(label, is_above=False):
    """Return `ROWS` with a subtotal for each region, whose name replaces {} in `label`."""
    rows = []
    for group in batched(ROWS, 10, strict=True):
        subtotal = [label.format(group[0][0]), *compute_sums(group), "up"]
        rows += [subtotal, *group] if is_above else [*group, subtotal]
    return rows


SUMS = compute_sums(ROWS)
TABLES_WITH_TOTALS = {
    "last row": [*ROWS, ["Total", *SUMS, "up"]],
    "first row": [["Grand Total", *SUMS, ""], *ROWS],
    "one column": [*ROWS, ["Sum:", "", SUMS[1], "up"]],
    "no keyword": [*ROWS, ["", *SUMS, "up"]],
    "unknown keyword": [*ROWS, ["Yhteensä", *map(round, SUMS), "up"]],
    "uncomputed formulas": [*ROWS, ["Total", 0, 0, "up"]],
    "total of a larger table": [*ROWS, ["TOTAL", *compute_sums(ROWS * 2), "up"]],
    "total and means": [
        *ROWS,
        ["Total", *SUMS, "up"],
        ["Average", *(round(total / 40, 2) for total in SUMS), "up"],
    ],
    "subtotals": [*insert_subtotals("Subtotal"), ["Total", *SUMS, "up"]],
    "named subtotals": [*insert_subtotals("{} Total"), ["Grand Total", *SUMS, "up"]],
    "subtotals above": insert_subtotals("Total for {}", is_above=True),
    "blank subtotals": [*insert_subtotals(""), ["", *SUMS, "up"]],
}


@pytest.mark.parametrize("rows", TABLES_WITH_TOTALS.values(), ids=TABLES_WITH_TOTALS)
def test_totals_are_skipped_with_warning(write_rows, rows):
    path = write_rows([NAMES, *rows])
    result = read_table(path)
    assert result.rows == ROWS
    assert f"are skipped: {len(rows) - 40}, first" in result.warning_text
    assert len(read_table(path, "sales", all_rows=True).rows) == len(rows)
    columns = {"qty": NumberColumn("qty")}
    target = ClassificationTarget("y", np.array(["no", "up"]))
    with pytest.warns(UserWarning, match="Rows of totals"):
        _, labels = read_table_for_model(path, columns, target, None, FileOptions())
    assert labels.values.tolist() == [row[3] for row in ROWS]


@given(
    seed=st.integers(0, 999),
    keyword_fraction=st.sampled_from([0, 0.1, 0.5]),
    max_value=st.sampled_from([3, 99]),
)
def test_category_named_total_is_data(tmp_path, seed, keyword_fraction, max_value):
    rng = np.random.default_rng(seed)
    has_keyword = rng.random(60) < keyword_fraction
    categories = np.where(has_keyword, rng.choice(["Total", "All {}"]), "Partial")
    rows = []
    for index, category in enumerate([*categories, "Total"]):
        numbers = rng.integers(1, max_value, 2).tolist()
        rows.append([category.format(chr(ord("A") + index % 26)), *numbers, "ab"[index % 2]])
    (tmp_path / "t.csv").write_text("\n".join(",".join(map(str, row)) for row in [NAMES, *rows]))
    result = read_table(tmp_path / "t.csv")
    assert result.rows == rows
    assert not result.warning_text


def test_subtotals_are_skipped_throughout_long_table(tmp_path):
    (tmp_path / "t.csv").write_text("c,d,y\n" + "a,2,x\nb,3,z\nSubtotal,5,\n" * 1100)
    result = read_table(tmp_path / "t.csv")
    assert result.rows == [["a", 2, "x"], ["b", 3, "z"]] * 1100
    assert "totals ('Subtotal') are skipped: 1,100" in result.warning_text


def test_total_is_detected_below_category_named_total(write_rows):
    rows = [["Total" if index % 3 else row[0], *row[1:]] for index, row in enumerate(ROWS)]
    assert read_table(write_rows([NAMES, *rows, ["Total", *SUMS, "up"]])).rows == rows


@pytest.mark.parametrize("missing_token", ["", "NA", "#N/A"])
@pytest.mark.parametrize("target_index", [1, 2, 3])
def test_rows_without_label_are_skipped_and_counted(write_rows, missing_token, target_index):
    unlabelled = [
        [*row[:target_index], missing_token, *row[target_index + 1 :]] for row in ROWS[:3]
    ]
    path = write_rows([NAMES, *ROWS[:20], *unlabelled, *ROWS[20:]])
    result = read_table(path, NAMES[target_index])
    assert [row[-1] for row in result.rows] == [row[target_index] for row in ROWS]
    assert "skipped: 3, first in data row 21" in result.warning_text


def test_integer_labels_in_two_formats_are_merged_with_warning(write_rows):
    result = read_table(write_rows([["c", "y"], [5, "1"], [5, "1.0"], [5, "0"]]))
    assert [row[1] for row in result.rows] == [1, 1, 0]
    assert "1 and 1.0" in result.warning_text


def format_r_table(delimiter, quote=True, row_names=True):
    """Return `ROWS` in the format of R's `write.table`."""

    def format_value(value):
        return f'"{value}"' if quote and isinstance(value, str) else str(value)

    rows = [[str(number), *row] if row_names else row for number, row in enumerate(ROWS, 1)]
    return "".join(delimiter.join(map(format_value, row)) + "\n" for row in [NAMES, *rows])


TEXT_LAYOUTS = {
    "spaces with row names": format_r_table(" "),
    "spaces": format_r_table(" ", row_names=False),
    "tabs with row names": format_r_table("\t"),
    "unquoted tabs with row names": format_r_table("\t", quote=False),
    "commas with row names": format_r_table(","),
    "padded lines": format_r_table("   ").replace("\n", " \r\n  "),
    "title": "Sales by region, y and more\n\n" + format_r_table("  ", row_names=False),
    "trailing delimiters": (
        format_r_table(",", row_names=False).replace("\n", ",\n").replace(",\n", "\n", 1)
    ),
}


@pytest.mark.parametrize("text", TEXT_LAYOUTS.values(), ids=TEXT_LAYOUTS)
def test_row_names_padding_and_trailing_delimiters_are_removed(tmp_path, text):
    (tmp_path / "t.txt").write_text(text, newline="")
    result = read_table(tmp_path / "t.txt")
    assert result.names == NAMES[:3]
    assert result.rows == ROWS


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", " ", "   "])
def test_delimiter_is_detected_without_header(tmp_path, delimiter):
    text = format_r_table(delimiter, row_names=False).partition("\n")[2]
    if delimiter != ",":
        text = text.replace(".", ",")
    (tmp_path / "t.txt").write_text(text, "utf-8-sig")
    result = read_table(tmp_path / "t.txt", "x2", header=False)
    assert result.rows == [[*row[:2], row[3], row[2]] for row in ROWS]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"c" "d" "y"\n"1" "a \\"b\\" c" 1 "x"\n', [['a "b" c', 1, "x"]]),
        ("c d y\na  x\nb 2 z\n", [["a", None, "x"], ["b", 2, "z"]]),
    ],
)
def test_space_delimiter_supports_escaped_quotes_and_empty_values(tmp_path, text, expected):
    (tmp_path / "t.txt").write_text(text)
    assert read_table(tmp_path / "t.txt").rows == expected


@given(paddings=st.lists(st.integers(1, 4), min_size=6, max_size=30), block_size=st.integers(1, 60))
def test_aligned_columns_stream_with_any_block_size(tmp_path, monkeypatch, paddings, block_size):
    monkeypatch.setattr(sources, "STREAMING_BLOCK_SIZE", block_size)
    lines = [
        f'{" " * (padding % 2)}{index}{" " * padding}"a  {index}"\n'
        for index, padding in enumerate(paddings)
    ]
    (path := tmp_path / "t.txt").write_text("".join(["c   id\n", *lines]))
    blocks = read_query_blocks(path, {"c": NumberColumn("c")}, ["c", "id"], FileOptions())
    rows = pa.concat_tables(passthrough for _, passthrough in blocks).to_pylist()
    assert rows == [{"c": str(index), "id": f"a  {index}"} for index in range(len(paddings))]
