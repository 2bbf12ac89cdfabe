"""Device placement on a mock GPU, and end-to-end tests that are skipped without CUDA."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from tabgrow import (
    EncoderRecipe,
    NetworkRecipe,
    Recipe,
    SolveRecipe,
    TabGrowClassifier,
    TabGrowRegressor,
    TabIIRecipe,
    TreeRecipe,
    cli,
    evaluate,
    load,
    load_backbone,
)
from tabgrow.predictors.mixture import GatedMixture
from tabgrow.predictors.protocol import find_predictors

GPU = torch.device("cuda", 0)
SHORT_BETA = Recipe(routings=0, rounds=3, encoders=EncoderRecipe(paths=2, steps=2))
TINY_ENCODERS = EncoderRecipe(paths=2, hidden=8, latent=4, context_rows=60, check_rows=60, steps=2)
ROUTED = Recipe(whole_rows=60, context_rows=80, rounds=2)
RECIPES = {
    "routed": ROUTED,
    "stacked": replace(ROUTED, encoders=replace(TINY_ENCODERS, through="vote")),
    "global": replace(ROUTED, solve=SolveRecipe(rounds=2, ascents=1, context_rows=80)),
    "encoders-only": Recipe(routings=0, rounds=2, encoders=TINY_ENCODERS),
}
CROSS_DEVICE_OPERATIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda"))


def is_nondeterministic(name, args, tensors):
    """On CUDA, as listed in the documentation of `torch.use_deterministic_algorithms`."""
    if name == "index_select":
        return args[0].requires_grad
    is_scan = name == "cumsum" and args[0].numel() == args[0].shape[args[1]]
    if not is_scan and name.removesuffix("_") not in ("index_add", "scatter_add", "bincount"):
        return False
    # A sum of integers is exact in any order.
    return any(tensor.is_floating_point() and bool(tensor.frac().any()) for tensor in tensors)


class MockGPU(TorchFunctionMode):
    """Computes on the CPU, marks the memory that a GPU would hold, and rejects what CUDA would."""

    reject_nondeterministic = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs or {}))
        if name == "__get__" and is_on_gpu(args[0]):
            if function.__self__ is torch.Tensor.device:
                return GPU
            if isinstance(gradient := function(*args), torch.Tensor):  # created outside the mode
                gradient.untyped_storage().on_gpu = True
        if name in CROSS_DEVICE_OPERATIONS or name in ("device", "__get__"):
            return function(*args, **kwargs or {})
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_gpu_result = any(map(is_on_gpu, tensors))
        if name == "to" or name == "cpu":  # to(other) takes the other's device
            is_gpu_result = name == "to" and is_on_gpu(tensors[-1])
        else:
            self.check_arguments(name, args, leaves, tensors)
        if devices := [leaf for leaf in leaves if is_device(leaf)]:
            is_gpu_result = torch.device(devices[0]).type == "cuda"
            assert not (is_gpu_result and any(isinstance(leaf, torch.Generator) for leaf in leaves))

        def replace_device(leaf):
            return "cpu" if is_device(leaf) and torch.device(leaf).type == "cuda" else leaf

        def mark_result(value):
            if not isinstance(value, torch.Tensor) or is_on_gpu(value) == is_gpu_result:
                return value
            is_transfer = name in ("to", "cpu", "as_tensor")
            value = value.clone() if is_transfer else value
            if is_gpu_result:
                value.untyped_storage().on_gpu = True
            return value

        if devices:
            args, kwargs = tree_map(replace_device, (args, kwargs or {}))
        result = function(*args, **kwargs or {})
        elements = result if isinstance(result, tuple | list) else ()
        list(map(mark_result, elements))
        return mark_result(result)

    def check_arguments(self, name, args, leaves, tensors):
        if not any(map(is_on_gpu, tensors)):
            return
        assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU's memory"
        assert not any(isinstance(leaf, torch.Generator) for leaf in leaves), "a CPU generator"
        if self.reject_nondeterministic:
            assert not is_nondeterministic(name, args, tensors), f"{name} is nondeterministic"
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            tensors = [value for value in args[2:] if isinstance(value, torch.Tensor)]
        cpu_tensors = [tensor for tensor in tensors if tensor.dim() and not is_on_gpu(tensor)]
        assert not cpu_tensors or name == "new_tensor", f"{name} got tensors on two devices"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with MockGPU():
        yield {"device": "cuda", "n_jobs": 1}  # a mode applies only to its own thread


def test_mock_gpu_detects_mixed_devices(gpu):
    tensor = torch.ones(3, device="cuda")
    assert (tensor[torch.arange(2)] * torch.tensor(2.0)).device == GPU
    for invalid_call in (
        lambda: tensor + torch.ones(3),
        tensor.numpy,
        lambda: torch.ones(3)[tensor > 0],
    ):
        with pytest.raises(AssertionError):
            invalid_call()


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_each_ensemble_strategy_stays_on_device(gpu, recipe, customers, tmp_path):
    X, y = (part[:130] for part in customers)
    model = TabGrowClassifier(mode=recipe, **gpu).fit(X, y)
    assert model.model_.device == GPU
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", device="cuda").set_params(n_jobs=1)
    np.testing.assert_allclose(loaded.predict_proba(X[:9]), model.predict_proba(X[:9]))
    influential = model.influential_rows(X[:2], 3)
    np.testing.assert_array_equal(influential.labels, y[influential.positions])


def test_small_table_members_and_explanations_stay_on_device(gpu, customers, monkeypatch):
    monkeypatch.setattr("tabgrow.ensemble.candidates.bounded_context.MIN_ROWS_TO_SUBDIVIDE", 100)
    X, y = (part[:130] for part in customers)
    recipe = Recipe(rounds=2, halvings=1, ascents=1, class_kernels=3, combinations=True)
    model = TabGrowClassifier(mode=recipe, **gpu).fit(X, y)
    assert len(model.ensemble_.members) == 5
    explanation = model.explain(X[:1])
    reconstructed = explanation.baseline + explanation.contributions.sum(1)
    np.testing.assert_allclose(reconstructed, model.predict_proba(X[:1]), atol=1e-6)
    assert next(iter(model.importance(X[:20]))) in ("age", "spend")


def test_large_context_stays_on_device(gpu, rng, monkeypatch):
    monkeypatch.setattr("tabgrow.backbones.gaussian_process.inference.MAX_EXACT_ROWS", 300)
    x = rng.normal(size=(700, 2))
    recipe = Recipe(whole_rows=100, solve=SolveRecipe(rounds=2, ascents=1, routings=0))
    model = TabGrowRegressor(mode=recipe, **gpu).fit(x, x[:, 0] * x[:, 1])
    assert "duals" in model.ensemble_.members[0].partitions[0].context
    assert model.score(x, x[:, 0] * x[:, 1]) > 0.8


def test_trees_and_generated_features_stay_on_device(gpu, rng):
    X = pd.DataFrame(rng.integers(12, size=(600, 2)).astype(str)).add_prefix("code")
    X = ("level " + X).assign(price=rng.normal(size=600), load=rng.normal(size=600))
    y = X["price"] * X["load"] + rng.normal(size=144)[X.groupby(["code0", "code1"]).ngroup()]
    solve = SolveRecipe(rounds=2, ascents=0, routings=0, max_rows=100)
    recipe = Recipe(whole_rows=100, solve=solve, combinations=True, trees=TreeRecipe(1, 0.5))
    model = TabGrowRegressor(mode=recipe, **gpu).fit(X[:560], y[:560]).update(X[560:], y[560:])
    assert model.ensemble_.members[-1].type_tag == "trees"
    assert model.ensemble_.generated_features.group_encodings
    assert model.score(X, y) > 0.5
    assert model.influential_rows(X[:2], 1).positions.ravel().tolist() == [0, 1]


@pytest.mark.parametrize("whole_rows", [100, 2000])
def test_forest_and_networks_stay_on_device(gpu, rng, whole_rows):
    X = rng.normal(size=(300, 2))
    recipe = Recipe(
        whole_rows=whole_rows,
        rounds=2,
        solve=SolveRecipe(rounds=2, ascents=0, routings=0, max_rows=10),
        forest_trees=8,
        networks=NetworkRecipe(count=1, max_steps=5, max_unexplained=9),
        stacking_folds=2,
    )
    y = X[:, 0] * X[:, 1] + rng.normal(0, 0.5, 300) > 0
    model = TabGrowClassifier(mode=recipe, **gpu).fit(X[:280], y[:280]).update(X[280:], y[280:])
    assert {"forest", "network"} & {member.type_tag for member in model.ensemble_.members}
    assert model.score(X, y) > 0.7


def test_groups_time_and_imputation_stay_on_device(gpu, rng, monkeypatch):
    for name in ("BAG_SIZE", "VALIDATION_BAG_SIZE"):
        monkeypatch.setattr(f"tabgrow.training.unseen_groups.{name}", 1)
    patient, dose = np.arange(160) // 4, rng.normal(size=160)
    X = pd.DataFrame({"patient": patient, "day": pd.date_range("2020", periods=160), "dose": dose})
    y = np.exp(dose + rng.normal(size=40)[patient])
    shifted = X[115:125].assign(dose=[9, np.nan] * 5, patient=[3] * 5 + [99] * 5)
    for model, labels in [(TabGrowRegressor, y), (TabGrowClassifier, y > 1)]:
        fitted = model(mode=Recipe(rounds=2), **gpu).fit(X[:120], labels[:120])
        assert len(find_predictors(fitted.model_.predictor, GatedMixture)) == 2
        assert np.isfinite(fitted.predict(shifted)).all()


@pytest.mark.parametrize(
    "method", ["auto", TabIIRecipe(language_model=None, steps=2, width=8, blocks=1)]
)
def test_skewed_regression_and_grow_stay_on_device(gpu, method, rng):
    x = rng.normal(size=(200, 3))
    y = np.exp(x[:, 0] + x[:, 1])
    model = TabGrowRegressor(mode=Recipe(rounds=2), **gpu).fit(x[:100, :1], y[:100])
    grown = model.grow(x[90:170], y[90:170], method=method).grow(x[160:], y[160:], method=method)
    assert grown.growth_.used
    assert np.isfinite(grown.predict_quantiles(x)).all()


@pytest.mark.parametrize(
    ("estimator", "mode"),
    [(TabGrowRegressor, "instant"), (TabGrowClassifier, "auto"), (TabGrowClassifier, SHORT_BETA)],
)
def test_fit_and_predict_use_only_deterministic_operations(gpu, estimator, mode, monkeypatch):
    monkeypatch.setattr(MockGPU, "reject_nondeterministic", True)
    monkeypatch.setattr("tabgrow.backbones.gaussian_process.inference.MAX_EXACT_ROWS", 200)
    X, y = make_table(estimator, 260)
    model = estimator(mode=mode, **gpu).fit(X, y, np.linspace(0.5, 1.5, len(y)))
    assert np.isfinite(model.predict(X[:5])).all()


# The tests below need a CUDA device.
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
ESTIMATORS = [TabGrowClassifier, TabGrowRegressor]


def make_table(estimator, row_count, seed=0):
    """Numeric and high-cardinality columns. The target has a high-frequency interaction."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1, 1, (row_count, 4)), columns=["a", "b", "c", "d"])
    level = rng.integers(120, size=row_count)
    signal = 2 * X["a"] + np.sin(14 * X["b"]) * np.sin(14 * X["c"]) + np.sin(level) / 3
    X["shop"] = [f"shop {index}" for index in level]
    X.loc[rng.random(row_count) < 0.1, "d"] = np.nan
    y = signal.to_numpy() + rng.normal(0, 0.1, row_count)
    return X, y > 0 if estimator is TabGrowClassifier else np.exp(y / 2)


def predict_outputs(model, X):
    if isinstance(model, TabGrowClassifier):
        return model.predict_proba(X)
    return np.column_stack(model.predict_with_quantiles(X, [0.05, 0.5, 0.95]))


def assert_same_outputs(model, other, X, tolerance=0.0):
    actual, expected = predict_outputs(model, X), predict_outputs(other, X)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_near_cpu_score(model, X, y, X_test, y_test, weight):
    reference = clone(model).set_params(device="cpu").fit(X, y, weight)
    assert model.score(X_test, y_test) > reference.score(X_test, y_test) - 0.05


def assert_portable(model, X, path, device):
    model.save(path)
    loaded = load(path, device=device)
    assert loaded.model_.device.type == device
    assert_same_outputs(loaded, model, X, tolerance=1e-4)


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("mode", "row_count"),
    [("auto", 9000), ("auto", 600), ("instant", 9000), ("instant", 600), (SHORT_BETA, 600)],
)
def test_cuda_fit_is_reproducible_batch_independent_and_portable(
    estimator, mode, row_count, tmp_path
):
    (X, y), (X_test, y_test) = make_table(estimator, row_count), make_table(estimator, 300, seed=1)
    weight, random_state = np.linspace(0.5, 1.5, row_count), torch.cuda.get_rng_state()
    model, repeated = (estimator(mode=mode, device="cuda").fit(X, y, weight) for _ in range(2))
    assert_near_cpu_score(model, X, y, X_test, y_test, weight)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    batches = [predict_outputs(model, X_test[start:end]) for start, end in [(0, 1), (1, 40)]]
    expected = predict_outputs(model, X_test)[:40]
    np.testing.assert_allclose(np.vstack(batches), expected, rtol=0, atol=1e-9)
    assert_same_outputs(model, repeated, X_test)
    assert_portable(model, X_test, tmp_path / "model", "cpu")


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("row_count", [600, 3000])
def test_cpu_model_loads_on_cuda_and_scores_like_cuda_fit(estimator, row_count, tmp_path):
    (X, y), test = make_table(estimator, row_count), make_table(estimator, 1000, seed=1)
    model = estimator(mode="instant").fit(X, y)
    assert_portable(model, test[0], tmp_path / "model", "cuda")
    score = estimator(mode="instant", device="cuda").fit(X, y).score(*test)
    assert score == pytest.approx(model.score(*test), abs=0.05)


@requires_cuda
def test_cuda_fits_many_classes(rng):
    y = np.arange(3000) % 30
    X = rng.normal(size=(30, 6))[y] + rng.normal(0, 0.2, (3000, 6))
    for row_count in (600, 2700):
        model = TabGrowClassifier(device="cuda").fit(X[:row_count], y[:row_count])
        assert model.score(X[2700:], y[2700:]) > 0.9


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_fits_text_group_and_time_columns(estimator, rng, tmp_path):
    patient, fever = np.arange(400) // 4, rng.integers(2, size=400)
    words = rng.choice("came in today with her son and was seen early".split(), (400, 6))
    notes = [" ".join(row) for row in np.column_stack([words, np.where(fever, "fever", "calm")])]
    X = pd.DataFrame({"patient": patient, "day": pd.date_range("2020", periods=400), "note": notes})
    X["dose"] = rng.normal(size=400)
    y = 4 * fever + X["dose"].to_numpy() + rng.normal(0, 0.5, 100)[patient]
    y = y > 2 if estimator is TabGrowClassifier else y
    roles = {"patient": "group", "day": "time", "note": "text"}
    model, repeated = (
        estimator(device="cuda", roles=roles).fit(X[:300], y[:300]) for _ in range(2)
    )
    assert model.score(X[300:], y[300:]) > 0.8
    shifted = X[295:305].assign(dose=[9, np.nan] * 5)
    assert_same_outputs(model, repeated, shifted)
    assert_portable(model, shifted, tmp_path / "model", "cpu")


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("method", ["auto", TabIIRecipe(language_model=None, steps=30)])
def test_cuda_grow_uses_new_column(estimator, method, tmp_path):
    X, y = make_table(estimator, 900)
    model = estimator(mode="instant", device="cuda").fit(X[:300].drop(columns="a"), y[:300])
    grown, repeated = (model.grow(X[300:600], y[300:600], method=method) for _ in range(2))
    assert grown.score(X[600:], y[600:]) > model.score(X[600:].drop(columns="a"), y[600:])
    assert_portable(grown, X[600:], tmp_path / "model", "cpu")
    assert_same_outputs(grown, repeated, X[600:], tolerance=1e-6)


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("row_count", [400, 3000])
def test_cuda_update_forget_and_drop_stay_on_device(estimator, row_count):
    (X, y), (X_test, y_test) = make_table(estimator, row_count), make_table(estimator, 300, seed=1)
    model = estimator(mode="instant", device="cuda").fit(X[:-50], y[:-50])
    updated = model.update(X[-50:], y[-50:])
    reduced = updated.forget(X[:10], y[:10])
    assert (updated.change_.added, reduced.change_.forgotten) == (50, 10)
    for changed, columns in [(updated, []), (reduced, []), (reduced.drop(["d"]), ["d"])]:
        assert changed.model_.device.type == "cuda"
        assert (
            changed.score(X_test.drop(columns=columns), y_test) > model.score(X_test, y_test) - 0.05
        )


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_analysis_matches_cpu(estimator, tmp_path):
    X, y = make_table(estimator, 400)
    model = estimator(mode="instant", device="cuda").fit(X, y)
    assert_portable(model, X, tmp_path / "model", "cpu")
    reference = load(tmp_path / "model")
    actual, expected = (each.explain(X[:3]).contributions for each in (model, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    actual, expected = (each.influential_rows(X[:3]).shares for each in (model, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert next(iter(model.importance(X[:50]))) == "a"
    assert model.check(X.assign(a=np.nan), y).alerts


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_evaluate_matches_cpu(estimator):
    X, y = make_table(estimator, 400)
    actual, expected = (
        evaluate(estimator(mode="instant", device=device), X, y, folds=2, importance=True).scores
        for device in ("cuda", "cpu")
    )
    for name, score in expected.items():
        assert actual[name].mean == pytest.approx(score.mean, abs=0.05)


@requires_cuda
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_model_distills_to_compact_model(estimator):
    model = estimator(mode="instant", device="cuda").fit(*make_table(estimator, 400))
    test = make_table(estimator, 300, seed=1)
    assert model.compact().score(*test) > model.score(*test) - 0.05


@requires_cuda
@pytest.mark.parametrize("job_count", [1, 3])
def test_cuda_pretraining_writes_usable_weights(job_count, tmp_path):
    path = tmp_path / "weights.safetensors"
    options = f"--start builtin --steps 2 --device cuda --n-jobs {job_count}".split()
    assert cli.main(["pretrain", "-o", str(path), *options]) == 0
    assert load_backbone(f"builtin:{path}").fingerprint != load_backbone().fingerprint
    model = TabGrowClassifier(mode="instant", backbone=f"builtin:{path}", device="cuda")
    train, test = make_table(TabGrowClassifier, 400), make_table(TabGrowClassifier, 300, seed=1)
    bundled = TabGrowClassifier(mode="instant").fit(*train)
    assert model.fit(*train).score(*test) > bundled.score(*test) - 0.05
