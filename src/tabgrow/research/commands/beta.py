"""The commands that reproduce the experiments of the BETA paper."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from tabgrow.cli.options import BackboneOption
from tabgrow.ensemble.recipe import Recipe
from tabgrow.research.commands.options import (
    DEFAULT_RESULTS_DIRECTORY,
    ImageOption,
    ResultsOption,
    TablesArgument,
    ThreadsOption,
    prepare_experiment,
)
from tabgrow.research.studies.beta import variants

app = App(name="beta", group="Research", help="Reproduce the experiments of the BETA paper.")

ContextRowsOption = Annotated[
    int, Parameter(help="The context size. The paper uses 1,000, which takes hours on a CPU.")
]
SizesOption = Annotated[
    Sequence[int],
    Parameter(
        consume_multiple=True,
        negative=(),
        help="The sizes of the training sets, as multiples of --context-rows.",
    ),
]
DEFAULT_CONTEXT_ROWS = 250


@app.command
def bias_variance(
    tables: TablesArgument,
    /,
    *,
    output: ImageOption,
    sizes: SizesOption = (1, 4, 16),
    repeats: Annotated[int, Parameter(help="The number of training sets of each size.")] = 4,
    context_rows: ContextRowsOption = DEFAULT_CONTEXT_ROWS,
    backbone: BackboneOption = "builtin",
    results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
    n_jobs: ThreadsOption = 2,
) -> None:
    """Figure 2: the bias and variance of seven methods that use the backbone."""
    with prepare_experiment(output, table_paths=tables) as on_progress:
        from tabgrow.research.benchmark.result_cache import ResultCache
        from tabgrow.research.studies.beta.learning_curves import measure_learning_curves

        report = measure_learning_curves(
            tables,
            output,
            variants.make_bias_variance_recipes(context_rows),
            train_sizes=[size * context_rows for size in sizes],
            repeat_count=repeats,
            model_parameters={"backbone": backbone, "n_jobs": n_jobs},
            cache=ResultCache(results),
            on_progress=on_progress,
        )
        print(report)


def _make_comparison_command(
    make_recipes: Callable[[int], dict[str, Recipe]],
) -> Callable[..., None]:
    def run_comparison(
        tables: TablesArgument,
        /,
        *,
        output: ImageOption,
        context_rows: ContextRowsOption = DEFAULT_CONTEXT_ROWS,
        backbone: BackboneOption = "builtin",
        results: ResultsOption = DEFAULT_RESULTS_DIRECTORY,
        n_jobs: ThreadsOption = 2,
    ) -> None:
        with prepare_experiment(output, table_paths=tables) as on_progress:
            from tabgrow.research.benchmark.result_cache import ResultCache
            from tabgrow.research.studies.beta.comparisons import compare_recipes

            recipes = make_recipes(context_rows)
            parameters = {"backbone": backbone, "n_jobs": n_jobs}
            cache = ResultCache(results)
            print(compare_recipes(tables, output, recipes, parameters, cache, on_progress))

    return run_comparison


app.command(
    _make_comparison_command(variants.make_ablation_recipes),
    name="ablations",
    help="Figure 8: vary the number of encoders, and remove each component of the method.",
)
app.command(
    _make_comparison_command(variants.make_many_class_recipes),
    name="many-classes",
    help="Compare output codes with a trained head, on a backbone limited to ten classes.",
)


@app.command
def embeddings(
    tables: TablesArgument,
    /,
    *,
    output: ImageOption,
    context_rows: ContextRowsOption = DEFAULT_CONTEXT_ROWS,
    backbone: BackboneOption = "builtin",
    n_jobs: ThreadsOption = 2,
) -> None:
    """Figure 9: t-SNE plots of the encoders' outputs for test rows."""
    with prepare_experiment(output, table_paths=tables):
        from tabgrow.research.studies.beta.embeddings import plot_embeddings

        recipe = variants.make_beta_recipe(context_rows)
        plot_embeddings(tables, output, recipe, {"backbone": backbone, "n_jobs": n_jobs})


@app.command
def cost(table: Path, /, *, n_jobs: ThreadsOption = 2) -> None:
    """Time one training step of the paper's method on a full-size TabPFN v1, and a default fit."""
    with prepare_experiment(table_paths=[table]):
        from tabgrow.research.studies.beta.cost import measure_training_cost

        print(measure_training_cost(table, n_jobs))
