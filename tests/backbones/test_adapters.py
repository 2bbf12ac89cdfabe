"""Tables with more classes or columns than the backbone supports."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs

from tabgrow import ClassRecipe, EncoderRecipe, Limits, Recipe, TabGrowClassifier, load
from tabgrow.backbones.output_codes import decode_output_code, make_output_code
from tabgrow.backbones.soft_neighbors import SoftNearestNeighbors


class LimitedBackbone(SoftNearestNeighbors):
    limits = Limits(columns=4, classes=3, latent=4)

    def predict(self, support, context, x):
        assert support.n_classes <= 3
        assert x.shape[1] == support.x.shape[1] <= 4
        return super().predict(support, context, x)


class ConstantBackbone(LimitedBackbone):
    def predict(self, support, context, x):
        return 0 * x[:, :1].expand(-1, support.n_classes)


def make_code(n_classes, length=32, symbols=2, seed=0):
    return make_output_code(n_classes, length, symbols, torch.Generator().manual_seed(seed))


@given(st.integers(11, 1000), st.integers(0, 2**31))
@example(11, 0)
@example(17, 0)
@example(1000, 0)
def test_output_code_is_balanced_with_large_hamming_distance(n_classes, seed):
    code = make_code(n_classes, seed=seed).float()
    assert code.shape == (32, n_classes)
    assert (code.sum(1) == n_classes // 2).all()
    assert torch.pdist(code.T.contiguous(), 1).min() >= 32 // np.ceil(np.log2(n_classes))


@given(st.integers(11, 1000), st.integers(1, 4), st.integers(2, 10))
def test_short_output_code_is_extended_until_codewords_are_unique(n_classes, length, symbols):
    code = make_code(n_classes, length, symbols)
    assert len(code.T.unique(dim=0)) == n_classes
    assert all(len(groups.unique()) == symbols for groups in code)


@pytest.mark.parametrize("n_classes", [11, 100, 1000])
def test_decode_output_code_corrects_one_wrong_task(n_classes):
    code = make_code(n_classes)
    predicted_groups = code.clone()
    predicted_groups[0] = 1 - predicted_groups[0]
    group_proba = torch.eye(2).double()[predicted_groups] * 0.98 + 0.01
    weight_per_class = torch.linspace(1, 20, n_classes).double()
    log_proba = decode_output_code(group_proba.log(), code, weight_per_class)
    assert torch.equal(log_proba.argmax(1), torch.arange(n_classes))


@pytest.mark.parametrize("n_classes", [11, 100, 1000])
def test_decode_output_code_returns_priors_for_uninformative_tasks(n_classes):
    code = make_code(n_classes)
    weight_per_class = torch.linspace(1, 20, n_classes).double()
    priors = weight_per_class / weight_per_class.sum()
    group_priors = torch.stack([groups.bincount(priors) for groups in code])
    log_proba = decode_output_code(group_priors.log()[:, None], code, weight_per_class)
    assert_allclose(log_proba[0].exp(), priors, rtol=1e-3)


def test_backbone_inputs_stay_within_limits(tmp_path, rng):
    x, y = make_blobs(480, 4, centers=12, cluster_std=0.5, random_state=0)
    x = np.c_[rng.normal(0, 50, (480, 20)), x]
    with pytest.warns(UserWarning, match=r"\b4 columns.* 24\b"):
        model = TabGrowClassifier(backbone=LimitedBackbone()).fit(x[:400], y[:400])
    assert model.score(x[400:], y[400:]) > 0.95
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", backbone=LimitedBackbone())
    assert_allclose(loaded.predict_proba(x[400:]), model.predict_proba(x[400:]), atol=1e-9, rtol=0)


@pytest.fixture(scope="module")
def blobs():
    return make_blobs(150, 4, centers=6, cluster_std=0.5, random_state=0)


def test_fit_rejects_latent_above_column_limit(blobs):
    recipe = Recipe(encoders=EncoderRecipe(latent=5))
    with pytest.raises(ValueError, match=r"latent\b.*\b5\b"):
        TabGrowClassifier(mode=recipe, backbone=LimitedBackbone()).fit(*blobs)


def make_encoder_classifier(method, steps, backbone="builtin"):
    encoders = EncoderRecipe(paths=2, hidden=32, latent=4, steps=steps, learning_rate=0.02)
    classes = ClassRecipe(method, length=4, above=3)
    recipe = Recipe(routings=0, encoders=encoders, classes=classes, held_out_share=0.2)
    return TabGrowClassifier(mode=recipe, backbone=backbone)


@pytest.mark.parametrize(("method", "steps", "member_count"), [("codes", 1, 4), ("head", 12, 2)])
def test_class_method_can_be_forced_on_builtin_backbone(
    method, steps, member_count, blobs, tmp_path
):
    x, y = blobs
    model = make_encoder_classifier(method, steps).fit(x[:100], y[:100])
    assert model.score(x[100:], y[100:]) > 0.9
    assert len(model.ensemble_.members) == member_count
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_allclose(loaded.predict_proba(x[100:]), model.predict_proba(x[100:]), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("backbone_choice", "steps", "expected_method"),
    [(ConstantBackbone(), 5, "head"), ("builtin", 0, "codes")],
    ids=["uninformative_backbone", "untrained_head"],
)
def test_validation_loss_selects_class_method(backbone_choice, steps, expected_method, blobs):
    model = make_encoder_classifier("choose", steps, backbone_choice).fit(*blobs)
    assert model.ensemble_.encoders.classes.method == expected_method
