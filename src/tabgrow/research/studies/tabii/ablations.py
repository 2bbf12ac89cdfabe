"""Tables 2 to 7: TabII with subsets of the columns, without components, and with missing values."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.research.benchmark.markdown import format_numbers
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.studies.tabii.comparison import METHODS
from tabgrow.research.studies.tabii.experiment import Experiment, Method, Metrics
from tabgrow.utils.progress import ProgressCallback

NO_PLACEHOLDER: dict[str, Any] = {"language_model": None, "adapter": False}


def _score_tabii(
    experiment: Experiment, added_columns: Sequence[str] | None = None, **overrides: Any
) -> Metrics:
    """Score TabII on `added_columns` (by default all), with `overrides` of `TabIIRecipe` fields."""
    X = experiment.subsets.adaptation.X
    if added_columns is not None:
        X = X[[*experiment.base_columns, *added_columns]]
    return experiment.score_model(experiment.base_model.grow(X, method=TabIIRecipe(**overrides)))


def _score_importance_tercile(experiment: Experiment, tercile_index: int) -> Metrics:
    """Add a third of the columns, ranked by ascending importance in a model of all columns."""
    train, adaptation, _ = experiment.subsets
    importances = experiment.fit_classifier(*train).importance(adaptation.X)
    ranked_columns = sorted(experiment.added_columns, key=lambda name: importances.get(name, 0))
    tercile = np.array_split(np.array(ranked_columns), 3)[tercile_index].tolist()
    return _score_tabii(experiment, tercile or ranked_columns[-1:])


def _score_leading_columns(experiment: Experiment, third_count: int) -> Metrics:
    column_count = max(1, len(experiment.added_columns) * third_count // 3)
    return _score_tabii(experiment, experiment.added_columns[:column_count])


def _score_random_names(experiment: Experiment) -> Metrics:
    rng = np.random.default_rng(0)
    names = {name: rng.bytes(4).hex() for name in experiment.dataset.X}
    train, adaptation, test = experiment.subsets
    X_train = train.X[experiment.base_columns].rename(columns=names)
    base_model = experiment.fit_classifier(X_train, train.y)
    model = base_model.grow(adaptation.X.rename(columns=names), method="tabii")
    return experiment.score_model(model, test.X.rename(columns=names))


def _score_missing_values(experiment: Experiment, missing_rate: float, imputation: str) -> Metrics:
    """Mask values of the added columns, and impute them from the adaptation rows.

    `imputation` is "mean" (the mode for a column that is not float), "random" or "no".
    """
    rng = np.random.default_rng(0)
    X_adaptation = experiment.subsets.adaptation.X.copy()
    X_test = experiment.subsets.test.X.copy()
    for name in experiment.added_columns:
        for X in (X_adaptation, X_test):
            X[name] = X[name].where(rng.random(len(X)) >= missing_rate)
        observed = X_adaptation[name].dropna()
        if imputation == "no" or observed.empty:
            continue
        average = observed.mean() if observed.dtype.kind == "f" else observed.mode().iloc[0]
        for X in (X_adaptation, X_test):
            # Both imputations draw this sample, so that they mask the same values.
            sample = pd.Series(rng.choice(observed, len(X)), X.index)
            X[name] = X[name].fillna(average if imputation == "mean" else sample)
    return experiment.score_model(experiment.base_model.grow(X_adaptation, method="tabii"), X_test)


REFERENCE_METHODS: dict[str, Method] = {
    "Old columns only": METHODS["old"],
    "TabII": METHODS["tabii"],
}
ABLATIONS: dict[int, dict[str, Method]] = {  # by the number of the paper's table, then by label
    2: {
        "unimportant third": partial(_score_importance_tercile, tercile_index=0),
        "middle third": partial(_score_importance_tercile, tercile_index=1),
        "important third": partial(_score_importance_tercile, tercile_index=2),
        "first third": partial(_score_leading_columns, third_count=1),
        "first two thirds": partial(_score_leading_columns, third_count=2),
    },
    3: {
        "no placeholder, no condensation": partial(
            _score_tabii, **NO_PLACEHOLDER, row_attention=False
        ),
        "no placeholder": partial(_score_tabii, **NO_PLACEHOLDER),
        "no language model": partial(_score_tabii, language_model=None),
        "no adapter": partial(_score_tabii, adapter=False),
        "no condensation": partial(_score_tabii, row_attention=False),
        "hard labels, network only": partial(_score_tabii, trust=None, soft_labels=False),
    },
    4: {"random names": _score_random_names},
    5: {"no training rows": partial(_score_tabii, training_rows=False)},
    6: {f"room={ratio}": partial(_score_tabii, room=ratio) for ratio in (1.25, 1.5, 2.0)},
    7: {
        f"{rate:.0%} missing, {imputation} imputation": partial(
            _score_missing_values, missing_rate=rate, imputation=imputation
        )
        for rate, imputation in product((0.5, 0.75, 0.9), ("mean", "random", "no"))
    },
}


def run_ablations(
    experiments: Sequence[Experiment],
    table_numbers: Sequence[int],
    cache: ResultCache,
    on_progress: ProgressCallback,
) -> str:
    """Return a Markdown table per metric, with the ablations of the paper's `table_numbers`."""
    methods = REFERENCE_METHODS | {
        f"{table_number}: {label}": method
        for table_number, ablations in ABLATIONS.items()
        if table_number in table_numbers
        for label, method in ablations.items()
    }
    records = []
    for experiment, (name, method) in product(experiments, methods.items()):
        metrics = experiment.run_method(name, method, cache)
        records.append(metrics | {"table": experiment.table_path.stem, "method": name})
        on_progress("Ablating", len(records), len(experiments) * len(methods))
    runs = pd.DataFrame(records)
    return "\n\n".join(
        format_numbers(title, runs.pivot_table(metric, "method", "table", sort=False), 3)
        for title, metric in [("Accuracy", "accuracy"), ("AUC", "auc"), ("Log loss", "log_loss")]
    )
