"""A size-bounded key-value store in SQLite. Whatever happens to the file, a value is either correct or absent."""

import math
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

from dop_rt.errors import UsageError, format_error
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.logging import logger
from dop_rt.utils.mounts import is_on_local_file_system

# Keys are random and values are large, so values are appended to their own table and a read updates only a key's row.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = {journal_mode};
PRAGMA synchronous = NORMAL;
PRAGMA recursive_triggers = ON;
PRAGMA cache_size = -16000;
CREATE TABLE IF NOT EXISTS keys (key BLOB PRIMARY KEY, row INTEGER, used INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS blobs (row INTEGER PRIMARY KEY, value BLOB);
CREATE TRIGGER IF NOT EXISTS freed AFTER DELETE ON keys BEGIN DELETE FROM blobs WHERE row = old.row; END;
"""
_SELECT_SIZE = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_EVICT_OLDEST = (
    "DELETE FROM keys WHERE key IN (SELECT key FROM keys ORDER BY used, row LIMIT (SELECT count(*) / 10 + 1 FROM keys))"
)
_MAX_KEYS_PER_STATEMENT = 900
_ACCESS_TIME_RESOLUTION_SECONDS = 86_400  # updating an entry takes longer than reading it
_BUSY_TIMEOUT_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 0.01
_BACKOFF_SECONDS = 30  # no writes for this long after a failure


def get_store_size_limit() -> int:
    """Return the embedding store's size limit in bytes, from `DOP_RT_STORE_GB`.

    Raises:
        UsageError: The variable is not a non-negative number.
    """
    gigabytes = os.environ.get("DOP_RT_STORE_GB") or "4"
    with suppress(ValueError, OverflowError):
        if (max_bytes := int(float(gigabytes) * 1e9)) >= 0:
            return max_bytes
    raise UsageError(f"DOP_RT_STORE_GB must be a number of gigabytes, not {gigabytes!r}")


def _compute_checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)


def _initialize_database(connection: sqlite3.Connection, journal_mode: str) -> None:
    """Set `journal_mode` and create the tables. SQLite does not apply its busy timeout to a change of journal mode."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.executescript(_SCHEMA.format(journal_mode=journal_mode))
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_INTERVAL_SECONDS)


class KeyValueStore:
    """A least-recently-used cache that threads and processes may share. Storage errors are logged, never raised.

    Args:
        path: The database file, or None for a store in memory.
        max_bytes: The size above which entries are evicted.
    """

    def __init__(self, path: Path | None, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._last_failure_time = -math.inf

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the entries of those `keys` that are present and intact."""
        entries: dict[bytes, bytes] = {}
        access_updates: list[tuple[int, bytes]] = []
        now = int(time.time())

        def read_entries(connection: sqlite3.Connection) -> None:
            for chunk in batched(keys, _MAX_KEYS_PER_STATEMENT):
                placeholders = "?," * len(chunk)
                query = f"SELECT key, used, value FROM keys JOIN blobs USING (row) WHERE key IN ({placeholders}NULL)"
                for key, access_time, blob in connection.execute(query, chunk).fetchall():
                    value = blob[:-4]
                    if blob[-4:] == _compute_checksum(key, value):
                        entries[key] = value
                        if abs(now - access_time) > _ACCESS_TIME_RESOLUTION_SECONDS:
                            access_updates.append((now, key))

        if keys:
            self._run_transaction(read_entries, is_write=False)
        if access_updates:
            update = "UPDATE keys SET used = ? WHERE key = ?"
            self._run_transaction(lambda connection: connection.executemany(update, access_updates))
        return entries

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        """Insert or replace `entries`, then evict down to the size limit."""

        def write_entries(connection: sqlite3.Connection) -> None:
            now = int(time.time())
            # Each statement releases and reacquires the GIL, so rows are inserted in bulk.
            for chunk in batched(entries, _MAX_KEYS_PER_STATEMENT):
                blobs = [entries[key] + _compute_checksum(key, entries[key]) for key in chunk]
                cursor = connection.execute(f"INSERT INTO blobs (value) VALUES {','.join(['(?)'] * len(chunk))}", blobs)
                first_row = (cursor.lastrowid or 0) - len(chunk) + 1
                cells = [cell for row, key in enumerate(chunk, first_row) for cell in (key, row, now)]
                connection.execute(f"INSERT OR REPLACE INTO keys VALUES {','.join(['(?,?,?)'] * len(chunk))}", cells)
            while connection.execute(_SELECT_SIZE).fetchone()[0] > self._max_bytes:
                if not connection.execute(_EVICT_OLDEST).rowcount:
                    break

        if entries:
            self._run_transaction(write_entries)

    def _run_transaction(self, action: Callable[[sqlite3.Connection], object], is_write: bool = True) -> None:
        with self._lock:
            is_backing_off = time.monotonic() - self._last_failure_time < _BACKOFF_SECONDS
            if is_backing_off and (is_write or not self._connection):
                return
            try:
                with self._connect() as connection:
                    action(connection)
            except (sqlite3.Error, OSError, TypeError, MemoryError) as error:  # corruption can change a cell's type
                self._handle_error(error)

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not self._path.exists():  # closing any descriptor of an open database releases SQLite's locks
                    self._path.touch(0o600)
            connection = sqlite3.connect(
                self._path or ":memory:",
                timeout=_BUSY_TIMEOUT_SECONDS,
                isolation_level="IMMEDIATE",
                check_same_thread=False,
            )
            # WAL's index is in shared memory, which processes on different hosts do not share.
            is_local = not self._path or is_on_local_file_system(self._path)
            try:
                _initialize_database(connection, "WAL" if is_local else "TRUNCATE")
            except sqlite3.Error:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _handle_error(self, error: Exception) -> None:
        """Delete a corrupt database. After any other error, suspend writes."""
        error_name = getattr(error, "sqlite_errorname", "")
        if self._path and (error_name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or isinstance(error, TypeError)):
            logger.warning("%s is corrupt and will be recreated", self._path)
            with suppress(OSError, sqlite3.Error):
                connection, self._connection = self._connection, None
                if connection:
                    connection.close()
                for suffix in ("-wal", "-shm", "-journal", ""):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                return
        if self._last_failure_time < 0:
            logger.warning("continuing without storing in %s: %s", self._path, format_error(error))
        self._last_failure_time = time.monotonic()


def open_feature_store() -> KeyValueStore:
    """Return the store of image embeddings in the cache directory."""
    return KeyValueStore(get_cache_directory() / "features" / "store.sqlite", get_store_size_limit())
