"""A refused write or lock is a one-line error that loses nothing."""

import errno
import os

import pytest
from filelock import Timeout
from sweep_helpers import build_tiny_arguments, run_command, run_sweep

from tta_bench import InputError
from tta_bench.core.files import WriteError, hold_lock, write_files_atomically
from tta_bench.execution.worker import Worker


def create_failing_call(error_number):
    def raise_error(*args, **kwargs):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.mark.parametrize(
    ("target", "error_number"),
    [("fcntl.flock", errno.ENOLCK), ("os.mkdir", errno.EROFS), ("os.mkdir", errno.EACCES), ("os.fsync", errno.ENOSPC)],
)
def test_a_refused_write_is_one_line_through_the_api_and_the_command(data, tmp_path, monkeypatch, target, error_number):
    run_sweep(data, tmp_path / "trained", methods="source")
    monkeypatch.setattr(target, create_failing_call(error_number))
    with pytest.raises(InputError, match=f"Cannot write to .*{tmp_path}/out.*{os.strerror(error_number)}"):
        run_sweep(data, tmp_path / "out")
    result = run_command(*build_tiny_arguments(data, tmp_path / "out"), "--workers", 0, "--methods", "source")
    assert result.exit_code == 2 and "Traceback" not in result.output
    assert os.strerror(error_number) in result.stderr.splitlines()[-1]


def test_a_full_disk_in_a_worker_is_a_write_error():
    with pytest.raises(WriteError, match="No space left"):
        Worker(isolated=False).call(create_failing_call(errno.ENOSPC), print)


def test_a_failed_write_replaces_no_file(tmp_path):
    (tmp_path / "first").write_text("old")
    with pytest.raises(WriteError, match="first/second"):
        write_files_atomically({tmp_path / "first": "new", tmp_path / "first" / "second": "new"})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_lock_is_exclusive_until_it_is_released(tmp_path):
    for _ in range(2):
        with hold_lock(tmp_path / "lock", timeout=0), pytest.raises(Timeout), hold_lock(tmp_path / "lock", timeout=0):
            pass
