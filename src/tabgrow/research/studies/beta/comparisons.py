"""Compare recipes on one fold of each table: the ablations (D.3) and many classes (D.1)."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from tabgrow.ensemble.recipe import Recipe
from tabgrow.research.benchmark.markdown import format_numbers
from tabgrow.research.benchmark.plots import write_figure
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.benchmark.runner import Job, run_job
from tabgrow.utils.progress import ProgressCallback


def compare_recipes(
    table_paths: Sequence[Path],
    image_path: Path,
    recipes: dict[str, Recipe],
    model_parameters: dict[str, Any],
    cache: ResultCache,
    on_progress: ProgressCallback,
) -> str:
    """Return Markdown tables of accuracy and error, and plot the changes from the first recipe."""
    records = []
    for table_path, (name, recipe) in product(table_paths, recipes.items()):
        job = Job(table_path, "tabgrow", 0, model_parameters | {"mode": recipe})
        records.append(run_job(job, cache, model_parameters["n_jobs"]) | {"model": name})
        on_progress("Comparing", len(records), len(table_paths) * len(recipes))

    runs = pd.DataFrame(records)
    accuracy = runs.pivot_table("accuracy", "model", "table", sort=False)
    error = runs.pivot_table("error", "model", "table", sort=False)
    _plot_relative_changes(accuracy, error, image_path)
    return "\n\n".join(
        format_numbers(title, values.assign(Mean=values.mean(axis=1)), 3)
        for title, values in [("Accuracy", accuracy), ("Error", error)]
    )


def _plot_relative_changes(accuracy: pd.DataFrame, error: pd.DataFrame, image_path: Path) -> None:
    """Draw a box plot over the tables for each recipe. The frames have shape (recipe, table)."""
    changes = {
        "Accuracy, % higher": 100 * (accuracy / accuracy.iloc[0] - 1),
        "Error, % lower": 100 * (1 - error / error.iloc[0]),
    }
    with write_figure(image_path, 1, 2) as (axes,):
        for ax, (title, change) in zip(axes, changes.items(), strict=True):
            boxes = change.iloc[:0:-1]  # without the baseline, and reversed to read from the top
            ax.boxplot(boxes.T, tick_labels=boxes.index, orientation="horizontal")
            ax.axvline(0, color="grey", linewidth=0.8)
            ax.set(title=f"{title} than: {change.index[0]}")
