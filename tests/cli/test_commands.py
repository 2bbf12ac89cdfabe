import io
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from python_calamine import CalamineWorkbook

from tabgrow import TabGrowClassifier, load
from tabgrow.cli import main

BLOCK_SIZE_PATH = "tabgrow.io.tables.sources.STREAMING_BLOCK_SIZE"


def run_command(command):
    return main(command.split())


@pytest.fixture(scope="module")
def model_path(fitted_classifier, tmp_path_factory):
    path = tmp_path_factory.mktemp("commands") / "fitted.tabgrow"
    fitted_classifier.save(path)
    return path


@pytest.fixture
def training_table(customers):
    X, y = customers
    return X.assign(outcome=y)[:80].drop(columns="shop")


@pytest.fixture
def queries(unseen_customers):
    return unseen_customers[0][:60]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, training_table, queries, model_path):
    monkeypatch.chdir(tmp_path)
    for name, table in {"train": training_table, "new": queries}.items():
        table.to_csv(f"{name}.csv", index=False)
        # pandas stores an index that is not a range as an extra column.
        table.set_axis(table.index[::-1].tolist()).to_parquet(f"{name}.parquet")
    shutil.copy(model_path, tmp_path)


def test_fit_and_predict_match_python_api(training_table, queries):
    X = training_table.drop(columns="outcome")
    model = TabGrowClassifier().fit(X, training_table["outcome"])
    for input_format, output_format in [("csv", "parquet"), ("parquet", "csv")]:
        assert run_command(f"fit train.{input_format} --target outcome -o model") == 0
        command = f"predict model new.{output_format} --keep shop -o out.{output_format}"
        assert run_command(command) == 0
        output = getattr(pd, f"read_{output_format}")(f"out.{output_format}").drop(columns="shop")
        assert list(output) == ["prediction", "proba_left", "proba_stayed", "proba_upgraded"]
        assert output["prediction"].tolist() == model.predict(queries[X.columns]).tolist()
        assert_allclose(output.iloc[:, 1:], model.predict_proba(queries[X.columns]), atol=1e-9)


def test_fit_passes_role_and_estimator_options_to_model():
    options = "--mode instant --random-state 3 --class-weight left=2 --ignore noise --role age=time"
    assert run_command(f"fit train.csv --target outcome -o model {options}") == 0
    model = load("model")
    assert (model.mode, model.random_state) == ("instant", 3)
    assert model.roles == {"age": "time", "noise": "ignored"}
    assert model.class_weight == {"left": 2}


@pytest.mark.filterwarnings("always:Empty rows are predicted")
def test_predict_preserves_position_of_empty_row(fitted_classifier, queries):
    X = queries[:5].reindex([0, 1, 99, 2, 3])
    X.to_csv("sparse.csv", index=False)
    assert run_command("predict fitted.tabgrow sparse.csv -o out.csv") == 0
    assert_allclose(
        pd.read_csv("out.csv").iloc[:, 1:], fitted_classifier.predict_proba(X), atol=1e-9
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --target outcome -o model", "absent.csv does not exist"),
        ("fit train.parquet --target churn -o model", "no column 'churn'"),
        ("fit train.csv --target noise --task classification -o model", "looks continuous"),
        ("fit train.csv --target plan --task regression -o model", "regression needs numbers"),
        ("fit train.csv -o model", "--target"),
        ("fit train.csv --target outcome --role age -o model", "NAME=ROLE, but got 'age'"),
        ("predict fitted.tabgrow new.csv --keep id -o out.csv", "no column 'id'"),
        ("predict fitted.tabgrow new.csv --quantiles 0.5 -o out.csv", "for regression"),
        ("grow fitted.tabgrow new.csv -o grown", "cannot grow"),
        ("grow fitted.tabgrow new.csv -o grown --report grown", "also an input"),
        ("update fitted.tabgrow -o updated", "--drop, --rename or --forget"),
        ("update fitted.tabgrow --rename age -o updated", "OLD=NEW, but got 'age'"),
        ("fit train.csv --target outcome -o ./train.csv", "also an input"),
        ("fit train.csv --target outcome -o absent/model", "Cannot write absent"),
        ("fit train.csv --target outcome -o .", "Cannot write ."),
        ("predict fitted.tabgrow new.csv -o fitted.tabgrow", "also an input"),
        ("predict train.csv new.csv -o out.csv", "not a tabgrow model"),
    ],
)
def test_user_error_prints_one_line_and_modifies_no_file(command, message, capsys, tmp_path):
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run_command(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_predict_matches_columns_by_name_for_model_fitted_on_array(rng, capsys):
    x = rng.normal(size=(30, 5))
    TabGrowClassifier(mode="instant").fit(x, x[:, 0] > 0).save("array.tabgrow")
    assert run_command("predict array.tabgrow new.parquet -o out.csv") == 1
    assert "'x0'" in capsys.readouterr().err


FORMULAS = ["=1+1", "@SUM(A1)", "-2+3"]
ID_VALUES = ["007", " 1e3 ", *FORMULAS, "-5", "{=A1}", 'a "b",\nc', "123456789012345678"]


def read_rows(path):
    """Return the header and the rows of an output file."""
    if path.suffix == ".xlsx":  # a formula would be read as its stored result
        workbook = CalamineWorkbook.from_path(path)
        return workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()
    if path.suffix == ".parquet":
        table = pd.read_parquet(path)
    else:
        table = pd.read_csv(path, dtype=str, sep="," if path.suffix == ".csv" else "\t")
    return [list(table), *table.to_numpy().tolist()]


def test_keep_preserves_values_and_no_string_becomes_formula(queries, capsys):
    X = queries[["age", "noise"]]
    labels = np.where(X["age"] < X["age"][: len(ID_VALUES)].mean(), "=A1", "=B1")
    TabGrowClassifier(mode="instant").fit(X, labels).save("model")
    X[: len(ID_VALUES)].assign(**{"=id": ID_VALUES}).to_csv("ids.csv", index=False)
    for suffix, escape in [("csv", "'"), ("tsv", "'"), ("xlsx", ""), ("parquet", "")]:
        assert run_command(f"predict model ids.csv --keep =id -o out.{suffix}") == 0
        assert "grow" not in capsys.readouterr().err  # `=id` is not reported as a new column
        rows = read_rows(Path(f"out.{suffix}"))
        expected = [escape + value if value in FORMULAS else value for value in ID_VALUES]
        assert [row[0] for row in rows] == [f"{escape}=id", *expected]
        assert {row[1] for row in rows[1:]} == {f"{escape}=A1", f"{escape}=B1"}


def test_predict_failure_in_later_block_preserves_existing_output(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(BLOCK_SIZE_PATH, 1000)
    (tmp_path / "out.csv").write_text("old")
    with open("new.csv", "a") as file:
        file.write("1,2\n")
    original_paths = set(tmp_path.iterdir())
    assert run_command("predict fitted.tabgrow new.csv -o out.csv") == 1
    assert "data row 61" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "old"
    assert set(tmp_path.iterdir()) == original_paths


def test_predict_is_independent_of_block_size(monkeypatch, fitted_classifier, queries):
    monkeypatch.setattr(BLOCK_SIZE_PATH, 500)
    assert run_command("predict fitted.tabgrow new.csv -o out.csv") == 0
    output = pd.read_csv("out.csv")
    assert output["prediction"].tolist() == fitted_classifier.predict(queries).tolist()
    assert_allclose(output.iloc[:, 1:], fitted_classifier.predict_proba(queries), atol=1e-9)


def test_predict_parses_ambiguous_row_with_formats_of_training_file(training_table):
    table = training_table.assign(
        spend=training_table["age"] * 100.5, joined=pd.date_range("2024-01-02", periods=80)
    )
    table.to_csv("german.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    assert run_command("fit german.csv --target outcome --mode instant -o model") == 0
    for name, spend, joined in [("german", "3.015", "02/01/2024"), ("iso", "3015", "2024-01-02")]:
        row = table[:1].assign(spend=spend, joined=joined, noise=0)
        row.to_csv("row.csv", sep=";", index=False)
        assert run_command(f"predict model row.csv -o {name}.out") == 0
    assert_frame_equal(pd.read_csv("german.out"), pd.read_csv("iso.out"), check_exact=True)


def test_numeric_target_selects_regression_and_predict_writes_quantiles(training_table, capsys):
    assert run_command("fit train.csv --target age --mode instant -o model") == 0
    assert "Task: regression" in capsys.readouterr().err
    assert run_command("predict model train.csv --quantiles 0.1 0.9 -o out.csv") == 0
    assert "grow" not in capsys.readouterr().err  # the target is not reported as a new column
    output = pd.read_csv("out.csv")
    assert list(output) == ["prediction", "quantile_0.1", "quantile_0.9"]
    X = training_table.drop(columns="age")
    mean, quantiles = load("model").predict_with_quantiles(X, [0.1, 0.9])
    assert_allclose(output, np.column_stack([mean, quantiles]))


@pytest.mark.filterwarnings("always::UserWarning")
def test_inspect_lists_roles_and_reports_stored_training_rows(training_table, capsys):
    ids = {"id\x1b[2J": [f"c{index}" for index in range(80)]}
    training_table.assign(**ids).to_csv("ids.csv", index=False)
    assert run_command("fit ids.csv --target outcome --role age=category -o model") == 0
    assert "'id\\x1b[2J'" in capsys.readouterr().err
    assert run_command("inspect model") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "training rows (80 distinct" in output
    assert f"age category {training_table['age'].nunique()} " in output
    assert "id\\x1b[2J ignored an ID" in output


def test_explain_writes_additive_contributions_and_prints_ranking(
    fitted_classifier, queries, capsys
):
    queries[:4].to_csv("rows.csv", index=False)
    assert run_command("explain fitted.tabgrow rows.csv -o out.csv") == 0
    output = pd.read_csv("out.csv")
    contributions = output.filter(like="from_")
    assert_allclose(output["probability"], fitted_classifier.predict_proba(queries[:4]).max(1))
    assert_allclose(output["baseline"] + contributions.sum(axis=1), output["probability"])
    ranked_names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert set(ranked_names[-2:]) == {"shop", "noise"}


def test_explain_to_stdout_prints_ranking_to_stderr(queries, capfd):
    queries[:1].to_csv("rows.csv", index=False)
    assert run_command("explain fitted.tabgrow rows.csv -o -") == 0
    stdout, stderr = capfd.readouterr()
    assert len(stdout.splitlines()) == 2
    assert "Mean absolute contribution" in stderr


def test_no_header_fits_and_predicts_by_position(training_table, capsys):
    training_table.to_csv("rows.csv", index=False, header=False)
    assert run_command("fit rows.csv --target stayed -o model") == 1
    assert "--no-header" in capsys.readouterr().err
    assert run_command("fit rows.csv --no-header --target x4 --mode instant -o model") == 0
    assert run_command("predict model rows.csv --no-header --keep x4 -o out.csv") == 0
    output = pd.read_csv("out.csv")
    X = training_table.drop(columns="outcome")
    expected = TabGrowClassifier(mode="instant").fit(X, training_table["outcome"]).predict_proba(X)
    assert output["x4"].tolist() == training_table["outcome"].tolist()
    assert_allclose(output.filter(like="proba_"), expected, atol=1e-6)


def test_help_does_not_import_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "tabgrow", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "The column to predict" in result.stdout
    for library in ("torch", "sklearn", "pyarrow"):
        assert library not in result.stderr


def test_fit_shows_progress_on_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with redirect_stderr(Terminal()) as terminal:
        assert run_command("fit train.csv --target outcome --mode instant -o model") == 0
    assert "Building contexts" in terminal.getvalue()
