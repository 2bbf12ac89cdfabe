"""Ignore other libraries' warnings in one thread. For tabgrow's own, see `diagnostics.py`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tabgrow.utils.diagnostics import suppress_warnings

_is_ignoring: ContextVar[bool] = ContextVar("is_ignoring_warnings", default=False)


class _ContextualCategory(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_ignoring.get()


class _IgnoredWarning(Warning, metaclass=_ContextualCategory):
    """As a filter's category, matches every warning inside `ignore_all_warnings` and no other."""


@contextmanager
def ignore_all_warnings() -> Iterator[None]:
    """Ignore every warning of the calling thread or asyncio task in this block.

    `warnings.catch_warnings` replaces the process-wide filter list, so overlapping blocks in two
    threads restore the wrong list. This adds one entry to the list, and removes that entry.
    """
    filters = warnings.filters
    assert isinstance(filters, list)
    entry = ("ignore", None, _IgnoredWarning, None, 0)
    token = _is_ignoring.set(True)
    filters.insert(0, entry)
    try:
        with suppress_warnings():
            yield
    finally:
        with suppress(ValueError):  # after `warnings.resetwarnings`
            filters.remove(entry)
        _is_ignoring.reset(token)
