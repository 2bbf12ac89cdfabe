import hashlib
import json
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import torch

from tabgrow.cli import main
from tabgrow.research.benchmark.measure import compute_classification_error, measure_model
from tabgrow.research.benchmark.ranks import find_tied_groups
from tabgrow.research.benchmark.result_cache import ResultCache
from tabgrow.research.benchmark.runner import Job, find_tables, plan_jobs, run_job
from tabgrow.research.benchmark.summary import format_report


@pytest.fixture
def table_path(tmp_path, rng):
    """A table whose label needs both a numeric column and a category, with missing values."""
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 150),
            "plan": rng.choice(["basic", "plus"], 150),
            "shop": rng.choice(["north", "south", None], 150),
            "spend": rng.choice([1.0, 2.0, np.nan], 150),
        }
    )
    path = tmp_path / "general" / "customers.parquet"
    path.parent.mkdir()
    X.assign(target=X["age"] + 25 * (X["plan"] == "plus") > 60).to_parquet(path)
    return path


@pytest.fixture
def restore_torch_state():
    """The neural baselines set PyTorch's global seed and thread count."""
    thread_count = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(thread_count)


def test_classification_error_is_one_minus_auc_for_two_classes():
    positive_proba = np.array([0.1, 0.6, 0.5, 0.9])
    proba = np.column_stack([1 - positive_proba, positive_proba])
    assert compute_classification_error(np.array([0, 0, 1, 1]), proba) == 0.25


def test_classification_error_is_log_loss_for_more_classes():
    proba = np.full((2, 3), 1 / 3)
    assert compute_classification_error(np.array([0, 2]), proba) == pytest.approx(np.log(3))


@pytest.mark.usefixtures("in_process_jobs", "table_path")
def test_benchmark_command_scores_default_models_and_reuses_cached_results(
    tmp_path, capsys, parse_tables
):
    command = ["benchmark", str(tmp_path), "--suites", "general", "--quick", "--n-jobs", "1"]
    command += ["--results", str(tmp_path / "results")]
    images = ["--diagram", str(tmp_path / "ranks.svg"), "--plot", str(tmp_path / "plot.svg")]

    assert main(command + images) == 0

    report = capsys.readouterr().out
    accuracies = parse_tables(report)["Accuracy"]["customers"]
    assert list(accuracies) == ["tabgrow", "catboost", "lightgbm", "forest", "logistic"]
    assert min(accuracies.values()) >= 0.9
    assert "Mean rank by error" in (tmp_path / "ranks.svg").read_text()
    assert "Error relative to catboost" in (tmp_path / "plot.svg").read_text()
    assert main(command) == 0
    assert capsys.readouterr().out == report  # including the timings


@pytest.mark.usefixtures("in_process_jobs")
def test_benchmark_command_reports_rmse_and_coverage_for_regression(
    tmp_path, rng, capsys, parse_tables
):
    x, noise = rng.normal(size=(2, 300))
    (tmp_path / "regression").mkdir()
    table = pd.DataFrame({"x": x, "target": 20 * x + 3 * noise})
    table.to_parquet(tmp_path / "regression" / "line.parquet")
    options = "--suites regression --models tabgrow logistic --quick --n-jobs 1".split()

    assert main(["benchmark", str(tmp_path), "--results", str(tmp_path / "results"), *options]) == 0

    tables = parse_tables(capsys.readouterr().out)
    assert tables["Error"]["line"] == pytest.approx({"tabgrow": 3, "logistic": 3}, abs=0.7)
    coverage = tables["Coverage of the 90% interval"]["line"]
    assert coverage == pytest.approx({"tabgrow": 0.9}, abs=0.09)


def test_run_job_resumes_and_remeasures_modified_table(tmp_path, table_path, rng):
    jobs = plan_jobs(find_tables(tmp_path, ["general/customers"]), ["logistic"], fold_count=2)
    results_directory = tmp_path / "results"
    original = run_job(jobs[0], ResultCache(results_directory), 1)
    assert original["accuracy"] >= 0.9
    assert len(list(results_directory.iterdir())) == 1

    first, second = (run_job(job, ResultCache(results_directory), 1) for job in jobs)
    np.testing.assert_equal(first, original)
    assert len(list(results_directory.iterdir())) == 2
    assert second["accuracy"] >= 0.9

    table = pd.read_parquet(table_path)
    table.assign(target=rng.permutation(table["target"])).to_parquet(table_path)
    assert run_job(jobs[0], ResultCache(results_directory), 1)["accuracy"] < 0.75


def test_run_job_reads_baseline_result_cached_by_earlier_release(tmp_path, table_path):
    settings = (
        "(1, {}, Variant(without_entity=False, random_splits=False), "
        "Description(regression=False, always_log_loss=False, group=None, time=None, text=[]), "
        "None)"
    )
    table_hash = hashlib.sha256(table_path.read_bytes()).hexdigest()
    key = f"{table_hash} {version('scikit-learn')} {settings}"
    file_name = f"customers.logistic.0.{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
    (tmp_path / file_name).write_text(json.dumps({"error": 0.125}))

    assert run_job(Job(table_path, "logistic", 0), ResultCache(tmp_path), 1)["error"] == 0.125


def test_format_report_compares_mean_errors_over_folds(tmp_path):
    fold_errors = {
        ("a", "tabgrow"): [0.1, 0.4],
        ("a", "catboost"): [0.2, 0.2],
        ("b", "tabgrow"): [0.1, 0.1],
        ("b", "catboost"): [0.2, 0.2],
        ("a", "timing-only"): [np.nan],
        ("b", "timing-only"): [np.nan],
    }
    defaults = dict.fromkeys(["accuracy", "fit_seconds", "predict_seconds", "peak_mib"], 1.0)
    defaults |= dict.fromkeys(["r2", "mean_ratio", "coverage"], np.nan)
    defaults |= {"suite": "general", "recorded_errors": {}}
    records = [
        defaults | {"table": table, "model": model, "error": error}
        for (table, model), errors in fold_errors.items()
        for error in errors
    ]

    report = format_report(records, tmp_path)

    assert "| Lower error than CatBoost | 1 of 2 | 0 of 2 |  |" in report
    assert "| Worst error ratio to CatBoost | 1.25 | 1.00 |  |" in report
    assert "| Seconds, geometric mean | 2.00 | 2.00 | 2.00 |" in report


def test_find_tied_groups_joins_only_models_without_significant_difference(rng):
    values = rng.normal(size=(30, 4)) + np.array([0, 5, 5, 10])
    errors = pd.DataFrame(values, columns=["best", "a", "b", "worst"])
    assert [set(group) for group in find_tied_groups(errors)] == [{"a", "b"}]
    assert len(find_tied_groups(errors[:4])[0]) == 4  # four tables give no significant difference


@pytest.mark.usefixtures("restore_torch_state")
def test_tabm_baseline_learns_from_numeric_and_binary_columns(table_path, monkeypatch):
    monkeypatch.setattr("tabgrow.research.benchmark.baselines.tabm.EARLY_STOPPING_EPOCHS", 2)
    table = pd.read_parquet(table_path)[:100]
    table.loc[::15, "target"] ^= True  # label noise makes training stop early
    table[["age", "plan", "target"]].to_parquet(table_path)
    assert measure_model(table_path, "tabm", 0, 1, {}).error < 0.25


@pytest.mark.usefixtures("restore_torch_state")
def test_baseline_with_random_weights_is_timed_but_not_scored(table_path):
    pd.read_parquet(table_path)[["age", "target"]][:30].to_parquet(table_path)
    measurement = measure_model(table_path, "lightpfn", 0, 1, {})
    assert measurement.fit_seconds > 0
    assert measurement.test_rows == 6
    assert np.isnan([measurement.error, measurement.accuracy]).all()
