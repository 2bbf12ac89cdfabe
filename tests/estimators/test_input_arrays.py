"""Any memory layout of `X`, `y` and `sample_weight` works, and the model aliases none of them."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from tabgrow import TabGrowClassifier, TabGrowRegressor, load, mutual_information


@pytest.fixture(autouse=True)
def repeat_torch_warnings():
    """PyTorch warns about a read-only array only once per process by default."""
    previous = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(previous)


@pytest.fixture(params=["read_only", "memory_mapped", "negative_strides", "big_endian", "pandas"])
def convert_layout(request, tmp_path):
    def convert(array):
        match request.param:
            case "read_only":
                return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
            case "memory_mapped":
                np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
                return np.load(path, mmap_mode="r")
            case "negative_strides":
                return np.flip(np.flip(array).copy())
            case "big_endian":
                return array.astype(array.dtype.newbyteorder(">"))
        return pd.Series(array) if array.ndim == 1 else pd.DataFrame(array)

    return convert


def make_arrays(estimator_class, rng, dtype):
    X = rng.normal(size=(60, 3)).astype(dtype)
    y = X[:, 0] + X[:, 2] + rng.normal(size=60).astype(dtype)
    y = (y > 0).astype(np.int64) if estimator_class is TabGrowClassifier else y
    return X, y, rng.uniform(0.5, 2, 60)


def predict_scores(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


@cache
def fit_update_predict(estimator_class, dtype, convert):
    X, y, weights = make_arrays(estimator_class, np.random.default_rng(0), dtype)
    model = estimator_class(mode="instant")
    model.fit(convert(X[:40]), convert(y[:40]), convert(weights[:40]))
    model = model.update(convert(X[40:]), convert(y[40:]), sample_weight=convert(weights[40:]))
    return predict_scores(model, convert(X))


@pytest.mark.parametrize(
    ("estimator_class", "dtype"), [(TabGrowClassifier, np.float32), (TabGrowRegressor, np.float64)]
)
class TestEstimators:
    def test_layout_does_not_change_predictions(self, estimator_class, dtype, convert_layout):
        expected = fit_update_predict(estimator_class, dtype, np.copy)
        actual = fit_update_predict(estimator_class, dtype, convert_layout)
        assert_allclose(actual, expected, atol=1e-9)

    def test_model_does_not_alias_inputs(self, estimator_class, dtype, rng):
        arrays = make_arrays(estimator_class, rng, dtype)
        X, y, weights = (array.copy() for array in arrays)
        model = estimator_class(mode="instant").fit(X[:40], y[:40], weights[:40])
        assert all(map(np.array_equal, (X, y, weights), arrays, strict=True))
        expected = predict_scores(model.update(X[40:], y[40:]), X)
        for array in (X, y, weights):
            array[:20] = 1
        model.save(file := io.BytesIO())
        for candidate in (model, load(io.BytesIO(file.getvalue()))):
            actual = predict_scores(candidate.update(X[40:], y[40:]), arrays[0])
            assert_allclose(actual, expected, atol=1e-9)


def test_mutual_information_accepts_any_layout(convert_layout, rng):
    values = rng.normal(size=(80, 2))
    expected = mutual_information(values, values, steps=5)
    actual = mutual_information(convert_layout(values), convert_layout(values), steps=5)
    assert actual == pytest.approx(expected, abs=1e-3)
