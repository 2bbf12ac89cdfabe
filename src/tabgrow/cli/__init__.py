"""The command line. Each command imports its dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError

from tabgrow.cli import analysis, deployment, maintenance, modeling
from tabgrow.cli.console import configure_output_encoding, print_message
from tabgrow.utils.memory import is_out_of_memory

EXIT_ERROR = 1
EXIT_BROKEN_PIPE = 141  # the status of a program that is terminated by SIGPIPE

app = App(
    name="tabgrow",
    help="Tabular classification and regression without tuning, on an ordinary CPU.",
    help_format="plaintext",  # importing a Markdown parser would take a sixth of the start-up time
)
app.command(modeling.run_fit, name="fit", group="Models")
app.command(modeling.run_predict, name="predict", group="Models")
app.command(modeling.run_grow, name="grow", group="Models")
app.command(maintenance.run_update, name="update", group="Models")
app.command(maintenance.run_check, name="check", group="Models")
app.command(analysis.run_evaluate, name="evaluate", group="Models")
app.command(analysis.run_explain, name="explain", group="Models")
app.command(analysis.run_inspect, name="inspect", group="Models")
app.command(deployment.run_compact, name="compact", group="Production")
app.command(deployment.run_export, name="export", group="Production")
app.command(deployment.run_serve, name="serve", group="Production")
# These are registered by import path, so that they are imported only when they are used.
for name in ("pretrain", "prior", "benchmark", "speed", "scale"):
    app.command(f"tabgrow.research.commands.general:{name}", name=name, group="Research")
for name in ("beta", "tabii"):
    app.command(f"tabgrow.research.commands.{name}:app", name=name)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An input error is one line on standard error."""
    configure_output_encoding()
    printed_warnings = set()

    def print_warning(message: object, *_: object, **__: object) -> None:
        if str(message) not in printed_warnings:  # each block of a file may repeat a warning
            printed_warnings.add(str(message))
            print_message(f"Note: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = print_warning
        try:
            status = app(
                arguments, result_action="return_value", exit_on_error=False, print_error=False
            )
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has closed the pipe, as `| head` does
            return EXIT_BROKEN_PIPE
        except Exception as error:
            if (message := _format_error(error)) is None:
                raise
            print_message(f"Error: {' '.join(message.split())}")
            return EXIT_ERROR
    return status if isinstance(status, int) else 0


def _format_error(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, and None for any other error."""
    if isinstance(error, UnicodeError):
        return f"{error}. Save the file as UTF-8, or specify its encoding with --encoding."
    if is_out_of_memory(error):
        return "Out of memory. Use fewer rows or columns, or a machine with more memory."
    if isinstance(error, ValueError | OSError | ModuleNotFoundError | CycloptsError):
        return str(error)
    return None


def run_program() -> None:
    """Run `main` as the entry point of a process, and exit with its status."""
    gc.set_threshold(100_000)  # otherwise the libraries' objects are rescanned during import
    for stop_signal in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(stop_signal) != signal.SIG_IGN:  # nohup ignores SIGHUP
            # KeyboardInterrupt unwinds the stack, which removes the temporary files.
            signal.signal(stop_signal, signal.default_int_handler)
    status: int | None = None

    @atexit.register  # before the libraries register their handlers, so that it runs after them
    def skip_module_teardown() -> None:
        """Freeing the objects of PyTorch and the other libraries takes a tenth of a second."""
        if status is not None:
            with suppress(OSError, ValueError):  # Python's own shutdown then reports the error
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    status = main()
    if status == EXIT_BROKEN_PIPE:  # otherwise flushing at exit prints another BrokenPipeError
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
