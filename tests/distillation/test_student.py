"""How a compact model predicts, explains, saves and loads."""

import copy
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import ThreadpoolController

from tabgrow import load
from tabgrow.cli import main
from tabgrow.data.frame import Frame
from tabgrow.distillation import parallel
from tabgrow.distillation.record_encoder import RecordEncoder
from tabgrow.distillation.student import Student

SPECIAL_NUMBERS = st.sampled_from([np.nan, np.inf, "1,200.5", 7])
LOAN_RECORDS = st.fixed_dictionaries(
    {
        "income": st.none() | st.floats(-1e20, 1e20) | SPECIAL_NUMBERS,
        "age": st.none() | st.integers(-5, 200),
        "region": st.sampled_from(["north", " South", "île", "east", "", "n/a", None, 3]),
        "grade": st.sampled_from(["a", "B", None]),
        "born": st.none() | st.dates(pd.Timestamp("1900").date()).map(str),
        "height": st.sampled_from(["170 cm", "1.8 m", None]),
    }
)


def test_save_pickle_and_deepcopy_preserve_predictions(
    compact_model, unseen_loans, predict_matrix, serialize_model
):
    expected = predict_matrix(compact_model, unseen_loans.X)
    content = serialize_model(compact_model)
    assert len(content) < 300_000
    for restored in (
        load(io.BytesIO(content)),
        pickle.loads(pickle.dumps(compact_model)),
        copy.deepcopy(compact_model),
    ):
        assert_array_equal(predict_matrix(restored, unseen_loans.X), expected)
        assert restored.fidelity_ == compact_model.fidelity_


@given(st.lists(LOAN_RECORDS, min_size=1, max_size=4))
def test_record_encoder_matches_the_general_path(classifiers, records):
    model = classifiers.compact
    encoder = RecordEncoder(model.compact_.schema, model.compact_.header)
    assert encoder.encode(records) is not None
    assert encoder.encode(Frame(records)) is None
    expected = model.predict_proba(Frame(records))
    assert_allclose(model.predict_proba(records), expected, atol=1e-5)
    assert_allclose(model.predict_proba(records[0]), expected[:1], atol=1e-5)


def test_prediction_does_not_depend_on_the_batch(compact_model, unseen_loans, predict_matrix):
    X = unseen_loans.X
    expected = predict_matrix(compact_model, X)
    single_rows = [predict_matrix(compact_model, X[index : index + 1]) for index in range(40)]
    assert_allclose(np.vstack(single_rows), expected[:40], atol=2e-5)
    assert predict_matrix(compact_model, X[:0]).shape == (0, expected.shape[1])


@pytest.mark.parametrize("n_jobs", [None, -1, 1, 3])
def test_prediction_in_chunks_matches_one_chunk(
    compact_model, unseen_loans, predict_matrix, n_jobs, monkeypatch
):
    X = unseen_loans.X
    expected = predict_matrix(compact_model, X)
    monkeypatch.setattr(parallel, "MAX_CHUNK_ROWS", 300)
    model = copy.copy(compact_model).set_params(n_jobs=n_jobs)
    assert_allclose(predict_matrix(model, X), expected, atol=2e-5)
    assert predict_matrix(model, X[:0]).shape == (0, expected.shape[1])


def test_overlapping_predictions_restore_the_blas_thread_count(
    classifiers, unseen_loans, monkeypatch
):
    """The first call raises while the second one runs."""
    model = copy.copy(classifiers.compact).set_params(n_jobs=1)
    blas = ThreadpoolController().select(user_api="blas")
    first_started, second_started = threading.Event(), threading.Event()
    predict = Student.predict

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    def predict_with_overlap(student, x):
        if not first_started.is_set():
            first_started.set()
            assert second_started.wait(60)
            raise ZeroDivisionError
        second_started.set()
        assert isinstance(first_call.exception(60), ZeroDivisionError)
        return predict(student, x)

    monkeypatch.setattr(Student, "predict", predict_with_overlap)
    with blas.limit(limits=2), ThreadPoolExecutor(1) as pool:
        expected = get_thread_counts()
        first_call = pool.submit(model.predict_proba, unseen_loans.X)
        assert first_started.wait(60)
        model.predict_proba(unseen_loans.X)
        assert get_thread_counts() == expected
    assert not parallel._BLAS_LIMIT_LOCK.locked()


def test_contributions_sum_to_the_prediction(compact_model, unseen_loans):
    X = unseen_loans.X[:5]
    predict = getattr(compact_model, "predict_proba", compact_model.predict)
    explanation = compact_model.explain(X)
    assert_allclose(explanation.baseline + explanation.contributions.sum(1), predict(X), atol=2e-5)
    assert explanation.columns == list(X.drop(columns="ref"))


def test_importance_ranks_the_strongest_column_first(compact_model, unseen_loans):
    assert next(iter(compact_model.importance(unseen_loans.X))) == "income"
    assert compact_model.feature_importances_.argmax() == 0


@pytest.mark.parametrize(
    "method", ["fit", "grow", "update", "forget", "drop", "rename", "check", "influential_rows"]
)
def test_methods_that_need_training_rows_raise(classifiers, training_loans, method):
    with pytest.raises(TypeError, match="holds no rows"):
        getattr(classifiers.compact, method)(training_loans.X)


@pytest.mark.usefixtures("minimal_distillation")
def test_compact_command_matches_the_method(
    classifiers, unseen_loans, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    X = unseen_loans.X[:50]
    X.to_csv("loans.csv", index=False)
    classifiers.full.save("full")
    assert main("compact full loans.csv -o compact".split()) == 0
    assert "On 50 user-supplied rows" in capsys.readouterr().out
    expected = classifiers.full.compact().predict_proba(X)
    assert_allclose(load("compact").predict_proba(X), expected, atol=1e-5)


def test_predict_and_inspect_commands_import_neither_pytorch_nor_sklearn(
    classifiers, unseen_loans, tmp_path
):
    classifiers.compact.save(tmp_path / "compact")
    unseen_loans.X.to_csv(tmp_path / "loans.csv", index=False)
    script = (
        "import sys, tabgrow.cli as cli\n"
        "assert cli.main('predict compact loans.csv -o predictions.csv'.split()) == 0\n"
        "assert cli.main('inspect compact'.split()) == 0\n"
        "assert not {'torch', 'sklearn', 'scipy.sparse'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    actual = pd.read_csv(tmp_path / "predictions.csv").iloc[:, 1:]
    assert_allclose(actual, classifiers.compact.predict_proba(unseen_loans.X), atol=1e-5)


def test_explain_command_accepts_a_compact_model_and_update_rejects_it(
    classifiers, unseen_loans, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    classifiers.compact.save("compact")
    unseen_loans.X[:20].to_csv("loans.csv", index=False)
    assert main("explain compact loans.csv -o explanations.csv".split()) == 0
    explanations = pd.read_csv("explanations.csv")
    assert_array_equal(explanations.iloc[:, 0], classifiers.compact.predict(unseen_loans.X[:20]))
    assert main("update compact loans.csv -o updated".split()) == 1
    assert "compact model, which holds no rows" in capsys.readouterr().err
