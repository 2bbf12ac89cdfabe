"""`grow` in several batches, on the base model's training rows, and with unusable columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss

from tabgrow import TabGrowClassifier, TabGrowRegressor, load
from tabgrow.data import exclusions

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(3000, 4)), columns=["base", "other", "new", "newer"])
Y = X["base"] + 2 * X["new"] + X["newer"] + RNG.normal(size=3000) > 0
X_BASE = X[["base", "other"]]
X_GROWN = X[["base", "other", "new"]]


def compute_test_loss(model):
    X_test = X.reindex(columns=model.feature_names_in_)[2000:]
    return log_loss(Y[2000:], model.predict_proba(X_test))


@pytest.fixture(scope="module")
def base_model():
    return TabGrowClassifier(mode="instant").fit(X_BASE[:400], Y[:400])


@pytest.fixture(scope="module")
def grown_model(base_model):
    return base_model.grow(X_GROWN[400:520], Y[400:520])


def test_grow_accumulates_rows_and_labels_after_load(grown_model, tmp_path):
    grown_model.save(tmp_path / "grown")
    X_batch = X_GROWN[700:730]
    model = load(tmp_path / "grown").grow(X_batch, Y[700:730])
    report = model.growth_
    assert (report.n_rows, report.n_labels) == (150, 150)
    assert compute_test_loss(model) < compute_test_loss(grown_model) + 0.02
    # The report compares with the model that was passed in, which has nearly all of the gain.
    assert report.changed == (model.predict(X_batch) != grown_model.predict(X_batch)).sum()
    assert abs(report.gain) < 0.3 * grown_model.growth_.gain
    assert "added rows" in str(report)


def test_batches_below_minimum_size_lower_loss_together(base_model):
    model = base_model
    for start in range(400, 457, 19):
        model = model.grow(X_GROWN[start : start + 19], Y[start : start + 19])
    assert model.growth_.n_labels == 57
    assert compute_test_loss(model) < 0.8 * compute_test_loss(base_model)


def test_repeated_rows_count_once_and_keep_labels(grown_model):
    report = grown_model.grow(X_GROWN[450:570]).growth_
    assert (report.n_rows, report.n_labels) == (170, 120)


def test_rows_of_stage_without_used_column_are_retained(grown_model, rng):
    model = grown_model.grow(X_GROWN[700:730].assign(noise=rng.normal(size=30)), Y[700:730])
    X_test = X_GROWN[2000:2100]
    assert_array_equal(model.predict_proba(X_test), grown_model.predict_proba(X_test))
    X_batch = X_GROWN[800:860].assign(row_id=np.arange(60))
    assert model.grow(X_batch, Y[800:860]).growth_.n_labels == 120 + 30 + 60


def test_grow_on_training_rows_matches_grow_on_unseen_rows(rng):
    latent = rng.normal(size=2400)
    X = pd.DataFrame(
        {
            "base": latent + rng.normal(0, 1.5, 2400),
            "new": latent + rng.normal(0, 0.3, 2400),
            "noise": np.tile(rng.normal(size=1200), 2),
        }
    )
    y = latent + rng.normal(0, 0.3, 2400)
    base_model = TabGrowRegressor().fit(X[["base", "noise"]][:200], y[:200])
    from_training = base_model.grow(X[:200], y[:200])
    from_unseen = base_model.grow(X[200:400], y[200:400])
    assert from_training.score(X[1400:], y[1400:]) > from_unseen.score(X[1400:], y[1400:]) - 0.03
    assert from_training.growth_.gain == pytest.approx(from_unseen.growth_.gain, rel=0.25)


def test_leaking_column_is_used_only_with_explicit_role(base_model):
    X_batch = X_GROWN[400:500].assign(collections=Y)
    y = Y[400:500]
    model = base_model.grow(X_batch, y)
    assert model.growth_.set_aside == {"collections": exclusions.TARGET_LEAKAGE.description}
    assert "collections" in model.grow(X_batch[:12], y[:12]).growth_.set_aside
    overridden = model.grow(X_batch, y, roles={"collections": "number"})
    assert next(iter(overridden.growth_.used)) == "collections"
    assert "collections" in overridden.grow(X_batch[:50], y[:50]).growth_.used


def test_grow_excludes_noise_beside_informative_columns(base_model, rng):
    noise = {f"noise {index}": rng.normal(size=280) for index in range(4)}
    report = base_model.grow(X[400:680].assign(**noise), Y[400:680]).growth_
    assert list(report.used) == ["new", "newer"]
    assert report.set_aside == dict.fromkeys(noise, exclusions.WEAK_EVIDENCE.description)


def test_duplicate_rows_do_not_confirm_noise_column(base_model, rng):
    indices = np.tile(np.arange(400, 480), 3)
    # Without rounding it would partition the rows as a base column does, and be a duplicate of it.
    X_batch = X_BASE.assign(noise=rng.normal(size=3000).round(1)).iloc[indices]
    assert base_model.grow(X_batch, Y[indices]).growth_.confirmed is False


@pytest.mark.parametrize("noise_std", [0.1, 2.0])
def test_grown_regressor_intervals_have_nominal_coverage(noise_std, rng):
    y = X["base"] + 2 * X["new"] + noise_std * rng.normal(size=3000)
    base_model = TabGrowRegressor(mode="instant").fit(X_BASE[:400], y[:400])
    model = base_model.grow(X_GROWN[400:690], y[400:690])
    quantiles = model.predict_quantiles(X_GROWN[1500:], [0.05, 0.25, 0.75, 0.95])
    is_below = y[1500:].to_numpy()[:, None] < quantiles
    assert np.mean(is_below[:, 3] & ~is_below[:, 0]) == pytest.approx(0.9, abs=0.05)
    # Calibration on 290 labels gives this fraction a standard error of 0.03.
    assert np.mean(is_below[:, 2] & ~is_below[:, 1]) == pytest.approx(0.5, abs=0.075)


def test_grown_zero_inflated_regressor_preserves_mean_and_follows_new_column(rng):
    claim_proba = np.where(X["new"] > 0.7, 0.6, 0.01)
    y = (rng.random(3000) < claim_proba) * rng.gamma(4, 250, 3000)
    base_model = TabGrowRegressor(mode="instant").fit(X_BASE[:400], y[:400])
    predictions = base_model.grow(X_GROWN[400:690], y[400:690]).predict(X_GROWN[2000:])
    assert predictions.mean() == pytest.approx(y[:690].mean(), rel=0.2)
    assert np.corrcoef(predictions, claim_proba[2000:])[0, 1] > 0.75


@pytest.mark.parametrize("method_name", ["grow", "score"])
def test_labels_with_misaligned_index_are_rejected(base_model, method_name):
    with pytest.raises(ValueError, match="index"):
        getattr(base_model, method_name)(X[400:500], Y[400:500][::-1])
