import io

import numpy as np
import pandas as pd
import pytest

from tabgrow import load


@pytest.fixture(scope="session")
def make_accounts():
    def make_table(row_count, seed):
        """Return numbers, a date, a category and missing values, and a score for each row."""
        rng = np.random.default_rng(seed)
        minutes = rng.gamma(3, 40, row_count)
        plan = rng.choice(["basic", "plus", "team"], row_count)
        age = pd.to_timedelta(rng.integers(15_000, size=row_count), "D")
        X = pd.DataFrame({"minutes": minutes, "plan": plan, "born": pd.Timestamp("1960") + age})
        X["calls"] = rng.poisson(3, row_count).astype(float)
        X["noise"] = rng.normal(size=row_count)
        score = X["minutes"] / 50 + 1.5 * (X["plan"] == "plus") - 0.5 * X["calls"] - 1.4
        X.loc[rng.random(row_count) < 0.1, "noise"] = np.nan
        return X, (score + 0.6 * rng.normal(size=row_count)).rename("left")

    return make_table


@pytest.fixture(scope="session")
def reload_model():
    def save_and_load(model):
        model.save(buffer := io.BytesIO())
        return load(io.BytesIO(buffer.getvalue()))

    return save_and_load
