"""Convert between JSON bodies and records. A request's records are validated field by field.

The `json` module holds the GIL until it returns or calls Python code, so large bodies are
converted in steps, between which other requests can run.
"""

import json
from collections.abc import Mapping
from itertools import batched
from typing import Any

from tabgrow.cli.server.errors import RequestError
from tabgrow.data.column_resolver import ColumnResolver
from tabgrow.data.column_types import Column
from tabgrow.data.names import format_names

type Record = dict[str, Any]
type Columns = Mapping[str, Any]  # arrays, by the name of an output field

_SCALAR_TYPES = (str, float, int, bool, type(None))
_VALUES_PER_BATCH = 512
_ENCODER = json.JSONEncoder(default=str, separators=(",", ":"))


class RecordParser:
    def __init__(self, resolver: ColumnResolver, columns: Mapping[str, Column]) -> None:
        self.used_names = [name for name, column in columns.items() if column.feature_count]
        self._required_names = set(resolver.required)
        self._known_names = {*columns, *resolver.dropped, resolver.target_name}

    def parse_records(self, body: bytearray, max_rows: int) -> list[Record]:
        """Return records of the used columns. An omitted optional column becomes None."""
        try:
            rows = json.loads(body, object_hook=lambda record: record)  # lets threads switch
        except (ValueError, RecursionError) as error:
            raise RequestError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise RequestError(422, "The body must be an array of records, even for one row.")
        if len(rows) > max_rows:
            raise RequestError(
                413, f"The request has {len(rows):,} rows, and the limit is {max_rows:,}."
            )
        return [self._validate_record(record, index) for index, record in enumerate(rows)]

    def _validate_record(self, record: Record, index: int) -> Record:
        values = {name: record.get(name) for name in self.used_names}
        if names := self._required_names - record.keys():
            problem = "is missing {}. Send null where a value is unknown"
        elif names := record.keys() - self._known_names:
            problem = "has {}, which the model does not know"
        elif names := {name for name, value in values.items() if not _is_scalar(value)}:
            problem = "must have a number, a string, a boolean or null in {}"
        else:
            return values
        raise RequestError(422, f"Record {index} {problem.format(format_names(sorted(names)))}.")


def _is_scalar(value: object) -> bool:
    if isinstance(value, str):  # JSON can encode an unpaired surrogate
        return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)
    return isinstance(value, _SCALAR_TYPES)


def encode_json(content: object) -> bytes:
    return _ENCODER.encode(content).encode()


def encode_records(columns: Columns) -> bytes:
    """Return a JSON array with one object for each row of `columns`."""
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    records = (dict(zip(columns, row, strict=True)) for row in rows)
    batches = batched(records, 1 + _VALUES_PER_BATCH // len(columns), strict=False)
    return b"[%b]" % b",".join(encode_json(batch)[1:-1] for batch in batches)
