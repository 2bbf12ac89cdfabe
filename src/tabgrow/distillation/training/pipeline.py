"""Distill a full model into a student."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE
from tabgrow.data.encoding import encode_rows
from tabgrow.data.schema import Schema
from tabgrow.data.training_data import TrainingData
from tabgrow.distillation.fidelity import Fidelity, compute_fidelity, select_worst_metrics
from tabgrow.distillation.heads import make_head
from tabgrow.distillation.input_encoding import MISSING_INDEX, UNSEEN_INDEX, Floats, Indices
from tabgrow.distillation.network import Network
from tabgrow.distillation.student import Student
from tabgrow.distillation.training.augmentation import generate_synthetic_rows
from tabgrow.distillation.training.input_selection import fit_input_encoder, list_embedding_counts
from tabgrow.distillation.training.schema import (
    average_text_folds,
    build_student_schema,
    mask_ordered_levels,
    select_used_columns,
)
from tabgrow.distillation.training.signal_loss import measure_signal_loss, warn_of_signal_loss
from tabgrow.distillation.training.sizes import LARGE_STUDENT, SMALL_STUDENT
from tabgrow.distillation.training.tasks import make_distillation_task
from tabgrow.distillation.training.teacher import PredictFunction, Teacher
from tabgrow.distillation.training.trainer import NOT_MASKABLE, TrainingSet, train_network
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.runtime import ONE_VS_REST_VIEW
from tabgrow.tasks.predictions import NumpyPrediction
from tabgrow.training.model import Model
from tabgrow.utils.progress import ProgressCallback

SYNTHETIC_ROWS_PER_ROW = 40
MIN_SYNTHETIC_ROWS_PER_ROW = 3
MIN_SYNTHETIC_ROWS = 6000
DEFAULT_SYNTHETIC_ROWS = 50_000  # exceeded only to reach `MIN_SYNTHETIC_ROWS_PER_ROW`
MAX_SYNTHETIC_ROWS = 160_000
MAX_SYNTHETIC_ELEMENTS = 2**25  # rows * features
TEACHER_COST_BUDGET = 20_000_000  # rows * features * kernels
MAX_VALIDATION_ROWS = 2000

# Limits of one call of the teacher.
MIN_BLOCK_ROWS = 256
MAX_BLOCK_ROWS = 30_000
MAX_BLOCK_ELEMENTS = 2**22

BACKGROUND_SAMPLE_COUNT = 24
MAX_BACKGROUND_SOURCE_ROWS = 5000


def distill_model(
    model: Model,
    header: ColumnResolver,
    predict_teacher: PredictFunction,
    min_count: int,
    seed: int,
    report: ProgressCallback,
) -> Student:
    """Return a student, with its fidelity on synthetic validation rows.

    `predict_teacher` maps the features of `model` to the predictions that the student imitates.
    """
    if not isinstance(min_count, Integral) or min_count < 1:
        raise ValueError(f"min_count must be an integer of at least 1, but got {min_count!r}.")
    teacher = Teacher(model, predict_teacher)
    task = make_distillation_task(model.target)
    rng = np.random.default_rng(seed)

    data = select_used_columns(model)
    schema = build_student_schema(model, data, task, min_count)
    signal_loss = measure_signal_loss(teacher, schema, data, task, min_count, seed)
    if signal_loss:
        warn_of_signal_loss(signal_loss.column_loss, min_count)

    rows = generate_synthetic_rows(model, data, _choose_row_count(teacher, len(data)), rng)
    x, prediction = _label_rows(teacher, schema, mask_ordered_levels(rows, schema), report)
    baseline = task.compute_baseline(prediction, data.y[data.is_labelled])
    soft_targets = task.make_soft_targets(prediction, baseline)

    validation_count = min(MAX_VALIDATION_ROWS, len(x) // 10)
    training_set = TrainingSet(
        x[validation_count:],
        soft_targets[validation_count:],
        _assign_mask_groups(model, schema, data),
    )
    binning_targets = task.make_binning_targets(training_set.soft_targets)
    embedding_count = sum(list_embedding_counts(schema))
    head = make_head(model.target, baseline)
    expected = prediction.select_rows(slice(validation_count))
    for size in (SMALL_STUDENT, LARGE_STUDENT):
        encoder = fit_input_encoder(model, schema, training_set.x, binning_targets, size)
        network = train_network(encoder, embedding_count, training_set, task, size, seed, report)
        network = _fill_untrained_embeddings(network, x)
        actual = head.make_prediction(network.forward(x[:validation_count]).astype(np.float64))
        if task.is_close_to_teacher(actual, expected):
            break

    student = Student(
        target=model.target,
        schema=average_text_folds(schema),
        header=header,
        network=network,
        baseline=baseline,
        background_samples=_make_background_samples(x, schema, rng),
        min_count=int(min_count),
    )
    fidelity = compute_fidelity(
        actual.expected_value, expected.expected_value, model.target, is_synthetic=True
    )
    if signal_loss:  # synthetic rows are close to training rows, so they understate the loss
        fidelity = select_worst_metrics(fidelity, signal_loss)
        fidelity = replace(fidelity, column_loss=signal_loss.column_loss)
    return replace(student, fidelity=fidelity)


def measure_fidelity(
    actual: NumpyPrediction, expected: NumpyPrediction, student: Student, is_synthetic: bool
) -> Fidelity:
    """Return the fidelity of `student` on other rows, from its and the teacher's predictions.

    `column_loss` is copied, as it depends only on the training rows.
    """
    assert student.fidelity is not None
    fidelity = compute_fidelity(
        actual.expected_value, expected.expected_value, student.target, is_synthetic
    )
    return replace(fidelity, column_loss=student.fidelity.column_loss)


def _choose_row_count(teacher: Teacher, training_row_count: int) -> int:
    """Return the number of synthetic rows.

    It is lower for a slow teacher, whose time is proportional to its features and its kernels.
    """
    model = teacher.model
    assert model.ensemble is not None
    class_count = model.target.n_classes
    kernel_count = sum(_count_kernels(member, class_count) for member in model.ensemble.members)
    preferred_count = min(
        SYNTHETIC_ROWS_PER_ROW * training_row_count,
        DEFAULT_SYNTHETIC_ROWS,
        TEACHER_COST_BUDGET // (teacher.feature_count * kernel_count),
    )
    large_table_count = min(MIN_SYNTHETIC_ROWS_PER_ROW * training_row_count, MAX_SYNTHETIC_ROWS)
    max_count = MAX_SYNTHETIC_ELEMENTS // teacher.feature_count
    return max(MIN_SYNTHETIC_ROWS, min(max(preferred_count, large_table_count), max_count))


def _count_kernels(member: Member, class_count: int) -> int:
    is_one_vs_rest = isinstance(member, ContextMember) and member.view_index == ONE_VS_REST_VIEW
    return class_count if is_one_vs_rest else 1


def _label_rows(
    teacher: Teacher, schema: Schema, rows: TrainingData, report_progress: ProgressCallback
) -> tuple[Floats, NumpyPrediction]:
    """Return the student's features of `rows`, and the teacher's prediction for them."""
    block_rows = min(MAX_BLOCK_ROWS, MAX_BLOCK_ELEMENTS // teacher.feature_count)
    block_rows = max(MIN_BLOCK_ROWS, block_rows)
    features = []
    predictions: list[Any] = []
    for start in range(0, len(rows), block_rows):
        report_progress("Predicting synthetic rows", start, len(rows))
        block = rows.take(np.arange(start, min(start + block_rows, len(rows))))
        predictions.append(teacher.predict(teacher.encode_rows(block)))
        features.append(encode_rows(schema, block))
    prediction_type = type(predictions[0])
    prediction = prediction_type.from_predictions(lambda *parts: np.concat(parts), *predictions)
    return np.vstack(features), prediction


def _assign_mask_groups(model: Model, schema: Schema, data: TrainingData) -> Indices:
    """Return `TrainingSet.mask_groups`.

    For a column that `grow` added, only the rows that have a column of that stage are checked.
    """
    complete_names = set()
    for stage_schema in model.schemas:
        is_checked = data.has_value(stage_schema.used_names) | (stage_schema is model.schema)
        complete_names |= {
            name for name in stage_schema.used_names if data.has_value([name])[is_checked].all()
        }
    is_complete = np.array([name in complete_names for name in schema.names])
    return np.where(is_complete[schema.source_indices], schema.source_indices, NOT_MASKABLE)


def _fill_untrained_embeddings(network: Network, x: Floats) -> Network:
    """Embed an unseen level as a missing value, in each feature that has no unseen level in `x`."""
    categorical = network.encoder.categorical
    has_unseen_level = (x[:, categorical.feature_indices] <= UNKNOWN_CATEGORY_CODE).any(0)
    offsets = categorical.offsets[~has_unseen_level]
    embeddings = network.embeddings.copy()
    embeddings[offsets + UNSEEN_INDEX] = embeddings[offsets + MISSING_INDEX]
    return replace(network, embeddings=embeddings)


def _make_background_samples(x: Floats, schema: Schema, rng: np.random.Generator) -> Floats:
    """Return evenly spaced quantiles of each feature, permuted independently.

    The features of a text encoder are set to their means instead.
    """
    x = x[:MAX_BACKGROUND_SOURCE_ROWS]
    levels = (np.arange(BACKGROUND_SAMPLE_COUNT) + 0.5) / BACKGROUND_SAMPLE_COUNT
    quantiles = np.sort(x, axis=0)[(levels * len(x)).astype(int)]
    samples = rng.permuted(quantiles, axis=0)
    has_encoder = np.array([bool(column.text_encoder) for column in schema.columns])
    is_text_feature = has_encoder[schema.source_indices] & ~schema.categorical
    samples[:, is_text_feature] = np.nan_to_num(x[:, is_text_feature]).mean(0)
    return samples
