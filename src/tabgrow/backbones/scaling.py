"""Column statistics and scaling. They use only support rows, so no query affects another."""

import torch
from torch import Tensor

MAX_ABS_VALUE = 1e30  # larger values, including infinity, count as missing
MAX_Z_SCORE = 100.0


def standardize_columns(x: Tensor, n_support: int, correction: int = 1) -> Tensor:
    """Return float64 z-scores of the columns that vary in the first `n_support` rows.

    Missing values stay NaN. A column with one unique value and NaN becomes a missing indicator.
    """
    x = x.double()
    is_missing = ~(x.abs() < MAX_ABS_VALUE)
    support_x = x[:n_support].detach()
    support_missing = is_missing[:n_support]
    minimum = support_x.masked_fill(support_missing, torch.inf).amin(0)
    maximum = support_x.masked_fill(support_missing, -torch.inf).amax(0)
    is_indicator = (minimum == maximum) & support_missing.any(0)
    x = torch.where(is_indicator, is_missing.double(), x.masked_fill(is_missing, 0))

    is_varying = (minimum < maximum) | is_indicator
    x = x[:, is_varying]
    is_missing = (is_missing & ~is_indicator)[:, is_varying]
    mean, std = compute_mean_and_std(x[:n_support], ~is_missing[:n_support], correction)
    return ((x - mean) / std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE).masked_fill(is_missing, torch.nan)


def soft_clip_outliers(z: Tensor, n_support: int, sigmas: float) -> Tensor:
    """Compress values logarithmically beyond `sigmas` standard deviations of support inliers."""
    is_missing = z.isnan()
    z = z.nan_to_num()
    support_z = z[:n_support].detach()
    is_present = ~is_missing[:n_support]
    mean, std = compute_mean_and_std(support_z, is_present, 1)
    is_inlier = is_present & ((support_z - mean).abs() <= sigmas * std)
    mean, std = compute_mean_and_std(support_z, is_inlier, 1)
    z = z.maximum(mean - sigmas * std - z.abs().log1p())
    z = z.minimum(mean + sigmas * std + z.abs().log1p())
    return z.masked_fill(is_missing, torch.nan)


def compute_mean_and_std(
    x: Tensor, mask: Tensor, correction: int, epsilon: float = 1e-100
) -> tuple[Tensor, Tensor]:
    """Return each column's statistics where `mask` is True. `epsilon` is added to the variance."""
    count = mask.sum(0)
    mean = (x * mask).sum(0) / count.clamp(min=1)
    variance = ((x - mean) * mask).square().sum(0) / (count - correction).clamp(min=1)
    return mean, (variance + epsilon).sqrt()


def find_frequent_levels(codes: Tensor, max_levels: int) -> Tensor:
    """Return the levels of one categorical column, by decreasing frequency."""
    levels, counts = codes[codes.isfinite()].unique(return_counts=True)
    return levels[counts.argsort(descending=True, stable=True)[:max_levels]]
