from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tabgrow.adaptation.discriminant.network import load_discriminant_network
from tabgrow.cli import main
from tabgrow.research.pretraining import adaptation_config
from tabgrow.research.pretraining.adaptation_config import AdaptationConfig

CPU = torch.device("cpu")
SMALL_CONFIG = AdaptationConfig(seed=99, task_pool_size=10)


@torch.no_grad()
def compute_mean_loss_change(network):
    rng = np.random.default_rng(0)
    return np.mean([SMALL_CONFIG.sample_loss(network, rng, False, CPU) for _ in range(40)])


def test_bundled_network_lowers_loss_more_than_network_after_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation_config, "AdaptationConfig", partial(replace, SMALL_CONFIG))
    path = tmp_path / "weights"
    # With the same seed, the command reuses the cached tasks of the evaluation.
    assert main([*"pretrain --network growth --steps 1 --seed 99 -o".split(), str(path)]) == 0

    bundled_change = compute_mean_loss_change(load_discriminant_network(CPU))

    assert bundled_change < 0
    assert bundled_change < compute_mean_loss_change(load_discriminant_network(CPU, path))


def test_to_tree_uses_stored_keys():
    expected = {"large_tasks", "lag", "tasks", "unlabelled_share", "harm_counts"}
    assert AdaptationConfig().to_tree().keys() > expected
