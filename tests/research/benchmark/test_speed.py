import subprocess

import pandas as pd
import pytest

from tabgrow.cli import main
from tabgrow.research.benchmark.baselines.classical import build_catboost
from tabgrow.research.benchmark.speed import deployment, model_comparison
from tabgrow.research.benchmark.speed.features import time_operations


@pytest.fixture
def short_distillation(monkeypatch):
    monkeypatch.setattr("tabgrow.distillation.training.trainer.MAX_STEPS", 5)


def test_speed_command_reports_timings_in_stated_units(capsys, monkeypatch, parse_tables):
    def time_call_as_quarter_second(function, repeat_count=1):
        function()
        return 0.25

    monkeypatch.setattr(model_comparison, "time_call", time_call_as_quarter_second)

    assert main("speed --models tabgrow logistic --repeats 1 --share 0.05 --n-jobs 1".split()) == 0

    timings = parse_tables(capsys.readouterr().out)["50 + 50 rows x 20 columns"]
    expected = {"Fit and predict, s": 0.5, "Warm, rows per second": 200, "One row, ms": 250}
    assert timings == {"tabgrow": expected, "logistic": expected}


@pytest.mark.usefixtures("short_distillation")
def test_time_operations_runs_valid_command_for_each_operation(tmp_path, rng, monkeypatch):
    command_names = set()

    def run_in_process(command, **_):  # a new process would spend seconds on imports
        if command[1] == "-m":
            assert main(command[3:]) == 0
            command_names.add(command[3])

    monkeypatch.setattr(subprocess, "run", run_in_process)
    monkeypatch.chdir(tmp_path)
    X = pd.DataFrame(rng.normal(size=(80, 7))).add_prefix("c")

    timings = time_operations(X, X["c0"] > X["c6"], tmp_path, 1)

    assert [name for name, seconds in timings.items() if " / " not in seconds] == ["Save"]
    expected = "--help fit predict grow explain update check compact export inspect evaluate"
    assert command_names == set(expected.split())


@pytest.mark.usefixtures("short_distillation")
def test_speed_command_measures_compact_model_and_server(capsys, monkeypatch, parse_tables):
    def build_small_catboost(*arguments, **options):
        pipeline = build_catboost(*arguments, **options)
        pipeline[-1].set_params(iterations=5)
        return pipeline

    monkeypatch.setattr(deployment, "build_catboost", build_small_catboost)
    monkeypatch.setattr(deployment, "CATEGORICAL_COLUMN_COUNTS", {"mixed": 2})
    monkeypatch.setattr(deployment, "COLD_START_REPEATS", 1)

    assert main("speed shipping --share 0.005 --n-jobs 1".split()) == 0

    results = parse_tables(capsys.readouterr().out)["Compact / CatBoost"]
    assert results["Errors in 500 requests"] == {"mixed": 0}
    for label in ("500 rows of a DataFrame, s", "One row from a cold start, s"):
        compact_seconds, catboost_seconds = map(float, results[label]["mixed"].split("/"))
        assert min(compact_seconds, catboost_seconds) > 0


def test_speed_command_finds_linear_algebra_operators_in_profile(capsys, parse_tables):
    assert main("speed kernels --share 0.1".split()) == 0
    labels = parse_tables(capsys.readouterr().out)["150 rows x 20 columns"].keys()
    assert labels > {"Build: inverses", "Build: Cholesky factors", "Predict: matrix products"}


@pytest.mark.usefixtures("in_process_jobs")
def test_scale_command_runs_cases_on_fraction_of_rows(capsys, parse_tables):
    assert main("scale --cases read stream --share 0.0002 --n-jobs 1".split()) == 0
    assert list(parse_tables(capsys.readouterr().out)["20 columns"]) == [
        "Read and infer the types of 20 CSV rows",
        "Read and infer the types of 200 CSV rows",
        "Stream 1,000 CSV rows",
    ]
