import errno
import os

import pytest


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch, empty_cache):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def run_sort(run_cli):
    def run_sort(*options, output_directory="s", expected_exit_code=0):
        result = run_cli("sort", "r.csv", "--into", output_directory, *options)
        assert result.exit_code == expected_exit_code, result.output
        return result

    return run_sort


@pytest.fixture
def cross_device_rename(monkeypatch):
    """Make `os.rename` fail as if each directory were on a different device."""

    def rename_within_directory(source, destination, real_rename=os.rename):
        if os.path.dirname(source) != os.path.dirname(destination):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real_rename(source, destination)

    monkeypatch.setattr(os, "rename", rename_within_directory)
