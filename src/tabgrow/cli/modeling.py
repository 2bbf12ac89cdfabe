"""The commands `fit`, `predict` and `grow`."""

from pathlib import Path
from typing import Literal

from tabgrow.cli.console import print_message, print_result, redirect_stdout_if_used
from tabgrow.cli.loading import load_model, prepare_fit, read_batch
from tabgrow.cli.options import (
    DEFAULT_ESTIMATOR_OPTIONS,
    DEFAULT_FILE_OPTIONS,
    DEFAULT_LOAD_OPTIONS,
    DEFAULT_ROLE_OPTIONS,
    EqualRowsOption,
    EstimatorGroup,
    FileGroup,
    KeepOption,
    LoadGroup,
    OutputOption,
    QuantilesOption,
    ReportOption,
    RoleGroup,
    SchedulerOption,
    ThresholdOption,
)
from tabgrow.io.tables.output_formats import check_output_format
from tabgrow.utils.atomic import check_output


def run_fit(
    table: Path,
    /,
    *,
    target: str,
    output: OutputOption,
    role_options: RoleGroup = DEFAULT_ROLE_OPTIONS,
    estimator_options: EstimatorGroup = DEFAULT_ESTIMATOR_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Fit a model to a table and save it.

    Parameters
    ----------
    table
        A CSV, TSV, xlsx or Parquet file, or - for standard input.
    target
        The column to predict.
    output
        The model file to write. It contains the training rows.
    """
    check_output(output, table)
    roles = role_options.to_roles()
    data, estimator = prepare_fit(table, target, roles, estimator_options, file_options)
    estimator.fit(data.frame, data.labels).save(output)
    for name, role in estimator.roles_.items():
        if role in ("group", "time") and name not in roles:
            print_message(
                f"{role.title()}: {name!r}, inferred from its name and values. Override it with "
                f"--{role}."
            )
    column_count = len(estimator.model_.schema.used_names)
    summary = f"Fitted {data.frame.n_rows:,} rows and {column_count:,} columns"
    if data.task == "classification":
        summary += f" for {len(estimator.classes_):,} classes"
    print_message(f"{summary}. Wrote {output}.")


def run_predict(
    model: Path,
    table: Path,
    /,
    *,
    output: OutputOption,
    keep: KeepOption = (),
    quantiles: QuantilesOption = (),
    threshold: ThresholdOption = None,
    scheduler: SchedulerOption = None,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Write a prediction for each row of a table, which may be larger than memory.

    Parameters
    ----------
    model
        A model file, full or compact.
    table
        A CSV, TSV, xlsx or Parquet file, a directory of Parquet files, or - for standard input.
    output
        The file to write: CSV, TSV, Parquet or xlsx by its suffix; - for standard output.
        With --scheduler, a new directory.
    quantiles
        For regression, quantile levels to write in addition to the mean, such as 0.05 0.95.
    """
    from tabgrow.io.predictions import build_prediction_table, parse_threshold
    from tabgrow.io.tables.reading import read_query_blocks
    from tabgrow.io.tables.writing import write_table

    if scheduler is None:
        check_output(output, model, table)
    check_output_format(output, is_directory=scheduler is not None)
    estimator = load_model(model, load_options)
    if decision_threshold := parse_threshold(estimator, threshold):
        print_message(str(decision_threshold))
    if scheduler is None:
        blocks = (
            build_prediction_table(estimator, frame, passthrough, quantiles, decision_threshold)
            for frame, passthrough in read_query_blocks(
                table, estimator.columns_, keep, file_options
            )
        )
        row_count = write_table(output, blocks)
    else:
        from tabgrow.io.cluster import predict_on_cluster

        row_count = predict_on_cluster(
            estimator, table, output, scheduler, keep=keep, quantiles=quantiles, threshold=threshold
        )
    print_message(f"Predicted {row_count:,} rows. Wrote {output}.")


def run_grow(
    model: Path,
    table: Path,
    /,
    *,
    output: OutputOption,
    target: str | None = None,
    method: Literal["auto", "tabii"] = "auto",
    language_model: str | None = None,
    equal_rows: EqualRowsOption = "auto",
    report: ReportOption = None,
    role_options: RoleGroup = DEFAULT_ROLE_OPTIONS,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Adapt a model to the new columns of a table, with few labels or none.

    Parameters
    ----------
    model
        A file from `tabgrow fit` or `tabgrow grow`. It is not modified.
    table
        Rows with the model's columns and the new ones.
    output
        The model file to write.
    target
        The label column, which may be mostly empty. By default the model's target, if present.
    method
        tabii is the method of the TabII paper, and needs the `text` extra.
    language_model
        For tabii: a model name on the Hugging Face hub, or a directory.
    """
    from tabgrow.adaptation.tabii.recipe import TabIIRecipe

    check_output(output, model, table)
    if report:
        check_output(report, model, table, output)
    if language_model and method != "tabii":
        raise ValueError(f"--language-model requires --method tabii, but the method is {method}.")
    estimator = load_model(model, load_options, require_training_data=True)
    roles = role_options.to_roles()
    frame, labels = read_batch(estimator, table, file_options, target=target, roles=roles)
    grown = estimator.grow(
        frame,
        labels,
        method=TabIIRecipe(language_model) if language_model else method,
        roles=roles,
        equal_rows=equal_rows,
    )
    grown.save(output)
    with redirect_stdout_if_used(output, report):
        print_result(grown.growth_)
    if report:
        from tabgrow.analysis.reports.pages import write_growth_report

        write_growth_report(report, grown.target_.name, grown.growth_, grown.columns_.values())
    print_message(f"Wrote {output} and {report}." if report else f"Wrote {output}.")
