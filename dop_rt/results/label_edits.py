"""Detect a label that the user edited in a results file, by the row's `label_checksum`.

The field is `SOURCE-CRC`, or `SOURCE-CRC-CRC` in a multi-label row. `SOURCE` is `model` or `user`, and the CRCs are
those of `label` and `labels` when dop-rt wrote the row. The format is stored in results files and must not change.
"""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

from dop_rt.data.csv_escaping import LabelMatcher
from dop_rt.results.formats import Row

CHECKSUM_PATTERN = re.compile(r"(?:model|user)-[0-9a-f]{8}(?:-(?P<labels>[0-9a-f]{8}))?")


def _compute_crc(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


@lru_cache(4096)
def _compute_label_crc(label: str | None) -> str:
    return _compute_crc(label or "")


def format_checksum(label: str | None, labels: Sequence[str] | None, source: str = "model") -> str:
    """Return a row's `label_checksum`. `labels` is None in a single-label row."""
    checksum = f"{source}-{_compute_label_crc(label)}"
    return checksum if labels is None else checksum + "-" + _compute_crc("\n".join(labels))


def get_labels(row: Row) -> list[str]:
    """Return the labels of a single-label or multi-label row. The list is empty for "none of these"."""
    return row.get("labels") or ([row["label"]] if row.get("label") else [])


def is_label_edited(row: Row) -> bool:
    """Return whether the labels of `row`, which `ResultsReader` yielded, are the user's rather than the model's."""
    return str(row.get("label_checksum")).startswith("user-")


def set_user_labels(row: Row, labels: list[str], multi_label: bool) -> None:
    """Set the labels of `row`, and mark them as the user's."""
    row["label"] = labels[0] if labels else None
    if multi_label:
        row["labels"] = labels
    row["label_checksum"] = format_checksum(row["label"], labels if multi_label else None, "user")


def apply_label_edit(row: Row, checksum: str) -> None:
    """If `label` or `labels` differs from `checksum`, make the other agree with it, and mark both as the user's.

    An edited `label` replaces all of `labels`. If both were edited, `label` is added to `labels`.
    """
    _, label_crc, *labels_crc = checksum.split("-")
    label, labels = row["label"], row.get("labels")
    if label and label_crc != _compute_label_crc(label):
        label = row["label"] = label.strip()
    if label and labels and label not in labels:  # a spreadsheet reformats `label`, but not the list
        label = row["label"] = LabelMatcher(labels).restore(label)
    has_label_changed = label_crc != _compute_label_crc(label)
    edited_labels = [label] if label and has_label_changed else []
    if labels is not None and labels_crc != [_compute_crc("\n".join(labels))]:
        set_user_labels(row, list(dict.fromkeys(edited_labels + labels)), multi_label=True)
    elif has_label_changed:
        set_user_labels(row, edited_labels, multi_label=labels is not None)
