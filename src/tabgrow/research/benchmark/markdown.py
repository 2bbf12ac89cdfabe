"""Format results as Markdown tables."""

from collections.abc import Iterable, Sequence

import pandas as pd


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(_format_row, [header, ["---"] * len(header), *rows]))


def format_frame(title: str, frame: pd.DataFrame) -> str:
    """Format a frame of strings. Its index becomes the first column, with `title` as header."""
    return format_table([title, *frame.columns], frame.itertuples(name=None))


def format_numbers(title: str, frame: pd.DataFrame, decimals: int) -> str:
    return format_frame(title, frame.map(lambda value: f"{value:.{decimals}f}"))


def _format_row(values: Sequence[str]) -> str:
    escaped_values = (value.replace("|", "\\|") for value in values)
    return f"| {' | '.join(escaped_values)} |"
