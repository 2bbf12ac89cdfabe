"""Limits on time and memory. A mock clock advances by one second at each reading."""

import itertools
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tabgrow import EncoderRecipe, Recipe, TabGrowClassifier, load
from tabgrow.ensemble.cache import SizeBoundedCache, get_context_nbytes
from tabgrow.ensemble.runtime import RAW_VIEW

ROUTED = Recipe(whole_rows=100, context_rows=120, rounds=3)
ENDLESS = EncoderRecipe(paths=1, hidden=16, latent=4, through="vote", steps=10**6, patience=10**6)


def list_built_flags(model):
    """Return whether each routed context of the raw features is built."""
    return [
        partition.context is not None
        for member in model.ensemble_.members
        if member.view_index is RAW_VIEW and member.router
        for partition in member.partitions
    ]


def test_contexts_over_memory_budget_are_built_on_demand(customers, unseen_customers, tmp_path):
    # On one thread, a context rounds identically whenever it is built.
    recipe = replace(ROUTED, routings=1)
    eager = TabGrowClassifier(mode=recipe, n_jobs=1).fit(*customers)
    lazy = TabGrowClassifier(mode=replace(recipe, context_mib=0), n_jobs=1).fit(*customers)
    assert set(list_built_flags(eager)) == {True}
    assert set(list_built_flags(lazy)) == {False}
    lazy.save(tmp_path / "model")
    loaded = load(tmp_path / "model").set_params(n_jobs=1)
    expected = eager.predict_proba(unseen_customers[0])
    for model in (lazy, loaded, pickle.loads(pickle.dumps(lazy))):
        assert_allclose(model.predict_proba(unseen_customers[0]), expected, atol=1e-9)
        assert model.ensemble_.runtime.built_contexts.entries.currsize == 0


@pytest.mark.parametrize("time_limit", [1, 60])
def test_time_limit_stops_endless_training_with_accurate_model(
    time_limit, customers, unseen_customers, monkeypatch
):
    monkeypatch.setattr("tabgrow.utils.deadline.monotonic", itertools.count().__next__)
    recipe = replace(ROUTED, encoders=ENDLESS)
    model = TabGrowClassifier(mode=recipe, time_limit=time_limit).fit(*customers)
    assert all(list_built_flags(model)) == (time_limit == 60)
    assert model.score(*unseen_customers) > 0.9


@given(st.lists(st.integers(0, 5), max_size=30))
def test_cache_keeps_most_recent_contexts_within_budget(keys):
    cache, recent_keys = SizeBoundedCache(12, get_context_nbytes), []
    created_keys = []

    def create_context(key):
        created_keys.append(key)
        return {"key": torch.tensor(key).int()}

    for key in keys:
        created_keys.clear()
        context = cache.get_or_create(key, lambda key=key: create_context(key))
        assert int(context["key"]) == key
        assert created_keys == ([] if key in recent_keys else [key])
        recent_keys = [*(other for other in recent_keys if other != key), key][-3:]
        assert cache.entries.currsize == 4 * len(recent_keys)
