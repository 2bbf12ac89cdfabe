"""Reject an output path whose suffix names a format that tabgrow does not write."""

import mimetypes
from pathlib import Path

from tabgrow.io.tables.streams import PARQUET_SUFFIXES, get_format_suffix

_WRITTEN_FORMATS = {".csv": "CSV", ".tsv": "TSV", ".xlsx": "xlsx"} | dict.fromkeys(
    PARQUET_SUFFIXES, "Parquet"
)
# The data formats and archives, most of which `mimetypes` does not know.
_OTHER_FORMATS = {
    suffix: name
    for name, suffixes in {
        "JSON": ".json .geojson",
        "JSON Lines": ".jsonl .ndjson",
        "Arrow IPC": ".arrow .arrows .feather .ipc",
        "Avro": ".avro",
        "ORC": ".orc",
        "HDF5": ".h5 .hdf .hdf5",
        "NumPy": ".npy .npz",
        "pickle": ".pkl .pickle .joblib",
        "database": ".db .sqlite .sqlite3 .duckdb .dbf .sql",
        "spreadsheet": ".xls .xlsb .xlsm .ods .numbers",
        "statistical package": ".arff .dta .mat .rda .rdata .rds .sas7bdat .sav .xpt",
        "YAML": ".yaml .yml",
        "model": ".tabgrow .onnx",
        "compressed": ".7z .br .bz2 .lz4 .snappy .tgz .xz .zip .zst .zstd",
    }.items()
    for suffix in suffixes.split()
}
_GENERIC_MEDIA_TYPES = ("text/plain", "application/octet-stream")


def check_output_format(path: Path, is_directory: bool = False) -> None:
    """Raise an error for an unsupported format.

    A suffix that names no format selects CSV for a file, and Parquet for a directory.
    """
    suffix = get_format_suffix(path)
    if (name := _get_format_name(suffix)) is None:
        return
    if is_directory and suffix not in PARQUET_SUFFIXES:
        hint = "A cluster writes a directory of Parquet files: use .parquet or no suffix."
    elif suffix not in _WRITTEN_FORMATS:
        hint = "Use .csv, .tsv, .parquet or .xlsx, optionally followed by .gz."
    else:
        return
    raise ValueError(f"Cannot write {path}: the {name} format ({suffix}) is not supported. {hint}")


def _get_format_name(suffix: str) -> str | None:
    if not suffix or suffix in _WRITTEN_FORMATS or suffix in _OTHER_FORMATS:
        return (_WRITTEN_FORMATS | _OTHER_FORMATS).get(suffix)
    # A new instance has Python's built-in table only, so the result is the same on every system.
    media_type = mimetypes.MimeTypes().guess_file_type(f"output{suffix}")[0]
    return None if media_type in _GENERIC_MEDIA_TYPES else media_type
