"""Records, dicts and sparse matrices are accepted as tables."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.frame import Frame
from tabgrow.data.roles.schema_inference import infer_frame_schema

X = pd.DataFrame({"n": [1.5, np.nan, 3], "c": ["a", "b", None], "mixed": [1, "x", True]})


def compute_features(table):
    frame = Frame(table)
    return infer_frame_schema(frame, np.ones(frame.n_rows))[1]


@pytest.mark.parametrize(
    "table",
    [
        *(X.to_dict(orient) for orient in ("records", "list", "dict", "series")),
        [row.dropna().to_dict() for _, row in X.iterrows()],
        list(X.itertuples(index=False)),
        X.to_records(index=False),
    ],
)
def test_records_and_dicts_equal_data_frame(table):
    assert Frame(table).names == list(X)
    assert_array_equal(compute_features(table), compute_features(X))
    subset = Frame(table).take([2, 0]).to_native()
    assert_array_equal(compute_features(subset), compute_features(X.iloc[[2, 0]]))


@pytest.mark.parametrize(
    "convert",
    [sparse.csr_matrix, sparse.coo_array, sparse.dok_array, pd.DataFrame.sparse.from_spmatrix],
)
def test_sparse_matrix_equals_dense_array(convert):
    dense = np.array([[0, 2.5], [1, 4], [3, 7]])
    table = convert(sparse.csr_matrix(dense))
    table = table.fillna(0) if hasattr(table, "fillna") else table
    assert_array_equal(compute_features(table), compute_features(dense))


@pytest.mark.parametrize(
    "table",
    [
        ["secret", 1],
        [["secret"], ["secret", 1]],
        [{"a": "secret"}, ["secret"]],
        {"a": ["secret"], "b": []},
        {"a": pd.Series(["secret", "b"]), "b": pd.Series([1, 2], [1, 0])},
        pd.Series(["secret"]),
        np.array([[777j]]),
        {"secret"},
        "secret",
        sparse.coo_array((10**6, 10**6)),
    ],
)
def test_error_message_does_not_contain_data(table):
    with pytest.raises((TypeError, ValueError)) as error:
        Frame(table)
    assert "secret" not in str(error.value)
    assert "777" not in str(error.value)


def test_model_fitted_on_array_warns_that_named_columns_are_matched_by_position():
    resolver = ColumnResolver([["x0", "x1"]], ["x0", "x1"], False, None, "Model")
    with pytest.warns(UserWarning, match="without column names.*by position"):
        assert resolver.resolve_query_columns(Frame({"b": 1, "a": 2}), {}) == {"x0": 0, "x1": 1}
    assert resolver.resolve_query_columns(Frame({"x1": 1, "x0": 2}), {}) == {"x0": 1, "x1": 0}
    assert resolver.resolve_query_columns(Frame(pd.DataFrame([[1, 2]])), {}) == {"x0": 0, "x1": 1}
