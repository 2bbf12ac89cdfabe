"""Write files and directories atomically: create them under a temporary name, then rename them.

`tempfile` cannot create them. It uses the modes 0o600 and 0o700 whatever the umask, and its
anonymous files cannot be linked to a name later.
"""

import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

STANDARD_STREAM = Path("-")  # standard input or output
TEMPORARY_PREFIX = ".tabgrow-draft-"
MAX_SYMLINK_DEPTH = 8  # symbolic links can form a cycle
_LOCK_FILE_NAME = TEMPORARY_PREFIX  # inside a temporary directory
_DESCRIPTOR_DIRECTORY = Path("/dev/fd")


def check_output(output: Path, *inputs: Path) -> None:
    """Raise if `output` is not writable or would overwrite an input. Call it before long work."""
    descriptor = find_descriptor(output)
    output_stat = None
    with _translate_os_errors(output), suppress(FileNotFoundError):
        output_stat = os.stat(output if descriptor is None else descriptor)
    if output_stat is None or stat.S_ISREG(output_stat.st_mode):
        _check_not_input(output, output_stat, descriptor, inputs)
    if descriptor is not None:
        return
    if not output.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {output}: there is no directory {output.parent}.")
    if output.is_dir():
        raise ValueError(f"Cannot write {output}: it is a directory. Pass the path of a file.")
    if output_stat is not None and not os.access(output, os.W_OK):
        raise PermissionError(f"Cannot write {output}: it is read-only.")
    if output_stat is None or output.is_file():
        with _translate_os_errors(output):  # permission bits do not show a read-only file system
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(output))).close()


def find_descriptor(output: Path) -> int | None:
    """Return the open file descriptor that a path such as `-` or /dev/stdout names, or None.

    Opening such a path again would truncate a file that the shell opened with `>>`.
    """
    if output == STANDARD_STREAM:
        return 1
    for _ in range(MAX_SYMLINK_DEPTH):
        if output.name.isdigit() and output.parent.resolve() == _DESCRIPTOR_DIRECTORY.resolve():
            return int(output.name)
        if not output.is_symlink():
            break
        output = output.parent / output.readlink()
    return None


@contextmanager
def write_atomically(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an exception.

    It never has a permission bit outside `mode`, or outside those of the file that it replaces.
    A pipe, a device or an open file descriptor is written directly.
    """
    check_output(path)
    descriptor = find_descriptor(path)
    if descriptor is not None or (path.exists() and not path.is_file()):
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    destination = path.resolve()  # replace the target of a symbolic link, not the link
    permissions = destination.stat().st_mode if destination.exists() else 0o666
    permissions &= 0o777 if mode is None else mode
    _remove_abandoned_files(destination.parent)
    temporary_path = _make_temporary_path(destination)
    try:
        with _translate_os_errors(path):
            file = _create_temporary_file(temporary_path, permissions)
        with file:
            _try_lock(file.fileno())
            yield file
            with _translate_os_errors(path):
                _commit_file(file, temporary_path, destination)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` if the block ends without an exception."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} exists already. The output must be a new or empty directory.")
    _remove_abandoned_files(path.parent)
    temporary_directory = _make_temporary_path(path)
    with _translate_os_errors(path):
        temporary_directory.mkdir()
    try:
        with (temporary_directory / _LOCK_FILE_NAME).open("wb", buffering=0) as lock_file:
            _try_lock(lock_file.fileno())
            lock_file.write(b"\n")  # see `_is_abandoned`
            yield temporary_directory
        # Remove the lock file, and the temporary files of writers that were killed.
        for leftover in temporary_directory.glob(f"{TEMPORARY_PREFIX}*"):
            leftover.unlink(missing_ok=True)
        if path.exists():  # Windows cannot replace a directory, even an empty one
            path.rmdir()
        os.replace(temporary_directory, path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _check_not_input(
    output: Path, output_stat: os.stat_result | None, descriptor: int | None, inputs: Sequence[Path]
) -> None:
    for path in inputs:
        input_stat = None
        if path == STANDARD_STREAM:
            input_stat = os.fstat(0)
        elif path.exists():
            input_stat = path.stat()
        is_same_file = input_stat and output_stat and os.path.samestat(input_stat, output_stat)
        if is_same_file or (descriptor is None and output.resolve().is_relative_to(path.resolve())):
            raise ValueError(f"{output} is also an input, or within one. Choose another path.")


def _make_temporary_path(destination: Path) -> Path:
    return destination.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")


def _create_temporary_file(path: Path, mode: int) -> BinaryIO:
    """Open an anonymous file, which a killed process cannot leave behind, or else `path`."""
    if sys.platform == "linux" and _DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):
            return open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _commit_file(file: BinaryIO, temporary_path: Path, destination: Path) -> None:
    descriptor = file.fileno()
    file.flush()
    os.fsync(descriptor)  # otherwise a power failure could leave `destination` empty
    if not temporary_path.exists():  # the file is anonymous
        # With `src_dir_fd`, Python calls linkat(2), which follows the descriptor's symbolic link.
        os.link(f"{_DESCRIPTOR_DIRECTORY}/{descriptor}", temporary_path, src_dir_fd=descriptor)
    if sys.platform == "win32":  # Windows cannot rename an open file
        file.close()
    os.replace(temporary_path, destination)


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files and directories that killed processes left in `directory`."""
    if directory.name.startswith(TEMPORARY_PREFIX):
        return  # a cluster's machines write here, and may not see each other's locks
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if path.is_dir():
                if _is_abandoned(path / _LOCK_FILE_NAME):
                    shutil.rmtree(path)
            elif _is_abandoned(path):
                path.unlink()


def _is_abandoned(lock_path: Path) -> bool:
    """Return whether no process holds the lock on `lock_path`.

    On NFS an exclusive `flock` needs a descriptor that is open for writing, and a directory cannot
    be removed while one of its files is open.
    """
    with open(lock_path, "r+b") as file:
        # An empty file may be so new that its writer has not locked it yet.
        return os.fstat(file.fileno()).st_size > 0 and _try_lock(file.fileno())


def _try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed or the process ends. Return whether that succeeded."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    """Make an `OSError` name the output `path` instead of the temporary file."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror or error}.") from error
