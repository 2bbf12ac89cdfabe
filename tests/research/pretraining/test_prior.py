import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from tabgrow.cli import main
from tabgrow.research.pretraining import prior_statistics
from tabgrow.research.pretraining.backbone_tasks import sample_backbone_task
from tabgrow.research.pretraining.prior import local_effects
from tabgrow.research.pretraining.prior.functions import FAMILY_PROBABILITIES
from tabgrow.research.pretraining.prior.tables import sample_table


@pytest.fixture(scope="module")
def binary_tables():
    return [sample_table(np.random.default_rng(seed), 500, 10, 2) for seed in range(200)]


@given(
    seed=st.integers(0, 10**6),
    column_count=st.integers(1, 150),
    class_count=st.sampled_from([0, 2, 3, 30]),
)
def test_sample_table_has_requested_shape_and_is_deterministic(seed, column_count, class_count):
    table, repeated = (
        sample_table(np.random.default_rng(seed), 170, column_count, class_count) for _ in range(2)
    )
    assert table.x.shape == (170, column_count)
    assert not np.isinf(table.x).any()
    assert np.isfinite(table.y).all()
    assert not class_count or set(table.y) <= set(range(class_count))
    np.testing.assert_array_equal(table.x, repeated.x)
    np.testing.assert_array_equal(table.y, repeated.y)


def has_rare_levels(table):
    columns = table.x[:, table.categorical].T
    return any((np.unique(column, return_counts=True)[1] <= 2).sum() >= 10 for column in columns)


TABLE_PROPERTIES = {
    "missing values": lambda table: np.isnan(table.x).any(),
    "categories": lambda table: table.categorical.any(),
    "rare levels": has_rare_levels,
    "imbalanced classes": lambda table: min(table.y.mean(), 1 - table.y.mean()) < 0.03,
    "balanced classes": lambda table: 0.4 < table.y.mean() < 0.6,
    "duplicate rows": lambda table: len(np.unique(np.nan_to_num(table.x), axis=0)) < 450,
    "duplicate columns": lambda table: len({column.tobytes() for column in table.x.T}) < 10,
}


@pytest.mark.parametrize("has_property", TABLE_PROPERTIES.values(), ids=TABLE_PROPERTIES)
def test_property_occurs_in_some_but_not_all_tables(binary_tables, has_property):
    assert 0.03 < np.mean([has_property(table) for table in binary_tables]) < 0.7


def test_tables_vary_in_noise_and_in_favoring_trees_or_linear_models(binary_tables):
    models = [
        ExtraTreesClassifier(10, random_state=0),
        DecisionTreeClassifier(max_depth=4, min_samples_leaf=3, random_state=0),
        LogisticRegression(solver="newton-cholesky"),
    ]

    def compute_test_auc(model, table):
        x = np.arcsinh(np.nan_to_num(table.x))
        model.fit(x[:300], table.y[:300])
        return roc_auc_score(table.y[300:], model.predict_proba(x[300:])[:, 1])

    tables = [table for table in binary_tables if 0.15 < table.y.mean() < 0.85][:70]
    aucs = np.array([[compute_test_auc(model, table) for table in tables] for model in models])
    _, tree_auc, linear_auc = aucs
    best_auc = aucs.max(0)
    assert (best_auc > 0.95).mean() > 0.1
    assert 0.1 < (best_auc < 0.8).mean() < 0.5
    assert (tree_auc > linear_auc + 0.03).mean() > 0.15
    assert (linear_auc > tree_auc + 0.03).mean() > 0.1


@pytest.mark.parametrize("family", FAMILY_PROBABILITIES, ids=lambda family: family.__name__)
def test_function_family_has_nonconstant_outputs(family, rng):
    outputs = family(rng, rng.normal(size=(200, 4)), np.full(4, 0.25), 3)
    assert outputs.shape == (200, 3)
    assert (outputs.std(0) > 1e-3).all()


def test_backbone_tasks_include_wide_weighted_many_class_and_regression_supports(rng):
    supports = [sample_backbone_task(rng, 100, torch.device("cpu")).support for _ in range(100)]
    assert any(support.x.shape[1] > 3 * support.x.shape[0] for support in supports)
    assert any((support.weight % 1).any() for support in supports)
    assert any(support.n_classes > 10 for support in supports)
    assert any(support.n_classes == 0 for support in supports)


def test_group_effect_depends_on_column_pair_but_not_on_single_column(rng):
    x = rng.integers(12, size=(5000, 2)).astype(float)
    effects = pd.Series(local_effects._apply_group_effects(rng, x, 1)[:, 0])
    assert (effects.groupby([x[:, 0], x[:, 1]]).nunique() == 1).all()
    assert effects.groupby(x[:, 0]).mean().var() < 0.3 * effects.var()


def test_prior_command_reports_statistics_of_real_table(tmp_path, rng, capsys, monkeypatch):
    monkeypatch.setattr(prior_statistics, "SYNTHETIC_TABLE_COUNT", 3)
    monkeypatch.setattr(prior_statistics, "MAX_ROWS", 300)
    X = pd.DataFrame({"kind": rng.choice(["a", "b"], 300), "size": rng.normal(size=300)})
    X.assign(target=X["kind"] == "a").to_parquet(tmp_path / "real.parquet")

    assert main(["prior", str(tmp_path / "real.parquet")]) == 0

    report = capsys.readouterr().out
    assert "| Categorical columns | 0.50 " in report
    assert "| R² of ridge regression | 1.00 " in report
