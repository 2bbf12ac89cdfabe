"""Released files that use every optional field open, whole, in today's code."""

import io
import json
import runpy
import tarfile
from functools import cache
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tabgrow import load
from tabgrow.predictors.mixture import HorizonMixture, UnseenGroupMixture
from tabgrow.predictors.protocol import find_predictors

DIRECTORY = Path(__file__).parent
WRITER = runpy.run_path(DIRECTORY / "write_feature_fixtures.py")
FORMATS = [2, 3]
NAMES = (
    "column-types compact-column-types updated long-forecast short-forecast group-effects "
    "interactions duplicates grown-by-entity two-stages tabii-prompt external"
).split()


@cache
def read_archive(file_format):
    with tarfile.open(DIRECTORY / f"{file_format}-features.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def load_bytes(content):
    return load(io.BytesIO(content), estimator=WRITER["make_external_estimator"]())


def load_fixture(name, file_format=2):
    return load_bytes(read_archive(file_format)[f"{name}.tabgrow"])


@pytest.mark.filterwarnings("ignore:Column 'rooms'")  # a compact model keeps no tokens
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("file_format", FORMATS)
def test_load_restores_predictions_and_records_also_after_saving_again(file_format, name):
    expected = json.loads(read_archive(file_format)["expected.json"])[name]
    migrated = load_fixture(name, file_format)
    migrated.save(buffer := io.BytesIO())
    for model in (migrated, load_bytes(buffer.getvalue())):
        outputs = WRITER["predict_outputs"](model, WRITER["make_queries"](name))
        assert_allclose(outputs, expected["outputs"], rtol=1e-4, atol=1e-4)
        for key, value in WRITER["describe_model"](model).items():
            assert (expected[key] or {}).items() <= (value or {}).items()
            assert bool(value) == bool(expected[key])


@pytest.mark.parametrize("file_format", FORMATS)
def test_fixtures_use_the_optional_fields(file_format):
    def load_model(name):
        return load_fixture(name, file_format).model_

    assert find_predictors(load_model("long-forecast").predictor, UnseenGroupMixture)
    assert find_predictors(load_model("short-forecast").predictor, HorizonMixture)
    paired = load_model("group-effects").ensemble
    assert paired.group_effects if file_format == 2 else paired.generated_features.group_encodings
    member_tags = {member.type_tag for member in load_model("interactions").ensemble.members}
    assert ("trees" in member_tags) == (file_format > 2)
    assert load_model("interactions").ensemble.generated_features.interactions
    assert load_model("duplicates").ensemble.duplicate_counts


@pytest.mark.filterwarnings("ignore:Column 'rooms'")
def test_migrated_model_finds_its_rows_in_every_column_type():
    (X, y), model = WRITER["make_orders"](150, 0), load_fixture("column-types")
    X = X[WRITER["TYPED_COLUMNS"]]
    assert model.forget(X[:3]).change_.forgotten == 3
    with pytest.raises(ValueError, match="does not hold the values of 'order_id'"):
        model.forget(X[["order_id"]][:3])
    updated = model.update(X, y)
    assert (updated.change_.n_rows, updated.change_.repeated) == (150, 150)
    assert updated.forget(X[["order_id"]][:3]).change_.forgotten == 3
    assert updated.score(X, y) > 0.8


def test_migrated_model_keeps_its_absent_and_dropped_columns():
    X, y = WRITER["make_orders"](60, 5)
    updated = load_fixture("updated").update(X[WRITER["TYPED_COLUMNS"]], y)
    assert "city" not in updated.roles_
    assert updated.change_.ordinary == ["born"]
    assert updated.model_.data.has_value(["born"]).sum() == 210


def test_migrated_model_forgets_a_group_by_its_unsalted_hash():
    X, _ = WRITER["make_sales"](300, 0, 300)
    forgotten = load_fixture("short-forecast").forget({"store_id": ["S3"]}).change_.forgotten
    assert forgotten == (X["store_id"] == "S3").sum()


@pytest.mark.parametrize("name", ["grown-by-entity", "two-stages", "external"])
def test_migrated_stage_keeps_its_rows_when_it_grows_again(name):
    (X, y), model = WRITER["make_orders"](30, 5), load_fixture(name)
    grown = model.grow(X[model.feature_names_in_], y > 2.7)
    assert grown.growth_.n_rows == model.growth_.n_rows + 30
    assert grown.growth_.n_labels == model.growth_.n_labels + 30


def test_migrated_stage_keeps_its_validation_groups():
    X, _ = WRITER["make_orders"](150, 1)
    groups = load_fixture("grown-by-entity").model_.data["customer"].to_pandas()[150:]
    assert_array_equal(groups.factorize()[0], X["customer"].factorize()[0])


def test_migrated_tabii_stage_is_refitted_without_its_language_model():
    X, _ = WRITER["make_orders"](150, 0)
    model = load_fixture("tabii-prompt")
    refitted = model.forget(X[["city", "born"]][:1])
    before, after = (each.model_.stages[0].method.prompt for each in (model, refitted))
    assert refitted.growth_.method == "tabii"
    assert_allclose(after.unique(dim=0), before.unique(dim=0), atol=1e-6)
