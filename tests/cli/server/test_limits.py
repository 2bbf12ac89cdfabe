"""Timeouts, and the limits on connections and on memory for request bodies."""

import json
import os
import select
import socket
from contextlib import ExitStack, suppress

import pytest


def list_readable(connections):
    return select.select(connections, [], [], 0)[0]


def test_idle_and_slow_connections_time_out(start_server, wait_until):
    server = start_server(idle_timeout_seconds=2)
    response_prefixes = {
        b"": b"",
        b"POST /predict HTTP/1.1\r\nHost: loc": b"",
        server.format_headers(2) + b"[]": b"HTTP/1.1 200",
        server.format_headers(1000) + b"[": b"HTTP/1.1 408",
        server.format_headers(2**30) + b"[": b"HTTP/1.1 413",
    }
    with ExitStack() as stack:
        idle_connections = {
            data: stack.enter_context(server.open_connection(data)) for data in response_prefixes
        }
        # A body and a header that continue to arrive, but only one byte at a time.
        for data in (server.format_headers(10**6), b"GET /health HTTP/1.1\r\nName: "):
            with server.open_connection(data) as connection, suppress(ConnectionError):
                wait_until(lambda: connection.send(b"x") and list_readable([connection]))
        for data, expected in response_prefixes.items():
            assert idle_connections[data].read_until_closed()[:12] == expected
        assert server.terminate() == (0, "")


PADDED_PREDICTIONS = """
import numpy as np
from tabgrow.cli.server import app
def predict_padded_indices(model, records, **options):
    labels = [str(index).ljust(2**16) for index in range(len(records))]
    return {"prediction": np.array(labels, object)}
app.compute_prediction_columns = predict_padded_indices
"""


def test_large_response_is_complete_and_stalled_reader_times_out(start_server, records):
    server = start_server(idle_timeout_seconds=2, setup_code=PADDED_PREDICTIONS)
    status, rows = server.send_request("/predict", records[:10])
    assert status == 200
    assert rows == [{"prediction": str(index).ljust(2**16)} for index in range(10)]

    body = json.dumps(records).encode()  # the response has 13 MB, which exceeds the socket buffers
    with server.open_connection(server.format_headers(len(body)) + body) as connection:
        assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert server.terminate() == (0, "")  # without the timeout, this would take two minutes
        assert not connection.read_until_closed().endswith(b"]")


@pytest.mark.skipif(os.name != "posix", reason="Needs POSIX resource limits.")
@pytest.mark.parametrize("hard_limit", [128, 1024])
def test_server_responds_with_more_connections_than_file_descriptors(
    start_server, records, hard_limit
):
    server = start_server(
        setup_code=f"from resource import *; setrlimit(RLIMIT_NOFILE, (100, {hard_limit}))"
    )
    incomplete_requests = [b"", b"GET /hea", server.format_headers(1000) + b"["] * 60
    with ExitStack() as stack:
        connections = [
            stack.enter_context(server.open_connection(data)) for data in incomplete_requests
        ]
        assert server.send_request("/health")[0] == 200
        assert server.send_request("/predict", records)[0] == 200
        is_oldest_evicted = connections[0] in list_readable(connections)
        assert is_oldest_evicted == (hard_limit < len(connections))
    assert server.terminate() == (0, "")


def test_request_bodies_share_a_memory_budget(server, records, wait_until):
    body = b"[]".rjust(2**20)
    incomplete_request = server.format_headers(len(body)) + body[:-1]
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(server.open_connection(incomplete_request)) for _ in range(5)
        ]
        wait_until(lambda: list_readable(uploads))
        (rejected_upload,) = list_readable(uploads)
        assert rejected_upload.read_status() == 503
        assert server.send_request("/predict", records[:1])[0] == 200
    wait_until(lambda: server.send_request("/predict", body) == (200, []))
    assert [server.send_request("/predict", body)[0] for _ in range(6)] == [200] * 6
