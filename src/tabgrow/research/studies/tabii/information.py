"""Figure 4: the mutual information of a representation Z with the label Y and the columns X."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.data.frame import Frame
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.research.benchmark.markdown import format_numbers
from tabgrow.research.benchmark.plots import write_figure
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.studies.mutual_information import mutual_information
from tabgrow.research.studies.tabii.experiment import Experiment, Metrics
from tabgrow.utils.progress import ProgressCallback

# TabII's transformer, trained on the base rows only, replaces the paper's FT-Transformer.
_UNADAPTED_RECIPE = TabIIRecipe(
    language_model=None, adapter=False, row_attention=False, pseudo_weight=0, contrast_weight=0
)
BASE_COLUMNS_LABEL = "Old columns"  # this representation gets no added columns at test time
RECIPES = {
    BASE_COLUMNS_LABEL: _UNADAPTED_RECIPE,
    "Unadapted": _UNADAPTED_RECIPE,
    "Placeholder": TabIIRecipe(row_attention=False),
    "TabII": TabIIRecipe(),
}


def compare_representations(
    experiments: Sequence[Experiment],
    image_path: Path,
    cache: ResultCache,
    on_progress: ProgressCallback,
) -> str:
    """Plot both quantities in nats for each recipe, and return them as Markdown tables."""
    records = []
    for experiment, label in product(experiments, RECIPES):
        method = partial(_estimate_information, label=label)
        metrics = experiment.run_method(f"information {label}", method, cache)
        records.append(metrics | {"table": experiment.table_path.stem, "model": label})
        on_progress("Estimating", len(records), len(experiments) * len(RECIPES))
    runs = pd.DataFrame(records)
    estimates = {
        quantity: runs.pivot_table(quantity, "table", "model", sort=False)
        for quantity in ("I(Z; Y)", "I(X; Z)")
    }
    _plot_estimates(estimates, image_path)
    return "\n\n".join(format_numbers(title, values, 3) for title, values in estimates.items())


def _estimate_information(experiment: Experiment, label: str) -> Metrics:
    _, adaptation, (X_test, y_test) = experiment.subsets
    estimator = experiment.base_model.grow(adaptation.X, method=RECIPES[label])
    model = estimator.model_
    tabii = model.stages[-1].method
    assert isinstance(tabii, TabIIModel)

    frame = Frame(X_test[experiment.base_columns] if label == BASE_COLUMNS_LABEL else X_test)
    x = model.encode_frame(frame, estimator._resolve_columns(frame))
    representation = tabii.embed(x)
    scaled_inputs = InputScaler.from_features(x, model.categorical)(x)
    one_hot_labels = np.eye(y_test.max() + 1)[y_test]
    return {
        "I(Z; Y)": mutual_information(representation, one_hot_labels),
        "I(X; Z)": mutual_information(scaled_inputs, representation),
    }


def _plot_estimates(estimates: dict[str, pd.DataFrame], image_path: Path) -> None:
    """Draw a grouped bar chart of each frame, which has shape (table, model)."""
    with write_figure(image_path, 1, len(estimates)) as (axes,):
        for ax, (title, values) in zip(axes, estimates.items(), strict=True):
            positions = np.arange(len(values))
            for index, label in enumerate(values):
                ax.bar(positions + 0.2 * index - 0.3, values[label], 0.2, label=label)
            ax.set(title=title, ylabel="nats")
            ax.set_xticks(positions, labels=values.index)
        axes[0].legend(fontsize="small")
