"""Aggregate benchmark records into a Markdown report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tabgrow.research.benchmark.elo import compute_leaderboard
from tabgrow.research.benchmark.manifest import REFERENCE_MODEL, read_published_errors
from tabgrow.research.benchmark.markdown import format_frame, format_numbers

METRIC_FORMATS = {  # the title and the number of decimals, by key in a record
    "accuracy": ("Accuracy", 4),
    "r2": ("R²", 4),
    "seconds": ("Seconds to fit and predict", 2),
    "peak_mib": ("Peak MiB", 0),
    "mean_ratio": ("Mean prediction / training mean", 3),
    "coverage": ("Coverage of the 90% interval", 3),
}


def format_report(records: list[dict[str, Any]], directory: Path) -> str:
    """Return, for each suite in `directory`, the aggregates followed by each metric per table."""
    sections = []
    for suite, runs in pd.DataFrame(records).groupby("suite", sort=False):
        sections += [
            f"## {suite}",
            _format_aggregates(runs),
            _format_leaderboard(runs, directory / suite),
            format_numbers("Error", pivot_metric(runs, "error"), 4),
            _format_recorded_ratios(runs),
        ]
        for metric, (title, decimals) in METRIC_FORMATS.items():
            if len(values := pivot_metric(runs, metric)):
                sections.append(format_numbers(title, values, decimals))
    return "\n\n".join(filter(None, sections))


def pivot_metric(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the mean over folds (for memory, the maximum), of shape (table, model).

    Models without a value for `metric` are omitted.
    """
    runs = runs.assign(seconds=runs["fit_seconds"] + runs["predict_seconds"])
    aggregation = "max" if metric == "peak_mib" else "mean"
    return runs.pivot_table(metric, "table", "model", aggfunc=aggregation, sort=False)


def compute_geometric_means(values: pd.DataFrame) -> pd.Series:
    """Return the geometric mean of each column, ignoring NaN."""
    return np.exp(np.log(values).mean())


def _format_aggregates(runs: pd.DataFrame) -> str:
    errors = pivot_metric(runs, "error")
    seconds = pivot_metric(runs, "seconds")
    rows = {
        "Mean accuracy": pivot_metric(runs, "accuracy").mean().map("{:.4f}".format),
        "Mean R²": pivot_metric(runs, "r2").mean().map("{:.4f}".format),
        "Mean coverage": pivot_metric(runs, "coverage").mean().map("{:.3f}".format),
        "Mean rank by error": errors.rank(axis=1).mean().map("{:.2f}".format),
        "Seconds, geometric mean": compute_geometric_means(seconds).map("{:.2f}".format),
        "Peak MiB, maximum": pivot_metric(runs, "peak_mib").max().map("{:.0f}".format),
    }
    if REFERENCE_MODEL in errors:
        win_counts = errors.lt(errors[REFERENCE_MODEL], axis=0).sum()
        rows["Lower error than CatBoost"] = win_counts.map(
            lambda count: f"{count} of {len(errors)}"
        )
        max_ratios = errors.div(errors[REFERENCE_MODEL], axis=0).max()
        rows["Worst error ratio to CatBoost"] = max_ratios.map("{:.2f}".format)
    aggregates = pd.DataFrame(rows).T[seconds.columns]
    return format_frame("", aggregates.dropna(how="all").fillna(""))


def _format_leaderboard(runs: pd.DataFrame, suite_directory: Path) -> str | None:
    """Return the Elo ratings with the measured models in bold, or None if none can be rated."""
    if (published := read_published_errors(suite_directory)) is None:
        return None
    is_comparable = runs["is_published_split"] & runs["table"].isin(published.index)
    errors = pivot_metric(runs[is_comparable], "error")
    if errors.empty:
        return None
    ratings = compute_leaderboard(errors.rename(columns="**{}**".format), published)
    return format_numbers(f"First split of {len(errors)} tables", ratings.to_frame("Elo"), 0)


def _format_recorded_ratios(runs: pd.DataFrame) -> str | None:
    """Return all errors divided by CatBoost's recorded error, or None if no table has one."""
    runs = runs[[REFERENCE_MODEL in errors for errors in runs["recorded_errors"]]]
    if runs.empty:
        return None
    recorded = pd.DataFrame(dict(zip(runs["table"], runs["recorded_errors"], strict=True))).T
    reference_errors = recorded.pop(REFERENCE_MODEL)
    errors = pivot_metric(runs, "error").join(recorded.add_suffix(" (recorded)"))
    ratios = errors.div(reference_errors.reindex(errors.index), axis=0)
    aggregates = {"Geometric mean": compute_geometric_means(ratios), "Worst": ratios.max()}
    rows = pd.concat([ratios, pd.DataFrame(aggregates).T])
    return format_numbers("Error / CatBoost's recorded error", rows, 3)
