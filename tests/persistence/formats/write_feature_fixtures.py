"""Write models that together use every optional field of the installed tabgrow's file format.

Run it once with a release whose format is new: `python write_feature_fixtures.py ARCHIVE`. The
tests open that archive in every later release, so it is never written again.
"""

import io
import json
import sys
import tarfile
import warnings

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import tabgrow
from tabgrow import TabGrowClassifier, TabGrowRegressor, TabIIRecipe

QUERY_COUNT = 16
WORDS = "account bill call data email fee gift help item job key line mail note offer".split()
TYPED_COLUMNS = "order_id born note tier weight serial city shift rooms".split()


def make_orders(row_count, seed):
    """A column of every type, and a numeric target. `RandomState` is stable across releases."""
    rng = np.random.RandomState(seed)
    tier, signal = rng.randint(3, size=row_count), rng.normal(size=row_count)
    weight, customer = rng.uniform(1, 9, row_count).round(2), rng.randint(30, size=row_count)
    notes = [[*rng.choice(WORDS, 4), "refund" if value > 0 else "thanks"] for value in signal]
    X = pd.DataFrame(
        {
            "order_id": [f"A-{seed}-{index:04}" for index in range(row_count)],
            "born": pd.Timestamp("1960") + pd.to_timedelta(rng.randint(9999, size=row_count), "D"),
            "note": [" ".join(words) for words in notes],
            "tier": pd.Categorical.from_codes(tier, ["low", "mid", "high", "top"], ordered=True),
            "weight": [f"{value} kg" for value in weight],
            "serial": 2**60 + rng.permutation(3 * row_count)[:row_count],
            "city": rng.choice(["Zürich", "Łódź", "Lyon"], row_count),
            "shift": 3,
            "rooms": np.where(np.arange(row_count) == 5, "many", rng.randint(1, 9, row_count)),
            "customer": [f"Customer {seed}-{index}" for index in customer],
            "score": (signal + weight / 3 + rng.normal(0, 0.3, row_count)).round(3),
            "rating": (tier + rng.normal(0, 0.3, row_count)).round(3),
        }
    )
    return X, pd.Series(tier + weight / 3 + signal, name="value")


def make_sales(row_count, seed, day_count):
    """Store levels, and a trend or a season. Seeds above 0 add days and stores."""
    rng = np.random.RandomState(seed)
    day = rng.randint(day_count + 200 * bool(seed), size=row_count)
    store, price = rng.randint(14 + 4 * bool(seed), size=row_count), rng.normal(size=row_count)
    date = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    X = pd.DataFrame({"store_id": [f"S{index}" for index in store], "date": date, "price": price})
    level = day / 200 if day_count > 730 else 2 * np.sin(day / 40)
    return X, pd.Series(3 * np.sin(store) + level + price + rng.normal(0, 0.2, row_count))


def make_pairs(row_count, seed):
    """The target depends on each pair of two codes."""
    rng = np.random.RandomState(seed)
    first, second = rng.randint(24, size=(2, row_count))
    X = pd.DataFrame({"origin": first, "route": second})
    X["load"] = rng.normal(size=row_count)
    effects = np.random.RandomState(99).normal(size=(24, 24))
    return X, pd.Series(effects[first, second] + X["load"] + rng.normal(0, 0.5, row_count))


def make_balances(row_count, seed, scale=1):
    """The target depends on the difference of two nearly equal amounts."""
    rng = np.random.RandomState(seed)
    owed, shortfall = rng.lognormal(6, 1, row_count), rng.normal(size=row_count)
    X = pd.DataFrame(
        {"owed": owed, "paid": owed - scale * shortfall, "age": rng.normal(size=row_count)}
    )
    return X, pd.Series(shortfall + rng.normal(0, 0.3, row_count) > 0)


def make_duplicates(row_count, seed):
    """Few distinct rows, each with its own class rate."""
    rng = np.random.RandomState(seed)
    plan, region = rng.randint(4, size=(2, row_count))
    rates = np.random.RandomState(99).uniform(size=(4, 4))
    X = pd.DataFrame({"plan": plan, "region": np.array(list("NSEW"))[region]})
    return X, pd.Series(rng.uniform(size=row_count) < rates[plan, region])


def make_external_estimator():
    X, y = make_orders(150, 0)
    selector = make_column_transformer(("passthrough", ["rating"]))
    return make_pipeline(selector, LogisticRegression()).fit(X[["rating", "city"]], y > 2.7)


def make_queries(name):
    """Rows that the model of this name was not fitted on."""
    factories = {
        "long-forecast": lambda count, seed: make_sales(count, seed, 1100),
        "short-forecast": lambda count, seed: make_sales(count, seed, 300),
        "group-effects": make_pairs,
        "interactions": make_balances,
        "duplicates": make_duplicates,
        "forest-and-network": make_balances,
    }
    return factories.get(name, make_orders)(QUERY_COUNT, 9)[0]


def fit_models():
    (X, y), (later_X, later_y), (last_X, last_y) = (make_orders(150, seed) for seed in range(3))
    typed = TabGrowRegressor(mode="instant", roles={"serial": "number"}).fit(X[TYPED_COLUMNS], y)
    base = TabGrowClassifier(mode="instant").fit(X[["city", "born"]], y > 2.7)
    first_stage = base.grow(later_X[["city", "born", "customer", "score"]], later_y > 2.7)
    stage_columns = ["city", "born", "score", "rating"]
    tabii = TabIIRecipe(width=8, blocks=1, batch_rows=24, steps=20)
    updated = typed.drop("city").update(later_X[TYPED_COLUMNS].drop(columns="born"), later_y)
    with_effects = tabgrow.Recipe(rounds=3, combinations=True)
    external_columns = ["rating", "city", "born", "note", "score"]
    with_all_members = tabgrow.Recipe(
        whole_rows=100,
        solve=tabgrow.SolveRecipe(rounds=2, ascents=0, routings=0, max_rows=10),
        forest_trees=8,
        networks=tabgrow.NetworkRecipe(count=1, max_steps=100, max_unexplained=2),
    )
    stacked = TabGrowClassifier(mode=with_all_members).fit(*make_balances(300, 0, scale=300))
    assert {"forest", "network"} < {member.type_tag for member in stacked.ensemble_.members}
    return {
        "forest-and-network": stacked,
        "column-types": typed,
        "compact-column-types": typed.compact(),
        "updated": updated,
        "long-forecast": TabGrowRegressor(mode="instant").fit(*make_sales(300, 0, 1100)),
        "short-forecast": TabGrowRegressor(mode="instant").fit(*make_sales(300, 0, 300)),
        "group-effects": TabGrowRegressor(mode=with_effects).fit(*make_pairs(1200, 0)),
        "interactions": TabGrowClassifier().fit(*make_balances(2100, 0)),
        "duplicates": TabGrowClassifier().fit(*make_duplicates(600, 0)),
        "grown-by-entity": first_stage,
        "two-stages": first_stage.grow(
            last_X[stage_columns], (last_y > 2.7)[:100].reindex(y.index)
        ),
        "tabii-prompt": base.grow(later_X[stage_columns], method=tabii),
        "external": tabgrow.grow(
            make_external_estimator(), later_X[external_columns], later_y > 2.7
        ),
    }


def predict_outputs(model, X):
    X = X[model.feature_names_in_]
    if hasattr(model, "predict_quantiles"):
        return np.column_stack(model.predict_with_quantiles(X, (0.1, 0.5, 0.9)))
    return model.predict_proba(X)


def describe_model(model):
    """The public attributes that a file must restore."""
    growth, change = getattr(model, "growth_", None), getattr(model, "change_", None)
    return {
        "roles": model.roles_,
        "set_aside": model.set_aside_,
        "growth": growth and vars(growth),
        "change": change and vars(change),
    }


def write_archive(path):
    contents, expected = {}, {}
    for name, model in fit_models().items():
        model.save(buffer := io.BytesIO())
        contents[f"{name}.tabgrow"] = buffer.getvalue()
        outputs = predict_outputs(model, make_queries(name))
        expected[name] = describe_model(model) | {"outputs": outputs.round(7).tolist()}
    contents["expected.json"] = json.dumps(expected).encode()
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for name, content in contents.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):  # on excluded and absent columns
        write_archive(sys.argv[1])
