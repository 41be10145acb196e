"""Locks on a file system that has no `flock`."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from dop_rt.utils import locks
from dop_rt.utils.locks import lock_file, lock_path
from tests.helpers import count_lines

KILLED_HOLDER_SCRIPT = """
import errno, fcntl, os, socket, sys
from dop_rt.utils import locks
def flock(*_):
    raise OSError(errno.ENOSYS, "not implemented")
fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = flock, lambda: "other-node", 0.5
file = open(sys.argv[1], "ab")
os._exit(0 if locks.lock_file(file, blocking=False) else 1)
"""


@pytest.fixture
def disable_flock(monkeypatch):
    def disable_flock(error_number=errno.ENOSYS):
        def raise_error(*_, **__):
            raise OSError(error_number, os.strerror(error_number))

        monkeypatch.setattr(filelock, "lock_descriptor", raise_error)
        monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)

    return disable_flock


def try_lock(path):
    with path.open("ab") as file:
        return lock_file(file, blocking=False)


def test_lease_excludes_second_holder_and_leaves_no_file(tmp_path, disable_flock):
    disable_flock()
    path = tmp_path / "results"
    with path.open("ab") as file:
        assert lock_file(file, blocking=False)
        assert not try_lock(path)
    assert try_lock(path)
    assert list(tmp_path.iterdir()) == [path]


def test_lease_of_killed_process_on_other_host_expires(tmp_path, disable_flock):
    disable_flock()
    subprocess.run([sys.executable, "-c", KILLED_HOLDER_SCRIPT, tmp_path / "results"], check=True)
    assert "other-node" in (tmp_path / "results.lock").read_text()
    assert try_lock(tmp_path / "results")


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_path_serializes_holders(tmp_path, empty_cache, disable_flock, error_number):
    disable_flock(error_number)
    events = []

    def hold_lock(_):
        with lock_path(tmp_path / "artifact"):
            events.append("enter")
            time.sleep(0.02)
            events.append("exit")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold_lock, range(3)))
    assert events == ["enter", "exit"] * 3


def test_other_lock_error_is_raised(tmp_path, disable_flock):
    disable_flock(errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        try_lock(tmp_path / "results")


def test_classify_and_sort_run_without_flock(run_cli, cli_options, image_directory, tmp_path, disable_flock):
    disable_flock()
    results_path = tmp_path / "results.jsonl"
    classify_command = ["classify", image_directory, *cli_options, "--method=clip", "-o", results_path]
    for command in (classify_command, classify_command, ["sort", results_path, "--into", tmp_path / "sorted"]):
        result = run_cli(*command)
        assert result.exit_code == 0, result.output
    assert count_lines(results_path) == len(list((tmp_path / "sorted").rglob("*.png"))) == 12
    assert not list(tmp_path.rglob("*.lock"))
