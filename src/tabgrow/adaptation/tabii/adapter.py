"""TabAdapter (section 3.3.2): low-rank adaptation of the backbone, with a Fisher penalty."""

import copy
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from tabgrow.backbones.adapters.limits import adapt_to_limits
from tabgrow.backbones.protocol import (
    Backbone,
    Context,
    HiddenStateBackbone,
    IterativeBackbone,
    Support,
    TrainableBackbone,
)
from tabgrow.ensemble.recipe import DEFAULT_CLASS_RECIPE
from tabgrow.utils.stored_names import StoredNamesModule

BACKBONE_ROUNDS = 3  # few, because every training step builds a context


class LowRankUpdates(StoredNamesModule):
    """An update `A @ B.T` to each linear layer's weight (equation 8), initially zero."""

    STORED_NAMES: ClassVar = {"output_factors": "a", "input_factors": "b"}

    def __init__(self, backbone: Backbone, rank: int) -> None:
        super().__init__()
        shapes = [layer.weight.shape for layer in _find_linear_layers(backbone)]
        self.output_factors = nn.ParameterList(torch.zeros(width, rank) for width, _ in shapes)
        self.input_factors = nn.ParameterList(
            torch.randn(width, rank) / width for _, width in shapes
        )

    def compute_updates(self) -> list[Tensor]:
        pairs = zip(self.output_factors, self.input_factors, strict=True)
        return [output_factor @ input_factor.T for output_factor, input_factor in pairs]


class AdaptedBackbone:
    """A copy of a backbone whose linear weights are the pretrained ones plus updates."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = copy.deepcopy(backbone)
        self._layers = _find_linear_layers(self.backbone)
        self._pretrained_weights = [layer.weight.detach() for layer in self._layers]
        for layer in self._layers:
            del layer.weight  # a parameter is a leaf, and would pass no gradient to the updates

    def set_updates(self, updates: list[Tensor]) -> None:
        """Replace any earlier updates. This must be called before the backbone is used."""
        for layer, weight, update in zip(
            self._layers, self._pretrained_weights, updates, strict=True
        ):
            layer.weight = weight + update

    def build_context(self, support: Support) -> Context:
        return _configure_backbone(self.backbone, support).build_context(support)

    def build_training_context(self, support: Support) -> Context:
        """Return a context through which gradients reach the updates."""
        backbone = self.backbone
        if isinstance(backbone, TrainableBackbone):
            backbone = backbone.for_training()
        return _configure_backbone(backbone, support).build_context(support)

    def compute_outputs(self, support: Support, context: Context, x: Tensor) -> Tensor:
        """Return log probabilities, and then the last hidden state if the backbone exposes it."""
        backbone = _configure_backbone(self.backbone, support)
        if isinstance(backbone, HiddenStateBackbone):
            logits, state = backbone.predict_with_state(support, context, x)
            return torch.cat([logits.log_softmax(1), state], 1)
        return backbone.predict(support, context, x).log_softmax(1)

    def get_output_width(self, support: Support) -> int:
        backbone = _configure_backbone(self.backbone, support)
        state_width = backbone.state_width if isinstance(backbone, HiddenStateBackbone) else 0
        return support.n_classes + state_width

    def estimate_fisher_information(
        self, episodes: list[tuple[Support, Tensor]], generator: Generator
    ) -> list[Tensor]:
        """Return each layer's diagonal Fisher information per query, at the pretrained weights.

        An episode is a support and its queries. The labels are sampled from the model, so each
        query's gradient has mean zero, and the square of their sum estimates the sum of squares.
        """
        fisher = [torch.zeros_like(weight) for weight in self._pretrained_weights]
        zero_updates = [torch.zeros_like(diagonal, requires_grad=True) for diagonal in fisher]
        for support, x in episodes:
            self.set_updates(zero_updates)
            context = self.build_training_context(support)
            log_proba = self.compute_outputs(support, context, x)[:, : support.n_classes]
            labels = torch.multinomial(log_proba.detach().exp().cpu(), 1, generator=generator)
            log_likelihood = log_proba.gather(1, labels.to(x.device)).sum()
            gradients = torch.autograd.grad(log_likelihood, zero_updates, materialize_grads=True)
            for diagonal, gradient in zip(fisher, gradients, strict=True):
                diagonal += gradient.square() / (len(x) * len(episodes))
        return fisher


def compute_consolidation_loss(
    updates: list[Tensor], fisher: list[Tensor], strength: float
) -> Tensor:
    """Return the penalty of elastic weight consolidation (equation 9)."""
    pairs = zip(fisher, updates, strict=True)
    terms = [(diagonal * update.square()).sum() for diagonal, update in pairs]
    return strength / 2 * torch.stack(terms).sum()


def _configure_backbone(backbone: Backbone, support: Support) -> Backbone:
    if isinstance(backbone, IterativeBackbone):
        backbone = backbone.with_rounds(BACKBONE_ROUNDS)
    return adapt_to_limits(backbone, support, DEFAULT_CLASS_RECIPE)


def _find_linear_layers(backbone: Backbone) -> list[nn.Linear]:
    modules = backbone.modules() if isinstance(backbone, nn.Module) else []
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    if not layers:
        raise ValueError(
            f"The backbone {type(backbone).__name__} has no linear layers to adapt. "
            "Pass method=TabIIRecipe(adapter=False)."
        )
    return layers
