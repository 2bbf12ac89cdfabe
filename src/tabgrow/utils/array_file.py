"""Store a tree of JSON values and arrays in one safetensors file: weights, checkpoints and models.

The metadata entry "tabgrow <kind>" holds a SHA-256 checksum followed by the JSON. Reading runs no
code, and the checksum detects corruption.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from tabgrow.utils.atomic import write_atomically
from tabgrow.utils.memory import raise_if_out_of_memory

type PathOrFile = str | PathLike[str] | BinaryIO

MAX_HEADER_BYTES = 100_000_000  # safetensors rejects a larger header
MAX_HEADER_JSON_LENGTH = 2**24  # in characters; longer JSON is stored as an array
_JSON_ARRAY_NAME = "json"
_ARRAY_REFERENCE_KEY = "$tensor"  # in the JSON, {"$tensor": name} refers to an array
_HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its header
_CHECKSUM_LENGTH = 64


class ArrayFile(NamedTuple):
    """The contents of a file whose checksum has been verified."""

    name: str
    kind: str
    json_text: str | bytes
    arrays: dict[str, NDArray[Any]]

    def decode_tree(self, convert: Callable[[NDArray[Any]], Any] = np.array) -> Any:
        """Return the parsed JSON, with `convert(array)` in place of each array reference.

        This empties `arrays`, so that only one array at a time is in memory twice.
        """
        converted = {name: convert(self.arrays.pop(name)) for name in list(self.arrays)}

        def resolve_reference(node: dict[str, Any]) -> Any:
            return converted[node[_ARRAY_REFERENCE_KEY]] if _ARRAY_REFERENCE_KEY in node else node

        try:
            return json.loads(self.json_text, object_hook=resolve_reference)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(
                f"{self.name} is corrupt: its JSON and arrays do not form a {self.kind} file."
            ) from error


def write_arrays(
    target: PathOrFile,
    kind: str,
    tree: Any,
    mode: int | None = None,
    to_array: Callable[[Any], Any] = lambda value: value,
) -> None:
    """Write `tree` to a path, atomically, or to a file object, which stays open.

    `to_array` converts each value that JSON cannot represent. A file at a path gets no permission
    bit outside `mode`.
    """
    json_text, arrays = _encode_tree(tree, kind, to_array)
    if len(json_text) > MAX_HEADER_JSON_LENGTH:
        arrays[_JSON_ARRAY_NAME] = np.frombuffer(json_text.encode(), np.uint8)
        json_text = ""
    checksum = compute_array_checksum(json_text, arrays)
    content = save(arrays, {f"tabgrow {kind}": checksum + json_text})
    if int.from_bytes(content[:_HEADER_SIZE_BYTES], "little") > MAX_HEADER_BYTES:
        raise ValueError(
            f"This {kind} has too many tensors for one file: the header for {len(arrays):,} "
            f"tensors exceeds {MAX_HEADER_BYTES:,} bytes."
        )
    if isinstance(target, str | PathLike):
        with write_atomically(Path(target), mode) as file:
            file.write(content)
    else:
        target.write(content)


def read_arrays(source: PathOrFile, *kinds: str) -> ArrayFile:
    """Read a file of one of `kinds`. A file object is read from its position, and stays open."""
    if isinstance(source, str | PathLike):
        if not Path(source).exists() or Path(source).is_dir():
            raise FileNotFoundError(f"There is no file {source}.")
        with open(source, "rb") as file:
            return read_arrays(file, *kinds)
    name = str(getattr(source, "name", "The file"))
    try:
        # Check the header first, to avoid reading a large file of another kind.
        size_bytes = source.read(_HEADER_SIZE_BYTES)
        header_size = int.from_bytes(size_bytes, "little")
        header = source.read(header_size if header_size <= MAX_HEADER_BYTES else 0)
        metadata = json.loads(header)["__metadata__"]
        (kind,) = (kind for kind in kinds if f"tabgrow {kind}" in metadata)
        checksum = metadata[f"tabgrow {kind}"][:_CHECKSUM_LENGTH]
        json_text = metadata[f"tabgrow {kind}"][_CHECKSUM_LENGTH:]
        arrays = load(size_bytes + header + source.read())
        is_intact = compute_array_checksum(json_text, arrays) == checksum
    except (SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{name} is truncated, or is not a tabgrow {kinds[0]} file.") from error
    if not is_intact:
        raise ValueError(f"{name} is corrupt: its content does not match its checksum.")
    if _JSON_ARRAY_NAME in arrays:
        json_text = arrays.pop(_JSON_ARRAY_NAME).tobytes()
    return ArrayFile(name, kind, json_text, arrays)


def compute_array_checksum(text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    """Return the SHA-256 of `text` and `arrays`. Files store it, so it must never change."""
    checksum = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} torch.{array.dtype} {list(array.shape)}".encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


@contextmanager
def translate_corruption_errors(name: str) -> Iterator[None]:
    """Report errors in this block as corruption of the file `name`.

    A file can have a valid checksum and invalid contents.
    """
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        AssertionError,
    ) as error:
        raise_if_out_of_memory(error)
        if isinstance(error, KeyError):
            cause = f"the key {error} is missing"
        else:
            cause = str(error).partition("\n")[0]
        raise ValueError(f"{name} is corrupt, and is not a valid model: {cause[:200]}") from error


def check_format_version(name: str, tree: Any, max_version: int) -> None:
    with translate_corruption_errors(name):
        if tree["format"] <= max_version:
            return
    raise ValueError(
        f"{name} has model format {tree['format']}, and this tabgrow reads up to {max_version}. "
        "Upgrade tabgrow."
    )


def _encode_tree(
    tree: Any, kind: str, to_array: Callable[[Any], Any]
) -> tuple[str, dict[str, NDArray[Any]]]:
    """Return `tree` as JSON, and the arrays that it refers to. A shared array is stored once."""
    arrays: dict[str, NDArray[Any]] = {}
    names_by_id: dict[int, str] = {}

    def make_reference(value: object) -> dict[str, str]:
        name = names_by_id.setdefault(id(value), str(len(names_by_id)))
        if name not in arrays:
            array = to_array(value)
            if not isinstance(array, np.ndarray):
                raise TypeError(f"{value!r} cannot be written to a {kind} file.")
            arrays[name] = np.asarray(array, order="C")
        return {_ARRAY_REFERENCE_KEY: name}

    return json.dumps(tree, default=make_reference, separators=(",", ":")), arrays
