"""The commands `evaluate`, `inspect` and `explain`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from tabgrow.cli.console import (
    print_json,
    print_message,
    print_result,
    print_table,
    redirect_stdout_if_used,
)
from tabgrow.cli.loading import load_model, prepare_fit
from tabgrow.cli.options import (
    DEFAULT_ESTIMATOR_OPTIONS,
    DEFAULT_FILE_OPTIONS,
    DEFAULT_LOAD_OPTIONS,
    DEFAULT_ROLE_OPTIONS,
    EstimatorGroup,
    FileGroup,
    FlagOption,
    KeepOption,
    LoadGroup,
    OutputOption,
    ReportOption,
    RoleGroup,
    SchedulerOption,
)
from tabgrow.io.tables.output_formats import check_output_format
from tabgrow.utils.atomic import check_output

if TYPE_CHECKING:
    from tabgrow.analysis.evaluation.result import Evaluation


def run_evaluate(
    table: Path,
    /,
    *,
    target: str,
    folds: int = 5,
    random: FlagOption = False,
    costs: tuple[float, float] | None = None,
    json: FlagOption = False,
    report: ReportOption = None,
    scheduler: SchedulerOption = None,
    role_options: RoleGroup = DEFAULT_ROLE_OPTIONS,
    estimator_options: EstimatorGroup = DEFAULT_ESTIMATOR_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Cross-validate on a table, and compare with a baseline that uses no features.

    Parameters
    ----------
    table
        A CSV, TSV, xlsx or Parquet file, or - for standard input.
    target
        The column to predict.
    folds
        The number of cross-validation folds.
    random
        Split the rows at random, even if the table has a group or time column.
    costs
        The costs of a false negative and a false positive of the minority class. They determine
        a decision threshold.
    json
        Print JSON instead of a table.
    """
    if report:
        check_output(report, table)
    roles = role_options.to_roles()
    data, estimator = prepare_fit(table, target, roles, estimator_options, file_options)

    from tabgrow.analysis.evaluation.cross_validation import evaluate

    with _use_dask_backend(scheduler) if scheduler else nullcontext():
        result = evaluate(
            estimator,
            data.frame,
            data.labels,
            folds=folds,
            group=role_options.group,
            time=role_options.time,
            random=random,
            costs=costs,
            importance=bool(report),
        )
    with redirect_stdout_if_used(report):
        if json:
            print_json(result.to_json())
        else:
            _print_evaluation(result)
    for warning in result.warnings:
        print_message(f"Warning: {warning}")
    if report:
        from tabgrow.analysis.reports.pages import write_evaluation_report

        write_evaluation_report(report, result)
        print_message(f"Wrote {report}.")


@contextmanager
def _use_dask_backend(scheduler: str) -> Iterator[None]:
    from joblib import parallel_config

    from tabgrow.io.cluster import connect_to_scheduler

    with connect_to_scheduler(scheduler), parallel_config(backend="dask"):
        yield


def _print_evaluation(result: Evaluation) -> None:
    print_result(f"{result.verdict}\n")
    print_result(f"{result.n_rows:,} rows, {result.split}. Mean ± standard deviation:")
    rows = [(name, score, result.baseline[name]) for name, score in result.scores.items()]
    print_table([("", "tabgrow", "baseline"), *rows])
    if result.decision:
        print_result(f"\n{result.decision}")


def run_inspect(model: Path, /) -> None:
    """Show the target and the column roles of a model, and which data its file contains.

    Parameters
    ----------
    model
        A model file, full or compact.
    """
    from tabgrow.persistence.summary import summarize_model_file

    summary, columns = summarize_model_file(model)
    print_result(f"{summary}\n")
    rows = [(column.name, column.role, column.description) for column in columns]
    print_table([("Column", "Role", "Description"), *rows])


def run_explain(
    model: Path,
    table: Path,
    /,
    *,
    output: OutputOption,
    keep: KeepOption = (),
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Write each column's contribution to each prediction, and print the mean absolute values.

    Parameters
    ----------
    model
        A model file, full or compact.
    table
        The rows to explain. Each takes several hundred predictions.
    output
        The file to write: CSV, TSV, Parquet or xlsx by its suffix; - for standard output.
    """
    from tabgrow.analysis.explanations.tables import ExplanationTableBuilder
    from tabgrow.io.tables.reading import read_query_blocks
    from tabgrow.io.tables.writing import write_table

    check_output(output, model, table)
    check_output_format(output)
    estimator = load_model(model, load_options)
    builder = ExplanationTableBuilder(estimator)
    blocks = read_query_blocks(table, estimator.columns_, keep, file_options)
    row_count = write_table(output, (builder(frame, passthrough) for frame, passthrough in blocks))
    contribution_sums = builder.absolute_contribution_sums.most_common()
    rows = [(name, f"{total / row_count:.4g}") for name, total in contribution_sums]
    with redirect_stdout_if_used(output):
        print_table([("Column", "Mean absolute contribution"), *rows])
    print_message(f"Explained {row_count:,} rows. Wrote {output}.")
