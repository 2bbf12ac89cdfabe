"""HTTP framing: protocol upgrades, and errors that are sent before the body has been read."""

import json

import pytest


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("padding_bytes", [0, 2**19])
def test_h2c_upgrade_is_declined_and_body_is_read(server, records, is_chunked, padding_bytes):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    body = b" " * padding_bytes + json.dumps(records[:2]).encode()
    expected = server.send_request("/predict", body)
    with server.open_http_connection() as connection:
        for _ in range(3):
            content = iter([body[:9], body[9:]]) if is_chunked else body
            connection.request("POST", "/predict", content, headers)
            response = connection.getresponse()
            assert (response.status, json.loads(response.read())) == expected
            assert not response.will_close


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("connection_header", ["close", "keep-alive"])
@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("/predict", {}, 413),
        ("/predict", {"Expect": "100-continue"}, 413),
        ("/predict", {"Host": "pages.example"}, 403),
        ("/absent", {}, 404),
        ("/health", {}, 405),
    ],
)
def test_early_error_reaches_client_that_sends_whole_body(
    server, path, headers, expected_status, connection_header, is_chunked
):
    chunks = [b" " * 2**20] * 16  # exceeds the socket buffers
    body = iter(chunks) if is_chunked else b"".join(chunks)
    status, _ = server.send_request(path, body, Connection=connection_header, **headers)
    assert status == expected_status


def test_oversized_body_is_rejected_before_100_continue(server):
    headers = server.format_headers(2**30, "Expect: 100-continue")
    with server.open_connection(headers) as connection:
        assert connection.read_until_closed().startswith(b"HTTP/1.1 413")


def test_connection_is_reusable_after_early_error(server):
    with server.open_connection(server.format_headers(2**21) + b" " * 2**21) as connection:
        assert connection.read_status() == 413
        connection.sendall(server.format_headers(2) + b"[]")
        assert connection.read_status() == 200
