"""Read a benchmark table, which is a Parquet file with its labels in the column `target`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import KFold, StratifiedKFold

from tabgrow.research.benchmark.manifest import read_description
from tabgrow.utils.warning_filters import ignore_all_warnings

FOLD_COUNT = 5

type Indices = NDArray[np.int64]


def read_table(path: Path) -> tuple[pd.DataFrame, NDArray[Any]]:
    """Return the features, and float targets for regression or else class indices."""
    X = pd.read_parquet(path)
    if "target" not in X:
        raise ValueError(f"{path} has no column named 'target'.")
    y = X.pop("target").to_numpy()
    if read_description(path).regression:
        return X, y.astype(float)
    return X, np.unique(y, return_inverse=True)[1]


def split_fold(y: NDArray[Any], fold: int = 0) -> tuple[Indices, Indices]:
    """Return the training and test indices of one fold, which is stratified for class indices."""
    splitter_type = KFold if y.dtype == float else StratifiedKFold
    splitter = splitter_type(FOLD_COUNT, shuffle=True, random_state=0)
    with ignore_all_warnings():  # a class may have fewer rows than there are folds
        return list(splitter.split(y, y))[fold]
