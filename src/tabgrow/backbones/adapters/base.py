"""The base class of adapters, and contexts that combine several subtasks."""

from torch import Tensor

from tabgrow.backbones.protocol import Backbone, Context, Support


class BackboneAdapter:
    """Delegates every method to `inner`."""

    def __init__(self, inner: Backbone) -> None:
        self.inner = inner
        self.limits = inner.limits

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint

    def build_context(self, support: Support) -> Context:
        return self.inner.build_context(support)

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return self.inner.predict(support, context, x)

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        return self.inner.embed(support, context, x)


def merge_task_contexts(contexts: list[Context]) -> Context:
    """Return one context, in which each key has its task's index as a prefix."""
    return {
        f"{task_index}/{key}": tensor
        for task_index, context in enumerate(contexts)
        for key, tensor in context.items()
    }


def get_task_context(context: Context, task_index: int) -> Context:
    """Return one of the contexts that `merge_task_contexts` combined."""
    prefix = f"{task_index}/"
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in context.items()
        if key.startswith(prefix)
    }
