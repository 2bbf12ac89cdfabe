"""Table 1: compare methods that adapt a model to added columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier

from tabgrow.research.benchmark.baselines.classical import build_catboost
from tabgrow.research.benchmark.markdown import format_numbers
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.studies.tabii.experiment import Experiment, Method, Metrics
from tabgrow.utils.progress import ProgressCallback

LABELLED_ROW_COUNT = 200  # of the adaptation rows, for the semi-supervised methods
MIN_LARGE_TABLE_ROWS = 2000  # in smaller tables, the recovered fraction of AUC is mostly noise


def _score_base_model(experiment: Experiment) -> Metrics:
    return experiment.score_model(experiment.base_model)


def _score_full_model(experiment: Experiment) -> Metrics:
    """Score the upper bound: a model whose training rows have all columns."""
    return experiment.score_model(experiment.fit_classifier(*experiment.subsets.train))


def _score_self_training(experiment: Experiment) -> Metrics:
    """Score a model fitted to the adaptation rows, with the base model's pseudo-labels."""
    X = experiment.subsets.adaptation.X
    pseudo_labels = experiment.base_model.predict(X)
    if len(set(pseudo_labels)) == 1:
        return experiment.score_model(DummyClassifier().fit(X, pseudo_labels))
    return experiment.score_model(experiment.fit_classifier(X, pseudo_labels))


def _score_unsupervised_grow(experiment: Experiment, **options: Any) -> Metrics:
    model = experiment.base_model.grow(experiment.subsets.adaptation.X, **options)
    return experiment.score_model(model)


def _score_semi_supervised_grow(experiment: Experiment) -> Metrics:
    X, y = experiment.subsets.adaptation
    partial_labels = np.where(np.arange(len(y)) < LABELLED_ROW_COUNT, y, np.nan)
    return experiment.score_model(experiment.base_model.grow(X, partial_labels))


def _score_catboost(experiment: Experiment) -> Metrics:
    """Fit to the labelled adaptation rows and the training rows without added columns."""
    train, adaptation, _ = experiment.subsets
    X = pd.concat([adaptation.X[:LABELLED_ROW_COUNT], train.X[experiment.base_columns]])
    y = np.append(adaptation.y[:LABELLED_ROW_COUNT], train.y)
    model = build_catboost(adaptation.X, experiment.thread_count, is_regression=False)
    return experiment.score_model(model.fit(X, y))


METHODS: dict[str, Method] = {
    "old": _score_base_model,
    "self-training": _score_self_training,
    "tabii": partial(_score_unsupervised_grow, method="tabii"),
    "auto": _score_unsupervised_grow,
    "catboost-200": _score_catboost,
    "auto-200": _score_semi_supervised_grow,
    "full": _score_full_model,
}


def compare_methods(
    experiments: Sequence[Experiment],
    split_count: int,
    method_names: Sequence[str],
    cache: ResultCache,
    on_progress: ProgressCallback,
) -> str:
    """Run each experiment with `split_count` seeds, and return a Markdown report.

    The bounds "old" and "full" are always included.
    """
    if unknown_names := [name for name in method_names if name not in METHODS]:
        raise ValueError(
            f"Unknown methods {unknown_names} in --methods. Choose from {list(METHODS)}."
        )
    method_names = [name for name in METHODS if name in {"old", "full", *method_names}]
    job_count = len(experiments) * split_count * len(method_names)
    records = []
    for original, seed in product(experiments, range(split_count)):
        reseeded = replace(original, seed=seed)
        is_large = len(original.dataset.y) >= MIN_LARGE_TABLE_ROWS
        for name in method_names:
            # If the seed selects only the columns, all seeds can reuse the full model's result.
            is_seed_independent = name == "full" and not original.use_first_columns
            experiment = original if is_seed_independent else reseeded
            package = "catboost" if name.startswith("catboost") else "tabgrow"
            metrics = experiment.run_method(name, METHODS[name], cache, package)
            keys = {"table": original.table_path.stem, "method": name, "is_large": is_large}
            records.append(metrics | keys)
            on_progress("Comparing", len(records), job_count)
    return format_comparison(pd.DataFrame(records))


def format_comparison(runs: pd.DataFrame) -> str:
    """Return Markdown tables of the aggregates, and of each metric by table and method."""
    auc, log_loss, accuracy = (
        runs.pivot_table(metric, "table", "method", sort=False)
        for metric in ("auc", "log_loss", "accuracy")
    )
    auc_gains = auc.sub(auc["old"], axis=0)
    aggregates = {
        "Mean AUC": auc.mean(),
        "Mean log loss": log_loss.mean(),
        "Mean accuracy": accuracy.mean(),
        "Worst change in AUC": auc_gains.min(),
    }
    if len(large_tables := runs["table"][runs["is_large"]].unique()):
        total_gains = auc_gains.loc[large_tables].sum()
        label = f"Fraction of the full AUC gain, {len(large_tables)} tables"
        aggregates[label] = total_gains / total_gains["full"]
    if "catboost-200" in auc:
        win_rates = auc.gt(auc["catboost-200"], axis=0).mean()
        aggregates["Fraction of tables above catboost-200"] = win_rates
    frames = {
        "": pd.DataFrame(aggregates).T,
        "AUC": auc,
        "Log loss": log_loss,
        "Accuracy": accuracy,
    }
    return "\n\n".join(format_numbers(title, values, 4) for title, values in frames.items())
