"""Reading text files and workbooks: regional formats, encodings, labels and errors."""

import datetime as dt
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xlsxwriter import Workbook

from tabgrow.data.column_types import DateColumn, NumberColumn
from tabgrow.data.parsing.strings import nullify_missing_tokens
from tabgrow.data.roles import column_inference
from tabgrow.io.tables import sources
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.reading import read_labelled_table, read_query_blocks

CLEAN = """joined,city,spend,churn
2024-01-31,Zürich,1234.5,yes
2024-02-01,"Oslo, east",0.25,no
2023-12-05,Besançon,,no
"""
GERMAN = """joined;city;spend;churn
31.01.2024;Zürich;1.234,5;yes
01.02.2024;Oslo, east;0,25;no
05.12.2023;Besançon;;no
"""
AMERICAN = """joined,city,spend,churn
1/31/2024,Zürich,"$1,234.50",yes
2/1/2024,"Oslo, east",$0.25,no
12/5/2023,Besançon,N/A,no
"""
VARIANTS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16 tabs": GERMAN.replace(";", "\t").encode("utf-16"),
    "german": GERMAN.encode(),
    "british dates": GERMAN.replace(".0", "/0")
    .replace(".12", "/12")
    .replace(".20", "/20")
    .encode(),
    "american": AMERICAN.encode(),
    "title": ("churn,,,\nExported for the board\n\n" + CLEAN).encode(),
    "excel hint": ("sep=;\n" + GERMAN).encode(),
    "empty rows": (CLEAN.replace("yes\n", "yes\n\n,,,\n") + ",,,\n").encode(),
    "empty column": CLEAN.replace("\n", ",\n").encode(),
    "concatenated exports": CLEAN.replace("yes\n", "yes\njoined,city,spend,churn\n").encode(),
    "spaces": GERMAN.replace(";", " ; ").encode(),
    "invisible characters": CLEAN.replace(", ", ",\xa0").replace("ü", "u\u0308\u200b").encode(),
    "no final newline": CLEAN.strip().encode(),
}


EXPECTED_COLUMNS = {
    "joined": ([], [19753, 19754, 19696]),
    "city": (["Besançon", "Oslo, east", "Zürich"], [2, 1, 0]),
    "spend": ([], [1234.5, 0.25, -1]),
}


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(content, task="classification", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        frame, labels, _ = read_labelled_table(path, "churn", FileOptions(**options), task)
        return frame, labels.values

    return read_csv


def encode_columns(frame):
    """Return each column's categories, and its first feature with -1 for missing values."""
    encoded = {}
    for index, name in enumerate(frame.column_labels):
        strings = frame.get_strings(index)
        weight = np.ones(len(strings))
        value_format = frame.formats.get(name, "")
        column = column_inference.infer_column_type(name, strings, weight, None, value_format)
        categories = []
        if column.role == "category":
            column = column_inference.infer_string_role(
                name, nullify_missing_tokens(strings), weight, None, None
            )
            categories = column.categories
        feature = np.nan_to_num(column.encode_strings(strings)[:, 0], nan=-1)
        encoded[name] = (categories, feature.tolist())
    return encoded


@pytest.mark.filterwarnings("ignore:.*are skipped")
@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_are_read_like_clean_file(read_csv, variant):
    X, y = read_csv(VARIANTS[variant])
    assert y.tolist() == ["yes", "no", "no"]
    assert encode_columns(X) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        (
            'c,churn\n"1,234",a\n7,b\n',
            "'c' has '1,234'.*--decimal",
            {"decimal": "point"},
            [1234, 7],
        ),
        ("c;churn\n1.234;a\n7;b\n", "'c' has '1.234'.*--decimal", {"decimal": "comma"}, [1234, 7]),
        ("c,churn\n01/02/1970,a\n", "'c' has '01/02/1970'.*--dates", {"dates": "day-first"}, [31]),
    ],
)
def test_ambiguous_format_requires_option(read_csv, text, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read_csv(text)
    assert encode_columns(read_csv(text, **options)[0])["c"][1] == expected


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_decimal_separator_is_inferred_from_other_column(read_csv, delimiter):
    X, _ = read_csv("c;d;churn\n1.234;0,5;a\n7;1;b\n".replace(";", delimiter))
    assert encode_columns(X)["c"][1] == [1234, 7]


def test_unnamed_index_column_is_skipped_with_warning(read_csv):
    with pytest.warns(UserWarning, match="Column 1 has no name"):
        X, _ = read_csv(",c,churn\n0,5,a\n1,6,b\n")
    assert X.column_labels == ["c"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("10 2", [10, 2]),
        ("1.0 0", [1, 0]),
        ("007 7", ["007", "7"]),
        ("NA EU", ["NA", "EU"]),
        ("- +", ["-", "+"]),
        ("1.1 1.10", ["1.1", "1.10"]),
        ("1.10 1.2", ["1.10", "1.2"]),
        ("1 1.0 1.5", ["1", "1.0", "1.5"]),
        ("1.0 1.5", [1, 1.5]),
    ],
)
def test_labels_become_numbers_only_without_information_loss(read_csv, labels, expected):
    _, y = read_csv("c,churn\n" + "".join(f"1,{label}\n" for label in labels.split()))
    assert y.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("c,churn\n", "a header but no rows"),
        ("a,b\n1,2\n", "no header row with a column named 'churn'"),
        ("c,churn\n1,a\n2,b,3\n", r"has 3 values in data row 2, but 2 columns"),
        ('c,churn\n1,"a\n2,b\n3,a\n', "unclosed quote"),
        ("c,churn\n1,\n2,NA\n", "'churn' of .* has no labels"),
        ("churn,c,churn\n1,0,1\n", "more than one column named .'churn'"),
        (bytes(range(256)) * 9, "not a text table"),
    ],
)
def test_invalid_file_raises_error_with_cause(read_csv, content, message):
    with pytest.raises(ValueError, match=message):
        read_csv(content)


@pytest.mark.parametrize("codes", [["1,2,3", "1,2", "4,5,6"], ["10.0.0.1", "192.168.100.200"]])
def test_codes_with_commas_or_points_are_not_parsed_as_numbers(read_csv, codes):
    X, _ = read_csv("c,d,churn\n" + "".join(f'"{code}",1.234,a\n' for code in codes))
    assert encode_columns(X)["c"][0] == sorted(codes)
    assert set(encode_columns(X)["d"][1]) == {1.234}


@given(
    numbers=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    separators=st.sampled_from([",.", ".,", " ,", "'.", "\N{NARROW NO-BREAK SPACE},"]),
)
def test_numbers_are_parsed_in_every_regional_format(read_csv, numbers, separators):
    amounts = [
        f"{number / 100:,.2f}".translate(str.maketrans(",.", separators)) for number in numbers
    ]
    X, _ = read_csv("c;churn\n" + "".join(f"{amount};a\n" for amount in amounts))
    assert encode_columns(X)["c"][1] == [number / 100 for number in numbers]


def make_labelled_csv(labels, encoding, row_count=40):
    rows = "".join(f"{index / 7:.4f},{labels[index % len(labels)]}\n" for index in range(row_count))
    return f"c,churn\n{rows}".encode(encoding)


@pytest.mark.parametrize("row_count", [4, 3000])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        *(
            (encoding, "płeć 東京 très")
            for encoding in "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32".split()
        ),
        ("cp1252", "très Genève"),
        ("cp1252", "größer Köln"),
        ("cp1252", "España sí"),
        ("cp1252", "Tromsø Oslo"),
        ("cp1252", "m³ kg"),
        ("cp1252", "µg/l ½"),
        ("cp1252", "£ €"),
        ("cp1250", "opłacona zwłoka"),
        ("cp1251", "Москва Пермь"),
        ("cp932", "とうきょう 大阪府"),
        ("utf-8", "<meta/charset=latin-1>é plain"),
    ],
)
def test_encoding_is_detected(read_csv, encoding, labels, row_count):
    content = make_labelled_csv(labels.split(), encoding, row_count)
    assert set(read_csv(content)[1]) == set(normalize("NFKC", labels).split())


def test_windows_1252_file_with_one_accented_letter_is_decoded(read_csv):
    weekdays = ["lunedì", "martedì", "mercoledì", "giovedì", "venerdì"]
    assert set(read_csv(make_labelled_csv(weekdays, "cp1252"))[1]) == set(weekdays)


def test_ambiguous_encoding_requires_option(read_csv):
    # In ISO 8859-2, the byte for ľ is ž.
    content = make_labelled_csv(["Dobrá", "veľmi dobrá"], "cp1250")
    with pytest.raises(ValueError, match=r"ambiguous.*cp1250.*--encoding"):
        read_csv(content)
    assert "veľmi dobrá" in read_csv(content, encoding="cp1250")[1]


def test_encoding_is_detected_after_long_ascii_prefix(read_csv):
    content = "c,churn\n" + "1,plain\n" * 200_000 + "2,très\n"
    for encoding in ("utf-8", "cp1252"):
        assert read_csv(content.encode(encoding))[1][-1] == "très"


@pytest.mark.parametrize(
    ("labels", "task", "last_label"),
    [
        (range(21), "regression", 20),
        (range(20), "classification", 19),
        ([f"{code:03}" for code in range(30)], "classification", "029"),
        ([f"{euros},5 €" for euros in range(9)], "regression", 8.5),
        ([1.5, 2.5] * 9, "classification", 2.5),
    ],
)
def test_task_is_inferred_from_labels(tmp_path, labels, task, last_label):
    (tmp_path / "t.csv").write_text(
        "c;churn\n" + "".join(f"1;{label}\n" for label in labels), "utf-8"
    )
    table = read_labelled_table(tmp_path / "t.csv", "churn", FileOptions())
    assert (table.task, table.labels.values[-1]) == (task, last_label)


def write_sheets(path, **sheets):
    with Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index + 1, 1, row)
    return path


SHEET = [
    ["Churn, exported for the board"],
    [],
    ["joined", "city", "spend", "churn"],
    [dt.date(2024, 1, 31), "Zürich", 1234.5, "yes"],
    [],
    [dt.datetime(2024, 2, 1), "Oslo, east", "0,25", "no"],
    ["5 Dec 2023", " Besançon", "n/a", "no"],
]


@pytest.mark.filterwarnings("ignore:.*are skipped")
def test_workbook_reads_sheet_with_expected_columns(tmp_path):
    path = write_sheets(tmp_path / "t.xlsx", notes=[["Read me"]], data=SHEET, blank=[])
    assert (
        encode_columns(read_labelled_table(path, "churn", FileOptions()).frame) == EXPECTED_COLUMNS
    )
    write_sheets(path, old=[["c", "churn"], [1, "a"]], new=SHEET)
    with pytest.raises(ValueError, match=r"sheets 'old', 'new'.*--sheet"):
        read_labelled_table(path, "churn", FileOptions())
    assert (
        encode_columns(read_labelled_table(path, "churn", FileOptions(sheet="New")).frame)
        == EXPECTED_COLUMNS
    )
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match="is corrupt"):
        read_labelled_table(path, "churn", FileOptions())


def test_numeric_cells_are_preserved_next_to_decimal_commas(tmp_path):
    rows = [["c", "churn"], *([value, "a"] for value in (1.234, 1e-12, "0,5"))]
    table = read_labelled_table(
        write_sheets(tmp_path / "t.xlsx", data=rows), "churn", FileOptions()
    )
    assert encode_columns(table.frame)["c"][1] == [1.234, 1e-12, 0.5]


@pytest.mark.filterwarnings("ignore:Empty rows")
@given(
    values=st.lists(st.text(' a7,"\n', max_size=6), min_size=1, max_size=12),
    block_size=st.integers(1, 40),
)
def test_streaming_preserves_rows_with_any_block_size(tmp_path, monkeypatch, values, block_size):
    monkeypatch.setattr(sources, "STREAMING_BLOCK_SIZE", block_size)
    values = [*values, "last"]
    quoted = ['"' + value.replace('"', '""') + '"' for value in values]
    (tmp_path / "t.csv").write_text("c,id\n" + "".join(f",{value}\n" for value in quoted) + ",\n")
    blocks = read_query_blocks(tmp_path / "t.csv", {"c": NumberColumn("c")}, ["id"], FileOptions())
    actual = pa.concat_tables(passthrough for _, passthrough in blocks)["id"].to_pylist()
    assert [value.strip() for value in actual] == [value.strip() for value in values]


def test_later_block_that_contradicts_assumed_format_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "STREAMING_BLOCK_SIZE", 5)
    columns = {"c": DateColumn("c", date_order="day-first", parts=["days"])}
    (tmp_path / "t.csv").write_text("c\n01/02/2024\n01/31/2024\n")
    with pytest.raises(ValueError, match=r"'01/02/2024'.*--dates"):
        list(read_query_blocks(tmp_path / "t.csv", columns, [], FileOptions()))
    blocks = read_query_blocks(tmp_path / "t.csv", columns, [], FileOptions(dates="month-first"))
    assert {frame.formats["c"] for frame, _ in blocks} == {"month-first"}


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(sources.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 10 GiB"):
        read_labelled_table(tmp_path / "t.csv", "churn", FileOptions())
