"""The JSON API: predictions, validation errors, authorization and the OpenAPI document."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tabgrow.cli import main

TOKEN = "a token of some length"


def test_concurrent_requests_get_matching_predictions(server, compact_classifier, records):
    expected = compact_classifier.predict_proba(pd.DataFrame(records[:50]))
    batches = [records[:50], *([record] for record in records[:50])] * 2
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda batch: server.send_request("/predict", batch), batches))
    assert {status for status, _ in responses} == {200}
    actual = pd.DataFrame([row for _, rows in responses for row in rows])
    assert list(actual) == ["prediction", "proba_default", "proba_paid"]
    assert_allclose(actual.iloc[:, 1:].to_numpy().reshape(4, -1, 2), [expected] * 4, atol=1e-4)
    assert ((actual["prediction"] == "default") == (actual["proba_default"] >= 0.1)).all()


def test_empty_request_gets_empty_response(server):
    assert server.send_request("/predict", []) == (200, [])


def test_ignored_column_is_optional(server, records):
    record = {name: value for name, value in records[0].items() if name != "ref"}
    status, rows = server.send_request("/predict", [record])
    assert status == 200
    assert rows == server.send_request("/predict", records[:1])[1]


@pytest.mark.parametrize("row_count", [1, 20])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("income", "a lot"),
        ("income", [1]),
        ("height", "3 kg"),
        ("born", "soon"),
        ("born", 5),
        ("grade", "z"),
        pytest.param("region", "\ud800", id="unpaired-surrogate"),
        ("incom", 1),
    ],
)
def test_invalid_field_is_named_in_422(server, records, name, value, row_count):
    status, body = server.send_request("/predict", [records[2] | {name: value}] * row_count)
    assert status == 422
    assert repr(name) in body["detail"]


def test_missing_field_is_named_in_422(server):
    status, body = server.send_request("/predict", [{"age": 3}])
    assert status == 422
    assert "is missing 'born'" in body["detail"]


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        pytest.param(b"[{", 400, id="truncated"),
        pytest.param(b"[" * 10**5, 400, id="deeply-nested"),
        pytest.param(b"\xff", 400, id="not-utf-8"),
        pytest.param({"age": 3}, 422, id="not-an-array"),
        pytest.param([1], 422, id="not-a-record"),
        pytest.param(b" " * (2**20 + 1), 413, id="too-large"),
    ],
)
def test_invalid_body_gets_4xx_status(server, body, expected_status):
    assert server.send_request("/predict", body)[0] == expected_status


@pytest.mark.parametrize(("path", "max_rows"), [("/predict", 200), ("/explain", 2)])
def test_row_limit_is_enforced(server, records, path, max_rows):
    assert server.send_request(path, records[:1] * max_rows)[0] == 200
    assert server.send_request(path, records[:1] * (max_rows + 1))[0] == 413


def test_routing_returns_json_for_health_unknown_path_and_method(server, records):
    assert server.send_request("/health") == (200, {"status": "ok"})
    assert server.send_request("/absent") == (404, {"detail": "Not Found"})
    assert server.send_request("/predict") == (405, {"detail": "Method Not Allowed"})
    assert server.send_request("/predict/", records[:1])[0] == 200


def test_openapi_document_matches_columns_and_responses(server, records):
    _, document = server.send_request("/openapi.json")
    record_schema = document["components"]["schemas"]["Record"]
    assert list(record_schema["properties"]) == list(records[0])
    assert record_schema["required"] == [name for name in records[0] if name != "ref"]
    for path in ("/predict", "/explain"):
        content = document["paths"][path]["post"]["responses"]["200"]["content"]
        declared_fields = content["application/json"]["schema"]["items"]["properties"]
        _, (row,) = server.send_request(path, records[:1])
        assert declared_fields.keys() == row.keys()


def test_non_loopback_host_header_gets_403_without_token(server, records):
    assert server.send_request("/predict", records[:1], Host="pages.example")[0] == 403


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ("--host 0.0.0.0", "", "set a token"),
        ("", "short", "at least 16 characters"),
        ("--max-rows 0", "", "--max-rows must be at least 1, but got 0"),
        ("--port 65536", "", "--port must be from 0 to 65535"),
    ],
)
def test_serve_rejects_invalid_options(options, token, message, monkeypatch, capsys, tmp_path):
    """The model file does not exist, so the command cannot open a socket even if a check fails."""
    monkeypatch.setenv("TABGROW_TOKEN", token)
    assert main(["serve", str(tmp_path / "absent"), *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_full_model_requires_token_logs_nothing_and_stops_gracefully(
    start_server, full_regressor, records, tmp_path
):
    full_regressor.save(model_path := tmp_path / "model")
    server = start_server("--quantiles", "0.9", model_path=model_path, token=TOKEN)
    authorization = {"Authorization": f"Bearer {TOKEN}"}
    assert server.send_request("/health")[0] == 200
    assert server.send_request("/openapi.json")[0] == 401
    assert server.send_request("/predict", records, Authorization="Bearer é")[0] == 401

    predictions = pd.DataFrame(server.send_request("/predict", records, **authorization)[1])
    expected = full_regressor.predict_quantiles(records, [0.9])[:, 0]
    assert_allclose(predictions["quantile_0.9"], expected, atol=1e-4)

    for path in ("/predict?who=secret", "/explain"):
        invalid_records = [records[0] | {"age": "secret"}]
        assert server.send_request(path, invalid_records, **authorization)[0] == 422
    with server.open_connection(b"POST /predict HTTP/1.1\r\nsecret header\r\n\r\n") as connection:
        assert connection.read_status() == 400

    body = json.dumps(records[:3]).encode()
    with server.open_http_connection() as connection:
        headers = authorization | {"Content-Length": len(body)}
        connection.request("POST", "/explain", body[:9], headers)
        server.send_request("/health")  # by its response, the server has read those headers
        server.process.send_signal(signal.SIGTERM)
        connection.send(body[9:])
        explanations = pd.DataFrame(json.loads(connection.getresponse().read()))
    assert_allclose(explanations.iloc[:, 1:].sum(axis=1), predictions["prediction"][:3], atol=1e-6)
    assert not any("training" in name for name in explanations)
    assert server.wait_for_exit() == (0, "")


FAILING_EXPLANATION = """
import warnings
from tabgrow.cli.server import app
def explain_with_error(model, records):
    warnings.warn(str(records))
    raise KeyError(str(records))
app.compute_explanation_columns = explain_with_error
"""


def test_unexpected_error_and_library_warning_log_no_values(start_server, records):
    server = start_server(setup_code=FAILING_EXPLANATION)
    assert server.send_request("/explain", records[:1])[0] == 500
    assert server.terminate() == (0, "A request failed: KeyError.\n")
