"""Create or load a model, and read its table, according to the options of a command."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabgrow.cli.console import print_message
from tabgrow.cli.options import EstimatorOptions, LoadOptions, check_pairs
from tabgrow.io.tables.options import FileOptions

if TYPE_CHECKING:
    from tabgrow.data.column_types import Column
    from tabgrow.data.frame import Frame
    from tabgrow.data.labels import NamedLabels
    from tabgrow.io.tables.reading import LabelledTable


def prepare_fit(
    path: Path,
    target: str,
    roles: Mapping[str, Any],
    options: EstimatorOptions,
    file_options: FileOptions,
) -> tuple[LabelledTable, Any]:
    """Return the training table and an unfitted estimator for its task.

    The table is read first, so that an error in it is reported before PyTorch is imported.
    """
    from tabgrow.io.tables.reading import read_labelled_table

    table = read_labelled_table(path, target, file_options, options.task, _declare_columns(roles))
    if options.task is None:
        print_message(
            f"Task: {table.task}, inferred from the values of {target!r}. Override it with --task."
        )

    with _suspend_garbage_collection():
        from tabgrow import TabGrowClassifier, TabGrowRegressor

    parameters: dict[str, Any] = {
        "mode": options.mode,
        "backbone": options.backbone,
        "roles": roles or None,
        "time_limit": options.time_limit,
        "device": options.device,
        "n_jobs": options.n_jobs,
        "random_state": options.random_state,
        "verbose": sys.stderr.isatty(),
    }
    if table.task == "classification":
        class_weight = _parse_class_weights(options.class_weight)
        return table, TabGrowClassifier(**parameters, class_weight=class_weight)
    if options.class_weight:
        raise ValueError("--class-weight is for classification, but the task is regression.")
    return table, TabGrowRegressor(**parameters)


def load_model(path: Path, options: LoadOptions, *, require_training_data: bool = False) -> Any:
    """Return the full or compact model in `path`."""
    with _suspend_garbage_collection():
        from tabgrow import load

        model = load(path, device=options.device, backbone=options.backbone)
    if require_training_data and not hasattr(model, "model_"):
        raise ValueError(
            f"{path} is a compact model, which holds no rows. This command needs the full model."
        )
    # The columns of a file are always matched by name: x0, x1, ... if the model is from an array.
    model.has_feature_names_ = True
    return model.set_params(n_jobs=options.n_jobs, verbose=sys.stderr.isatty())


def read_batch(
    model: Any,
    path: Path,
    file_options: FileOptions,
    *,
    target: str | None = None,
    roles: Mapping[str, Any] | None = None,
) -> tuple[Frame, NamedLabels | None]:
    """Return all rows of a table for the full model `model`, and their labels if it has any."""
    from tabgrow.io.tables.reading import read_table_for_model

    # IDs and constant columns have no features, but must be parsed like their stored values.
    stored_columns = model.model_.data.columns.values()
    columns = {column.name: column.spec for column in stored_columns if column.values is not None}
    columns |= {name: column for name, column in model.columns_.items() if column.feature_count}
    columns |= _declare_columns(roles or {})
    return read_table_for_model(path, columns, model.target_, target, file_options)


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Never scan the objects that the imports in this block create, as they live until exit."""
    if "torch" in sys.modules or not gc.isenabled():  # `main` was called by another program
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _declare_columns(roles: Mapping[str, Any]) -> dict[str, Column]:
    from tabgrow.data.column_types import DeclaredColumn

    return {name: DeclaredColumn(name, role) for name, role in roles.items()}


def _parse_class_weights(values: Sequence[str]) -> Any:
    """Return None, "balanced", or the weight of each named class."""
    if not values:
        return None
    if list(values) == ["balanced"]:
        return "balanced"
    check_pairs("--class-weight", values, "balanced or CLASS=WEIGHT")
    return {label: float(weight) for label, weight in (pair.rsplit("=", 1) for pair in values)}
