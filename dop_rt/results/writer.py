"""Write a results file. New rows are appended, and any other change replaces the file atomically."""

import codecs
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, starmap
from pathlib import Path
from typing import BinaryIO

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.errors import DopError, UsageError
from dop_rt.results.formats import CsvFormat, JsonLinesFormat, Row, RowFormat, TableFormat, get_builtin_json_fields
from dop_rt.results.label_edits import format_checksum
from dop_rt.results.metadata import RunMetadata, get_metadata_path
from dop_rt.results.path_resolver import PathResolver
from dop_rt.results.reader import ResultsReader
from dop_rt.results.records import RecordParser
from dop_rt.results.resume_index import NOT_RESUMABLE, ResumeIndex
from dop_rt.results.threshold_change import ThresholdChange, find_threshold_change
from dop_rt.results.user_edits import (
    Edit,
    EditIndex,
    extract_edit,
    format_backup,
    get_backup_path,
    list_pending_field_names,
    load_backup,
    log_orphans,
)
from dop_rt.utils.files import write_atomically
from dop_rt.utils.locks import lock_file
from dop_rt.utils.logging import logger

_JSON_ROW_PREFIX = b'{"path": "'
_MAX_HEAD_BYTES = 2**16
_MAX_LOGGED_LINE_LENGTH = 2000


def make_write_error(destination: object, error: OSError) -> DopError:
    """Return the user-facing error for a failed write to `destination`, a path or a description."""
    cause = str(error.strerror).lower()
    return DopError(f"cannot write to {destination}: {cause}; fix that, then run the same command to resume")


def is_results_file(path: Path) -> bool:
    """Return whether `path` is a JSON Lines, CSV or Parquet file that starts with a result row."""
    with suppress(UsageError, OSError):
        _, record = next(iter(ResultsReader(path).open_parser()), (0, dict[str, object]()))
        return bool(record.get("run") or record.get("error"))
    return False


@contextmanager
def lock_results(path: Path) -> Iterator[BinaryIO | None]:
    """Lock the results file at `path` against other runs, and yield its open sidecar.

    The lock is on the sidecar, because the results file may be replaced. If the sidecar is not writable, the results
    file itself is locked and None is yielded.

    Raises:
        DopError: Another run holds the lock.
    """
    sidecar_path = get_metadata_path(path)
    is_sidecar_writable = os.access(sidecar_path if sidecar_path.exists() else sidecar_path.parent, os.W_OK)
    with (sidecar_path if is_sidecar_writable else path).open("ab", buffering=0) as file:
        if not lock_file(file, blocking=False):
            raise DopError(f"another run is writing {path}; wait for it to finish, or choose another -o")
        try:
            yield file if is_sidecar_writable else None
        finally:
            with suppress(OSError):
                if not sidecar_path.stat().st_size:
                    sidecar_path.unlink()


class ResultsWriter:
    """Appends rows to a results file, and removes the dropped rows on `close`. The caller holds `lock_results(path)`.

    Attributes:
        display_path: `path` as the user gave it, for messages.
        path: The resolved path, so that replacing the file preserves a symbolic link to it.
        row_format: The format of new rows. After `open`, it includes the user's CSV columns.
        resume_index: The rows that the file had when it was opened.
        edit_index: The user's edits of those rows, of overwritten rows, and in the backup file.
        is_run_complete: The caller sets it when every image has its row.
    """

    def __init__(self, path: Path, row_format: RowFormat) -> None:
        self.display_path = path
        self.path = path.resolve()
        self.row_format = row_format
        self.resume_index = ResumeIndex(row_format.has_embeddings)
        self.edit_index = EditIndex()
        self.is_run_complete = False
        self._backup_path = get_backup_path(self.path)
        self._temporary_name = f".{self.path.name}.dop-rt-partial"
        self._file: BinaryIO | None = None
        self._size = 0  # in bytes, after the last complete write

    def list_hidden_paths(self) -> list[str]:
        """Return the paths of the files that accompany the results file."""
        return [str(get_metadata_path(self.path)), str(self._backup_path)]

    def open(self, metadata: RunMetadata, sidecar: BinaryIO | None, overwrite: bool) -> None:
        """Open the file for appending, and write `metadata` to `sidecar`.

        Raises:
            UsageError: The file cannot be resumed and `overwrite` is False. The file is not modified.
        """
        self.path.with_name(self._temporary_name).unlink(missing_ok=True)  # left by a killed run
        valid_size, missing_terminator = 0, b""
        if not self.path.exists():  # deleting the results file discards its edits
            self._backup_path.unlink(missing_ok=True)
        edits = load_backup(self._backup_path)
        if self.path.exists() and overwrite:
            edits += self._collect_overwritten_edits(metadata)
            self._add_user_columns(list_pending_field_names(edits))
            self._write_backup(edits)  # before the truncation, so that a killed run loses no edit
        elif self.path.exists():
            try:
                valid_size, missing_terminator = self._resume(metadata, list_pending_field_names(edits))
            except UsageError as error:
                cause, _, fix = str(error).partition("; ")
                hint = "choose another -o, or replace it with --overwrite"
                hint = f"{fix}, or {hint}" if fix and self._has_results_header() else hint
                raise UsageError(f"{self.display_path} exists and was not modified: {cause}; {hint}") from None
        is_table = isinstance(self.row_format, TableFormat)
        if is_table:  # it has no `content` and no columns of the user's
            log_orphans(edits, self._backup_path)
        else:
            edits += self.resume_index.edits
            self.edit_index = EditIndex(edits, metadata.labels, metadata.multi_label, self._list_user_columns())
        self._open_for_appending(valid_size, missing_terminator)
        if sidecar:
            sidecar.truncate(0)
            sidecar.write(b"" if is_table else metadata.to_bytes())

    def append(self, data: bytes) -> None:
        """Append `data`. If the write fails, roll back the partial write and raise `DopError`."""
        assert self._file
        try:
            remaining = memoryview(data)
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise make_write_error(self.display_path, error) from error
        self._size += len(data)

    def is_intact(self) -> bool:
        """Return False if another program saved the file during the run, or if a write was interrupted."""
        return self._is_open_file(self.path)

    def close(self) -> None:
        """Close the file and remove the dropped rows, unless the file is not intact and their lines may have moved."""
        is_intact = self.is_intact()
        if self._file:
            self._file.close()
        if is_intact and self.edit_index:
            self._update_backup()
        if is_intact:
            self._rewrite()

    def _open_for_appending(self, valid_size: int, missing_terminator: bytes) -> None:
        self._file = self.path.open("ab", buffering=0)
        if valid_size != self._file.tell():
            self._file.truncate(valid_size)
        self._size = valid_size
        self.append(missing_terminator if valid_size else self.row_format.header.encode())

    def _is_open_file(self, path: Path) -> bool:
        """Return whether `path` is the file that `append` writes to, and has the expected size."""
        with suppress(OSError, ValueError):
            status = path.stat()
            is_same_file = self._file is not None and os.path.samestat(status, os.fstat(self._file.fileno()))
            return is_same_file and status.st_size == self._size
        return False

    def _rewrite(self) -> None:
        """Bring the closed file to its final state."""
        if any(self.resume_index.iter_dropped_line_numbers()):  # line numbers start at 1
            self._replace_content(self.path, self._iter_kept_lines())

    def _update_backup(self) -> None:
        """Save the edits that no row holds. Those of overwritten rows stay pending until the run is complete."""
        edits = self.edit_index.list_backup_edits(self.resume_index.is_dropped)
        orphans = [e for e in edits if not e.is_orphan and (self.is_run_complete or e.row_index is not None)]
        for edit in orphans:
            edit.is_orphan = True
        self._write_backup(edits)
        log_orphans(orphans, self._backup_path)

    def _write_backup(self, edits: list[Edit]) -> None:
        if edits:
            self._replace_content(self._backup_path, format_backup(edits))
        else:
            self._backup_path.unlink(missing_ok=True)

    def _list_user_columns(self) -> Collection[str] | None:
        """Return the user's columns that new rows have, or None if they can have any field."""
        return self.row_format.user_columns if isinstance(self.row_format, CsvFormat) else None

    def _add_user_columns(self, names: Iterable[str], has_shards: bool = False) -> None:
        if isinstance(self.row_format, CsvFormat):
            self.row_format = self.row_format.with_user_columns([*self.row_format.user_columns, *names], has_shards)

    def _collect_overwritten_edits(self, metadata: RunMetadata) -> list[Edit]:
        """Return the edits in the existing file, and add its user columns. If it cannot be parsed, keep a copy."""
        if not self._has_results_header():
            return []
        builtin_names = get_builtin_json_fields(metadata.multi_label)
        if isinstance(self.row_format, CsvFormat):
            builtin_names = set(self.row_format.builtin_columns)

        def make_unique_name(name: str) -> str:
            return f"{name} (user)" if name in builtin_names else name

        edits = []
        has_predictions = False
        try:
            reader = ResultsReader(self.display_path, default_metadata=metadata)
            parser = reader.open_parser()
            for line_number, record in parser:
                file = reader.path_resolver.canonicalize(reader.resolve_record_file(parser, record))
                has_predictions = has_predictions or "run" in record
                if edit := extract_edit(parser, line_number, record, file):
                    edit.fields = {make_unique_name(name): value for name, value in edit.fields.items()}
                    edits.append(edit)
        except UsageError as error:
            self._keep_copy(error)
            return []
        if not has_predictions and not parser.is_csv:  # any JSON log can have `path` and `error`
            return []
        self._add_user_columns(map(make_unique_name, parser.user_columns))
        self._log_truncated_line(parser.truncated_line)
        return edits

    def _keep_copy(self, error: UsageError) -> None:
        """Copy the file before it is overwritten, because `error` prevents carrying over its edits."""
        copy_paths = (self.path.with_name(f"{self.path.name}.{number}.bak") for number in count(1))
        copy_path = shutil.copy2(self.path, next(path for path in copy_paths if not os.path.lexists(path)))
        logger.warning("%s, so any edits are not carried over; a copy is in %s", str(error).split("; ")[0], copy_path)

    def _has_results_header(self) -> bool:
        """Return whether the file starts like JSON Lines or CSV results, in any encoding, even if it is invalid."""
        with self.path.open("rb") as file:
            head = file.read(_MAX_HEAD_BYTES).replace(b"\0", b"").lower()
        return all(name in head for name in (b"path", b"score", b"backbone")) or is_results_file(self.path)

    def _log_truncated_line(self, line: str) -> None:
        if line:
            text = escape_unprintable(line[:_MAX_LOGGED_LINE_LENGTH])
            logger.warning("the last line of %s is incomplete and is removed: %s", self.display_path, text)

    def _iter_kept_lines(self) -> Iterator[str]:
        dropped_line_numbers = self.resume_index.iter_dropped_line_numbers()
        next_dropped = next(dropped_line_numbers, None)
        with self.path.open(encoding="utf-8", newline="") as file:
            for line_number, line in enumerate(file, 1):
                if line_number == next_dropped:
                    next_dropped = next(dropped_line_numbers, None)
                else:
                    yield line

    def _resume(self, metadata: RunMetadata, pending_columns: list[str]) -> tuple[int, bytes]:
        """Index the existing rows. Return the number of bytes to keep, and the line terminator that they lack."""
        if self._is_prefix_of(self.row_format.header.encode() or _JSON_ROW_PREFIX):  # killed before the first row
            self._add_user_columns(pending_columns)
            return 0, b""
        reader = ResultsReader(self.display_path, default_metadata=metadata)
        change = find_threshold_change(reader, metadata)
        parser = reader.open_parser()
        if isinstance(self.row_format, CsvFormat) and "run" in parser.columns:
            if metadata.multi_label and "labels" not in parser.columns and "best" in parser.columns:
                self.resume_index.load(reader, parser, metadata.run)  # another run id is the more likely cause
                raise UsageError("it has no labels column")
            self._add_user_columns([*parser.user_columns, *pending_columns], parser.has_shard_columns)
        elif parser.is_csv or parser.is_parquet or not isinstance(self.row_format, JsonLinesFormat):
            raise UsageError("its rows are in another format" if is_results_file(self.path) else NOT_RESUMABLE)
        self.resume_index.load(reader, parser, change.previous.run if change else metadata.run)
        has_only_truncated_json = parser.truncated_line and not parser.is_csv and not self.resume_index
        if has_only_truncated_json and not self._has_prefix(_JSON_ROW_PREFIX):
            raise UsageError(NOT_RESUMABLE)

        self._log_truncated_line(parser.truncated_line)

        is_utf16 = self._has_prefix(codecs.BOM_UTF16_LE) or self._has_prefix(codecs.BOM_UTF16_BE)
        is_resaved = is_utf16 or not self._has_prefix(self.row_format.header.encode())
        if change or self.resume_index.has_moved_images or is_resaved:
            for cells in parser.title_rows:
                text = escape_unprintable(" ".join(filter(None, cells)))
                logger.warning("a line above the header of %s is removed: %s", self.display_path, text)
            lines = starmap(self.row_format.format_row, self._iter_relocated_rows(reader, change))
            self._replace_content(self.path, chain([self.row_format.header], lines))
            parser = self._reload_index(reader, metadata)
        if change:
            change.log_counts()

        valid_size = self.path.stat().st_size - len(parser.truncated_line.encode(errors="surrogateescape"))
        with self.path.open("rb") as file:
            file.seek(max(0, valid_size - 1))
            last_byte = file.read(1)
        if last_byte == b"\n":
            return valid_size, b""
        return valid_size, b"\r\n" if parser.is_csv and last_byte != b"\r" else b"\n"

    def _has_prefix(self, prefix: bytes) -> bool:
        with self.path.open("rb") as file:
            return file.read(len(prefix)) == prefix

    def _is_prefix_of(self, data: bytes) -> bool:
        """Return whether the entire file is a prefix of `data`."""
        with self.path.open("rb") as file:
            return data.startswith(file.read(len(data) + 1))

    def _reload_index(self, reader: ResultsReader, metadata: RunMetadata) -> RecordParser:
        """Index the file again after its rows were replaced by `_iter_relocated_rows`. Return the finished parser."""
        reader.path_resolver = PathResolver(self.path)  # every row now has the current path of its image
        parser = reader.open_parser()
        self.resume_index = ResumeIndex(self.row_format.has_embeddings)
        self.resume_index.load(reader, parser, metadata.run)
        return parser

    @staticmethod
    def _iter_relocated_rows(reader: ResultsReader, change: ThresholdChange | None) -> Iterator[tuple[Row, Row]]:
        """Yield each row with the current path of its image and after `change`, and the user's fields."""
        parser = reader.open_parser()
        for line_number, record in parser:
            row = parser.parse_row(line_number, record)
            file, user_fields = reader.path_resolver.resolve_file(row), parser.get_user_fields(record)
            if file != row.get("file", row["path"]):
                path = file if os.path.isabs(row["path"]) else row["path"]
                if row.get("shard") and "shard" not in user_fields:
                    row["shard"] = path.removesuffix(row["path"].removeprefix(row["shard"]))
                row |= {"path": path, "file": file}
            if "score" in row and "label_checksum" not in row:
                row["label_checksum"] = format_checksum(row["label"], row.get("labels"))
            if change:
                change.convert_row(row)
            yield row, user_fields

    def _replace_content(self, path: Path, lines: Iterable[str]) -> None:
        with self._replace_file(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)

    @contextmanager
    def _replace_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path with the permissions of the results file, which then atomically replaces `path`."""
        try:
            with write_atomically(path, self._temporary_name) as temporary_path, temporary_path.open("wb") as file:
                shutil.copymode(self.path, temporary_path)
                yield temporary_path
                os.fsync(file.fileno())
        except OSError as error:
            raise make_write_error(self.display_path, error) from error
