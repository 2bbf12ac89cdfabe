"""One-vs-rest classification, since the columns that identify a class can differ by class."""

import torch
from torch import Tensor

from tabgrow.backbones.adapters.base import BackboneAdapter, get_task_context, merge_task_contexts
from tabgrow.backbones.output_codes import relabel_by_group
from tabgrow.backbones.protocol import Context, PreparableBackbone, Support
from tabgrow.utils.threads import parallel_map


class OneVsRestAdapter(BackboneAdapter):
    """Builds a binary context, and so a separate kernel, for each class."""

    def build_context(self, support: Support) -> Context:
        build_context = torch.no_grad()(self.inner.build_context)
        return merge_task_contexts(parallel_map(build_context, _make_binary_supports(support)))

    def prepare_context(self, support: Support, context: Context, dtype: torch.dtype) -> Context:
        if not isinstance(inner := self.inner, PreparableBackbone):
            return context
        tasks = _split_tasks(support, context)
        return merge_task_contexts([inner.prepare_context(*task, dtype) for task in tasks])

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        logits = [self.inner.predict(*task, x) for task in _split_tasks(support, context)]
        return torch.stack(logits, 1).log_softmax(2)[..., 1]

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return torch.cat([self.inner.embed(*task, x) for task in _split_tasks(support, context)], 1)


def _make_binary_supports(support: Support) -> list[Support]:
    code = torch.eye(support.n_classes, dtype=torch.long, device=support.y.device)
    return [relabel_by_group(support, groups) for groups in code]


def _split_tasks(support: Support, context: Context) -> list[tuple[Support, Context]]:
    """Return the binary support and context of each class."""
    return [
        (binary_support, get_task_context(context, class_index))
        for class_index, binary_support in enumerate(_make_binary_supports(support))
    ]
