import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tabgrow.backbones.partition import partition_points
from tabgrow.ensemble.routing import partition_contexts
from tabgrow.ensemble.sampling import (
    sample_balanced_context,
    sample_bootstrap_context,
)
from tabgrow.ensemble.splitting import assign_folds, split_stratified


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@given(
    row_count=st.integers(1, 1500),
    size=st.integers(20, 300),
    overlap=st.floats(1, 3),
    is_discrete=st.booleans(),
)
def test_every_row_is_in_partition_that_it_is_routed_to(row_count, size, overlap, is_discrete):
    points = torch.randn(row_count, 4, generator=make_generator(row_count), dtype=torch.float64)
    points = (3 * points).round() if is_discrete else points
    router, partitions = partition_points(points, size, overlap, make_generator())
    routed = router.route_points(points)
    for index, rows in enumerate(partitions):
        assert len(rows) == len(rows.unique()) == min(size, row_count)
        assert torch.isin((routed == index).nonzero(), rows).all()


def test_identical_points_give_one_bounded_partition():
    points = torch.ones(1000, 3, dtype=torch.float64)
    router, partitions = partition_points(points, 50, 1.3, make_generator())
    assert [len(rows) for rows in partitions] == [50]
    assert not router.route_points(points).any()


def test_partition_holds_nearest_row_of_nearly_every_query():
    points, queries = torch.randn(3200, 3, generator=make_generator(), dtype=torch.float64).split(
        3000
    )
    router, partitions = partition_points(points, 300, 1.3, make_generator())
    nearest = torch.cdist(queries, points).argmin(1)
    is_included = [
        row in partitions[index]
        for row, index in zip(nearest, router.route_points(queries), strict=True)
    ]
    assert np.mean(is_included) > 0.93


def test_every_partition_has_every_class(make_support):
    x = torch.linspace(0, 1, 1000)[:, None]
    table = make_support(x, (4.999 * x[:, 0]).long(), 5)
    _, selections = partition_contexts(
        table, torch.arange(1000), x.double(), 60, 1.3, make_generator()
    )
    assert len(selections) > 10
    assert all(len(table.y[selection.row_indices].unique()) == 5 for selection in selections)


@pytest.mark.parametrize("sample", [sample_bootstrap_context, sample_balanced_context])
@given(seed=st.integers(0, 1000))
def test_context_sample_has_every_class_and_shift_restores_priors(make_support, sample, seed):
    y = torch.tensor([0] * 900 + [1] * 99 + [2])
    table = make_support(
        torch.zeros(1000, 1), y, 3, 0.5 + torch.rand(1000, generator=make_generator(seed))
    )
    rows, weight, shift = sample(table, torch.arange(1000), 40, make_generator(seed))
    corrected = (y[rows].bincount(weight).log() + shift).softmax(0)
    torch.testing.assert_close(corrected, table.weight_per_class / table.weight.sum())


@given(y=st.lists(st.integers(0, 5), min_size=1, max_size=80), fraction=st.floats(0.01, 0.5))
def test_split_stratified_partitions_rows_and_keeps_every_class(make_support, y, fraction):
    table = make_support(torch.zeros(len(y), 1), y, 6)
    train_indices, validation_indices = split_stratified(
        table, torch.arange(len(y)), fraction, make_generator()
    )
    assert sorted([*train_indices.tolist(), *validation_indices.tolist()]) == list(range(len(y)))
    assert set(table.y[train_indices].tolist()) == set(y)
    assert abs(len(validation_indices) - fraction * len(y)) <= 1 + sum(
        y.count(label) == 1 for label in set(y)
    )


@given(group_ids=st.lists(st.integers(-5, 50), min_size=1), fold_count=st.integers(2, 5))
def test_assign_folds_keeps_groups_together_and_balances_them(group_ids, fold_count):
    fold_ids = assign_folds(torch.tensor(group_ids), fold_count).tolist()
    assignments = set(zip(group_ids, fold_ids, strict=True))
    assert len(assignments) == len(set(group_ids))
    groups_per_fold = np.bincount([fold for _, fold in assignments], minlength=fold_count)
    assert np.ptp(groups_per_fold) <= 1
