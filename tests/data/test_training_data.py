"""Properties of the stored rows that do not need a fitted model."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tabgrow.data.deduplication.comparison import NO_MATCH, make_no_matches, pair_keys
from tabgrow.data.editing import read_batch, upsert_rows
from tabgrow.data.frame import Frame
from tabgrow.data.hashing import generate_salt, hash_values
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.serialization import deserialize_data, serialize_data

KEYS = st.lists(st.integers(0, 4), min_size=1, max_size=12).map(np.array)
STRINGS = st.none() | st.text("abé ,", max_size=4)


@given(KEYS, KEYS)
def test_pair_keys_pairs_as_many_equal_rows_as_possible(stored, batch):
    matches = pair_keys(stored, batch, make_no_matches(len(batch)))
    paired = matches[matches != NO_MATCH]
    assert_array_equal(stored[paired], batch[matches != NO_MATCH])
    counts = (np.bincount(part, minlength=5) for part in (stored, batch))
    assert len(set(paired)) == len(paired) == np.minimum(*counts).sum()


@given(
    st.lists(st.tuples(st.none() | st.floats(), STRINGS, STRINGS, STRINGS), min_size=1, max_size=8)
)
def test_deserialized_data_equals_original_and_matches_its_rows(rows):
    names = ["number", "level", "note", "group"]
    frame = Frame([dict(zip(names, row, strict=True)) for row in [*rows, (0.5, "a", "a", "a")]])
    data = infer_frame_schema(frame, None, {"note": "text", "group": "group"}).data
    data.y[:] = 0
    restored = deserialize_data(serialize_data(data), data.target)
    for name, column in data.columns.items():
        assert restored.columns[name].spec == column.spec
        assert restored[name].equals(column.values)
    indices = {name: index for index, name in enumerate(names)}
    upsert = upsert_rows(*read_batch(restored, frame, indices, data.y))
    assert (upsert.is_changed, upsert.change.repeated) == (False, frame.n_rows)


@given(st.lists(st.text("aA01", min_size=1, max_size=4), min_size=1, unique=True))
def test_hashes_differ_for_different_values_and_salts(values):
    text = pa.array(values, pa.large_string())
    first, second = (hash_values(text, generate_salt()).to_pylist() for _ in range(2))
    assert len({*first, *second}) == 2 * len(values)
