import io
import os
from functools import reduce
from operator import getitem

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from tabgrow import Recipe, TabGrowClassifier, load
from tabgrow.backbones.gaussian_process.weights import BUNDLED_WEIGHTS_PATH
from tabgrow.backbones.soft_neighbors import SoftNearestNeighbors
from tabgrow.utils.tensor_file import read_tree, write_tree

ENSEMBLE = ["model", "predictor", "base", "base"]  # inside imputation and extrapolation
MEMBERS = [*ENSEMBLE, "members"]


@pytest.fixture
def model_path(fitted_classifier, tmp_path):
    fitted_classifier.save(tmp_path / "model.tabgrow")
    return tmp_path / "model.tabgrow"


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"age,plan\n1,2\n", "not a tabgrow model"),
        (lambda data: BUNDLED_WEIGHTS_PATH.read_bytes(), "not a tabgrow model"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"stayed", b"stayer"), "checksum"),
    ],
)
def test_load_rejects_corrupt_file(model_path, corrupt_content, message):
    model_path.write_bytes(corrupt_content(model_path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(model_path)


def test_load_rejects_newer_format(model_path):
    write_tree(model_path, "model", read_tree(model_path, "model") | {"format": 4})
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        load(model_path)


def test_failed_save_keeps_previous_file(fitted_classifier, model_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    before = model_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fitted_classifier.save(model_path)
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_save_keeps_permissions_of_replaced_file(fitted_classifier, model_path):
    model_path.chmod(0o600)
    fitted_classifier.save(model_path)
    assert model_path.stat().st_mode & 0o777 == 0o600


def test_save_rejects_unfitted_model(tmp_path):
    with pytest.raises(NotFittedError):
        TabGrowClassifier(mode="instant").save(tmp_path / "model")


def test_load_requires_backbone_with_same_fingerprint(rng, tmp_path, backbone):
    x = rng.normal(size=(50, 2))
    model = TabGrowClassifier(backbone=SoftNearestNeighbors()).fit(x, x[:, 0] > 0)
    model.save(tmp_path / "model")
    for wrong_backbone in (None, backbone):
        with pytest.raises(ValueError, match="fingerprint 'neighbour-vote'"):
            load(tmp_path / "model", backbone=wrong_backbone)
    loaded = load(tmp_path / "model", backbone=SoftNearestNeighbors())
    assert_allclose(loaded.predict_proba(x), model.predict_proba(x), rtol=0, atol=1e-9)


def test_save_and_load_accept_file_object(fitted_classifier, unseen_customers):
    fitted_classifier.save(file := io.BytesIO())
    file.seek(0)
    assert_allclose(
        load(file).predict_proba(unseen_customers[0]),
        fitted_classifier.predict_proba(unseen_customers[0]),
        rtol=0,
        atol=1e-9,
    )


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_derived_model_inherits_file_permissions(model_path, unseen_customers, tmp_path):
    model_path.chmod(0o600)
    load(model_path).grow(unseen_customers[0].assign(extra=np.arange(200) % 7)).save(
        tmp_path / "grown"
    )
    assert (tmp_path / "grown").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["format"], "two"),
        (["model", "predictor", "type"], "unknown"),
        ([*ENSEMBLE, "weights"], [1.0]),
        ([*ENSEMBLE[:-1], "is_numeric"], torch.ones(1).bool()),
        (["model"], []),
        (["model", "schema", "origins"], [0.0]),
        (["model", "target", "classes", "values"], []),
        ([*ENSEMBLE, "rows", "x"], 3),
        (
            [*MEMBERS, 1, "router", "children"],
            torch.zeros(1, 2).long(),
        ),
        (
            [*MEMBERS, 1, "partitions", 1, "selection", "rows"],
            torch.tensor([999]),
        ),
        ([*MEMBERS, 0, "partitions", 0, "context"], {}),
    ],
)
def test_invalid_contents_with_valid_checksum_raise_one_line_error(
    customers, tmp_path, keys, value
):
    model_path = tmp_path / "model.tabgrow"
    TabGrowClassifier(mode=Recipe(rounds=2, halvings=1)).fit(*customers).save(model_path)
    tree = read_tree(model_path, "model")
    reduce(getitem, keys[:-1], tree)[keys[-1]] = value
    write_tree(model_path, "model", tree)
    with pytest.raises(ValueError, match=r"^[^\n]*is corrupt[^\n]*$"):
        load(model_path)


def test_backbone_weights_and_shared_context_are_stored_once(make_patients, tmp_path):
    (X, y), later = make_patients(300, 0), make_patients(100, 1)
    grown = TabGrowClassifier(mode=Recipe(halvings=1)).fit(X[["pulse"]], y).grow(*later)
    grown.save(tmp_path / "model")
    assert len(grown.model_.ensembles) == 2
    assert (tmp_path / "model").stat().st_size < 1.5 * BUNDLED_WEIGHTS_PATH.stat().st_size
    ensemble = reduce(getitem, [*ENSEMBLE, "base"], read_tree(tmp_path / "model", "model"))
    partition = ensemble["members"][0]["partitions"][0]
    assert partition["context"]["dual"] is ensemble["embedding"]["neighbourhood"]["context"]["dual"]


def test_labels_of_unsupported_type_are_saved_as_strings_with_warning(rng, tmp_path):
    x = rng.uniform(size=(30, 1))
    model = TabGrowClassifier(mode="instant").fit(x, pd.cut(x[:, 0], [0, 0.5, 1]))
    with pytest.warns(UserWarning, match="Interval are saved as their text"):
        model.save(tmp_path / "model")
    assert load(tmp_path / "model").classes_.tolist() == ["(0.0, 0.5]", "(0.5, 1.0]"]


def test_file_holds_no_values_of_ignored_columns(customers, tmp_path):
    X, y = customers
    X = X.assign(email=[f"user{n}@example.org" for n in range(400)], secret="sesame", pin=7.25e7)
    X = X.assign(pin=X["pin"] + X["age"])
    with pytest.warns(UserWarning, match=r"'email' \(personal data\); 'secret' \(constant\)"):
        model = TabGrowClassifier(mode="instant", roles={"pin": "ignored"}).fit(X, y)
    model.save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not [text for text in (b"example.org", b"72500") if text in content]
    assert b"basic" in content
    loaded = load(tmp_path / "model")
    assert loaded.ensemble_.rows.x.shape[1] == 5
    assert_allclose(loaded.predict_proba(customers[0]), model.predict_proba(X), rtol=0, atol=1e-9)
