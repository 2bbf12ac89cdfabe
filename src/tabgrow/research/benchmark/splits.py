"""Split a table into training and test rows, by `NAME.splits.npy` or else by five folds."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tabgrow.research.benchmark.tables import Indices, split_fold

UNUSED, TRAIN, TEST = range(3)  # the values in a split file


class Variant(NamedTuple):
    """Modifications of a table and its splits. The `repr` is part of the key of a cached result."""

    without_entity: bool = False
    random_splits: bool = False


DEFAULT_VARIANT = Variant()


def read_stored_splits(table_path: Path) -> NDArray[Any] | None:
    """Return `UNUSED`, `TRAIN` or `TEST` for each (split, row), or None without a split file."""
    path = table_path.with_suffix(".splits.npy")
    if not path.is_file():
        return None
    splits = np.load(path)
    row_count = pq.read_metadata(table_path).num_rows
    if splits.shape[1:] != (row_count,):
        raise ValueError(f"{path} must have shape (splits, {row_count}), but has {splits.shape}.")
    if not len(splits) or any(set(split) - {UNUSED} != {TRAIN, TEST} for split in splits):
        raise ValueError(
            f"Each split in {path} must contain both 1 (train) and 2 (test), and otherwise only 0 "
            "(unused)."
        )
    return splits


def split_rows(
    table_path: Path, y: NDArray[Any], fold: int, shuffle: bool
) -> tuple[Indices, Indices]:
    """Return the training and test indices. `shuffle` keeps only the sizes of a stored split."""
    if (splits := read_stored_splits(table_path)) is None:
        return split_fold(y, fold)
    split = np.random.default_rng(fold).permutation(splits[fold]) if shuffle else splits[fold]
    return np.flatnonzero(split == TRAIN), np.flatnonzero(split == TEST)
