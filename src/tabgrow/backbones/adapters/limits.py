"""Adapt a backbone to tables with more classes or columns than it supports."""

import torch
from torch import Tensor

from tabgrow.backbones.adapters.base import BackboneAdapter, get_task_context, merge_task_contexts
from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.backbones.output_codes import decode_output_code, make_output_code, relabel_by_group
from tabgrow.backbones.protocol import Backbone, Context, Support
from tabgrow.backbones.scaling import MAX_ABS_VALUE

# Context keys, which model files store.
CODE_KEY = "code"
SELECTED_COLUMNS_KEY = "shown columns"


def adapt_to_limits(backbone: Backbone, table: Support, recipe: ClassRecipe) -> Backbone:
    """Wrap `backbone` in the adapters that the class count and column count of `table` require."""
    max_classes = recipe.get_max_classes(backbone.limits.classes)
    if table.n_classes > max_classes:
        backbone = OutputCodeAdapter(backbone, recipe.length, min(recipe.symbols, max_classes))
    if backbone.limits.columns and table.x.shape[1] > backbone.limits.columns:
        backbone = ColumnSelectionAdapter(backbone)
    return backbone


class OutputCodeAdapter(BackboneAdapter):
    """Predicts class groups for each task of an error-correcting output code, and decodes them."""

    def __init__(self, inner: Backbone, length: int, symbols: int) -> None:
        super().__init__(inner)
        self.length = length
        self.symbols = symbols

    def build_context(self, support: Support) -> Context:
        seed = int(support.y.sum())  # so that different contexts get different codes
        generator = torch.Generator().manual_seed(seed)
        code = make_output_code(support.n_classes, self.length, self.symbols, generator)
        code = code.to(support.y.device)
        contexts = [self.inner.build_context(relabel_by_group(support, groups)) for groups in code]
        return {CODE_KEY: code} | merge_task_contexts(contexts)

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        code = context[CODE_KEY]
        group_log_proba = [
            self.inner.predict(*_select_task(support, context, task_index), x).log_softmax(1)
            for task_index in range(len(code))
        ]
        return decode_output_code(torch.stack(group_log_proba), code, support.weight_per_class)

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return self.inner.embed(*_select_task(support, context, 0), x)


def _select_task(support: Support, context: Context, task_index: int) -> tuple[Support, Context]:
    groups = context[CODE_KEY][task_index]
    return relabel_by_group(support, groups), get_task_context(context, task_index)


class ColumnSelectionAdapter(BackboneAdapter):
    """Restricts each context to the columns that correlate most with its labels."""

    def build_context(self, support: Support) -> Context:
        assert self.limits.columns is not None
        columns = _score_columns(support).topk(self.limits.columns).indices.sort().values
        context = self.inner.build_context(support.select_columns(columns))
        return context | {SELECTED_COLUMNS_KEY: columns}

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        columns = context[SELECTED_COLUMNS_KEY]
        return self.inner.predict(support.select_columns(columns), context, x[:, columns])

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        columns = context[SELECTED_COLUMNS_KEY]
        return self.inner.embed(support.select_columns(columns), context, x[:, columns])


def _score_columns(support: Support) -> Tensor:
    """Return each column's squared correlations with the targets, summed over the classes."""
    x = support.x.detach().double().clamp(-MAX_ABS_VALUE, MAX_ABS_VALUE)
    x = (x - x.nanmean(0)).nan_to_num()
    weight = support.weight.double()
    targets = support.targets.double()
    targets = targets - weight @ targets / weight.sum()
    squared_covariance = ((targets.T * weight) @ x).square().T
    explained_variance = (squared_covariance / (weight @ targets.square() + 1e-30)).sum(1)
    return explained_variance / (weight @ x.square() + 1e-100)
