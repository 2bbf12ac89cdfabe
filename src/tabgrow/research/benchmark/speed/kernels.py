"""Profile the backbone's linear algebra on one core, relative to a square matrix product."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from sklearn.datasets import make_classification
from torch.profiler import ProfilerActivity, profile

from tabgrow.backbones.linear_algebra import multiply_matrices
from tabgrow.backbones.loading import load_backbone
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.recipe import Recipe
from tabgrow.research.benchmark.markdown import format_table
from tabgrow.research.benchmark.speed.timing import time_call
from tabgrow.utils.threads import limit_threads

COLUMN_COUNT = 20
# By PyTorch operator: its label, and its FLOP count as a function of the shapes of its arguments.
OPERATORS: dict[str, tuple[str, Callable[..., float]]] = {
    "aten::mm": ("matrix products", lambda left, right, *_: 2 * left[0] * left[1] * right[1]),
    "aten::addmm": (
        "matrix products",
        lambda bias, left, right, *_: 2 * left[0] * left[1] * right[1],
    ),
    "mkldnn::_linear_pointwise": (
        "matrix products",
        lambda inputs, weight, *_: 2 * inputs[0] * inputs[1] * weight[0],
    ),
    "aten::linalg_cholesky_ex": ("Cholesky factors", lambda matrix, *_: matrix[0] ** 3 / 3),
    "aten::cholesky_inverse": ("inverses", lambda matrix, *_: 2 * matrix[0] ** 3 / 3),
}


def benchmark_kernels(row_fraction: float) -> str:
    """Return a Markdown table of the operators that build a context and predict from it."""
    row_count = round(row_fraction * Recipe.context_rows)
    backbone = load_backbone()
    arrays = make_classification(2 * row_count, COLUMN_COUNT, n_informative=8, random_state=0)
    x, y = map(torch.tensor, arrays)
    categorical = torch.zeros(COLUMN_COUNT, dtype=torch.bool)
    support = Support(x[:row_count].float(), y[:row_count], torch.ones(row_count), categorical, 2)
    with limit_threads(1):
        build_context = partial(backbone.build_context, support)
        predict_queries = partial(backbone.predict, support, build_context(), x[row_count:])
        rows = _profile_phase("Build", build_context, row_count, torch.float32)
        rows += _profile_phase("Predict", predict_queries, row_count, torch.float64)
    title = f"{row_count:,} rows x {COLUMN_COUNT} columns"
    return format_table([title, "Fraction of time", "GFLOPS", "Fraction of peak rate"], rows)


def _profile_phase(
    phase: str, function: Callable[[], object], row_count: int, dtype: torch.dtype
) -> list[list[str]]:
    """Return a table row for each operator label, and one for the total."""
    matrix = torch.ones(row_count, row_count, dtype=dtype)
    peak_rate = 2 * row_count**3 / time_call(partial(multiply_matrices, matrix, matrix), 5)
    total_seconds = time_call(function, 3)
    seconds, flop_counts = _profile_operators(function)

    def format_row(label: str, duration: float, flop_count: float) -> list[str]:
        rate = flop_count / duration
        return [
            f"{phase}: {label}",
            f"{duration / total_seconds:.0%}",
            f"{rate / 1e9:.0f}",
            f"{rate / peak_rate:.0%}",
        ]

    return [
        *(format_row(label, seconds[label], flop_counts[label]) for label in seconds),
        format_row(f"all, in {total_seconds:.2f} s", total_seconds, sum(flop_counts.values())),
    ]


def _profile_operators(function: Callable[[], object]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the seconds and the FLOP counts of one call, both by operator label."""
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True
    ) as profiler:
        function()
    seconds: dict[str, float] = defaultdict(float)
    flop_counts: dict[str, float] = defaultdict(float)
    for event in profiler.events() or ():
        # An operator may call an overload of itself, which must not count twice.
        is_nested = event.cpu_parent and event.cpu_parent.name in OPERATORS
        if event.name in OPERATORS and not is_nested:
            label, count_flops = OPERATORS[event.name]
            seconds[label] += event.cpu_time_total / 1e6
            flop_counts[label] += count_flops(*event.input_shapes)
    return seconds, flop_counts
