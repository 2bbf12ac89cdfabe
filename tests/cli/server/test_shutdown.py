"""Stop signals. SIGTERM is tested with the full model in test_api.py."""

import json
import os
import signal
import subprocess

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Needs POSIX signals.")


@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGINT"])
def test_stop_signal_finishes_request_in_flight(start_server, records, signal_name):
    server = start_server(setup_code="import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)")
    body = json.dumps(records).encode()
    with server.open_connection() as idle_connection, server.begin_request(len(body)) as connection:
        server.process.send_signal(signal.Signals[signal_name])
        assert idle_connection.read_until_closed() == b""
        connection.sendall(body)
        assert connection.read_status() == 200
        assert server.wait_for_exit() == (0, "")


def test_ignored_sighup_stays_ignored_and_second_sigint_forces_exit(start_server):
    server = start_server(setup_code="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    server.process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(1)
    with server.open_connection() as idle_connection, server.begin_request(2):
        server.process.send_signal(signal.SIGINT)
        assert idle_connection.read_until_closed() == b""
        server.process.send_signal(signal.SIGINT)
        assert server.wait_for_exit() == (0, "")
