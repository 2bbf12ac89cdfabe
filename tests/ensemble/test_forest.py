"""Extremely randomized trees as flat arrays, and as a member."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from tabgrow import Recipe, SolveRecipe, TabGrowClassifier
from tabgrow.ensemble.forest_member import ForestMember
from tabgrow.features.forest import train_forest

SOLVE = SolveRecipe(rounds=2, tuning_rows=60, ascents=0, routings=0, max_rows=60)
RECIPE = Recipe(whole_rows=100, solve=SOLVE, forest_trees=20)


def list_forests(model):
    return [member for member in model.ensemble_.members if isinstance(member, ForestMember)]


@given(seed=st.integers(0, 10**6), class_count=st.sampled_from([0, 2, 5]))
def test_flat_arrays_predict_as_scikit_learn_does(make_support, seed, class_count):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(160, 4)).round(rng.integers(3)).astype(np.float32)
    x[rng.random(x.shape) < rng.choice([0, 0.2])] = np.nan
    y = rng.integers(class_count, size=100) if class_count else rng.normal(size=100)
    tree_type = ExtraTreeClassifier if class_count else ExtraTreeRegressor
    trees, fit_tree = [], tree_type.fit

    def record_tree(self, *args):
        trees.append(self)
        return fit_tree(self, *args)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tree_type, "fit", record_tree)
        forest = train_forest(make_support(x[:100], y, class_count, rng.uniform(1, 3, 100)), 3, 0)
    forest.validate_state(feature_count=4)
    x[-5:, 0] = np.nan
    values = forest.predict_values(torch.as_tensor(x)).numpy()
    expected = [tree.predict_proba(x) if class_count else tree.predict(x) for tree in trees]
    assert_allclose(values if class_count else values[:, 0], np.mean(expected, 0), atol=1e-6)


def test_forest_of_single_leaves_and_absent_classes_predicts_class_fractions(make_support):
    forest = train_forest(make_support(np.ones((4, 2)), [0, 2, 2, 2], n_classes=4), 2, seed=0)
    assert_allclose(forest.predict_values(torch.zeros(3, 2)), [[0.25, 0, 0.75, 0]] * 3)
    assert forest.predict_values(torch.zeros(0, 2)).shape == (0, 4)


def test_forest_with_a_cycle_is_rejected(make_support, rng):
    forest = train_forest(make_support(rng.normal(size=(50, 2)), rng.integers(2, size=50)), 1, 0)
    forest.children[1, 0] = 0
    with pytest.raises(IndexError, match="precedes its parent"):
        forest.validate_state(feature_count=2)


def test_forest_learns_near_duplicates_and_update_retrains_it(rng):
    centers, labels = rng.normal(size=(160, 3)), rng.integers(2, size=160)

    def sample_rows(clusters):
        return centers[clusters] + rng.normal(0, 0.01, (len(clusters), 3)), labels[clusters]

    old_clusters, new_clusters = np.arange(150), np.arange(150, 160)
    model = TabGrowClassifier(mode=RECIPE).fit(*sample_rows(old_clusters.repeat(6)))
    assert len(list_forests(model)[0].forest.roots) == 20
    assert model.score(*sample_rows(old_clusters)) > 0.95
    updated = model.update(*sample_rows(new_clusters.repeat(6)))
    assert updated.score(*sample_rows(new_clusters)) == 1
