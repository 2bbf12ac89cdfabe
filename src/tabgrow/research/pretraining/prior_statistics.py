"""Compare the prior's tables with real ones, by statistics that are independent of the backbone."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV

from tabgrow.research.benchmark.manifest import read_description
from tabgrow.research.benchmark.markdown import format_frame
from tabgrow.research.benchmark.tables import read_table
from tabgrow.research.pretraining.prior.sampling import (
    Array,
    sample_log_integer,
    standardize_columns,
)
from tabgrow.research.pretraining.prior.tables import Table, sample_table

MAX_ROWS = 1000
MAX_COLUMNS = 64
SYNTHETIC_TABLE_COUNT = 200


def compare_with_prior(table_paths: Sequence[Path]) -> str:
    """Return a Markdown table of each statistic's quartiles over real and over synthetic tables."""
    sources = {"Real": map(_read_real_table, table_paths), "Prior": _sample_synthetic_tables()}
    columns = {}
    for name, tables in sources.items():
        quartiles = pd.DataFrame(map(compute_statistics, tables)).quantile([0.25, 0.5, 0.75])
        columns[name] = quartiles.apply(
            lambda values: "{1:.2f} ({0:.2f} to {2:.2f})".format(*values)
        )
    return format_frame("Median (quartiles)", pd.DataFrame(columns))


def compute_statistics(table: Table) -> dict[str, float]:
    """Return statistics by label. `table.y` is a regression target or a class indicator."""
    y = standardize_columns(table.y)
    x = _encode_columns(table, y)
    row_count, column_count = x.shape
    is_discrete = ~table.categorical & (pd.DataFrame(table.x).nunique().to_numpy() < 12)
    correlations = np.abs(x.T @ x / row_count - np.eye(column_count))
    is_relevant = np.abs(x.T @ y / row_count) > 3 / row_count**0.5

    ridge_r2 = max(0, 1 + RidgeCV(np.logspace(0, 4, 9)).fit(x, y).best_score_)
    components = np.linalg.svd(x, full_matrices=False)[0][:, : math.ceil(column_count / 5)]
    component_r2 = np.square(components.T @ y).sum() / row_count
    forest = ExtraTreesRegressor(
        40, min_samples_leaf=3, max_features=0.5, bootstrap=True, oob_score=True, random_state=0
    )
    return {
        "Categorical columns": table.categorical.mean(),
        "Numeric columns with under 12 values": is_discrete.mean(),
        "A column's strongest correlation with another": float(np.median(correlations.max(0))),
        "Columns that correlate with the label": is_relevant.mean(),
        "Linear signal in the first fifth of components": min(1, component_r2 / (ridge_r2 + 0.01)),
        "R² of ridge regression": ridge_r2,
        "R² of a forest, minus that of ridge": forest.fit(x, y).oob_score_ - ridge_r2,
    }


def _encode_columns(table: Table, y: Array) -> Array:
    """Return standardized ranks of numeric columns, and two-fold target encodings of the others."""
    frame = pd.DataFrame(table.x)
    encoded = frame.rank()
    for column in np.flatnonzero(table.categorical):
        for fold in (0, 1):
            level_means = pd.Series(y)[fold::2].groupby(frame[column][fold::2]).mean()
            encoded.loc[1 - fold :: 2, column] = frame[column][1 - fold :: 2].map(level_means)
    return standardize_columns(encoded.fillna(encoded.mean()).fillna(0).to_numpy())


def _read_real_table(path: Path) -> Table:
    X, y = read_table(path)
    row_indices = np.random.default_rng(0).permutation(len(y))[:MAX_ROWS]
    X = X.iloc[row_indices, :MAX_COLUMNS]
    y = y[row_indices]
    categorical = np.array([not pd.api.types.is_numeric_dtype(dtype) for dtype in X.dtypes])
    columns = [
        pd.factorize(X[name])[0] if is_categorical else X[name].to_numpy(float, na_value=np.nan)
        for name, is_categorical in zip(X, categorical, strict=True)
    ]
    if not read_description(path).regression:
        y = _encode_majority_class(y)
    return Table(np.column_stack(columns).astype(float), y, categorical)


def _sample_synthetic_tables() -> Iterator[Table]:
    for seed in range(SYNTHETIC_TABLE_COUNT):
        rng = np.random.default_rng(seed)
        class_count = int(rng.choice([0, 2, 4], p=[0.2, 0.55, 0.25]))
        table = sample_table(rng, MAX_ROWS, sample_log_integer(rng, 4, MAX_COLUMNS), class_count)
        yield table._replace(y=_encode_majority_class(table.y)) if class_count else table


def _encode_majority_class(y: np.ndarray) -> Array:
    return (y == np.bincount(y.astype(int)).argmax()).astype(float)
