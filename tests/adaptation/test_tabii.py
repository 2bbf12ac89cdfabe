import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import tabgrow
from tabgrow import TabGrowClassifier, TabGrowRegressor, TabIIRecipe, load, mutual_information
from tabgrow.adaptation.tabii import training
from tabgrow.adaptation.tabii.adapter import AdaptedBackbone, compute_consolidation_loss
from tabgrow.adaptation.tabii.network import RowAttention, TabIINetwork
from tabgrow.adaptation.tabii.prompt import build_prompts, encode_prompts

BASE_COLUMNS = ["pulse", "ward"]
SMALL_RECIPE = TabIIRecipe(language_model=None, steps=2, batch_rows=24, context_rows=48)


@pytest.fixture(scope="module", autouse=True)
def _limit_fisher_episodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "FISHER_EPISODES", 1)
        yield


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("language model")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "state", "pulse", "marker", "blood"]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = BertModel(BertConfig(vocab_size=len(tokens), hidden_size=8, **sizes))
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def base_model(make_patients):
    X, y = make_patients(200, 0)
    return TabGrowClassifier(mode="instant").fit(X[BASE_COLUMNS], y)


@pytest.fixture(scope="module")
def new_rows(make_patients):
    return make_patients(300, 1)


@pytest.fixture(scope="module")
def small_table(make_patients):
    """Half of the values of one new column are missing."""
    X, _ = make_patients(60, 1)
    return X.assign(marker=X["marker"].where(X.index % 2 == 0))


@pytest.fixture(scope="module")
def unablated_proba(base_model, small_table):
    return base_model.grow(small_table, method=SMALL_RECIPE).predict_proba(small_table)


def test_tabii_learns_from_labels_and_loads_without_language_model(
    base_model, new_rows, make_patients, language_model, tmp_path, monkeypatch
):
    rng_state = torch.get_rng_state()
    fingerprint = base_model.model_.backbone.fingerprint
    recipe = replace(SMALL_RECIPE, language_model=language_model, steps=40, learning_rate=0.01)
    model = base_model.grow(*new_rows, method=recipe)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert base_model.model_.backbone.fingerprint == fingerprint
    X, y = make_patients(300, 2)
    assert model.score(X, y) > base_model.score(X[BASE_COLUMNS], y) + 0.05
    assert model.growth_.confirmed is None
    updates = model.model_.stages[0].method.low_rank.compute_updates()
    assert all(update.any() for update in updates[:2])

    model.save(tmp_path / "grown")
    monkeypatch.setitem(sys.modules, "transformers", None)
    loaded = load(tmp_path / "grown")
    expected = model.predict_proba(X[:50])
    assert_allclose(loaded.predict_proba(X[:50]), expected, rtol=0, atol=1e-9)
    assert_allclose(loaded.predict_proba(X[7:8]), expected[7:8], atol=1e-8)
    X_base = X[BASE_COLUMNS]
    assert_allclose(loaded.predict_proba(X_base), base_model.predict_proba(X_base), atol=1e-9)
    with pytest.raises(ModuleNotFoundError, match=r"text.* extra"):
        base_model.grow(X, method="tabii")


def test_tabii_without_labels_lowers_base_loss(base_model, new_rows, make_patients):
    X, y = make_patients(600, 2)
    model = base_model.grow(new_rows[0], method=replace(SMALL_RECIPE, steps=20))
    base_loss = log_loss(y, base_model.predict_proba(X[BASE_COLUMNS]))
    assert log_loss(y, model.predict_proba(X)) < base_loss


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("adapter", False),
        ("row_attention", False),
        ("training_rows", False),
        ("contrast_weight", 0),
        ("consolidation", 1e9),
        ("room", 2),
        ("trust", None),
        ("soft_labels", False),
    ],
)
def test_recipe_field_changes_predictions_with_missing_values(
    base_model, small_table, unablated_proba, field, value
):
    model = base_model.grow(small_table, method=replace(SMALL_RECIPE, **{field: value}))
    proba = model.predict_proba(small_table)
    assert np.isfinite(proba).all()
    assert not np.allclose(proba, unablated_proba, rtol=0, atol=1e-9)


def test_later_column_uses_spare_slot_and_continues_from_previous_weights(base_model, small_table):
    X_first = small_table[[*BASE_COLUMNS, "marker"]]
    first = base_model.grow(X_first, method=replace(SMALL_RECIPE, room=2))
    second = first.grow(small_table, method=replace(SMALL_RECIPE, steps=0))
    before, after = (stage.method.network.slot_embedding for stage in second.model_.stages)
    assert len(after) == 4
    assert_allclose(after, before)


def test_tabii_adapts_tabpfn_v2(checkpoints, make_patients, small_table, tmp_path):
    X, y = make_patients(60, 0)
    base_model = TabGrowClassifier(backbone=f"tabpfn-v2:{checkpoints / 'tabpfn-v2.ckpt'}")
    model = base_model.fit(X[BASE_COLUMNS], y).grow(small_table, method=SMALL_RECIPE)
    updates = model.model_.stages[0].method.low_rank.compute_updates()
    assert sum(bool(update.any()) for update in updates) > len(updates) / 2
    model.save(tmp_path / "grown")
    assert_allclose(load(tmp_path / "grown").predict_proba(X), model.predict_proba(X), atol=1e-6)


def test_tabii_grows_external_classifier_without_its_training_rows(make_patients):
    X, y = make_patients(60, 0)
    estimator = LogisticRegression().fit(X[["pulse"]], y)
    importances = tabgrow.grow(estimator, X, method=SMALL_RECIPE).growth_.used
    assert set(importances) == {"ward", "marker", "scan"}
    assert min(importances.values()) > 0


def test_tabii_grows_regressor_with_ordered_quantiles(make_patients):
    X, _ = make_patients(100, 0)
    X_new, _ = make_patients(60, 1)
    base_model = TabGrowRegressor(mode="instant").fit(X[BASE_COLUMNS], X["marker"])
    model = base_model.grow(X_new, method=SMALL_RECIPE)
    assert list(model.growth_.used) == ["scan"]
    assert (np.diff(model.predict_quantiles(X_new)) >= 0).all()


def test_build_prompts_includes_names_and_descriptions():
    descriptions = {"marker": "blood"}
    task_prompt, column_prompts = build_prompts("state", ["pulse"], ["marker"], descriptions)
    assert all(text in task_prompt for text in ("state", "pulse", "marker (blood)"))
    assert "blood" in column_prompts["marker"]
    assert "blood" not in column_prompts["pulse"]


def test_build_prompts_rejects_description_of_unknown_column():
    with pytest.raises(ValueError, match="'markr'"):
        build_prompts("state", ["pulse"], ["marker"], {"markr": "blood"})


def test_encode_prompts_does_not_truncate_long_prompt(language_model):
    long_prompt = "pulse " * 700
    assert not torch.allclose(*encode_prompts([long_prompt, long_prompt + "blood"], language_model))


def test_default_language_model_embeds_synonyms_close_together():
    try:
        texts = ("heart rate", "cardiac pulse", "income tax")
        heart, cardiac, tax = encode_prompts(texts, TabIIRecipe.language_model)
    except OSError:
        pytest.skip("the default language model cannot be downloaded")
    assert heart @ cardiac > heart @ tax + 0.2


def test_token_depends_on_its_column_name_and_distinguishes_missing_from_mean():
    network = TabIINetwork(3, n_classes=2, prompt_width=4, adapter_width=0, recipe=SMALL_RECIPE)
    categorical = torch.zeros(3, dtype=torch.bool)
    x = torch.tensor([[1, 0, 1], [1, 1e-6, 1]])
    prompts = torch.eye(4).repeat(2, 1, 1)
    prompts[1, 3] = 0.5  # the name of the third column
    tokens, renamed = (network.build_tokens(x, categorical, prompt, x[:, :0]) for prompt in prompts)
    assert (tokens != renamed).any(2)[0].tolist() == [False, False, True, False]
    assert (tokens[0] - tokens[1])[1].norm() > 0.1


def test_row_attention_reads_only_itself_and_reference_rows():
    rows = torch.arange(24.0).reshape(6, 4).sin().requires_grad_()
    RowAttention(4)(rows, reference_count=2)[4].sum().backward()
    assert rows.grad.any(1).tolist() == [True, True, False, False, True, False]


def test_consolidation_loss_approximates_kl_divergence(backbone, make_support, rng):
    x = torch.tensor(rng.normal(size=(160, 3))).float()
    support = make_support(x[:60], x[:60, 0] + x[100:, 1] > 0)
    queries = x[60:]
    adapted = AdaptedBackbone(backbone)
    generator = torch.Generator().manual_seed(0)
    fisher = adapted.estimate_fisher_information([(support, queries)] * 20, generator)
    updates = [torch.zeros_like(diagonal) for diagonal in fisher]
    adapted.set_updates(updates)
    context = adapted.build_context(support)
    before = adapted.compute_outputs(support, context, queries)

    updates[-3].view(-1)[fisher[-3].argmax()] = 0.01  # in the layer that outputs the logits
    adapted.set_updates(updates)
    after = adapted.compute_outputs(support, context, queries)
    kl_divergence = (before.exp() * (before - after)).sum(1).mean()
    assert 0.5 < float(compute_consolidation_loss(updates, fisher, 1.0) / kl_divergence) < 2


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_mutual_information_of_gaussians_matches_closed_form(correlation, rng):
    a, noise = rng.normal(size=(2, 6000, 2))
    b = correlation * a + (1 - correlation**2) ** 0.5 * noise
    assert mutual_information(a, b) == pytest.approx(-np.log(1 - correlation**2), abs=0.1)


def test_mutual_information_of_deterministic_label_is_its_entropy(rng):
    x = rng.uniform(size=4000)
    labels = np.eye(4)[(4 * x).astype(int)]
    assert mutual_information(x, labels) == pytest.approx(np.log(4), abs=0.15)
