"""Plug-in backbones against their upstream packages, with small random checkpoints."""

import os
import random
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits

from tabgrow import ClassRecipe, EncoderRecipe, Recipe, TabGrowClassifier, load, load_backbone
from tabgrow.backbones.plugins.checkpoints import PLUGINS
from tabgrow.backbones.plugins.tabpfn_v1 import OFFICIAL_CONFIG, TabPFNv1
from tabgrow.backbones.quantiles import QUANTILE_LEVELS
from tabgrow.cli import main
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.encoders.training import EncoderTrainer
from tabgrow.tasks.classification import ClassificationTask

V1_PACKAGE_DIRECTORY = Path(sys.prefix, "tabpfn-v1")  # `make test` installs tabpfn 0.1.11 there
ENCODERS = EncoderRecipe(paths=2, hidden=8, context_rows=40, check_rows=40, steps=1)
BETA = Recipe(routings=0, encoders=ENCODERS, classes=ClassRecipe(length=4))
ROUTED = Recipe(whole_rows=40, context_rows=50, routings=1)
MODES = {
    "instant": "instant",
    "auto": "auto",
    "routed": ROUTED,
    "stacked": replace(ROUTED, encoders=replace(ENCODERS, through="vote")),
    "beta": BETA,
    "fine_tuned": replace(BETA, encoders=replace(ENCODERS, backbone_learning_rate=0.01)),
}

# The first 60 rows are the support, and the others are queries. The last column is constant.
CLEAN_X = (np.random.default_rng(0).normal(size=(70, 5)) * [1, 10, 0.1, 1, 0] + 3).astype("f")
DIRTY_X = CLEAN_X.copy()
DIRTY_X[[3, 65], 0] = np.nan
DIRTY_X[[5, 66], 1] = [900, -500]
LABELS = np.arange(60) % 3


@pytest.fixture(scope="module")
def checkpoint_directory(checkpoints):
    """The `checkpoints` directory, with a TabPFN v1 checkpoint and its upstream predictions."""
    np.savez(checkpoints / "rows.npz", x=DIRTY_X[:60], y=LABELS, queries=DIRTY_X[60:])
    assert V1_PACKAGE_DIRECTORY.is_dir(), "Run `make test` once to install the TabPFN v1 package."
    script = Path(__file__).with_name("tabpfn_v1_reference.py")
    environment = os.environ | {"PYTHONPATH": str(V1_PACKAGE_DIRECTORY)}
    subprocess.run([sys.executable, script, checkpoints], env=environment, check=True)
    return checkpoints


@pytest.fixture(scope="module", params=list(PLUGINS))
def backbone_choice(request, checkpoint_directory):
    return f"{request.param}:{checkpoint_directory / request.param}.ckpt"


@pytest.fixture(scope="module")
def plugin(backbone_choice):
    return load_backbone(backbone_choice)


def predict_outputs(backbone, support, x):
    return backbone.predict(support, backbone.build_context(support), torch.as_tensor(x))


def predict_plugin_proba(directory, name, x, make_support):
    plugin = load_backbone(f"{name}:{directory / name}.ckpt")
    proba = predict_outputs(plugin, make_support(x[:60], LABELS, 3), x[60:]).softmax(1)
    assert proba.std(0).min() > 2e-4  # constant predictions would make any comparison trivial
    return proba


def test_tabpfn_v1_matches_upstream_estimator(checkpoint_directory, make_support):
    proba = predict_plugin_proba(checkpoint_directory, "tabpfn-v1", DIRTY_X, make_support)
    assert_allclose(proba, np.load(checkpoint_directory / "proba.npy"), atol=1e-5)


def test_tabpfn_v1_official_config_has_upstream_parameter_count():
    with torch.device("meta"):
        network = TabPFNv1(OFFICIAL_CONFIG)
    assert sum(parameter.numel() for parameter in network.parameters()) == 25_821_706


def test_tabpfn_v2_matches_upstream_module(checkpoints, make_support):
    from tabpfn.model_loading import load_model

    upstream = load_model(path=checkpoints / "tabpfn-v2.ckpt", estimator_type="classifier")[0]
    x = torch.as_tensor(DIRTY_X[:, [0, 2, 3]])
    y = torch.as_tensor(LABELS).float()
    expected = (upstream(x[:, None], y[:, None])[:, 0, :3].detach() / 0.9).softmax(1)
    proba = predict_plugin_proba(checkpoints, "tabpfn-v2", x, make_support)
    assert_allclose(proba, expected, atol=1e-5)


def test_tabicl_matches_upstream_estimator(checkpoints, make_support):
    from tabicl import TabICLClassifier

    x = np.where(np.isnan(DIRTY_X), CLEAN_X, DIRTY_X)
    upstream = TabICLClassifier(
        model_path=checkpoints / "tabicl-v2.ckpt",
        allow_auto_download=False,
        n_estimators=1,
        norm_methods="none",
        use_amp=False,
        device="cpu",
    )
    expected = upstream.fit(x[:60], LABELS).predict_proba(x[60:])
    proba = predict_plugin_proba(checkpoints, "tabicl-v2", x, make_support)
    assert_allclose(proba, expected, atol=2e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "class_name"), [("tabpfn", "TabPFNClassifier"), ("tabicl", "TabICLClassifier")]
)
def test_with_views_matches_default_upstream_classifier(
    package, class_name, checkpoints, make_support
):
    path = checkpoints / f"{package}-v2.ckpt"
    y = np.sort(LABELS)
    upstream = getattr(import_module(package), class_name)(model_path=path, device="cpu")
    expected = upstream.fit(DIRTY_X[:60], y).predict_proba(DIRTY_X[60:])

    plugin = load_backbone(f"{package}-v2:{path}")
    support = make_support(DIRTY_X[:60], y, 3)
    multi_view = predict_outputs(plugin.with_views(), support, DIRTY_X[60:]).softmax(1)
    single_view = predict_outputs(plugin, support, DIRTY_X[60:]).softmax(1)
    assert_allclose(multi_view, expected, atol=1e-4)
    assert not np.allclose(single_view, expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "class_name", "levels_parameter"),
    [("tabpfn", "TabPFNRegressor", "quantiles"), ("tabicl", "TabICLRegressor", "alphas")],
)
def test_with_views_matches_default_upstream_regressor(
    package, class_name, levels_parameter, checkpoints, make_support
):
    path = checkpoints / f"{package}-v2-regressor.ckpt"
    y = np.sort(CLEAN_X[:60, 0])
    upstream = getattr(import_module(package), class_name)(model_path=path, device="cpu")
    upstream.fit(DIRTY_X[:60], y)
    lowest_level = {levels_parameter: QUANTILE_LEVELS[:1].tolist()}
    expected = np.ravel(upstream.predict(DIRTY_X[60:], output_type="quantiles", **lowest_level))

    plugin = load_backbone(f"{package}-v2:{path}")
    support = make_support(DIRTY_X[:60], y, 0)
    multi_view = predict_outputs(plugin.with_views(), support, DIRTY_X[60:])
    single_view = predict_outputs(plugin, support, DIRTY_X[60:])
    assert_allclose(multi_view[:, 0], expected, atol=1e-4)
    assert not np.allclose(single_view[:, 0], expected, atol=1e-3)


def test_tabpfn_v1_contexts_stay_within_row_limit(checkpoint_directory, rng):
    plugin = load_backbone(f"tabpfn-v1:{checkpoint_directory / 'tabpfn-v1.ckpt'}")
    support_sizes = []
    plugin.register_forward_pre_hook(lambda _, inputs: support_sizes.append(len(inputs[1])))
    x = rng.normal(size=(1900, 2))
    model = TabGrowClassifier(backbone=plugin).fit(x, x[:, 0] > 0, rng.integers(1, 4, 1900))
    model.predict(x[:5])
    assert 1000 < max(support_sizes) <= 1024
    partitions = model.ensemble_.members[0].partitions
    row_indices = torch.cat([partition.selection.row_indices for partition in partitions])
    assert len(row_indices.unique()) == 1900


def test_absent_classes_do_not_change_other_log_probabilities(plugin, make_support):
    expected = predict_outputs(plugin, make_support(CLEAN_X[:60], LABELS, 3), CLEAN_X[60:])
    sparse_labels = np.array([0, 1, 3])[LABELS]
    log_proba = predict_outputs(plugin, make_support(CLEAN_X[:60], sparse_labels, 5), CLEAN_X[60:])
    assert_allclose(log_proba[:, [0, 1, 3]], expected)
    assert log_proba.softmax(1)[:, [2, 4]].max() < 1e-4


def test_constant_columns_give_finite_gradients_and_independent_queries(plugin, make_support):
    rows = DIRTY_X.copy()
    rows[60, 4] = 7  # the last column is now constant only in the support
    rows[61, 2] = np.inf
    rows[:60, 3] = np.where(LABELS == 0, np.nan, 1)
    x = torch.tensor(rows, requires_grad=True)
    support = replace(make_support(rows[:60], LABELS, 3), x=x[:60])
    logits = predict_outputs(plugin.eval(), support, x[60:])
    logits[:, 0].sum().backward()
    assert x.grad.isfinite().all()
    assert x.grad[:60].any()
    assert x.grad[60:].any()
    single_query_logits = predict_outputs(plugin, support, x[62:63])
    assert_allclose(single_query_logits.detach(), logits[2:3].detach(), atol=1e-5)


def test_constant_support_predicts_class_priors(plugin, make_support):
    support = make_support(np.ones((60, 2)), LABELS > 0)
    proba = predict_outputs(plugin, support, DIRTY_X[60:, :2]).exp()
    assert_allclose(proba[:, 0], 1 / 3, rtol=1e-5)


def test_double_weight_equals_duplicate_row(plugin, make_support):
    indices = np.r_[np.arange(60), np.arange(20)]
    duplicated = make_support(CLEAN_X[indices], LABELS[indices], 3)
    weighted = make_support(CLEAN_X[:60], LABELS, 3, weight=np.bincount(indices) / 7)
    unweighted = make_support(CLEAN_X[:60], LABELS, 3)
    expected = predict_outputs(plugin, duplicated, CLEAN_X[60:])
    assert_allclose(predict_outputs(plugin, weighted, CLEAN_X[60:]), expected, atol=1e-4)
    assert not torch.allclose(predict_outputs(plugin, unweighted, CLEAN_X[60:]), expected)


def test_gradients_reach_every_encoder_parameter(plugin, make_support):
    table = make_support(DIRTY_X[:60], LABELS, 3)
    generator = torch.Generator().manual_seed(0)
    scaler = InputScaler.from_features(table.x, table.categorical)
    encoders = EncoderEnsemble(table, scaler, plugin, ENCODERS, ClassRecipe("none"), generator)

    EncoderTrainer(encoders, table, ClassificationTask(), plugin).step(torch.arange(60), generator)

    assert encoders.columns(table.x, 0).shape[1] == plugin.limits.latent
    for parameter in encoders.parameters():
        assert parameter.grad.isfinite().all()
        assert parameter.grad.any()
    assert all(parameter.grad is None for parameter in plugin.parameters())


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_batch_independent_and_survives_save_and_load(
    backbone_choice, mode, customers, tmp_path
):
    X, y = customers
    rng_state = torch.random.get_rng_state()
    model = TabGrowClassifier(mode=MODES[mode], backbone=backbone_choice).fit(X[:70], y[:70])
    assert torch.equal(torch.random.get_rng_state(), rng_state)
    proba = model.predict_proba(X[65:75])
    assert_allclose(proba.sum(1), 1)
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict_proba(X[69:71]), proba[4:6], atol=1e-5)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(classes=ClassRecipe(length=4)),
        replace(BETA, classes=ClassRecipe("codes", length=4)),
        replace(BETA, classes=ClassRecipe("head", length=4)),
    ],
    ids=["code_per_context", "task_per_encoder", "output_head"],
)
def test_classes_above_limit_get_positive_probability(plugin, recipe, rng):
    x = rng.normal(size=(65, 3))
    y = np.arange(65) % 13
    model = clone(TabGrowClassifier(mode=recipe, backbone=plugin)).fit(x, y)
    proba = model.predict_proba(x[:13])
    assert proba.shape == (13, 13)
    assert_allclose(proba.sum(1), 1)
    assert proba.min() > 1e-4


def test_predict_command_rejects_other_weights_and_accepts_moved_file(
    checkpoint_directory, customers, tmp_path, capsys
):
    original, moved, modified = (tmp_path / name for name in ("original", "moved", "modified"))
    checkpoint = torch.load(checkpoint_directory / "tabpfn-v1.ckpt")
    torch.save(checkpoint, original)
    checkpoint[0]["module.encoder.bias"] += 0.01
    torch.save(checkpoint, modified)
    table, model, output = (str(tmp_path / name) for name in ("train.csv", "model", "output.csv"))
    X, y = customers
    X.assign(y=y)[:100].to_csv(table, index=False)
    fit_command = ["fit", table, "--target", "y", "-o", model]
    assert main([*fit_command, f"--backbone=tabpfn-v1:{original}"]) == 0
    original.rename(moved)

    predict_command = ["predict", model, table, "-o", output]
    for options, message in [
        ([], "no tabpfn-v1 checkpoint at"),
        ([f"--backbone=tabpfn-v1:{modified}"], "backbone with fingerprint 'tabpfn-v1 "),
        (["--backbone=builtin"], "backbone with fingerprint 'tabpfn-v1 "),
    ]:
        assert main([*predict_command, *options]) == 1
        assert message in capsys.readouterr().err
    assert main([*predict_command, f"--backbone=tabpfn-v1:{moved}"]) == 0
    assert len(pd.read_csv(output)) == 100


@pytest.mark.parametrize("name", PLUGINS)
def test_load_backbone_rejects_invalid_checkpoint(name, checkpoint_directory, tmp_path):
    marker_path = tmp_path / "marker"

    class ExecutableObject:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    torch.save({"config": ExecutableObject()}, tmp_path / "executable")
    (tmp_path / "html").write_text("<html>Access denied</html>")
    (tmp_path / "truncated").write_bytes(
        (checkpoint_directory / f"{name}.ckpt").read_bytes()[:5000]
    )
    for file_name in ("executable", "html", "truncated"):
        with pytest.raises(ValueError, match="is truncated, is not a checkpoint, or contains"):
            load_backbone(f"{name}:{tmp_path / file_name}")
    assert not marker_path.exists()
    for other_name in set(PLUGINS) - {name}:
        with pytest.raises(ValueError, match=f"not a {name} checkpoint"):
            load_backbone(f"{name}:{checkpoint_directory / other_name}.ckpt")


def test_download_is_cached_and_failure_reports_url_and_path(
    checkpoint_directory, tmp_path, monkeypatch
):
    handler = partial(SimpleHTTPRequestHandler, directory=checkpoint_directory)
    server = HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    plugin = PLUGINS["tabpfn-v1"]
    source = replace(plugin.classifier, location=f"http://127.0.0.1:{server.server_port}")
    with server:
        monkeypatch.setitem(PLUGINS, "tabpfn-v1", replace(plugin, classifier=source))
        message = re.escape(f"Download {source.url} and save it as {tmp_path}")
        with pytest.raises(OSError, match=message):
            load_backbone("tabpfn-v1")
        assert not list((tmp_path / "hub" / "checkpoints").iterdir())

        source = replace(source, file_name="tabpfn-v1.ckpt")
        monkeypatch.setitem(PLUGINS, "tabpfn-v1", replace(plugin, classifier=source))
        downloaded = load_backbone("tabpfn-v1")
        server.shutdown()
    assert load_backbone("tabpfn-v1").fingerprint == downloaded.fingerprint


@pytest.mark.parametrize("name", ["tabpfn-v2", "tabicl-v2"])
def test_offline_error_reports_path_that_loads(name, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"Download https://huggingface\.co/") as error:
        TabGrowClassifier(backbone=name).fit(CLEAN_X[:60, :4], LABELS)
    path = Path(re.search("save it as (.+), or pass", str(error.value))[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((checkpoints / f"{name}.ckpt").read_bytes())
    assert load_backbone(name).fingerprint.startswith(name)


def test_missing_package_error_names_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "tabgrow.backbones.plugins.tabicl_v2", raising=False)
    monkeypatch.setitem(sys.modules, "tabicl._model.tabicl", None)
    with pytest.raises(ModuleNotFoundError, match='"tabicl" extra'):
        load_backbone("tabicl-v2")


@pytest.mark.parametrize("real_backbone", os.environ.get("TABGROW_REAL_BACKBONES", "").split())
@pytest.mark.parametrize("mode", ["instant", "auto", "beta", "codes"])
def test_real_weights_are_accurate(real_backbone, mode):
    """Enable it with, for example, TABGROW_REAL_BACKBONES="tabpfn-v1 tabicl-v2:my.ckpt"."""
    X, y = load_breast_cancer(return_X_y=True)
    if mode == "beta":
        mode = Recipe(routings=0, encoders=EncoderRecipe(paths=4, steps=30), held_out_share=0.2)
    elif mode == "codes":
        X, y = load_digits(return_X_y=True)
        mode = Recipe(classes=ClassRecipe(length=12, above=5))
    model = TabGrowClassifier(mode=mode, backbone=real_backbone).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.92


def get_process_state():
    numpy_state = np.random.get_state()  # noqa: NPY002
    random_states = torch.get_rng_state().tolist(), numpy_state[1].tolist(), numpy_state[2:]
    return list(warnings.filters), random.getstate(), random_states


def test_concurrent_calls_are_reproducible_and_preserve_process_state(backbone_choice, plugin):
    mostly_missing = np.where(np.arange(70) < 2, np.arange(70), np.nan)
    X = np.column_stack([DIRTY_X[:, :3], mostly_missing])
    model = TabGrowClassifier(mode=ROUTED, backbone=backbone_choice, n_jobs=2).fit(X[:60], LABELS)
    expected = model.predict_proba(X[60:])
    process_state = get_process_state()
    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load_backbone, backbone_choice) for _ in range(2)]
        results = list(pool.map(model.predict_proba, [X[60:]] * 3))
    assert {future.result().fingerprint for future in loads} == {plugin.fingerprint}
    assert get_process_state() == process_state
    assert_allclose(results, [expected] * 3, atol=1e-5)
