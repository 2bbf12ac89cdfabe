"""The interface of an in-context learning model, and its optional extensions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tabgrow.backbones.deterministic import sum_by_index

# The state that a backbone computes from a support, and receives again at prediction. It holds only
# tensors, so that a model file can store it.
type Context = dict[str, Tensor]


@dataclass(frozen=True)
class Support:
    """The labeled rows from which a backbone learns in context.

    Attributes
    ----------
    x : Tensor of shape (n_rows, n_columns)
        The features, with NaN for missing values.
    y : Tensor of shape (n_rows,)
        Integer class indices, or floating-point labels for regression.
    weight : Tensor of shape (n_rows,)
        Positive row weights. Only their ratios matter.
    categorical : Tensor of shape (n_columns,)
        True for the columns of `x` that hold unordered category codes.
    n_classes : int
        The number of classes, some of which may be absent from `y`. It is 0 for regression.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    categorical: Tensor
    n_classes: int

    def with_numeric_features(self, x: Tensor) -> Support:
        """Return the same rows with the features `x`, none of which is categorical."""
        return replace(self, x=x, categorical=x.new_zeros(x.shape[1], dtype=torch.bool))

    def select_rows(self, indices: Tensor | slice) -> Support:
        return replace(self, x=self.x[indices], y=self.y[indices], weight=self.weight[indices])

    def select_columns(self, indices: Tensor | slice) -> Support:
        return replace(self, x=self.x[:, indices], categorical=self.categorical[indices])

    @property
    def regression(self) -> bool:
        """Whether `y` holds floating-point labels rather than class indices."""
        return self.y.is_floating_point()

    @property
    def targets(self) -> Tensor:
        """The labels, one-hot of shape (n_rows, n_classes), or (n_rows, 1) for regression."""
        return self.y[:, None] if self.regression else one_hot(self.y, self.n_classes).float()

    @cached_property
    def strata(self) -> Tensor:
        """Each row's stratum for stratified sampling: its class, or 0 for regression."""
        return torch.zeros_like(self.y, dtype=torch.long) if self.regression else self.y

    @property
    def weight_per_class(self) -> Tensor:
        """The total weight of each class, of shape (n_classes,), or (1,) for regression."""
        n_strata = 1 if self.regression else self.n_classes
        return sum_by_index(self.weight, self.strata, n_strata)


@dataclass(frozen=True)
class Limits:
    """The inputs that a backbone supports. None means unlimited.

    Parameters
    ----------
    columns : int or None, default=None
        The maximum number of columns.
    classes : int or None, default=None
        The maximum number of classes. 0 means that the backbone supports only regression.
    regression : bool, default=False
        Whether the backbone supports regression.
    latent : int, default=100
        The default width of the encoders' output. Choose it by the backbone's cost per column.
    at_once : int or None, default=None
        The maximum number of contexts to process in parallel. Use 1 if each needs much memory.
    rows : int or None, default=None
        The maximum number of rows in a context.
    """

    columns: int | None = None
    classes: int | None = None
    regression: bool = False
    latent: int = 100
    at_once: int | None = None
    rows: int | None = None


@runtime_checkable
class Backbone(Protocol):
    """A frozen model that predicts queries from a support.

    `predict(support, build_context(support), x)` must be differentiable in `support.x` and `x`,
    and a query's output must not depend on the other queries.

    Attributes
    ----------
    limits : Limits
        The inputs that the backbone supports.
    """

    limits: Limits

    @property
    def fingerprint(self) -> str:
        """An identifier of the weights, by which a saved model rejects different ones."""

    def build_context(self, support: Support) -> Context:
        """Compute everything that does not depend on the queries.

        Parameters
        ----------
        support : Support
            The labeled rows.

        Returns
        -------
        dict of str to Tensor
            The `context` for `predict` and `embed`. It is stored in model files.
        """

    def predict(self, support: Support, context: Context, x: Tensor) -> Tensor:
        """Predict the queries.

        Parameters
        ----------
        support : Support
            The labeled rows.
        context : dict of str to Tensor
            The result of `build_context(support)`.
        x : Tensor of shape (n_queries, n_columns)
            The queries, in float32 or float64.

        Returns
        -------
        Tensor of shape (n_queries, n_classes) or (n_queries, 32)
            Logits, or for regression the quantiles at the levels `(i + 0.5) / 32`.
        """

    def embed(self, support: Support, context: Context, x: Tensor) -> Tensor:
        """Embed the queries, for routing them to partitions of a large table.

        Parameters
        ----------
        support : Support
            The labeled rows.
        context : dict of str to Tensor
            The result of `build_context(support)`.
        x : Tensor of shape (n_queries, n_columns)
            The queries, in float32 or float64.

        Returns
        -------
        Tensor of shape (n_queries, n_dimensions)
            Coordinates in which rows with similar predictions are close together.
        """


# The remaining protocols are optional extensions of `Backbone`.


@runtime_checkable
class HiddenStateBackbone(Protocol):
    """A backbone that exposes its last hidden state to a trained output head."""

    state_width: int

    def predict_with_state(
        self, support: Support, context: Context, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `predict`, and the hidden state (query, state_width)."""


@runtime_checkable
class IterativeBackbone(Protocol):
    """A backbone that builds a context in several rounds."""

    def with_rounds(self, rounds: int | None) -> Backbone:
        """Return a backbone with shared weights that runs `rounds`; if None, until convergence."""


@runtime_checkable
class ScalableBackbone(Protocol):
    """A backbone that builds a context in time linear in the number of rows."""

    def refine_kernel(self, support: Support, context: Context, steps: int) -> Context:
        """Return a less regularized context of `support`, after `steps` of likelihood ascent."""

    def extend_context(self, support: Support, context: Context, known_indices: Tensor) -> Context:
        """Return a context of all of `support`, given the `context` of its rows `known_indices`."""


@runtime_checkable
class PreparableBackbone(Protocol):
    """A backbone that can trade memory for prediction speed."""

    def prepare_context(self, support: Support, context: Context, dtype: torch.dtype) -> Context:
        """Return a larger form of `context`, with which `predict` is faster on `dtype` queries."""


@runtime_checkable
class MultiViewBackbone(Protocol):
    """A backbone with a more accurate but non-differentiable mode for raw columns."""

    def with_views(self) -> Backbone:
        """Return a backbone with the same weights that averages over several preprocessings."""


@runtime_checkable
class TrainableBackbone(Protocol):
    """A backbone that builds contexts differently while its weights are trained."""

    def for_training(self) -> Backbone:
        """Return a backbone with shared weights, without steps that mask errors from gradients."""
