"""Rename, copy or delete one file. No operation replaces a file or deletes the last copy of its content."""

import errno
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress

from dop_rt.data.content_id import compute_content_id, try_compute_content_id
from dop_rt.data.locations import is_local_file_path
from dop_rt.data.source_lookup import find_source
from dop_rt.errors import ImageError

TEMPORARY_NAME = ".dop-rt-partial"

_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


class SourceChangedError(ImageError):
    """An image's content differs from the content that was classified."""

    def __init__(self) -> None:
        super().__init__("it has changed since it was classified; classify it again")


def try_rename(source: str, destination: str) -> bool:
    """Rename `source` to `destination`, which must not exist. Return False if they are on different file systems."""
    if os.path.lexists(destination):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), destination)
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def copy_verified(source: str, destination: str, content_id: str) -> None:
    """Copy `source` to a temporary file, verify it against `content_id`, and rename it to `destination`.

    Raises:
        ImageError: The copy does not match `content_id`. It is a `SourceChangedError` if `source` does not either.
        FileExistsError: `destination` exists.
    """
    # Not `write_atomically`, which replaces an existing destination.
    temporary_path = _clear_temporary_path(destination)
    try:
        if is_local_file_path(source):
            shutil.copyfile(source, temporary_path)
        else:
            with find_source(source).open() as stream, open(temporary_path, "xb") as copy:
                shutil.copyfileobj(stream, copy)
        if compute_content_id(temporary_path) != content_id:
            if try_compute_content_id(source) != content_id:
                raise SourceChangedError
            raise ImageError("its copy failed checksum verification; check the disk")
        with suppress(OSError):  # some file systems do not store permissions
            shutil.copystat(source, temporary_path)
        if not try_rename(temporary_path, destination):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), destination)
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


def retarget_link(link_path: str, target: str) -> None:
    """Atomically make the symbolic link at `link_path` point to `target`."""
    temporary_path = _clear_temporary_path(link_path)
    os.symlink(target, temporary_path)
    os.replace(temporary_path, link_path)


def remove_duplicate(path: str, content_id: str, other_paths: Iterable[str]) -> None:
    """Delete `path`, after reading its content back from another real path and flushing that file to the disk.

    Sorting deletes content only through this function.

    Raises:
        SourceChangedError: `path` does not have `content_id`.
        ImageError: None of `other_paths` leads to a separate file with `content_id`.
    """
    for real_path in map(os.path.realpath, other_paths):
        if not is_same_directory_entry(real_path, path) and try_compute_content_id(real_path) == content_id:
            _flush_to_disk(real_path)
            if compute_content_id(path) != content_id:
                raise SourceChangedError
            os.unlink(path)
            return
    raise ImageError(f"{path} is kept, because no other file has its content; check the sorted files")


def is_same_directory_entry(first_path: str, second_path: str) -> bool:
    """Return whether deleting one path would delete the other, as through a linked directory, a mount or case."""
    with suppress(OSError):
        status = os.lstat(first_path)
        if not os.path.samestat(status, os.lstat(second_path)):
            return False
        # Hard links share an inode, but are separate entries.
        first_directory, first_name = os.path.split(first_path)
        second_directory, second_name = os.path.split(second_path)
        has_same_name = first_name.casefold() == second_name.casefold()
        return status.st_nlink <= 1 or (has_same_name and os.path.samefile(first_directory, second_directory))
    return False


def _clear_temporary_path(destination: str) -> str:
    temporary_path = os.path.join(os.path.dirname(destination), TEMPORARY_NAME)
    with suppress(FileNotFoundError):
        os.unlink(temporary_path)  # left by a killed run, and possibly read-only
    return temporary_path


def _flush_to_disk(path: str) -> None:
    """Make a file, its name and the name of its directory survive a power failure."""
    directory = os.path.dirname(path)
    for ancestor in (os.path.dirname(directory), directory):
        with suppress(OSError):  # Windows and some file systems cannot sync a directory
            _sync_path(ancestor, flush_drive_cache=False)
    _sync_path(path, flush_drive_cache=True)


def _sync_path(path: str, flush_drive_cache: bool) -> None:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and flush_drive_cache:  # its fsync leaves the data in the drive's cache
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in _UNSUPPORTED_ERRNOS:  # a network volume may offer only fsync
                    raise
    finally:
        os.close(descriptor)
