"""The sizes of student that distillation tries."""

from typing import NamedTuple


class StudentSize(NamedTuple):
    hidden_size: int
    quantile_bin_count: int  # of all features together, without those in the tails
    tail_levels: tuple[float, ...]  # quantile levels of additional edges, for important features
    threshold_bin_count: int  # narrow bins at a decision tree's best splits
    epoch_count: int


# For numeric features, the small student needs about a tenth of the multiplications per row.
SMALL_STUDENT = StudentSize(
    hidden_size=32,
    quantile_bin_count=48,
    tail_levels=(0.0, 1.0),
    threshold_bin_count=12,
    epoch_count=8,
)
LARGE_STUDENT = StudentSize(
    hidden_size=128,
    quantile_bin_count=256,
    tail_levels=(0.0, 0.004, 0.996, 1.0),
    threshold_bin_count=24,
    epoch_count=24,
)
