"""Restore the training data of a model of format 2, from tabgrow 0.2.0.

Format 2 held rows twice: as a Parquet file under "ledger", and the last stage's as features under
"history". A model that came from format 1, or grew from an external estimator, had no "ledger".
"""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from tabgrow.adaptation.discriminant.model import DiscriminantModel
from tabgrow.data import exclusions
from tabgrow.data.column_types import IdColumn, NumberColumn, TextColumn
from tabgrow.data.column_types.serialization import deserialize_column
from tabgrow.data.deduplication.comparison import make_no_matches, pair_keys
from tabgrow.data.editing import upsert_rows
from tabgrow.data.encoding import encode_rows
from tabgrow.data.hashing import generate_salt
from tabgrow.data.ingestion import make_missing
from tabgrow.data.schema import Schema
from tabgrow.data.stored_column import STRING, StoredColumn
from tabgrow.data.training_data import TrainingData
from tabgrow.persistence.migrations.columns import migrate_column, migrate_schema
from tabgrow.persistence.migrations.decoding import decode_columns, decode_labels, make_storage_spec
from tabgrow.training.model import Model
from tabgrow.utils.codec import Tree

MAX_DUPLICATE_COUNT = 1000  # a larger ratio of weights is treated as a sample weight


def restore_training_data(model: Model, tree: Tree) -> Model:
    """Return `model` with the rows that its `tree` of format 2 holds."""
    if tree["ledger"] is not None:
        data = _read_parquet_rows(tree["ledger"].cpu().numpy().tobytes(), model)
    elif model.ensemble is None:
        data = _decode_stage_rows(tree["history"], model)
    else:
        data = _decode_ensembles(model)
    data = _complete_columns(data, model)
    if tree["history"] is not None:
        data = _restore_groups(data, tree["history"], model)
    return replace(model, stored_data=replace(data, is_base_current=not model.stages))


def _read_parquet_rows(content: bytes, model: Model) -> TrainingData:
    table = pq.ParquetFile(pa.BufferReader(content)).read()
    metadata = json.loads(table.schema.metadata[b"ledger"])
    *arrays, y, weight = table.columns
    columns = []
    for fields, array in zip(metadata["columns"], arrays, strict=True):
        spec = make_storage_spec(deserialize_column(migrate_column(fields)))
        values = array.cast(spec.storage_type).combine_chunks()
        # A negative key marks a text that was recovered from format 1.
        is_approximate = spec.role == "text" and (pc.min(values.field("key")).as_py() or 0) < 0
        columns.append(StoredColumn(spec, values, is_approximate=is_approximate))
    data = TrainingData.from_columns(columns, model.target, np.array(y), np.array(weight))
    return replace(data, kernel_row_count=metadata["tuned"])


def _decode_stage_rows(history: Tree | None, model: Model) -> TrainingData:
    """An external estimator's model kept only the rows of its last stage."""
    x = torch.zeros(0, len(model.feature_columns))
    columns = decode_columns(model.schemas, x)
    data = TrainingData.from_columns(columns, model.target, np.zeros(0))
    if history is None:
        return replace(data, base_proba=np.empty((0, model.target.n_classes)))
    schemas = _get_history_schemas(history, model)
    decoded = decode_columns(schemas, torch.cat([history["old"], history["new"]], 1))
    y = history["y"].cpu().numpy()
    missing = [make_missing(column, len(y)) for column in columns]
    data = TrainingData.from_columns([*missing, *decoded], model.target, y)
    return replace(data, base_proba=history["given"].cpu().numpy())


def _get_history_schemas(history: Tree, model: Model) -> list[Schema]:
    return [
        *model.schemas[: history["depth"] + 1],
        Schema.from_json(migrate_schema(history["schema"])),
    ]


def _decode_ensembles(model: Model) -> TrainingData:
    """Format 1 kept the base model's distinct rows, and the labelled rows of each stage."""
    assert model.ensemble is not None
    rows, order = model.ensemble.rows, model.ensemble.source_indices.argsort()
    weight = rows.weight[order].double().cpu().numpy()
    y = decode_labels(model.target, rows.y[order])
    data = TrainingData.from_columns(
        decode_columns([model.schema], rows.x[order]), model.target, y, weight
    )
    counts = weight / weight.min()
    if counts.max() <= MAX_DUPLICATE_COUNT and np.allclose(counts, counts.round(), rtol=1e-5):
        data = data.take(np.repeat(np.arange(len(data)), counts.round().astype(int)))
        data = replace(data, weight=np.ones(len(data)))
    for number, stage in enumerate(model.stages, 1):
        ensemble = stage.method.ensemble if isinstance(stage.method, DiscriminantModel) else None
        x = torch.zeros(
            0, sum(len(schema.source_indices) for schema in model.schemas[: number + 1])
        )
        y = np.zeros(0)
        if ensemble is not None:
            x, y = ensemble.rows.x, ensemble.rows.y.double().cpu().numpy()
            y = np.nan * y if model.target.regression else y  # it kept only their target bins
        columns = decode_columns(model.schemas[: number + 1], x)
        added = [replace(c, stage=number) for c in columns if c.name not in data.columns]
        data = data.replace_columns(make_missing(column, len(data)) for column in added)
        if len(y):
            batch = TrainingData.from_columns(columns, model.target, y, np.full(len(y), np.nan))
            data = upsert_rows(data, batch).data
    return data


def _complete_columns(data: TrainingData, model: Model) -> TrainingData:
    """Give every column of the model an entry with its stage, and every row its stage."""
    stages = {name: number for number, schema in enumerate(model.schemas) for name in schema.names}
    columns, row_stage = [], np.zeros(len(data), np.int64)
    for name, fitted in model.columns.items():
        column = data.columns.get(name) or StoredColumn.from_exclusion(
            name, fitted.exclusion or exclusions.EMPTY
        )
        if column.exclusion in (
            exclusions.IDENTIFIER,
            exclusions.GROUP_IDENTIFIER,
        ):  # later batches store their values
            exclusion = (
                column.exclusion if column.exclusion == exclusions.GROUP_IDENTIFIER else None
            )
            spec = IdColumn(name, salt=generate_salt())
            column = StoredColumn(spec, pa.nulls(len(data), STRING), exclusion=exclusion)
        elif fitted.exclusion == exclusions.ABSENT:
            column = replace(column, exclusion=exclusions.ABSENT)
        if column.values is not None:
            column = _upgrade_column(column)
        stage = stages[name] or int(fitted.exclusion == exclusions.TOO_FEW_LABELS)
        columns.append(replace(column, stage=stage))
        if stage and column.values is not None:
            row_stage = np.maximum(row_stage, stage * np.asarray(column.values.is_valid()))
    return replace(data, columns={column.name: column for column in columns}, row_stage=row_stage)


def _upgrade_column(column: StoredColumn) -> StoredColumn:
    spec = column.spec
    if isinstance(spec, TextColumn):
        spec = replace(spec, salt=generate_salt(), redacts_pii=not spec.user_specified)
    if not (isinstance(spec, NumberColumn) and spec.offset):
        return replace(column, spec=spec)
    numbers = column.get_values().to_pylist()
    digits = [None if number is None else str(int(number) + spec.offset) for number in numbers]
    return replace(column, raw=pa.array(digits, STRING))


def _restore_groups(data: TrainingData, history: Tree, model: Model) -> TrainingData:
    """The file's "history" has only short codes of the column by which a stage is validated."""
    names = [
        name
        for name, column in data.columns.items()
        if column.exclusion == exclusions.GROUP_IDENTIFIER
    ]
    codes = history["axes"][:, 0].cpu().numpy()
    if not names or not np.isfinite(codes).any():
        return data
    schemas, rows = _get_history_schemas(history, model), np.flatnonzero(data.row_stage)
    if any(data.columns[name].values is None for schema in schemas for name in schema.used_names):
        return data
    is_exact = [
        not schema.columns[i].text_encoder for schema in schemas for i in schema.source_indices
    ]
    encoded = np.hstack([encode_rows(schema, data.take(rows)) for schema in schemas])
    features = np.vstack([encoded, torch.cat([history["old"], history["new"]], 1).cpu().numpy()])
    keys = np.unique(np.nan_to_num(features[:, is_exact], nan=3e38), axis=0, return_inverse=True)[1]
    matches = pair_keys(keys[len(rows) :], keys[: len(rows)], make_no_matches(len(rows)))
    groups = np.full(len(data), np.nan)
    groups[rows] = np.append(codes, np.nan)[matches]
    values = pa.array(groups, from_pandas=True).cast(STRING)
    return data.replace_columns(
        [replace(data.columns[names[0]], values=values, is_approximate=True)]
    )
