"""Read and write Parquet results files, one batch at a time. Importing this module imports pyarrow."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import batched, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dop_rt.errors import UsageError, format_error
from dop_rt.results.formats import Row
from dop_rt.results.parquet_journal import iter_journal_lines
from dop_rt.results.parquet_schema import (
    COLUMN_TYPES,
    get_builtin_types,
    is_convertible,
    to_array,
    to_field_values,
    to_table,
)

_BATCH_ROW_COUNT = 4096
_DICTIONARY_COLUMNS = ["label", "style", "views", "backbone", "run", "shard", "label_checksum"]
_UPDATED_COLUMNS = ("path", "shard", "file", "label", "labels", "run", "label_checksum")
_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError)  # the bases of pyarrow's

ColumnTypes = Mapping[str, pa.DataType]


class ParquetResults:
    """A Parquet results file. Its rows are followed by those of its journal.

    Attributes:
        column_types: The file's columns, in order.

    Raises:
        UsageError: The file is corrupt, or is not a results file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.column_types: ColumnTypes = {field.name: field.type for field in file.schema_arrow}
        if not {"path", "run"} <= self.column_types.keys():
            raise UsageError(f"{path} is not a results file; pass a file with the columns that dop-rt classify wrote")

    def iter_records(self) -> Iterator[Row]:
        """Yield each row without its null fields. The file's embeddings are not read."""
        names = [name for name, data_type in self.column_types.items() if is_convertible(data_type)]
        names = [name for name in names if name != "embedding"]
        for batch in self._iter_batches(names):
            for values in zip(*(to_field_values(name, batch[name]) for name in names), strict=True):
                yield {
                    name: value
                    for name, value in zip(names, values, strict=True)
                    if value is not None or name in ("label", "style")
                }
        yield from map(json.loads, iter_journal_lines(self._path))

    def has_stored_embedding(self, row_index: int) -> bool:
        """Return whether a row is in the file itself and has an embedding. The first call reads the column."""
        return row_index < len(self._embedding_flags) and bool(self._embedding_flags[row_index])

    def merge(
        self,
        destination: Path,
        column_types: ColumnTypes,
        keep_flags: Iterable[bool],
        relocated_rows: Iterator[Row] | None = None,
    ) -> None:
        """Write the rows of the file and of its journal to `destination`.

        Args:
            destination: The Parquet file to create.
            column_types: Its columns. If `columns` is a struct, it must come from `infer_struct_type`.
            keep_flags: For each row, whether to write it.
            relocated_rows: For each row, a row whose `_UPDATED_COLUMNS` replace its own.
        """
        schema, keep_flags = pa.schema(column_types), iter(keep_flags)
        with _open_writer(destination, schema) as writer:
            for table in self._iter_tables(schema):
                if relocated_rows:
                    rows = list(islice(relocated_rows, len(table)))
                    for name in filter(column_types.__contains__, _UPDATED_COLUMNS):
                        array = to_array(name, [row.get(name) for row in rows], column_types[name])
                        table = table.set_column(schema.get_field_index(name), name, array)
                flags = list(islice(keep_flags, len(table)))
                if any(flags):
                    writer.write_table(table if all(flags) else table.filter(flags))

    def has_shard_rows(self) -> bool:
        has_shard_columns = {"shard", "member"} <= self.column_types.keys()
        return has_shard_columns or any("shard" in row for row in self._iter_journal_rows_with("shard"))

    def infer_struct_type(self) -> pa.DataType:
        """Return a struct type for the `columns` of all rows, or the string type if their values do not fit one."""
        return _infer_struct_type(self._iter_struct_batches)

    @cached_property
    def _embedding_flags(self) -> bytes:
        batches = self._iter_batches(["embedding"]) if "embedding" in self.column_types else ()
        return b"".join(bytes(batch["embedding"].is_valid().to_pylist()) for batch in batches)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._path.open("rb") as stream:  # pyarrow cannot open a path that is not UTF-8
            try:
                yield pq.ParquetFile(stream, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                cause = format_error(error).replace("; ", ", ")
                raise UsageError(f"{self._path} is not a valid Parquet file ({cause}); restore it") from None

    def _iter_batches(self, names: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(_BATCH_ROW_COUNT, columns=names, use_threads=False)

    def _iter_journal_rows_with(self, name: str) -> Iterator[Row]:
        """Yield the journal's rows that may have the field `name`, without parsing the others."""
        key = f'"{name}": '.encode()
        return (json.loads(line) for line in iter_journal_lines(self._path) if key in line)

    def _iter_struct_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the column `columns` of the file and of the journal, without the batches in which it is all null."""
        if "columns" in self.column_types:
            yield from (batch for batch in self._iter_batches(["columns"]) if batch[0].null_count < len(batch))
        yield from map(_make_struct_batch, batched(self._iter_journal_rows_with("columns"), _BATCH_ROW_COUNT))

    def _iter_tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        for batch in self._iter_batches():
            yield pa.table([_convert_column(batch, field) for field in schema], schema=schema)
        for lines in batched(iter_journal_lines(self._path), _BATCH_ROW_COUNT):
            yield to_table(list(map(json.loads, lines)), schema)


def _make_struct_batch(rows: Sequence[Row]) -> pa.RecordBatch:
    return pa.record_batch({"columns": [row.get("columns") for row in rows]})


def _infer_struct_type(iter_batches: Callable[[], Iterable[pa.RecordBatch]]) -> pa.DataType:
    """Return the struct type that holds the column `columns` of every batch without loss, or else the string type."""
    with suppress(*_CONVERSION_ERRORS):
        schemas = [pa.schema({"columns": pa.null()}), *(batch.schema for batch in iter_batches())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        if pa.types.is_struct(schema[0].type):
            pq.write_table(schema.empty_table(), pa.BufferOutputStream())  # raises for a nested empty struct
            if any(other != schema for other in schemas[1:]):
                for batch in iter_batches():
                    batch.cast(schema)  # raises for an integer that a float cannot hold
            return schema[0].type
    return pa.string()


def _convert_column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
    """Return the column `field` of `batch`. Another program may have changed its type, or removed it."""
    if field.name not in batch.schema.names or batch[field.name].null_count == len(batch):
        return pa.nulls(len(batch), field.type)
    array = batch[field.name]
    if pa.types.is_struct(array.type) and pa.types.is_string(field.type):
        return to_array(field.name, array.to_pylist(), field.type)
    return array.cast(field.type)


@contextmanager
def _open_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    with path.open("wb") as stream, pq.ParquetWriter(stream, schema, use_dictionary=_DICTIONARY_COLUMNS) as writer:
        yield writer


def write_empty_file(path: Path, column_types: ColumnTypes) -> None:
    with _open_writer(path, pa.schema(column_types)):
        pass


def serialize_rows(rows: Sequence[Row], columns: Collection[str], user_columns: Collection[str] = ()) -> bytes:
    """Return a Parquet file with the built-in `columns` of `rows`, and `user_columns`, whose types are inferred."""
    column_types = {name: COLUMN_TYPES[name] for name in columns}
    column_types |= {name: pa.array([row.get(name) for row in rows]).type for name in user_columns}
    if "columns" in column_types:
        column_types["columns"] = _infer_struct_type(lambda: [_make_struct_batch(rows)])
    stream = pa.BufferOutputStream()
    pq.write_table(to_table(rows, pa.schema(column_types)), stream)
    return stream.getvalue().to_pybytes()


def write_rows(path: Path, rows: Sequence[Row], multi_label: bool, user_columns: Collection[str] = ()) -> None:
    """Write prediction `rows`, with the fields in `user_columns`, to a new Parquet results file."""
    has_shards = any("shard" in row for row in rows)
    columns = get_builtin_types(
        has_predictions=True, multi_label=multi_label, has_embeddings=False, has_shards=has_shards
    )
    path.write_bytes(serialize_rows(rows, columns, user_columns))
