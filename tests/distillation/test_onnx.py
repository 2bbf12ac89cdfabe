import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, checker

from tabgrow import TabGrowClassifier, TabGrowRegressor
from tabgrow.cli import main
from tabgrow.data.column_types import CategoryColumn
from tabgrow.data.parsing.dates import SECONDS_PER_DAY, extract_date_parts
from tabgrow.distillation.input_encoding import FIRST_LEVEL_INDEX
from tabgrow.distillation.onnx import features, network
from tabgrow.distillation.onnx.builder import GraphBuilder, declare_tensor
from tabgrow.distillation.onnx.dates import add_date_parts
from tabgrow.estimators.compact import CompactModel
from tabgrow.utils.diagnostics import suppress_warnings

PARITY_ERROR = r"differs from the compact model by .* was not written"
RAW_VALUES = {
    "padded": ["  Private", "Self  employed\t", " ?", " N/a "],
    "answer": ["Y", "yes", "N", "nO"],
    "full_width": ["\uff21\uff22", "\u99c5\uff08\u5317\uff09", "cafe\u0301"],
    "region": ["NA", "EU", "APAC"],
    "code": [1.0, 2.0, 30.0],
    "flag": [True, False],
    "size": [" S", " M", " L"],
}


@pytest.fixture(scope="module")
def raw_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice(values, 200) for name, values in RAW_VALUES.items()})
    X.loc[:1, "padded"] = ["priVATE", " Quixley"]
    X.loc[0, "size"] = " XL"
    X["size"] = pd.Categorical(X["size"], [*RAW_VALUES["size"], " XL"], ordered=True)
    return X


@pytest.fixture(scope="module")
def raw_model(raw_table, limit_distillation):
    y = sum(raw_table[name] == values[0] for name, values in RAW_VALUES.items()) * 1.0
    roles = {"code": "category", "flag": "category"}
    with suppress_warnings(), limit_distillation(step_count=20, row_count=600):
        return TabGrowRegressor(mode="instant", roles=roles).fit(raw_table, y).compact()


@pytest.fixture(scope="module")
def date_session():
    """Return the names of the date parts, and an ONNX Runtime session that computes them."""
    graph = GraphBuilder(["timestamp"])
    parts = add_date_parts(graph, "timestamp")
    inputs = [declare_tensor("timestamp", TensorProto.DOUBLE)]
    outputs = [declare_tensor(name, TensorProto.DOUBLE) for name in parts.values()]
    content = graph.make_model(inputs, outputs).SerializeToString()
    return list(parts), onnxruntime.InferenceSession(content)


def make_loan_inputs(X):
    return {
        "income": X["income"].to_numpy(),
        "age": X["age"].to_numpy(float),
        "region": X["region"].fillna("").to_numpy(object),
        "grade": X["grade"].astype(object).fillna("").to_numpy(object),
        "born": (X["born"] - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "height": X["height"].str.removesuffix(" cm").astype(float).to_numpy(),
    }


def export_and_load(model, directory):
    path = directory / "model.onnx"
    model.export(path)
    checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path)


def assert_string_parity(model, X, directory):
    inputs = {name: np.array([str(value) for value in X[name]], object) for name in X}
    (prediction,) = export_and_load(model, directory).run(["prediction"], inputs)
    assert_allclose(prediction, model.predict(X), atol=1e-4)


@pytest.fixture
def incomplete_loans(unseen_loans):
    """Rows with missing values and an unseen level."""
    X = unseen_loans.X.copy()
    X.loc[::5, "region"] = "east"
    X.loc[1::5, "region"] = None
    X.loc[::7, ["born", "height", "grade"]] = None
    return X


def test_exported_classifier_matches_python(classifiers, incomplete_loans, tmp_path):
    model = classifiers.compact
    session = export_and_load(model, tmp_path)
    inputs = make_loan_inputs(incomplete_loans)
    assert [declared.name for declared in session.get_inputs()] == list(inputs)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == model.classes_.tolist()
    prediction, proba = session.run(["prediction", "probabilities"], inputs)
    assert_array_equal(prediction, model.predict(incomplete_loans))
    assert_allclose(proba, model.predict_proba(incomplete_loans), atol=1e-4)


def test_exported_regressor_matches_python(regressors, incomplete_loans, predict_matrix, tmp_path):
    model = regressors.compact
    session = export_and_load(model, tmp_path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["quantiles"]) == [0.05, 0.5, 0.95]
    outputs = session.run(["prediction", "quantiles"], make_loan_inputs(incomplete_loans))
    assert_allclose(np.column_stack(outputs), predict_matrix(model, incomplete_loans), atol=1e-4)


def test_exported_interactions_match_python(classifiers, incomplete_loans, tmp_path):
    student = classifiers.compact.compact_
    encoder = student.network.encoder
    left, right = encoder.numeric.feature_indices[:2]
    numeric = encoder.numeric._replace(
        pair_indices=np.array([[left, right], [left, right]]), is_ratio=np.array([True, False])
    )
    # Connect a third of the bins to the ratio, and another third to the difference.
    feature_count = len(numeric.feature_indices)
    source_indices = encoder.piecewise.source_indices.copy()
    source_indices[0::3] = feature_count
    source_indices[1::3] = feature_count + 1
    piecewise = encoder.piecewise._replace(
        source_indices=source_indices, fill_values=np.zeros(feature_count + 2, np.float32)
    )
    encoder = encoder._replace(numeric=numeric, piecewise=piecewise)
    student = replace(student, network=replace(student.network, encoder=encoder))
    model = CompactModel.from_student(student)

    session = export_and_load(model, tmp_path)
    (proba,) = session.run(["probabilities"], make_loan_inputs(incomplete_loans))
    assert_allclose(proba, model.predict_proba(incomplete_loans), atol=1e-4)


@given(st.lists(st.integers(-3 * 10**10, 3 * 10**10), min_size=1))
def test_date_parts_match_python(date_session, seconds):
    part_names, session = date_session
    consecutive_days = seconds[0] + SECONDS_PER_DAY * np.arange(1500)
    timestamps = np.concatenate([seconds, [np.nan], consecutive_days])
    expected = extract_date_parts(timestamps / SECONDS_PER_DAY)
    assert part_names == list(expected)
    actual = session.run(None, {"timestamp": timestamps})
    assert_allclose(actual, list(expected.values()), atol=1e-9)


def test_export_writes_no_file_if_the_parity_check_fails(compact_model, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "MISSING_INDEX", FIRST_LEVEL_INDEX)
    with pytest.raises(ValueError, match=PARITY_ERROR):
        compact_model.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_names_each_unsupported_column(rng, tmp_path):
    words = "red green blue small large old new".split()
    X = pd.DataFrame(
        {
            "note": [" ".join(rng.choice(words, 5)) for _ in range(60)],
            "shop": rng.choice(["a", "b", "c", "d"], 60),
            "quantiles": rng.normal(size=60),
            "x": rng.normal(size=60),
        }
    )
    full = TabGrowRegressor(mode="instant", roles={"note": "text", "shop": "group"})
    full.fit(X, rng.normal(size=60))
    with pytest.raises(ValueError, match="ONNX cannot express") as raised:
        full.export(tmp_path / "model.onnx")
    message = str(raised.value)
    assert "'note' (it is encoded as text)" in message
    assert "'shop' (its entities are hashed)" in message
    assert "'quantiles' (its name is empty or reserved" in message
    assert "'x'" not in message


@pytest.mark.filterwarnings("always:A compact model was made")
@pytest.mark.parametrize("column_type", ["number", "category"])
def test_export_command_distills_a_full_model_first(
    column_type, rng, limit_distillation, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    if column_type == "category":
        x = rng.choice(["a", "b", "c"], (90, 2)).astype(object)
        y = x[:, 0] == "a"
    else:
        x = rng.normal(size=(90, 2))
        y = 7 * (x[:, 0] > 0)
    TabGrowClassifier(mode="instant").fit(x, y).save("full")
    with limit_distillation(step_count=20, row_count=600):
        assert main("export full -o model.onnx".split()) == 0
    assert "A compact model was made" in capsys.readouterr().err
    inputs = {f"x{index}": values.copy() for index, values in enumerate(x.T)}
    (prediction,) = onnxruntime.InferenceSession("model.onnx").run(["prediction"], inputs)
    assert prediction.dtype == y.dtype
    assert (prediction == y).mean() > 0.95


def test_export_maps_every_training_string(raw_model, raw_table, tmp_path):
    assert_string_parity(raw_model, raw_table, tmp_path)
    assert b"Quixley" not in (tmp_path / "model.onnx").read_bytes()


def test_export_maps_common_variants_without_raw_values(raw_model, tmp_path):
    """Files of earlier releases have no `raw_values`."""
    student = raw_model.compact_
    columns = [
        replace(column, raw_values=[]) if isinstance(column, CategoryColumn) else column
        for column in student.schema.columns
    ]
    student = replace(student, schema=replace(student.schema, columns=columns))
    X = pd.DataFrame(
        {
            "padded": [" Private", "PRIVATE", "NULL", "unseen"],
            "answer": ["True", "0", "y", "NaN"],
            "full_width": ["ab", "Caf\u00e9 ", "cafe\u0301", ""],
            "region": ["", "n/a", "eu", "na"],
            "code": ["1", "2.0", "nan", "4"],
            "flag": ["TRUE", "no", "1.0", "<NA>"],
            "size": ["s", "M ", "XXL", "?"],
        }
    )
    assert_string_parity(CompactModel.from_student(student), X, tmp_path)


@pytest.mark.parametrize("omitted", ["  Private", "nO", "\uff21\uff22", " N/a "])
def test_parity_check_detects_one_unmapped_training_string(
    omitted, raw_model, tmp_path, monkeypatch
):
    encode_values = features.encode_values

    def encode_other_values(column, values):
        return encode_values(column, [value for value in values if value != omitted])

    monkeypatch.setattr(features, "encode_values", encode_other_values)
    with pytest.raises(ValueError, match=PARITY_ERROR):
        raw_model.export(tmp_path / "model.onnx")


def test_export_imports_neither_onnxruntime_nor_pytorch(raw_model, tmp_path):
    """ONNX Runtime starts its telemetry on import."""
    raw_model.save(tmp_path / "model")
    script = (
        "import sys, tabgrow\n"
        "tabgrow.load('model').export('model.onnx')\n"
        "assert not {'onnxruntime', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "model.onnx").is_file()
