"""Listen until a stop signal arrives, then finish the requests in flight."""

import asyncio
import gc
import signal
import socket
import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from tabgrow.cli.console import print_message
from tabgrow.cli.server.connections import (
    MAX_CONNECTIONS,
    Application,
    HttpServer,
    reserve_file_descriptors,
)
from tabgrow.cli.server.errors import log_exception_type

if sys.platform == "win32":
    from asyncio import run as run_event_loop
else:
    from uvloop import run as run_event_loop

SHUTDOWN_TIMEOUT_SECONDS = 120
# A small request reacquires the GIL after each system call and array operation. While a large
# request runs Python code, each of those waits this long; the default is 0.005.
GIL_SWITCH_INTERVAL_SECONDS = 0.0002


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(16)
def is_loopback_header(host_header: str) -> bool:
    """Whether a Host header, which may include a port, names a loopback address."""
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def run_server(application: Application, host: str, port: int, messages: Sequence[str]) -> None:
    """Print the address and then `messages`, and serve. This changes process-wide settings."""
    warnings.simplefilter("ignore")  # a library's warning could quote request values in the log
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # a full collection of the libraries' objects would pause every request
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=MAX_CONNECTIONS) as listener:
        received_signals = _record_stop_signals()
        url_host = f"[{host}]" if ":" in host else host
        print_message(f"Serving on http://{url_host}:{listener.getsockname()[1]}")
        for message in messages:
            print_message(message)
        run_event_loop(_serve_until_signal(application, listener, received_signals))


def _record_stop_signals() -> list[int]:
    """Return a list to which each stop signal is appended from now on."""
    received_signals: list[int] = []
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        stop_signals.append(signal.SIGBREAK)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.append(signal.SIGHUP)
    for stop_signal in stop_signals:
        signal.signal(stop_signal, lambda number, _: received_signals.append(number))
    return received_signals


async def _serve_until_signal(
    application: Application, listener: socket.socket, received_signals: list[int]
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: log_exception_type(context.get("exception")))
    server = HttpServer(application, reserve_file_descriptors())
    acceptor = await loop.create_server(server, sock=listener, backlog=MAX_CONNECTIONS)
    while not received_signals:
        await asyncio.sleep(0.1)
    acceptor.close()
    await server.drain_connections(
        SHUTDOWN_TIMEOUT_SECONDS, is_forced=lambda: signal.SIGINT in received_signals[1:]
    )
