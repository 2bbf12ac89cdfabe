"""Figure 2: the error, bias and variance of each method, by the size of the training set."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from tabgrow.ensemble.recipe import Recipe
from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.research.benchmark.markdown import format_numbers
from tabgrow.research.benchmark.plots import write_figure
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.benchmark.tables import read_table
from tabgrow.research.studies.bias_variance import BiasVariance, bias_variance
from tabgrow.utils.progress import ProgressCallback


def measure_learning_curves(
    table_paths: Sequence[Path],
    image_path: Path,
    recipes: dict[str, Recipe],
    *,
    train_sizes: Sequence[int],
    repeat_count: int,
    model_parameters: dict[str, Any],
    cache: ResultCache,
    on_progress: ProgressCallback,
) -> str:
    """Plot the curves of each table, and return their values as Markdown tables."""
    records = []
    jobs = list(product(table_paths, train_sizes, recipes.items()))
    for table_path, train_size, (method, recipe) in jobs:
        model = TabGrowClassifier(mode=recipe, **model_parameters)
        compute_result = partial(_decompose_error, model, table_path, train_size, repeat_count)
        settings = (recipe, model_parameters, train_size, repeat_count)
        result = cache.get_or_compute(table_path, "bias-variance", settings, compute_result)
        records.append({"table": table_path.stem, "rows": train_size, "method": method} | result)
        on_progress("Bias and variance", len(records), len(jobs))

    curves = {
        f"{table_name}: {term}": runs.pivot_table(term, "rows", "method", sort=False)
        for table_name, runs in pd.DataFrame(records).groupby("table", sort=False)
        for term in BiasVariance._fields
    }
    _plot_curves(curves, len(table_paths), image_path)
    return "\n\n".join(
        format_numbers(title, values.rename(index=str), 4) for title, values in curves.items()
    )


def _decompose_error(
    model: TabGrowClassifier, table_path: Path, train_size: int, repeat_count: int
) -> dict[str, float]:
    X, y = read_table(table_path)
    return bias_variance(model, X, y, train_rows=train_size, repeats=repeat_count)._asdict()


def _plot_curves(curves: dict[str, pd.DataFrame], table_count: int, image_path: Path) -> None:
    """Draw each frame, of shape (training size, method), on separate axes."""
    with write_figure(image_path, table_count, len(BiasVariance._fields)) as grid:
        axes = [ax for row in grid for ax in row]
        for ax, (title, values) in zip(axes, curves.items(), strict=True):
            ax.plot(values, marker="o", label=list(values.columns))
            ax.set(title=title, xlabel="Training rows", xscale="log")
            ax.set_xticks(values.index, labels=values.index.astype(str))
            ax.set_xticks([], minor=True)
        axes[0].legend(fontsize="small")
