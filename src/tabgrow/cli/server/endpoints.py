"""Run the model on a request, in a worker pool that only requests of similar size share."""

from collections.abc import Callable

from anyio import CapacityLimiter, to_thread

from tabgrow.cli.server.errors import OverloadError, RequestError
from tabgrow.cli.server.records import Columns, Record, RecordParser, encode_records
from tabgrow.utils.diagnostics import UnparsableValueWarning, handle_warnings

MAX_INLINE_BYTES = 2**13  # a compact model predicts these in less time than a thread handoff takes
MAX_SMALL_BODY_BYTES = 2**16  # parsed on the event loop, so that the row count selects the pool
WORKERS_PER_POOL = 2
MAX_QUEUED_REQUESTS = 64  # in each pool


class WorkerPool:
    def __init__(self) -> None:
        self._limiter = CapacityLimiter(WORKERS_PER_POOL)
        self._request_count = 0

    async def run_job[Input](self, job: Callable[[Input], bytes], argument: Input) -> bytes:
        if self._request_count >= WORKERS_PER_POOL + MAX_QUEUED_REQUESTS:
            raise OverloadError(f"{MAX_QUEUED_REQUESTS} requests of this size are queued already.")
        self._request_count += 1
        try:
            return await to_thread.run_sync(job, argument, limiter=self._limiter)
        except Exception as error:
            # The traceback and anyio's future form a reference cycle, which would keep the
            # request's body in memory until the next garbage collection.
            error.__traceback__ = None
            raise
        finally:
            self._request_count -= 1


class ModelEndpoint:
    """Maps a request body to a response body. With `allow_inline`, tiny ones skip the pools."""

    def __init__(
        self,
        compute_columns: Callable[[list[Record]], Columns],
        parser: RecordParser,
        max_rows: int,
        allow_inline: bool = False,
    ) -> None:
        self._compute_columns = compute_columns
        self._parser = parser
        self.max_rows = max_rows
        self._allow_inline = allow_inline
        self._single_row_pool = WorkerPool()
        self._small_body_pool = WorkerPool()
        self._large_body_pool = WorkerPool()

    async def handle_body(self, body: bytearray) -> bytes:
        if len(body) > MAX_SMALL_BODY_BYTES:
            # A record has one opening brace, unless its strings contain more.
            is_single_row = body.find(b"{", body.find(b"{") + 1) < 0
            pool = self._small_body_pool if is_single_row else self._large_body_pool
            return await pool.run_job(self._process_body, body)
        records = self._parser.parse_records(body, self.max_rows)
        if self._allow_inline and len(body) <= MAX_INLINE_BYTES:
            return self._process_records(records)
        pool = self._single_row_pool if len(records) <= 1 else self._small_body_pool
        return await pool.run_job(self._process_records, records)

    def _process_body(self, body: bytearray) -> bytes:
        return self._process_records(self._parser.parse_records(body, self.max_rows))

    def _process_records(self, records: list[Record]) -> bytes:
        if not records:
            return b"[]"
        try:
            with handle_warnings(_reject_unparsable_value):
                columns = self._compute_columns(records)
        except ValueError as error:  # the message names the column
            raise RequestError(422, str(error)) from None
        return encode_records(columns)


def _reject_unparsable_value(warning: Warning) -> None:
    """Other warnings are discarded, as they may quote request values."""
    if isinstance(warning, UnparsableValueWarning):
        raise RequestError(422, str(warning))
