"""Compare the training cost of the paper's recipe on TabPFN v1 with that of a default fit.

Random weights take the same time and memory as trained ones, so nothing is downloaded.
"""

import math
from functools import partial
from pathlib import Path

import torch

from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.backbones.plugins.tabpfn_v1 import OFFICIAL_CONFIG, TabPFNv1
from tabgrow.data.frame import Frame
from tabgrow.data.targets import ClassificationTarget
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.encoders.training import EncoderTrainer
from tabgrow.ensemble.recipe import EncoderRecipe
from tabgrow.research.benchmark.markdown import format_table
from tabgrow.research.benchmark.measure import get_peak_memory_mib, measure_model, run_in_subprocess
from tabgrow.research.benchmark.speed.timing import time_call
from tabgrow.research.benchmark.tables import read_table, split_fold
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.training.base_model import encode_base_rows
from tabgrow.training.batch import read_training_data
from tabgrow.utils.threads import limit_threads

EPOCH_COUNT = 10


def measure_training_cost(table_path: Path, thread_count: int) -> str:
    """Return a Markdown table that extrapolates the time of one step to a whole training run."""
    step_seconds, peak_mib, row_count = run_in_subprocess(
        _time_training_step, table_path, OFFICIAL_CONFIG, thread_count
    )
    default = run_in_subprocess(measure_model, table_path, "tabgrow", 0, thread_count, {})
    step_count = EPOCH_COUNT * math.ceil(row_count / EncoderRecipe.query_rows)
    total_seconds = step_count * step_seconds
    rows = [
        ["One step on TabPFN v1", f"{step_seconds:.1f} s, {peak_mib:,.0f} MiB at peak"],
        [f"{EPOCH_COUNT} epochs, {step_count} steps, extrapolated", f"{total_seconds:,.0f} s"],
        ["Default fit", f"{default.fit_seconds:.1f} s"],
        ["Ratio", f"{total_seconds / default.fit_seconds:.0f}"],
    ]
    return format_table([f"{table_path.stem}, {row_count:,} training rows", ""], rows)


def _time_training_step(
    table_path: Path, backbone_config: dict[str, int], thread_count: int
) -> tuple[float, float, int]:
    """Return the seconds of a step after one warmup step, the peak MiB and the row count."""
    X, y = read_table(table_path)
    train_indices, _ = split_fold(y)
    frame = Frame(X.iloc[train_indices])
    data, _ = read_training_data(frame, y[train_indices], None, ClassificationTarget, None)
    rows = encode_base_rows(data, has_feature_names=True, device=torch.device("cpu")).support

    backbone = TabPFNv1(backbone_config).eval().requires_grad_(False)
    generator = torch.Generator()
    scaler = InputScaler.from_features(rows.x, rows.categorical)
    encoders = EncoderEnsemble(
        rows, scaler, backbone, EncoderRecipe(), ClassRecipe("none"), generator
    )
    trainer = EncoderTrainer(encoders, rows, ClassificationTask(), backbone)
    run_step = partial(trainer.step, torch.arange(len(train_indices)), generator)
    with limit_threads(thread_count):
        run_step()
        return time_call(run_step), get_peak_memory_mib(), len(train_indices)
