"""Random sequences of calls keep the same rows as a plain table does."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import TabGrowClassifier, load

pytestmark = pytest.mark.filterwarnings("ignore:Ignored columns")

MIN_ROWS = 24
seeds = st.integers(0, 2**16)


class TrainingDataMachine(RuleBasedStateMachine):
    """The reference is `self.table`, with one row for each row that the model must hold."""

    def __init__(self, identity):
        super().__init__()
        self.identity, self.row_count = identity, 0
        self.roles = {"key": "id"} if identity == "declared" else {}
        self.features = ["income", "age", "plan", "country"]
        self.is_base_current = True

    def make_rows(self, count, seed):
        rng, start = np.random.default_rng(seed), self.row_count
        self.row_count += count
        numbers = np.arange(start, self.row_count)
        return pd.DataFrame(
            {
                # Pairs of keys differ only in case.
                "key": [f"{'kK'[number % 2]}{number // 2:04}" for number in numbers],
                "income": numbers + rng.uniform(0.1, 0.9, count),
                "age": np.where(rng.random(count) < 0.2, np.nan, rng.integers(18, 80, count)),
                "plan": rng.choice(["basic", "plus", "team"], count),
                "country": "US" if start == 0 else rng.choice(["US", "DE"]),
                "score": rng.normal(size=count) if "score" in self.features else np.nan,
                "label": (numbers + rng.integers(2, size=count) * (numbers > 5)) % 2.0,
                "weight": 1.0,
            },
            index=numbers,
        )

    def select_columns(self, rows):
        return rows[["key"] * (self.identity != "none") + self.features]

    def sample_rows(self, seed, count=4):
        # The first rows keep both classes and `age` in use.
        return self.table[6:].sample(count, random_state=seed).copy()

    def call_update(self, rows, weight=None):
        self.model = self.model.update(self.select_columns(rows), rows["label"], weight)
        self.is_base_current = True
        return self.model.change_

    @initialize(seed=seeds)
    def fit_first_rows(self, seed):
        self.table = self.make_rows(MIN_ROWS + 8, seed)
        self.model = TabGrowClassifier(mode="instant", roles=self.roles or None)
        self.model.fit(self.select_columns(self.table), self.table["label"])

    @rule(seed=seeds, resent_count=st.integers(0, 5))
    def append_rows_beside_known_ones(self, seed, resent_count):
        new = self.make_rows(6, seed)
        rows = pd.concat([new, self.sample_rows(seed, resent_count)]).sample(frac=1, random_state=0)
        change = self.call_update(rows)
        assert (change.added, change.repeated, change.relabelled) == (6, resent_count, 0)
        self.table = pd.concat([self.table, rows[rows.index.isin(new.index)]])

    @rule(seed=seeds)
    def correct_labels_and_weights(self, seed):
        rows = self.sample_rows(seed)
        rows["label"], rows["weight"] = 1 - rows["label"], rows["weight"] + 1
        assert self.call_update(rows, rows["weight"]).relabelled == len(rows)
        self.table.loc[rows.index] = rows

    @rule(seed=seeds)
    def fill_missing_values(self, seed):
        rows = self.sample_rows(seed, 8)
        rows["age"] = rows["age"].fillna(50)
        assert self.call_update(rows).added == 0
        self.table.loc[rows.index] = rows

    @rule(seed=seeds)
    def change_values(self, seed):
        """Only a declared ID overwrites values."""
        rows = self.sample_rows(seed, 2)
        rows["income"] = -np.arange(self.row_count, self.row_count + 2) - 0.3
        self.row_count += 2
        self.call_update(rows)
        if self.identity == "declared":
            self.table.loc[rows.index] = rows
        else:
            rows = rows.assign(weight=1.0).set_axis([self.row_count - 2, self.row_count - 1])
            self.table = pd.concat([self.table, rows])

    @precondition(lambda self: len(self.table) >= MIN_ROWS + 3)
    @rule(seed=seeds)
    def forget_rows(self, seed):
        rows = self.sample_rows(seed, 3)
        request = rows[["key"]] if self.identity == "declared" else self.select_columns(rows)
        self.model, self.is_base_current = self.model.forget(request), True
        assert self.model.change_.forgotten == 3
        self.table = self.table.drop(rows.index)

    @precondition(lambda self: "plan" in self.features)
    @rule()
    def drop_column(self):
        self.features.remove("plan")
        self.model, self.is_base_current = self.model.drop("plan"), True

    @rule(seed=seeds)
    def grow_on_new_rows(self, seed):
        self.features += [] if "score" in self.features else ["score"]
        if self.model.roles_.get("score") == "number" and not self.model.model_.stages:
            return  # it has become a base column
        rows = self.make_rows(8, seed)
        self.model = self.model.grow(self.select_columns(rows), rows["label"])
        self.table, self.is_base_current = pd.concat([self.table, rows]), False

    @rule()
    def save_and_load(self):
        self.model.save(buffer := io.BytesIO())
        self.model = load(io.BytesIO(buffer.getvalue()))

    @invariant()
    def check_stored_rows(self):
        data = self.model.model_.data
        assert_array_equal(data.y, self.table["label"])
        assert_array_equal(data.weight, self.table["weight"])
        for name in self.features:
            stored = pd.Series(data[name].to_pylist(), self.table.index, self.table[name].dtype)
            pd.testing.assert_series_equal(stored, self.table[name], check_names=False)

    @invariant()
    def compare_with_fresh_fit(self):
        if self.is_base_current:
            base_columns = [name for name in self.features if name != "score"]
            if not self.model.model_.stages:
                base_columns = self.features
            X = self.table[base_columns]
            fresh = TabGrowClassifier(mode="instant")
            fresh.fit(X, self.table["label"], self.table["weight"])
            assert_allclose(self.model.predict_proba(X[:5]), fresh.predict_proba(X[:5]), atol=1e-5)


@pytest.mark.parametrize("identity", ["declared", "inferred", "none"])
def test_model_holds_the_rows_of_a_reference_table(identity):
    limits = settings(max_examples=3, stateful_step_count=10)
    run_state_machine_as_test(lambda: TrainingDataMachine(identity), settings=limits)
