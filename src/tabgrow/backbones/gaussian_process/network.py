"""The built-in backbone: a Gaussian process whose kernel a pretrained network tunes in context."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process import prediction
from tabgrow.backbones.gaussian_process.design import FeatureSearch
from tabgrow.backbones.gaussian_process.features import FeatureMap
from tabgrow.backbones.gaussian_process.gradients import Gradients, compute_gradients_
from tabgrow.backbones.gaussian_process.inference import (
    fit_posterior,
    is_large_support,
    solve_posterior_mean,
)
from tabgrow.backbones.gaussian_process.kernel import Kernel, make_kernel
from tabgrow.backbones.gaussian_process.likelihoods import Likelihood, make_likelihood
from tabgrow.backbones.gaussian_process.pair_sums import compute_pair_sums_
from tabgrow.backbones.gaussian_process.pruning import prune_features
from tabgrow.backbones.gaussian_process.readout import Readout
from tabgrow.backbones.gaussian_process.refinement import KernelRefiner
from tabgrow.backbones.gaussian_process.site_update import SiteUpdate
from tabgrow.backbones.gaussian_process.sites import LeaveOneOut, Sites
from tabgrow.backbones.gaussian_process.statistics import compute_table_statistics
from tabgrow.backbones.gaussian_process.stored_names import ContextKey, GaussianProcessModule
from tabgrow.backbones.gaussian_process.tuner import Tuner
from tabgrow.backbones.protocol import Context, Limits, Support
from tabgrow.utils.tensor_file import compute_tensor_checksum

# Increment it when the meaning of weights or contexts changes. `load` then rebuilds older models.
VERSION = 1
MIN_ROUNDS = 5
MAX_ROUNDS = 10
MIN_RELATIVE_IMPROVEMENT = 0.1  # of the leave-one-out loss, for tuning to continue
NEW_ROW_SITE_UPDATES = 3  # since the site of an existing row has also been updated several times


@dataclass(frozen=True)
class Architecture:
    """The hidden widths. The field names are keys of weight files."""

    feature_width: int = 64
    table_width: int = 96
    readout_width: int = 48


class TuningResult(NamedTuple):
    """A support's kernel and sites, before the final solve."""

    features: FeatureMap
    kernel: Kernel
    sites: Sites
    loo: LeaveOneOut  # from the previous round
    table_state: Tensor


class GaussianProcessBackbone(GaussianProcessModule):
    """Each round fits the posterior, and the tuner steps along the marginal likelihood's gradients.

    Gradients reach the inputs through the final solve and the readout. The results of tuning count
    as constants: the features in standard units, their weights, the sites and the leave-one-out
    errors. Gradients reach the network's weights by the same path, and through the tuner's state.
    """

    limits = Limits(regression=True, latent=24)
    round_count: int | None = None  # None: until the loss converges
    is_inference_mode = True  # False in the copy from `for_training`

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.tuner = Tuner(architecture.feature_width, architecture.table_width)
        self.site_update = SiteUpdate(architecture.table_width)
        self.readout = Readout(architecture.table_width, architecture.readout_width)

    @property
    def fingerprint(self) -> str:
        return compute_tensor_checksum("builtin", self.state_dict())

    def with_rounds(self, rounds: int | None) -> GaussianProcessBackbone:
        """Return a copy with shared weights that tunes for `rounds`; if None, until convergence."""
        backbone = copy.copy(self)
        backbone.round_count = rounds
        return backbone

    def for_training(self) -> GaussianProcessBackbone:
        """Return a copy with shared weights that neither prunes tree features nor shifts logits.

        Training needs the gradient of every weight, and the network's uncorrected errors.
        """
        backbone = copy.copy(self)
        backbone.is_inference_mode = False
        return backbone

    def build_context(self, support: Support) -> Context:
        likelihood = make_likelihood(support)
        tuning = self._tune_kernel(support, likelihood)
        return self._solve_context(support, likelihood, tuning, seed=0)

    def refine_kernel(self, support: Support, context: Context, steps: int) -> Context:
        likelihood = make_likelihood(support)
        features = prediction.get_features(context)
        kernel = prediction.get_kernel(context)
        table_state = context[ContextKey.TABLE_STATE]
        sites = Sites(context[ContextKey.SITE_MEANS], context[ContextKey.SITE_NOISE])
        values = features.compute_values(support.x)
        refiner = KernelRefiner(values, features.column, likelihood)
        for step in range(steps):
            posterior = fit_posterior(kernel, values, likelihood, sites, seed=MAX_ROUNDS + step)
            loo = posterior.loo
            # The last steps are short, since no later step can correct them.
            learning_rate = min(1, (steps - step) / 2.5)
            sums = compute_pair_sums_(posterior, values)
            kernel = refiner.update_kernel(kernel, sums, learning_rate)
            sites = self.site_update(likelihood, loo, sites, table_state, kernel.named_scales.noise)
            del posterior, sums  # to free their memory before the next step allocates as much
        tuning = TuningResult(features, kernel, sites, loo, table_state)
        return self._solve_context(support, likelihood, tuning, seed=1)

    def extend_context(self, support: Support, context: Context, known_indices: Tensor) -> Context:
        """Add rows without changing the kernel."""
        likelihood = make_likelihood(support)
        is_new = torch.ones_like(support.y, dtype=torch.bool).index_fill_(0, known_indices, False)
        new_indices = is_new.nonzero()[:, 0]
        new_sites, new_loo = self._fit_new_sites(
            support.select_rows(known_indices),
            context,
            support.x[new_indices],
            likelihood.select_rows(new_indices),
        )
        order = torch.cat([known_indices, new_indices]).argsort()

        def merge_rows(key: str, new_values: Tensor) -> Tensor:
            return torch.cat([context[key], new_values])[order]

        sites = Sites(
            likelihood.align_site_means(merge_rows(ContextKey.SITE_MEANS, new_sites.means)),
            merge_rows(ContextKey.SITE_NOISE, new_sites.noise),
        )
        loo = new_loo._replace(  # a context does not store `mean`
            variance=merge_rows(ContextKey.LOO_VARIANCE, new_loo.variance),
            residual=merge_rows(ContextKey.LOO_RESIDUAL, new_loo.residual),
            loss=merge_rows(ContextKey.LOO_LOSS, new_loo.loss),
        )
        features = prediction.get_features(context)
        kernel = prediction.get_kernel(context)
        tuning = TuningResult(features, kernel, sites, loo, context[ContextKey.TABLE_STATE])
        seed = int(kernel.gains.sum() * 1000) % 2**16  # so that different kernels' blocks differ
        return self._solve_context(support, likelihood, tuning, seed)

    def prepare_context(self, support: Support, context: Context, dtype: torch.dtype) -> Context:
        decoder = self.readout.make_decoder(support)
        return prediction.prepare_context(support, context, decoder, dtype)

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return prediction.apply_readout(support, context, x, self.readout)

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return prediction.embed_rows(context, x)

    def _tune_kernel(self, support: Support, likelihood: Likelihood) -> TuningResult:
        x = support.x.detach().float()
        is_large = is_large_support(*x.shape)
        search = FeatureSearch(x, support.categorical, likelihood.centered_targets, is_large)
        table_statistics = compute_table_statistics(support, likelihood)

        design = search.initial_design
        state = self.tuner.make_initial_state()
        gradients = Gradients.make_zeros(design)
        loo = likelihood.score_predictions(torch.zeros_like(likelihood.targets), x.new_ones(len(x)))
        sites = None
        losses: list[float] = []
        while True:
            round_index = len(losses)
            is_last_round = self._is_last_round(losses)
            state = self.tuner(state, gradients, design, table_statistics, round_index)
            with torch.set_grad_enabled(is_last_round and torch.is_grad_enabled()):
                kernel = make_kernel(
                    design.values,
                    design.features.axis,
                    state.hyperparameters,
                    gradients.directions,
                    prune=self.is_inference_mode,
                )
                noise_variance = kernel.named_scales.noise
                sites = self.site_update(likelihood, loo, sites, state.table_state, noise_variance)
            if is_last_round:
                features = design.features
                if is_large and self.is_inference_mode and not torch.is_grad_enabled():
                    features, kernel = prune_features(design, kernel)
                return TuningResult(features, kernel, sites, loo, state.table_state)
            posterior = fit_posterior(kernel, design.values, likelihood, sites, seed=round_index)
            loo = posterior.loo
            design = search.extend_design(design, posterior)
            gradients = compute_gradients_(posterior, design, likelihood)
            losses.append(float(likelihood.weight @ loo.loss) / len(x))
            del posterior  # to free its memory before the next round allocates as much

    def _is_last_round(self, losses: list[float]) -> bool:
        """Return whether tuning ends with the next round, given the losses of those completed."""
        round_number = len(losses) + 1
        if self.round_count:
            return round_number == self.round_count
        if round_number < MIN_ROUNDS:
            return False
        # The 0.01 stops tuning once the loss is near zero.
        improvement = (min(losses[:-1]) - losses[-1]) / (losses[-1] + 0.01)
        return improvement < MIN_RELATIVE_IMPROVEMENT or round_number == MAX_ROUNDS

    def _fit_new_sites(
        self, support: Support, context: Context, new_x: Tensor, new_likelihood: Likelihood
    ) -> tuple[Sites, LeaveOneOut]:
        """Return the sites and cavities of rows outside `support`: a prediction is their cavity."""
        latent = prediction.apply_readout(support, context, new_x, self.readout, is_latent=True)
        inverse_temperature = context[ContextKey.INVERSE_TEMPERATURE]
        loo = new_likelihood.score_predictions(latent[:, :-1], latent[:, -1], inverse_temperature)
        table_state = context[ContextKey.TABLE_STATE]
        noise_variance = prediction.get_kernel(context).named_scales.noise
        sites = self.site_update(new_likelihood, loo, None, table_state, noise_variance)
        for _ in range(NEW_ROW_SITE_UPDATES - 1):
            sites = self.site_update(new_likelihood, loo, sites, table_state, noise_variance)
        return sites, loo

    def _solve_context(
        self, support: Support, likelihood: Likelihood, tuning: TuningResult, seed: int
    ) -> Context:
        features, kernel, sites, loo, table_state = tuning
        if support.x.requires_grad:
            features = features.attach_column_statistics(support.x.float())
        context = {
            **features._asdict(),
            **kernel._asdict(),
            **solve_posterior_mean(features, kernel, sites, support.x.float(), seed),
            ContextKey.TABLE_STATE: table_state,
            ContextKey.SITE_MEANS: sites.means,
            ContextKey.SITE_NOISE: sites.noise,
            ContextKey.LOO_RESIDUAL: loo.residual,
            ContextKey.LOO_VARIANCE: loo.variance,
            ContextKey.LOO_LOSS: loo.loss,
            ContextKey.INVERSE_TEMPERATURE: loo.inverse_temperature,
            ContextKey.LOGIT_SHIFT: likelihood.compute_logit_shift(loo) * self.is_inference_mode,
        }
        # A loaded context is contiguous. The same memory layout gives the same rounding.
        return {key: tensor.contiguous() for key, tensor in context.items()}
