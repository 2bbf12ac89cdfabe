"""The command line without memory, with a closed pipe, and under the limitations of Windows."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from tabgrow import TabGrowClassifier
from tabgrow.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, customers):
    monkeypatch.chdir(tmp_path)
    X, y = customers
    table = X[:60].drop(columns="shop").rename(columns={"plan": "płeć"})
    table.assign(y=y[:60]).to_csv("train.csv", index=False)


def run_failing_fit(monkeypatch, failure):
    """`failure` is an exception, or a function that raises one."""

    def fit(*_, **__):
        raise failure() if callable(failure) else failure

    monkeypatch.setattr(TabGrowClassifier, "fit", fit)
    return main("fit train.csv --target y -o model".split())


def raise_wrapped_error():
    raise ValueError("The file is corrupt.") from pa.ArrowMemoryError("malloc of size 64 failed")


@pytest.mark.parametrize(
    "failure",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: pa.allocate_buffer(2**60),
        raise_wrapped_error,
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("could not create a primitive"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("can't start new thread"),
        pa.ArrowException("Unknown error: Failed to launch worker thread"),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        ImportError("library.so: failed to map segment from shared object"),
    ],
)
def test_allocation_failure_is_one_line_with_status_1(failure, monkeypatch, capsys):
    assert run_failing_fit(monkeypatch, failure) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("Error: Out of memory.")


def test_other_errors_are_not_reported_as_out_of_memory(monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="descriptor"):
        run_failing_fit(monkeypatch, RuntimeError("could not create a primitive descriptor"))
    assert run_failing_fit(monkeypatch, ValueError("Unknown label 'std::bad_alloc'.")) == 1
    assert "Unknown label" in capsys.readouterr().err


def test_redirected_output_is_utf8_under_legacy_encoding(monkeypatch):
    assert main("fit train.csv --target y --mode instant -o model".split()) == 0
    for command, status, stream in [("inspect model", 0, "stdout"), ("inspect płeć", 1, "stderr")]:
        with open(stream, "w", encoding="cp1252") as file, monkeypatch.context() as patch:
            patch.setattr(sys, stream, file)
            assert main(command.split()) == status
        assert "płeć" in Path(stream).read_text("utf-8")


@pytest.mark.skipif(os.name != "posix", reason="Needs POSIX pipes.")
def test_closed_pipe_exits_silently_with_status_141():
    assert main("fit train.csv --target y --mode instant -o model".split()) == 0
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, *"-m tabgrow predict model - -o -".split()],
            input=Path("train.csv").read_bytes(),
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (result.returncode, result.stderr) == (141, b"")


LIST_MODULES_AT_EXIT = """
import atexit, gc, sys
from tabgrow import cli
main = cli.main
def run_with_exit_handler():
    atexit.register(lambda: print(f"gc={gc.isenabled()}", *sys.modules, end=""))
    return main()
cli.main = run_with_exit_handler
cli.run_program()
"""


def list_modules_at_exit(command, expected_status=0):
    """Run `command` in a new process, with buffered output. An exit handler lists the modules."""
    result = subprocess.run(
        [sys.executable, "-c", LIST_MODULES_AT_EXIT, *command.split()],
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == expected_status
    assert "gc=True" in result.stdout
    return set(result.stdout.split())


def test_fit_and_predict_do_not_import_unused_slow_modules():
    for command in ("fit train.csv --target y -o model", "predict model train.csv -o out.csv"):
        modules = list_modules_at_exit(command)
        assert "torch" in modules
        assert not modules & {"scipy.stats", "sklearn.metrics", "sklearn.tree"}
    assert "scipy.optimize" not in modules  # which only the fit needs


def test_inspect_imports_neither_pytorch_nor_sklearn():
    assert main("fit train.csv --target y --mode instant -o model".split()) == 0
    assert not list_modules_at_exit("inspect model") & {"torch", "sklearn"}


def test_failed_command_runs_exit_handlers_and_keeps_its_status():
    assert "tabgrow" in list_modules_at_exit("inspect absent", expected_status=1)


WITHOUT_UNIX_MODULES = """
import importlib, multiprocessing, os, pkgutil, sys
import joblib, pandas, sklearn.base, torch  # these choose their imports by `sys.platform`
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
multiprocessing.get_all_start_methods = lambda: ["spawn"]
from tabgrow.research import commands
for module in pkgutil.iter_modules(commands.__path__, "tabgrow.research.commands."):
    importlib.import_module(module.name)
from tabgrow.cli import main
from tabgrow.research.benchmark import measure, runner
assert measure.run_in_subprocess(os.getppid) == os.getpid()
assert main("fit train.csv --target y --mode instant -o model".split()) == 0
"""


def test_commands_need_no_unix_modules():
    subprocess.run([sys.executable, "-c", WITHOUT_UNIX_MODULES], check=True)
    assert os.path.isfile("model")
