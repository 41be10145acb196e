"""Compatibility with results files in older formats. No other module checks the format version.

Version 2 (dop-rt 0.2.0) differs from the current version 3 only in that its rows have no `label_checksum`.

Version 1 (dop-rt 0.1.0) differs from version 2 as follows:

- It has no sidecar, and its rows have no `file`, `content` or `stamp`. These cannot be reconstructed, and readers
  treat them as optional anyway, because version 2 omits them from error rows.
- Its CSV files have no `best` column.
- Its CSV files do not double a backslash that would be read as an escape sequence.
- It was written by a different method, so it can be read but not resumed.
"""

from dop_rt.config.thresholds import Thresholds, get_default_min_score
from dop_rt.data.csv_escaping import escape_cell, escape_unprintable, unescape_cell
from dop_rt.errors import UsageError
from dop_rt.results.formats import Row
from dop_rt.results.label_edits import format_checksum, get_labels
from dop_rt.results.metadata import RunMetadata


def _is_version_1(record: Row) -> bool:
    """Return whether `record`, a CSV record or a JSON record that is not an error row, is in version 1."""
    return "file" not in record


def migrate_csv_cells(cells: dict[str, str]) -> dict[str, str]:
    """Return the cells of a CSV record, by column name, as the current version would have written them.

    `best` cannot be reconstructed for a "none of these" row, whose `top` therefore lacks its first entry.
    """
    if _is_version_1(cells):
        cells = cells | {
            name: escape_cell(unescape_cell(cell, True))
            for name, cell in cells.items()
            if "\\" in cell and name not in ("path", "labels")  # see `list_path_variants`; `labels` is JSON
        }
    if "best" not in cells and cells["label"]:
        cells = cells | {"best": cells["label"]}
    return cells


def infer_checksum(row: Row, metadata: RunMetadata | None) -> str:
    """Return the `label_checksum` that a prediction row would have had, judging by its scores and the thresholds."""
    labels = _infer_model_labels(row, metadata)
    return format_checksum(labels[0] if labels else None, labels if "labels" in row else None)


def _infer_model_labels(row: Row, metadata: RunMetadata | None) -> list[str]:
    """Return the labels that the model gave `row`. Where the row cannot tell, assume that they were not edited."""
    labels, top = get_labels(row), row["top"]
    if not top:
        return labels
    if "labels" not in row:
        has_passed = bool(labels)
        if metadata and row.get("cosine") is not None:
            thresholds = metadata.thresholds
            has_passed = thresholds.passes_score(top[0]["label"], row["score"]) and thresholds.passes_cosine(
                row["cosine"]
            )
        return [top[0]["label"]] if has_passed else []

    labels = row["labels"]
    is_consistent = row["label"] == next(iter(labels), None)
    if is_consistent and not metadata:
        return list(labels)
    thresholds = metadata.thresholds if metadata else Thresholds(get_default_min_score(multi_label=True))
    model_labels = [entry["label"] for entry in top if thresholds.passes_score(entry["label"], entry["score"])]
    if len(model_labels) == len(top):  # labels below --top-k may have passed too
        model_labels += labels[len(top) :]
    if metadata and metadata.min_cosine > -1:  # the row has no cosine for each label, so any may have failed
        model_labels = [label for label in model_labels if label == row["label"] or label in labels]
    return model_labels


def list_path_variants(path: str) -> tuple[str, str]:
    """Return the file names that a row's `path` can denote, most likely first.

    In a version 1 CSV file, `\\n` in a path is either an escaped newline or those two characters. Only the file system
    can tell which.
    """
    return path, escape_unprintable(path)


def check_version_is_resumable(record: Row) -> None:
    """Raise `UsageError` if `record`, which is not an error row, is in a version that cannot be resumed."""
    if _is_version_1(record):
        raise UsageError("an earlier dop-rt version wrote it, and this version's predictions would not match its rows")
