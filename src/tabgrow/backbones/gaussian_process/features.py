"""Expand columns into features: the basis functions to which the kernel gives weights.

A numeric column gives a linear feature, and a ramp for each of a few value ranges. Weighted ramps
form a piecewise-linear warp of the column, and a very steep ramp acts as a tree's threshold. A
categorical column gives an indicator per level, and a column with missing values gives an
indicator of them. A rule is a product of such features. Feature values are (feature, row).
"""

from functools import reduce
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.deterministic import compute_cumsum, select_rows
from tabgrow.backbones.scaling import compute_mean_and_std

N_FEATURE_KINDS = 6
LINEAR, LEVEL, MISSING_INDICATOR, RAMP, THRESHOLD, RULE = range(N_FEATURE_KINDS)

MAX_RULE_TERMS = 4
MAX_RAMPS = 8  # per column
MAX_RAMPS_LARGE_SUPPORT = 14
MAX_LEVELS = 96  # per column
FEATURE_BUDGET = 2048  # wider tables get fewer ramps and levels per column
MAX_COLUMNS_WITH_RAMPS = 2048
THRESHOLDS_PER_ROUND = 8
MAX_ABS_INPUT = 1e12


class FeatureMap(NamedTuple):
    """The definition of each feature. The field names are keys of saved contexts.

    Features are sorted by `kind` up to the ramps. Thresholds and rules follow in any order.
    """

    kind: Tensor  # (feature,)
    column: Tensor  # (feature,) the index of the source column
    axis: Tensor  # (feature,) the features of one axis sum to one coordinate of the smooth kernel
    start: Tensor  # (feature,) subtracted from the column
    width: Tensor  # (feature,) divides the column
    mean: Tensor  # (feature,) over the support
    # (feature, MAX_RULE_TERMS) for a rule: i + 1 is feature i, -(i + 1) its negation, 0 padding.
    terms: Tensor

    def concatenate(self, other: FeatureMap) -> FeatureMap:
        return FeatureMap(*(torch.cat(pair) for pair in zip(self, other, strict=True)))

    def select_features(self, indices: Tensor | slice) -> FeatureMap:
        return FeatureMap(*(field[indices] for field in self))

    def compute_values(self, x: Tensor) -> Tensor:
        """Return the centered values (feature, row). A missing value is imputed with the mean."""
        values, is_missing = self._compute_uncentered_values(x)
        values.sub_(self.mean[:, None])
        if is_missing is not None:
            values.masked_fill_(is_missing, 0)
        rule_indices = (self.kind == RULE).nonzero()[:, 0]
        rule_values = self.evaluate_rules(self.terms[rule_indices], values)
        return values.index_copy_(0, rule_indices, rule_values - self.mean[rule_indices, None])

    def evaluate_rules(self, terms: Tensor, values: Tensor) -> Tensor:
        """Return the product (rule, row), from 0 to 1, of the uncentered features in `terms`."""
        feature_indices = (terms.abs() - 1).clamp(min=0).T
        sign = terms.sign().to(values.dtype).T
        offset = (terms.T <= 0) + sign * self.mean[feature_indices]
        factors = (
            select_rows(values, indices).mul_(sign[term, :, None]).add_(offset[term, :, None])
            for term, indices in enumerate(feature_indices)
        )
        return reduce(torch.mul, factors)

    def fit_means(self, x: Tensor) -> FeatureMap:
        """Return the same features, centered on the rows of `x`."""
        values, is_missing = self._compute_uncentered_values(x)
        if is_missing is not None:
            values = values.masked_fill(is_missing, torch.nan)
        return self._replace(mean=values.nanmean(1).nan_to_num())

    def attach_column_statistics(self, x: Tensor) -> FeatureMap:
        """Return equal features whose `start` and `width` depend on `x` in the autograd graph.

        They move with the mean and standard deviation of their column. Otherwise rescaling a
        column, which changes no prediction, would have a nonzero gradient.
        """
        column_mean, column_std = compute_mean_and_std(x.nan_to_num(), x.isfinite(), 0, 1e-12)
        mean = column_mean[self.column]
        std = column_std[self.column]
        is_numeric = (self.kind != LEVEL) & (self.kind != MISSING_INDICATOR)
        # Both changes are zero, but their gradients are not.
        scale_change = torch.where(is_numeric, std / std.detach() - 1, 0)
        shift = (mean - mean.detach()) * is_numeric + scale_change * (self.start - mean.detach())
        return self._replace(start=self.start + shift, width=self.width * (1 + scale_change))

    def _compute_uncentered_values(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the values, and a mask of those to impute, or None if `x` has no NaN."""
        columns = x.T.contiguous()
        is_nan = columns.isnan()
        finite_columns = columns.nan_to_num().clamp(-MAX_ABS_INPUT, MAX_ABS_INPUT)
        values = select_rows(finite_columns, self.column).sub_(self.start[:, None])
        values.div_(self.width[:, None])
        # Thresholds are computed as ramps. So are rules, which `compute_values` then overwrites.
        kind_counts = self.kind.clamp(max=RAMP).bincount(minlength=RAMP + 1).tolist()
        linear, level, indicator, ramp = starmap(slice, pairwise([0, *accumulate(kind_counts)]))
        values[linear] = (2 * _compute_asinh(values[linear] / 2)).clamp(-8, 8)
        values[level].abs_().lt_(0.5)
        values[indicator] = is_nan[self.column[indicator]]
        values[ramp].clamp_(0, 1)
        if not is_nan.any():
            return values, None
        is_missing = is_nan.index_select(0, self.column)
        is_missing[indicator] = False
        return values, is_missing


def _compute_asinh(values: Tensor) -> Tensor:
    """Return asinh, saturated beyond 100. PyTorch's own is not vectorized, and 5 times slower."""
    values = values.clamp(-100, 100).double()
    return (values + (values * values + 1).sqrt()).log()


class SortedColumns:
    """A support's columns sorted by value, with NaN last, from which features are selected."""

    def __init__(self, x: Tensor, categorical: Tensor, large: bool = False) -> None:
        """A `large` support can fit more ramps, but its cost is quadratic in the feature count."""
        self.x = x
        self.categorical = categorical
        self.large = large
        columns = x.T.clamp(-MAX_ABS_INPUT, MAX_ABS_INPUT).nan_to_num(nan=torch.inf).contiguous()
        self.values, self.order = columns.sort(stable=True)  # (column, row)
        self.is_present = self.values.isfinite()
        self.increases = (self.values[:, 1:] > self.values[:, :-1]) & self.is_present[:, 1:]

        # A run is a sequence of equal values. Missing values have the run index 0.
        self.starts_run = torch.cat([self.is_present[:, :1], self.increases], 1)
        run_indices = self.starts_run.cumsum(1) * self.is_present
        run_lengths = x.new_zeros(len(columns), len(x) + 1)
        run_lengths.scatter_add_(1, run_indices, self.is_present.float())
        self.run_length = run_lengths.gather(1, run_indices)

        self.is_numeric = ~categorical & self.increases.any(1)
        self.column_axes = self.is_numeric.cumsum(0) - 1

    def make_initial_features(self) -> FeatureMap:
        """Return the features that do not depend on the labels."""
        edges = self._compute_ramp_edges()
        numeric_columns = self.is_numeric.nonzero()[:, 0]
        center = edges[numeric_columns, edges.shape[1] // 2]
        scale = (edges[numeric_columns, -1] - edges[numeric_columns, 0]) / 4
        linear = self._make_features(LINEAR, numeric_columns, center, scale)

        has_ramps = self.is_numeric & (len(numeric_columns) <= MAX_COLUMNS_WITH_RAMPS)
        widths = edges.diff()
        ramp_columns, bins = ((widths > 0) & has_ramps[:, None]).nonzero().T
        ramps = self._make_features(
            RAMP, ramp_columns, edges[ramp_columns, bins], widths[ramp_columns, bins]
        )
        indicators = self._make_indicators(numeric_count=len(numeric_columns))
        return linear.concatenate(indicators).concatenate(ramps).fit_means(self.x)

    def find_thresholds(self, alpha: Tensor, columns: Tensor) -> FeatureMap:
        """Return the best split of the residuals `alpha` (row, class) in the best of `columns`."""
        columns = columns[self.is_numeric[columns]]
        if not len(columns):
            return self._make_features(THRESHOLD, columns, 0.0, 1.0)
        sorted_alpha = alpha[self.order[columns]] * self.is_present[columns, :, None]
        counts = self.is_present[columns].cumsum(1).to(alpha.dtype)
        left_fraction = counts / counts[:, -1:]
        left_sums = compute_cumsum(sorted_alpha, 1)

        # The CUSUM statistic: the squared Brownian bridge, divided by its variance.
        bridge = left_sums - left_fraction[..., None] * left_sums[:, -1:]
        scores = bridge.square().sum(2) / (left_fraction * (1 - left_fraction) + 0.05)
        best_scores, split_indices = scores[:, :-1].masked_fill(~self.increases[columns], -1).max(1)

        selected = best_scores.topk(min(THRESHOLDS_PER_ROUND, len(columns))).indices
        columns = columns[selected]
        split_indices = split_indices[selected]
        lower = self.values[columns, split_indices]
        upper = self.values[columns, split_indices + 1]
        return self._make_features(THRESHOLD, columns, lower, upper - lower).fit_means(self.x)

    def _make_indicators(self, numeric_count: int) -> FeatureMap:
        """Return the indicators of levels and of missing values, each on a separate axis."""
        level_columns, levels = self._find_frequent_levels()
        missing_columns = (~self.is_present[:, -1]).nonzero()[:, 0]
        if not numeric_count + len(level_columns) + len(missing_columns):
            # Every column is constant, and the kernel needs at least one feature.
            missing_columns = missing_columns.new_zeros(1)
        counts = [len(levels), len(missing_columns)]
        axes = numeric_count + torch.arange(sum(counts), device=levels.device)
        level_axes, missing_axes = axes.split(counts)
        level_features = self._make_features(LEVEL, level_columns, levels, 1.0, level_axes)
        return level_features.concatenate(
            self._make_features(MISSING_INDICATOR, missing_columns, 0.0, 1.0, missing_axes)
        )

    def _count_ramps(self) -> int:
        """Return the number of ramps per column."""
        n_columns, n_rows = self.values.shape
        n_ramps = max(2, min(MAX_RAMPS, FEATURE_BUDGET // n_columns, n_rows // 8))
        if not self.large:
            return n_ramps
        n_ramps = max(2, min(n_ramps, FEATURE_BUDGET // 3 // n_columns))
        return max(n_ramps, min(MAX_RAMPS_LARGE_SUPPORT, FEATURE_BUDGET // 6 // n_columns))

    def _compute_ramp_edges(self) -> Tensor:
        """Return weighted quantiles (column, ramp + 1).

        A value that occurs k times has the weight sqrt(k), so a column of mostly zeros still gets
        ramps over its other values. The outer quantiles exclude isolated outliers.
        """
        cumulative = compute_cumsum(self.run_length.clamp(min=1).rsqrt() * self.is_present, 1)
        levels = torch.linspace(
            0.015, 0.985, self._count_ramps() + 1, dtype=cumulative.dtype, device=cumulative.device
        )
        indices = torch.searchsorted(cumulative, cumulative[:, -1:] * levels)
        edges = self.values.gather(1, indices.clamp(max=len(self.x) - 1))

        # If only a few rows have another value, the outer edges become the minimum and maximum.
        is_degenerate = edges[:, 0] == edges[:, -1]
        last_indices = (self.is_present.sum(1, keepdim=True) - 1).clamp(min=0)
        maximum = self.values.gather(1, last_indices)[:, 0]
        edges[:, 0] = torch.where(is_degenerate, self.values[:, 0], edges[:, 0])
        edges[:, -1] = torch.where(is_degenerate, maximum, edges[:, -1])
        return edges

    def _find_frequent_levels(self) -> tuple[Tensor, Tensor]:
        """Return the column indices and the codes of the most frequent categorical levels."""
        columns = self.categorical.nonzero()[:, 0]
        budget_per_column = FEATURE_BUDGET // max(1, len(columns))
        max_levels = min(len(self.x), max(8, min(MAX_LEVELS, budget_per_column)))
        counts = self.run_length[columns] * self.starts_run[columns]
        counts, value_indices = counts.sort(descending=True, stable=True)
        positions, ranks = (counts[:, :max_levels] > 0).nonzero().T
        level_columns = columns[positions]
        return level_columns, self.values[level_columns, value_indices[positions, ranks]]

    def _make_features(
        self,
        kind: int,
        columns: Tensor,
        start: Tensor | float,
        width: Tensor | float,
        axes: Tensor | None = None,
    ) -> FeatureMap:
        """Return uncentered features. `axes` defaults to the axes of the numeric `columns`."""
        zeros = self.x.new_zeros(len(columns))
        return FeatureMap(
            kind=torch.full_like(columns, kind),
            column=columns,
            axis=self.column_axes[columns] if axes is None else axes,
            start=zeros + start,
            width=(zeros + width).clamp(min=1e-20),
            mean=zeros,
            terms=columns.new_zeros(len(columns), MAX_RULE_TERMS),
        )
