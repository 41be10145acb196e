"""Serialize result rows as JSON Lines, CSV or a table. A row is one line, unless a user's CSV cell has a newline."""

import csv
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Protocol

from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, UNPRINTABLE, escape_cell, escape_unprintable
from dop_rt.data.directory_names import NONE_OF_THESE

Row = dict[str, Any]

# The CSV columns before and after the ranked ones (label_2, score_2, label_3, ...).
_LEADING_COLUMNS = ("path", "label", "score", "cosine", "style", "views", "backbone", "error", "run")
_TRAILING_COLUMNS = ("best", "labels", "file", "content", "stamp", "label_checksum")

CSV_COLUMNS = frozenset((*_LEADING_COLUMNS, *_TRAILING_COLUMNS))
SHARD_FIELDS = ("shard", "member", "row", "columns")
EMBEDDING_RUN_PREFIX = "e"  # of the run id of `dop-rt embed`

_FORMAT_BY_EXTENSION = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".parquet": "parquet", ".txt": "table"}

_MAX_LABEL_COLUMN_WIDTH = 30

_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_format_csv_line = csv.writer(SimpleNamespace(write=str)).writerow  # `writerow` returns the result of `write`


def get_format_name(path: PurePath) -> str | None:
    """Return the format that the extension of `path` selects, or None."""
    return _FORMAT_BY_EXTENSION.get(path.suffix.lower())


def is_embedding_run(run_id: object) -> bool:
    """Return whether rows with `run_id` have an embedding instead of a prediction."""
    return isinstance(run_id, str) and run_id.startswith(EMBEDDING_RUN_PREFIX)


def list_builtin_columns(top_k: int, multi_label: bool, has_shards: bool = False) -> list[str]:
    """Return the CSV columns that dop-rt writes, in order. Any other column is the user's."""
    ranked_columns = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "score")]
    trailing_columns = [name for name in _TRAILING_COLUMNS if multi_label or name != "labels"]
    return [*_LEADING_COLUMNS, *ranked_columns, *(SHARD_FIELDS if has_shards else ()), *trailing_columns]


def get_builtin_json_fields(multi_label: bool) -> set[str]:
    """Return the JSON fields that dop-rt writes. Any other field is the user's."""
    return {"top", *list_builtin_columns(1, multi_label)} - {"best"}


def format_json(value: object) -> str:
    """Return `value` as JSON in which only control characters, line separators and surrogates are escaped."""
    text = _encode_json(value)
    is_printable = "\x7f" not in text if text.isascii() else text.isprintable()
    return text if is_printable else UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _format_embedding(embedding: Any) -> str:
    """Return a JSON list with the shortest decimal for each float32. The json module is 15 times slower."""
    import orjson

    return orjson.dumps(embedding, option=orjson.OPT_SERIALIZE_NUMPY).decode()


@lru_cache(4096)  # labels, styles and backbone names repeat in every row
def _escape_text(text: str | None) -> str | None:
    return text and escape_cell(text)


def _escape_path(path: str | None) -> str | None:
    return path and escape_cell(path, LITERAL_BACKSLASH_PATHS)


class RowFormat(Protocol):
    header: str
    has_embeddings: bool  # whether every row that is not an error row must have `embedding`

    def format_row(self, row: Row, user_fields: Row | None = None) -> str:
        """Return `row` as a terminated line. `user_fields` holds the values that the user added to the row."""


class JsonLinesFormat:
    header = ""

    def __init__(self, has_embeddings: bool = False) -> None:
        self.has_embeddings = has_embeddings

    def format_row(self, row: Row, user_fields: Row | None = None) -> str:
        fields = row
        if user_fields:  # the user may have added a field with the name of one that only some rows have
            optional_names = row.keys() & ("embedding", *SHARD_FIELDS)
            fields = row | {
                f"{name} (user)" if name in optional_names and row[name] is not value else name: value
                for name, value in user_fields.items()
            }
        if not hasattr(row.get("embedding"), "dtype"):  # a list if the row was read from a file
            return format_json(fields) + "\n"
        line = format_json(fields | {"embedding": None})
        return line.replace('"embedding": null', f'"embedding": {_format_embedding(row["embedding"])}', 1) + "\n"


class CsvFormat:
    """CSV whose text cells are escaped, so that a spreadsheet does not evaluate them.

    Args:
        top_k: The number of ranked labels that get columns.
        byte_order_mark: Start the header with a byte-order mark, which Excel needs to detect UTF-8.
        multi_label: Include the `labels` column.
        user_columns: The columns that the user added. They come last, and their cells are written back unescaped.
        has_shards: Include the columns `shard`, `member`, `row` and `columns`.
    """

    has_embeddings = False

    def __init__(
        self,
        top_k: int = 1,
        byte_order_mark: bool = False,
        multi_label: bool = False,
        user_columns: Sequence[str] = (),
        has_shards: bool = False,
    ) -> None:
        self.has_shards = has_shards
        self._top_k = top_k
        self._byte_order_mark = byte_order_mark
        self._multi_label = multi_label
        self.builtin_columns = list_builtin_columns(top_k, multi_label, has_shards)
        self.user_columns = user_columns
        self.header = ("\ufeff" if byte_order_mark else "") + _format_csv_line([*self.builtin_columns, *user_columns])

    def with_user_columns(self, file_columns: Iterable[str], has_shards: bool = False) -> "CsvFormat":
        """Return a copy of this format that also preserves those of `file_columns` that it does not write.

        `has_shards` adds the columns of shards. They are omitted if one of `file_columns` has the same name.
        """
        names = dict.fromkeys(file_columns)
        has_shards = (has_shards or self.has_shards) and names.keys().isdisjoint(SHARD_FIELDS)
        builtin_columns = set(list_builtin_columns(self._top_k, self._multi_label))
        user_columns = [name for name in names if name not in builtin_columns]
        return CsvFormat(self._top_k, self._byte_order_mark, self._multi_label, user_columns, has_shards)

    def format_row(self, row: Row, user_fields: Row | None = None) -> str:
        top = row.get("top", ())
        cells = [
            _escape_path(row["path"]),
            _escape_text(row.get("label")),
            row.get("score"),
            row.get("cosine"),
            _escape_text(row.get("style")),
            row.get("views"),
            _escape_text(row.get("backbone")),
            _escape_text(row.get("error")),
            row.get("run"),
        ]
        for entry in top[1 : self._top_k]:
            cells += (_escape_text(entry["label"]), entry["score"])
        cells += [None] * (len(_LEADING_COLUMNS) + 2 * (self._top_k - 1) - len(cells))
        if self.has_shards:
            cells += (_escape_path(row.get("shard")), _escape_path(row.get("member")), row.get("row"))
            cells.append(format_json(row["columns"]) if "columns" in row else None)
        cells.append(_escape_text(top[0]["label"]) if top else None)
        if self._multi_label:
            cells.append(format_json(row["labels"]) if "labels" in row else None)
        cells += (_escape_path(row.get("file")), row.get("content"), row.get("stamp"), row.get("label_checksum"))
        if self.user_columns:
            cells += map((user_fields or {}).get, self.user_columns)
        return _format_csv_line(cells)


class TableFormat:
    """A human-readable table. The path comes after the aligned columns, because its width is not known in advance.

    Args:
        labels: All labels, which determine the width of the first column.
        show_runners_up: Append the other top-k labels and their scores to each line.
        multi_label: Show every label that passes the threshold.
    """

    has_embeddings = False

    def __init__(self, labels: Sequence[str], show_runners_up: bool, multi_label: bool = False) -> None:
        longest_lengths = sorted(map(len, labels))[-3 if multi_label else -1 :]
        joined_length = sum(longest_lengths) + len("; ") * (len(longest_lengths) - 1)
        self._label_width = min(_MAX_LABEL_COLUMN_WIDTH, max(len(NONE_OF_THESE), joined_length))
        self._show_runners_up = show_runners_up
        self._multi_label = multi_label
        self.header = self._format_line("labels" if multi_label else "label", "score", "views", "path")

    def format_row(self, row: Row, user_fields: Row | None = None) -> str:
        if "error" in row:
            return self._format_line("error", "", "", f"{row['path']}: {row['error']}")
        single_label = [] if row["label"] is None else [row["label"]]
        labels = row["labels"] if self._multi_label else single_label
        path = row["path"]
        if self._show_runners_up and (runners_up := row["top"][max(1, len(labels)) :]):
            path += "  (then " + ", ".join(f"{entry['label']} {entry['score']:.3f}" for entry in runners_up) + ")"
        return self._format_line("; ".join(labels) or NONE_OF_THESE, f"{row['score']:.3f}", row["views"], path)

    def _format_line(self, label: str, score: str, views: object, path: str) -> str:
        return escape_unprintable(f"{label:<{self._label_width}}  {score:>5}  {views:>5}  {path}") + "\n"
