"""Options and setup that the benchmark and experiment commands have in common."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tabgrow.utils.atomic import check_output
from tabgrow.utils.extras import require_extra
from tabgrow.utils.progress import ProgressCallback, show_progress_bar

TablesArgument = Annotated[
    list[Path], Parameter(help="Parquet files, each with its labels in the column `target`.")
]
ImageOption = Annotated[
    Path, Parameter(name=["--output", "-o"], help="The .png, .svg or .pdf file to write.")
]
ResultsOption = Annotated[
    Path, Parameter(help="The directory that caches measurements, so that a run can resume.")
]
ThreadsOption = Annotated[int, Parameter(help="The number of cores for each model.")]
DEFAULT_RESULTS_DIRECTORY = Path("benchmark-results")


@contextmanager
def prepare_experiment(
    *image_paths: Path | None, table_paths: Sequence[Path] = ()
) -> Iterator[ProgressCallback]:
    """Validate the paths before a long run, and yield the callback of a progress bar."""
    if missing_paths := [str(path) for path in table_paths if not path.is_file()]:
        raise FileNotFoundError(f"There is no file {', '.join(missing_paths)}.")
    names = [path.stem for path in table_paths]
    if duplicate_names := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"Table names must be unique, but {duplicate_names} occur more than once.")
    for path in filter(None, image_paths):
        check_output(path, *table_paths)
        if path.suffix.lower() not in {".png", ".svg", ".pdf"}:
            raise ValueError(f"An image's name must end in .png, .svg or .pdf, but got {path}.")
    with require_extra("benchmark"), show_progress_bar(sys.stderr.isatty()) as on_progress:
        yield on_progress
