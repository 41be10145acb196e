"""Exclusive locks between processes.

The operating system releases the `flock` of a process that dies. On a file system without `flock`, the lock is a lease:
a marker file that its holder renews, and that another process may take over once the renewals stop.
"""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from dop_rt.utils.cache import compute_cache_key, get_cache_directory

# Lustre without the `flock` mount option, NFS without a lock manager, and some SMB and FUSE mounts.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_LEASE_SECONDS = 30.0


def _acquire_lease(file: IO[bytes], blocking: bool) -> bool:
    """Acquire a lease that closing `file` releases, as it would release an `flock`."""
    from filelock import SoftFileLease, Timeout

    lease = SoftFileLease(f"{file.name}.lock", lease_duration=_LEASE_SECONDS, thread_local=False)
    try:
        # Only a wait of over one lease duration distinguishes a live holder from a dead one on another host.
        lease.acquire(timeout=-1 if blocking else 1.5 * _LEASE_SECONDS)
    except Timeout:
        return False
    cleanup = ExitStack()
    cleanup.callback(lease.release)
    cleanup.callback(file.close)
    file.close = cleanup.close  # type: ignore[method-assign]
    return True


def lock_file(file: IO[bytes], blocking: bool) -> bool:
    """Lock `file` until it is closed. Return False if another process holds the lock and `blocking` is False."""
    from filelock import lock_descriptor  # deferred: most commands take no lock

    try:
        return lock_descriptor(file.fileno(), blocking=blocking)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    return _acquire_lease(file, blocking)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Block until no other process is building `path`. The lock file is in the cache, so `path` need not exist."""
    lock_directory = get_cache_directory() / "locks"
    lock_directory.mkdir(parents=True, exist_ok=True)
    with (lock_directory / compute_cache_key(str(path.resolve()))).open("ab") as file:
        lock_file(file, blocking=True)
        yield
