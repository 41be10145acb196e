"""File hashing, change detection and atomic writes."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Self

_NS_PER_SECOND = 10**9
_FINE_TIMESTAMP_NS, _COARSE_TIMESTAMP_NS = _NS_PER_SECOND // 20, 2 * _NS_PER_SECOND


def hash_file(file: str | os.PathLike[str] | IO[bytes]) -> bytes:
    """Return the SHA-256 digest of the file at a path, or of a binary stream that is positioned at its start."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb", buffering=0) as stream:
            return hash_file(stream)
    return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


class StatKey(NamedTuple):
    """The file metadata that detects a change without reading the content."""

    size: int
    mtime_ns: int
    ctime_ns: int
    device: int
    inode: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino)

    def to_cache_key(self, absolute_path: str) -> bytes | None:
        """Return a 16-byte key for this version of the file at `absolute_path`.

        Returns None if the file changed within the file system's timestamp resolution, because a second write could
        then leave both timestamps unchanged. The device number is omitted because it can change at each mount.
        """
        resolution = _FINE_TIMESTAMP_NS if self.mtime_ns % _NS_PER_SECOND else _COARSE_TIMESTAMP_NS
        now = time.time_ns()
        if min(abs(now - self.mtime_ns), abs(now - self.ctime_ns)) < resolution:
            return None
        text = f"{absolute_path} {self.inode} {self.size} {self.mtime_ns} {self.ctime_ns}"
        return hashlib.blake2b(os.fsencode(text), digest_size=16).digest()


@contextmanager
def write_atomically(path: Path, temporary_name: str | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    Args:
        path: The destination. Its parent directories are created.
        temporary_name: The temporary file's name, beside `path`. A caller that holds a lock passes a fixed name, so
            that it can delete the file that a killed process left. The default is unique.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(temporary_name or f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_staging_paths(path: Path) -> list[Path]:
    return [path.with_name(f".{path.name}.dop-rt-{role}") for role in ("partial", "previous")]


def recover_directory(path: Path) -> None:
    """Roll back or clean up an interrupted `write_directory_atomically`. The caller holds `lock_path(path)`."""
    partial, previous = _get_staging_paths(path)
    if previous.exists() and not path.exists():
        previous.rename(path)
    for directory in (partial, previous):
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` if the block succeeds. The caller holds `lock_path(path)`."""
    partial, previous = _get_staging_paths(path)
    recover_directory(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            path.rename(previous)
        partial.rename(path)
    finally:
        recover_directory(path)
