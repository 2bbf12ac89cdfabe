"""The commands that pretrain the networks and benchmark tabgrow."""

import sys
from dataclasses import astuple
from pathlib import Path
from typing import Any, Literal

from tabgrow.cli.console import print_message
from tabgrow.cli.options import DeviceOption, FlagOption, OutputOption, StringListOption
from tabgrow.research.commands.options import (
    DEFAULT_RESULTS_DIRECTORY,
    ResultsOption,
    TablesArgument,
    ThreadsOption,
    prepare_experiment,
)
from tabgrow.utils.atomic import check_output


def pretrain(
    *,
    output: OutputOption,
    network: Literal["backbone", "growth"] = "backbone",
    start: str | None = None,
    widen: FlagOption = False,
    steps: int | None = None,
    learning_rate: float | None = None,
    structured_share: float | None = None,
    seed: int = 0,
    device: DeviceOption = "cpu",
    n_jobs: ThreadsOption = 1,
) -> None:
    """Pretrain one of the two bundled networks on synthetic tables. Run it again to resume.

    Parameters
    ----------
    output
        The weights file to write.
    network
        "growth" is the discriminant network of `tabgrow grow`, and always trains on the CPU.
    start
        The backbone's initial weights: builtin or builtin:FILE. By default they are random.
    widen
        Double the layer widths of the --start network.
    steps
        The number of optimizer steps. The backbone's default is 1,770, or four core-hours.
    learning_rate
        The peak learning rate.
    structured_share
        The fraction of the backbone's tasks with entities, drift, seasonality, extrapolation,
        missing query values or heavy-tailed targets. The default is 0.2.
    seed
        The seed of the initial weights and the tables.
    """
    from tabgrow.backbones.gaussian_process.network import Architecture
    from tabgrow.research.pretraining.adaptation_config import AdaptationConfig
    from tabgrow.research.pretraining.backbone_config import BackboneConfig, load_initial_network
    from tabgrow.research.pretraining.loop import pretrain_network
    from tabgrow.utils.devices import resolve_device
    from tabgrow.utils.progress import show_progress_bar

    check_output(output)
    is_backbone = network == "backbone"
    if not is_backbone and (start is not None or widen or structured_share is not None):
        raise ValueError("--start, --widen and --structured-share apply to the backbone only.")
    if learning_rate is not None and not learning_rate > 0:
        raise ValueError(f"--learning-rate must be above 0, but got {learning_rate}.")
    if widen and start is None:
        raise ValueError("--widen requires --start.")

    options = {
        "seed": seed,
        "steps": steps,
        "learning_rate": learning_rate,
        "structured_fraction": structured_share,
        "initial_weights": start,
    }
    overrides: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None
    }
    if start is not None:
        widths = astuple(load_initial_network(start).architecture)
        width_factor = 2 if widen else 1
        overrides["architecture"] = Architecture(*(width_factor * width for width in widths))
    config = BackboneConfig(**overrides) if is_backbone else AdaptationConfig(**overrides)
    with show_progress_bar(sys.stderr.isatty()) as on_progress:
        training_device = resolve_device(device if is_backbone else "cpu")
        pretrain_network(config, output, training_device, n_jobs, on_progress)
    print_message(f"Wrote {output}.")


def prior(tables: TablesArgument, /) -> None:
    """Compare the statistics of the prior's tables with those of real ones."""
    with prepare_experiment(table_paths=tables):
        from tabgrow.research.pretraining.prior_statistics import compare_with_prior

        print(compare_with_prior(tables))


def benchmark(
    directory: Path,
    /,
    *,
    suites: StringListOption = ("general", "wide"),
    models: StringListOption = ("tabgrow", "catboost", "lightgbm", "forest", "logistic"),
    quick: FlagOption = False,
    folds: int | None = None,
    without_entity: FlagOption = False,
    random_splits: FlagOption = False,
    diagram: Path | None = None,
    plot: Path | None = None,
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Compare tabgrow with baseline models on the same splits. Run it again to resume.

    Parameters
    ----------
    directory
        Contains SUITE/NAME.parquet files, each with its labels in the column `target`. Optional
        files are SUITE/NAME.splits.npy, manifest.json and, for Elo ratings, SUITE/published.csv.
    suites
        The subdirectories to run. SUITE/NAME selects a single table.
    models
        Other choices are tabgrow-instant, tabgrow-beta, tabgrow-codes, tabgrow-compact,
        catboost-stopped and tabm. lightpfn, tabicl-v2 and tabpfn-v2 have random weights and are
        only timed.
    quick
        Run one fold of the smaller tables, which takes a few minutes.
    folds
        The number of folds. By default all splits of a split file, or else one to five, depending
        on the table's size.
    without_entity
        Drop the column that the manifest names as a table's group.
    random_splits
        Shuffle the rows of each stored split, so that test entities and periods occur in training.
    diagram
        Also write a critical-difference diagram to this .png, .svg or .pdf file.
    plot
        Also write a plot of error against time to this .png, .svg or .pdf file.
    """
    with prepare_experiment(diagram, plot) as on_progress:
        from tabgrow.research.benchmark.ranks import plot_critical_difference
        from tabgrow.research.benchmark.result_cache import ResultCache
        from tabgrow.research.benchmark.runner import find_tables, plan_jobs, run_job
        from tabgrow.research.benchmark.splits import Variant
        from tabgrow.research.benchmark.summary import format_report
        from tabgrow.research.benchmark.tradeoff import plot_error_against_time

        variant = Variant(without_entity, random_splits)
        jobs = plan_jobs(find_tables(directory, suites), models, quick, folds, variant)
        cache = ResultCache(results)
        records = []
        for job in jobs:
            records.append(run_job(job, cache, n_jobs))
            on_progress("Benchmarking", len(records), len(jobs))
    print(format_report(records, directory))
    if diagram:
        plot_critical_difference(records, diagram)
    if plot:
        plot_error_against_time(records, plot)


def speed(
    part: Literal["peers", "features", "shipping", "kernels"] = "peers",
    /,
    *,
    models: StringListOption = ("tabgrow", "tabgrow-instant", "catboost"),
    repeats: int = 5,
    share: float = 1.0,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Time tabgrow on synthetic tables.

    Parameters
    ----------
    part
        "peers" compares it with baseline models, "features" times each operation in Python and on
        the command line, "shipping" times a compact model and the server, and "kernels" profiles
        the linear algebra.
    models
        The models that "peers" compares, named as in `tabgrow benchmark`.
    repeats
        The number of runs of each model. The median is reported.
    share
        The fraction of each table's rows to use, for a shorter run.
    """
    with prepare_experiment():
        from tabgrow.research.benchmark.speed import deployment, features, kernels, model_comparison

        match part:
            case "peers":
                print(model_comparison.benchmark_models(models, repeats, share, n_jobs))
            case "features":
                print(features.benchmark_features(share, n_jobs))
            case "shipping":
                print(deployment.benchmark_deployment(share, n_jobs))
            case "kernels":
                print(kernels.benchmark_kernels(share))


def scale(
    *,
    cases: StringListOption = ("read", "explain", "fit", "stream", "cluster"),
    share: float = 1.0,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Measure time and memory on large synthetic tables.

    Parameters
    ----------
    cases
        Any of read, explain, fit, stream and cluster. The default is all of them.
    share
        The fraction of each case's rows to use, for a shorter run.
    """
    with prepare_experiment():
        from tabgrow.research.benchmark.speed.scale import benchmark_scale

        print(benchmark_scale(cases, share, n_jobs))
