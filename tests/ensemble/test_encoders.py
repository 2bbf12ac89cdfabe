from dataclasses import replace

import numpy as np
import pytest
import torch

from tabgrow import ClassRecipe, EncoderRecipe
from tabgrow.backbones.soft_neighbors import SoftNearestNeighbors
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.encoders.network import BatchEnsembleLinear, EncoderNetwork
from tabgrow.ensemble.encoders.training import train_encoders
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.utils.progress import ignore_progress

RECIPE = EncoderRecipe(
    paths=2, hidden=32, latent=4, context_rows=150, query_rows=100, learning_rate=0.02, steps=30
)
TRAIN_INDICES = torch.arange(300)
VALIDATION_INDICES = torch.arange(300, 400)
TEST_INDICES = torch.arange(400, 600)


@pytest.fixture
def table(make_support, rng):
    x = rng.normal(size=(600, 8))
    return make_support(x, np.abs(x[:, 0]) > 0.67)


def train_network(table, backbone, recipe, report_progress=ignore_progress):
    scaler = InputScaler.from_features(table.x[TRAIN_INDICES], table.categorical)
    generator = torch.Generator().manual_seed(0)
    checkpoint = train_encoders(
        EncoderEnsemble(table, scaler, backbone, recipe, ClassRecipe("none"), generator),
        table,
        ClassificationTask(),
        TRAIN_INDICES,
        VALIDATION_INDICES,
        backbone,
        generator,
        report_progress,
        is_expired=lambda: False,
    )
    return checkpoint.encoders.columns


def compute_test_accuracy(network, table, backbone):
    encoded = table.with_numeric_features(network(table.x, 0))
    support = encoded.select_rows(TRAIN_INDICES)
    logits = backbone.predict(support, backbone.build_context(support), encoded.x[TEST_INDICES])
    return (logits.argmax(1) == table.y[TEST_INDICES]).float().mean()


@pytest.mark.parametrize("through", ["backbone", "vote"])
def test_training_improves_test_accuracy_without_changing_backbone(table, backbone, through):
    backbone = backbone.with_rounds(3) if through == "backbone" else SoftNearestNeighbors()
    fingerprint = backbone.fingerprint
    recipe = replace(RECIPE, paths=1, through=through, steps_per_check=10)
    untrained = train_network(table, backbone, replace(recipe, steps=0))
    trained = train_network(table, backbone, recipe)
    initial_accuracy = compute_test_accuracy(untrained, table, backbone)
    assert compute_test_accuracy(trained, table, backbone) > max(0.85, initial_accuracy + 0.1)
    assert backbone.fingerprint == fingerprint


def test_contexts_exclude_queries_and_validation_rows(table):
    min_distances = []

    class RecordingBackbone(SoftNearestNeighbors):
        def predict(self, support, context, x):
            min_distances.append(torch.cdist(x.double(), support.x.double()).min().item())
            return super().predict(support, context, x)

    train_network(table, RecordingBackbone(), replace(RECIPE, dropout=0, latent=16, steps=5))
    assert len(min_distances) == RECIPE.paths * (5 + 2)  # five steps and two validations
    assert min(min_distances) > 1e-4


def test_training_on_noise_stops_early_and_returns_best_checkpoint(table, rng):
    table = replace(table, y=torch.as_tensor(rng.integers(2, size=600)))
    recipe = replace(RECIPE, steps=500)
    steps = []
    stopped = train_network(
        table, SoftNearestNeighbors(), recipe, lambda stage, step, total: steps.append(step)
    )
    assert steps[-1] < 100
    best_step = steps[-1] - recipe.patience * recipe.steps_per_check
    expected = train_network(table, SoftNearestNeighbors(), replace(recipe, steps=best_step))
    torch.testing.assert_close(stopped.hidden_layer.weight, expected.hidden_layer.weight)


def test_batch_ensemble_linear_matches_equation_7():
    generator = torch.Generator().manual_seed(0)
    layer = BatchEnsembleLinear(3, 5, 2, generator).requires_grad_(False)
    input_scale = layer.input_scale.normal_(generator=generator)[1]
    output_scale = layer.output_scale.normal_(generator=generator)[1]
    x = torch.ones(5)
    expected = output_scale * (layer.weight @ (input_scale * x)) + layer.bias[1]
    torch.testing.assert_close(layer(x, 1), expected)


def make_network(table, seed=0):
    scaler = InputScaler.from_features(table.x, table.categorical)
    return EncoderNetwork(scaler, RECIPE, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("column_count", "has_embedding"), [(5, True), (400, False)])
def test_encoders_differ_and_only_narrow_tables_get_periodic_embedding(
    make_support, rng, column_count, has_embedding
):
    table = make_support(rng.normal(size=(20, column_count)), np.arange(20) % 2)
    network = make_network(table)
    assert (network.periodic_embedding is not None) == has_embedding
    assert not torch.allclose(network(table.x, 0), network(table.x, 1))


def test_state_dict_round_trips_under_released_keys(table):
    network = make_network(table)
    state = network.state_dict()
    layer_keys = ["weight", "before", "after", "bias"]
    assert list(state) == [
        *(f"periodic.{key}" for key in ("frequency", "weight", "bias")),
        *(f"{layer}.{key}" for layer in ("first", "second") for key in layer_keys),
    ]
    loaded = make_network(table, seed=1)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(table.x, 1), network(table.x, 1))
    assert "first.before" in state  # loading does not modify its argument
