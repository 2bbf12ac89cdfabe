"""The evaluation protocol: `fit` on 60% of the rows, `grow` on 20%, and test on the other 20%."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tabgrow.analysis.evaluation.metrics import compute_classification_metrics
from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.benchmark.tables import Indices, read_table
from tabgrow.utils.warning_filters import ignore_all_warnings

# The paper gives the number of base columns in each table, but not their names.
PAPER_BASE_COLUMN_COUNTS = {
    "adult": 4,
    "blastchar": 9,
    "credit-g": 3,
    "diabetes": 4,
    "dresses-sales": 4,
    "higgs": 5,
    "income": 8,
    "insurance-co": 25,
}

type Metrics = dict[str, float]
type Method = Callable[[Experiment], Metrics]


class Dataset(NamedTuple):
    X: pd.DataFrame
    y: Indices  # class indices


class Subsets(NamedTuple):
    """Disjoint rows of a table, each with all columns."""

    train: Dataset
    adaptation: Dataset
    test: Dataset


@dataclass(frozen=True)
class Experiment:
    """One split of a table into three row subsets, and into base and added columns.

    `seed` selects a third of the columns as base columns. With `use_first_columns`, the base
    columns are fixed and `seed` selects the rows instead.
    """

    table_path: Path
    use_first_columns: bool
    max_rows: int
    thread_count: int
    seed: int = 0

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(*read_table(self.table_path))

    @cached_property
    def subsets(self) -> Subsets:
        """The rows of each class are assigned round-robin, which stratifies the subsets."""
        X, y = self.dataset
        rng = np.random.default_rng(self.seed if self.use_first_columns else 0)
        row_indices = rng.permutation(len(y))[: self.max_rows]
        row_indices = row_indices[np.argsort(y[row_indices], kind="stable")]
        assignments = np.resize([0, 1, 0, 2, 0], len(row_indices))
        subset_indices = [rng.permutation(row_indices[assignments == index]) for index in range(3)]
        return Subsets(*(Dataset(X.iloc[indices], y[indices]) for indices in subset_indices))

    @cached_property
    def base_columns(self) -> list[str]:
        names = list(self.dataset.X.columns)
        base_count = max(1, round(len(names) / 3))
        if self.use_first_columns:
            return names[: PAPER_BASE_COLUMN_COUNTS.get(self.table_path.stem, base_count)]
        column_indices = np.random.default_rng(self.seed).permutation(len(names))[:base_count]
        return [names[index] for index in sorted(column_indices)]

    @property
    def added_columns(self) -> list[str]:
        return [name for name in self.dataset.X if name not in self.base_columns]

    @cached_property
    def base_model(self) -> TabGrowClassifier:
        X, y = self.subsets.train
        return self.fit_classifier(X[self.base_columns], y)

    def fit_classifier(self, X: pd.DataFrame, y: Indices) -> TabGrowClassifier:
        return TabGrowClassifier(n_jobs=self.thread_count).fit(X, y)

    def score_model(self, model: Any, X_test: pd.DataFrame | None = None) -> Metrics:
        """Return the metrics on the test rows. `X_test` replaces their features if given."""
        X, y = self.subsets.test
        proba = np.full((len(y), self.dataset.y.max() + 1), 1e-6)  # for classes absent in training
        class_indices = np.asarray(model.classes_, int)
        proba[:, class_indices] = model.predict_proba(X if X_test is None else X_test)
        return compute_classification_metrics(y, proba)

    def run_method(
        self, name: str, method: Method, cache: ResultCache, package: str = "tabgrow"
    ) -> Metrics:
        """Return `method(self)`, cached under `name` and the version of `package`."""
        settings = (name, self.seed, self.use_first_columns, self.max_rows)
        compute_result = partial(method, self)
        with ignore_all_warnings():  # about ignored and unexpected columns
            return cache.get_or_compute(self.table_path, "grow", settings, compute_result, package)
