"""The commands `compact`, `export` and `serve`."""

import os
import warnings
from pathlib import Path

from tabgrow.cli.console import print_message, print_result, redirect_stdout_if_used
from tabgrow.cli.loading import load_model, read_batch
from tabgrow.cli.options import (
    DEFAULT_FILE_OPTIONS,
    DEFAULT_LOAD_OPTIONS,
    FileGroup,
    LoadGroup,
    OutputOption,
    QuantilesOption,
    ThresholdOption,
)
from tabgrow.utils.atomic import check_output
from tabgrow.utils.extras import require_extra

TOKEN_VARIABLE = "TABGROW_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_PORT = 65_535


def run_compact(
    model: Path,
    table: Path | None = None,
    /,
    *,
    output: OutputOption,
    min_count: int = 5,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Distill a model into a compact model without training rows, and print its fidelity.

    Parameters
    ----------
    model
        A full model file. It is not modified.
    table
        New rows on which to compare the two models. Labels are not needed.
    output
        The compact model file to write.
    min_count
        Categories and words that occur in fewer training rows are omitted.
    """
    check_output(output, *filter(None, [model, table]))
    teacher = load_model(model, load_options, require_training_data=True)
    frame = read_batch(teacher, table, file_options)[0] if table else None
    student = teacher.compact(frame, min_count=min_count)
    student.save(output)
    with redirect_stdout_if_used(output):
        print_result(student.fidelity_)
    print_message(f"Wrote {output}.")


def run_export(
    model: Path,
    /,
    *,
    output: OutputOption,
    quantiles: QuantilesOption = (0.05, 0.5, 0.95),
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
) -> None:
    """Write an ONNX file whose inputs are the raw columns. A full model is distilled first.

    Parameters
    ----------
    model
        A model file, full or compact.
    output
        The ONNX file to write.
    quantiles
        For regression, the quantile levels to output; by default 0.05 0.5 0.95.
    """
    check_output(output, model)
    load_model(model, load_options).export(output, quantiles)
    print_message(f"Wrote {output}, after validating it against the compact model.")


def run_serve(
    model: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    quantiles: QuantilesOption = (),
    threshold: ThresholdOption = None,
    max_rows: int = 10_000,
    max_mib: int = 10,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
) -> None:
    """Serve POST /predict and /explain, and GET /health and /openapi.json.

    Parameters
    ----------
    model
        A model file, full or compact.
    host
        The address to listen on. Except for loopback, this requires a token in the environment
        variable TABGROW_TOKEN.
    port
        The port to listen on; 0 selects a free one.
    quantiles
        For regression, quantile levels to return in addition to the mean, such as 0.05 0.95.
    max_rows
        The maximum number of rows in a request. The limit for /explain is a hundredth of this.
    max_mib
        The maximum size of a request body, in MiB.
    """
    from tabgrow.io.predictions import parse_threshold

    with require_extra("serve"):
        from tabgrow.cli.server.app import ModelService, ServiceConfig
        from tabgrow.cli.server.lifecycle import is_loopback, is_loopback_header, run_server

    token = _read_token()
    if token is None and not is_loopback(host):
        raise ValueError(f"Other machines can reach {host!r}, so set a token in {TOKEN_VARIABLE}.")
    for option, limit in [("--max-rows", max_rows), ("--max-mib", max_mib)]:
        if limit < 1:
            raise ValueError(f"{option} must be at least 1, but got {limit}.")
    if not 0 <= port <= MAX_PORT:
        raise ValueError(f"--port must be from 0 to {MAX_PORT}, but got {port}.")
    # The address must be the first line on standard error, so other messages are deferred.
    with warnings.catch_warnings(record=True) as load_warnings:
        estimator = load_model(model, load_options).set_params(verbose=False)
        config = ServiceConfig(
            quantiles=quantiles,
            threshold=parse_threshold(estimator, threshold),
            token=token,
            max_rows=max_rows,
            max_body_bytes=max_mib * 2**20,
            is_allowed_host=is_loopback_header,
        )
        service = ModelService(estimator, config)
    messages = [f"Note: {warning.message}" for warning in load_warnings]
    if config.threshold:
        messages.append(str(config.threshold))
    run_server(service.handle_request, host, port, messages)


def _read_token() -> str | None:
    """Return the validated token from the environment. The error never shows its value."""
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        return None
    if len(token) < MIN_TOKEN_LENGTH or not token.isascii() or token != token.strip():
        raise ValueError(
            f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters, all ASCII, and "
            "no leading or trailing whitespace."
        )
    return token
