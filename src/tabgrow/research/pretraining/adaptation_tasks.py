"""Sample the discriminant network's pretraining tasks: tables with base and added columns."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from tabgrow.adaptation.discriminant.moments import Moments, compute_moments
from tabgrow.adaptation.discriminant.residuals import fit_residualizer
from tabgrow.adaptation.rows import AdaptationRows
from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.research.pretraining.prior.sampling import sample_log_integer
from tabgrow.research.pretraining.prior.tables import sample_factor_table, sample_table

QUERY_COUNT = 400
FACTOR_TABLE_PROBABILITY = 0.4


class AdaptationTask(NamedTuple):
    moments: Moments  # of the adaptation rows
    y: Tensor  # the labels of the adaptation rows
    query_residuals: Tensor
    query_base_log_proba: Tensor
    query_y: Tensor


@torch.no_grad()
def sample_adaptation_task(rng: Generator, backbone: Backbone) -> AdaptationTask:
    """Split a table into the base model's training rows, adaptation rows and queries."""
    class_count = 2 if rng.random() < 0.65 else sample_log_integer(rng, 3, 10)
    column_count = sample_log_integer(rng, 4, 40)
    train_count = sample_log_integer(rng, 300, 700)
    adaptation_count = sample_log_integer(rng, 100, 3000)
    row_count = train_count + adaptation_count + QUERY_COUNT
    x, y, categorical = _sample_shuffled_table(rng, row_count, column_count, class_count)

    base_count = int(np.clip(round(column_count * rng.beta(2.5, 3.5)), 1, column_count - 1))
    base_x, added_x = x[:, :base_count], x[:, base_count:]
    if rng.random() < 0.1:
        is_missing = rng.random(added_x.shape) < rng.uniform(0, 0.9, added_x.shape[1])
        added_x[torch.tensor(is_missing)] = torch.nan

    support = Support(
        base_x[:train_count],
        y[:train_count],
        torch.ones(train_count),
        categorical[:base_count],
        class_count,
    )
    base_logits = backbone.predict(support, backbone.build_context(support), base_x[train_count:])
    rows = AdaptationRows(base_x[train_count:], added_x[train_count:], base_logits.softmax(1))
    adaptation_rows = rows.take(slice(adaptation_count))
    queries = rows.take(slice(adaptation_count, None))
    residualizer, residuals = fit_residualizer(adaptation_rows, categorical)
    return AdaptationTask(
        moments=compute_moments(residuals, adaptation_rows),
        y=y[train_count:-QUERY_COUNT],
        query_residuals=residualizer(queries),
        query_base_log_proba=queries.base_log_proba,
        query_y=y[-QUERY_COUNT:],
    )


def _sample_shuffled_table(
    rng: Generator, row_count: int, column_count: int, class_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return features, class indices and the categorical mask, with rows and columns shuffled."""
    sampler = sample_factor_table if rng.random() < FACTOR_TABLE_PROBABILITY else sample_table
    table = sampler(rng, row_count, column_count, class_count)
    column_order = rng.permutation(column_count)
    row_order = rng.permutation(row_count)
    return (
        torch.tensor(table.x[row_order][:, column_order]).float(),
        torch.tensor(table.y[row_order]).long(),
        torch.tensor(table.categorical[column_order]),
    )
