from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.dummy import DummyClassifier
from sklearn.neighbors import KNeighborsClassifier
from torch import Generator

from tabgrow import EncoderRecipe, TabGrowClassifier, bias_variance, load
from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.cli import main
from tabgrow.data.frame import Frame
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.training import EncoderTrainer
from tabgrow.ensemble.member import predict_members
from tabgrow.research.studies.beta import cost, variants

CONTEXT_ROWS = 30
TABLE_NAME = "$x^$"  # Matplotlib must not parse it as a formula


def shrink_recipe(recipe):
    """Return the recipe with one training step and at most three encoders."""
    encoders = replace(recipe.encoders, steps=1, paths=min(recipe.encoders.paths, 3))
    return replace(recipe, encoders=encoders)


def fit_variant(recipe, X, y):
    return TabGrowClassifier(mode=shrink_recipe(recipe), n_jobs=1).fit(X, y)


@pytest.fixture
def dataset(customers):
    X, y = customers
    return X.drop(columns="shop")[:120], y[:120]


@pytest.fixture
def table_file(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    X = pd.DataFrame(rng.normal(size=(530, 2)), columns=["a", "b"])
    X.assign(target=X["a"] > 0).to_parquet(f"{TABLE_NAME}.parquet")
    return f"{TABLE_NAME}.parquet"


@pytest.fixture
def small_recipes(monkeypatch):
    make_beta_recipe = variants.make_beta_recipe

    def make_small_recipe(context_rows, **overrides):
        return shrink_recipe(make_beta_recipe(context_rows, **overrides))

    monkeypatch.setattr(variants, "make_beta_recipe", make_small_recipe)


@pytest.mark.parametrize(
    ("estimator", "vote_count"), [(KNeighborsClassifier(1), 1), (DummyClassifier(), 10)]
)
def test_bias_variance_matches_closed_form_for_random_labels(estimator, vote_count, rng):
    X = pd.DataFrame(rng.normal(size=(5000, 1)))
    y = rng.choice(["heads", "tails"], 5000)
    result = bias_variance(estimator, X, y, train_rows=10, test_rows=200, repeats=200)
    # Each of the two probabilities is a mean of Bernoulli labels, with variance 1 / (4 votes).
    assert result.variance == pytest.approx(0.5 / vote_count, rel=0.2)
    assert result.bias == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"train_rows": 100}, "more rows than"), ({"train_rows": 10, "repeats": 1}, "repeats must")],
)
def test_bias_variance_rejects_invalid_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        bias_variance(DummyClassifier(), np.zeros((600, 1)), np.arange(600) % 2, **options)


def test_variants_predict_differently_and_survive_save_and_load(
    dataset, unseen_customers, tmp_path
):
    X_query = unseen_customers[0].drop(columns="shop")[:8]
    recipes = variants.make_bias_variance_recipes(CONTEXT_ROWS)
    recipes |= variants.make_ablation_recipes(CONTEXT_ROWS)
    # With at most three encoders, these equal "BETA".
    names = recipes.keys() - {"BETA, K = 16", "K = 4", "K = 8"}
    unique_predictions = set()
    for name in names:
        model = fit_variant(recipes[name], *dataset)
        expected = model.predict_proba(X_query)
        model.save(tmp_path / "model")
        actual = load(tmp_path / "model").predict_proba(X_query)
        assert_allclose(actual, expected, atol=1e-9, rtol=0, err_msg=name)
        unique_predictions.add(expected.tobytes())
    assert len(unique_predictions) == len(names)


@pytest.mark.parametrize(("name", "expected_count"), [("Shuffled columns", 1), ("Bagging", 3)])
def test_only_bagged_members_have_distinct_contexts(name, expected_count, dataset):
    model = fit_variant(variants.make_bias_variance_recipes(CONTEXT_ROWS)[name], *dataset)
    selections = [member.partitions[0].selection for member in model.ensemble_.members]
    assert len(selections) == 3
    assert (
        len({tuple(selection.row_indices.tolist()) for selection in selections}) == expected_count
    )


def test_nearest_context_learns_local_pattern_that_subsample_misses(rng):
    x = rng.uniform(0, 60, (1040, 1))
    y = x[:, 0].astype(int) % 2
    recipes = variants.make_bias_variance_recipes(20)
    nearest_accuracy, subsample_accuracy = (
        fit_variant(replace(recipes[name], most_held_out=20), x[40:], y[40:]).score(x[:40], y[:40])
        for name in ("Nearest rows", "Subsample")
    )
    assert nearest_accuracy > 0.85 > subsample_accuracy


@pytest.mark.parametrize("averaging", ["uniform", "confidence"])
def test_averaging_follows_equations_11_and_12(averaging, dataset):
    recipe = variants.make_beta_recipe(CONTEXT_ROWS, kind="raw", averaging=averaging)
    model = fit_variant(recipe, *dataset)
    frame = Frame(dataset[0])
    x = model.model_.encode_frame(frame, model._resolve_columns(frame))
    ensemble = model.ensemble_
    member_probas = predict_members(ensemble.members, ensemble.make_query_batch(x)).exp()
    confidences = member_probas.amax(2, keepdim=True)
    weights = confidences if averaging == "confidence" else torch.ones_like(confidences)
    expected = (weights / weights.sum(0) * member_probas).sum(0)
    assert_allclose(ensemble.predict(x).proba, expected, atol=1e-7)


def test_fine_tuning_modifies_copy_of_backbone(dataset, backbone):
    original_fingerprint = backbone.fingerprint
    recipe = variants.make_beta_recipe(
        CONTEXT_ROWS, paths=1, kind="raw", backbone_learning_rate=1e-3
    )
    ensemble = fit_variant(recipe, *dataset).ensemble_
    rows = ensemble.rows
    # The step is taken directly, since validation in `fit` may restore the initial weights.
    encoders = EncoderEnsemble(
        rows, None, backbone, recipe.encoders, ClassRecipe("none"), Generator()
    )
    trainer = EncoderTrainer(encoders, rows, ensemble.task, backbone)
    trainer.step(torch.arange(len(rows.y)), Generator())
    assert encoders.tuned.fingerprint != original_fingerprint
    assert backbone.fingerprint == original_fingerprint


def test_encoder_recipe_rejects_unknown_context_method():
    with pytest.raises(ValueError, match="contexts must be one of"):
        EncoderRecipe(contexts="bagging")


@pytest.mark.usefixtures("small_recipes")
def test_bias_variance_command_decomposes_error_of_each_method(
    table_file, tmp_path, capsys, parse_tables, monkeypatch
):
    recipes = variants.make_bias_variance_recipes(20)
    selected = {name: recipes[name] for name in ("Subsample", "Bagging")}
    monkeypatch.setattr(variants, "make_bias_variance_recipes", lambda context_rows: selected)
    options = "-o figure.png --context-rows 20 --sizes 1 --repeats 2 --n-jobs 1".split()

    assert main(["beta", "bias-variance", table_file, *options]) == 0

    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    tables = parse_tables(capsys.readouterr().out)
    error, bias, variance = (
        tables[f"{TABLE_NAME}: {term}"]["20"] for term in ("error", "bias", "variance")
    )
    assert error == pytest.approx(
        {name: bias[name] + variance[name] for name in selected}, abs=2e-4
    )
    assert max(error.values()) < 0.4  # a constant prediction has 0.5


@pytest.mark.usefixtures("small_recipes", "in_process_jobs")
def test_many_classes_command_scores_each_method(table_file, tmp_path, capsys, parse_tables):
    pd.read_parquet(table_file)[:100].to_parquet(table_file)
    options = "-o figure.svg --context-rows 20 --n-jobs 1".split()

    assert main(["beta", "many-classes", table_file, *options]) == 0

    assert "higher than: No limit" in (tmp_path / "figure.svg").read_text()
    accuracies = parse_tables(capsys.readouterr().out)["Accuracy"]
    assert list(accuracies) == ["No limit", "Codes", "Head", "Choose"]
    assert all(row[TABLE_NAME] >= 0.8 for row in accuracies.values())


@pytest.mark.usefixtures("small_recipes")
def test_embeddings_command_plots_input_and_encoder_outputs(table_file, tmp_path):
    pd.read_parquet(table_file)[:60].to_parquet(table_file)
    options = "-o figure.svg --context-rows 20 --n-jobs 1".split()

    assert main(["beta", "embeddings", table_file, *options]) == 0

    figure = (tmp_path / "figure.svg").read_text()
    assert f"{TABLE_NAME}: input" in figure
    assert f"{TABLE_NAME}: encoder 3" in figure


@pytest.mark.parametrize("command", ["bias-variance", "many-classes", "embeddings"])
def test_command_rejects_unknown_image_format(command, table_file, capsys):
    assert main(["beta", command, table_file, "-o", "figure.docx"]) == 1
    assert ".png, .svg or .pdf" in capsys.readouterr().err


@pytest.mark.usefixtures("in_process_jobs")
def test_cost_command_extrapolates_step_time(table_file, monkeypatch, capsys):
    def time_call_as_three_seconds(function):
        function()
        return 3.0

    pd.read_parquet(table_file)[:60].to_parquet(table_file)
    monkeypatch.setattr(cost, "OFFICIAL_CONFIG", cost.OFFICIAL_CONFIG | {"emsize": 8, "nlayers": 1})
    monkeypatch.setattr(cost, "time_call", time_call_as_three_seconds)

    assert main(["beta", "cost", table_file, "--n-jobs", "1"]) == 0

    assert "| 10 epochs, 10 steps, extrapolated | 30 s |" in capsys.readouterr().out
