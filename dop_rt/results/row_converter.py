"""Convert the records of a results file to rows: validate them, restore their types, and apply the user's edits."""

import json
import math
import re
from itertools import count
from pathlib import Path
from typing import Any

from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, LabelMatcher, unescape_cell
from dop_rt.data.directory_names import NONE_OF_THESE
from dop_rt.errors import UsageError
from dop_rt.results.formats import CSV_COLUMNS, Row, is_embedding_run
from dop_rt.results.label_edits import CHECKSUM_PATTERN, apply_label_edit, format_checksum
from dop_rt.results.metadata import RunMetadata
from dop_rt.results.migration import infer_checksum, migrate_csv_cells

_INTEGRAL_FLOAT = re.compile(r"\A(-?[0-9]+)\.0\Z")


class RowConverter:
    """An invalid record raises `ValueError`, `TypeError` or `KeyError`. The arguments are those of `RecordParser`."""

    def __init__(self, path: Path, metadata: RunMetadata | None, multi_label: bool) -> None:
        self._path = path
        self._metadata = metadata
        self._multi_label = multi_label
        self._label_matcher = LabelMatcher(metadata.labels if metadata else ())

    def convert_cells(self, cells: dict[str, str], has_shard_columns: bool) -> Row:
        """Convert a CSV record to the JSON fields. Numbers are still strings."""
        cells = migrate_csv_cells(cells)
        row: Row = {name: unescape_cell(cell) or None for name, cell in cells.items() if name in CSV_COLUMNS}
        row["path"] = _unescape_path(cells, "path")
        row["file"] = _unescape_path(cells, "file")
        if cells.get("best") == "" and cells["score"]:
            if not cells.get("run"):  # such as a spreadsheet's row of totals
                raise KeyError("run")
            hint = "pandas erases None, NA and similar values unless it reads with keep_default_na=False"
            raise UsageError(f"{self._path}: the label of {cells['path']} has been erased; {hint}")

        best_label = row.pop("best", None)
        row["top"] = [] if best_label is None else [{"label": best_label, "score": row["score"]}]
        for rank in count(2):
            score = cells.get(f"score_{rank}")
            if not score:
                break
            if label := cells.get(f"label_{rank}"):
                row["top"].append({"label": unescape_cell(label), "score": score})

        # pandas writes 1 as 1.0 in a column that has an empty cell, which also corrupts integer labels. If the labels
        # are known, `LabelMatcher` restores them. Otherwise `best` or `views` shows that it happened.
        if not self._label_matcher.labels:
            if str(row["label"]) == f"{best_label}.0":
                row["label"] = best_label
            elif cells.get("views", "").endswith(".0"):
                for entry in (row, *row["top"]):
                    entry["label"] = entry["label"] and _INTEGRAL_FLOAT.sub(r"\1", entry["label"])

        if self._multi_label and "labels" in cells:
            row["labels"] = self._parse_labels_cell(cells["labels"].strip())
        if has_shard_columns and cells.get("shard"):
            row |= {name: text for name in ("shard", "member") if (text := _unescape_path(cells, name))}
            row |= {"row": int(_parse_number(cells["row"]))} if cells["row"] else {}
            row |= {"columns": json.loads(cells["columns"])} if cells["columns"] else {}
        if cell := cells.get("dataset_label"):  # a user column that `dop-rt eval -o` writes and the report shows
            is_list = self._multi_label and cell.startswith("[")
            row["dataset_label"] = self._parse_labels_cell(cell) if is_list else unescape_cell(cell)
        return row

    def _parse_labels_cell(self, cell: str) -> object:
        """Parse a JSON list, or the labels that the user typed instead, separated by commas or semicolons."""
        if self._parse_label(cell) in self._label_matcher.labels:
            return [cell]
        if not cell.startswith("["):
            return [text.strip() for text in re.split(";" if ";" in cell else ",", cell)]
        try:
            return json.loads(cell)
        except ValueError:
            raise ValueError('its labels are not a JSON list such as ["dog", "cat"]') from None

    def normalize_row(self, row: Row) -> Row:
        """Validate `row`, convert its values to their types, and remove its empty optional fields."""
        if not row["path"]:
            raise ValueError("field 'path' is empty")
        for name in ("file", "error", "stamp", "content"):  # CSV and pandas give every row every field
            if not row.get(name):
                row.pop(name, None)
        if is_embedding_run(row.get("run")):
            return row
        labels = row.pop("labels", None)
        if self._multi_label and labels is not None:
            if not isinstance(labels, list):
                raise TypeError("field 'labels' is not a list")
            row["labels"] = list(filter(None, map(self._parse_label, labels)))
        checksum = CHECKSUM_PATTERN.fullmatch(str(row.get("label_checksum")))
        if not checksum or ("labels" in row and not checksum["labels"]):  # absent, or truncated by a killed run
            row.pop("label_checksum", None)
        if "error" in row:
            return self._normalize_error_row(row)
        row["label"] = self._parse_label(row["label"])
        row["score"] = _parse_number(row["score"])
        row["top"] = [
            {"label": self._parse_label(entry["label"]), "score": _parse_number(entry["score"])}
            for entry in row.get("top") or ()
        ]
        if row.get("cosine") is not None:
            row["cosine"] = _parse_number(row["cosine"])
        if row.get("views") is not None:
            row["views"] = int(_parse_number(row["views"]))
        apply_label_edit(row, row.get("label_checksum") or infer_checksum(row, self._metadata))
        return row

    def _normalize_error_row(self, row: Row) -> Row:
        row["label"] = self._parse_label(row.get("label"))
        if self._multi_label:
            row.setdefault("labels", [])
        apply_label_edit(row, row.get("label_checksum") or format_checksum(None, []))
        if not row["label"]:  # clearing the label undoes the edit
            row.pop("label_checksum", None)
        return {name: value for name, value in row.items() if value not in (None, [])}

    def _parse_label(self, value: object) -> str | None:
        if value is None:
            return None
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        label = self._label_matcher.restore(text)
        is_empty = label not in self._label_matcher.labels and label.strip() in ("", NONE_OF_THESE)
        return None if is_empty else label


def _unescape_path(cells: dict[str, str], name: str) -> str:
    return unescape_cell(cells.get(name, ""), LITERAL_BACKSLASH_PATHS)


def _parse_number(value: Any) -> float:
    """Return `value` as a finite float. A string may have a decimal comma."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        if math.isfinite(number):
            return number
    except (ValueError, TypeError):
        pass
    raise ValueError(f"{value or ''!r:.40} is not a number")
