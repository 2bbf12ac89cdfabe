"""aiohttp's low-level server, with a connection limit and a graceful shutdown."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from tabgrow.cli.server.bodies import BLOCK_BYTES, IDLE_TIMEOUT_SECONDS, JsonResponse, send_response

type Application = Callable[[web.BaseRequest], Awaitable[JsonResponse]]

MAX_CONNECTIONS = 2000
RESERVED_FILE_DESCRIPTORS = 64  # for the event loop, lazy imports and connections being closed


def reserve_file_descriptors() -> int:
    """Raise the soft limit on open files as needed. Return how many connections it allows."""
    if sys.platform == "win32":  # has no such limit on sockets
        return MAX_CONNECTIONS
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = MAX_CONNECTIONS + RESERVED_FILE_DESCRIPTORS
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return max(limit - RESERVED_FILE_DESCRIPTORS, limit // 4)


class HttpServer(web.Server):
    """Beyond `max_connections`, a new connection evicts the least recently used one."""

    def __init__(self, application: Application, max_connections: int) -> None:
        # aiohttp logs a malformed request with its bytes, so it gets a disabled logger.
        null_logger = logging.Logger("aiohttp", logging.CRITICAL + 1)
        super().__init__(
            self._handle_request,
            logger=null_logger,
            access_log=None,
            keepalive_timeout=IDLE_TIMEOUT_SECONDS,  # runs until a request's headers are complete
            lingering_time=0,  # `send_response` discards unread bodies
            read_bufsize=BLOCK_BYTES,
            auto_decompress=False,
        )
        self._application = application
        self._max_connections = max_connections
        self._transports: dict[web.RequestHandler, asyncio.Transport] = {}  # in LRU order
        self._active_requests: dict[web.RequestHandler, web.BaseRequest] = {}
        self._is_stopping = False

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        # Unsent bytes then always block `send_response`, so that its timeout covers them.
        transport.set_write_buffer_limits(high=0)
        self._transports[handler] = transport
        if len(self._transports) > self._max_connections:
            self._transports.pop(next(filter(self._is_evictable, self._transports))).abort()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._transports.pop(handler, None)

    async def drain_connections(
        self, timeout_seconds: float, is_forced: Callable[[], bool]
    ) -> None:
        """Close each connection once it has no request in flight.

        aiohttp's own `shutdown` stops reading, which would drop a request whose body is in transit.
        """
        self._is_stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self._transports and not is_forced():
                    await asyncio.sleep(0.1)
                    for handler in self._transports.keys() - self._active_requests.keys():
                        handler.force_close()
        for transport in list(self._transports.values()):
            transport.abort()

    def _is_evictable(self, handler: web.RequestHandler) -> bool:
        """A connection that has sent a complete request is kept until it has the response."""
        request = self._active_requests.get(handler)
        return request is None or not request.content.is_eof()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = request.protocol
        self._active_requests[handler] = request
        if handler in self._transports:
            self._transports[handler] = self._transports.pop(handler)
        try:
            content = await self._application(request)
            return await send_response(request, content, keep_alive=not self._is_stopping)
        finally:
            del self._active_requests[handler]
