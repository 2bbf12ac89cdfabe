"""The file format of compact models. This module must not import PyTorch.

A stored key never changes once it is released, so `StoredAs` maps attributes to their keys.
"""

from typing import Any

import numpy as np

from tabgrow import __version__
from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.distillation.fidelity import ClassificationFidelity, Fidelity, RegressionFidelity
from tabgrow.distillation.input_encoding import (
    CategoricalFeatures,
    InputEncoder,
    NumericFeatures,
    PiecewiseLinearEncoding,
)
from tabgrow.distillation.network import Layer, Network
from tabgrow.distillation.student import Student
from tabgrow.persistence.codecs import BY_COLUMN, SCHEMA, TARGET
from tabgrow.persistence.migrations.compact_format_1 import migrate_compact_model
from tabgrow.utils.array_file import (
    ArrayFile,
    PathOrFile,
    check_format_version,
    translate_corruption_errors,
    write_arrays,
)
from tabgrow.utils.codec import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    STRING,
    Custom,
    ListOf,
    Nullable,
    Plain,
    Record,
    StoredAs,
)

FILE_KIND = "compact model"
FORMAT_VERSION = 2  # independent of the format version of full models


def _make_fidelity(is_regression: bool, **fields: Any) -> Fidelity:
    return (RegressionFidelity if is_regression else ClassificationFidelity)(**fields)


ARRAY = Plain(np.ndarray)
FLOAT16_ARRAY = Custom(
    lambda array: array.astype(np.float16), lambda stored: ARRAY.decode(stored).astype(np.float32)
)
COLUMN_RESOLVER = Record(
    ColumnResolver,
    names_by_stage=StoredAs("generations", ListOf(ListOf(STRING))),
    required=ListOf(STRING),
    is_named=StoredAs("named", BOOLEAN),
    target_name=StoredAs("target", Nullable(STRING)),
    estimator_name=StoredAs("owner", STRING),
    dropped=ListOf(STRING),
)
NUMERIC_FEATURES = Record(
    NumericFeatures,
    feature_indices=StoredAs("features", ARRAY),
    pair_indices=StoredAs("pairs", ARRAY),
    is_ratio=StoredAs("divides", ARRAY),
)
PIECEWISE_LINEAR_ENCODING = Record(
    PiecewiseLinearEncoding,
    source_indices=StoredAs("measure", ARRAY),
    lower_edges=StoredAs("low", ARRAY),
    upper_edges=StoredAs("high", ARRAY),
    fill_values=StoredAs("fill", ARRAY),
    indicator_indices=StoredAs("flagged", ARRAY),
)
CATEGORICAL_FEATURES = Record(
    CategoricalFeatures,
    feature_indices=StoredAs("features", ARRAY),
    offsets=StoredAs("starts", ARRAY),
)
INPUT_ENCODER = Record(
    InputEncoder,
    numeric=StoredAs("measures", NUMERIC_FEATURES),
    piecewise=StoredAs("ramps", PIECEWISE_LINEAR_ENCODING),
    categorical=StoredAs("levels", CATEGORICAL_FEATURES),
)
NETWORK = Record(
    Network,
    encoder=StoredAs("inputs", INPUT_ENCODER),
    embeddings=StoredAs("vectors", FLOAT16_ARRAY),
    layers=ListOf(Record(Layer, weight=FLOAT16_ARRAY, bias=ARRAY)),
)
FIDELITY = Record(
    _make_fidelity,
    n_rows=INTEGER,
    is_synthetic=StoredAs("made_up", BOOLEAN),
    difference=FLOAT,
    agreement=FLOAT,
    is_regression=StoredAs("regression", BOOLEAN),
    class_agreement=BY_COLUMN,
    column_loss=BY_COLUMN,
)
STUDENT = Record(
    Student,
    target=TARGET,
    schema=SCHEMA,
    header=COLUMN_RESOLVER,
    network=NETWORK,
    baseline=ListOf(FLOAT),
    background_samples=StoredAs("typical", ARRAY),
    min_count=INTEGER,
    fidelity=FIDELITY,
)


def write_student(file: PathOrFile, student: Student, permissions: int | None) -> None:
    tree = {"format": FORMAT_VERSION, "library": __version__, "model": STUDENT.encode(student)}
    write_arrays(file, FILE_KIND, tree, permissions)


def read_student(file: ArrayFile) -> Student:
    tree = file.decode_tree()
    check_format_version(file.name, tree, FORMAT_VERSION)
    with translate_corruption_errors(file.name):
        stored = migrate_compact_model(tree["model"]) if tree["format"] == 1 else tree["model"]
        student: Student = STUDENT.decode(stored)
        student.predict(student.background_samples)  # raises if the arrays' shapes do not match
        return student
