import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import skew
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsRegressor

from tabgrow.research.pretraining import backbone_config
from tabgrow.research.pretraining.backbone_config import BackboneConfig
from tabgrow.research.pretraining.backbone_tasks import QUERY_COUNT, sample_backbone_task
from tabgrow.research.pretraining.prior import structures
from tabgrow.research.pretraining.prior.labels import sample_heavy_tailed_targets
from tabgrow.research.pretraining.prior.structured_tables import (
    STRUCTURE_NAMES,
    sample_structured_table,
)

CPU = torch.device("cpu")
ROW_COUNT = 300  # of the support, and also of the queries
COLUMN_COUNT = 6
SUPPORT = slice(ROW_COUNT)
QUERIES = slice(ROW_COUNT, None)


def sample_tables(*structure_names, table_count=60):
    return [
        sample_structured_table(rng, ROW_COUNT, ROW_COUNT, COLUMN_COUNT, 0, structure_names)
        for rng in map(np.random.default_rng, range(table_count))
    ]


def sample_latent_tables(transform):
    for rng in map(np.random.default_rng, range(60)):
        features = rng.normal(size=(2 * ROW_COUNT, COLUMN_COUNT))
        yield transform(rng, structures.make_latent_table(rng, features, ROW_COUNT, 1))


def compute_adjusted_r2(groups, y):
    """Return the fraction of variance between groups, adjusted for their number."""
    groups = np.unique(groups, return_inverse=True)[1]
    residuals = y - (np.bincount(groups, y) / np.bincount(groups))[groups]
    return 1 - (residuals @ residuals / (len(y) - groups.max() - 1)) / y.var(ddof=1)


def test_entities_explain_labels_and_queries_have_seen_or_unseen_entities():
    tables = [table for table in sample_tables("entities") if table.x.shape[1] > COLUMN_COUNT]
    assert 20 < len(tables) < 40  # those with an entity column
    assert all(table.categorical[-1] for table in tables)
    assert np.median([compute_adjusted_r2(table.x[:, -1], table.y) for table in tables]) > 0.4
    seen_fractions = np.array(
        [np.isin(table.x[QUERIES, -1], table.x[SUPPORT, -1]).mean() for table in tables]
    )
    assert (seen_fractions == 0).mean() > 0.3
    assert (seen_fractions > 0.8).mean() > 0.1


def test_some_columns_are_constant_within_entities():
    def count_constant_columns(table):
        entity_count = len(set(table.score_offsets[:, 0]))
        return sum(len(set(column)) <= entity_count for column in table.features.T)

    tables = sample_latent_tables(structures.add_entities)
    assert 2 < np.mean([count_constant_columns(table) for table in tables]) < 4


def test_hidden_entities_bias_validation_error_downward():
    def compute_log_error_ratio(table):
        x = np.nan_to_num(table.x[:, :COLUMN_COUNT])
        model = ExtraTreesRegressor(5, random_state=0).fit(x[:200], table.y[:200])
        errors = np.abs(model.predict(x) - table.y)
        return np.log((errors[QUERIES].mean() + 0.01) / (errors[200:ROW_COUNT].mean() + 0.01))

    grouped_tables = sample_tables("entities", table_count=180)
    # The means are 0.28 and 0, with standard errors of 0.045 and 0.023 over seeds.
    assert np.mean([compute_log_error_ratio(table) for table in grouped_tables]) > 0.1
    assert abs(np.mean([compute_log_error_ratio(table) for table in sample_tables()])) < 0.08


def test_drift_shifts_labels_and_columns_and_queries_are_usually_later():
    tables = sample_tables("drift")
    is_later = [table.x[QUERIES, -1].min() > table.x[SUPPORT, -1].max() for table in tables]
    assert 0.6 < np.mean(is_later) < 0.9
    label_r2 = [compute_adjusted_r2(table.x[:, -1] // 0.1, table.y) for table in tables]
    assert np.median(label_r2) > 0.1
    is_shifted = [
        compute_adjusted_r2(table.time // 0.1, column) > 0.05
        for table in sample_latent_tables(structures.add_drift)
        for column in table.features.T
    ]
    assert 0.15 < np.mean(is_shifted) < 0.4


def test_seasonal_effect_in_support_predicts_query_labels():
    def compute_query_correlation(table):
        calendar = table.x[:, COLUMN_COUNT + 1 :]
        model = KNeighborsRegressor(10).fit(calendar[SUPPORT], table.y[SUPPORT])
        predictions = model.predict(calendar[QUERIES])
        return np.corrcoef(predictions, table.y[QUERIES])[0, 1] if predictions.std() else 0

    tables = sample_tables("seasonality")
    calendar_tables = [table for table in tables if table.x.shape[1] > COLUMN_COUNT + 1]
    assert len(calendar_tables) > 45
    assert np.median([compute_query_correlation(table) for table in calendar_tables]) > 0.3


def test_extrapolation_queries_are_out_of_range_or_have_unseen_levels():
    tables = sample_tables("extrapolation")
    assert 10 < sum(table.categorical[-1] for table in tables) < 30
    for table in tables:
        support, queries = table.x[SUPPORT, -1], table.x[QUERIES, -1]
        if table.categorical[-1]:
            is_covered = np.isin(queries, support)
        else:
            is_covered = (support.min() <= queries) & (queries <= support.max())
        assert is_covered.mean() < 0.8


def test_linear_effect_continues_out_of_range_in_about_half_of_tables():
    correlations = [
        np.corrcoef(table.numeric_columns[0], table.score_offsets[:, 0])[0, 1]
        for table in sample_latent_tables(structures.add_extrapolation)
        if table.numeric_columns
    ]
    assert 0.3 < np.mean(np.abs(correlations) > 1 - 1e-9) < 0.7


def test_missing_values_structure_changes_only_query_values():
    has_masked_values = []
    for table, original in zip(sample_tables("missing_values"), sample_tables(), strict=True):
        is_masked = np.isnan(table.x) & ~np.isnan(original.x)
        assert not np.isnan(table.x[SUPPORT, is_masked.any(0)]).any()
        np.testing.assert_array_equal(table.x[~is_masked], original.x[~is_masked])
        np.testing.assert_array_equal(table.y, original.y)
        has_masked_values.append(is_masked.any())
    assert np.mean(has_masked_values) > 0.8


def test_heavy_tailed_targets_are_skewed_and_sometimes_counts_or_zero_inflated():
    targets = np.array([table.y for table in sample_tables("heavy_tails")])
    assert targets.min() == 0
    assert np.median(skew(targets, axis=1)) > 3
    assert 0.2 < (targets % 1 == 0).all(1).mean() < 0.5
    assert 0.2 < ((targets == 0).mean(1) > 0.5).mean() < 0.5


def test_heavy_tailed_targets_increase_with_score(rng):
    targets = sample_heavy_tailed_targets(rng, np.linspace(-2, 2, 1000))
    assert targets[500:].mean() > 1.5 * targets[:500].mean()


def test_backbone_task_compresses_heavy_tails_around_support_median(rng):
    for _ in range(20):
        support = sample_backbone_task(rng, 200, CPU, ["heavy_tails"]).support
        assert support.regression
        assert (support.y == 0).any()
        assert support.y.abs().max() < 40


@given(seed=st.integers(0, 10**6), names=st.sets(st.sampled_from(STRUCTURE_NAMES), min_size=1))
def test_any_structure_combination_gives_valid_deterministic_task(seed, names):
    task, repeated = (
        sample_backbone_task(np.random.default_rng(seed), 60, CPU, names) for _ in range(2)
    )
    assert task.query_x.shape == (QUERY_COUNT, len(task.support.categorical))
    assert not task.query_x.isinf().any()
    assert task.query_y.isfinite().all()
    np.testing.assert_array_equal(task.query_x, repeated.query_x)
    np.testing.assert_array_equal(task.query_y, repeated.query_y)


@pytest.mark.parametrize("fraction", [0, 0.3])
def test_config_samples_requested_fraction_of_structured_tasks(fraction, backbone, monkeypatch):
    sampled_names = []

    def record_structure_names(rng, row_count, device, structure_names):
        sampled_names.append(structure_names)

    monkeypatch.setattr(backbone_config, "sample_backbone_task", record_structure_names)
    monkeypatch.setattr(backbone_config, "compute_task_losses", lambda network, task: (0, 0))
    config = BackboneConfig(structured_fraction=fraction)
    for seed in range(400):
        config.sample_loss(backbone, np.random.default_rng(seed), False, CPU)
    assert np.mean([bool(names) for names in sampled_names]) == pytest.approx(fraction, abs=0.06)
    assert set().union(*sampled_names) == set(STRUCTURE_NAMES if fraction else ())
