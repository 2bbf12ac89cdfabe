"""Emit warnings that a caller can intercept without changing the process-wide warning filters.

`warnings.catch_warnings` is not thread-safe. A handler set here is local to the calling thread or
asyncio task.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

type WarningHandler = Callable[[Warning], None]

_handler: ContextVar[WarningHandler | None] = ContextVar("warning_handler", default=None)


class UnparsableValueWarning(UserWarning):
    """A column has values that its type cannot represent, so they count as missing."""


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Pass a warning to the current handler, or else issue it from the user's calling line."""
    handler = _handler.get()
    if handler is None:
        # PyTorch's decorators wrap the estimators' methods.
        packages = filter(None, map(sys.modules.get, ("tabgrow", "torch")))
        prefixes = tuple(package.__path__[0] + os.sep for package in packages)
        warnings.warn(message, category, skip_file_prefixes=prefixes)
    else:
        handler(category(message))


@contextmanager
def handle_warnings(handler: WarningHandler) -> Iterator[None]:
    """Send each `emit_warning` in this block to `handler`, which may raise an exception."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def suppress_warnings() -> AbstractContextManager[None]:
    """Discard each `emit_warning` in this block."""
    return handle_warnings(lambda _: None)
