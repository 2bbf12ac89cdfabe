import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tabgrow.backbones.quantiles import NORMAL_SCORES
from tabgrow.data.targets import RegressionTarget
from tabgrow.predictors.batching import merge_predictions
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.tasks.predictions import QuantilePrediction
from tabgrow.tasks.regression import RegressionTask


@pytest.fixture(scope="module")
def regression_task():
    labels = np.linspace(-100, 100, 201)
    return RegressionTask(RegressionTarget.fit(None, labels, np.ones(201))[0])


def make_normal_prediction(task, mean, std):
    encoded = task.target.encode((mean + std * NORMAL_SCORES).numpy())
    return task.make_prediction(torch.tensor(encoded)[None])


def test_classification_stacking_tempers_overconfident_model_and_prunes_noise(make_support, rng):
    first, second, noise = rng.normal(0, 1.5, size=(3, 4000))
    y = rng.random(4000) < 1 / (1 + np.exp(-first - second))
    logits = torch.tensor(np.stack([np.zeros((3, 4000)), [first, 2 * second, noise]], 2))
    rows = make_support(np.zeros((4000, 1)), y)
    weights = ClassificationTask().fit_stacking_weights(logits.log_softmax(2), rows, [1, 0, 0], 4)
    assert weights == pytest.approx([1, 0.5, 0], abs=0.08)
    assert weights[2] == 0


def test_regression_stacking_weights_are_inverse_variances(regression_task, make_support, rng):
    y = rng.normal(size=4000)
    means = y + rng.normal(size=(3, 4000)) * [[1], [2], [20]]
    outputs = torch.tensor(means)[..., None] + NORMAL_SCORES
    rows = make_support(np.zeros((4000, 1)), y, 0)
    weights = regression_task.fit_stacking_weights(outputs, rows, [1, 0, 0], 4)
    assert weights == pytest.approx([0.8, 0.2, 0], abs=0.03)
    assert sum(weights) == pytest.approx(1)


def test_shift_prediction_adds_mean_and_variance_of_normal_distribution(regression_task):
    prediction = make_normal_prediction(regression_task, mean=10, std=3)
    shift, variance = torch.tensor([[[5.0]], [[16.0]]]).double()
    shifted = regression_task.shift_prediction(prediction, shift, variance, torch.ones(1))
    expected = make_normal_prediction(regression_task, mean=15, std=5)
    assert_close(shifted.quantiles, expected.quantiles)
    assert_close(shifted.mean, expected.mean)


def test_mix_predictions_pools_quantiles_of_draws(regression_task):
    draws = [make_normal_prediction(regression_task, mean, 0.1) for mean in (-20, 40)]
    stacked = QuantilePrediction.from_predictions(lambda *arrays: torch.stack(arrays, 1), *draws)
    mixture = regression_task.mix_predictions(stacked)
    values = regression_task.target.decode(mixture.quantiles[0].numpy())
    assert values == pytest.approx([-20] * 16 + [40] * 16, abs=0.3)
    assert float(mixture.mean) == pytest.approx(10)


@given(st.lists(st.booleans(), min_size=1, max_size=20))
def test_merge_predictions_restores_row_order(flags):
    mask, values = torch.tensor(flags), torch.arange(len(flags))
    prediction = QuantilePrediction(values[:, None].repeat(1, 2), values)
    merged = merge_predictions([prediction.select_rows(~mask), prediction.select_rows(mask)], mask)
    assert_close(vars(merged), vars(prediction))
