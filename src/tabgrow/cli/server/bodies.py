"""Read and write message bodies, with limits on size, total memory and transfer rate."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from tabgrow.cli.server.errors import OverloadError, RequestError

# A client has IDLE_TIMEOUT_SECONDS for a request's headers, and again for each block of a body.
IDLE_TIMEOUT_SECONDS = 10
BLOCK_BYTES = 2**16
DISCARD_TIMEOUT_SECONDS = 60
MIN_BUDGET_BYTES = 2**28


class JsonResponse(NamedTuple):
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = {}


class BodyReader:
    """Buffers request bodies of up to `max_body_bytes`, within a budget shared by all requests.

    The first block of each body is exempt, so large uploads cannot lock out small requests.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._budget_bytes = max(MIN_BUDGET_BYTES, 4 * max_body_bytes)
        self._reserved_bytes: dict[int, int] = {}  # by the id() of the request

    async def read_body(self, request: web.BaseRequest) -> bytearray:
        """Return the whole body. The caller must call `release_body`, also after an error."""
        body = bytearray()

        def append_chunk(chunk: bytes) -> None:
            size = len(body) + len(chunk)
            self._check_size(size)
            if size > BLOCK_BYTES:
                self._reserve_bytes(request, size)
            body.extend(chunk)

        self._check_size(request.content_length or 0)
        try:
            if _expects_continue(request) and request.transport is not None:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await _receive_body(request, append_chunk)
        except TimeoutError:
            detail = (
                f"The request body must arrive at {BLOCK_BYTES:,} bytes or more in "
                f"{IDLE_TIMEOUT_SECONDS} seconds, but stalled after {len(body):,} bytes."
            )
            raise RequestError(408, detail) from None
        except OSError, HttpProcessingError, web.RequestPayloadError:
            body.clear()  # the stream keeps the exception, and its traceback refers to `body`
            raise RequestError(400, "The request body is truncated or malformed.") from None
        return body

    def release_body(self, request: web.BaseRequest) -> None:
        self._reserved_bytes.pop(id(request), None)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            detail = f"The request body exceeds {self._max_body_bytes:,} bytes (--max-mib)."
            raise RequestError(413, detail)

    def _reserve_bytes(self, request: web.BaseRequest, size: int) -> None:
        self._reserved_bytes[id(request)] = size
        if sum(self._reserved_bytes.values()) > self._budget_bytes:
            self.release_body(request)
            raise OverloadError(f"Request bodies in flight exceed {self._budget_bytes:,} bytes.")


async def send_response(
    request: web.BaseRequest, content: JsonResponse, keep_alive: bool
) -> web.StreamResponse:
    """Write `content`, then discard any unread part of the request body.

    Closing a socket with unread data resets the connection, and the client loses the response
    (RFC 9112, section 9.6).
    """
    body, status, headers = content
    headers = {"Content-Type": "application/json", "Server": "tabgrow", **headers}
    is_streamed = len(body) > BLOCK_BYTES and request.method != "HEAD"
    if is_streamed:
        response = web.StreamResponse(status=status, headers=headers)
        response.content_length = len(body)
    else:
        response = web.Response(body=body, status=status, headers=headers)
    is_incomplete = not request.content.is_eof()
    timed_out = status == 408
    # A client that waits for 100 Continue may never send the body, so the framing is unknown.
    if not keep_alive or timed_out or (is_incomplete and _expects_continue(request)):
        response.force_close()
    if (transport := request.transport) is None:
        return response
    try:
        await response.prepare(request)
        for offset in range(0, len(body) if is_streamed else 0, BLOCK_BYTES):
            async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                await response.write(body[offset : offset + BLOCK_BYTES])
        async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
            await response.write_eof()
        if not request.content.at_eof() and not timed_out:
            if not response.keep_alive and not transport.is_closing():
                transport.write_eof()
            async with asyncio.timeout(DISCARD_TIMEOUT_SECONDS):
                await _receive_body(request, lambda _: None)
    except OSError, HttpProcessingError, web.RequestPayloadError:  # OSError includes TimeoutError
        transport.abort()
    return response


def _expects_continue(request: web.BaseRequest) -> bool:
    expectation = request.headers.get("Expect", "")
    return expectation.lower() == "100-continue" and request.version >= HttpVersion11


async def _receive_body(request: web.BaseRequest, consume_chunk: Callable[[bytes], None]) -> None:
    """Raise TimeoutError unless each block arrives within IDLE_TIMEOUT_SECONDS."""
    stream = request.content
    if stream.is_eof():  # fully buffered already, so no timer is needed
        consume_chunk(stream.read_nowait())
    while not stream.at_eof():
        received_bytes = 0
        async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
            while received_bytes < BLOCK_BYTES and (chunk := await stream.readany()):
                received_bytes += len(chunk)
                consume_chunk(chunk)
