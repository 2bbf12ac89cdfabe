from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
import torch

from tabgrow import TabGrowClassifier, load, load_backbone
from tabgrow.backbones.gaussian_process.network import Architecture
from tabgrow.backbones.gaussian_process.weights import BUNDLED_WEIGHTS_PATH
from tabgrow.cli import main
from tabgrow.research.pretraining import backbone_config, loop
from tabgrow.research.pretraining.backbone_config import BackboneConfig, compute_task_losses
from tabgrow.research.pretraining.backbone_tasks import sample_backbone_task
from tabgrow.research.pretraining.loop import pretrain_network
from tabgrow.utils.tensor_file import read_tree

CPU = torch.device("cpu")
TINY_CONFIG = BackboneConfig(
    steps=4,
    tasks_per_step=2,
    learning_rate=0.01,
    seed=0,
    large_tasks_per_step=0,
    max_rows=100,
    architecture=Architecture(8, 8, 8),
)


@pytest.fixture(scope="module")
def validation_tasks():
    rng = np.random.default_rng(123)
    return [sample_backbone_task(rng, 64, CPU) for _ in range(16)]


@pytest.fixture
def tiny_command_config(monkeypatch):
    """With the default configuration, a step of the command would take minutes on a CPU."""
    monkeypatch.setattr(backbone_config, "BackboneConfig", partial(replace, TINY_CONFIG))


@torch.no_grad()
def compute_mean_loss(network, tasks):
    return np.mean([compute_task_losses(network, task)[0] for task in tasks])


def test_pretraining_lowers_validation_loss_but_not_to_that_of_bundled_weights(
    tmp_path, backbone, validation_tasks, monkeypatch
):
    monkeypatch.setattr(loop, "WARMUP_STEPS", 5)
    monkeypatch.setattr(backbone_config, "MAX_ROUNDS", 3)
    pretrain_network(replace(TINY_CONFIG, steps=15), tmp_path / "weights", CPU)
    trained = load_backbone(f"builtin:{tmp_path}/weights")
    bundled_loss, trained_loss, initial_loss = (
        compute_mean_loss(network, validation_tasks)
        for network in (backbone, trained, TINY_CONFIG.build_seeded_network(CPU))
    )
    assert bundled_loss < trained_loss < initial_loss


def test_resumed_run_matches_uninterrupted_run_on_two_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "STEPS_PER_CHECKPOINT", 2)
    config = replace(TINY_CONFIG, max_staleness=1)
    expected_path, resumed_path = tmp_path / "expected", tmp_path / "resumed"
    pretrain_network(config, expected_path, CPU, worker_count=2)

    def interrupt_run(stage, completed_count, total_count):
        if completed_count == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrain_network(config, resumed_path, CPU, on_progress=interrupt_run)
    with pytest.raises(ValueError, match="other settings"):
        pretrain_network(replace(config, seed=1), resumed_path, CPU)
    steps = []
    pretrain_network(config, resumed_path, CPU, on_progress=lambda _, step, __: steps.append(step))

    assert steps == [3, 4]
    assert resumed_path.read_bytes() == expected_path.read_bytes()
    assert set(tmp_path.iterdir()) == {expected_path, resumed_path}


def test_default_config_matches_config_stored_with_bundled_weights():
    config = BackboneConfig(initial_weights="builtin", architecture=Architecture(128, 192, 96))
    assert read_tree(BUNDLED_WEIGHTS_PATH, "weights")["course"] == config.to_tree()


@pytest.mark.usefixtures("tiny_command_config")
def test_pretrain_command_starts_from_given_weights(tmp_path):
    pretrain_network(replace(TINY_CONFIG, steps=1, seed=5), tmp_path / "initial", CPU)
    command = ["pretrain", "-o", str(tmp_path / "final"), "--start", f"builtin:{tmp_path}/initial"]

    assert main(command + "--steps 1 --learning-rate 0.005 --structured-share 1".split()) == 0

    initial, final = (read_tree(tmp_path / name, "weights") for name in ("initial", "final"))
    changes = [final["state"][name] - tensor for name, tensor in initial["state"].items()]
    max_change = max(change.abs().max() for change in changes)
    assert max_change == pytest.approx(0.005 / loop.WARMUP_STEPS, rel=0.01)  # Adam's first step
    assert final["course"]["structured_share"] == 1


def test_width_expansion_preserves_loss_and_breaks_symmetry(backbone, validation_tasks):
    doubled = Architecture(*(2 * width for width in astuple(backbone.architecture)))
    config = replace(TINY_CONFIG, initial_weights="builtin", architecture=doubled)
    expanded = config.build_seeded_network(CPU)
    tasks = validation_tasks[:6]
    expected = compute_mean_loss(backbone, tasks)
    assert compute_mean_loss(expanded, tasks) == pytest.approx(expected, rel=1e-3)
    weight = expanded.state_dict()["readout.mix.weight"]
    assert not torch.allclose(weight[:, 0], weight[:, 1])


def test_large_task_gives_gradient_to_every_stage(backbone, rng):
    config = replace(
        TINY_CONFIG, initial_weights="builtin", architecture=backbone.architecture, max_rows=2100
    )
    network = config.build_seeded_network(CPU)
    config.sample_loss(network, rng, True, CPU).backward()
    parameters = network.state_dict(keep_vars=True)
    for name in ("tuner.read.weight", "observer.from_row.weight", "readout.mix.weight"):
        assert 0 < parameters[name].grad.norm() < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--start tabpfn-v2", "builtin:FILE"),
        ("--start builtin --network growth", "backbone only"),
        ("--widen", "requires --start"),
        ("--structured-share 30", "from 0 to 1"),
        ("--learning-rate 0", "above 0"),
    ],
)
def test_pretrain_command_rejects_invalid_options(options, message, tmp_path, capsys):
    assert main(["pretrain", "-o", str(tmp_path / "weights"), *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("tiny_command_config")
def test_saved_model_embeds_custom_pretrained_weights(tmp_path, customers):
    weights_path = tmp_path / "weights"
    assert main(["pretrain", "-o", str(weights_path), "--steps", "1"]) == 0
    X, y = (values[:100] for values in customers)
    model = TabGrowClassifier(backbone=f"builtin:{weights_path}").fit(X, y)
    model.save(tmp_path / "model")
    weights_path.unlink()

    actual = load(tmp_path / "model").predict_proba(X)

    np.testing.assert_allclose(actual, model.predict_proba(X), atol=1e-9, rtol=0)
