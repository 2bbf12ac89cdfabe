"""Each server is a separate process that listens on a free port of the loopback address."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse

import numpy as np
import pandas as pd
import pytest

from tabgrow import TabGrowClassifier, TabGrowRegressor

TIMEOUT_SECONDS = 60  # only so that a failing test does not hang
SERVER_SCRIPT = """
from tabgrow.cli.server import bodies
bodies.IDLE_TIMEOUT_SECONDS = {idle_timeout_seconds}
{setup_code}
from tabgrow.cli import run_program
run_program()
"""


class RawConnection(socket.socket):
    """A client socket for incomplete and malformed requests."""

    def read_status(self):
        with HTTPResponse(self) as response:
            response.begin()
            response.read()
            return response.status

    def read_until_closed(self):
        chunks = []
        with suppress(ConnectionResetError):
            while chunk := self.recv(2**16):
                chunks.append(chunk)
        return b"".join(chunks)


class Server:
    """A running `tabgrow serve` process, and a client for it."""

    def __init__(self, process, port):
        self.process = process
        self.port = port

    def open_http_connection(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS))

    def send_request(self, path, body=None, **headers):
        """Return the status and the JSON content. A request without `body` is a GET."""
        content = json.dumps(body) if isinstance(body, list | dict) else body
        with self.open_http_connection() as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def open_connection(self, data=b""):
        connection = RawConnection()
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def begin_request(self, content_length):
        """Return a connection on which the server is waiting for the body."""
        headers = self.format_headers(content_length, "Expect: 100-continue")
        connection = self.open_connection(headers)
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        return connection

    @staticmethod
    def format_headers(content_length, *extra_lines):
        lines = ["POST /predict HTTP/1.1", "Host: localhost", f"Content-Length: {content_length}"]
        return "\r\n".join([*lines, *extra_lines, "", ""]).encode()

    def wait_for_exit(self):
        """Return the exit status and the log after its first line."""
        return self.process.wait(TIMEOUT_SECONDS), self.process.stderr.read()

    def terminate(self):
        self.process.terminate()
        return self.wait_for_exit()


@contextmanager
def run_server(model_path, *options, token="", idle_timeout_seconds=600, setup_code=""):
    """Yield a `Server`. `setup_code` runs in its process before the command."""
    script = SERVER_SCRIPT.format(idle_timeout_seconds=idle_timeout_seconds, setup_code=setup_code)
    command = [sys.executable, "-c", script, "serve", model_path, "--port", "0", *options]
    environment = os.environ | {"TABGROW_TOKEN": token}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving on http://127.0.0.1:")
            yield Server(process, int(line.rpartition(":")[2]))
        finally:
            process.kill()


def make_loans(row_count, seed):
    """Return a table with each kind of column, and a risk score that depends on it."""
    rng = np.random.default_rng(seed)
    days = pd.to_timedelta(rng.integers(0, 1500, row_count), "D")
    X = pd.DataFrame(
        {
            "income": rng.lognormal(10, 0.6, row_count).round(2),
            "age": rng.integers(18, 80, row_count),
            "region": rng.choice(["north", "south", "île"], row_count),
            "grade": pd.Categorical(rng.choice(list("cab"), row_count), list("cab"), ordered=True),
            "born": pd.Timestamp("1968-01-01") + days,
            "height": [f"{height} cm" for height in rng.integers(150, 200, row_count)],
            "ref": [f"R{seed}-{index}" for index in range(row_count)],
        }
    )
    risk = (X["region"] == "south") + 0.7 * X["grade"].cat.codes - 2 * np.log(X["income"] / 22_000)
    X.loc[rng.random(row_count) < 0.1, "income"] = np.nan
    return X, risk + rng.normal(size=row_count)


@pytest.fixture(scope="session")
def compact_classifier():
    X, risk = make_loans(150, seed=0)
    classifier = TabGrowClassifier(mode="instant", roles={"ref": "ignored"})
    return classifier.fit(X, np.where(risk > 2.5, "default", "paid")).compact()


@pytest.fixture(scope="session")
def full_regressor():
    return TabGrowRegressor(mode="instant", roles={"ref": "ignored"}).fit(*make_loans(60, seed=0))


@pytest.fixture(scope="session")
def compact_model_path(compact_classifier, tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "compact.tabgrow"
    compact_classifier.save(path)
    return path


@pytest.fixture(scope="session")
def records():
    """200 JSON records, some with an unseen or a missing category."""
    X, _ = make_loans(200, seed=1)
    X["born"] = X["born"].astype(str)
    X.loc[::5, "region"] = "east"
    X.loc[1::5, "region"] = None
    return json.loads(X.to_json(orient="records"))


@pytest.fixture(scope="session")
def server(compact_model_path):
    """A shared server of the compact classifier, with 4 MiB for all request bodies together."""
    options = "--max-rows 200 --max-mib 1 --threshold 0.1".split()
    setup_code = "bodies.MIN_BUDGET_BYTES = 0"
    with run_server(compact_model_path, *options, setup_code=setup_code) as server:
        yield server


@pytest.fixture
def start_server(compact_model_path):
    """Return a function that starts a server for one test, by default of the compact classifier."""
    with ExitStack() as stack:

        def start_server(*options, model_path=compact_model_path, **settings):
            return stack.enter_context(run_server(model_path, *options, **settings))

        yield start_server


@pytest.fixture(scope="session")
def wait_until():
    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return wait_until
