"""Open a file or a pipe as a seekable, decompressed stream, and detect its format."""

import gzip
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from tabgrow.utils.atomic import STANDARD_STREAM

PARQUET_SUFFIXES = {".parquet", ".pq"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
_GZIP_SIGNATURE = b"\x1f\x8b"
_SUFFIX_BY_SIGNATURE = {b"PAR1\x15": ".parquet", b"PK\x03\x04": ".xlsx"}


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the format: ".tsv" for both a.TSV and a.tsv.gz."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def is_parquet(path: Path) -> bool:
    return path != STANDARD_STREAM and (path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES)


@contextmanager
def open_input(path: Path) -> Iterator[tuple[BinaryIO, str]]:
    """Yield a seekable stream of decompressed bytes, and the suffix of their format."""
    with ExitStack() as stack:
        is_stdin = path == STANDARD_STREAM
        stream = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
        if is_stdin or not stream.seekable():
            temporary_file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, temporary_file)
            stream = temporary_file
        try:
            if _read_signature(stream).startswith(_GZIP_SIGNATURE):
                stream = cast(BinaryIO, stack.enter_context(gzip.open(stream)))
            yield stream, _detect_suffix(path, stream)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is corrupt or truncated: {error}.") from error


def _detect_suffix(path: Path, stream: BinaryIO) -> str:
    """The content takes precedence over the name, because a pipe has no suffix."""
    first_bytes = _read_signature(stream)
    for signature, suffix in _SUFFIX_BY_SIGNATURE.items():
        if first_bytes.startswith(signature):
            return suffix
    return get_format_suffix(path)


def _read_signature(stream: BinaryIO) -> bytes:
    stream.seek(0)
    signature = stream.read(8)
    stream.seek(0)
    return signature
