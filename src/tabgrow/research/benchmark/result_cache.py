"""Cache each measurement in a JSON file, so that an interrupted run can resume."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tabgrow.utils.atomic import write_atomically


class ResultCache:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._hash_table_file = cache(_hash_file)

    def get_or_compute(
        self,
        table_path: Path,
        name: str,
        settings: object,
        compute_result: Callable[[], dict[str, Any]],
        package: str = "tabgrow",
    ) -> dict[str, Any]:
        """Return the cached result, calling `compute_result` if there is none.

        The key consists of `name`, the table's name and content, the text of `settings`, and the
        version of `package`.
        """
        key = f"{self._hash_table_file(table_path)} {_get_code_version(package)} {settings}"
        key_hash = hashlib.sha256(key.encode()).hexdigest()[:12]
        path = self.directory / f"{table_path.stem}.{name}.{key_hash}.json"
        if not path.exists():
            content = json.dumps(compute_result())
            with write_atomically(path) as file:
                file.write(content.encode())
        return json.loads(path.read_text())


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def _get_code_version(package: str) -> str:
    if package != "tabgrow":
        return version(package)
    # During development, tabgrow's code and weights change while its version number does not.
    paths = sorted(Path(__file__).parents[2].rglob("*"))
    return " ".join(_hash_file(path) for path in paths if path.suffix in {".py", ".safetensors"})
