"""BETA's ensemble of encoders. Each gives a member its own features, labels and predictor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Generator, Tensor, nn

from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.backbones.adapters.limits import adapt_to_limits
from tabgrow.backbones.adapters.nearest_rows import NearestRowsAdapter
from tabgrow.backbones.output_codes import make_output_code
from tabgrow.backbones.protocol import Backbone, Support, TrainableBackbone
from tabgrow.backbones.soft_neighbors import SoftNearestNeighbors
from tabgrow.ensemble.encoders.baselines import ColumnPermutations, make_trainable_copy
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.encoders.labels import (
    OriginalLabels,
    OutputCodeLabels,
    OutputHead,
    OutputHeadLabels,
)
from tabgrow.ensemble.encoders.network import EncoderNetwork
from tabgrow.ensemble.recipe import EncoderRecipe
from tabgrow.ensemble.sampling import ContextSelection


def _identity(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True, eq=False)
class MemberView:
    """A member's representation of the table, and the backbone that predicts from it."""

    table: Support  # with the original features, and the labels that the member predicts
    predictor: Backbone
    categorical: Tensor  # (encoded feature,)
    encode: Callable[..., Tensor] = _identity

    def make_support(self, selection: ContextSelection) -> Support:
        """Return the selected rows with encoded features."""
        rows = selection.make_support(self.table)
        x = rows.x if self.encode is _identity else self.encode(rows.x.double()).float()
        return replace(rows, x=x, categorical=self.categorical)


class EncoderEnsemble(nn.Module):
    """All trainable state of BETA.

    `columns` encodes the features, `labels` defines what each encoder predicts, and `tuned` is the
    fine-tuned copy of the backbone, or None.
    """

    def __init__(
        self,
        table: Support,
        scaler: InputScaler | None,
        backbone: Backbone,
        recipe: EncoderRecipe,
        classes: ClassRecipe,
        generator: Generator,
    ) -> None:
        """`scaler` is None unless `recipe.kind` is "mlp". `classes.method` must not be "choose"."""
        super().__init__()
        n_classes = table.n_classes
        max_classes = classes.get_max_classes(backbone.limits.classes)
        latent_width = recipe.latent or backbone.limits.latent
        weight_by_confidence = recipe.averaging != "uniform"
        self.labels = OriginalLabels(weight_by_confidence)
        if classes.method == "codes":
            symbol_count = min(classes.symbols, max_classes)
            code = make_output_code(n_classes, classes.length, symbol_count, generator)
            self.labels = OutputCodeLabels(code)
            recipe = replace(recipe, paths=len(code))
        elif classes.method == "head":
            code = make_output_code(n_classes, recipe.paths, max_classes, generator)[: recipe.paths]
        self.recipe = replace(recipe, latent=latent_width)
        self.classes = classes
        self.columns = (
            ColumnPermutations.from_kind(recipe.kind, recipe.paths, table.x.shape[1], generator)
            if scaler is None
            else EncoderNetwork(scaler, self.recipe, generator)
        )
        if classes.method == "head":
            head = OutputHead(backbone, recipe.paths, latent_width, n_classes, generator)
            self.labels = OutputHeadLabels(weight_by_confidence, code, head)
        self.tuned: Any = make_trainable_copy(backbone) if recipe.backbone_learning_rate else None
        self.to(table.x.device)

    def make_views(self, table: Support, backbone: Backbone) -> list[MemberView]:
        """Return one view per encoder. A fine-tuned copy takes precedence over `backbone`."""
        return self._make_views(table, self.tuned or backbone)

    def make_training_views(self, table: Support, backbone: Backbone) -> list[MemberView]:
        """Like `make_views`, with a fine-tuned backbone in its training mode."""
        if isinstance(self.tuned, TrainableBackbone):
            return self._make_views(table, self.tuned.for_training())
        return self.make_views(table, backbone)

    def get_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """Return the encoders' parameters and the backbone's, each with their learning rate."""
        encoder_parameters = [*self.columns.parameters(), *self.labels.parameters()]
        backbone_parameters = [*self.tuned.parameters()] if self.tuned else []
        return [
            (encoder_parameters, self.recipe.learning_rate),
            (backbone_parameters, self.recipe.backbone_learning_rate),
        ]

    def _make_views(self, table: Support, backbone: Backbone) -> list[MemberView]:
        views = []
        for index in range(self.recipe.paths):
            rows = self.labels.relabel_rows(table, index)
            categorical = self.columns.get_categorical_mask(table.categorical, index)
            predictor = self._make_predictor(backbone, rows, len(categorical), index)
            encode = partial(self.columns, encoder_index=index)
            views.append(MemberView(rows, predictor, categorical, encode))
        return views

    def _make_predictor(
        self, backbone: Backbone, rows: Support, encoded_width: int, encoder_index: int
    ) -> Backbone:
        if self.recipe.through == "vote":
            return SoftNearestNeighbors()
        # An output head already supports any number of classes.
        classes = ClassRecipe() if self.classes.method == "head" else self.classes
        # The limits depend only on the labels and the number of features.
        empty_rows = replace(rows, x=rows.x.new_empty(0, encoded_width))
        predictor = self.labels.wrap_backbone(backbone, encoder_index)
        predictor = adapt_to_limits(predictor, empty_rows, classes)
        if self.recipe.contexts == "nearest":
            return NearestRowsAdapter(predictor, self.recipe.context_rows)
        return predictor
