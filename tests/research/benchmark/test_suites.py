import json

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor

from tabgrow.cli import main
from tabgrow.research.benchmark.manifest import read_description
from tabgrow.research.benchmark.measure import measure_model
from tabgrow.research.benchmark.models import MODEL_SPECS, ModelSpec
from tabgrow.research.benchmark.runner import plan_jobs

ROW_INDICES = np.arange(120)
IS_ILL = ROW_INDICES % 4 == 0
SPLITS = np.array([np.repeat([1, 2, 0], [80, 20, 20]), np.repeat([1, 2], [100, 20])])
VISITS = pd.DataFrame(
    {
        "patient": ROW_INDICES // 4,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(ROW_INDICES, "D"),
        "note": [f"visit {i} went {'badly' if IS_ILL[i] else 'well'}" for i in ROW_INDICES],
    }
)
COLUMN_ROLES = {"group": "patient", "time": "day", "text": ["note"]}


@pytest.fixture
def directory(tmp_path):
    """A constant model has errors of 0.5623 on `grouped/ill` and 20 on `grouped/cost`."""
    tables = {
        "grouped/ill": ("classification", IS_ILL, 0.5623 / 4),
        "grouped/cost": ("regression", 30 + 40 * (ROW_INDICES % 2), 20),
        "arena/ill": ("classification", IS_ILL, None),
    }
    manifest = {}
    for name, (task, y, error) in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        VISITS.assign(target=y).to_parquet(tmp_path / f"{name}.parquet")
        np.save(tmp_path / f"{name}.splits.npy", SPLITS)
        scores = {"catboost": {"error": error}, "linear": {"error": 2 * error}} if error else {}
        manifest[name] = {"task": task, "scores": scores} | COLUMN_ROLES
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "arena" / "published.csv").write_text("dataset,CatBoost (default)\nill,0.4\n")
    return tmp_path


@pytest.fixture
def run_benchmark(directory, capsys, monkeypatch, in_process_jobs):
    """Return a function that benchmarks a constant model, giving the report and training frames."""
    train_frames = []

    def build_constant_model(X, thread_count, is_regression):
        train_frames.append(X)
        return DummyRegressor() if is_regression else DummyClassifier()

    def run_command(suite, *options):
        train_frames.clear()
        command = ["benchmark", str(directory), "--results", str(directory / "results")]
        assert main([*command, "--models", "constant", "--suites", suite, *options]) == 0
        return capsys.readouterr().out, list(train_frames)

    monkeypatch.setitem(MODEL_SPECS, "constant", ModelSpec("tabgrow", build_constant_model))
    return run_command


def test_benchmark_uses_stored_splits_and_compares_with_recorded_errors(run_benchmark):
    report, train_frames = run_benchmark("grouped")
    for X, row_count in zip(train_frames, [80, 100] * 2, strict=True):
        pd.testing.assert_frame_equal(X, VISITS[:row_count])
    assert "| cost | 20.0000 |\n| ill | 0.5623 |" in report
    assert "| Error / CatBoost's recorded error | constant | linear (recorded) |" in report
    assert "| Geometric mean | 2.000 | 2.000 |\n| Worst | 4.000 | 2.000 |" in report


def test_benchmark_omits_recorded_errors_for_subset_of_splits(run_benchmark):
    report, _ = run_benchmark("grouped/ill", "--folds", "1")
    assert "recorded" not in report


def test_arena_suite_uses_auc_and_published_errors_of_first_split(
    run_benchmark, directory, parse_tables
):
    report, _ = run_benchmark("arena")
    assert "| Geometric mean | 1.250 |" in report
    leaderboard = parse_tables(report)["First split of 1 tables"]
    assert list(leaderboard) == ["CatBoost (default)", "**constant**"]
    jobs = plan_jobs([directory / "arena" / "ill.parquet"], ["constant"])
    assert [job.recorded_errors for job in jobs] == [{"catboost": 0.4}, {}]


def test_without_entity_drops_group_column(run_benchmark):
    run_benchmark("grouped/ill")  # its cached results must not be reused for the variant
    report, train_frames = run_benchmark("grouped/ill", "--without-entity")
    assert [list(X) for X in train_frames] == [["day", "note"]] * 2
    assert "| Worst | 4.000 |" in report


def test_random_splits_keep_sizes_and_omit_recorded_errors_and_ratings(run_benchmark):
    run_benchmark("arena")  # its cached results must not be reused for the variant
    report, train_frames = run_benchmark("arena", "--random-splits")
    assert [len(X) for X in train_frames] == [80, 100]
    assert all(X["patient"].nunique() >= 28 for X in train_frames)
    assert "recorded" not in report
    assert "Elo" not in report


def test_benchmark_remeasures_only_modified_split(run_benchmark, directory):
    run_benchmark("grouped/ill")
    np.save(directory / "grouped" / "ill.splits.npy", [SPLITS[0], SPLITS[1, ::-1]])
    _, train_frames = run_benchmark("grouped/ill")
    assert [X.index[0] for X in train_frames] == [20]


@pytest.mark.parametrize(
    ("model_name", "parameters"),
    [
        # Without label noise, early stopping would not end training before 10,000 trees.
        ("catboost-stopped", {"_earlystoppingcatboost__model__iterations": 50}),
        ("lightgbm", {}),
        ("forest", {}),
        ("logistic", {}),
    ],
    ids=["catboost-stopped", "lightgbm", "forest", "logistic"],
)
def test_baseline_learns_from_terms_of_unique_texts(model_name, parameters, directory):
    table_path = directory / "grouped" / "ill.parquet"
    assert measure_model(table_path, model_name, 1, 1, parameters).accuracy == 1


def test_baseline_learns_from_weekday_and_reports_mean_ratio(directory):
    y = np.where(VISITS["day"].dt.day_of_week > 4, 10.0, 0)
    table_path = directory / "grouped" / "cost.parquet"
    VISITS.assign(target=y).to_parquet(table_path)
    measurement = measure_model(table_path, "forest", 0, 1, {})
    assert measurement.error < 0.1
    assert measurement.mean_ratio == pytest.approx(y[80:100].mean() / y[:80].mean(), abs=0.01)


@pytest.mark.parametrize(
    ("splits", "message"),
    [(SPLITS[:, 1:], r"shape \(splits, 120\)"), (SPLITS % 2, r"2 \(test\)")],
    ids=["wrong row count", "no test rows"],
)
def test_plan_jobs_rejects_invalid_split_file(directory, splits, message):
    np.save(directory / "grouped" / "ill.splits.npy", splits)
    with pytest.raises(ValueError, match=message):
        plan_jobs([directory / "grouped" / "ill.parquet"], ["logistic"])


def test_read_description_ignores_manifest_in_unknown_format(directory):
    (directory / "manifest.json").write_text('[{"name": "ill"}]')
    assert read_description(directory / "grouped" / "ill.parquet").group is None
