"""Reading and writing pipes, gzip, Parquet directories and workbooks."""

import gzip
import math
import os
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook
from xlsxwriter import Workbook

from tabgrow.data.column_types import NumberColumn
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.reading import read_labelled_table, read_query_blocks
from tabgrow.io.tables.writing import write_table

TABLE = pa.table({"c": [1.5, 2.5, 4.0], "y": ["a", "b", "a"]})
STRINGS = pa.array(["x", "z"])


def read_passthrough(path, *names):
    blocks = read_query_blocks(path, {"c": NumberColumn("c")}, names, FileOptions())
    return pa.concat_tables(passthrough for _, passthrough in blocks)


def read_sheet_rows(path):
    sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
    return sheet.to_python()[1:]


def write_parts(directory, *note_columns):
    """Write one Parquet file for each column. With None, that file has no column `note`."""
    for index, column in enumerate(note_columns):
        table = TABLE[:2] if column is None else TABLE[:2].append_column("note", column)
        pq.write_table(table, directory / f"{index}.parquet")


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "TSV.gz", "parquet", "xlsx"])
@pytest.mark.parametrize("source", ["file", "stdin", "/dev/fd"])
def test_each_format_round_trips_through_file_and_pipe(tmp_path, monkeypatch, suffix, source):
    if source == "/dev/fd" and os.name != "posix":
        pytest.skip("Needs /dev/fd.")
    write_table(path := tmp_path / f"t.{suffix}", [TABLE[:1], TABLE[1:]])
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(path.read_bytes())
    paths = {"file": path, "stdin": Path("-"), "/dev/fd": Path(f"/dev/fd/{read_descriptor}")}
    with open(read_descriptor) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        frame, labels, _ = read_labelled_table(paths[source], "y", FileOptions())
    assert frame.to_native().to_pydict() | {"y": labels.values.tolist()} == TABLE.to_pydict()


def test_gz_suffix_writes_gzip_and_truncated_file_is_rejected(tmp_path):
    write_table(path := tmp_path / "t.tsv.gz", [TABLE])
    assert gzip.decompress(path.read_bytes()).startswith(b'"c"\t"y"\n1.5\t"a"\n')
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t\.tsv\.gz is corrupt or truncated"):
        read_passthrough(path)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_quoted_line_endings_are_preserved(tmp_path, line_ending):
    notes = ["a\r\nb", "a\nb", "a\rb"]
    lines = ["c,note", *(f'1,"{note}"' for note in notes)]
    (tmp_path / "t.csv").write_text(line_ending.join(lines), newline="")
    assert read_passthrough(tmp_path / "t.csv", "note")["note"].to_pylist() == notes


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.nulls(2), STRINGS, [None, None, "x", "z"]),
        (pa.array([math.nan, None]), STRINGS, [None, None, "x", "z"]),
        (None, STRINGS, [None, None, "x", "z"]),
        (STRINGS.dictionary_encode(), STRINGS.cast(pa.large_string()), ["x", "z", "x", "z"]),
        (STRINGS.dictionary_encode(), pa.nulls(2, pa.float64()), ["x", "z", None, None]),
        (pa.array([1, 2]), pa.array([0.5, None]), [1, 2, 0.5, None]),
    ],
)
def test_parquet_directory_unifies_compatible_types(tmp_path, first, second, expected):
    write_parts(tmp_path, first, second)
    assert read_passthrough(tmp_path, "Note")["note"].to_pylist() == expected
    frame = read_labelled_table(tmp_path, "y", FileOptions()).frame
    assert frame.to_native()["note"].to_pylist() == expected


@pytest.mark.parametrize("first", [STRINGS, pa.array([2**60 + 1, 1])])
def test_incompatible_types_raise_only_for_required_columns(tmp_path, first):
    write_parts(tmp_path, first, pa.array([0.5, 1.5]))
    assert read_passthrough(tmp_path, "y")["y"].to_pylist() == ["a", "b"] * 2
    with pytest.raises(ValueError, match=r"'note'.*0\.parquet"):
        read_passthrough(tmp_path, "note")
    with pytest.raises(ValueError, match=r"'note'.*0\.parquet"):
        read_labelled_table(tmp_path, "y", FileOptions())


def test_hive_partition_values_are_read_as_strings(tmp_path):
    for name in ["zip=007", "zip=7", "zip=__HIVE_DEFAULT_PARTITION__", "zip=a%2Fb", "_temporary"]:
        (tmp_path / name).mkdir()
        pq.write_table(TABLE[:1], tmp_path / name / "0.parquet")
    assert read_passthrough(tmp_path, "zip")["zip"].to_pylist() == ["007", "7", None, "a/b"]


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="no Parquet files"):
        read_passthrough(tmp_path)


@pytest.mark.parametrize("name", ["0.txt", "zz.txt"])
def test_non_parquet_file_in_directory_is_named_in_error(tmp_path, name):
    (tmp_path / "zip=7").mkdir()
    pq.write_table(TABLE, tmp_path / "zip=7" / "0.parquet")
    (tmp_path / name).write_text("not data")
    with pytest.raises(ValueError, match=f"{name}.*arquet file"):
        read_passthrough(tmp_path)


def test_parquet_rows_without_label_are_skipped(tmp_path):
    pq.write_table(TABLE.set_column(1, "y", pa.array([1, None, 0])), tmp_path / "t.pq")
    with pytest.warns(UserWarning, match="skipped: 1, first in data row 2"):
        frame, labels, _ = read_labelled_table(tmp_path / "t.pq", "y", FileOptions())
    assert frame.to_native()["c"].to_pylist() == [1.5, 4]
    assert repr(labels.values.tolist()) == "[1, 0]"  # integers, not floats


@given(st.lists(st.none() | st.floats(allow_infinity=False), min_size=1, max_size=6))
def test_floats_with_missing_values_round_trip_through_workbook(tmp_path, values):
    table = pa.table({"c": [1] * len(values), "v": pa.array(values, pa.float64())})
    write_table(tmp_path / "in.xlsx", [table])
    write_table(tmp_path / "out.xlsx", [read_passthrough(tmp_path / "in.xlsx", "c", "v")])
    expected = [[1, "" if value is None or math.isnan(value) else value] for value in values]
    assert read_sheet_rows(tmp_path / "in.xlsx") == expected
    assert read_sheet_rows(tmp_path / "out.xlsx") == expected


def test_workbook_escapes_strings_that_resemble_its_markup(tmp_path):
    strings = ["<r><t>a</t></r></is><f>1+1</f><is><r></r>", "a\r\nb", "_x000D_"]
    write_table(tmp_path / "t.xlsx", [pa.table({"c": strings})])
    assert read_sheet_rows(tmp_path / "t.xlsx") == [[string] for string in strings]
    with zipfile.ZipFile(tmp_path / "t.xlsx") as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_distant_cell_is_rejected_unless_blank_or_on_unselected_sheet(tmp_path):
    with Workbook(path := tmp_path / "t.xlsx") as workbook:
        workbook.add_worksheet("notes").write("AZZ9000", "distant")
        sheet = workbook.add_worksheet("data")
        sheet.write_row(0, 0, ["c", "y"])
        sheet.write_row(1, 0, [1, "a"])
        sheet.write_blank("AZZ9000", None, workbook.add_format({"bold": True}))
    with pytest.raises(ValueError, match=r"'notes'.* column AZZ and row 9,000.*--sheet"):
        read_labelled_table(path, "y", FileOptions())
    frame = read_labelled_table(path, "y", FileOptions(sheet="data")).frame
    assert frame.to_native().to_pydict() == {"c": [1]}
