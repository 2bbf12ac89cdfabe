"""Describe the contents of a model file, without loading its backbone."""

from pathlib import Path

import numpy as np

from tabgrow.data.column_types import Column
from tabgrow.data.names import format_names
from tabgrow.data.targets import ClassificationTarget, Target
from tabgrow.persistence import compact_file
from tabgrow.persistence.codecs import CHANGE, FORMAT, GROWTH_REPORT, SCHEMA, STAGE_TAG, TARGET
from tabgrow.utils.array_file import (
    ArrayFile,
    check_format_version,
    read_arrays,
    translate_corruption_errors,
)
from tabgrow.utils.codec import TYPE_KEY, Tree


def summarize_model_file(path: Path) -> tuple[str, list[Column]]:
    """Return a description for users, and the model's columns."""
    file = read_arrays(path, "model", compact_file.FILE_KIND)
    if file.kind != compact_file.FILE_KIND:
        return _summarize_full_model(file)
    student = compact_file.read_student(file)
    lines = [
        f"{_describe_target(student.target)} A compact model.",
        f"This file holds no rows, and no level or word of fewer than {student.min_count} rows.",
        str(student.fidelity),
    ]
    return "\n".join(lines), student.schema.columns


def _describe_target(target: Target) -> str:
    values = "a number"
    if isinstance(target, ClassificationTarget):
        values = f"one of {format_names([str(label) for label in target.classes], 20)}"
    return f"Predicts {target.name or 'its target'}: {values}."


def _summarize_full_model(file: ArrayFile) -> tuple[str, list[Column]]:
    # Decoding empties `arrays`, which a migration would need again.
    tree = file._replace(arrays=dict(file.arrays)).decode_tree(np.asarray)
    check_format_version(file.name, tree, FORMAT)
    if tree["format"] < FORMAT:
        from tabgrow.persistence.model_file import read_current_tree  # it imports PyTorch

        tree = read_current_tree(file)
    with translate_corruption_errors(file.name):
        model, parameters = tree["model"], tree["parameters"]
        predictors = _list_nested_predictors(model["predictor"])
        stages = [node for node in predictors if node[TYPE_KEY] == STAGE_TAG]
        target = _describe_target(TARGET.decode(model["target"]))
        lines = [f"{target} Model format {tree['format']}, from tabgrow {tree['library']}."]
        if tree["estimator"]:
            lines += [f"It was grown from a {tree['estimator']['kind']}, which it does not hold."]
        else:
            lines += [
                f"Mode: {parameters['mode'] or 'a recipe'}. "
                f"Backbone: {parameters['backbone'] or model['backbone']}.",
                f"This file holds its training rows ({len(predictors[0]['source_indices']):,} "
                "distinct ones, with labels), and hashes of their IDs and texts. "
                "Protect it like the training table.",
            ]
        if model["change"]:
            lines += ["", "Its last change:", str(CHANGE.decode(model["change"]))]
        for number, stage in enumerate(stages, 1):
            lines += ["", f"Growth {number}:", str(GROWTH_REPORT.decode(stage["report"]))]
        if stages:
            lines += ["This file holds rows that it was grown on."]
        schemas = [SCHEMA.decode(node["schema"]) for node in [model, *stages]]
    columns = {column.name: column for schema in schemas for column in schema.columns}
    return "\n".join(lines), list(columns.values())


def _list_nested_predictors(node: Tree) -> list[Tree]:
    """Return the chain of stored predictors from the innermost base out to `node`."""
    return [*_list_nested_predictors(node["base"]), node] if "base" in node else [node]
