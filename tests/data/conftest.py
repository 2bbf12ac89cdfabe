import json

import pandas as pd
import pytest

from tabgrow.data.frame import Frame
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.schema import Schema


class SingleColumnSchema:
    """A schema that is fitted to one column, then serialized and deserialized."""

    def __init__(self, values, name="c", role=None):
        frame = self._make_frame(values, name)
        inferred = infer_frame_schema(frame, None, {name: role} if role else {}, keep_one=False)
        self.x = inferred.features
        self.serialized = json.dumps(inferred.schema.to_json())
        self.schema = Schema.from_json(json.loads(self.serialized))
        (self.column,) = self.schema.columns

    def encode(self, values):
        frame = self._make_frame(values, self.column.name)
        return self.schema.encode(frame, {self.column.name: 0})

    def read(self, values):
        """Return the first feature of `values`, unscaled."""
        return self.column.encode_strings(self._make_frame(values, "c").get_strings(0))[:, 0]

    @staticmethod
    def _make_frame(values, name):
        return Frame(values if hasattr(values, "columns") else pd.DataFrame({name: values}))


@pytest.fixture(scope="session")
def fit_column():
    return SingleColumnSchema
