"""`grow` with the default method."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

from tabgrow import TabGrowClassifier, TabGrowRegressor, load
from tabgrow.cli import main
from tabgrow.data import exclusions
from tabgrow.data.exclusions import ExclusionReason

BASE_COLUMNS = ["pulse", "ward"]
LABEL_COUNT = 150


def keep_first_labels(y, label_count=LABEL_COUNT):
    return y.where(y.index < label_count)


@pytest.fixture(scope="module")
def base_model(make_patients):
    X, y = make_patients(300, 0)
    return TabGrowClassifier().fit(X[BASE_COLUMNS], y)


@pytest.fixture(scope="module")
def new_rows(make_patients):
    return make_patients(1500, 1)


@pytest.fixture(scope="module")
def compute_test_loss(make_patients):
    X, y = make_patients(1000, 2)
    return lambda model: log_loss(y, model.predict_proba(X[model.feature_names_in_]))


@pytest.fixture(scope="module")
def unsupervised_model(base_model, new_rows):
    return base_model.grow(new_rows[0])


@pytest.fixture(scope="module")
def supervised_model(base_model, new_rows):
    X, y = new_rows
    return base_model.grow(X, keep_first_labels(y))


def test_grow_without_labels_lowers_loss_and_reports_no_gain(
    base_model, unsupervised_model, new_rows, compute_test_loss
):
    X, _ = new_rows
    assert compute_test_loss(unsupervised_model) < 0.8 * compute_test_loss(base_model)
    report = unsupervised_model.growth_
    assert list(report.used) == ["marker", "scan"]
    assert (report.n_labels, report.confirmed, report.gain) == (0, None, None)
    is_changed = unsupervised_model.predict(X) != base_model.predict(X[BASE_COLUMNS])
    assert report.changed == is_changed.sum()


def test_grow_with_labels_lowers_loss_further_and_confirms_gain(
    base_model, unsupervised_model, supervised_model, compute_test_loss
):
    loss = compute_test_loss(supervised_model)
    assert loss < compute_test_loss(unsupervised_model)
    report = supervised_model.growth_
    assert (report.n_labels, report.confirmed) == (LABEL_COUNT, True)
    assert report.gain == pytest.approx(compute_test_loss(base_model) - loss, abs=0.12)


def test_grow_learns_pure_interaction_from_labels(base_model, new_rows, rng):
    X, y = new_rows
    a, magnitude = rng.normal(size=(2, len(y)))
    b = np.abs(magnitude) * np.sign(a) * np.where(y == "ill", 1, -1)
    X = X[BASE_COLUMNS].assign(a=a, b=b)
    assert base_model.grow(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9


def test_grow_improves_multiclass_accuracy(make_patients):
    X, y = make_patients(280, 0, 3)
    X_new, _ = make_patients(600, 1, 3)
    X_test, y_test = make_patients(600, 2, 3)
    base_model = TabGrowClassifier(mode="instant").fit(X[BASE_COLUMNS], y)
    base_accuracy = base_model.score(X_test[BASE_COLUMNS], y_test)
    assert base_model.grow(X_new).score(X_test, y_test) > base_accuracy + 0.05


def test_grow_does_not_modify_base_model(base_model, new_rows):
    expected = pickle.dumps(base_model)
    assert type(base_model.grow(new_rows[0][:300])) is TabGrowClassifier
    assert pickle.dumps(base_model) == expected
    assert not hasattr(base_model, "growth_")


def test_rows_without_new_values_get_base_prediction(base_model, supervised_model, new_rows):
    X = new_rows[0][:50]
    expected = base_model.predict_proba(X[BASE_COLUMNS])
    assert_array_equal(supervised_model.predict_proba(X[BASE_COLUMNS]), expected)
    assert_array_equal(supervised_model.predict_proba(X.assign(marker=np.nan, scan=None)), expected)


def test_absent_new_column_warns_and_equals_empty_column(supervised_model, new_rows):
    X = new_rows[0][:50]
    with pytest.warns(UserWarning, match="columns.* 'scan'"):
        proba = supervised_model.predict_proba(X.drop(columns="scan"))
    assert_array_equal(proba, supervised_model.predict_proba(X.assign(scan=None)))


def test_loaded_model_predicts_equally_in_any_batch(supervised_model, new_rows, tmp_path):
    X = new_rows[0][:60]
    expected = supervised_model.predict_proba(X)
    supervised_model.save(tmp_path / "grown")
    loaded = load(tmp_path / "grown")
    assert loaded.growth_ == supervised_model.growth_
    assert_allclose(loaded.predict_proba(pl.from_pandas(X)), expected, atol=1e-9)
    single_rows = [loaded.predict_proba(X[index : index + 1]) for index in range(0, 60, 12)]
    assert_allclose(np.vstack(single_rows), expected[::12], atol=1e-8)


@pytest.mark.parametrize("label_count", [0, 60])
def test_grow_excludes_noise_ids_and_duplicates(base_model, make_patients, rng, label_count):
    X, y = make_patients(500, 1)
    X = X[BASE_COLUMNS].assign(
        id=X.index,
        code=[f"p{index}" for index in X.index],
        beats=60 - 2 * X["pulse"],
        wing=X["ward"].str.upper(),
        blank=None,
    )
    models = []
    for _ in range(4):
        X = X.assign(noise=rng.normal(size=len(X)), colour=rng.choice(list("rgb"), len(X)))
        models.append(base_model.grow(X, keep_first_labels(y, label_count)))
    unchanged_models = [model for model in models if not model.growth_.used]
    assert len(unchanged_models) >= 3  # each test has a false discovery rate of 2%
    model = unchanged_models[-1]
    assert not model.growth_.confirmed
    assert model.growth_.set_aside == {
        **dict.fromkeys(["noise", "colour"], exclusions.WEAK_EVIDENCE.description),
        **dict.fromkeys(["id", "code"], exclusions.IDENTIFIER.description),
        "beats": ExclusionReason.from_duplicate("pulse").description,
        "wing": ExclusionReason.from_duplicate("ward").description,
        "blank": exclusions.EMPTY.description,
    }
    assert_array_equal(model.predict_proba(X), base_model.predict_proba(X[BASE_COLUMNS]))


def test_grow_learns_sparse_column_from_its_observed_rows(base_model, new_rows, compute_test_loss):
    X, y = new_rows
    model = base_model.grow(X[BASE_COLUMNS].assign(marker=X["marker"].where(X.index % 12 == 0)), y)
    assert model.growth_.n_rows == 125
    assert compute_test_loss(model) < 0.7 * compute_test_loss(base_model)


def test_second_stage_lowers_loss_and_preserves_first_stage(
    base_model, new_rows, compute_test_loss
):
    X, y = new_rows[0][:600], new_rows[1][:600]
    X_first = X[[*BASE_COLUMNS, "scan"]]
    first = base_model.grow(X_first, keep_first_labels(y, 80))
    second = first.grow(X)
    assert list(second.growth_.used) == ["marker"]
    assert compute_test_loss(second) < compute_test_loss(first) < compute_test_loss(base_model)
    assert_array_equal(second.predict_proba(X_first), first.predict_proba(X_first))


def test_later_labels_refit_last_stage(unsupervised_model, supervised_model, new_rows):
    X, y = new_rows
    refitted = unsupervised_model.grow(X, keep_first_labels(y))
    assert len(refitted.model_.stages) == 1
    expected = supervised_model.predict_proba(X[:200])
    assert_allclose(refitted.predict_proba(X[:200]), expected, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*'(marker|state)':UserWarning")
def test_grow_uses_column_that_was_empty_at_fit_but_not_target(make_patients):
    X, y = make_patients(200, 0)
    X_new, y_new = make_patients(600, 1)
    base_model = TabGrowClassifier(mode="instant").fit(X[BASE_COLUMNS].assign(marker=np.nan), y)
    model = base_model.grow(X_new.drop(columns="scan").assign(state=y_new))
    assert list(model.growth_.used) == ["marker"]
    assert model.roles_["marker"] == "number"


def test_grow_takes_last_columns_of_array_as_new(make_patients, new_rows):
    X, y = make_patients(300, 0)
    X_new, y_new = new_rows
    x_new = X_new[["pulse", "marker"]].to_numpy()
    base_model = TabGrowClassifier().fit(X[["pulse"]].to_numpy(), y == "ill")
    model = base_model.grow(x_new, [True, None] * 2 + [None] * 1496)
    assert list(model.growth_.used) == ["x1"]
    assert model.growth_.n_labels == 2
    assert model.score(x_new, y_new == "ill") > model.score(x_new[:, :1], y_new == "ill")


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        pytest.param(lambda X, y: (X[BASE_COLUMNS], y), "no (new )?column", id="no_new_column"),
        pytest.param(lambda X, y: (X.drop(columns="pulse"), y), "columns.*'pulse'", id="no_base"),
        pytest.param(lambda X, y: (X, y.replace("ill", "sick")), "'sick'", id="unknown_class"),
        pytest.param(lambda X, y: (X, y[:5]), "1,?500 rows", id="too_few_labels"),
        pytest.param(lambda X, y: (X[:0], None), "0 rows", id="no_rows"),
    ],
)
def test_grow_rejects_invalid_input(base_model, new_rows, make_arguments, message):
    with pytest.raises(ValueError, match=message):
        base_model.grow(*make_arguments(*new_rows))


def test_grow_ignores_labels_of_single_class(base_model, unsupervised_model, new_rows):
    X, y = new_rows
    with pytest.warns(UserWarning, match="one class"):
        model = base_model.grow(X, y.where(y == "ill"))
    assert_array_equal(model.predict_proba(X[:200]), unsupervised_model.predict_proba(X[:200]))


def test_class_prior_shift_does_not_confirm_noise_column(base_model, new_rows, rng):
    X, y = new_rows
    X = X[BASE_COLUMNS].assign(noise=rng.normal(size=len(X)))
    is_sampled = (y == "ill") | (y.index % 5 == 0)
    report = base_model.grow(X[is_sampled][:200], y[is_sampled][:200]).growth_
    assert report.gain > 3 * report.gain_error
    assert not report.confirmed


def test_grow_on_too_few_rows_keeps_base_predictions(base_model, new_rows):
    X, y = new_rows
    model = base_model.grow(X[:3], y[:3])
    assert not model.growth_.used
    expected = base_model.predict_proba(X[BASE_COLUMNS][:50])
    assert_array_equal(model.predict_proba(X[:50]), expected)


@pytest.mark.parametrize(("label_count", "max_error_ratio"), [(0, 0.9), (120, 0.65)])
def test_grow_lowers_regression_error_with_calibrated_intervals(
    rng, label_count, max_error_ratio, tmp_path
):
    y = rng.normal(size=2400)
    X = pd.DataFrame({"base": y + rng.normal(size=2400), "new": y + rng.normal(0, 0.4, 2400)})
    base_model = TabGrowRegressor(mode="instant").fit(X[["base"]][:400], y[:400])
    labels = np.where(np.arange(1000) < label_count, y[400:1400], np.nan)
    base_model.grow(X[400:1400], labels).save(tmp_path / "grown")
    model = load(tmp_path / "grown")

    X_test, y_test = X[1400:], y[1400:]
    base_error = np.std(base_model.predict(X_test[["base"]]) - y_test)
    assert np.std(model.predict(X_test) - y_test) < max_error_ratio * base_error
    lower, upper = model.predict_quantiles(X_test, [0.05, 0.95]).T
    assert 0.85 < np.mean((lower < y_test) & (y_test < upper)) < 0.99


def test_grow_command_matches_python_and_writes_report(
    base_model, supervised_model, new_rows, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    X, y = new_rows
    base_model.save("base")
    X.assign(state=keep_first_labels(y)).to_csv("new.csv", index=False, na_rep="NA")
    assert main("grow base new.csv -o grown --report page.html".split()) == 0
    assert capsys.readouterr().out.strip() == str(supervised_model.growth_)
    assert "Held-out labels confirm a gain" in (tmp_path / "page.html").read_text("utf-8")
    assert main("predict grown new.csv -o out.csv".split()) == 0
    expected = supervised_model.predict_proba(X)
    assert_allclose(pd.read_csv("out.csv").iloc[:, 1:], expected, atol=1e-6)
    assert main(["inspect", "grown"]) == 0
    assert "Used: marker" in capsys.readouterr().out
