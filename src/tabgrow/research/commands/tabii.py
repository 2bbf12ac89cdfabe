"""The commands that reproduce the experiments of the TabII paper."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from tabgrow.cli.options import FlagOption, StringListOption
from tabgrow.research.commands.options import (
    DEFAULT_RESULTS_DIRECTORY,
    ImageOption,
    ResultsOption,
    TablesArgument,
    ThreadsOption,
    prepare_experiment,
)

if TYPE_CHECKING:
    from tabgrow.research.studies.tabii.experiment import Experiment

app = App(name="tabii", group="Research", help="Benchmark `grow`, as in the TabII paper.")

MaxRowsOption = Annotated[
    int, Parameter(name="--most-rows", help="Larger tables are subsampled to this many rows.")
]
TableNumbersOption = Annotated[
    Sequence[int],
    Parameter(consume_multiple=True, negative=(), help="The numbers of the paper's tables to run."),
]
DEFAULT_MAX_ROWS = 6000


@app.command
def compare(
    tables: TablesArgument,
    /,
    *,
    methods: StringListOption = ("self-training", "tabii", "auto", "catboost-200", "auto-200"),
    splits: int = 4,
    first_columns: FlagOption = False,
    max_rows: MaxRowsOption = DEFAULT_MAX_ROWS,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Table 1: compare methods for added columns with the base model and a fully supervised one.

    Parameters
    ----------
    methods
        Any of self-training, tabii, auto, catboost-200 and auto-200. The default is all of them.
    splits
        The number of repetitions. Each samples a third of the columns as the base columns.
    first_columns
        Use the first columns as base columns, as many as in the paper. Each repetition then
        samples the rows instead.
    """
    with prepare_experiment(table_paths=tables) as on_progress:
        from tabgrow.research.benchmark.result_cache import ResultCache
        from tabgrow.research.studies.tabii.comparison import compare_methods

        experiments = _make_experiments(tables, max_rows, n_jobs, first_columns)
        print(compare_methods(experiments, splits, methods, ResultCache(results), on_progress))


@app.command
def ablations(
    tables: TablesArgument,
    /,
    *,
    only: TableNumbersOption = (2, 3, 4, 5, 6, 7),
    max_rows: MaxRowsOption = DEFAULT_MAX_ROWS,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Tables 2 to 7: vary the added columns, components, names, spare slots and missing values."""
    with prepare_experiment(table_paths=tables) as on_progress:
        from tabgrow.research.benchmark.result_cache import ResultCache
        from tabgrow.research.studies.tabii.ablations import run_ablations

        experiments = _make_experiments(tables, max_rows, n_jobs)
        print(run_ablations(experiments, only, ResultCache(results), on_progress))


@app.command
def information(
    tables: TablesArgument,
    /,
    *,
    output: ImageOption,
    max_rows: MaxRowsOption = DEFAULT_MAX_ROWS,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Figure 4: the representation's mutual information with the label and with the columns."""
    with prepare_experiment(output, table_paths=tables) as on_progress:
        from tabgrow.research.benchmark.result_cache import ResultCache
        from tabgrow.research.studies.tabii.information import compare_representations

        experiments = _make_experiments(tables, max_rows, n_jobs)
        print(compare_representations(experiments, output, ResultCache(results), on_progress))


@app.command
def cost(table: Path, /, *, n_jobs: ThreadsOption = 2) -> None:
    """Time both methods of `grow` on a whole table, and a default fit with all columns."""
    with prepare_experiment(table_paths=[table]):
        from tabgrow.research.studies.tabii.cost import measure_adaptation_cost

        (experiment,) = _make_experiments([table], sys.maxsize, n_jobs, use_first_columns=False)
        print(measure_adaptation_cost(experiment))


def _make_experiments(
    table_paths: Sequence[Path], max_rows: int, thread_count: int, use_first_columns: bool = True
) -> list[Experiment]:
    from tabgrow.research.studies.tabii.experiment import Experiment

    return [Experiment(path, use_first_columns, max_rows, thread_count) for path in table_paths]
