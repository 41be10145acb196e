"""Track which of a results file's existing rows are still valid when a run resumes."""

from array import array
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NoReturn

from dop_rt.errors import UsageError
from dop_rt.results.fingerprints import get_content_key, strip_device
from dop_rt.results.formats import Row
from dop_rt.results.metadata import get_base_run_id
from dop_rt.results.migration import check_version_is_resumable
from dop_rt.results.reader import ResultsReader
from dop_rt.results.records import Record, RecordParser
from dop_rt.results.shard_progress import ShardProgress
from dop_rt.results.user_edits import Edit, extract_edit

NOT_RESUMABLE = "it is not a results file that can be resumed"


class RowStatus(IntEnum):
    UNSEEN = 0  # this run has not reached the row's image
    KEPT = 1
    DROPPED = 2  # the row is removed from the file when the run ends


class ResumeIndex:
    """The existing rows of a results file, by row index. To bound memory it stores hashes, not the rows.

    Args:
        needs_embeddings: Whether a row without an embedding is out of date.

    Attributes:
        has_moved_images: Whether any row's recorded path differs from the current location of its image.
        edits: The user's edits of the rows.
        shard_progress: The rows of members that are up to date if their shard is unchanged.
    """

    def __init__(self, needs_embeddings: bool = False) -> None:
        self._needs_embeddings = needs_embeddings
        self.has_moved_images = False
        self.edits: list[Edit] = []
        self.shard_progress = ShardProgress()
        self._row_index_by_path_hash: dict[int, int] = {}
        self._line_numbers = array("q")  # each row's first line, and then the line after the last row
        self._stamp_hashes = array("q")  # 0 for a row with another run id, so that it is reclassified
        self._content_hashes = array("q")  # of `get_content_key`
        self._statuses = bytearray()
        self._new_row_hashes = array("q")  # of the content key and the stamp of each row that this run writes

    def __len__(self) -> int:
        return len(self._statuses)

    def load(self, reader: ResultsReader, parser: RecordParser, run_id: str) -> None:
        """Index every record of `parser`, which `reader` opened.

        Raises:
            UsageError: A row is incompatible with `run_id`. The message is the cause.
        """
        base_run_id = get_base_run_id(run_id)
        has_predictions = False
        for line_number, record in parser:
            error, row_run_id = record.get("error") and parser.get_text(record, "error"), record.get("run")
            if not error:
                if row_run_id != run_id and get_base_run_id(row_run_id) != base_run_id:
                    _raise_run_mismatch(record)
                has_predictions = True
            file = reader.resolve_record_file(parser, record)
            if file != parser.get_path(record, "file" if record.get("file") else "path"):
                self.has_moved_images = True

            row_index = len(self._statuses)
            canonical_path = reader.path_resolver.canonicalize(file)
            path_hash = hash(canonical_path)
            replaced_index = self._row_index_by_path_hash.get(path_hash)
            if replaced_index is not None:  # a killed run left it beside its replacement
                self._statuses[replaced_index] = RowStatus.DROPPED
            self._row_index_by_path_hash[path_hash] = row_index
            self._line_numbers.append(line_number)
            stamp = str(record.get("stamp") or "")
            is_current = row_run_id == run_id and (not self._needs_embeddings or parser.has_embedding(record))
            self._stamp_hashes.append(hash(strip_device(stamp)) if is_current else 0)
            if stamp.startswith("m") and (is_current or error):
                self.shard_progress.add_row(row_index, canonical_path, stamp, bool(error))
            self._content_hashes.append(hash(get_content_key(file, record.get("content"), error)))
            self._statuses.append(RowStatus.UNSEEN)
            if edit := extract_edit(parser, line_number, record, canonical_path):
                edit.row_index = row_index
                self.edits.append(edit)
        if self.edits and not (has_predictions or parser.is_csv):  # any JSON log can have `path` and `error`
            raise UsageError(NOT_RESUMABLE)
        self._line_numbers.append(parser.line_count if parser.truncated_line else parser.line_count + 1)

    def find_row(self, canonical_path: str) -> int | None:
        """Return the index of the latest row of the image at `canonical_path`, or None if it has no row."""
        return self._row_index_by_path_hash.get(hash(canonical_path))

    def is_up_to_date(self, row_index: int, stamp: str) -> bool:
        """Return whether the row has this run's id, and the size and timestamps in `stamp`."""
        return bool(stamp) and self._stamp_hashes[row_index] == hash(strip_device(stamp))

    def has_same_content(self, row_index: int, new_row: Row, file: str) -> bool:
        """Return whether the row has the same `content`, or the same `error`, as `new_row`, whose image is `file`."""
        return self._content_hashes[row_index] == _hash_content(new_row, file)

    def set_status(self, row_index: int, status: RowStatus) -> None:
        self._statuses[row_index] = status

    def is_dropped(self, row_index: int) -> bool:
        return self._statuses[row_index] == RowStatus.DROPPED

    def add_new_row(self, row: Row, file: str) -> None:
        """Record the image of a row that this run writes, because an existing row may have its previous path."""
        self._new_row_hashes.extend((_hash_content(row, file), hash(strip_device(row.get("stamp", "")))))

    def has_unseen_rows(self) -> bool:
        return RowStatus.UNSEEN in self._statuses

    def iter_unseen_rows(self, reader: ResultsReader) -> Iterator[tuple[int, str, str]]:
        """Yield the index, the absolute image path and the stamp of each row that this run has not reached."""
        parser = reader.open_parser()
        for row_index, (_, record) in zip(range(len(self)), parser, strict=False):  # new rows follow the indexed ones
            if self._statuses[row_index] == RowStatus.UNSEEN:
                yield row_index, reader.resolve_record_file(parser, record), record.get("stamp") or ""

    def make_seen_predicates(self) -> tuple[Callable[[int], bool], Callable[[str], bool]]:
        """Return functions that tell whether this run has seen the content of a row, by its index, and a stamp."""
        seen_hashes = set(self._new_row_hashes)
        for row_index, status in enumerate(self._statuses):
            if status == RowStatus.KEPT:
                seen_hashes.update((self._content_hashes[row_index], self._stamp_hashes[row_index]))
        return (
            lambda row_index: self._content_hashes[row_index] in seen_hashes,
            lambda stamp: bool(stamp) and hash(strip_device(stamp)) in seen_hashes,
        )

    def iter_dropped_line_numbers(self) -> Iterator[int]:
        """Yield the line numbers of the dropped rows in ascending order."""
        for row_index, status in enumerate(self._statuses):
            if status == RowStatus.DROPPED:
                yield from range(self._line_numbers[row_index], self._line_numbers[row_index + 1])


def _raise_run_mismatch(record: Record) -> NoReturn:
    """Raise a `UsageError` that explains why `record` does not have this run's id."""
    if not record.get("run"):
        raise UsageError(NOT_RESUMABLE)
    check_version_is_resumable(record)
    raise UsageError("it was written with other labels, settings or weights")


def _hash_content(row: Row, file: str) -> int:
    return hash(get_content_key(file, row.get("content"), row.get("error")))
