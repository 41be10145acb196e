"""The cells of a Parquet image column, as image sources. Listing them reads only the small columns."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from dop_rt.data.locations import redact_url
from dop_rt.data.shards.buffered_source import MAX_IMAGE_BYTES, check_image_size
from dop_rt.data.shards.member import ShardMember
from dop_rt.data.shards.parquet_schema import (
    choose_image_column,
    convert_to_json,
    find_default_image_column,
    has_subfield,
    list_small_columns,
)
from dop_rt.data.shards.storage import ReadError, StoredFile
from dop_rt.errors import ImageError, format_error

_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a row group's whole column at once
_BATCH_BYTES = 2**21
_LISTING_BATCH_SIZE = 1024
_MAX_SKIPPED_ROW_COUNT = 1024  # threads request rows out of order, so the cursor reads through a gap up to this size


@contextmanager
def open_parquet(file: StoredFile, reads_ahead: bool = False) -> Iterator[pq.ParquetFile]:
    """Open `file` for reading page by page. pyarrow's errors in the block become `ReadError`."""
    try:
        with file.open(reads_ahead) as stream:
            yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ReadError(f"the Parquet file is truncated or corrupt: {format_error(error)}") from None


class _ImageColumn:
    """Reads the cells of one column. Parquet has no random access within a row group, so a cursor moves forward.

    The cursor hands every cell that it passes to that row's source, if the source is alive. Threads may therefore
    request rows in any order, and a row group is read again only for a row whose bytes were never held or are evicted.
    """

    def __init__(self, file: StoredFile, metadata: pq.FileMetaData, leaf_path: str) -> None:
        self.file = file
        self.leaf_path = leaf_path
        self.cells = WeakValueDictionary[int, "ParquetCell"]()
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        leaf_index = next(i for i in range(metadata.num_columns) if metadata.schema.column(i).path == leaf_path)
        self.group_starts = [0, *accumulate(group.num_rows for group in groups)]
        self.mean_cell_sizes = [
            group.column(leaf_index).total_uncompressed_size // max(1, group.num_rows) for group in groups
        ]
        self._lock = threading.Lock()

    def find_group(self, row: int) -> int:
        return bisect_right(self.group_starts, row) - 1

    def read_cell(self, cell: "ParquetCell") -> bytes:
        check_image_size(self.mean_cell_sizes[self.find_group(cell.position)])
        with self._lock:
            if (data := cell.get_held_bytes()) is None:
                data = _get_cursor(self).read_cell(self, cell.position)
        if not data:
            raise ImageError("the cell holds no image bytes; embed the images in the Parquet file")
        check_image_size(len(data))
        return data

    def iter_batches(self, first_group: int) -> Iterator[pa.Array]:
        """Yield the cells from `first_group` on, until a row group with oversized cells."""
        with open_parquet(self.file, reads_ahead=True) as parquet_file:
            for group, cell_size in enumerate(self.mean_cell_sizes[first_group:], first_group):
                if cell_size > MAX_IMAGE_BYTES:
                    return
                batch_size = min(_LISTING_BATCH_SIZE, _BATCH_BYTES // (cell_size + 1) + 1)
                for batch in parquet_file.iter_batches(batch_size, [group], [self.leaf_path], use_threads=False):
                    self.file.check_unchanged()
                    values = batch.column(0)
                    yield values.flatten()[0] if pa.types.is_struct(values.type) else values


class _Cursor:
    """A position in an `_ImageColumn`, with the pages that pyarrow has decoded there."""

    def __init__(self) -> None:
        self._batches: Iterator[pa.Array] | None = None
        self._next_row = 0
        self._last_batch: tuple[range, pa.Array] = range(0), ()
        self._failure: tuple[range, str] = range(0), ""  # the rest of a row group that cannot be read, and why

    def read_cell(self, column: _ImageColumn, row: int) -> bytes:
        if row not in self._last_batch[0]:
            self._advance_to_row(column, row)
        rows, values = self._last_batch
        return values[row - rows.start].as_py() or b""

    def _advance_to_row(self, column: _ImageColumn, row: int) -> None:
        group = column.find_group(row)
        group_start = column.group_starts[group]
        if row < self._next_row or group_start - self._next_row > _MAX_SKIPPED_ROW_COUNT:
            self._batches = None
        while row not in self._failure[0]:
            if self._batches is None:
                self._batches, self._next_row = column.iter_batches(group), group_start
            first_row = self._next_row
            self._release_last_batch(column)
            try:
                values = next(self._batches)
            except (ImageError, StopIteration) as error:
                failed_rows = range(first_row, column.group_starts[column.find_group(first_row) + 1])
                self._batches, self._failure = None, (failed_rows, str(error) or "the row group is incomplete")
                continue
            self._next_row += len(values)
            self._last_batch = range(first_row, self._next_row), values
            if row < self._next_row:
                return
        raise ReadError(self._failure[1])

    def _release_last_batch(self, column: _ImageColumn) -> None:
        """Give its cells to their live sources, before the cursor moves on."""
        rows, values = self._last_batch
        self._last_batch = range(0), ()
        for row, value in zip(rows, values, strict=True):
            cell = column.cells.get(row)
            if cell and cell.get_held_bytes() is None and 0 < len(data := value.as_py() or b"") <= MAX_IMAGE_BYTES:
                cell.hold_bytes(data)


@lru_cache(2)  # a sample may refer to thousands of shards, and each cursor holds its pages
def _get_cursor(column: _ImageColumn) -> _Cursor:
    return _Cursor()


class ParquetCell(ShardMember):
    """The image in one row. Its name is the row index, after the column's name unless that is the default one."""

    def __init__(self, shard_path: str, column: _ImageColumn, name: str, row_fields: dict[str, Any]) -> None:
        super().__init__(shard_path, column.file, name, row_fields["row"])
        self._column = column
        self._row_fields = row_fields
        column.cells[self.position] = self

    def fetch_bytes(self) -> bytes:
        return self._column.read_cell(self)

    def get_size(self) -> int | None:
        with suppress(ImageError):
            return len(self.read_bytes())
        return None

    def get_sampling_key(self) -> str:
        return f"{os.path.basename(self.shard_path)} {self.file.size} {self.position}"

    def get_row_fields(self) -> dict[str, Any]:
        return self._row_fields


def iter_parquet_cells(shard_path: str, file: StoredFile, image_column: str | None) -> Iterator[ParquetCell]:
    """Yield a source for each row. Raise `ImageError` if the file is unreadable or lacks the image column."""
    with open_parquet(file) as parquet_file:
        schema = parquet_file.schema_arrow
        column_name = choose_image_column(schema, image_column)
        image_type = schema.field(column_name).type
        leaf_path = f"{column_name}.bytes" if pa.types.is_struct(image_type) else column_name
        column = _ImageColumn(file, parquet_file.metadata, leaf_path)
        is_default = column_name == find_default_image_column(schema)
        name_prefix = "" if is_default else quote(column_name, safe="").replace(".", "%2E") + "/"
        names = list_small_columns(parquet_file) + [f"{column_name}.path"] * has_subfield(image_type, "path")
        for row, values in enumerate(_iter_records(parquet_file, names)):
            fields: dict[str, Any] = {"shard": shard_path}
            if member := (values.get(column_name) or {}).get("path"):
                fields["member"] = redact_url(str(member))
            fields["row"] = row
            if columns := {name: convert_to_json(value) for name, value in values.items() if name != column_name}:
                fields["columns"] = columns
            yield ParquetCell(shard_path, column, f"{name_prefix}{row}", fields)


def _iter_records(parquet_file: pq.ParquetFile, columns: list[str]) -> Iterator[dict[str, Any]]:
    if not columns:
        yield from repeat({}, parquet_file.metadata.num_rows)
        return
    for group in range(parquet_file.num_row_groups):
        for batch in parquet_file.iter_batches(_LISTING_BATCH_SIZE, [group], columns, use_threads=False):
            yield from batch.to_pylist()
