import pytest

from dop_rt.data.shards.storage import StoredFile


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trusted_timestamps(monkeypatch):
    """Let the caches rely on the version of a file that was written a moment ago."""
    monkeypatch.setattr("dop_rt.utils.files._FINE_TIMESTAMP_NS", 0)


@pytest.fixture
def opened_shards(monkeypatch):
    """A list that gains a shard's name each time that it is opened or read."""
    names = []
    for method_name in ("open", "read_range"):

        def record_access(file, *arguments, method=getattr(StoredFile, method_name), **options):  # noqa: B008
            names.append(file.location.rpartition("/")[2])
            return method(file, *arguments, **options)

        monkeypatch.setattr(StoredFile, method_name, record_access)
    return names


@pytest.fixture
def classify(run_cli, cli_options):
    return lambda *arguments, **options: run_cli("classify", *arguments, *cli_options, **options)
