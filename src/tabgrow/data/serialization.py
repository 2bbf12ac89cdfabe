"""The training data as the Parquet file that a model file of format 3 embeds."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tabgrow.data.column_types.serialization import deserialize_column, serialize_column
from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.stored_column import STRING, StoredColumn
from tabgrow.data.targets import Target
from tabgrow.data.training_data import TrainingData

METADATA_KEY = b"training_data"


def serialize_data(data: TrainingData) -> bytes:
    arrays: dict[str, Any] = {"y": data.y, "weight": data.weight, "row_stage": data.row_stage}
    arrays |= {f"base_proba {index}": proba for index, proba in enumerate(data.base_proba.T)}
    descriptions = []
    for index, column in enumerate(data.columns.values()):
        arrays |= {f"values {index}": column.values, f"raw {index}": column.raw}
        fields = {
            "stage": column.stage,
            "exclusion": column.exclusion and column.exclusion.to_json(),
            "is_numeric_source": column.is_numeric_source,
            "is_approximate": column.is_approximate,
        }
        # A wide table has many default values.
        descriptions.append(
            {"spec": serialize_column(column.spec)} | {k: v for k, v in fields.items() if v}
        )
    metadata = {
        "columns": descriptions,
        "class_count": data.base_proba.shape[1],
        "kernel_row_count": data.kernel_row_count,
        "is_base_current": data.is_base_current,
    }
    present = {name: array for name, array in arrays.items() if array is not None}
    table = pa.table(present, metadata={METADATA_KEY: json.dumps(metadata)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_statistics=False)
    return sink.getvalue().to_pybytes()


def deserialize_data(content: bytes, target: Target) -> TrainingData:
    table = pq.ParquetFile(pa.BufferReader(content)).read()
    metadata = json.loads(table.schema.metadata[METADATA_KEY])
    arrays = dict(zip(table.column_names, table.columns, strict=True))

    def read_array(name: str, data_type: pa.DataType) -> pa.Array | None:
        return arrays[name].cast(data_type).combine_chunks() if name in arrays else None

    columns = {}
    for index, fields in enumerate(metadata["columns"]):
        spec = deserialize_column(fields["spec"])
        columns[spec.name] = StoredColumn(
            spec,
            read_array(f"values {index}", spec.storage_type),
            read_array(f"raw {index}", STRING),
            stage=fields.get("stage", 0),
            exclusion=ExclusionReason.from_json(fields["exclusion"])
            if "exclusion" in fields
            else None,
            is_numeric_source=fields.get("is_numeric_source", False),
            is_approximate=fields.get("is_approximate", False),
        )
    base_proba = np.empty((table.num_rows, metadata["class_count"]))
    for index in range(metadata["class_count"]):
        base_proba[:, index] = arrays[f"base_proba {index}"].to_numpy()
    return TrainingData(
        columns,
        target,
        y=np.array(arrays["y"]),
        weight=np.array(arrays["weight"]),
        row_stage=np.array(arrays["row_stage"]),
        base_proba=base_proba,
        kernel_row_count=metadata["kernel_row_count"],
        is_base_current=metadata["is_base_current"],
    )
