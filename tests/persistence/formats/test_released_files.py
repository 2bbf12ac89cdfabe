"""Files from every released format open, whole, in today's code."""

import json
import re
import runpy
import tarfile
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import load
from tabgrow.backbones.gaussian_process import network
from tabgrow.persistence.summary import summarize_model_file

DIRECTORY = Path(__file__).parent
WRITER = runpy.run_path(DIRECTORY / "write_fixtures.py")
X, TARGETS = WRITER["make_table"](1000, 2)
KINDS = (
    "whole routed encoders levels regressor amounts beta-codes beta-head grown grown-regressor "
    "tabii foreign"
).split()
REBUILT_KINDS = {
    "1": {"levels", "amounts"},
    "2": set(),
}  # those that each format predicted incorrectly


@pytest.fixture(scope="module", params=list(REBUILT_KINDS))
def directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats") / request.param
    directory.mkdir()
    with tarfile.open(DIRECTORY / f"{request.param}.tar.xz") as archive:
        for member in archive:
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return directory


def load_model(path):
    """Return the model, and the number of warnings that it was rebuilt."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = load(path, estimator=WRITER["make_estimator"]())
    assert all("was rebuilt" in str(warning.message) for warning in caught)
    return model, len(caught)


def find_numbers(report):
    """Return the numbers in a printed report, whose wording may change between releases."""
    return sorted(re.findall(r"\d+(?:\.\d+)?", str(report)))


def check_records_and_round_trip(model, directory, kind, tmp_path):
    expected = json.loads((directory / "expected.json").read_text())[kind]
    assert model.roles_ == expected["roles"]
    assert find_numbers(getattr(model, "growth_", "")) == find_numbers(expected["growth"])
    model.save(tmp_path / "again")
    result, warning_count = load_model(tmp_path / "again")
    assert not warning_count
    assert_allclose(
        WRITER["predict_outputs"](result, X[:20]),
        WRITER["predict_outputs"](model, X[:20]),
        rtol=0,
        atol=1e-9,
    )
    return expected


@pytest.mark.parametrize("kind", KINDS)
def test_released_model_keeps_predictions_unless_they_were_faulty(directory, kind, tmp_path):
    model, warning_count = load_model(directory / f"{kind}.tabgrow")
    expected = check_records_and_round_trip(model, directory, kind, tmp_path)
    assert warning_count == (kind in REBUILT_KINDS[directory.name])
    if warning_count:
        assert WRITER["compute_error"](model, X, TARGETS) <= expected["error"]
    else:
        assert_allclose(WRITER["predict_outputs"](model, X[:12]), expected["answers"], atol=1e-5)
    assert (
        f"Model format {directory.name}" in summarize_model_file(directory / f"{kind}.tabgrow")[0]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_model_with_outdated_backbone_is_rebuilt_without_loss(
    directory, kind, tmp_path, monkeypatch
):
    before, _ = load_model(directory / f"{kind}.tabgrow")
    with monkeypatch.context() as patch:
        patch.setattr(network, "VERSION", network.VERSION + 1)
        model, warning_count = load_model(directory / f"{kind}.tabgrow")
    expected = check_records_and_round_trip(model, directory, kind, tmp_path)
    assert warning_count == 1
    # Five steps leave its encoders nearly random, and its error moves by 20% with the seed.
    allowed = 1.1 if kind == "beta-codes" else 1.02
    assert WRITER["compute_error"](model, X, TARGETS) < allowed * expected["error"]
    for old, new in zip(before.model_.ensembles, model.model_.ensembles, strict=True):
        for name in ("x", "y", "weight"):
            torch.testing.assert_close(getattr(new.rows, name), getattr(old.rows, name))
        assert torch.equal(new.source_indices, old.source_indices)


@pytest.mark.parametrize("directory", ["2"], indirect=True)
@pytest.mark.parametrize("kind", ["solved", "per-class"])
def test_model_type_new_in_format_2_keeps_predictions(directory, kind, tmp_path):
    test_released_model_keeps_predictions_unless_they_were_faulty(directory, kind, tmp_path)


@pytest.mark.parametrize("directory", ["2"], indirect=True)
@pytest.mark.parametrize("kind", ["compact", "compact-regressor"])
def test_released_compact_model_keeps_predictions(directory, kind, tmp_path):
    model = load(directory / f"{kind}.tabgrow")
    expected = check_records_and_round_trip(model, directory, kind, tmp_path)
    assert_allclose(
        WRITER["predict_outputs"](model, X[:12]), expected["answers"], rtol=1e-4, atol=1e-5
    )
    assert WRITER["compute_error"](model, X, TARGETS) == pytest.approx(expected["error"], rel=1e-5)


def test_changed_constant_triggers_rebuild_at_load(
    fitted_classifier, unseen_customers, tmp_path, monkeypatch
):
    fitted_classifier.save(tmp_path / "model")
    monkeypatch.setattr("tabgrow.tasks.classification.MIN_LOG_PROBABILITY", -1.5)
    model, warning_count = load_model(tmp_path / "model")
    assert warning_count == 1
    assert model.score(*unseen_customers) > 0.9


@pytest.mark.parametrize("kind", ["grown", "grown-regressor", "tabii", "foreign"])
def test_grow_with_few_rows_keeps_migrated_stage(directory, kind):
    model, _ = load_model(directory / f"{kind}.tabgrow")
    later, targets = WRITER["make_table"](15, 3)
    result = model.grow(later[model.feature_names_in_], targets[model.target_.name])
    assert WRITER["compute_error"](result, X, TARGETS) < 1.15 * WRITER["compute_error"](
        model, X, TARGETS
    )
    assert result.growth_.n_labels >= 120


def test_format_1_model_keeps_every_component():
    rows = pd.read_csv(DIRECTORY / "1-everything.csv")
    model, warning_count = load_model(DIRECTORY / "1-everything.tabgrow")
    assert warning_count == 1  # for its target encodings
    assert model.ensemble_.duplicate_counts
    assert [stage.report.method for stage in model.model_.stages] == ["auto", "tabii"]
    assert len(set(model.roles_.values())) == 5
    expected = rows[model.classes_].idxmax(axis=1)
    assert_array_equal(model.predict(rows[model.feature_names_in_]), expected)
