"""Read a table's metadata from the optional files `manifest.json` and `SUITE/published.csv`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

REFERENCE_MODEL = "catboost"
PUBLISHED_REFERENCE_MODEL = "CatBoost (default)"  # its column in published.csv
# These suites test calibration, to which AUC is insensitive.
LOG_LOSS_SUITES = ("grouped", "temporal", "text")
REGRESSION_SUITES = ("regression", "amounts")
# Their recorded errors are from the first split. Those of other suites are means over all splits.
FIRST_SPLIT_SUITES = ("arena",)


class Description(NamedTuple):
    """A table's task and special columns. Its `repr` is part of the key of a cached result."""

    regression: bool
    always_log_loss: bool
    group: str | None  # the name of the entity column
    time: str | None
    text: list[str]


def read_description(table_path: Path) -> Description:
    entry = _read_manifest_entry(table_path)
    suite = table_path.parent.name
    return Description(
        regression=entry["task"] == "regression" if "task" in entry else suite in REGRESSION_SUITES,
        always_log_loss=suite in LOG_LOSS_SUITES,
        group=entry.get("group"),
        time=entry.get("time"),
        text=entry.get("text") or [],
    )


def read_recorded_errors(table_path: Path) -> dict[str, float]:
    """Return the manifest's errors by model. CatBoost's falls back to its published error."""
    scores = _read_manifest_entry(table_path).get("scores", {})
    errors = {model_name: metrics["error"] for model_name, metrics in scores.items()}
    if (published := read_published_errors(table_path.parent)) is not None:
        published_row = published.reindex([table_path.stem]).iloc[0].dropna()
        if PUBLISHED_REFERENCE_MODEL in published_row:
            errors.setdefault(REFERENCE_MODEL, float(published_row[PUBLISHED_REFERENCE_MODEL]))
    return errors


def read_published_errors(suite_directory: Path) -> pd.DataFrame | None:
    """Return the errors on the first split, of shape (table, method), or None if there are none."""
    path = suite_directory / "published.csv"
    return pd.read_csv(path, index_col=0) if path.is_file() else None


def _read_manifest_entry(table_path: Path) -> dict[str, Any]:
    path = table_path.parent.parent / "manifest.json"
    if not path.is_file():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(manifest, dict):  # an unrelated file of the same name
        return {}
    return manifest.get(f"{table_path.parent.name}/{table_path.stem}", {})
