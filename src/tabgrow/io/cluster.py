"""Predict a Parquet data set on a Dask cluster whose workers share a file system."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tabgrow.data.frame import Frame
from tabgrow.data.names import require_columns
from tabgrow.io.predictions import DecisionThreshold, build_prediction_table, parse_threshold
from tabgrow.io.tables import parquet
from tabgrow.io.tables.streams import is_parquet
from tabgrow.io.tables.writing import write_table
from tabgrow.utils.atomic import create_directory_atomically
from tabgrow.utils.diagnostics import emit_warning, handle_warnings
from tabgrow.utils.extras import require_extra
from tabgrow.utils.progress import show_progress_bar

with require_extra("dask"):
    from distributed import Client, KilledWorker, WorkerPlugin, as_completed, get_worker

ROWS_PER_TASK = 50_000  # row groups are combined up to this size, and never split
_COLUMN_PREFIX = re.compile(r"""Column (['"])(\\.|.)*?\1""")  # with the `repr` of a name


class _TaskResult(NamedTuple):
    row_count: int
    warnings: list[Warning]


class _ModelPlugin(WorkerPlugin):
    """Carries the model. Dask sends a plug-in once to each worker, even if it joins later."""

    def __init__(self, model: Any) -> None:
        self.name = f"tabgrow-{uuid.uuid4().hex}"
        self.model = copy(model).set_params(n_jobs=None, verbose=False)


def predict_on_cluster(
    model: Any,
    source: Path | str,
    output: Path | str,
    scheduler: Client | str,
    *,
    keep: Sequence[str] = (),
    quantiles: Sequence[float] = (),
    threshold: str | None = None,
) -> int:
    """Predict a Parquet data set on a Dask cluster, and write the predictions as Parquet files.

    Each distinct warning of the workers is emitted once in the calling process.

    Parameters
    ----------
    model : estimator
        A fitted tabgrow model, full or compact.
    source : path-like
        A Parquet file or a directory of them, which every worker can read under this path.
    output : path-like
        The directory to create, on a file system that the workers share. It appears only once it
        is complete. Its files, in name order, have one row for each input row.
    scheduler : distributed.Client or str
        A client, or the address of a scheduler.
    keep : sequence of str, default=()
        The input columns to copy to the output.
    quantiles : sequence of float, default=()
        For a regressor, the quantile levels to write in addition to the mean.
    threshold : str, optional
        For a classifier, the minimum probability for predicting one class: "CLASS=0.2", or "0.2"
        for the minority class of two.

    Returns
    -------
    row_count : int
        The number of rows written.
    """
    source = Path(source).absolute()
    output = Path(output).absolute()
    if not source.exists() or not is_parquet(source):
        raise ValueError(
            f"On a cluster, the input must be an existing Parquet file or directory, not {source}."
        )
    if output.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"The output {output} is inside the input. Choose another directory.")
    parts = [task for part in parquet.list_parts(source, keep) for task in _split_part(part)]
    plugin = _ModelPlugin(model)
    predict_part = partial(
        _predict_part,
        plugin_name=plugin.name,
        keep=keep,
        quantiles=quantiles,
        threshold=parse_threshold(model, threshold),
    )
    with (
        create_directory_atomically(output) as temporary_directory,
        connect_to_scheduler(scheduler) as client,
    ):
        # A task that is retried after a worker has died overwrites the same file.
        paths = [temporary_directory / f"part-{index:06}.parquet" for index in range(len(parts))]
        client.register_plugin(plugin)
        futures = []
        try:
            futures = client.map(predict_part, parts, paths, pure=False)
            results = _gather_results(client, futures, model.verbose)
        finally:
            client.cancel(futures)
            client.unregister_worker_plugin(plugin.name)
        if not all(path.exists() for path in paths):
            raise OSError(
                f"The workers do not share the directory {output.parent} with this machine."
            )
        _emit_distinct_warnings(warning for result in results for warning in result.warnings)
    return sum(result.row_count for result in results)


@contextmanager
def connect_to_scheduler(scheduler: Client | str) -> Iterator[Client]:
    """Yield a client. It is closed afterwards only if `scheduler` is an address."""
    if isinstance(scheduler, Client):
        yield scheduler
    else:
        with Client(scheduler) as client:
            yield client


def _split_part(part: parquet.Part) -> list[parquet.Part]:
    """Return consecutive ranges of row groups, each with about `ROWS_PER_TASK` rows."""
    with parquet.open_part(part) as file:
        sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    batches: list[list[int]] = [[]]
    batch_row_count = 0
    for index, size in enumerate(sizes):
        if batches[-1] and batch_row_count + size > ROWS_PER_TASK:
            batches.append([])
            batch_row_count = 0
        batches[-1].append(index)
        batch_row_count += size
    return [part._replace(row_groups=batch) for batch in batches]


def _gather_results(client: Client, futures: Sequence[Any], verbose: bool) -> list[_TaskResult]:
    """Return the results in the order of `futures`, or raise the first error that occurs."""
    results = {}
    try:
        with show_progress_bar(verbose) as report_progress:
            for future in as_completed(futures, loop=client.loop):
                results[future.key] = future.result()
                report_progress("Predicting", len(results), len(futures))
    except KilledWorker as error:
        raise OSError(
            "Several workers died while predicting the same part, possibly out of memory. Give "
            "the workers more memory, or write smaller row groups."
        ) from error
    return [results[future.key] for future in futures]


def _predict_part(
    part: parquet.Part,
    output_path: Path,
    plugin_name: str,
    keep: Sequence[str],
    quantiles: Sequence[float],
    threshold: DecisionThreshold | None,
) -> _TaskResult:
    """Write the predictions for `part` to `output_path`. This runs on a worker."""
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _ModelPlugin)
    blocks = (
        build_prediction_table(
            plugin.model,
            Frame(block),
            block.select(require_columns(keep, block.column_names)),
            quantiles,
            threshold,
        )
        for block in parquet.read_part(part)
    )
    warnings: list[Warning] = []
    with handle_warnings(warnings.append):
        return _TaskResult(write_table(output_path, blocks), warnings)


def _emit_distinct_warnings(warnings: Iterable[Warning]) -> None:
    """Emit the first warning of each category and column: the rest quote other partitions' data."""
    distinct: dict[tuple[type[Warning], str], Warning] = {}
    for warning in warnings:
        prefix = _COLUMN_PREFIX.match(str(warning))
        distinct.setdefault((type(warning), prefix[0] if prefix else str(warning)), warning)
    for warning in distinct.values():
        emit_warning(str(warning), type(warning))
