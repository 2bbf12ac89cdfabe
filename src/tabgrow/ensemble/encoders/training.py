"""Train encoders through a frozen backbone (equation 6 of BETA's paper), with early stopping."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn

from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble, MemberView
from tabgrow.ensemble.recipe import EncoderRecipe
from tabgrow.ensemble.sampling import (
    ContextSelection,
    sample_bootstrap_context,
    sample_uniform_context,
)
from tabgrow.ensemble.splitting import split_stratified
from tabgrow.tasks.protocol import Task
from tabgrow.utils.optimizers import AdamW
from tabgrow.utils.progress import ProgressCallback
from tabgrow.utils.threads import parallel_map

# A step samples this many times `context_rows`, so its cost is independent of the table's size.
STEP_SAMPLE_FACTOR = 8
# The moving average's rate is at least this over the step, so the first steps soon lose weight.
EMA_WARMUP_STEPS = 4


class Checkpoint(NamedTuple):
    loss: float  # on the validation rows
    step: int
    encoders: EncoderEnsemble
    validation_outputs: Tensor  # (validation row, output)


def train_encoders(
    encoders: EncoderEnsemble,
    table: Support,
    task: Task[Any],
    train_indices: Tensor,
    validation_indices: Tensor,
    backbone: Backbone,
    generator: Generator,
    report_progress: ProgressCallback,
    is_expired: Callable[[], bool],
) -> Checkpoint:
    """Train `encoders` in place, and return the checkpoint with the lowest validation loss.

    A checkpoint holds the exponential moving average (EMA) of the weights.
    """
    recipe = encoders.recipe
    trainer = EncoderTrainer(encoders, table, task, backbone)
    averaged = copy.deepcopy(encoders).requires_grad_(False)
    views = averaged.make_views(table, backbone)
    # Every validation uses the same contexts, so that checkpoints differ only in their weights.
    contexts = sample_contexts(views, recipe, train_indices, recipe.check_rows, generator)

    @torch.no_grad()
    def predict_validation_rows(index: int) -> Tensor:
        return _predict_rows(task, views[index], contexts[index], validation_indices)

    def make_checkpoint(step: int) -> Checkpoint:
        encoder_outputs = parallel_map(
            predict_validation_rows, range(len(views)), max_workers=trainer.max_workers
        )
        outputs = averaged.labels.combine_outputs(torch.stack(encoder_outputs), table)
        loss = _compute_mean_loss(task, outputs, table, validation_indices)
        return Checkpoint(float(loss), step, copy.deepcopy(averaged), outputs)

    best = make_checkpoint(0)
    for step in range(1, recipe.steps + 1):
        trainer.step(train_indices, generator)
        ema_rate = max(1 - recipe.memory, min(1, EMA_WARMUP_STEPS / step))
        _update_moving_average(averaged, encoders, ema_rate)
        report_progress("Training encoders", step, recipe.steps)

        is_last_step = step == recipe.steps or is_expired()
        if is_last_step or step % recipe.steps_per_check == 0:
            best = min(best, make_checkpoint(step), key=lambda checkpoint: checkpoint.loss)
            if is_last_step or step - best.step >= recipe.patience * recipe.steps_per_check:
                break
    return best


def sample_contexts(
    views: list[MemberView], recipe: EncoderRecipe, pool: Tensor, size: int, generator: Generator
) -> list[ContextSelection]:
    """Return the context that each encoder predicts from, out of the row indices in `pool`."""
    if recipe.contexts == "bootstrap":
        return [sample_bootstrap_context(view.table, pool, size, generator) for view in views]
    if recipe.contexts == "nearest":
        return [ContextSelection.from_indices(view.table, pool) for view in views]
    seed = int(torch.randint(2**62, (), generator=generator))  # the same rows for every encoder
    return [
        sample_uniform_context(view.table, pool, size, Generator().manual_seed(seed))
        for view in views
    ]


class EncoderTrainer:
    """Minimizes the loss of query rows, as each encoder predicts them from its encoded context."""

    def __init__(
        self, encoders: EncoderEnsemble, table: Support, task: Task[Any], backbone: Backbone
    ) -> None:
        self.recipe = encoders.recipe
        self.table = table
        self.task = task
        self.views = encoders.make_training_views(table, backbone)
        self.optimizers = [
            AdamW(parameters, learning_rate, self.recipe.weight_decay)
            for parameters, learning_rate in encoders.get_parameter_groups()
        ]
        self.parameters = list(encoders.parameters())
        self.max_workers = self.views[0].predictor.limits.at_once

    def step(self, train_indices: Tensor, generator: Generator) -> None:
        """Take one optimizer step on the sum of the encoders' losses."""
        pool, query_indices = self._split_rows(train_indices, generator)
        seeds = torch.randint(2**62, (len(self.views),), generator=generator).tolist()
        for parameter in self.parameters:
            parameter.grad = None
        # Each encoder frees its graph before its worker starts another, which bounds memory.
        compute_gradients = partial(self._compute_gradients, query_indices, pool, seeds)
        parallel_map(
            compute_gradients, range(len(self.views)), self._accumulate_gradients, self.max_workers
        )
        for optimizer in self.optimizers:
            optimizer.step()

    def _split_rows(self, train_indices: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return a pool for the contexts, and disjoint queries whose classes the pool covers."""
        max_rows = STEP_SAMPLE_FACTOR * self.recipe.context_rows
        if len(train_indices) > max_rows:
            positions = torch.randint(len(train_indices), (max_rows,), generator=generator).unique()
            train_indices = train_indices[positions.to(train_indices.device)]
        query_fraction = min(0.5, self.recipe.query_rows / len(train_indices))
        return split_stratified(self.table, train_indices, query_fraction, generator)

    def _compute_gradients(
        self, query_indices: Tensor, pool: Tensor, seeds: list[int], encoder_index: int
    ) -> tuple[Tensor, ...]:
        recipe = self.recipe
        view = self.views[encoder_index]
        encoder_generator = Generator().manual_seed(seeds[encoder_index])
        context_generator = encoder_generator
        if recipe.shared_context:
            context_generator = Generator().manual_seed(seeds[0] + 1)
        is_bootstrap = recipe.contexts == "bootstrap"
        sample_context = sample_bootstrap_context if is_bootstrap else sample_uniform_context
        context = sample_context(view.table, pool, recipe.context_rows, context_generator)
        with torch.enable_grad():
            outputs = _predict_rows(self.task, view, context, query_indices, encoder_generator)
            loss = _compute_mean_loss(self.task, outputs, view.table, query_indices)
        return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

    def _accumulate_gradients(self, gradients: tuple[Tensor, ...], completed_count: int) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def _update_moving_average(averaged: nn.Module, current: nn.Module, rate: float) -> None:
    for average, parameter in zip(averaged.parameters(), current.parameters(), strict=True):
        average.lerp_(parameter.detach(), rate)


def _predict_rows(
    task: Task[Any],
    view: MemberView,
    selection: ContextSelection,
    query_indices: Tensor,
    dropout_generator: Generator | None = None,
) -> Tensor:
    """Return one encoder's normalized outputs (query, output) from the context `selection`."""
    support = selection.make_support(view.table)
    context_size = len(support.y)
    x = torch.cat([support.x, view.table.x[query_indices]])
    encoded = view.encode(x, dropout_generator=dropout_generator)
    support = replace(support, x=encoded[:context_size], categorical=view.categorical)
    context = view.predictor.build_context(support)
    output = view.predictor.predict(support, context, encoded[context_size:])
    return selection.correct_output(output, task)


def _compute_mean_loss(
    task: Task[Any], outputs: Tensor, table: Support, row_indices: Tensor
) -> Tensor:
    weight = table.weight[row_indices]
    return task.compute_row_losses(outputs, table.y[row_indices]) @ (weight / weight.sum())
