"""Name the optional dependency group (extra) that provides a missing package."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Add the command that installs `extra` to a `ModuleNotFoundError` in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. This needs the "{extra}" extra of tabgrow: pip install ".[{extra}]" in a '
            "clone.",
            name=error.name,
        ) from error
