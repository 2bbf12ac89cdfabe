"""Error responses, and a log of unexpected exceptions that contains no request data."""

import logging
from collections.abc import Mapping


class RequestError(Exception):
    """Ends a request with an HTTP error `status`. `detail` is sent to the client, never logged."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers or {}


class OverloadError(RequestError):
    """A 503 response that asks the client to retry."""

    def __init__(self, detail: str) -> None:
        super().__init__(503, detail, {"Retry-After": "1"})


def log_exception_type(error: BaseException | None) -> None:
    """Log only the class name, as the message and the traceback may contain request values."""
    logging.getLogger(__name__).error("A request failed: %s.", type(error).__name__)
