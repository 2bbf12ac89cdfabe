"""Load-test `tabgrow serve` with single-row requests from a client on the same machine."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

CONNECTION_COUNT = 8
REQUEST_TEMPLATE = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}"


def measure_server(
    model_path: Path, records: list[dict[str, object]], request_count: int
) -> dict[str, str]:
    """Start a server, and return its formatted throughput, latency and memory by label."""
    command = [sys.executable, "-m", "tabgrow", "serve", str(model_path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            port = int(server.stderr.readline().rpartition(":")[2])
            asyncio.run(_send_requests(port, records, request_count // 20))  # warmup
            initial_mib = _read_resident_mib(server.pid)
            start = perf_counter()
            latencies, error_count = asyncio.run(_send_requests(port, records, request_count))
            throughput = len(latencies) / (perf_counter() - start)
            final_mib = _read_resident_mib(server.pid)
        finally:
            server.terminate()
    return {
        f"Requests per second on {CONNECTION_COUNT} connections": f"{throughput:,.0f}",
        "99th percentile latency, ms": f"{1000 * np.quantile(latencies, 0.99):.1f}",
        f"Errors in {request_count:,} requests": str(error_count),
        "Server MiB before and after": f"{initial_mib:.0f} and {final_mib:.0f}",
    }


def _read_resident_mib(process_id: int) -> float:
    """Return the resident set size of a process on Linux, and NaN on other systems."""
    status_path = Path(f"/proc/{process_id}/status")
    match = status_path.exists() and re.search(r"VmRSS:\s*(\d+)", status_path.read_text())
    return int(match[1]) / 1024 if match else np.nan


async def _send_requests(
    port: int, records: list[dict[str, object]], request_count: int
) -> tuple[list[float], int]:
    """Return the latency of each request in seconds, and the number of error responses.

    This uses raw sockets, since an HTTP client library would take more CPU time than the server.
    """
    bodies = (json.dumps([record]) for record in records)
    requests = [REQUEST_TEMPLATE.format(len(body), body).encode() for body in bodies]
    request_indices = iter(range(request_count))  # shared by all connections
    latencies = []

    async def run_connection() -> int:
        error_count = 0
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index in request_indices:
            start = perf_counter()
            writer.write(requests[index % len(requests)])
            headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", headers)[0]))
            latencies.append(perf_counter() - start)
            error_count += not headers.startswith(b"HTTP/1.1 200")
        writer.close()
        return error_count

    error_counts = await asyncio.gather(*(run_connection() for _ in range(CONNECTION_COUNT)))
    return latencies, sum(error_counts)
