"""The likelihood of the labels given the latent function: one class per task."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tabgrow.backbones.gaussian_process.sites import LeaveOneOut, SiteCorrections, Sites
from tabgrow.backbones.protocol import Support


@dataclass(frozen=True)
class Likelihood(ABC):
    """A support's labels, and every step of fitting that depends on the task.

    Regression has one output, so its "class" axis has length 1.
    """

    targets: Tensor  # (row, class) one-hot, or (row, 1) standardized
    weight: Tensor  # (row,) with mean 1
    baseline: Tensor  # (class,) the class priors, or (2,) the labels' mean and standard deviation

    def select_rows(self, indices: Tensor) -> Self:
        return replace(self, targets=self.targets[indices], weight=self.weight[indices])

    @property
    @abstractmethod
    def centered_targets(self) -> Tensor:
        """(row, class) `targets` minus their weighted mean."""

    @property
    @abstractmethod
    def class_priors(self) -> Tensor:
        """(class,) the fraction of the total weight in each class."""

    @property
    @abstractmethod
    def label_priors(self) -> Tensor:
        """(row,) the prior of each row's class."""

    @property
    @abstractmethod
    def label_mask(self) -> Tensor:
        """(row, class) 1 for the output that predicts each row's label, and 0 for the others."""

    @abstractmethod
    def score_predictions(
        self, mean: Tensor, variance: Tensor, inverse_temperature: Tensor | None = None
    ) -> LeaveOneOut:
        """Return the residuals and losses of the cavities `mean` (row, class), `variance` (row,).

        If `inverse_temperature` is None, it is fitted to these rows.
        """

    @abstractmethod
    def update_sites(
        self,
        loo: LeaveOneOut,
        previous_sites: Sites | None,
        corrections: SiteCorrections,
        noise_variance: Tensor,
    ) -> Sites:
        """Return the sites after one step of expectation propagation."""

    @abstractmethod
    def align_site_means(self, site_means: Tensor) -> Tensor:
        """Return the site means for these labels, given ones computed on subsets of the rows."""

    @abstractmethod
    def compute_logit_shift(self, loo: LeaveOneOut) -> Tensor:
        """Return the offset (class,) that the readout adds to its logits."""

    @abstractmethod
    def compute_covariance_scale(self, alpha_norm_ratio: Tensor) -> Tensor:
        """Return the factor on the covariance for one step of kernel refinement."""


class CategoricalLikelihood(Likelihood):
    """A softmax over the latent function, which is therefore a logit.

    It is not Gaussian, so sites approximate it. A row that is classified correctly by a wide margin
    gets a large site variance, and so has little influence.
    """

    @classmethod
    def from_support(cls, support: Support, weight: Tensor) -> Self:
        targets = support.targets.to(weight.dtype)
        counts = weight @ targets + 0.3  # a class absent from the support keeps a positive prior
        return cls(targets, weight, counts / counts.sum())

    @property
    def centered_targets(self) -> Tensor:
        return self.targets - self.baseline

    @property
    def class_priors(self) -> Tensor:
        return self.baseline

    @property
    def label_priors(self) -> Tensor:
        return self.targets @ self.baseline

    @property
    def label_mask(self) -> Tensor:
        return self.targets

    def score_predictions(
        self, mean: Tensor, variance: Tensor, inverse_temperature: Tensor | None = None
    ) -> LeaveOneOut:
        logits = mean * compute_moderation(variance)[:, None]
        if inverse_temperature is None:
            inverse_temperature = self._fit_inverse_temperature(logits)
        log_proba = (logits * inverse_temperature + self.baseline.log()).log_softmax(1)
        loss = -(log_proba * self.targets).sum(1)
        residual = self.targets - log_proba.exp()
        return LeaveOneOut(mean, variance, residual, loss, inverse_temperature)

    def update_sites(
        self,
        loo: LeaveOneOut,
        previous_sites: Sites | None,
        corrections: SiteCorrections,
        noise_variance: Tensor,
    ) -> Sites:
        means, precision = self._match_moments(loo, corrections)
        if previous_sites is None:
            return Sites(means, 1 / precision)
        # All rows are updated in parallel, so damp the natural parameters to stop oscillation.
        damping_logit = corrections.damping_logit
        new_precision = torch.sigmoid(damping_logit + 1.5) * precision
        old_precision = torch.sigmoid(-damping_logit - 1.5) / previous_sites.noise.detach()
        new_fraction = new_precision / (new_precision + old_precision)
        means = torch.lerp(previous_sites.means.detach(), means, new_fraction[:, None])
        return Sites(means, 1 / (new_precision + old_precision))

    def align_site_means(self, site_means: Tensor) -> Tensor:
        return site_means

    def compute_logit_shift(self, loo: LeaveOneOut) -> Tensor:
        """Return log(observed / expected count), since the network overpredicts rare classes."""
        observed_counts = self.weight @ self.targets + 0.5
        expected_counts = observed_counts - self.weight @ loo.residual
        return (observed_counts / expected_counts).log()

    def compute_covariance_scale(self, alpha_norm_ratio: Tensor) -> Tensor:
        """Return 1, since the sites determine the scale of the covariance."""
        return alpha_norm_ratio.new_ones(())

    def _match_moments(
        self, loo: LeaveOneOut, corrections: SiteCorrections
    ) -> tuple[Tensor, Tensor]:
        """Return site means m + g / h and precisions 1 / (1 / h - v), for the cavity N(m, v).

        g = kappa (y - p) and h = kappa^2 c are the gradient and the curvature of log p(y) in m.
        """
        kappa = compute_moderation(loo.variance)
        logits = loo.mean * (kappa * (corrections.log_logit_scale / 4).exp())[:, None]
        proba = (logits + self.baseline.log()).softmax(1)
        residual = self.targets - proba
        squared_error = residual.square().sum(1)

        # All classes share one site variance, so c is the curvature along the residual.
        curvature = _compute_softmax_curvature(proba, residual) / (squared_error + 1e-8)
        curvature = curvature.clamp(1e-4, 0.5) + (corrections.log_ridge - 2).exp() * squared_error
        step = residual * ((corrections.log_step / 4).exp() / (kappa * curvature))[:, None]
        means = loo.mean * (1 + corrections.mean_gain / 8)[:, None] + step
        noise = 1 / (kappa.square() * curvature) - loo.variance
        return means, self.weight / (noise.clamp(min=0.5) * corrections.log_noise.exp())

    def _fit_inverse_temperature(self, logits: Tensor) -> Tensor:
        """Minimize the log loss by Gauss-Newton steps in log(beta), under a N(0, 1/4) prior."""
        beta = logits.new_ones(())
        log_priors = self.baseline.log()
        for _ in range(3):
            proba = (logits * beta + log_priors).softmax(1)
            gradient = self.weight @ ((self.targets - proba) * logits).sum(1) * beta
            curvature = self.weight @ _compute_softmax_curvature(proba, logits)
            step = (gradient - 4 * beta.log()) / (curvature * beta.square() + 4)
            beta = beta * step.clamp(-0.5, 0.7).exp()
        return beta


class GaussianLikelihood(Likelihood):
    """Normal noise around the latent function. The site means are the standardized labels."""

    @classmethod
    def from_support(cls, support: Support, weight: Tensor) -> Self:
        mean = (weight * support.y).mean()
        std = (weight * (support.y - mean).square()).mean().sqrt() + 1e-12
        targets = ((support.y - mean) / std).to(weight.dtype)[:, None]
        return cls(targets, weight, torch.stack([mean, std]).to(weight.dtype))

    @property
    def centered_targets(self) -> Tensor:
        return self.targets

    @property
    def class_priors(self) -> Tensor:
        return self.baseline.new_ones(1)

    @property
    def label_priors(self) -> Tensor:
        return torch.ones_like(self.weight)

    @property
    def label_mask(self) -> Tensor:
        return torch.ones_like(self.targets)

    def score_predictions(
        self, mean: Tensor, variance: Tensor, inverse_temperature: Tensor | None = None
    ) -> LeaveOneOut:
        residual = self.targets - mean
        return LeaveOneOut(mean, variance, residual, residual[:, 0].abs(), mean.new_ones(()))

    def update_sites(
        self,
        loo: LeaveOneOut,
        previous_sites: Sites | None,
        corrections: SiteCorrections,
        noise_variance: Tensor,
    ) -> Sites:
        noise = (noise_variance * corrections.log_noise.exp() + 1e-4) / self.weight
        return Sites(self.targets, noise)

    def align_site_means(self, site_means: Tensor) -> Tensor:
        """Return `targets`, since the standardization changes with the rows."""
        return self.targets

    def compute_logit_shift(self, loo: LeaveOneOut) -> Tensor:
        return loo.mean.new_zeros(1)

    def compute_covariance_scale(self, alpha_norm_ratio: Tensor) -> Tensor:
        """Move the scale of the covariance toward that of the labels."""
        return alpha_norm_ratio.sqrt()


def make_likelihood(support: Support, dtype: torch.dtype = torch.float32) -> Likelihood:
    weight = (support.weight / support.weight.mean()).to(dtype).clamp(min=1e-6)
    if support.regression:
        return GaussianLikelihood.from_support(support, weight)
    return CategoricalLikelihood.from_support(support, weight)


def compute_moderation(variance: Tensor) -> Tensor:
    """Return kappa = (1 + pi v / 4)^-1/2, which shrinks a logit averaged over its variance v."""
    return (1 + math.pi / 4 * variance).rsqrt()


def _compute_softmax_curvature(proba: Tensor, direction: Tensor) -> Tensor:
    """Return d' H d (row,), where H = diag(p) - p p' is the log loss's Hessian in the logits."""
    return (proba * direction.square()).sum(1) - (proba * direction).sum(1).square()
