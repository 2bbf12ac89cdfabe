"""Plug-in regressors against their upstream packages, with small random checkpoints."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

from tabgrow import EncoderRecipe, Recipe, TabGrowClassifier, TabGrowRegressor, load, load_backbone
from tabgrow.backbones.quantiles import QUANTILE_LEVELS

ENCODERS = EncoderRecipe(paths=2, hidden=8, context_rows=40, check_rows=40, steps=1)
MODES = {
    "auto": "auto",
    "stacked": Recipe(
        whole_rows=40, context_rows=50, routings=1, encoders=replace(ENCODERS, through="vote")
    ),
    "beta": Recipe(routings=0, encoders=ENCODERS),
}
# The first 60 rows are the support, and the others are queries.
ROWS = np.random.default_rng(0).normal(3, 2, size=(70, 4)).astype(np.float32)
TARGET = 50 + 10 * ROWS[:60, 0]


@pytest.fixture(params=["tabpfn-v2", "tabicl-v2"])
def backbone_choice(request, checkpoints):
    return f"{request.param}:{checkpoints / request.param}-regressor.ckpt"


def predict_plugin_quantiles(name, path, make_support):
    plugin = load_backbone(f"{name}:{path}", regression=True)
    quantiles = plugin.predict(make_support(ROWS[:60], TARGET, 0), {}, torch.as_tensor(ROWS[60:]))
    assert quantiles.std(0).max() > 0.01  # constant predictions would make any comparison trivial
    return quantiles


def test_tabpfn_v2_quantiles_match_upstream_module(checkpoints, make_support):
    from tabpfn.model_loading import load_model

    path = checkpoints / "tabpfn-v2-regressor.ckpt"
    network, buckets, *_ = load_model(path=path, estimator_type="regressor")
    y = torch.as_tensor((TARGET - TARGET.mean()) / TARGET.std())
    logits = network(torch.as_tensor(ROWS)[:, None], y[:, None])[:, 0].detach() / 0.9
    z_scores = torch.stack([buckets.icdf(logits, float(level)) for level in QUANTILE_LEVELS], 1)
    expected = TARGET.mean() + TARGET.std() * z_scores
    assert_allclose(predict_plugin_quantiles("tabpfn-v2", path, make_support), expected, atol=2e-3)


def test_tabicl_quantiles_match_upstream_estimator(checkpoints, make_support):
    from tabicl import TabICLRegressor

    path = checkpoints / "tabicl-v2-regressor.ckpt"
    upstream = TabICLRegressor(
        model_path=path,
        allow_auto_download=False,
        n_estimators=1,
        norm_methods="none",
        use_amp=False,
        device="cpu",
    )
    upstream.fit(ROWS[:60], TARGET)
    expected = upstream.predict(ROWS[60:], "quantiles", QUANTILE_LEVELS.tolist())
    assert_allclose(predict_plugin_quantiles("tabicl-v2", path, make_support), expected, atol=2e-3)


def test_gradients_are_finite_with_column_constant_in_support(backbone_choice, make_support):
    x = torch.tensor(np.column_stack([ROWS, np.arange(70) == 65]).astype("f"), requires_grad=True)
    support = replace(make_support(ROWS[:60], TARGET, 0), x=x[:60])
    load_backbone(backbone_choice, regression=True).predict(support, {}, x[60:]).sum().backward()
    assert x.grad.isfinite().all()
    assert x.grad[:60].any()
    assert x.grad[60:].any()


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_sorted_quantiles_and_survives_save_and_load(
    backbone_choice, mode, customers, tmp_path
):
    X = customers[0][:70]
    model = TabGrowRegressor(mode=MODES[mode], backbone=backbone_choice).fit(X, 2 * X["noise"])
    quantiles = model.predict_quantiles(X[:10])
    assert (np.diff(quantiles) > 0).all()
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict_quantiles(X[:10]), quantiles, atol=1e-5)


def test_fit_rejects_checkpoint_for_other_task(backbone_choice):
    with pytest.raises(ValueError, match="does not support classification"):
        TabGrowClassifier(backbone=backbone_choice).fit(ROWS[:60], TARGET > 80)
    for classifier_choice in (backbone_choice.replace("-regressor", ""), "tabpfn-v1"):
        with pytest.raises(ValueError, match="does not support regression"):
            TabGrowRegressor(backbone=classifier_choice).fit(ROWS[:60], TARGET)


@pytest.mark.parametrize("real_backbone", os.environ.get("TABGROW_REAL_REGRESSORS", "").split())
def test_real_weights_are_accurate(real_backbone):
    X, y = load_diabetes(return_X_y=True)
    model = TabGrowRegressor(backbone=real_backbone).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.35
