"""The network that corrects each row's expectation propagation update."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from tabgrow.backbones.gaussian_process.likelihoods import Likelihood
from tabgrow.backbones.gaussian_process.sites import LeaveOneOut, SiteCorrections, Sites
from tabgrow.backbones.gaussian_process.stored_names import GaussianProcessModule

N_ROW_STATISTICS = 8


class SiteUpdate(GaussianProcessModule):
    def __init__(self, table_width: int, width: int = 32) -> None:
        super().__init__()
        self.row_projection = nn.Linear(N_ROW_STATISTICS, width)
        self.table_projection = nn.Linear(table_width, width)
        self.correction_head = nn.Linear(width, len(SiteCorrections._fields))
        nn.init.zeros_(self.correction_head.weight)
        nn.init.zeros_(self.correction_head.bias)

    def forward(
        self,
        likelihood: Likelihood,
        loo: LeaveOneOut,
        previous_sites: Sites | None,
        table_state: Tensor,
        noise_variance: Tensor,
    ) -> Sites:
        """Return the next sites. `noise_variance` is the kernel's `Scales.noise`."""
        statistics = _compute_row_statistics(likelihood, loo, previous_sites)
        hidden = gelu(self.row_projection(statistics) + self.table_projection(table_state))
        bounded_outputs = 4 * torch.tanh(self.correction_head(hidden) / 4)
        corrections = SiteCorrections(*bounded_outputs.T)
        return likelihood.update_sites(loo, previous_sites, corrections, noise_variance)


def _compute_row_statistics(
    likelihood: Likelihood, loo: LeaveOneOut, previous_sites: Sites | None
) -> Tensor:
    """Return the network's input (row, N_ROW_STATISTICS)."""
    squared_error = loo.residual.square().sum(1)
    statistics = [
        (loo.loss + 1e-3).log() / 3,
        (loo.loss / (loo.loss.mean() + 1e-6)).log1p(),
        squared_error.sqrt().clamp(max=3),
        (squared_error + 1e-6).log() / 6,
        (loo.variance + 1e-3).log() / 3,
        likelihood.weight.log() / 2,
        likelihood.label_priors.log() / 3,
        torch.zeros_like(loo.loss) if previous_sites is None else previous_sites.noise.log() / 4,
    ]
    return torch.stack(statistics, 1)
