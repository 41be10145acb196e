"""The records of a sort journal, which is JSON Lines. Format 1 has only `JournalEntry` records, and no header."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from dop_rt.data.locations import is_url

TransferMode = Literal["copy", "link", "move"]


class JournalEntry(NamedTuple):
    """One sorted file. It is stored as a JSON array, so the field order must not change."""

    label_directory: str  # a name inside the output directory
    file_name: str
    source: str  # absolute; stored relative to the output directory, so that both can be moved or copied together
    content_id: str
    mode: TransferMode | Literal["adopted"]  # "adopted": the user's identical file made a move unnecessary
    signature: str  # the target of a link, or else the file's size and modification time
    group_id: str = ""  # if the file has companions, the content id of their main image; omitted if empty

    @property
    def is_moved(self) -> bool:
        """Whether the file replaced its source."""
        return self.mode in ("move", "adopted")


# The other records are stored as JSON objects, so their field names must not change.


class JournalHeader(NamedTuple):
    """Precedes the first record of a format."""

    format: int


class EntryRemoval(NamedTuple):
    """Cancels the entry for a destination. Any file that appears there later is the user's."""

    label_directory: str
    file_name: str


class AppliedCorrection(NamedTuple):
    """A correction that a sort applied."""

    source: str  # the path that the correction named; stored like `JournalEntry.source`
    content_id: str
    labels: tuple[str, ...]  # empty for "none of these"
    row_labels: tuple[str, ...]  # the labels in the results file at that time
    is_results_edit: bool  # it came from the results file, and not from a corrections file


JournalRecord = JournalEntry | JournalHeader | EntryRemoval | AppliedCorrection


def parse_journal(data: bytes, output_directory: str) -> Iterator[JournalRecord]:
    """Yield the records in `data`, oldest first. `output_directory` is absolute, with links resolved."""
    for line in data.splitlines():
        with suppress(ValueError, TypeError, KeyError):  # truncated by a kill, so it never took effect
            record = _make_record(json.loads(line))
            if isinstance(record, JournalEntry | AppliedCorrection) and not is_url(record.source):
                record = record._replace(source=os.path.normpath(os.path.join(output_directory, record.source)))
            yield record


def serialize_record(record: JournalRecord, output_directory: str) -> bytes:
    """Return the bytes to append to a journal. The leading newline terminates a truncated record."""
    if isinstance(record, JournalEntry | AppliedCorrection) and not is_url(record.source):
        with suppress(ValueError):  # Windows has no relative path between drives
            record = record._replace(source=os.path.relpath(record.source, output_directory))
    if isinstance(record, JournalEntry):
        return b"\n" + json.dumps(record if record.group_id else record[:-1]).encode()
    return b"\n" + json.dumps(record._asdict()).encode()


def _make_record(fields: Any) -> JournalRecord:
    if isinstance(fields, list):
        return JournalEntry(*fields)
    if "labels" in fields:
        return AppliedCorrection(**fields | {name: tuple(fields[name]) for name in ("labels", "row_labels")})
    return JournalHeader(**fields) if "format" in fields else EntryRemoval(**fields)
