"""Train a perceptron by AdamW, with an average of its weights and early stopping."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import cross_entropy

from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.encoders.input_scaler import MAX_LEVELS, InputScaler
from tabgrow.ensemble.networks.perceptron import HIDDEN_WIDTHS, Perceptron
from tabgrow.ensemble.sampling import shuffle_indices
from tabgrow.utils.optimizers import AdamW

BATCH_SIZE = 256
LEARNING_RATE = 0.01
GAIN_LEARNING_RATE = 0.03
MIN_FULL_RATE_ROWS = 8000  # a smaller table would overfit within a few steps
WEIGHT_DECAY = 0.04
SECOND_MOMENT_DECAY = 0.95
WARMUP_STEPS = 30
DROPOUT_RATE = 0.1
DROPOUT_MASK_ROWS = 4096  # steps take slices of these, since random numbers cost as much as a layer
AVERAGING_RATE = 8  # over the step number, so that the average covers about the last eighth
VALIDATION_COUNT = 24
SPREAD_LOSS_WEIGHT = 0.02  # it is low, so that the hidden layers serve the mean
MAX_INDICATORS = 2048  # of levels, in all columns together
MAX_INPUT_ELEMENTS = 2**26  # a larger table trains on a sample of its rows


class Schedule(NamedTuple):
    planned_steps: int  # over which the learning rate decays
    steps: int  # after which training stops
    seed: int


class NetworkRows(NamedTuple):
    """Labeled rows, and the transformation to the network's inputs that is fitted to them."""

    rows: Support  # `x` has the inputs, while `categorical` describes the original features
    scaler: InputScaler
    means: Tensor  # (input,)

    @classmethod
    def from_support(cls, rows: Support) -> NetworkRows:
        max_levels = max(2, min(MAX_LEVELS, MAX_INDICATORS // max(1, int(rows.categorical.sum()))))
        scaler = InputScaler.from_features(rows.x, rows.categorical, max_levels)
        input_count = len(scaler.numeric) + len(scaler.flag_column)
        rows = rows.select_rows(
            slice(None, None, 1 + len(rows.y) * input_count // MAX_INPUT_ELEMENTS)
        )
        inputs = torch.cat([scaler(block) for block in rows.x.float().split(2**14)])
        means = inputs.mean(0)
        return cls(replace(rows, x=inputs - means), scaler, means)


def train_perceptron(
    inputs: NetworkRows,
    schedule: Schedule,
    validation_rows: Support | None = None,
    should_stop: Callable[[list[float]], bool] = lambda losses: False,
) -> tuple[Perceptron, Schedule]:
    """Return the weights with the lowest validation loss, or else the last, and their schedule.

    `should_stop` gets the mean log losses or squared errors on `validation_rows` so far.
    """
    best = None
    losses: list[float] = []
    interval = max(1, schedule.planned_steps // VALIDATION_COUNT)
    for step, perceptron in enumerate(_iterate_steps(inputs, schedule), 1):
        is_due = step % interval == 0 or step == schedule.steps
        if validation_rows is None or not is_due:
            continue
        outputs = perceptron.forward(inputs.scaler(validation_rows.x.float()) - inputs.means)
        losses.append(float(_compute_loss(outputs, validation_rows)))
        if best is None or losses[-1] <= min(losses):
            parameters = [parameter.clone() for parameter in perceptron.list_parameters()]
            best = Perceptron.from_parameters(parameters), schedule._replace(steps=step)
        if step > 1.5 * best[1].steps + 2 * interval or should_stop(losses):
            break
    return best or (perceptron, schedule)


def _iterate_steps(inputs: NetworkRows, schedule: Schedule) -> Iterator[Perceptron]:
    """Yield the average of the weights after each step. It is updated in place."""
    rows = inputs.rows
    generator = Generator().manual_seed(schedule.seed)
    averages = [
        each.to(rows.x) for each in _initialize_perceptron(inputs, generator).list_parameters()
    ]
    averaged = Perceptron.from_parameters(averages)
    parameters = [average.clone().requires_grad_() for average in averages]
    perceptron = Perceptron.from_parameters(parameters)
    groups = [
        (perceptron.weights, LEARNING_RATE, WEIGHT_DECAY),
        ([perceptron.input_gains], GAIN_LEARNING_RATE, WEIGHT_DECAY),
        ([perceptron.frequencies, perceptron.phases, *perceptron.biases], LEARNING_RATE, 0),
    ]
    optimizers = [AdamW(*group, second_moment_decay=SECOND_MOMENT_DECAY) for group in groups]
    noise = torch.rand(DROPOUT_MASK_ROWS + BATCH_SIZE, max(HIDDEN_WIDTHS), generator=generator)
    masks = ((noise > DROPOUT_RATE) / (1 - DROPOUT_RATE)).to(rows.x)
    mask_offsets = torch.randint(
        DROPOUT_MASK_ROWS, (schedule.planned_steps, len(HIDDEN_WIDTHS)), generator=generator
    ).tolist()

    rate_multiplier = min(1, len(rows.y) / MIN_FULL_RATE_ROWS) ** 0.7
    batches = _iterate_batches(rows, generator)
    for step in range(schedule.steps):
        batch = rows.select_rows(next(batches))
        dropout_masks = [
            masks[offset : offset + len(batch.y), :width]
            for offset, width in zip(mask_offsets[step], HIDDEN_WIDTHS, strict=True)
        ]
        with torch.enable_grad():
            outputs = perceptron.forward(batch.x, dropout_masks)
            loss = _compute_loss(outputs, batch)
            if rows.regression:
                loss = loss + SPREAD_LOSS_WEIGHT * loss.detach() * _compute_spread_loss(
                    outputs, batch
                )
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        decay = 2 * (1 - step / schedule.planned_steps) + 0.02
        for optimizer in optimizers:
            optimizer.step(rate_multiplier * min(1, (step + 1) / WARMUP_STEPS, decay))
        for average, parameter in zip(averages, parameters, strict=True):
            average.lerp_(parameter.detach(), min(1, AVERAGING_RATE / (step + 1)))
        yield averaged


def _initialize_perceptron(inputs: NetworkRows, generator: Generator) -> Perceptron:
    rows = inputs.rows
    if rows.regression:
        bias = torch.stack([rows.y.mean(), (rows.y.std(correction=0) + 1e-3).log()])
    else:
        bias = (rows.weight_per_class / rows.weight.mean() + 0.5).log().log_softmax(0)
    sizes = rows.x.shape[1], len(inputs.scaler.numeric), len(rows.categorical)
    return Perceptron.from_sizes(*sizes, bias.float().cpu(), generator)


def _iterate_batches(rows: Support, generator: Generator) -> Iterator[Tensor]:
    indices = torch.arange(len(rows.y), device=rows.y.device)
    while True:
        batches = shuffle_indices(indices, generator).split(BATCH_SIZE)
        yield from batches[: max(1, len(indices) // BATCH_SIZE)]


def _compute_loss(outputs: Tensor, rows: Support) -> Tensor:
    if rows.regression:
        losses = (outputs[:, 0] - rows.y).square()
    else:
        losses = cross_entropy(outputs, rows.y, reduction="none")
    return losses @ rows.weight / rows.weight.sum()


def _compute_spread_loss(outputs: Tensor, rows: Support) -> Tensor:
    """Return a Laplace negative log likelihood, for which the second output is the log std."""
    errors = (outputs[:, 0].detach() - rows.y).abs() * (torch.pi / 2) ** 0.5
    log_std = outputs[:, 1]
    losses = log_std + (errors + 1e-4) * (-log_std).clamp(max=10).exp()
    return losses @ rows.weight / rows.weight.sum()
