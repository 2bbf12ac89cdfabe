"""Fixed, unsupervised scaling of a table's columns for an encoder."""

import torch
from torch import Tensor, nn

from tabgrow.backbones.scaling import find_frequent_levels
from tabgrow.utils.codec import Record
from tabgrow.utils.tensor_codec import TENSOR

KNOT_COUNT = 33
MAX_LEVELS = 128
MAX_TRANSFORMED_Z_SCORE = 4


class InputScaler(nn.Module):
    """Scales numbers robustly, and one-hot encodes levels and missing values."""

    def __init__(
        self, numeric: Tensor, knots: Tensor, flag_column: Tensor, flag_value: Tensor
    ) -> None:
        super().__init__()
        self.numeric = nn.Buffer(numeric, persistent=False)  # (number,) column indices
        self.knots = nn.Buffer(knots, persistent=False)  # (number, KNOT_COUNT) quantiles
        # (indicator,) each indicator's column, and the level that sets it; NaN for a missing value
        self.flag_column = nn.Buffer(flag_column, persistent=False)
        self.flag_value = nn.Buffer(flag_value, persistent=False)

    @classmethod
    def from_features(
        cls, x: Tensor, categorical: Tensor, max_levels: int = MAX_LEVELS
    ) -> InputScaler:
        numeric_indices = (~categorical).nonzero()[:, 0]
        sorted_values = x[:, numeric_indices].T.sort().values  # NaN sorts last
        last_indices = (sorted_values.isfinite().sum(1, keepdim=True) - 1).clamp(min=0)
        knot_levels = torch.linspace(0, 1, KNOT_COUNT, device=x.device)
        knots = sorted_values.gather(1, (knot_levels * last_indices).round().long()).nan_to_num()

        incomplete_indices = x.isnan().any(0).nonzero()[:, 0]
        flag_columns = [incomplete_indices]
        flag_values = [x.new_full(incomplete_indices.shape, torch.nan)]
        for column_index in categorical.nonzero()[:, 0]:
            levels = find_frequent_levels(x[:, column_index], max_levels)
            flag_columns.append(column_index.expand(len(levels)))
            flag_values.append(levels)
        return cls(numeric_indices, knots, torch.cat(flag_columns), torch.cat(flag_values))

    def forward(self, x: Tensor) -> Tensor:
        """Return the numbers and then the indicators, of shape (row, number + indicator)."""
        values = x[:, self.numeric].T.contiguous()
        knots = self.knots.to(x.dtype)
        # The rank separates densely spaced values, and the z-score preserves distances.
        numbers = 0.85 * _compute_ranks(knots, values) + 0.6 * _compute_z_scores(knots, values)
        flagged = x[:, self.flag_column]
        indicators = (flagged == self.flag_value) | (flagged.isnan() & self.flag_value.isnan())
        return torch.cat([numbers.nan_to_num().T, indicators.to(x.dtype)], 1)


INPUT_SCALER_CODEC = Record(
    InputScaler, numeric=TENSOR, knots=TENSOR, flag_column=TENSOR, flag_value=TENSOR
)


def _compute_ranks(knots: Tensor, values: Tensor) -> Tensor:
    """Return the mid-rank of `values` (number, row) among `knots`, scaled to [-1, 1]."""

    def interpolate_position(side: str) -> Tensor:
        intervals = (torch.searchsorted(knots, values, side=side) - 1).clamp(0, KNOT_COUNT - 2)
        lower, upper = knots.gather(1, intervals), knots.gather(1, intervals + 1)
        return intervals + ((values - lower) / (upper - lower + 1e-30)).clamp(0, 1)

    return (interpolate_position("left") + interpolate_position("right")) / (KNOT_COUNT - 1) - 1


def _compute_z_scores(knots: Tensor, values: Tensor) -> Tensor:
    """Return `asinh` of the z-scores, by the moments of the knots without the two extremes."""
    inner_knots = knots[:, 1:-1]
    # `std` warns about an empty tensor.
    scale = inner_knots.std(1, keepdim=True) if len(knots) else knots[:, :1]
    scale = torch.where(scale > 0, scale, knots[:, -1:] - knots[:, :1]) + 1e-30
    z_scores = (values - inner_knots.mean(1, keepdim=True)) / scale
    return z_scores.asinh().clamp(-MAX_TRANSFORMED_Z_SCORE, MAX_TRANSFORMED_Z_SCORE)
