"""Train TabII on base rows with placeholders and new rows with pseudo-labels (section 3.3.4)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot, pad

from tabgrow.adaptation.rows import UNLABELLED, AdaptationRows
from tabgrow.adaptation.tabii.adapter import compute_consolidation_loss
from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.tabii.slots import SlotEncoder
from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.ensemble.sampling import shuffle_indices
from tabgrow.utils.optimizers import AdamW
from tabgrow.utils.progress import ProgressCallback

MAX_SLOTS = 500  # the cost of attention across columns is quadratic in the slots
MIN_NEW_ROWS = 8
MAX_BASE_ROWS = 50_000
MAX_SCALING_ROWS = 10_000  # from which the slot encoder is fitted
FISHER_EPISODES = 8
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0


class _LabelledRows(NamedTuple):
    x: Tensor  # (row, slot)
    y: Tensor  # (row,) the hard label, for a context
    weight: Tensor  # (row,)
    target: Tensor  # (row, class) the soft label, for the loss

    def take(self, indices: Tensor | slice) -> _LabelledRows:
        return _LabelledRows(*(field[indices] for field in self))


class _Episode(NamedTuple):
    batches: list[_LabelledRows]  # one from each source of rows
    support: Support  # other rows of those sources, for the adapter's context


def fit_tabii(
    rows: AdaptationRows,
    categorical: Tensor,
    y: Tensor,
    base_support: Support | None,
    prompt: Tensor,
    backbone: Backbone,
    previous: TabIIModel | None,
    recipe: TabIIRecipe,
    generator: Generator,
    report_progress: ProgressCallback,
) -> TabIIModel:
    """Return a frozen model, trained on `rows` with classes `y` and on `base_support`.

    `base_support` has the base model's training rows, without the features of any stage. Training
    continues from `previous`, the last stage's model, if that has enough spare slots.
    """
    x = rows.all_features
    n_classes = rows.base_proba.shape[1]
    slot_count = _count_slots(rows, previous, recipe)
    if slot_count > MAX_SLOTS or len(y) < MIN_NEW_ROWS:
        raise ValueError(
            f'method="tabii" requires at least {MIN_NEW_ROWS} rows with new values and at most '
            f"{MAX_SLOTS} columns, but got {len(y)} rows and {slot_count} columns. "
            'Use method="auto".'
        )
    slots = _fit_slot_encoder(x, categorical, slot_count, previous)
    new_rows = _assign_pseudo_labels(slots(x), y, rows.base_proba, recipe, generator)
    base_rows = new_rows.take(slice(0))
    if base_support is not None and recipe.training_rows:
        base_rows = _encode_base_rows(replace(base_support, n_classes=n_classes), slots, generator)

    def sample_episode(*sources: _LabelledRows) -> _Episode:
        return _sample_episode(sources, slots.categorical, recipe, generator)

    (references, _), support = sample_episode(new_rows, base_rows)
    seed = int(torch.randint(2**31, (), generator=generator))
    model = TabIIModel(recipe, slots, prompt, support, references.x, backbone, seed)
    if previous is not None and _get_state_shapes(previous) == _get_state_shapes(model):
        model.load_state_dict(previous.state_dict())
    fisher = []
    if model.adapted_backbone:
        source = base_rows if len(base_rows.y) > 1 else new_rows
        episodes = [sample_episode(source) for _ in range(FISHER_EPISODES)]
        fisher = model.adapted_backbone.estimate_fisher_information(
            [(episode.support, episode.batches[0].x) for episode in episodes], generator
        )

    optimizer = AdamW(model.parameters(), recipe.learning_rate, weight_decay=WEIGHT_DECAY)
    for step in range(recipe.steps):
        model.zero_grad()
        _compute_loss(model, sample_episode(new_rows, base_rows), fisher, generator).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step(min(1, 2 - 2 * step / recipe.steps))  # linear decay in the second half
        report_progress("Training TabII", step + 1, recipe.steps)
    model.freeze()
    return model


def _count_slots(rows: AdaptationRows, previous: TabIIModel | None, recipe: TabIIRecipe) -> int:
    base_width = rows.base_features.shape[1]
    new_width = rows.new_features.shape[1]
    if previous is not None and previous.slots.slot_count >= base_width + new_width:
        return previous.slots.slot_count
    return base_width + math.ceil(recipe.room * new_width)


def _fit_slot_encoder(
    x: Tensor, categorical: Tensor, slot_count: int, previous: TabIIModel | None
) -> SlotEncoder:
    """The columns that `previous` had keep their encoding, which its weights depend on."""
    slots = SlotEncoder.from_features(x[:MAX_SCALING_ROWS], categorical, slot_count)
    if previous is not None:
        column_count = len(previous.slots.mean)
        slots.mean[:column_count] = previous.slots.mean
        slots.scale[:column_count] = previous.slots.scale
        slots.levels[:column_count] = previous.slots.levels
    return slots


def _encode_base_rows(support: Support, slots: SlotEncoder, generator: Generator) -> _LabelledRows:
    """Return the base model's training rows, with placeholders for the later columns.

    Merged duplicates are expanded again. Otherwise a query with conflicting labels would find only
    its other label in the context.
    """
    unit_weight = support.weight.min().maximum(support.weight.sum() / MAX_BASE_ROWS)
    counts = (support.weight / unit_weight).round().long().clamp(min=1)
    indices = shuffle_indices(torch.repeat_interleave(counts), generator)[:MAX_BASE_ROWS]
    later_column_count = len(slots.mean) - support.x.shape[1]
    x = pad(support.x[indices], (0, later_column_count), value=torch.nan)
    y = support.y[indices]
    weight = (support.weight / counts)[indices]
    return _LabelledRows(slots(x), y, weight / weight.mean(), one_hot(y, support.n_classes).float())


def _assign_pseudo_labels(
    x: Tensor, y: Tensor, base_proba: Tensor, recipe: TabIIRecipe, generator: Generator
) -> _LabelledRows:
    """A context cannot take a soft label, so there it is replaced by a class sampled from it."""
    is_unlabelled = y == UNLABELLED
    if recipe.soft_labels:
        pseudo_labels = torch.multinomial(base_proba.cpu(), 1, generator=generator)[:, 0]
    else:
        pseudo_labels = base_proba.argmax(1)
    labels = torch.where(is_unlabelled, pseudo_labels.to(y.device), y)
    target = one_hot(labels, base_proba.shape[1]).float()
    target = torch.where(is_unlabelled[:, None] & recipe.soft_labels, base_proba, target)
    weight = torch.where(is_unlabelled, recipe.pseudo_weight, 1.0)
    return _LabelledRows(x, labels, weight, target)


def _sample_episode(
    sources: Sequence[_LabelledRows], categorical: Tensor, recipe: TabIIRecipe, generator: Generator
) -> _Episode:
    """Sample a batch from each source. The non-empty ones contribute equally to the context."""
    context_size = recipe.context_rows // sum(len(source.y) > 0 for source in sources)
    batches, contexts = [], []
    for source in sources:
        order = torch.randperm(len(source.y), generator=generator).to(source.y.device)
        batch_size = min(recipe.batch_rows, len(order) // 2)
        batches.append(source.take(order[:batch_size]))
        contexts.append(source.take(order[batch_size : batch_size + context_size]))
    x = torch.cat([context.x for context in contexts])
    y = torch.cat([context.y for context in contexts])
    n_classes = sources[0].target.shape[1]
    return _Episode(batches, Support(x, y, x.new_ones(len(y)), categorical, n_classes))


def _compute_loss(
    model: TabIIModel, episode: _Episode, fisher: list[Tensor], generator: Generator
) -> Tensor:
    """Equation 13. The first batch has new rows, which are the reference rows for all batches."""
    recipe = model.recipe
    batches, support = episode
    x = torch.cat([batch.x for batch in batches])
    loss = x.new_zeros(())
    context = {}
    if model.adapted_backbone and model.low_rank:
        updates = model.low_rank.compute_updates()
        model.adapted_backbone.set_updates(updates)
        context = model.adapted_backbone.build_training_context(support)
        loss = compute_consolidation_loss(updates, fisher, recipe.consolidation)

    is_visible = (torch.rand(x.shape, generator=generator) >= recipe.masked_share).to(x.device)
    views = torch.cat([x, x * is_visible])
    batch_sizes = [len(batch.y) for batch in batches]
    original, masked = model.compute_representation(views, batch_sizes[0], support, context).chunk(
        2
    )
    # A pseudo-label is a function of the base columns, so the new columns can lower the loss only
    # in a view that masks some of those.
    for representation in (original, masked):
        batch_logits = model.network.head(representation).split(batch_sizes)
        for logits, batch in zip(batch_logits, batches, strict=True):  # equation 12
            row_losses = cross_entropy(logits, batch.target, reduction="none")
            loss = loss + row_losses @ batch.weight / max(1, len(row_losses)) / 2
    contrastive_loss = _compute_contrastive_loss(original, masked, recipe.temperature)
    return loss + recipe.contrast_weight * contrastive_loss


def _compute_contrastive_loss(original: Tensor, masked: Tensor, temperature: float) -> Tensor:
    """Equation 11 (InfoNCE): among all masked views, each row must identify its own."""
    similarities = normalize(original, dim=1) @ normalize(masked, dim=1).T
    positives = torch.arange(len(original), device=original.device)
    return cross_entropy(similarities / temperature, positives)


def _get_state_shapes(model: TabIIModel) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
