"""Print results to standard output and messages to standard error."""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path

from tabgrow.utils.atomic import find_descriptor

_STDOUT_DESCRIPTOR = 1


def configure_output_encoding() -> None:
    """Write UTF-8 to files and pipes, for which Windows defaults to a legacy encoding."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def print_message(message: str) -> None:
    print(_escape_control_characters(message), file=sys.stderr)


def print_result(result: object) -> None:
    print(_escape_control_characters(str(result)))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` in left-aligned columns."""
    text_rows = [
        [_escape_control_characters(str(value).replace("\n", " ")) for value in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def redirect_stdout_if_used(*outputs: Path | None) -> AbstractContextManager[object]:
    """Redirect results to standard error, if one of `outputs` is standard output."""
    is_used = any(output and find_descriptor(output) == _STDOUT_DESCRIPTOR for output in outputs)
    return redirect_stdout(sys.stderr if is_used else sys.stdout)


def _escape_control_characters(text: str) -> str:
    """Prevent a name from a file from sending escape sequences to the terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in text
    )
