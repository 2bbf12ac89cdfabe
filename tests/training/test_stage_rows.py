"""Screening of new columns, and the grouping of a stage's rows for validation."""

import numpy as np
import pandas as pd
import pytest
import torch

from tabgrow import TabGrowClassifier
from tabgrow.adaptation.stage_rows import StageRows
from tabgrow.training.validation_groups import find_validation_groups


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["age", "dose"])
    X["plan"] = rng.choice(["basic", "plus", "team"], row_count)
    X["marker"] = X["age"] + rng.normal(0, 0.5, row_count)
    return X, X["marker"].to_numpy() > 0


@pytest.fixture(scope="module")
def base_model():
    X, y = make_table(100, seed=0)
    return TabGrowClassifier(mode="instant").fit(X.drop(columns="marker"), y)


@pytest.mark.parametrize("varying_columns", [[], ["dose"]], ids=["duplicates", "repeated visits"])
def test_new_column_is_no_duplicate_because_rows_repeat(base_model, varying_columns):
    X = make_table(100, seed=1)[0].iloc[np.repeat(range(100), 3)].reset_index(drop=True)
    X[varying_columns] = make_table(300, seed=2)[0][varying_columns]
    assert "marker" in base_model.grow(X).growth_.used


def test_recoded_base_columns_are_excluded_as_duplicates(base_model):
    X, _ = make_table(100, seed=1)
    X = X.assign(
        birth=-np.exp(X["age"]), plan_code=X["plan"].map({"basic": 2, "plus": 0, "team": 1})
    )
    assert base_model.grow(X).set_aside_ == {
        "birth": "a copy of 'age'",
        "plan_code": "a copy of 'plan'",
    }


def test_row_without_group_is_its_own_validation_group(base_model):
    group = torch.cat([torch.full((10,), torch.nan), torch.arange(10.0).repeat(3)]).double()
    x, indices = torch.zeros(40, 1), torch.arange(40)
    rows = StageRows(None, indices, x, x, x[:, :0], group, group * torch.nan, group)
    groups = find_validation_groups(base_model.model_, rows, indices % 2)
    assert groups.group_ids.bincount().tolist() == [1] * 10 + [3] * 10
