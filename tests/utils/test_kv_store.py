import random
import sqlite3
import subprocess
import sys
import time

import pytest

from dop_rt.utils import kv_store, mounts
from dop_rt.utils.kv_store import KeyValueStore
from tests.helpers import wait_until

WRITER_SCRIPT = """
import pathlib, sys
from dop_rt.utils.kv_store import KeyValueStore
store = KeyValueStore(pathlib.Path(sys.argv[1]), 10**7)
for version in range(10**5):
    store.put({bytes([key]): bytes([version % 256]) * 3000 for key in range(200)})
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def make_entries(numbers):
    return {number.to_bytes(4): random.Random(number).randbytes(3000) for number in numbers}


@pytest.mark.parametrize("seed", range(40))
def test_corruption_never_returns_wrong_value(path, seed):
    entries, rng = make_entries(range(50)), random.Random(seed)
    store = KeyValueStore(path, 10**9)
    store.put(entries)
    store._connection.close()
    data = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 30, 3000])):
        data[rng.randrange(rng.choice([100, 50_000, len(data)]))] = rng.randrange(256)
    path.write_bytes(data[: rng.choice([len(data), len(data) // 2])])
    store = KeyValueStore(path, 10**9)
    assert store.get(list(entries)).items() <= entries.items()
    store.put(entries)
    assert store.get(list(entries)).items() <= entries.items()


def test_bulk_put_replaces_existing_values(path):
    store, entries = KeyValueStore(path, 10**9), make_entries(range(2000))
    store.put(dict.fromkeys(make_entries(range(0, 2000, 3)), b"old"))
    store.put(entries)
    assert store.get(list(entries)) == entries


def test_non_database_file_is_recreated(path):
    path.write_bytes(b"junk" * 5000)
    store = KeyValueStore(path, 10**9)
    assert store.get([b"a"]) == {}
    store.put({b"a": b"b"})
    assert store.get([b"a"]) == {b"a": b"b"}


@pytest.mark.parametrize("statement", ["BEGIN EXCLUSIVE", "PRAGMA query_only = 1", "PRAGMA max_page_count = 1"])
def test_locked_read_only_or_full_store_still_reads(path, monkeypatch, caplog, statement):
    monkeypatch.setattr(kv_store, "_BUSY_TIMEOUT_SECONDS", 0.01)
    store = KeyValueStore(path, 10**9)
    store.put(make_entries([0]))
    other_connection = sqlite3.connect(path)
    (other_connection if "BEGIN" in statement else store._connection).execute(statement)
    store.put(make_entries(range(1, 99)))
    assert store.get(list(make_entries(range(99)))) == make_entries([0])
    assert "without storing" in caplog.text


def test_kill_during_write_loses_only_last_transaction(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, path])
    try:
        wait_until(lambda: path.exists() and path.stat().st_size > 10**5)
    finally:
        writer.kill()
        writer.wait()
    entries = KeyValueStore(path, 10**7).get([bytes([key]) for key in range(200)])
    assert (len(entries), len(set(entries.values()))) == (200, 1)


def test_least_recently_used_entries_are_evicted(path, monkeypatch):
    store = KeyValueStore(path, 500_000)
    for number in range(400):
        monkeypatch.setattr(time, "time", lambda now=100_000 * number: now)
        store.put(make_entries([number]))
        store.get(list(make_entries([0])))
    remaining = [int.from_bytes(key) for key in sorted(store.get(list(make_entries(range(400)))))]
    assert remaining == [0, *range(remaining[1], 400)]
    assert 100 < len(remaining) < 500_000 / 3000


def test_store_waits_for_other_connection_that_creates_it(path, monkeypatch):
    other_connection = sqlite3.connect(path)
    other_connection.execute("BEGIN IMMEDIATE")
    monkeypatch.setattr(time, "sleep", lambda _: other_connection.rollback())
    store = KeyValueStore(path, 10**9)
    store.put({b"a": b"b"})
    assert store.get([b"a"]) == {b"a": b"b"}


@pytest.mark.parametrize(("file_system_type", "uses_wal"), [("xfs", True), ("nfs4", False), ("lustre", False)])
def test_wal_is_used_only_on_local_file_system(path, tmp_path, monkeypatch, file_system_type, uses_wal):
    previous_store = KeyValueStore(path, 10**9)
    previous_store.put(make_entries([0]))
    previous_store._connection.close()
    mountinfo_path = tmp_path / "mountinfo"
    mountinfo_path.write_text(f"1 0 8:1 / / rw - ext4 sda rw\n2 1 0:9 / {tmp_path} rw - {file_system_type} volume rw\n")
    monkeypatch.setattr(mounts, "_MOUNTINFO_PATH", mountinfo_path)
    store = KeyValueStore(path, 10**9)
    store.put(make_entries([1]))
    assert KeyValueStore(path, 10**9).get(list(make_entries([0, 1]))) == make_entries([0, 1])
    assert path.with_name("store-shm").exists() == uses_wal
