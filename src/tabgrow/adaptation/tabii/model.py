"""A TabII model: its network, prompt and adapter, and the rows that it predicts from."""

import torch
from torch import Tensor, nn

from tabgrow.adaptation.rows import AdaptationRows
from tabgrow.adaptation.tabii.adapter import AdaptedBackbone, LowRankUpdates
from tabgrow.adaptation.tabii.network import TabIINetwork
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.tabii.slots import SlotEncoder
from tabgrow.backbones.protocol import Backbone, Context, Support
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions
from tabgrow.utils.seeding import use_private_generator

BLOCK_ROWS = 512


class TabIIModel(nn.Module):
    """`support` is the adapter's context, and `references` (row, slot) are what rows attend to.

    Both are constant after training, so a prediction does not depend on its batch.
    """

    def __init__(
        self,
        recipe: TabIIRecipe,
        slots: SlotEncoder,
        prompt: Tensor,
        support: Support,
        references: Tensor,
        backbone: Backbone,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.slots = slots
        self.prompt = prompt
        self.support = support
        self.references = references
        self.context: Context = {}
        self.adapted_backbone = AdaptedBackbone(backbone) if recipe.adapter else None
        adapter_width = 0
        if self.adapted_backbone:
            adapter_width = self.adapted_backbone.get_output_width(support)
        with use_private_generator(seed):
            self.network = TabIINetwork(
                slots.slot_count, support.n_classes, prompt.shape[1], adapter_width, recipe
            )
            self.low_rank = LowRankUpdates(backbone, recipe.rank) if recipe.adapter else None
        self.to(references.device)

    def compute_representation(
        self, x: Tensor, reference_count: int, support: Support, context: Context
    ) -> Tensor:
        """Return the representation Z of `x` (row, slot), which starts with the reference rows."""
        adapter_outputs = x[:, :0]
        if self.adapted_backbone:
            adapter_outputs = self.adapted_backbone.compute_outputs(support, context, x)
        tokens = self.network.build_tokens(x, self.slots.categorical, self.prompt, adapter_outputs)
        return self.network(tokens, reference_count)

    @torch.no_grad()
    def freeze(self, context: Context | None = None) -> None:
        """End training, and build the adapter's context unless a stored `context` is given.

        The network becomes float64, as the rounding of float32 depends on the batch size.
        """
        self.requires_grad_(False)
        self.network.double()
        self.prompt = self.prompt.double()
        if self.adapted_backbone and self.low_rank:
            self.adapted_backbone.set_updates(self.low_rank.compute_updates())
            if context is None:
                context = self.adapted_backbone.build_context(self.support)
            self.context = context

    @torch.no_grad()
    def embed(self, x: Tensor) -> Tensor:
        """Return the representation Z of `x`, which has the base features and then the new ones."""
        reference_count = len(self.references)
        blocks = []
        for block in x.split(BLOCK_ROWS):
            rows = torch.cat([self.references, self.slots(block)]).double()
            embedded = self.compute_representation(
                rows, reference_count, self.support, self.context
            )
            blocks.append(embedded[reference_count:])
        return torch.cat(blocks)

    def predict_proba(
        self, rows: AdaptationRows, options: PredictOptions = DEFAULT_OPTIONS
    ) -> Tensor:
        logits = self.network.head(self.embed(rows.all_features))
        if self.recipe.trust is None:
            return logits.softmax(1)
        masked_rows = rows._replace(new_features=torch.full_like(rows.new_features, torch.nan))
        masked_logits = self.network.head(self.embed(masked_rows.all_features))
        return (rows.base_log_proba + self.recipe.trust * (logits - masked_logits)).softmax(1)
