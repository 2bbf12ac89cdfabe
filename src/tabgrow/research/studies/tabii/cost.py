"""Compare the time and memory of `grow` with those of a default fit with all columns."""

from functools import partial

from tabgrow.research.benchmark.markdown import format_table
from tabgrow.research.benchmark.measure import get_peak_memory_mib, run_in_subprocess
from tabgrow.research.benchmark.speed.timing import time_call
from tabgrow.research.studies.tabii.comparison import LABELLED_ROW_COUNT
from tabgrow.research.studies.tabii.experiment import Experiment


def measure_adaptation_cost(experiment: Experiment) -> str:
    """Return a Markdown table. The jobs share a process, so the peak memory is cumulative."""
    header = [experiment.table_path.stem, "Seconds", "Cumulative peak MiB"]
    return format_table(header, run_in_subprocess(_time_jobs, experiment))


def _time_jobs(experiment: Experiment) -> list[list[str]]:
    base_model = experiment.base_model
    train, (X, y), _ = experiment.subsets
    partial_labels = [
        label if index < LABELLED_ROW_COUNT else None for index, label in enumerate(y)
    ]
    jobs = {
        "Grow, no labels": partial(base_model.grow, X),
        f"Grow, {LABELLED_ROW_COUNT} labels": partial(base_model.grow, X, partial_labels),
        'Grow, method="tabii"': partial(base_model.grow, X, method="tabii"),
        "Default fit with all columns": partial(experiment.fit_classifier, *train),
    }
    return [
        [name, f"{time_call(job):.1f}", f"{get_peak_memory_mib():,.0f}"]
        for name, job in jobs.items()
    ]
