"""The journal of a Parquet results file: the rows that have not been merged into it yet, as JSON Lines.

A Parquet file cannot be appended to. The journal's first line identifies the version of the file that it continues, so
a journal is ignored once it has been merged, or once another program has replaced the file.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dop_rt.results.formats import Row

_MAGIC = b"PAR1"
_HASHED_TAIL_BYTES = 2**16  # the end of the footer, which has the offsets and statistics of the last row groups

_encode_ascii_json = json.JSONEncoder(check_circular=False).encode


class ParquetFormat:
    """Formats rows for the journal. An embedding is base64-encoded, which is much faster than decimal text.

    Args:
        multi_label: Include the `labels` column.
        has_embeddings: Include the `embedding` column.
    """

    header = ""

    def __init__(self, multi_label: bool = False, has_embeddings: bool = False) -> None:
        self.multi_label = multi_label
        self.has_embeddings = has_embeddings

    def format_row(self, row: Row, user_fields: Row | None = None) -> str:
        if "embedding" in row:
            row = row | {"embedding": base64.b64encode(row["embedding"].tobytes()).decode()}
        return _encode_ascii_json(row | user_fields if user_fields else row) + "\n"


def is_parquet_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def get_journal_path(results_path: Path) -> Path:
    """Return the path of the journal of `results_path`, after resolving symbolic links."""
    results_path = results_path.resolve()
    return results_path.with_name(f".{results_path.name}.dop-rt-journal")


def compute_journal_header(results_path: Path) -> bytes:
    """Return the first line of a journal that continues the current version of `results_path`."""
    with results_path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _HASHED_TAIL_BYTES))
        return f"dop-rt journal 1 {size} {hashlib.sha256(file.read()).hexdigest()}\n".encode()


def iter_journal_lines(results_path: Path) -> Iterator[bytes]:
    """Yield the rows of the journal, up to one that a kill has truncated or a power failure has left unwritten."""
    with suppress(FileNotFoundError), get_journal_path(results_path).open("rb") as file:
        if file.readline() != compute_journal_header(results_path):
            return
        for line in file:
            if not line.endswith(b"}\n") or b"\0" in line:
                return
            yield line
