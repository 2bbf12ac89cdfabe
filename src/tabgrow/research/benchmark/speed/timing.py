"""Measure the wall time of a call."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median


def time_call(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `repeat_count` calls, in seconds."""
    return median(run_timed(function)[1] for _ in range(repeat_count))


def run_timed[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of one call and its duration in seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def time_python_process(arguments: Sequence[str], directory: Path, repeat_count: int = 1) -> float:
    """Return the median seconds of a new interpreter that runs in `directory` with `arguments`."""
    command = [sys.executable, *arguments]
    run_command = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
    return time_call(run_command, repeat_count)
