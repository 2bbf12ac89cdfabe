"""The labels that each encoder predicts, and how the encoders' outputs are combined.

`OutputCodeLabels` and `OutputHeadLabels` serve tables with more classes than the backbone supports.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from tabgrow.backbones.adapters.base import BackboneAdapter
from tabgrow.backbones.output_codes import decode_output_code, relabel_by_group
from tabgrow.backbones.protocol import Backbone, Context, HiddenStateBackbone, Support
from tabgrow.ensemble.encoders.network import BatchEnsembleLinear
from tabgrow.utils.stored_names import StoredNamesModule

HEAD_HIDDEN_WIDTH = 256


class OriginalLabels(nn.Module):
    """Every encoder predicts the table's original labels."""

    def __init__(self, weight_by_confidence: bool) -> None:
        super().__init__()
        self.weight_by_confidence = weight_by_confidence

    def relabel_rows(self, table: Support, encoder_index: int) -> Support:
        """Return `table` with the labels that this encoder predicts."""
        return table

    def wrap_backbone(self, backbone: Backbone, encoder_index: int) -> Backbone:
        """Return the backbone that predicts those labels."""
        return backbone

    def combine_outputs(self, outputs: Tensor, table: Support) -> Tensor:
        """Combine log probabilities or quantiles (encoder, row, output) into (row, output)."""
        if table.regression:
            return outputs.mean(0)
        if self.weight_by_confidence:  # equation 12 of BETA's paper; otherwise equation 11
            outputs = outputs + outputs.amax(2, keepdim=True)
        return outputs.logsumexp(0).log_softmax(1)


class OutputCodeLabels(OriginalLabels):
    """Each encoder predicts one symbol of an error-correcting output code."""

    def __init__(self, code: Tensor) -> None:
        super().__init__(weight_by_confidence=False)
        self.code = nn.Buffer(code)  # (encoder, class) the group of each class

    def relabel_rows(self, table: Support, encoder_index: int) -> Support:
        return relabel_by_group(table, self.code[encoder_index])

    def combine_outputs(self, outputs: Tensor, table: Support) -> Tensor:
        return decode_output_code(outputs, self.code, table.weight_per_class)


class OutputHeadLabels(OriginalLabels):
    """The backbone predicts groups of classes, and a trained head the class within a group."""

    def __init__(self, weight_by_confidence: bool, code: Tensor, head: OutputHead) -> None:
        super().__init__(weight_by_confidence)
        self.code = nn.Buffer(code)  # (encoder, class) the group of each class
        self.head = head

    def wrap_backbone(self, backbone: Backbone, encoder_index: int) -> Backbone:
        return _OutputHeadAdapter(backbone, self.head, self.code[encoder_index], encoder_index)


class OutputHead(StoredNamesModule):
    """Maps the backbone's last hidden state, if it exposes one, and the encoded row to logits."""

    STORED_NAMES: ClassVar = {"hidden_layer": "first", "output_layer": "second"}

    def __init__(
        self,
        backbone: Backbone,
        encoder_count: int,
        latent_width: int,
        n_classes: int,
        generator: Generator,
    ) -> None:
        super().__init__()
        state_width = backbone.state_width if isinstance(backbone, HiddenStateBackbone) else 0
        self.hidden_layer = BatchEnsembleLinear(
            encoder_count, state_width + latent_width, HEAD_HIDDEN_WIDTH, generator
        )
        self.output_layer = BatchEnsembleLinear(
            encoder_count, HEAD_HIDDEN_WIDTH, n_classes, generator
        )
        # With a zero output, training starts from the backbone's prediction.
        nn.init.zeros_(self.output_layer.weight)
        nn.init.zeros_(self.output_layer.bias)

    def forward(self, features: Tensor, encoder_index: int) -> Tensor:
        hidden = self.hidden_layer(features, encoder_index).relu()
        return self.output_layer(hidden, encoder_index)


class _OutputHeadAdapter(BackboneAdapter):
    """A class's logit is its group's, plus its log prior within the group, plus the head's."""

    def __init__(
        self, inner: Backbone, head: OutputHead, class_groups: Tensor, encoder_index: int
    ) -> None:
        super().__init__(inner)
        self.head = head
        self.class_groups = class_groups
        self.encoder_index = encoder_index
        self.limits = replace(inner.limits, classes=None)

    def build_context(self, support: Support) -> Context:
        return self.inner.build_context(relabel_by_group(support, self.class_groups))

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        grouped = relabel_by_group(support, self.class_groups)
        if isinstance(self.inner, HiddenStateBackbone):
            group_logits, state = self.inner.predict_with_state(grouped, context, x)
        else:
            group_logits = self.inner.predict(grouped, context, x)
            state = x[:, :0]
        group_weight = grouped.weight_per_class[self.class_groups]
        fraction_of_group = (support.weight_per_class + 1e-3) / (group_weight + 1e-3)
        correction = self.head(torch.cat([state, x], 1), self.encoder_index)
        return group_logits[:, self.class_groups] + fraction_of_group.log() + correction
