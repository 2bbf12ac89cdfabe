"""Trees of JSON values and tensors round-trip through files, and corrupt files are rejected."""

import io

import pytest
import torch
from safetensors.torch import load, save

from tabgrow.utils import array_file
from tabgrow.utils.array_file import translate_corruption_errors
from tabgrow.utils.tensor_file import compute_tensor_checksum, read_tree, write_tree


def test_shared_tensor_is_stored_once_in_file_object():
    shared = torch.arange(3.0)
    file = io.BytesIO()
    write_tree(file, "model", {"a": shared, "b": [shared, shared[:2]]})
    assert len(load(file.getvalue())) == 2
    file.seek(0)
    tree = read_tree(file, "model")
    assert tree["a"] is tree["b"][0]
    assert [tensor.tolist() for tensor in tree["b"]] == [[0, 1, 2], [0, 1]]


def test_header_limit_allows_long_json_but_not_too_many_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "MAX_HEADER_JSON_LENGTH", 100)
    monkeypatch.setattr(array_file, "MAX_HEADER_BYTES", 300)
    path = str(tmp_path / "model")
    write_tree(path, "model", ["é" * 1000, torch.ones(1)])
    with pytest.raises(ValueError, match="too many tensors"):
        write_tree(path, "model", [torch.ones(1) for _ in range(20)])
    assert read_tree(path, "model") == ["é" * 1000, 1]


@pytest.mark.parametrize(
    "text",
    ["", "{", '{"$tensor":"7"}', '{"$tensor":[]}', "[" * 5000],
    ids=["empty", "truncated", "missing_tensor", "invalid_reference", "deeply_nested"],
)
def test_invalid_json_with_valid_checksum_is_rejected(text):
    content = save({}, {"tabgrow model": compute_tensor_checksum(text, {}) + text})
    with pytest.raises(ValueError, match=r"The file is .*: its JSON and arrays do not form"):
        read_tree(io.BytesIO(content), "model")


def test_allocation_failure_is_not_reported_as_corrupt_file():
    with pytest.raises(RuntimeError, match="Allocator"), translate_corruption_errors("model"):
        torch.empty(2**60, dtype=torch.uint8)
