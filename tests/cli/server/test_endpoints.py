"""The worker pools and the warning handling of an endpoint, without a server process."""

import asyncio
import gc
import json
import threading
import warnings
import weakref

import numpy as np
import pytest

from tabgrow.cli.server.endpoints import MAX_QUEUED_REQUESTS, WORKERS_PER_POOL, ModelEndpoint
from tabgrow.cli.server.errors import OverloadError, RequestError
from tabgrow.cli.server.records import RecordParser
from tabgrow.utils.diagnostics import UnparsableValueWarning, emit_warning

TIMEOUT_SECONDS = 60  # only so that a failing test does not hang


@pytest.fixture
def create_endpoint(full_regressor):
    parser = RecordParser(full_regressor.column_resolver_, full_regressor.columns_)
    return lambda compute_columns: ModelEndpoint(compute_columns, parser, max_rows=10_000)


def encode_body(records):
    return bytearray(json.dumps(records).encode())


@pytest.mark.parametrize("filter_action", ["ignore", "error"])
def test_422_depends_on_warning_category_only(create_endpoint, records, filter_action):
    def compute_columns(rows):
        emit_warning("Column 'age' holds numbers, so 'x' count as missing.")
        if len(rows) > 1:
            emit_warning("Any text.", UnparsableValueWarning)
        return {"prediction": np.zeros(1)}

    endpoint = create_endpoint(compute_columns)
    with warnings.catch_warnings(action=filter_action):
        response = asyncio.run(endpoint.handle_body(encode_body(records[:1])))
        assert json.loads(response) == [{"prediction": 0}]
        with pytest.raises(RequestError, match="Any text") as error:
            asyncio.run(endpoint.handle_body(encode_body(records[:2])))
    assert error.value.status == 422


@pytest.mark.parametrize(("row_count", "padding_bytes"), [(100, 0), (600, 0), (600, 2**17)])
def test_single_row_does_not_queue_behind_large_requests(
    create_endpoint, records, row_count, padding_bytes
):
    release_event = threading.Event()

    def compute_columns(rows):
        assert len(rows) == 1 or release_event.wait(TIMEOUT_SECONDS)
        return {"prediction": np.arange(len(rows))}

    async def send_requests():
        endpoint = create_endpoint(compute_columns)
        large_body = encode_body((records * 3)[:row_count])
        tasks = [
            asyncio.create_task(endpoint.handle_body(large_body))
            for _ in range(WORKERS_PER_POOL + MAX_QUEUED_REQUESTS)
        ]
        await asyncio.sleep(0)
        try:
            with pytest.raises(OverloadError):
                await endpoint.handle_body(large_body)
            response = await endpoint.handle_body(encode_body(records[:1]) + b" " * padding_bytes)
            assert json.loads(response) == [{"prediction": 0}]
            assert not any(task.done() for task in tasks)
        finally:
            release_event.set()
        return await asyncio.gather(*tasks)

    (response,) = set(asyncio.run(send_requests()))
    assert [row["prediction"] for row in json.loads(response)] == list(range(row_count))


def test_rejected_body_is_freed_without_garbage_collection(create_endpoint, records, wait_until):
    class Body(bytearray):
        """Supports weak references."""

    def reject_rows(rows):
        emit_warning("Invalid value.", UnparsableValueWarning)

    async def send_body():
        body = Body(encode_body(records * 5))
        with pytest.raises(RequestError):
            await create_endpoint(reject_rows).handle_body(body)
        return weakref.ref(body)

    gc.disable()
    try:
        body_reference = asyncio.run(send_body())
        wait_until(lambda: body_reference() is None)
    finally:
        gc.enable()
