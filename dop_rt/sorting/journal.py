"""The write-ahead journal of an output directory: each file is recorded before it is created, so a kill loses none.

The journal says which files sorting created. Whether one of them can be deleted is decided on the disk.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.excluded_directories import SORT_JOURNAL_NAME
from dop_rt.data.locations import is_missing
from dop_rt.data.sort_history import register_output_directory
from dop_rt.data.sort_records import (
    AppliedCorrection,
    EntryRemoval,
    JournalEntry,
    JournalHeader,
    JournalRecord,
    parse_journal,
    serialize_record,
)
from dop_rt.errors import DopError
from dop_rt.utils.locks import lock_file

_HEADER = JournalHeader(format=2)


def compute_signature(path: str) -> str:
    """Return the size and modification time of a file, which a copy or a move preserves. Journals store this format."""
    status = os.stat(path)
    return f"{status.st_size}-{status.st_mtime_ns}"


class Journal:
    """The files that sorting has created in an output directory, and the corrections that it has applied.

    Args:
        output_directory: The absolute path of the output directory, with links resolved.
        data: The existing content of the journal file.
        file: The journal file, open for appending, or None in a dry run.

    Attributes:
        reserved_paths: The paths of this run's images, which no other image may use as its source or destination.
        corrections: The latest applied correction for each content id.
        label_directories: The name of every label directory that has been used.
    """

    def __init__(self, output_directory: str, data: bytes, file: BinaryIO | None) -> None:
        self.output_directory = output_directory
        self.reserved_paths: set[str] = set()
        self.corrections: dict[str, AppliedCorrection] = {}
        self.label_directories: set[str] = set()
        self._file = file
        self._has_header = False
        self._directory_paths: dict[str, str] = {}
        self._directory_paths_by_inode: dict[tuple[int, int], str] = {}
        self._entries: dict[tuple[str, str], JournalEntry] = {}  # the current ones, oldest first
        self._entries_by_destination = defaultdict[str, list[JournalEntry]](list)  # also the cancelled ones
        for record in parse_journal(data, output_directory):
            self._apply_record(record)
        # These index only the entries of earlier runs.
        self._entries_by_source = defaultdict[str, list[JournalEntry]](list)
        self._entries_by_content = defaultdict[str, list[JournalEntry]](list)
        self._entries_by_group = defaultdict[str, list[JournalEntry]](list)
        for entry in self._entries.values():
            self._entries_by_source[entry.source].append(entry)
            self._entries_by_content[entry.content_id].append(entry)
            if entry.group_id:
                self._entries_by_group[entry.group_id].append(entry)
        if data and not self._has_header:
            self._migrate_format_1()

    def get_directory(self, label_directory: str) -> str:
        """Return the real path of a label directory. Names for one directory, by a link or by case, get one path."""
        if label_directory not in self._directory_paths:
            path = os.path.realpath(os.path.join(self.output_directory, label_directory))
            with suppress(OSError):
                if (status := os.stat(path)).st_ino:
                    path = self._directory_paths_by_inode.setdefault((status.st_dev, status.st_ino), path)
            self._directory_paths[label_directory] = path
        return self._directory_paths[label_directory]

    def get_destination(self, entry: JournalEntry) -> str:
        """Return the absolute path of the file that `entry` records, with links resolved in its directory."""
        return os.path.join(self.get_directory(entry.label_directory), entry.file_name)

    def find_by_destination(self, path: str, include_cancelled: bool = False) -> list[JournalEntry]:
        """Return the entries for the file at `path`, oldest first. Merged label directories can give it several."""
        entries = self._entries_by_destination.get(path, [])
        return entries if include_cancelled else self._select_current(entries)

    def find_by_source(self, source: str) -> list[JournalEntry]:
        """Return the current entries of earlier runs for the file at `source`, oldest first."""
        return self._select_current(self._entries_by_source.get(source, ()))

    def find_by_content(self, content_id: str) -> list[JournalEntry]:
        """Return the current entries of earlier runs with `content_id`, oldest first."""
        return self._select_current(self._entries_by_content.get(content_id, ()))

    def find_by_group(self, group_id: str) -> list[JournalEntry]:
        """Return the current entries of earlier runs with `group_id`, oldest first."""
        return self._select_current(self._entries_by_group.get(group_id, ()))

    def pop_orphans(self, content_id: str) -> list[JournalEntry]:
        """Claim the entries of one image with `content_id` whose source has since been renamed or deleted."""
        candidates = self._entries_by_content.get(content_id, [])
        while candidates:
            candidate = candidates.pop()
            source = candidate.source
            if candidate.mode in ("copy", "link") and source not in self.reserved_paths and is_missing(source):
                self.reserved_paths.add(source)
                return [entry for entry in self.find_by_source(source) if entry.content_id == content_id]
        return []

    def is_unmodified(self, entry: JournalEntry, verify_content: bool = False) -> bool:
        """Return whether the destination of `entry` is still the file that was recorded.

        A matching size and modification time suffice, unless `verify_content` is True.
        """
        path = self.get_destination(entry)
        with suppress(OSError):
            if os.path.islink(path) or entry.mode == "link":
                # Windows returns the target with the extended-length prefix.
                return entry.mode == "link" and os.readlink(path).removeprefix("\\\\?\\") == entry.signature
            if not verify_content and compute_signature(path) == entry.signature:
                return True
            return try_compute_content_id(path) == entry.content_id
        return False

    def append(self, record: JournalRecord) -> None:
        """Store `record`. An entry supersedes any earlier entry for the same destination."""
        for new_record in [record] if self._has_header else [_HEADER, record]:
            self._apply_record(new_record)
            remaining = serialize_record(new_record, self.output_directory)
            while self._file and remaining:
                remaining = remaining[self._file.write(remaining) :]

    def cancel(self, entry: JournalEntry) -> None:
        """Record that the destination of `entry` no longer belongs to sorting, unless `entry` is superseded."""
        if self._select_current([entry]):
            self.append(EntryRemoval(entry.label_directory, entry.file_name))

    def _select_current(self, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
        return [entry for entry in entries if self._entries.get((entry.label_directory, entry.file_name)) is entry]

    def _apply_record(self, record: JournalRecord) -> None:
        if isinstance(record, JournalHeader):
            self._has_header = True
        elif isinstance(record, AppliedCorrection):
            self.corrections[record.content_id] = record
        else:
            self._entries.pop((record.label_directory, record.file_name), None)
            if isinstance(record, JournalEntry):
                self._entries[record.label_directory, record.file_name] = record
                self._entries_by_destination[self.get_destination(record)].append(record)
                self.label_directories.add(record.label_directory)

    def _migrate_format_1(self) -> None:
        """Cancel the entries that format 1 kept after it had deleted their files.

        Such an entry is followed by another for the same image. A file at its destination is the user's if it is newer
        than the journal.
        """
        last_sort_ns = os.stat(os.path.join(self.output_directory, SORT_JOURNAL_NAME)).st_mtime_ns
        for entries in self._entries_by_source.values():
            latest_by_content = {entry.content_id: entry for entry in entries}
            for entry in entries:
                path, latest = self.get_destination(entry), latest_by_content[entry.content_id]
                if entry is latest or not self.is_unmodified(latest):
                    continue
                if not os.path.lexists(path) or os.lstat(path).st_ctime_ns > last_sort_ns:
                    self.cancel(entry)


@contextmanager
def open_journal(output_directory: Path, dry_run: bool) -> Iterator[Journal]:
    """Lock and load the journal of `output_directory`.

    Args:
        output_directory: It is created if necessary, and then removed again if nothing is recorded.
        dry_run: Only read the journal. Nothing is created, locked or written.

    Raises:
        DopError: Another run holds the lock.
    """
    journal_path = output_directory / SORT_JOURNAL_NAME
    real_directory = os.path.realpath(output_directory)
    if dry_run:
        yield Journal(real_directory, journal_path.read_bytes() if journal_path.exists() else b"", None)
        return
    is_new_directory = not output_directory.exists()
    output_directory.mkdir(parents=True, exist_ok=True)
    with journal_path.open("a+b", buffering=0) as file:
        if not lock_file(file, blocking=False):
            raise DopError(f"another run is sorting into {output_directory}; wait for it to finish")
        register_output_directory(real_directory)
        file.seek(0)
        try:
            yield Journal(real_directory, file.read(), file)
        finally:
            with suppress(OSError):
                if not file.tell():
                    journal_path.unlink()  # an empty journal would hide the directory from scans
                    if is_new_directory:
                        output_directory.rmdir()
