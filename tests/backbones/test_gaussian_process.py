"""The built-in backbone on supports that are small enough for exact inference."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.testing import assert_close

from tabgrow import Backbone
from tabgrow.backbones.gaussian_process.design import FeatureSearch
from tabgrow.backbones.gaussian_process.features import RULE, THRESHOLD, SortedColumns
from tabgrow.backbones.gaussian_process.gradients import compute_gradients_
from tabgrow.backbones.gaussian_process.kernel import (
    N_PARTS,
    N_SCALES,
    Hyperparameters,
    compute_gram_matrices,
    make_kernel,
)
from tabgrow.backbones.gaussian_process.likelihoods import make_likelihood
from tabgrow.backbones.gaussian_process.network import MAX_ROUNDS, MIN_ROUNDS
from tabgrow.backbones.gaussian_process.posterior import CholeskySolve, ExactPosterior
from tabgrow.backbones.gaussian_process.prediction import get_features, get_kernel
from tabgrow.backbones.gaussian_process.rules import find_rules
from tabgrow.backbones.gaussian_process.sites import Sites
from tabgrow.backbones.gaussian_process.stored_names import ContextKey
from tabgrow.backbones.gaussian_process.weights import BUNDLED_WEIGHTS_PATH
from tabgrow.backbones.protocol import (
    IterativeBackbone,
    PreparableBackbone,
    ScalableBackbone,
    TrainableBackbone,
)
from tabgrow.backbones.quantiles import QUANTILE_LEVELS

SITE_NOISE = 0.5


def predict_outputs(backbone, support, x):
    x = torch.as_tensor(x, dtype=torch.float64)
    return backbone.predict(support, backbone.build_context(support), x)


def compute_accuracy(backbone, support, x, y):
    return (predict_outputs(backbone, support, x).argmax(1).numpy() == y).mean()


@pytest.mark.parametrize(
    "protocol",
    [Backbone, IterativeBackbone, PreparableBackbone, ScalableBackbone, TrainableBackbone],
)
def test_backbone_implements_protocol(backbone, protocol):
    assert isinstance(backbone, protocol)


def test_bundled_weights_are_small_and_frozen(backbone):
    assert BUNDLED_WEIGHTS_PATH.stat().st_size < 10 * 2**20
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


def test_parameters_use_stored_names(backbone):
    parameters = dict(backbone.named_parameters())
    assert list(parameters) == list(backbone.state_dict())
    assert parameters["observer.from_row.weight"] is backbone.site_update.row_projection.weight
    assert parameters["tuner.grant.bias"] is backbone.tuner.shrinkage_head.bias


@pytest.mark.parametrize(
    ("make_labels", "min_accuracy"),
    [
        (lambda x: x[:, 0] + x[:, 1] - x[:, 2] > 0, 0.95),
        (lambda x: x[:, 0] * x[:, 1] > 0, 0.92),
        (lambda x: (x[:, 0] > 0.3) & (x[:, 1] < 0.8), 0.97),
    ],
    ids=["linear", "xor", "thresholds"],
)
def test_predict_is_accurate_with_irrelevant_columns(
    backbone, make_support, rng, make_labels, min_accuracy
):
    x = rng.normal(size=(900, 10))
    y = make_labels(x)
    support = make_support(x[:400], y[:400])
    assert compute_accuracy(backbone, support, x[400:], y[400:]) > min_accuracy


def test_category_codes_are_unordered(backbone, make_support, rng):
    x = rng.integers(40, size=(900, 2))
    y = x[:, 0] % 2
    support = make_support(x[:400], y[:400], categorical=[0, 1])
    assert compute_accuracy(backbone, support, x[400:], y[400:]) > 0.98


def test_find_rules_recovers_conjunction_from_residuals(make_support, rng):
    x = rng.integers(3, size=(400, 6))
    y = torch.tensor((x[:, 1] == 2) & (x[:, 4] != 0)).float()
    support = make_support(x, y.long(), categorical=range(6))
    features = SortedColumns(support.x, support.categorical).make_initial_features()
    values = features.compute_values(support.x)
    # The residuals of an additive model, as a kernel without rules would leave them.
    basis = torch.cat([values, torch.ones(1, 400)]).T.double()
    residuals = y - (basis @ basis.pinverse(1e-6) @ y.double()).float()

    rules, rule_values = find_rules(
        features, values, torch.ones(len(values)), residuals[:, None], torch.ones(400)
    )

    assert set(features.column[rules.terms[0, :2].abs() - 1].tolist()) == {1, 4}
    assert len(rules.terms.sort(1).values.unique(dim=0)) == len(rules.terms)
    assert_close(features.concatenate(rules).compute_values(support.x)[len(values) :], rule_values)


def test_noise_free_categorical_rules_give_low_log_loss(backbone, make_support, rng):
    x = rng.integers(3, size=(1600, 8))
    y = ((x[:, 0] == 0) & (x[:, 1] != 1)) | ((x[:, 2] == 2) & (x[:, 3] == 0) & (x[:, 4] != 2))
    support = make_support(x[:600], y[:600], categorical=range(8))
    log_proba = predict_outputs(backbone, support, x[600:]).log_softmax(1)
    assert -log_proba[range(1000), y[600:].astype(int)].mean() < 0.01


def test_prepare_context_does_not_change_predictions(backbone, make_support, rng):
    x = rng.normal(size=(150, 4))
    x[::5, 0] = np.nan
    support = make_support(x[:100], x[:100, 1] * x[:100, 2] > 0)
    queries = torch.tensor(x[90:])
    context = backbone.build_context(support)
    assert (get_features(context).kind == RULE).any()

    prepared = backbone.prepare_context(support, context, torch.float64)

    expected = backbone.predict(support, context, queries)
    assert backbone.predict(support, prepared, queries).equal(expected)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_tensors_are_created_on_input_device(backbone, make_support, rng, n_classes):
    x = rng.integers(5, size=(80, 4)).astype(float)
    support = make_support(x, x[:, 0] % 3, n_classes, categorical=[1])
    support.x[::7, 2] = np.nan
    queries = torch.tensor(x)
    with torch.device("meta"):  # the default device then differs from the input's, as on a GPU
        context = backbone.build_context(support)
        assert backbone.predict(support, context, queries).isfinite().all()
        assert backbone.embed(support, context, queries).isfinite().all()


def test_tuning_continues_only_while_loss_decreases(backbone, make_support, rng):
    x = rng.normal(size=(500, 6))

    def count_rounds(y):
        """Each round but the last adds one threshold per column."""
        features = get_features(backbone.build_context(make_support(x, y)))
        return 1 + (features.kind == THRESHOLD).sum() // 6

    assert count_rounds(rng.integers(2, size=500)) == MIN_ROUNDS
    assert MIN_ROUNDS < count_rounds((x[:, :3] > 0).sum(1) % 2) <= MAX_ROUNDS


def test_only_for_training_disables_pruning_and_logit_shift(backbone, make_support, rng):
    x = rng.normal(size=(200, 8))
    support = make_support(x, x[:, 0] > 1)
    training_backbone = backbone.for_training().with_rounds(5)
    assert list(map(id, training_backbone.parameters())) == list(map(id, backbone.parameters()))

    training_context = training_backbone.build_context(support)
    assert len(get_kernel(training_context).in_tree) == len(get_features(training_context).kind)
    assert not training_context[ContextKey.LOGIT_SHIFT].any()

    context = backbone.build_context(support)
    assert len(get_kernel(context).in_tree) < len(get_features(context).kind)
    assert context[ContextKey.LOGIT_SHIFT].any()
    assert_close(copy.deepcopy(backbone).requires_grad_().build_context(support), context)


def test_predict_uses_informative_missing_values(backbone, make_support, rng):
    x = rng.normal(size=(300, 3))
    y = rng.integers(2, size=300)
    x[y == 1, 0] = np.nan
    assert compute_accuracy(backbone, make_support(x[:150], y[:150]), x[150:], y[150:]) > 0.98


def test_predict_is_accurate_with_150_classes(backbone, make_support, rng):
    y = np.arange(900) % 150
    x = 2 * rng.normal(size=(150, 12))[y] + 0.5 * rng.normal(size=(900, 12))
    assert compute_accuracy(backbone, make_support(x[:600], y[:600], 150), x[600:], y[600:]) > 0.95


def test_mean_probability_of_rare_class_matches_its_frequency(backbone, make_support, rng):
    predicted_rates, observed_rates = [], []
    for _ in range(10):  # each table has only about ten positive rows
        x = rng.normal(size=(1500, 5))
        y = rng.random(500) < 1 / (1 + np.exp(4.3 - x[:500, 0]))
        proba = predict_outputs(backbone, make_support(x[:500], y), x[500:]).softmax(1)
        predicted_rates.append(float(proba[:, 1].mean()))
        observed_rates.append(y.mean())
    assert np.mean(predicted_rates) == pytest.approx(np.mean(observed_rates), rel=0.15)


def test_row_weights_determine_class_priors(backbone, make_support, rng):
    x = rng.normal(size=(300, 3))
    y = np.arange(300) % 2
    proba = predict_outputs(backbone, make_support(x, y, weight=1 + 3 * y), x + 0.1).softmax(1)
    assert proba[:, 1].mean() == pytest.approx(0.8, abs=0.05)


def test_predict_is_invariant_to_row_column_and_class_order(backbone, make_support, rng):
    x = rng.normal(size=(250, 5))
    y = np.digitize(x[:200, 0] + x[:200, 1] ** 2, [0.3, 1.5])
    expected = predict_outputs(backbone, make_support(x[:200], y, 3), x[200:]).softmax(1)

    x = x[:, ::-1].copy()
    reversed_support = make_support(x[199::-1].copy(), 2 - y[::-1], 3)
    proba = predict_outputs(backbone, reversed_support, x[200:]).softmax(1)

    assert_close(proba.flip(1), expected, atol=0.01, rtol=0)


def test_query_gradients_match_finite_differences(backbone, make_support, rng):
    x = rng.normal(size=(300, 4))
    support = make_support(x[:200], x[:200, 0] + x[:200, 1] + rng.normal(size=200) > 0)
    context = backbone.build_context(support)
    queries = torch.tensor(x[200:], requires_grad=True)

    def compute_margins(rows):
        return backbone.predict(support, context, rows).diff(dim=1)[:, 0]

    (gradient,) = torch.autograd.grad(compute_margins(queries).sum(), queries)
    differences = [
        compute_margins(queries + step) - compute_margins(queries - step)
        for step in 1e-6 * torch.eye(4, dtype=torch.float64)
    ]
    assert_close(gradient, torch.stack(differences, 1) / 2e-6, atol=1e-4, rtol=1e-3)


def test_support_gradients_match_finite_differences(backbone, make_support, rng):
    x = torch.tensor(rng.normal(size=(200, 4))).float()
    support = make_support(x[:120], x[:120, 0] + x[:120, 1] + x[80:, 2] > 0)
    likelihood = make_likelihood(support)
    tuning = backbone._tune_kernel(support, likelihood)
    features = tuning.features

    def compute_loss(rows, features):
        new_support = replace(support, x=rows[:120])
        new_tuning = tuning._replace(features=features)
        context = backbone._solve_context(new_support, likelihood, new_tuning, seed=0)
        logits = backbone.predict(new_support, context, rows[120:].double())
        return logits.log_softmax(1)[:, 0].mean()

    def compute_perturbed_loss(rows):
        """Keep the features constant in standard units of their columns."""
        scale = (rows[:120].std(0) / x[:120].std(0))[features.column]
        centered_start = features.start - x[:120].mean(0)[features.column]
        start = centered_start * scale + rows[:120].mean(0)[features.column]
        return compute_loss(rows, features._replace(start=start, width=features.width * scale))

    rows = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_loss(rows, features), rows)
    step = 2e-3 * gradient.sign() * (torch.arange(200) < 120)[:, None]
    difference = (compute_perturbed_loss(x + step) - compute_perturbed_loss(x - step)) / 2
    assert float(difference) == pytest.approx(float((gradient * step).sum()), rel=0.05)
    # Rescaling or shifting a whole column has a zero gradient.
    for direction in (x, torch.ones_like(x)):
        assert (gradient * direction).sum(0).abs().max() < 1e-3 * gradient.abs().sum(0).max()


def test_support_gradients_are_finite_with_missing_values_and_constant_columns(
    backbone, make_support, rng
):
    x = rng.normal(size=(80, 4))
    x[::7, 1] = np.nan
    x[:, 2] = 1.0
    support = make_support(x[:60], x[:60, 0] > 0)
    support.x.requires_grad_()
    predict_outputs(backbone, support, x[60:]).log_softmax(1)[:, 0].sum().backward()
    assert support.x.grad.isfinite().all()
    assert support.x.grad[:, 0].any()


def test_embed_scales_up_informative_column(backbone, make_support, rng):
    x = rng.normal(size=(300, 6))
    support = make_support(x, x[:, 0] > 0)
    origin_and_unit_vectors = torch.cat([torch.zeros(1, 6), torch.eye(6)])
    embeddings = backbone.embed(support, backbone.build_context(support), origin_and_unit_vectors)
    distances = (embeddings[1:] - embeddings[0]).norm(dim=1)
    assert distances[0] > 3 * distances[1:].max()


def test_regression_quantiles_are_sorted_and_calibrated(backbone, make_support, rng):
    x = rng.normal(size=(1400, 4))
    true_mean = 50 + 10 * np.sin(2 * x[:, 0]) + 5 * x[:, 1]
    y = true_mean + 2 * rng.normal(size=1400)
    quantiles = predict_outputs(backbone, make_support(x[:400], y[:400], 0), x[400:]).numpy()
    assert (np.diff(quantiles) >= 0).all()
    assert np.sqrt(np.mean((quantiles.mean(1) - true_mean[400:]) ** 2)) < 1.5
    coverage = (y[400:, None] < quantiles).mean(0)
    np.testing.assert_allclose(coverage, QUANTILE_LEVELS, atol=0.1)


@given(
    x=arrays(np.float32, st.tuples(st.integers(1, 12), st.integers(1, 4))),
    n_classes=st.integers(2, 5),
    categorical_indices=st.sampled_from([(), (0,)]),
)
def test_logits_are_finite_for_any_values(
    backbone, make_support, x, n_classes, categorical_indices
):
    y = np.arange(len(x)) % n_classes
    support = make_support(x, y, n_classes, categorical=categorical_indices)
    assert predict_outputs(backbone, support, np.vstack([x, -x])).isfinite().all()


def test_cholesky_solve_passes_gradcheck():
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.rand(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in [(6, 6), (6,), (6, 2)]
    ]

    def solve_system(root, noise, site_means):
        return CholeskySolve.apply(root @ root.T, noise + 1, site_means)

    assert torch.autograd.gradcheck(solve_system, inputs, atol=1e-4)


@pytest.fixture
def exact_problem(make_support, rng):
    """A small regression problem with the untuned kernel, without mixtures."""
    x = rng.normal(size=(30, 3))
    support = make_support(x, x[:, 0] ** 2, 0)
    likelihood = make_likelihood(support)
    search = FeatureSearch(support.x, support.categorical, likelihood.centered_targets, large=False)
    design = search.initial_design
    n_features = len(design.values)
    hyperparameters = Hyperparameters(
        torch.zeros(n_features, N_PARTS), torch.zeros(N_SCALES), torch.zeros(n_features)
    )
    kernel = make_kernel(
        design.values, design.features.axis, hyperparameters, torch.zeros(1, 3), prune=False
    )
    sites = Sites(likelihood.targets, torch.full((30,), SITE_NOISE))
    return design, likelihood, ExactPosterior(kernel, design.values, likelihood, sites)


def compute_noisy_covariance(kernel, design):
    coordinates = kernel.compute_coordinates(design.values)
    covariance = compute_gram_matrices(coordinates, kernel.named_scales)[0]
    return covariance + SITE_NOISE * torch.eye(len(covariance))


def test_leave_one_out_mean_equals_refit_without_row(exact_problem):
    design, likelihood, posterior = exact_problem
    covariance = compute_noisy_covariance(posterior.kernel, design)
    expected = covariance[0, 1:] @ torch.linalg.solve(covariance[1:, 1:], likelihood.targets[1:])
    assert_close(posterior.loo.mean[0], expected, atol=1e-3, rtol=0)


def test_marginal_likelihood_gradients_match_autograd(exact_problem):
    design, likelihood, posterior = exact_problem
    log_weights = (2 * posterior.kernel.gains.log()).requires_grad_()
    kernel = posterior.kernel._replace(gains=(log_weights / 2).exp())
    covariance = compute_noisy_covariance(kernel, design)
    y = likelihood.targets * (posterior.inverse.trace() / posterior.alpha.square().sum()).sqrt()
    log_likelihood = -((y * torch.linalg.solve(covariance, y)).sum() + covariance.logdet()) / 2
    (expected,) = torch.autograd.grad(log_likelihood, log_weights)

    gradients = compute_gradients_(posterior, design, likelihood).features[:, 3:6].sinh()

    assert_close(gradients, expected.T * torch.tensor([1, 1, 2]), atol=1e-3, rtol=1e-3)
