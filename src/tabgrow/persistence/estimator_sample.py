"""Store a few rows in a model file, in the container type that an external estimator takes."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import torch

from tabgrow.data import exclusions
from tabgrow.data.column_types import Column
from tabgrow.data.frame import Frame, to_strings

SAMPLE_ROWS = 16


def store_sample(
    frame: Frame, column_indices: list[int], columns: Sequence[Column]
) -> dict[str, Any]:
    """IDs, PII and free text are replaced by a placeholder, because no model file holds them."""
    row_indices = np.linspace(0, frame.n_rows - 1, SAMPLE_ROWS).astype(np.int64)
    container, table = _convert_to_arrow(frame.to_native(row_indices, column_indices), columns)
    for index, column in enumerate(columns):
        if column.role == "text" or column.exclusion in (exclusions.IDENTIFIER, exclusions.PII):
            field = table.field(index)
            table = table.set_column(index, field, to_strings(["0"] * SAMPLE_ROWS).cast(field.type))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    content = torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8)
    return {"kind": container, "rows": content}


def restore_sample(stored: dict[str, Any]) -> Any:
    table = pa.ipc.open_stream(stored["rows"].cpu().numpy().tobytes()).read_all()
    container = stored["kind"]
    if container == "pandas":
        return table.to_pandas()
    if container in ("polars", "pyarrow"):
        return nw.from_arrow(table, backend=container).to_native()
    return np.array([column.to_pylist() for column in table.columns], dtype=container).T


def _convert_to_arrow(native: Any, columns: Sequence[Column]) -> tuple[str, pa.Table]:
    """Also return the name of the frame library, or the dtype of a NumPy array."""
    if isinstance(native, np.ndarray):
        arrays = [pa.array(values.tolist(), from_pandas=True) for values in native.T]
        return native.dtype.str, pa.table(arrays, [column.name for column in columns])
    if nw.dependencies.is_pandas_dataframe(native):
        return "pandas", pa.Table.from_pandas(native, preserve_index=False)
    frame = nw.from_native(native, eager_only=True)
    return str(frame.implementation), frame.to_arrow()
