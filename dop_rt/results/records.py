"""Parse a results file, which a spreadsheet, pandas or an editor may have saved since dop-rt wrote it."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, unescape_cell
from dop_rt.data.tables import Table, parse_table
from dop_rt.data.text_files import read_lines
from dop_rt.errors import UsageError
from dop_rt.results.columns import count_ranks, resolve_column_names
from dop_rt.results.formats import (
    CSV_COLUMNS,
    SHARD_FIELDS,
    Row,
    get_builtin_json_fields,
    is_embedding_run,
    list_builtin_columns,
)
from dop_rt.results.label_edits import format_checksum
from dop_rt.results.metadata import RunMetadata
from dop_rt.results.parquet_journal import is_parquet_file
from dop_rt.results.row_converter import RowConverter

Record = dict[str, Any]
"""An unvalidated JSON object or Parquet row, or the escaped cells of a CSV row by column name."""

_LINE_TERMINATOR = re.compile(r"\r\n?|\n")
_FORMAT_HINT = "pass a .jsonl, .csv or .parquet file with the fields that dop-rt classify wrote"
_MAX_HEADER_LINES = 200  # as many as `parse_table` searches for the header
_MAX_CELL_LENGTH = 2**31 - 1  # `labels` can exceed the csv module's default of 131,072 characters


class RecordParser:
    """A single lazy pass over a results file. Iterating yields `(line_number, record)`; `parse_row` validates a record.

    Args:
        path: The results file.
        metadata: The run that wrote the rows, if it is known.
        multi_label: Whether `labels` is a built-in field. Otherwise it is the user's.

    Attributes:
        is_csv: Whether the file is CSV.
        is_parquet: Whether the file is Parquet, in which a row counts as a line. If neither, it is JSON Lines.
        columns: The column names of a CSV file, in order.
        user_columns: Those of `columns` that the user added.
        has_shard_columns: Whether `columns` has the built-in columns of shards.
        title_rows: The cells of the rows above the header of a CSV file.
        line_count: The number of lines read so far.
        truncated_line: The last line if it is incomplete, as after a killed run. It is set when the pass reaches it.
    """

    def __init__(self, path: Path, metadata: RunMetadata | None = None, multi_label: bool = False) -> None:
        self.columns: list[str] = []
        self.user_columns: list[str] = []
        self.has_shard_columns = False
        self.title_rows: list[list[str]] = []
        self.line_count = 0
        self.truncated_line = ""
        self._path = path
        self._multi_label = multi_label
        self._json_fields = get_builtin_json_fields(multi_label)
        self._converter = RowConverter(path, metadata, multi_label)
        self._unterminated_line = ""  # the last line, if no newline follows it
        self._unterminated_line_number = 0

        self.is_csv, self.is_parquet = False, is_parquet_file(path)
        if self.is_parquet:
            from dop_rt.results.parquet_file import ParquetResults  # deferred: it imports pyarrow

            self._parquet = ParquetResults(path)
            self._records = self._iter_parquet_records()
            return
        lines = self._iter_lines()
        leading_lines = []
        for line in lines:
            leading_lines.append(line)
            if line.strip():
                self.is_csv = not line.lstrip().startswith("{")
                break
        lines = chain(leading_lines, lines)
        if self.is_csv:
            self._records = self._iter_csv_records(self._open_table(lines))
        else:
            self._records = self._iter_json_records(lines)

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        return self._records

    def find_missing_ranked_column(self) -> str | None:
        """Return the first `label_N` or `score_N` column that is missing while its counterpart is present."""
        columns = set(self.columns)
        for rank in range(2, len(columns)):
            missing_columns = {f"label_{rank}", f"score_{rank}"} - columns
            if len(missing_columns) == 1:
                return missing_columns.pop()
        return None

    def get_path(self, record: Record, field: str) -> str:
        """Return the unescaped value of `field`, which is "path" or "file", or "" if `record` has none."""
        text = str(record.get(field) or "")
        return unescape_cell(text, LITERAL_BACKSLASH_PATHS) if self.is_csv else text

    def get_text(self, record: Record, field: str) -> str:
        """Return the unescaped value of a text `field` that is not a path, or "" if `record` has none."""
        text = str(record.get(field) or "")
        return unescape_cell(text) if self.is_csv else text

    def get_user_fields(self, record: Record) -> Row:
        """Return the non-empty values of the columns or JSON fields that the user added."""
        if self.is_csv:
            return {name: record[name] for name in self.user_columns if record[name]} if self.user_columns else {}
        if self._json_fields.issuperset(record):
            return {}
        fields = {name: value for name, value in record.items() if name not in self._json_fields and value is not None}
        if isinstance(shard := record.get("shard"), str) and f"{record['path']}/".startswith(f"{shard}/"):
            fields = {name: value for name, value in fields.items() if name not in SHARD_FIELDS}
        if _has_builtin_embedding(record):
            del fields["embedding"]
        return fields

    def has_embedding(self, record: Record) -> bool:
        """Return whether `record`, the last one that was yielded, has an embedding that dop-rt wrote."""
        is_stored = self.is_parquet and self._parquet.has_stored_embedding(self.line_count - 1)
        return is_stored or _has_builtin_embedding(record)

    def has_model_labels(self, record: Record) -> bool:
        """Return True if the labels of `record` are as the model wrote them. If False, only `parse_row` can tell."""
        if is_embedding_run(record.get("run")):
            return True
        try:
            labels = record["labels"] if self._multi_label else None
            labels = json.loads(labels) if labels and self.is_csv else labels
            return bool(record["label_checksum"] == format_checksum(self.get_text(record, "label"), labels))
        except (ValueError, TypeError, KeyError, RecursionError):
            return False

    def parse_row(self, line_number: int, record: Record) -> Row:
        """Return `record` as a row with the JSON fields. The user's JSON fields are kept, but not their CSV columns.

        A label that the user edited is in both `label` and `labels`, and `label_checksum` marks it as the user's.

        Raises:
            UsageError: A required field is missing, or a field has an invalid value.
        """
        try:
            row = self._converter.convert_cells(record, self.has_shard_columns) if self.is_csv else dict(record)
            return self._converter.normalize_row(row)
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"field {error} is missing" if isinstance(error, KeyError) else str(error)
            raise self._make_row_error(line_number, f" ({cause})") from None

    def _iter_lines(self) -> Iterator[str]:
        # A killed run can truncate a multi-byte character, so only terminated lines must be valid UTF-8.
        for line_number, line in enumerate(read_lines(self._path, "surrogateescape"), 1):
            self.line_count = line_number
            if not line.endswith(("\n", "\r")):
                self._unterminated_line_number, self._unterminated_line = line_number, line
            elif not line.isascii() and line.encode(errors="ignore") != line.encode(errors="replace"):
                raise UsageError(f"{self._path} is not UTF-8 text; save it with the UTF-8 encoding")
            yield line

    def _iter_json_records(self, lines: Iterator[str]) -> Iterator[tuple[int, Record]]:
        for line_number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not line.strip():
                    continue
                if line_number == self._unterminated_line_number:
                    self.truncated_line = line
                    return
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("path"), str):
                raise self._make_row_error(line_number)
            yield line_number, record

    def _iter_parquet_records(self) -> Iterator[tuple[int, Record]]:
        for record in self._parquet.iter_records():
            self.line_count += 1
            if not isinstance(record.get("path"), str):
                raise self._make_row_error(self.line_count)
            yield self.line_count, record

    def _open_table(self, lines: Iterator[str]) -> Table:
        """Parse the CSV header and set `columns`."""
        csv.field_size_limit(_MAX_CELL_LENGTH)
        recorder = _HeadRecorder(lines)
        table = parse_table(recorder, CSV_COLUMNS, str(self._path))
        if not {"path", "label", "score"} <= set(table.header):
            raise UsageError(f"{self._path} is not a results file; {_FORMAT_HINT}")
        header_lines = recorder.head_lines[table.header_line_number - 1 :]
        skip_initial_space = table.separator + ' "' in header_lines[0]
        header = next(csv.reader(header_lines, delimiter=table.separator, skipinitialspace=skip_initial_space))
        self.columns = resolve_column_names(header)
        self.has_shard_columns = set(SHARD_FIELDS) <= set(self.columns)
        builtin_columns = set(
            list_builtin_columns(count_ranks(self.columns), self._multi_label, self.has_shard_columns)
        )
        self.user_columns = [name for name in self.columns if name not in builtin_columns]
        self.title_rows = [cells for _, cells in table.title_rows]
        return table

    def _iter_csv_records(self, table: Table) -> Iterator[tuple[int, Record]]:
        line_number, cells = table.header_line_number, table.header
        while True:
            try:
                line_number, cells = next(table.rows)
            except StopIteration:
                return
            except UsageError:
                next_line_number = line_number + len(_LINE_TERMINATOR.split(" ".join(cells)))
                if next_line_number != self._unterminated_line_number or not self._is_truncated(table.separator):
                    raise
                self.truncated_line = self._unterminated_line
                return
            if line_number == self._unterminated_line_number and self._is_truncated(table.separator):
                self.truncated_line = self._unterminated_line
                return
            if any(cells[len(self.columns) :]):
                raise UsageError(f"{self._path}, line {line_number}, has more cells than the header; name each column")
            yield line_number, dict(zip(self.columns, cells, strict=False))

    def _is_truncated(self, separator: str) -> bool:
        """Return whether the unterminated last line, which starts a row, lacks a cell that dop-rt always writes."""
        cell_count = len(next(csv.reader([self._unterminated_line], delimiter=separator)))
        return not {*self.user_columns, "label_checksum"}.issuperset(self.columns[cell_count:])

    def _make_row_error(self, line_number: int, cause: str = "") -> UsageError:
        unit = "row" if self.is_parquet else "line"
        return UsageError(f"{self._path}, {unit} {line_number}, is not a result row{cause}; {_FORMAT_HINT}")


class _HeadRecorder(Iterator[str]):
    """Passes lines through and records the first ones, which include the header in its original case."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.head_lines: list[str] = []
        self._lines = lines

    def __next__(self) -> str:
        line = next(self._lines)
        if len(self.head_lines) < _MAX_HEADER_LINES:
            self.head_lines.append(line)
        return line


def _has_builtin_embedding(record: Record) -> bool:
    """dop-rt writes `embedding` before `run`. After it, it is a field that the user appended."""
    if record.get("embedding") is None:
        return False
    is_before_run = next(name for name in record if name in ("embedding", "run")) == "embedding"
    return is_before_run or is_embedding_run(record.get("run"))
