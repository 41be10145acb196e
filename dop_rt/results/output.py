"""The destination of a run's rows, which also decides which images need classifying when the run resumes."""

import os
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from dop_rt.data.content_id import compute_content_id
from dop_rt.data.locations import redact_url
from dop_rt.errors import DopError
from dop_rt.results.fingerprints import format_stamp
from dop_rt.results.formats import Row, RowFormat, TableFormat
from dop_rt.results.label_edits import format_checksum, set_user_labels
from dop_rt.results.metadata import RunMetadata
from dop_rt.results.overwrite_check import OverwriteGuard
from dop_rt.results.path_resolver import PathResolver
from dop_rt.results.reader import ResultsReader
from dop_rt.results.resume_index import ResumeIndex, RowStatus
from dop_rt.results.stale_rows import drop_stale_rows
from dop_rt.results.user_edits import EditIndex, InheritedEdits
from dop_rt.results.writer import ResultsWriter, lock_results, make_write_error
from dop_rt.results.writers import create_writer
from dop_rt.utils.cpu import get_cpu_count
from dop_rt.utils.files import StatKey
from dop_rt.utils.logging import logger

if TYPE_CHECKING:
    from dop_rt.data.shards.shard import Shard

_MIN_THREADED_HASH_BYTES = 2**18  # hashing a smaller file takes less time than handing it to a thread


@dataclass
class ResumeCounts:
    """How a run's images compare with the existing rows. All counts are 0 if the file is new."""

    new: int = 0  # had no row
    changed: int = 0  # the content or the error differs
    reclassified: int = 0  # the content is the same, but the stamp or the run id differs
    removed: int = 0  # the image was deleted, moved or skipped
    up_to_date: int = 0  # the row is kept and the image is not read
    failed: int = 0  # the error row of an unchanged member is kept
    edited_labels: int = 0  # the new row has the user's labels instead of the model's


class _PendingImage(NamedTuple):
    """An image that has been claimed and whose row has not been written."""

    file: str
    stamp: str  # taken before the image is read, so that the next run detects a change during the read
    size: int
    row_index: int | None  # of its existing row


def _stat_regular_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _is_unreachable(error_row: Row, file: str) -> bool:
    """Return whether the error may be that of an unmounted volume, a network or a shard, and not of the image."""
    return error_row["path"] != error_row.get("shard") and not os.path.isdir(os.path.dirname(file))


def _hash_if_unchanged(image: _PendingImage) -> str | None:
    """Return the content id of `image`, or None if it is unreadable or has changed since it was claimed."""
    with suppress(OSError):
        content_id = compute_content_id(image.file)
        if format_stamp(StatKey.from_stat(os.stat(image.file))) == image.stamp:
            return content_id
    return None


def _hash_images(images: list[_PendingImage]) -> dict[_PendingImage, str | None]:
    if sum(image.size for image in images) > _MIN_THREADED_HASH_BYTES * len(images):
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            return dict(zip(images, pool.map(_hash_if_unchanged, images), strict=True))
    return {image: _hash_if_unchanged(image) for image in images}


class ResultsOutput:
    """Call `claim_image` or `claim_shard` for each input, `write_rows` for the claimed ones, and then `finish`.

    Args:
        write_bytes: Writes formatted rows to the destination.
        row_format: The format of the rows.
        guard: Identifies the output file, so that it is not classified as an image.
        writer: The open results file, or None if the destination is a stream, which cannot be resumed.

    Attributes:
        resume_counts: Updated as images are claimed and written.
        is_terminal: Whether rows may appear on the terminal, where a progress bar must be cleared first.
    """

    def __init__(
        self,
        write_bytes: Callable[[bytes], None],
        row_format: RowFormat,
        guard: OverwriteGuard,
        writer: ResultsWriter | None = None,
    ) -> None:
        self.resume_counts = ResumeCounts()
        self.is_terminal = not writer and sys.stdout.isatty()
        self._write_bytes = write_bytes
        self._row_format = row_format
        self._guard = guard
        self._writer = writer
        self._resume_index = writer.resume_index if writer else ResumeIndex()
        self._is_resuming = bool(self._resume_index)
        self._unwritten_header = "" if writer else row_format.header
        self._sidecar_paths = writer.list_hidden_paths() if writer else ()
        self._edit_index = writer.edit_index if writer else EditIndex()
        self._canonicalize = PathResolver(Path()).canonicalize
        self._pending_images: dict[str, _PendingImage] = {}
        self._deferred_rows: list[tuple[Row, _PendingImage]] = []
        self._failed_paths: list[str] = []
        self._shard_files: dict[str, str] = {}  # the absolute path of each claimed shard, by its scanned path

    def needs_row(self, file: str) -> bool:
        """Return whether the image at the absolute path `file` lacks an up-to-date row, without claiming it."""
        row_index = self._resume_index.find_row(self._canonicalize(file))
        if row_index is None or not (status := _stat_regular_file(file)):
            return True
        return not self._resume_index.is_up_to_date(row_index, format_stamp(StatKey.from_stat(status)))

    def claim_image(self, path: str, file: str, stamp: str = "") -> bool:
        """Return whether an image must be classified. If so, its row must later be passed to `write_rows`.

        Args:
            path: The image's path as it was given or scanned, which is the row's `path`.
            file: The image's absolute path, or its URL.
            stamp: The stamp of an image at a URL.
        """
        status = None if stamp else _stat_regular_file(file)
        if self._guard.is_output(status) or file in self._sidecar_paths:  # a shell glob or `find` lists these too
            return False
        if status:
            stamp = format_stamp(StatKey.from_stat(status))
        elif not stamp:
            self._failed_paths.append(file)
        row_index = self._find_row(file)
        if row_index is not None and self._resume_index.is_up_to_date(row_index, stamp):
            self._resume_index.set_status(row_index, RowStatus.KEPT)
            self.resume_counts.up_to_date += 1
            return False
        self._pending_images[path] = _PendingImage(file, stamp, status.st_size if status else 0, row_index)
        return True

    def claim_shard(self, shard: "Shard", file: str) -> "Shard | None":
        """Return `shard` with its `done_indices`, or None if it need not be opened. `file` is its absolute path."""
        is_replaced_output = self._writer and self._canonicalize(file) == str(self._writer.path)  # it has a new inode
        if is_replaced_output or self._guard.is_output(_stat_regular_file(file)):
            return None
        self._shard_files[shard.path] = file
        rows = self._resume_index.shard_progress.get_rows(self._canonicalize(file), shard.version)
        done_indices = set()
        for image_index, row_index in zip(rows.image_indices, rows.row_indices, strict=True):
            if not self._resume_index.is_dropped(row_index):
                self._resume_index.set_status(row_index, RowStatus.KEPT)
                done_indices.add(image_index)
                if row_index in rows.error_row_indices:
                    self.resume_counts.failed += 1
                else:
                    self.resume_counts.up_to_date += 1
        return None if len(done_indices) == rows.image_count else replace(shard, done_indices=done_indices)

    def write_rows(self, rows: list[Row]) -> None:
        """Write the rows of claimed images, and drop the rows that they replace.

        If a row has no `content`, its file is read again to compute it.
        """
        images = [self._claim_member(row) if "shard" in row else self._pending_images.pop(row["path"]) for row in rows]
        if not isinstance(self._row_format, TableFormat):
            rows = self._add_file_fields(rows, images)
        pairs = list(zip(rows, images, strict=True))
        if self._is_resuming:
            pairs = [(row, image) for row, image in pairs if self._update_resume_index(row, image)]
        self._append_rows(pairs, can_defer=True)

    def finish(self, input_directories: Collection[str]) -> None:
        """Drop the stale rows. Every image under `input_directories` must have gone to `claim_image`.

        Raises:
            DopError: Another program changed the results file during the run.
        """
        if not self._writer:
            return
        if not self._writer.is_intact():
            path = self._writer.display_path
            raise DopError(f"another program changed {path} during the run; run the same command again")
        self._append_rows(self._deferred_rows, can_defer=False)
        if self._is_resuming:
            reader = ResultsReader(self._writer.path)
            shards = set(map(self._canonicalize, set(self._shard_files.values()).difference(self._failed_paths)))
            self.resume_counts.removed = drop_stale_rows(
                self._resume_index, reader, input_directories, self._failed_paths, shards
            )
        self._writer.is_run_complete = True

    def _find_row(self, file: str) -> int | None:
        return self._resume_index.find_row(self._canonicalize(file)) if self._is_resuming else None

    def _claim_member(self, row: Row) -> _PendingImage:
        """Describe the image of a row from a shard, and take its `stamp`. It may be the shard's own error row."""
        path, shard_path = row["path"], row["shard"]
        self._pending_images.pop(path, None)  # the user may have passed the member's own path
        shard_file = self._shard_files.get(shard_path) or self._canonicalize(shard_path)
        if path == shard_path:
            self._failed_paths.append(shard_file)
        file = shard_file + path[len(shard_path) :]
        return _PendingImage(file, row.pop("stamp", ""), 0, self._find_row(file))

    def _update_resume_index(self, row: Row, image: _PendingImage) -> bool:
        """Count `row`, and return whether to write it. If not, the existing row of `image` is kept."""
        if image.row_index is None:
            self.resume_counts.new += 1
        else:
            has_same_content = self._resume_index.has_same_content(image.row_index, row, image.file)
            if "error" in row and "stamp" not in row and (has_same_content or _is_unreachable(row, image.file)):
                if not has_same_content:
                    logger.warning("the directory of %r cannot be read, so its existing row is kept", row["path"])
                self._resume_index.set_status(image.row_index, RowStatus.KEPT)
                return False
            if has_same_content:
                self.resume_counts.reclassified += 1
            else:
                self.resume_counts.changed += 1
        self._resume_index.add_new_row(row, image.file)
        return True

    def _append_rows(self, pairs: list[tuple[Row, _PendingImage]], can_defer: bool) -> None:
        """Write rows with the edits that they inherit, and drop the rows that they replace.

        If `can_defer`, a row that would inherit the fields of other content at its path is left for `finish`, because
        that content may yet be found at another path.
        """
        lines = [self._unwritten_header]
        replaced_indices = []
        carried_edits: list[InheritedEdits] = []
        for row, image in pairs:
            user_fields = None
            if self._edit_index:
                file = self._canonicalize(image.file)
                edits = self._edit_index.find_edits(row, file)
                if not edits.field_edits and (previous_edits := self._edit_index.find_edits_of_previous_content(file)):
                    if can_defer:
                        self._deferred_rows.append((row, image))
                        continue
                    edits.field_edits = previous_edits
                if edits.label_edits:
                    set_user_labels(row, edits.label_edits[-1].labels or [], self._edit_index.multi_label)
                    self.resume_counts.edited_labels += 1
                user_fields = edits.field_edits[-1].fields if edits.field_edits else None
                carried_edits.append(edits)
            lines.append(self._row_format.format_row(row, user_fields))
            if image.row_index is not None:
                replaced_indices.append(image.row_index)
        self._write_bytes("".join(lines).encode())
        self._unwritten_header = ""
        # Only after the write, so that a failed write loses no row and no edit.
        for edits in carried_edits:
            edits.mark_carried()
        for row_index in replaced_indices:
            self._resume_index.set_status(row_index, RowStatus.DROPPED)

    def _add_file_fields(self, rows: list[Row], images: list[_PendingImage]) -> list[Row]:
        """Return `rows` with the fields `file`, `content`, `stamp` and `label_checksum`."""
        pairs = list(zip(rows, images, strict=True))
        unhashed_images = [image for row, image in pairs if image.stamp and not ("content" in row or "error" in row)]
        content_ids = _hash_images(unhashed_images)
        complete_rows = []
        for row, image in pairs:
            if "error" not in row:
                content_id = row.pop("content", None) or content_ids.get(image)  # popped to fix the field order
                row = row | {"file": image.file, "content": content_id, "stamp": image.stamp}
                if "label" in row:
                    row["label_checksum"] = format_checksum(row["label"], row.get("labels"))
            elif "shard" in row:  # an error with a stamp lasts as long as the shard is unchanged
                row = row | {"file": image.file} | ({"stamp": image.stamp} if image.stamp else {})
            elif self._writer and image.file != row["path"]:  # only resuming needs an error row's absolute path
                row = row | {"file": image.file}
            complete_rows.append(row)
        return complete_rows


def _write_to_stream(stream: BinaryIO, destination: object, data: bytes) -> None:
    try:
        stream.write(data)
        stream.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise make_write_error(destination, error) from error


@contextmanager
def open_output(
    path: Path | None, row_format: RowFormat, metadata: RunMetadata, overwrite: bool
) -> Iterator[ResultsOutput]:
    """Open the destination of a run's rows.

    Args:
        path: A results file to create or resume, a pipe or device, or None for standard output.
        row_format: The format of the rows.
        metadata: Written to the sidecar of a results file. Its `run` must match the existing rows.
        overwrite: Replace the rows of an existing file instead of resuming it. The user's edits are carried over.

    Raises:
        UsageError: `path` cannot be resumed and `overwrite` is False.
        DopError: Another run is writing `path`, or a write fails.
    """
    if path is None:
        write_bytes = partial(_write_to_stream, sys.stdout.buffer, "standard output")
        yield ResultsOutput(write_bytes, row_format, OverwriteGuard(sys.stdout))
    elif path.exists() and not path.is_file():
        stream = path.open("wb")
        with closing(stream.raw):  # closing the buffer would flush again, and mask the error of a failed write
            yield ResultsOutput(partial(_write_to_stream, stream, path), row_format, OverwriteGuard(None))
    else:
        with lock_results(path) as sidecar, closing(create_writer(path, row_format)) as writer:
            writer.open(replace(metadata, arguments=tuple(map(redact_url, metadata.arguments))), sidecar, overwrite)
            yield ResultsOutput(writer.append, writer.row_format, OverwriteGuard(path), writer)
