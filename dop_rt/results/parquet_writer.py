"""Write a Parquet results file. New rows are appended to its journal, which is merged into the file atomically."""

import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import count, repeat
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from dop_rt.errors import DopError, UsageError, format_error
from dop_rt.results.formats import Row, is_embedding_run
from dop_rt.results.metadata import RunMetadata
from dop_rt.results.parquet_file import ColumnTypes, ParquetResults, write_empty_file
from dop_rt.results.parquet_journal import ParquetFormat, compute_journal_header, get_journal_path, is_parquet_file
from dop_rt.results.parquet_schema import get_builtin_types, is_convertible
from dop_rt.results.reader import ResultsReader
from dop_rt.results.resume_index import NOT_RESUMABLE
from dop_rt.results.threshold_change import find_threshold_change
from dop_rt.results.user_edits import Edit
from dop_rt.results.writer import ResultsWriter, is_results_file
from dop_rt.utils.files import StatKey

_MIN_MERGE_INTERVAL_SECONDS = 30.0
_MAX_MERGE_TIME_FRACTION = 0.01  # each merge rewrites the whole file, so they become rarer as it grows


class ParquetResultsWriter(ResultsWriter):
    """The file is valid at every moment. It is brought up to date periodically, and by `close`.

    A row's line number is its 1-based position in the file, followed by the journal, so a merge does not change it.
    """

    def __init__(self, path: Path, row_format: ParquetFormat) -> None:
        super().__init__(path, row_format)
        self._multi_label = row_format.multi_label
        self._has_predictions = True
        self._user_types: ColumnTypes = {}
        self._journal_path = get_journal_path(path)
        self._header_size = 0  # of the journal
        self._stat_key: StatKey | None = None  # of the version of the file that the journal continues
        self._merge_interval_seconds = _MIN_MERGE_INTERVAL_SECONDS
        self._last_merge_time = time.monotonic()

    def list_hidden_paths(self) -> list[str]:
        return [*super().list_hidden_paths(), str(self._journal_path)]

    def open(self, metadata: RunMetadata, sidecar: BinaryIO | None, overwrite: bool) -> None:
        self._has_predictions = not is_embedding_run(metadata.run)
        super().open(metadata, sidecar, overwrite)

    def append(self, data: bytes) -> None:
        if time.monotonic() - self._last_merge_time > self._merge_interval_seconds and self.is_intact():
            self._merge(repeat(True))
            self._start_journal()
        super().append(data)

    def is_intact(self) -> bool:
        with suppress(OSError):
            return self._get_stat_key() == self._stat_key and self._is_open_file(self._journal_path)
        return False

    def _list_user_columns(self) -> Collection[str]:
        return self._user_types.keys()

    def _has_results_header(self) -> bool:
        with suppress(UsageError):
            return bool(ParquetResults(self.path)) if is_parquet_file(self.path) else super()._has_results_header()
        return False

    def _collect_overwritten_edits(self, metadata: RunMetadata) -> list[Edit]:
        if self._has_results_header() and is_parquet_file(self.path):
            try:
                self._load_user_types(ResultsReader(self.path, default_metadata=metadata))
            except UsageError as error:
                self._keep_copy(error)
                return []
        return super()._collect_overwritten_edits(metadata)

    def _resume(self, metadata: RunMetadata, pending_columns: list[str]) -> tuple[int, bytes]:
        if not self.path.stat().st_size:
            return 0, b""
        if not is_parquet_file(self.path):
            raise UsageError("its rows are in another format" if is_results_file(self.path) else NOT_RESUMABLE)
        start_time = time.monotonic()
        reader = ResultsReader(self.display_path, default_metadata=metadata)
        self._load_user_types(reader)
        change = find_threshold_change(reader, metadata)
        self.resume_index.load(reader, reader.open_parser(), change.previous.run if change else metadata.run)
        if change or self.resume_index.has_moved_images:
            rows = (row | user_fields for row, user_fields in self._iter_relocated_rows(reader, change))
            self._merge(repeat(True), rows)
            self._reload_index(reader, metadata)
        elif self._journal_path.exists():  # left by a killed run
            self._merge(repeat(True))
        if change:
            change.log_counts()
        self._schedule_merge(start_time)
        return self.path.stat().st_size, b""

    def _open_for_appending(self, valid_size: int, missing_terminator: bytes) -> None:
        self.path.open("ab").close()  # creates the file, or fails early if it is read-only
        if not valid_size:
            self._journal_path.unlink(missing_ok=True)  # first, because every empty file has the same journal header
            with self._replace_file(self.path) as temporary_path:
                write_empty_file(temporary_path, self._get_column_types(self.row_format.has_embeddings, False))
        self._start_journal()

    def _rewrite(self) -> None:
        dropped_line_numbers = set(self.resume_index.iter_dropped_line_numbers())
        if dropped_line_numbers or self._size > self._header_size:
            self._merge(line_number not in dropped_line_numbers for line_number in count(1))
        self._journal_path.unlink()

    def _start_journal(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._size = self._journal_path.open("ab", buffering=0), 0
        self._file.truncate(0)
        shutil.copymode(self.path, self._journal_path)
        super().append(compute_journal_header(self.path))
        self._header_size = self._size
        self._stat_key = self._get_stat_key()

    def _get_stat_key(self) -> StatKey:
        return StatKey.from_stat(self.path.stat())._replace(ctime_ns=0)  # a change of permissions is harmless

    def _schedule_merge(self, start_time: float) -> None:
        """Set the time of the next merge, given that a pass over the whole file has run since `start_time`."""
        self._last_merge_time = time.monotonic()
        interval_seconds = (self._last_merge_time - start_time) / _MAX_MERGE_TIME_FRACTION
        self._merge_interval_seconds = max(_MIN_MERGE_INTERVAL_SECONDS, interval_seconds)

    def _load_user_types(self, reader: ResultsReader) -> None:
        """Raise `UsageError` if a column of the user's has values that cannot be carried to a new row."""
        results = ParquetResults(self.path)
        has_shards = {"shard", "member"} <= results.column_types.keys()
        builtin_types = get_builtin_types(True, reader.is_multi_label, True, has_shards)
        user_types = {name: type_ for name, type_ in results.column_types.items() if name not in builtin_types}
        for name, data_type in user_types.items():
            if not is_convertible(data_type):
                raise UsageError(f"its column {name!r} has the unsupported type {data_type}; convert it to text")
        builtin_types = get_builtin_types(self._has_predictions, self._multi_label, True, False)
        self._user_types = {
            f"{name} (user)" if name in builtin_types else name: data_type for name, data_type in user_types.items()
        }

    def _get_column_types(self, has_embeddings: bool, has_shards: bool) -> dict[str, pa.DataType]:
        builtin_types = get_builtin_types(self._has_predictions, self._multi_label, has_embeddings, has_shards)
        return builtin_types | {name: type_ for name, type_ in self._user_types.items() if name not in builtin_types}

    def _merge(self, keep_flags: Iterable[bool], relocated_rows: Iterator[Row] | None = None) -> None:
        """Replace the file with those of its rows and the journal's that `keep_flags` selects."""
        start_time = time.monotonic()
        results = ParquetResults(self.path)
        has_shards = results.has_shard_rows()
        has_embeddings = self.row_format.has_embeddings or "embedding" in results.column_types
        column_types = self._get_column_types(has_embeddings, has_shards)
        if has_shards:
            column_types["columns"] = results.infer_struct_type()
        try:
            with self._replace_file(self.path) as temporary_path:
                results.merge(temporary_path, column_types, keep_flags, relocated_rows)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            hint = "restore the column's type, then run the same command to resume"
            raise DopError(
                f"a value does not fit its column in {self.display_path} ({format_error(error)}); {hint}"
            ) from None
        self._schedule_merge(start_time)
