"""These tests use a real cluster: a scheduler and two worker processes on the loopback address."""

import json
import os
import signal
import warnings

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from tabgrow import predict_on_cluster
from tabgrow.cli import main
from tabgrow.utils.diagnostics import UnparsableValueWarning

ROW_COUNT = 200


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def queries(unseen_customers):
    return unseen_customers[0][:ROW_COUNT]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, queries):
    """Contains the partitioned data set `rows`, with two row groups for each task."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tabgrow.io.cluster.ROWS_PER_TASK", 20)
    table = queries.assign(id=np.arange(ROW_COUNT))
    table.to_parquet("rows", partition_cols=["plan"], row_group_size=10)


def test_cluster_output_equals_local_output(client, fitted_classifier):
    fitted_classifier.save("model")
    command = "predict model rows --keep id -o".split()
    assert main([*command, "local.parquet"]) == 0
    assert main([*command, "out", "--scheduler", client.scheduler.address]) == 0
    assert len(os.listdir("out")) >= 10
    assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("local.parquet"), atol=1e-9, rtol=0)
    plugin_names = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert "tabgrow" not in str(plugin_names)


def test_failure_creates_no_output_and_preserves_existing_path(client, fitted_classifier, tmp_path):
    (tmp_path / "existing").write_text("old")
    original_paths = set(tmp_path.iterdir())
    for output, keep, message in [
        ("out", ["absent"], "no column 'absent'"),
        ("existing", [], "existing.* exists"),
        ("rows/out", [], "inside the input"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict_on_cluster(fitted_classifier, "rows", output, client, keep=keep)
    assert set(tmp_path.iterdir()) == original_paths
    assert (tmp_path / "existing").read_text() == "old"


def test_evaluate_on_cluster_matches_local_scores(client, customers, capsys, monkeypatch):
    X, y = customers
    X.assign(y=y)[:80].drop(columns="shop").to_csv("train.csv", index=False)
    command = "evaluate train.csv --target y --mode instant --folds 2 --n-jobs 1 --json".split()
    assert main(command) == 0
    expected = json.loads(capsys.readouterr().out)["scores"]["log_loss"]["folds"]
    monkeypatch.setattr("tabgrow.estimators.base.fit_model", None)  # a local fit would now fail
    assert main([*command, "--scheduler", client.scheduler.address]) == 0
    actual = json.loads(capsys.readouterr().out)["scores"]["log_loss"]["folds"]
    assert actual == pytest.approx(expected)


def test_keep_unifies_column_types_across_parts(client, fitted_classifier, queries):
    os.mkdir("mixed")
    queries[:5].assign(note=None, id=1).to_parquet("mixed/0.parquet")
    queries[5:9].assign(note="seen", id=0.5).to_parquet("mixed/1.parquet")
    assert predict_on_cluster(fitted_classifier, "mixed", "out", client, keep=["note", "id"]) == 9
    output = pd.read_parquet("out")
    assert output["note"].count() == 4
    assert output["id"].tolist() == [1] * 5 + [0.5] * 4


def test_worker_warnings_reach_caller_once_each(client, fitted_classifier, queries, capsys):
    os.mkdir("parts")
    for index in range(4):
        rows = queries[:20].astype({"age": str, "noise": str}).assign(extra=1)
        rows.loc[0, "age"] = f"typo {'abcd'[index]}"
        rows.loc[0, "noise"] = "typo" if index == 3 else "0.5"
        rows.to_parquet(f"parts/{index}.parquet")
    with pytest.warns(UserWarning, match="'(extra|age|noise)'") as records:
        assert predict_on_cluster(fitted_classifier, "parts", "out", client) == 80
    expected_categories = [UserWarning, UnparsableValueWarning, UnparsableValueWarning]
    assert [record.category for record in records] == expected_categories
    assert {record.filename for record in records} == {__file__}

    fitted_classifier.save("model")
    command = f"predict model parts -o out2 --scheduler {client.scheduler.address}"
    with warnings.catch_warnings(action="always"):
        assert main(command.split()) == 0
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Note")]
    assert notes == [f"Note: {record.message}" for record in records]


def test_killed_worker_loses_and_duplicates_no_row(client, fitted_classifier, queries, tmp_path):
    marker_path = tmp_path / "killed"

    def install_crash():
        """Make the first worker that writes the fourth part die after writing some bytes."""
        from tabgrow.io import cluster

        write_table = cluster.write_table

        def write_or_crash(path, blocks):
            if path.name == "part-000003.parquet" and not marker_path.exists():
                marker_path.touch()
                path.write_bytes(b"incomplete")
                os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
            return write_table(path, blocks)

        cluster.write_table = write_or_crash

    client.run(install_crash)
    assert predict_on_cluster(fitted_classifier, "rows", "out", client, keep=["id"]) == ROW_COUNT
    assert marker_path.exists()
    assert all(name.startswith("part-") for name in os.listdir("out"))
    output = pd.read_parquet("out").sort_values("id")
    assert output["id"].tolist() == list(range(ROW_COUNT))
    assert_allclose(
        output.filter(like="proba_"), fitted_classifier.predict_proba(queries), atol=1e-9
    )
