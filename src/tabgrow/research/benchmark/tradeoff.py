"""Plot each model's error against its time."""

from pathlib import Path
from typing import Any

import pandas as pd

from tabgrow.research.benchmark.manifest import REFERENCE_MODEL
from tabgrow.research.benchmark.plots import write_figure
from tabgrow.research.benchmark.summary import compute_geometric_means, pivot_metric


def plot_error_against_time(records: list[dict[str, Any]], image_path: Path) -> None:
    """Plot geometric means over the tables. A timing-only model is a vertical line."""
    runs = pd.DataFrame(records)
    errors = pivot_metric(runs, "error") + 1e-4  # an error of 0 must not make a ratio infinite
    reference = REFERENCE_MODEL if REFERENCE_MODEL in errors else errors.columns[0]
    error_ratios = compute_geometric_means(errors.div(errors[reference], axis=0))
    mean_seconds = compute_geometric_means(pivot_metric(runs, "seconds"))
    with write_figure(image_path, 1, 1, axes_inches=(7, 4)) as ((ax,),):
        for name, seconds in mean_seconds.items():
            if name in error_ratios:
                point = (seconds, error_ratios[name])
                ax.scatter(*point, color="C1" if "tabgrow" in name else "C0")
                ax.annotate(name, point, (5, 4), textcoords="offset points")
            else:
                ax.axvline(seconds, color="grey", linestyle=":")
                label = f"{name}, time only"
                transform = ax.get_xaxis_transform()
                ax.text(seconds, 0.98, label, transform=transform, rotation=90, va="top")
        ax.margins(0.15)
        ax.set(xscale="log", xlabel="Seconds to fit and predict")
        ax.xaxis.set_major_formatter("{x:g}")  # the default needs mathtext, which is disabled
        ax.xaxis.set_minor_formatter("")
        ax.set(ylabel=f"Error relative to {reference}")
        ax.set_title(f"Geometric means over {len(errors)} tables")
