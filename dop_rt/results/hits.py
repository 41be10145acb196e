"""Serialize the rows of `dop-rt search`."""

import csv
import io
import os
import re
from collections.abc import Sequence

from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, escape_cell, escape_unprintable
from dop_rt.results.formats import SHARD_FIELDS, Row, format_json
from dop_rt.utils.logging import logger

# The first bytes of hits.html. They identify an existing file as a page that may be replaced, so do not change them.
HITS_PAGE_MARK = b"<!doctype html>\n<!-- dop-rt search -->"

_LINE_BREAK = re.compile(r"[\r\n]")


def format_hits(rows: Sequence[Row], format_name: str, byte_order_mark: bool = False) -> bytes:
    """Return `rows` in a `--format` of `dop-rt search` other than html. `byte_order_mark` applies to CSV."""
    columns = ["path", "cosine", *(SHARD_FIELDS if any("shard" in row for row in rows) else ())]
    match format_name:
        case "paths":
            return b"".join(_encode_path(_escape_line_breaks(row["path"])) + b"\n" for row in rows)
        case "paths0":
            return b"".join(_encode_path(row["path"]) + b"\0" for row in rows)
        case "table":
            lines = [f"{row['cosine']:6.3f}  {escape_unprintable(row['path'])}\n" for row in rows]
            return "".join(["cosine  path\n", *lines]).encode()
        case "jsonl":
            return "".join(format_json(row) + "\n" for row in rows).encode()
        case "csv":
            text = io.StringIO()
            csv.writer(text).writerows([columns, *([_format_cell(row.get(name)) for name in columns] for row in rows)])
            return text.getvalue().encode("utf-8-sig" if byte_order_mark else "utf-8")
    from dop_rt.results.parquet_file import serialize_rows  # deferred: it imports pyarrow

    return serialize_rows(rows, columns)


def _encode_path(path: str) -> bytes:
    """Return the bytes of `path`, in a form that another program does not take for an option."""
    return os.fsencode(os.path.join(os.curdir, path) if path.startswith("-") else path)


def _escape_line_breaks(path: str) -> str:
    """A reader of lines would take the parts of such a path for other files."""
    if not _LINE_BREAK.search(path):
        return path
    logger.warning("%r has a line break, so it is escaped; use --format paths0 for the exact name", path)
    return escape_unprintable(path)


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_cell(value, LITERAL_BACKSLASH_PATHS)
    return format_json(value) if isinstance(value, dict) else value
