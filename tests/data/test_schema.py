import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tabgrow import TabGrowClassifier
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.frame import Frame
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.schema import Schema
from tabgrow.persistence.migrations.columns import migrate_column, migrate_schema
from tabgrow.persistence.migrations.format_1 import _convert_schema


def encode_table(schema, table):
    return schema.encode(Frame(table), {name: index for index, name in enumerate(table.columns)})


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def classifier(table):
    return TabGrowClassifier(mode="instant").fit(table, table["a"] > 0)


@pytest.mark.parametrize("seed", range(5))
def test_features_are_invariant_to_row_order_column_order_and_duplicates(seed):
    rng = np.random.default_rng(seed)
    # The flags are permutations of each other, which makes them the hardest columns to order.
    columns = {f"flag{index}": rng.permutation(30) < 10 for index in range(4)}
    columns["number"] = rng.normal(size=30)
    columns["letter"] = rng.choice([*"abc"], 30)
    columns["day"] = pd.to_datetime(rng.integers(0, 999, 30), unit="D")
    X = pd.DataFrame(columns)
    counts = rng.integers(1, 4, 30)
    schema, x, _ = infer_frame_schema(Frame(X), counts / 7)
    assert schema.names == list(X.columns)

    rows = rng.permutation(np.repeat(np.arange(30), counts))
    shuffled = X.iloc[rows, rng.permutation(7)]
    assert_array_equal(infer_frame_schema(Frame(shuffled)).features, x[rows])
    assert_array_equal(infer_frame_schema(Frame(shuffled.to_numpy())).features, x[rows])
    deserialized = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    assert_array_equal(encode_table(deserialized, shuffled), x[rows])


def test_predict_matches_columns_by_name_and_warns_of_unknown_ones(classifier, table):
    query = table[["c", "b", "a"]].assign(extra=[[1]] * len(table)).rename(columns={"a": " A"})
    with pytest.warns(UserWarning, match="'extra'.*`grow`") as caught:
        assert_array_equal(classifier.predict_proba(query), classifier.predict_proba(table))
    assert len(caught) == 1


def test_predict_rejects_absent_and_duplicate_columns(classifier, table):
    with pytest.raises(ValueError, match=r"is missing columns .*'b'"):
        classifier.predict(table.drop(columns="b"))
    with pytest.raises(ValueError, match=r"more than one column named .*'a'"):
        classifier.predict(table.rename(columns={"c": "a"}))


def test_predict_matches_integer_column_labels_by_label(table):
    X = table.set_axis(range(3), axis=1)
    model = TabGrowClassifier(mode="instant").fit(X, X[0] > 0)
    assert_array_equal(model.predict_proba(X[[2, 0, 1]]), model.predict_proba(X))


def test_fit_rejects_labels_or_weights_with_a_permuted_index(classifier, table):
    y = table["a"] > 0
    model = TabGrowClassifier(mode="instant")
    with pytest.raises(ValueError, match=r"same index labels.*y\.loc\[X\.index\]"):
        model.fit(table.sort_values("b"), y)
    with pytest.raises(ValueError, match="X and sample_weight have the same index labels"):
        model.fit(table, y, table["b"].abs()[::-1])
    model.fit(table.set_axis(range(5, 35)), y)  # different labels pair up by position
    assert_array_equal(model.predict_proba(table), classifier.predict_proba(table))


def test_format_1_schema_accepts_values_in_other_formats():
    def make_record(name, role, words=(), parts=()):
        fields = {"words": list(words), "spelling": "", "parts": list(parts), "reason": ""}
        return {"name": name, "role": role} | fields

    columns = [
        make_record("rate", "number", ["5 kg"]),
        make_record("wait", "number"),
        make_record("flag", "number"),
        make_record("zip", "category", ["01234", "Köln"]),
        make_record("day", "date", parts=["days"]),
    ]
    stored = {"columns": columns, "origins": [0] * 5, "units": [1] * 5}
    schema = Schema.from_json(migrate_schema(_convert_schema(stored)))
    query = pd.DataFrame(
        {
            "rate": ["50%", "0.5", "5 kg"],
            "wait": pd.to_timedelta([1, 2, 3], "min"),
            "flag": ["yes", "N", "true"],
            "zip": [1234, "KÃ¶ln", "NA"],
            "day": ["1970-01-02", "1970-01-02T14:00+02:00", "NA"],
        }
    )
    expected = [[0.5, 60, 1, 0, 1], [0.5, 120, 0, 1, 1.5], [np.nan, 180, 1, np.nan, np.nan]]
    assert_array_equal(encode_table(schema, query), expected)


@pytest.mark.parametrize(
    ("stored_text", "expected"),
    [
        ("it gives the target away", "target leakage"),
        ("too little evidence", "too little evidence"),
        ('a copy of "it\'s {x}\\n"', 'a copy of "it\'s {x}\\n"'),
    ],
)
def test_migrate_column_converts_reason_text_to_code(stored_text, expected):
    migrated = migrate_column({"name": "c", "role": "ignored", "reason": stored_text})
    assert ExclusionReason.from_json(migrated["reason"]).description == expected
