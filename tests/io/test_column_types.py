"""Column types survive reading a file and `--keep`, and output suffixes are validated."""

import csv
import zipfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook
from xlsxwriter import Workbook

from tabgrow.cli import main
from tabgrow.data.column_types import NumberColumn
from tabgrow.io.predictions import append_output_columns, compute_prediction_columns
from tabgrow.io.tables import parquet
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.output_formats import check_output_format
from tabgrow.io.tables.reading import read_labelled_table, read_query_blocks
from tabgrow.io.tables.writing import write_table


def copy_column(source, output):
    """Copy the column `k` as --keep does, and return its values in `output`."""
    blocks = read_query_blocks(source, {"c": NumberColumn("c")}, ["k"], FileOptions())
    write_table(output, (passthrough for _, passthrough in blocks))
    if output.suffix == ".parquet":
        return pq.read_table(output)["k"].to_pylist()
    if output.suffix == ".xlsx":
        sheet = CalamineWorkbook.from_path(output).get_sheet_by_index(0, load_merged_cells=False)
        return [row[0] for row in sheet.to_python()[1:]]
    return [row[0] for row in csv.reader(output.read_text("utf-8").splitlines()[1:])]


def write_parquet(path, column, **options):
    pq.write_table(pa.table({"c": np.arange(len(column)), "k": column}), path, **options)
    return path


@pytest.mark.parametrize("first_hour", [0, 23])
def test_workbook_keeps_time_of_day_next_to_midnight(tmp_path, first_hour):
    times = [datetime(2023, 7, 1, first_hour) + timedelta(hours=step) for step in range(3)]
    with Workbook(path := tmp_path / "t.xlsx", {"default_date_format": "d/m/yy h:mm"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([("c", "k"), *zip([5, 3, 4], times, strict=True)]):
            sheet.write_row(index, 0, row)
    expected = [f"{value}.000000" for value in times]
    assert read_labelled_table(path, "c", FileOptions()).frame.get_display_values(0) == expected
    assert copy_column(path, tmp_path / "out.csv") == expected


def test_int96_timestamps_cover_years_1_to_9999(tmp_path):
    times = [datetime(1, 1, 1), datetime(2024, 2, 3, 4, 5, 6, 7), datetime(9999, 12, 31)]
    (directory := tmp_path / "parts").mkdir()
    path = write_parquet(directory / "0.parquet", times, use_deprecated_int96_timestamps=True)
    for source in (path, directory):
        assert copy_column(source, tmp_path / "out.parquet") == times
        frame = read_labelled_table(source, "c", FileOptions()).frame
        assert frame.to_native()["k"].to_pylist() == times
    part = parquet.list_parts(directory)[0]._replace(row_groups=[0])  # as a cluster worker reads
    assert next(parquet.read_part(part))["k"].to_pylist() == times


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize(("zone", "minutes"), [("Asia/Kolkata", 330), ("-03:00", -180), ("UTC", 0)])
def test_keep_preserves_time_zone(tmp_path, suffix, zone, minutes):
    times = [datetime(2024, 6, 1, 22, 0, 1, 5, UTC), datetime(1800, 1, 1, tzinfo=UTC)]
    path = write_parquet(tmp_path / "t.parquet", pa.array(times, pa.timestamp("us", zone)))
    values = copy_column(path, tmp_path / f"out.{suffix}")
    values = values if suffix == "parquet" else [*map(datetime.fromisoformat, values)]
    assert values == times
    assert values[0].utcoffset() == timedelta(minutes=minutes)


@pytest.mark.filterwarnings("ignore:Rows without a label")
@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", "b", None], pa.string_view()),
        pa.array([UUID(int=1), UUID(int=2), None]),
        pa.array([0.5, 1.5, None], pa.float16()),
        pa.array([Decimal("0.5"), Decimal("1.5"), None], pa.decimal32(3, 1)),
        pa.array([2**60 + 1, 2**60 + 2, None]),
    ],
)
def test_parquet_column_works_as_label_and_passthrough_column(tmp_path, column):
    path = write_parquet(tmp_path / "t.parquet", column)
    expected = [str(value) for value in column.to_pylist()[:2]]
    labels = read_labelled_table(path, "k", FileOptions(), "classification").labels.values
    assert [*map(str, labels)] == expected
    for suffix in ("csv", "xlsx", "parquet"):
        path = write_parquet(tmp_path / "t.parquet", column[:2])
        assert [*map(str, copy_column(path, tmp_path / f"out.{suffix}"))] == expected


def test_unsupported_parquet_column_raises_error_with_column_name(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", [[1], [2]])
    with pytest.raises(ValueError, match=r"'k'.* lists"):
        copy_column(path, tmp_path / "out.csv")
    with pytest.raises(ValueError, match=r"'k'.* lists"):
        read_labelled_table(path, "k", FileOptions())
    pl.DataFrame({"c": [1], "k": [2]}, {"c": int, "k": pl.Int128}).write_parquet(path)
    with pytest.raises(ValueError, match=r"see 'k'\. Cast 128-bit"):
        read_labelled_table(path, "c", FileOptions())


@pytest.mark.parametrize(
    "classes", [[1, 2**70], [datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)]]
)
def test_classes_without_common_arrow_type_are_written_as_strings(classes):
    model = SimpleNamespace(
        target_=SimpleNamespace(regression=False),
        classes_=np.array(classes, object),
        predict_proba=lambda _: np.eye(2),
    )
    table = append_output_columns(pa.table({}), compute_prediction_columns(model, None, ()))
    assert table["prediction"].to_pylist() == [*map(str, classes)]


@pytest.mark.parametrize("command", ["predict", "explain"])
@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("out.jsonl", "JSON Lines"),
        ("out.NDJSON.gz", "JSON Lines"),
        ("out.feather", "Arrow IPC"),
        ("out.xls", "spreadsheet"),
        ("out.csv.zst", "compressed"),
        ("out.html", "text/html"),
    ],
)
def test_unsupported_output_format_is_rejected_first(tmp_path, capsys, command, name, format_name):
    assert main([command, "missing.tabgrow", "missing.csv", "-o", str(tmp_path / name)]) == 1
    message = capsys.readouterr().err
    assert format_name in message
    assert ".csv, .tsv, .parquet or .xlsx" in message
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out", "out.txt", "out.dat", "out.2024-05"])
def test_suffix_without_format_writes_csv(tmp_path, name):
    write_table(tmp_path / name, [pa.table({"a": [1], "b": [2]})])
    assert (tmp_path / name).read_text() == '"a","b"\n1,2\n'


def test_cluster_output_must_not_name_another_format():
    check_output_format(Path("scores.parquet"), is_directory=True)
    with pytest.raises(ValueError, match=r"CSV.*directory of Parquet"):
        check_output_format(Path("scores.csv"), is_directory=True)


def test_workbook_above_zip_size_limit_is_written(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "t.parquet", np.arange(500))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    assert copy_column(path, tmp_path / "out.xlsx") == list(range(500))
