from functools import partialmethod

import pandas as pd
import pytest

from tabgrow import TabIIRecipe, mutual_information
from tabgrow.cli import main
from tabgrow.research.studies.tabii import ablations, comparison, information
from tabgrow.research.studies.tabii.experiment import Experiment


@pytest.fixture
def table_path(tmp_path, make_patients, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the default results directory
    X, y = make_patients(200, 0)
    X.assign(target=y).to_parquet(tmp_path / "patients.parquet")
    return tmp_path / "patients.parquet"


@pytest.fixture
def small_tabii(monkeypatch):
    defaults = {
        "steps": 1,
        "blocks": 1,
        "batch_rows": 8,
        "context_rows": 16,
        "language_model": None,
    }
    monkeypatch.setattr(TabIIRecipe, "__init__", partialmethod(TabIIRecipe.__init__, **defaults))
    monkeypatch.setattr("tabgrow.adaptation.tabii.training.FISHER_EPISODES", 1)


def test_experiment_subsets_are_disjoint_with_ratio_of_three_to_one_to_one(table_path):
    subsets = Experiment(table_path, use_first_columns=False, max_rows=200, thread_count=1).subsets
    assert [len(subset.y) for subset in subsets] == [120, 40, 40]
    assert pd.concat(subset.X for subset in subsets).index.is_unique


def test_format_comparison_sums_auc_gain_over_large_tables_only():
    aucs_by_table = {"a": [0.5, 0.6, 0.9], "b": [0.7, 0.8, 0.8], "small": [0.5, 0.4, 1]}
    runs = pd.DataFrame(
        {"table": name, "is_large": name != "small", "method": method, "auc": auc}
        for name, aucs in aucs_by_table.items()
        for method, auc in zip(["old", "auto", "full"], aucs, strict=True)
    )
    report = comparison.format_comparison(runs.assign(log_loss=1, accuracy=1))
    assert "| Fraction of the full AUC gain, 2 tables | 0.0000 | 0.4000 | 1.0000 |" in report
    assert "| Worst change in AUC | 0.0000 | -0.1000 |" in report


@pytest.mark.usefixtures("small_tabii")
def test_compare_command_scores_every_method(table_path, capsys, parse_tables):
    options = "--splits 1 --first-columns --n-jobs 1".split()
    assert main(["tabii", "compare", str(table_path), *options]) == 0
    aucs = parse_tables(capsys.readouterr().out)["AUC"]["patients"]
    assert list(aucs) == list(comparison.METHODS)
    assert aucs["old"] < min(aucs["auto-200"], aucs["catboost-200"], aucs["full"])


@pytest.mark.usefixtures("small_tabii")
def test_ablations_command_scores_ablations_of_each_paper_table(
    table_path, capsys, parse_tables, monkeypatch
):
    # Of the ablations that differ only in the value of a number, one is sufficient.
    redundant_prefixes = ("middle", "unimportant", "first two", "room=1", "75%", "90%")
    selected = {
        number: {
            label: method
            for label, method in methods.items()
            if not label.startswith(redundant_prefixes)
        }
        for number, methods in ablations.ABLATIONS.items()
    }
    monkeypatch.setattr(ablations, "ABLATIONS", selected)

    assert main(["tabii", "ablations", str(table_path), *"--most-rows 80 --n-jobs 1".split()]) == 0

    log_losses = parse_tables(capsys.readouterr().out)["Log loss"]
    assert {label[0] for label in log_losses if ":" in label} == set("234567")
    assert log_losses["4: random names"] == log_losses["TabII"]  # there is no language model
    assert log_losses["3: hard labels, network only"] != log_losses["TabII"]


@pytest.mark.usefixtures("small_tabii")
def test_information_command_reports_both_quantities_for_each_representation(
    table_path, tmp_path, capsys, parse_tables, monkeypatch
):
    recipes = dict.fromkeys(["Old columns", "TabII"], TabIIRecipe())
    monkeypatch.setattr(information, "RECIPES", recipes)
    inputs = []

    def record_inputs(a, b):
        """Return the call's number, since 40 test rows are too few for a positive estimate."""
        assert mutual_information(a, b, steps=1) >= 0
        inputs.append((a, b))
        return float(len(inputs))

    monkeypatch.setattr(information, "mutual_information", record_inputs)

    assert main(["tabii", "information", str(table_path), "-o", "figure.svg", "--n-jobs", "1"]) == 0

    tables = parse_tables(capsys.readouterr().out)
    assert tables == {
        "I(Z; Y)": {"patients": {"Old columns": 1, "TabII": 3}},
        "I(X; Z)": {"patients": {"Old columns": 2, "TabII": 4}},
    }
    (base_representation, one_hot_labels), _, (full_representation, _), _ = inputs
    assert one_hot_labels.shape == (40, 2)
    assert not base_representation.allclose(full_representation)
    assert all(title in (tmp_path / "figure.svg").read_text() for title in tables)


@pytest.mark.usefixtures("small_tabii", "in_process_jobs")
def test_cost_command_times_each_job(table_path, capsys, parse_tables):
    pd.read_parquet(table_path)[:80].to_parquet(table_path)
    assert main(["tabii", "cost", str(table_path), "--n-jobs", "1"]) == 0
    jobs = parse_tables(capsys.readouterr().out)["patients"]
    peak_memory = [row["Cumulative peak MiB"] for row in jobs.values()]
    assert len(peak_memory) == 4
    assert peak_memory == sorted(peak_memory)
