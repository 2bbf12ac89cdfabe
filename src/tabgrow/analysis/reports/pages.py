"""Render the HTML reports. All text is escaped, and a page runs no script and fetches nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tabgrow.adaptation.report import GrowthReport
from tabgrow.analysis.drift.result import DriftReport
from tabgrow.analysis.evaluation.result import Evaluation
from tabgrow.analysis.formatting import format_number
from tabgrow.data.column_types import Column
from tabgrow.utils.atomic import write_atomically


class MetricLabel(NamedTuple):
    title: str
    description: str


METRIC_LABELS = {
    "average_precision": MetricLabel(
        "Average precision", "Precision for the minority class, averaged over recall"
    ),
    "lift": MetricLabel("Lift", "Precision in the top decile, divided by the class frequency"),
    "accuracy": MetricLabel("Accuracy", "Fraction of rows predicted correctly"),
    "balanced_accuracy": MetricLabel("Balanced accuracy", "Recall, averaged over the classes"),
    "auc": MetricLabel("AUC", "Area under the ROC curve; 0.5 is random, 1 is perfect"),
    "log_loss": MetricLabel("Log loss", "Cross-entropy of the probabilities; lower is better"),
    "rmse": MetricLabel("RMSE", "Root mean squared error; lower is better"),
    "mae": MetricLabel("MAE", "Mean absolute error; lower is better"),
    "r2": MetricLabel("R²", "Fraction of the variance explained"),
    "coverage_90": MetricLabel(
        "90% coverage", "Fraction of actual values in the 90% interval; 0.9 is calibrated"
    ),
}


def write_evaluation_report(path: Path, evaluation: Evaluation) -> None:
    _render_page(
        path,
        "evaluation.html",
        evaluation=evaluation,
        target_name=evaluation.analysis.target.name,
        sections=evaluation.analysis.make_report_sections(evaluation),
        columns=_sort_columns(evaluation.columns),
    )


def write_growth_report(
    path: Path, target_name: str | None, growth: GrowthReport, columns: Iterable[Column]
) -> None:
    _render_page(
        path, "growth.html", target_name=target_name, growth=growth, columns=_sort_columns(columns)
    )


def write_check_report(path: Path, report: DriftReport) -> None:
    _render_page(path, "check.html", report=report)


def _sort_columns(columns: Iterable[Column]) -> list[Column]:
    """Put the ignored columns first, grouped by reason, since a long table is truncated."""
    return sorted(
        columns, key=lambda column: column.description if column.exclusion else "", reverse=True
    )


def _render_page(path: Path, template_name: str, **variables: Any) -> None:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["format_number"] = format_number
    html = environment.get_template(template_name).render(variables, metric_labels=METRIC_LABELS)
    with write_atomically(path) as file:
        file.write(html.encode())
