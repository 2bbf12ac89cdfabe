"""Time each operation through the Python API and the command line, on tables of several shapes."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from tabgrow.analysis.evaluation.cross_validation import evaluate
from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.estimators.compact import CompactClassifier
from tabgrow.estimators.loading import load
from tabgrow.research.benchmark.markdown import format_frame
from tabgrow.research.benchmark.speed.timing import run_timed, time_call, time_python_process

ADDED_COLUMN_COUNT = 5
EXPLAINED_ROW_COUNT = 10
FOLD_COUNT = 2


class TableShape(NamedTuple):
    row_count: int  # of the training rows; `predict` and `grow` get equally many other rows
    column_count: int
    class_count: int = 2
    text_column_count: int = 0  # within `column_count`; equally many columns are categorical


TABLE_SHAPES = {
    "small": TableShape(1000, 20),
    "tall": TableShape(8000, 20),
    "wide": TableShape(200, 5000),
    "many-class": TableShape(2000, 30, class_count=50),
    "text": TableShape(2000, 12, text_column_count=3),
}


def benchmark_features(row_fraction: float, thread_count: int) -> str:
    """Return a Markdown table with a row for each operation and a column for each table shape."""
    timings = {}
    for name, shape in TABLE_SHAPES.items():
        X, y = make_table(shape._replace(row_count=round(shape.row_count * row_fraction)))
        with tempfile.TemporaryDirectory() as directory:
            timings[name] = time_operations(X, y, Path(directory), thread_count)
    return format_frame("Seconds: Python / command line", pd.DataFrame(timings))


def time_operations(
    X: pd.DataFrame, y: pd.Series, directory: Path, thread_count: int
) -> dict[str, str]:
    """Return "Python / command" seconds by operation. `grow` adds the last columns of `X`."""
    train_count = len(y) // 2
    X_train, y_train = X.iloc[:train_count, :-ADDED_COLUMN_COUNT], y[:train_count]
    X_grow = X[train_count:]
    X_query = X_grow[X_train.columns]
    update_count = 1 + train_count // 20
    X_update, y_update = X_query[:update_count], y[train_count:][:update_count]
    X_explain = X_query[:EXPLAINED_ROW_COUNT]
    input_files = {
        "train.csv": X_train.assign(target=y_train),
        "grow.csv": X_grow,
        "queries.csv": X_query,
        "single.csv": X_query[:1],
        "explain.csv": X_explain,
        "update.csv": X_update.assign(target=y_update),
        "forget.csv": X_train[:1],
    }
    for name, frame in input_files.items():
        frame.to_csv(directory / name, index=False)

    model = TabGrowClassifier(n_jobs=thread_count)
    jobs_option = f"--n-jobs {thread_count}"
    timings = {}

    def time_command(command: str) -> float:
        return time_python_process(["-m", "tabgrow", *command.split()], directory)

    def time_both(
        name: str, function: Callable[[], object], command: str, repeat_count: int = 1
    ) -> None:
        timings[name] = _format_seconds(time_call(function, repeat_count), time_command(command))

    import_seconds = time_python_process(["-c", "from tabgrow import TabGrowClassifier"], directory)
    timings["Start: import / --help"] = _format_seconds(import_seconds, time_command("--help"))
    time_both(
        "Fit",
        partial(model.fit, X_train, y_train),
        f"fit train.csv --target target -o model {jobs_option}",
    )
    time_both(
        "Predict as many rows",
        partial(model.predict_proba, X_query),
        f"predict model queries.csv -o out {jobs_option}",
    )
    time_both(
        "Predict one row",
        partial(model.predict_proba, X_query[:1]),
        f"predict model single.csv -o out {jobs_option}",
        repeat_count=21,
    )
    time_both("Grow", partial(model.grow, X_grow), f"grow model grow.csv -o out {jobs_option}")
    time_both(
        f"Explain {EXPLAINED_ROW_COUNT} rows",
        partial(model.explain, X_explain),
        f"explain model explain.csv -o out {jobs_option}",
    )
    time_both(
        "Update with 5% more rows",
        partial(model.update, X_update, y_update),
        f"update model update.csv -o out {jobs_option}",
    )
    time_both(
        "Forget a row",
        partial(model.forget, X_train[:1]),
        f"update model --forget forget.csv -o out {jobs_option}",
    )
    time_both("Check", partial(model.check, X_train), f"check model train.csv {jobs_option}")

    compact_model, distill_seconds = run_timed(model.compact)
    assert isinstance(compact_model, CompactClassifier)
    command_seconds = time_command(f"compact model -o compact {jobs_option}")
    timings["Compact"] = _format_seconds(distill_seconds, command_seconds)
    time_both(
        "Predict as many rows, compact",
        partial(compact_model.predict_proba, X_query),
        "predict compact queries.csv -o out",
    )
    if "text" in model.roles_.values():  # text columns cannot be exported
        timings["Export"] = ""
    else:
        export_model = partial(compact_model.export, directory / "out")
        time_both("Export", export_model, "export compact -o out")

    timings["Save"] = _format_seconds(time_call(partial(model.save, directory / "model")))
    time_both("Load / inspect", partial(load, directory / "model"), "inspect model")
    time_both(
        f"Evaluate, {FOLD_COUNT} folds",
        partial(evaluate, model, X_train, y_train, folds=FOLD_COUNT),
        f"evaluate train.csv --target target --folds {FOLD_COUNT} {jobs_option}",
    )
    return timings


def make_table(shape: TableShape) -> tuple[pd.DataFrame, pd.Series]:
    """Return twice `shape.row_count` rows, with `ADDED_COLUMN_COUNT` additional columns."""
    x, y = make_classification(
        2 * shape.row_count,
        shape.column_count + ADDED_COLUMN_COUNT,
        n_informative=10,
        n_classes=shape.class_count,
        random_state=1,
    )
    X = pd.DataFrame(x.round(4)).add_prefix("c")
    rng = np.random.default_rng(1)
    for text_index in range(shape.text_column_count):
        # The sign of the replaced numeric column shifts the term distribution.
        term_ids = rng.zipf(1.3, (len(y), 20)) + (x[:, [text_index]] > 0)
        X[f"c{text_index}"] = [" ".join(f"word{term_id}" for term_id in row) for row in term_ids]
        category_index = shape.text_column_count + text_index
        X[f"c{category_index}"] = [f"level {20 * value:.0f}" for value in x[:, category_index]]
    return X, pd.Series([f"class {label}" for label in y])


def _format_seconds(*durations: float) -> str:
    return " / ".join(f"{seconds:.{3 if seconds < 1 else 1}f}" for seconds in durations)
