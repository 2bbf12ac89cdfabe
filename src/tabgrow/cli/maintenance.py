"""The commands `update` and `check`."""

from pathlib import Path

from tabgrow.cli.console import print_json, print_message, print_result, redirect_stdout_if_used
from tabgrow.cli.loading import load_model, read_batch
from tabgrow.cli.options import (
    DEFAULT_FILE_OPTIONS,
    DEFAULT_LOAD_OPTIONS,
    DEFAULT_ROLE_OPTIONS,
    EqualRowsOption,
    FileGroup,
    FlagOption,
    LoadGroup,
    OutputOption,
    ReportOption,
    RoleGroup,
    StringListOption,
    check_pairs,
)
from tabgrow.utils.atomic import check_output

EXIT_ALERTS = 3


def run_update(
    model: Path,
    table: Path | None = None,
    /,
    *,
    output: OutputOption,
    target: str | None = None,
    drop: StringListOption = (),
    rename: StringListOption = (),
    forget: Path | None = None,
    equal_rows: EqualRowsOption = "auto",
    role_options: RoleGroup = DEFAULT_ROLE_OPTIONS,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> None:
    """Update a model: rename and drop columns, add the rows of a table, and delete rows.

    Parameters
    ----------
    model
        A full model file. It is not modified.
    table
        The current table, or only its new rows. It may have new columns and classes.
    output
        The model file to write.
    target
        The label column, which may be partly empty. By default the model's target, if present.
    drop
        Columns to remove from the model, with their values.
    rename
        OLD=NEW, for columns. This is applied first, so the other options use the new names.
    forget
        A table of IDs or rows to delete, with everything derived from them. This is applied last.
    """
    if not (table or drop or rename or forget):
        raise ValueError("Specify a table, --drop, --rename or --forget.")
    check_pairs("--rename", rename, "OLD=NEW")
    check_output(output, model, *filter(None, [table, forget]))
    estimator = load_model(model, load_options, require_training_data=True)
    summaries = []
    if rename:
        estimator = estimator.rename(dict(pair.split("=", 1) for pair in rename))
    if drop:
        estimator = estimator.drop(drop)
        summaries.append(estimator.change_)
    if table:
        roles = role_options.to_roles()
        frame, labels = read_batch(estimator, table, file_options, target=target, roles=roles)
        if labels is None:
            print_message(
                f"{table} has no column {estimator.target_.name!r}, so its rows are unlabelled. "
                "Name the label column with --target."
            )
        estimator = estimator.update(frame, labels, roles=roles, equal_rows=equal_rows)
        summaries.append(estimator.change_)
    if forget:
        frame, labels = read_batch(estimator, forget, file_options)
        estimator = estimator.forget(frame, labels)
        summaries.append(estimator.change_)
    estimator.save(output)
    if summaries and estimator.model_.stages:
        summaries.append(estimator.growth_)
    with redirect_stdout_if_used(output):
        for summary in summaries:
            print_result(summary)
    print_message(f"Wrote {output}.")


def run_check(
    model: Path,
    table: Path,
    /,
    *,
    target: str | None = None,
    json: FlagOption = False,
    report: ReportOption = None,
    load_options: LoadGroup = DEFAULT_LOAD_OPTIONS,
    file_options: FileGroup = DEFAULT_FILE_OPTIONS,
) -> int:
    """Check a table for drift from the training rows. The exit status is 3 if there are alerts.

    Parameters
    ----------
    model
        A full model file.
    table
        The rows to check. Labels are optional.
    target
        The label column, for computing scores. By default the model's target, if present.
    json
        Print JSON instead of text.
    """
    if report:
        check_output(report, model, table)
    estimator = load_model(model, load_options, require_training_data=True)
    frame, labels = read_batch(estimator, table, file_options, target=target)
    result = estimator.check(frame, labels)
    with redirect_stdout_if_used(report):
        if json:
            print_json(result.to_json())
        else:
            print_result(result)
    if report:
        from tabgrow.analysis.reports.pages import write_check_report

        write_check_report(report, result)
        print_message(f"Wrote {report}.")
    return EXIT_ALERTS if result.alerts else 0
