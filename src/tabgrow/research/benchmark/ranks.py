"""The critical-difference diagram: mean ranks, with bars over models that do not differ."""

from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.stats import wilcoxon

from tabgrow.research.benchmark.plots import write_figure

SIGNIFICANCE_LEVEL = 0.05


def find_tied_groups(errors: pd.DataFrame) -> list[list[str]]:
    """Return the maximal groups of consecutively ranked models with no significant difference.

    `errors` has shape (table, model). Pairs get Wilcoxon's signed-rank test with Holm's correction.
    """
    models = list(errors.rank(axis=1).mean().sort_values().index)
    p_values = {
        (first, second): _compute_p_value(errors[first], errors[second])
        for first, second in combinations(models, 2)
    }
    tied_pairs = sorted(p_values, key=p_values.__getitem__)
    while tied_pairs and p_values[tied_pairs[0]] <= SIGNIFICANCE_LEVEL / len(tied_pairs):
        tied_pairs.pop(0)
    groups = [models[start : end + 1] for start, end in combinations(range(len(models)), 2)]
    groups = [group for group in groups if set(combinations(group, 2)).issubset(tied_pairs)]
    return [group for group in groups if not any(set(group) < set(other) for other in groups)]


def plot_critical_difference(records: list[dict[str, Any]], image_path: Path) -> None:
    errors = pd.DataFrame(records).pivot_table("error", ["suite", "table"], "model")
    mean_ranks = errors.rank(axis=1).mean().sort_values()
    groups = find_tied_groups(errors)
    height = len(groups) / 2 + len(mean_ranks)  # in text lines
    with write_figure(image_path, 1, 1, axes_inches=(7, 1 + height / 4)) as ((ax,),):
        for group_number, group in enumerate(groups, 1):
            bounds = [mean_ranks[group[0]] - 0.03, mean_ranks[group[-1]] + 0.03]
            ax.plot(bounds, [group_number / 2] * 2, color="black", linewidth=4)
        for index, (model_name, rank) in enumerate(mean_ranks.items()):
            ax.plot([rank, rank], [0, height - index], marker="o", markersize=4)
            ax.text(rank + 0.04, height - index, f"{model_name} ({rank:.2f})", va="center")
        ax.set(xlim=(1, len(mean_ranks) + 0.01), ylim=(height + 0.5, 0), yticks=[])
        ax.set_title(f"Mean rank by error on {len(errors)} tables")
        ax.xaxis.tick_top()
        ax.spines[["left", "right", "bottom"]].set_visible(False)


def _compute_p_value(first: pd.Series, second: pd.Series) -> float:
    return wilcoxon(first, second).pvalue if first.ne(second).any() else 1.0
