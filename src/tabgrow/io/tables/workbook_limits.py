"""Reject workbooks that would exhaust memory, before they are parsed."""

import re
import zipfile
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from string import ascii_uppercase, digits
from typing import IO, BinaryIO
from xml.etree import ElementTree

MAX_UNCOMPRESSED_BYTES = 2 * 2**30  # a full sheet of 40 columns has fewer
MAX_EMPTY_CELLS = 2**21  # plus one for each byte of the sheet's XML
_CHUNK_BYTES = 2**20
_OVERLAP_BYTES = 500  # for an element that spans two chunks
# The reference of a non-empty cell, as in <c r="B7"><v>.
_CELL_REFERENCE = re.compile(rb""" r=["']([A-Z]+\d+)[^>]*(?<!/)>\s*<[^/]""")


def check_uncompressed_size(path: Path, stream: BinaryIO) -> None:
    if not zipfile.is_zipfile(stream):
        return
    with zipfile.ZipFile(stream) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_UNCOMPRESSED_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes when decompressed, and the limit is "
            f"{MAX_UNCOMPRESSED_BYTES >> 30} GiB. Save the sheet as CSV."
        )


def check_sheet_dimensions(path: Path, stream: BinaryIO, sheet_names: Sequence[str]) -> None:
    """Reject a large sparse sheet: calamine allocates every cell up to the last non-empty one."""
    if not zipfile.is_zipfile(stream):
        return
    with zipfile.ZipFile(stream) as archive:
        for name, member in _find_sheet_members(archive, sheet_names).items():
            with archive.open(member) as file:
                last_column, row_count = _scan_dimensions(file)
            # Column letters are a number in bijective base 26: A is 1, and AA is 27.
            column_count = reduce(lambda count, code: 26 * count + code - 64, last_column, 0)
            if column_count * row_count > MAX_EMPTY_CELLS + member.file_size:
                raise ValueError(
                    f"Sheet {name!r} of {path} extends to column {last_column.decode()} and row "
                    f"{row_count:,}, but is nearly empty. Delete the cells outside the table, or "
                    "select another sheet with --sheet."
                )


def _scan_dimensions(sheet_xml: IO[bytes]) -> tuple[bytes, int]:
    """Return the letters of the last non-empty column, and the number of the last such row."""
    last_column = b""
    last_row = 0
    overlap = b""
    while chunk := sheet_xml.read(_CHUNK_BYTES):
        references = b" ".join(_CELL_REFERENCE.findall(overlap + chunk))
        columns = {last_column, *references.translate(None, digits.encode()).split()}
        rows = set(references.translate(None, ascii_uppercase.encode()).split())
        last_column = max(columns, key=lambda letters: (len(letters), letters))
        last_row = max([last_row, *map(int, rows)])
        overlap = chunk[-_OVERLAP_BYTES:]
    return last_column, last_row


def _find_sheet_members(
    archive: zipfile.ZipFile, sheet_names: Sequence[str]
) -> dict[str, zipfile.ZipInfo]:
    """Return the archive member of each sheet of an xlsx file, and none for other formats."""
    members = {Path(member.filename).name.lower(): member for member in archive.infolist()}
    if "workbook.xml" not in members:
        return {}
    relationships = ElementTree.fromstring(archive.read(members["workbook.xml.rels"]))
    file_names = {
        relationship.get("Id"): Path(relationship.get("Target", "")).name.lower()
        for relationship in relationships
    }
    return {
        element.attrib["name"]: members[file_names[value]]
        for element in ElementTree.fromstring(archive.read(members["workbook.xml"])).iter()
        if element.get("name") in sheet_names
        for key, value in element.items()
        if key.endswith("}id") and file_names.get(value) in members
    }
