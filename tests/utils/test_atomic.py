"""Atomic writes keep permissions, leave no temporary files, and pass streams through."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tabgrow.utils import atomic
from tabgrow.utils.array_file import read_arrays, write_arrays
from tabgrow.utils.atomic import check_output, create_directory_atomically, write_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")

KILLED_WRITER_SCRIPT = """
import os, signal, sys
from pathlib import Path
from tabgrow.utils import atomic
atomic._DESCRIPTOR_DIRECTORY = Path(sys.argv[1])
with atomic.create_directory_atomically(Path("parts")), atomic.write_atomically(Path("m")) as file:
    file.write(bytes(1_000_000))  # larger than the buffer
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=["anonymous", "named"])
def temporary_file_kind(request, monkeypatch):
    if request.param == "named":  # as on a system without anonymous files
        monkeypatch.setattr(atomic, "_DESCRIPTOR_DIRECTORY", Path("/absent"))


def run_killed_writer(directory, descriptor_directory):
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, descriptor_directory]
    assert subprocess.run(command, cwd=directory).returncode == -signal.SIGKILL


def write_file(path):
    with write_atomically(path) as file:
        file.write(b"content")


@requires_posix
def test_permissions_never_exceed_mode_or_replaced_file(tmp_path, temporary_file_kind):
    for mode, allowed in [(0o640, 0o640), (0o604, 0o600), (None, 0o600), (0o400, 0o400)]:
        with write_atomically(tmp_path / "model", mode) as file:
            assert os.fstat(file.fileno()).st_mode & 0o777 & ~allowed == 0
        assert (tmp_path / "model").stat().st_mode & 0o777 & ~allowed == 0


@requires_posix
def test_new_outputs_have_default_permissions(tmp_path, temporary_file_kind):
    (tmp_path / "expected_file").touch()
    (tmp_path / "expected_directory").mkdir()
    write_file(tmp_path / "file")
    with create_directory_atomically(tmp_path / "directory") as directory:
        write_file(directory / "part")
    for name in ("file", "directory"):
        assert (tmp_path / name).stat().st_mode == (tmp_path / f"expected_{name}").stat().st_mode


def test_failed_write_is_removed_and_concurrent_writes_complete(tmp_path, temporary_file_kind):
    with (
        write_atomically(tmp_path / "file") as file,
        create_directory_atomically(tmp_path / "directory") as directory,
    ):
        file.write(b"one")
        file.flush()
        (directory / "part").write_text("two")
        with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "failed"):
            raise ZeroDivisionError
    contents = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert contents == {"file": "one", "part": "two"}


@requires_posix
@pytest.mark.parametrize("descriptor_directory", ["/dev/fd", "/absent"], ids=["anonymous", "named"])
def test_next_write_removes_temporary_files_of_killed_process(tmp_path, descriptor_directory):
    (tmp_path / "m").write_text("old")
    run_killed_writer(tmp_path, descriptor_directory)
    write_file(tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["m", "other"]
    assert (tmp_path / "m").read_text() == "old"


@requires_posix
def test_abandoned_temporary_files_are_removed_with_nfs_locking(tmp_path, monkeypatch):
    import fcntl

    def flock_as_on_nfs(descriptor, operation, flock=fcntl.flock):
        access_mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if operation & fcntl.LOCK_EX and access_mode == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    run_killed_writer(tmp_path, "/absent")
    assert len(os.listdir(tmp_path)) == 2
    with create_directory_atomically(tmp_path / "active"):
        write_file(tmp_path / "model")
    assert sorted(os.listdir(tmp_path)) == ["active", "model"]


def test_new_temporary_directory_is_not_removed_before_it_is_locked(tmp_path):
    directory = tmp_path / f"{atomic.TEMPORARY_PREFIX}new"
    directory.mkdir()
    (directory / atomic._LOCK_FILE_NAME).touch()
    write_file(tmp_path / "model")
    assert directory.exists()


@requires_posix
def test_open_descriptor_is_appended_to_and_cannot_be_an_input(tmp_path):
    path = tmp_path / "log"
    link = tmp_path / "link"
    path.write_text("earlier\n")
    with open(path, "ab") as open_file:
        link.symlink_to(f"/dev/fd/{open_file.fileno()}")
        with write_atomically(link) as file:
            file.write(b"later\n")
        with pytest.raises(ValueError, match="also an input"):
            check_output(link, path)
    assert path.read_text() == "earlier\nlater\n"


@requires_posix
def test_named_pipe_is_written_directly(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_arrays(pipe, "model", [1])
        assert read_arrays(reader, "model").decode_tree() == [1]
    assert pipe.is_fifo()


def test_check_output_names_output_that_is_a_directory(tmp_path):
    with pytest.raises(ValueError, match="Cannot write") as error:
        check_output(tmp_path)
    assert str(error.value).startswith(f"Cannot write {tmp_path}: ")


def test_check_output_names_output_on_read_only_file_system(tmp_path, monkeypatch):
    def raise_read_only_error(dir):
        raise OSError(errno.EROFS, "Read-only file system", os.path.join(dir, "temporary"))

    monkeypatch.setattr(atomic.tempfile, "TemporaryFile", raise_read_only_error)
    with pytest.raises(OSError, match="Cannot write") as error:
        check_output(tmp_path / "model")
    assert str(error.value) == f"Cannot write {tmp_path / 'model'}: Read-only file system."


@requires_posix
def test_check_output_names_closed_descriptor(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        output = Path(f"/dev/fd/{file.fileno()}")
    with pytest.raises(OSError, match=f"^Cannot write {output}: "):
        check_output(output)
