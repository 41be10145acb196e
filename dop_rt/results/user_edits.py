"""Carry the labels and columns that the user edited from old rows to the new rows of the same images.

An edit belongs to the image's content. One that no row holds is saved in a backup file, from which it is restored when
the content is classified again.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from operator import eq
from pathlib import Path

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.locations import is_missing
from dop_rt.errors import UsageError
from dop_rt.results.fingerprints import get_content_key
from dop_rt.results.formats import Row
from dop_rt.results.label_edits import get_labels, is_label_edited
from dop_rt.results.records import Record, RecordParser
from dop_rt.utils.logging import logger

_MAX_LOGGED_EDITS = 5
_BACKUP_FIELDS = ("file", "content", "error", "labels", "fields", "is_orphan")


@dataclass(eq=False)
class Edit:
    """What the user changed in one row. `_BACKUP_FIELDS` are the JSON keys of the backup file."""

    file: str  # the image's canonical path
    content: str | None  # None in an error row and in version 1
    error: str | None
    labels: list[str] | None  # None if they were not edited; empty for "none of these"
    fields: Row  # the non-empty values of the user's columns or JSON fields
    is_orphan: bool = False  # its row was removed, so `file` may now be another image
    row_index: int | None = None  # None if it comes from the backup file or from an overwritten row
    are_labels_carried: bool = False
    are_fields_carried: bool = False

    @property
    def content_key(self) -> str:
        return get_content_key(self.file, self.content, self.error)

    def describe(self) -> str:
        values = self.fields.items() if self.labels is None else [("label", self.labels), *self.fields.items()]
        return escape_unprintable(", ".join(f"{name}={value!r}" for name, value in values))


def extract_edit(parser: RecordParser, line_number: int, record: Record, file: str) -> Edit | None:
    """Return the user's edit of `record`, whose image has the canonical path `file`, or None if there is none."""
    labels = None
    if not parser.has_model_labels(record) and is_label_edited(row := parser.parse_row(line_number, record)):
        labels = get_labels(row)
    fields = parser.get_user_fields(record)
    if labels is None and not fields:
        return None
    return Edit(file, record.get("content") or None, parser.get_text(record, "error") or None, labels, fields)


def get_backup_path(results_path: Path) -> Path:
    """Return the path of the backup file of `results_path`, in which symbolic links must be resolved."""
    return results_path.with_name(f".{results_path.name}.dop-rt-edits.jsonl")


def load_backup(path: Path) -> list[Edit]:
    """Read the backup file at `path`, which need not exist. Raise `UsageError` if it is invalid."""
    try:
        return [Edit(**json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError):
        raise UsageError(f"{path} is not a valid backup of edits; repair it, or move it away") from None


def format_backup(edits: Iterable[Edit]) -> Iterator[str]:
    """Yield the lines of a backup file."""
    return (json.dumps({name: getattr(edit, name) for name in _BACKUP_FIELDS}) + "\n" for edit in edits)


@dataclass
class InheritedEdits:
    """The old edits that one new row takes its labels and its fields from. In each list, the last one wins."""

    label_edits: list[Edit]
    field_edits: list[Edit]

    def mark_carried(self) -> None:
        """Record that the new row has been written."""
        for edit in self.label_edits:
            edit.are_labels_carried = True
        for edit in self.field_edits:
            edit.are_fields_carried = True


class EditIndex:
    """Finds the edits that a new row inherits. It is falsy if there are no edits.

    Args:
        edits: Those of the backup file, and then those of the existing rows.
        run_labels: The labels of the run. An edit with any other label is carried only while the run id is unchanged.
        multi_label: Whether a row can have several labels.
        user_columns: The user's columns that new rows have, or None if they can have any field.
    """

    def __init__(
        self,
        edits: Iterable[Edit] = (),
        run_labels: Collection[str] = (),
        multi_label: bool = False,
        user_columns: Collection[str] | None = None,
    ) -> None:
        self.multi_label = multi_label
        self._edits = list(edits)
        self._run_labels = set(run_labels)
        self._user_columns = None if user_columns is None else set(user_columns)
        self._edits_by_file = defaultdict[str, list[Edit]](list)
        self._edits_by_content = defaultdict[str, list[Edit]](list)
        for edit in self._edits:
            self._edits_by_file[edit.file].append(edit)
            if edit.content or (edit.error and not edit.is_orphan):
                self._edits_by_content[edit.content_key].append(edit)

    def __bool__(self) -> bool:
        return bool(self._edits)

    def find_edits(self, row: Row, file: str) -> InheritedEdits:
        """Return the edits of the same image as `row`, a new row for the canonical path `file`."""
        content = row.get("content")
        edits = [
            edit
            for edit in self._edits_by_file.get(file, ())
            if (edit.content == content if edit.content else not edit.is_orphan)
        ]
        edits = edits or self._find_moved_edits(get_content_key(file, content, row.get("error")), file)
        return InheritedEdits(list(filter(self._has_valid_labels, edits)), list(filter(self._has_valid_fields, edits)))

    def find_edits_of_previous_content(self, file: str) -> list[Edit]:
        """Return the edits with fields whose image was at `file` and has not been found at another path.

        The image may have been retouched, so its fields stay. Its labels do not, because it may also be a new image.
        """
        edits = self._edits_by_file.get(file, ())
        return [e for e in edits if self._has_valid_fields(e) and not (e.is_orphan or e.are_fields_carried)]

    def list_backup_edits(self, is_row_dropped: Callable[[int], bool]) -> list[Edit]:
        """Return copies of the edits, or of the parts of them, that no row holds once the dropped rows are removed."""
        detached_edits, live_edits = [], []
        for edit in self._edits:
            if edit.row_index is not None and not is_row_dropped(edit.row_index):
                live_edits.append(edit)
                continue
            labels, fields = None if edit.are_labels_carried else edit.labels, edit.fields
            if labels is not None or (fields and not edit.are_fields_carried):
                detached_edits.append(replace(edit, labels=labels, fields={} if edit.are_fields_carried else fields))
        if not detached_edits:
            return []
        # A killed run leaves an edit both in a new row and in the old row or the backup file.
        live_values = {(edit.content_key, edit.describe()) for edit in live_edits}
        return [edit for edit in detached_edits if (edit.content_key, edit.describe()) not in live_values]

    def _find_moved_edits(self, content_key: str, file: str) -> list[Edit]:
        """Return the edits of an identical image that has left its path. Of several, take the most similar path."""
        edits = self._edits_by_content.get(content_key, [])
        old_files = dict.fromkeys(edit.file for edit in reversed(edits))
        for old_file in sorted(old_files, key=lambda path: _get_path_distance(path, file)):
            if is_missing(old_file) or (edits[0].content and try_compute_content_id(old_file) != content_key):
                return [edit for edit in edits if edit.file == old_file]
        return []

    def _has_valid_labels(self, edit: Edit) -> bool:
        if edit.labels is None or (len(edit.labels) > 1 and not self.multi_label):
            return False
        return edit.row_index is not None or self._run_labels.issuperset(edit.labels)

    def _has_valid_fields(self, edit: Edit) -> bool:
        return bool(edit.fields) and (self._user_columns is None or self._user_columns.issuperset(edit.fields))


def _get_path_distance(old_path: str, new_path: str) -> tuple[int, int]:
    """Return a sort key that prefers the `old_path` with the longest common suffix, and then the shallowest one."""
    old_parts, new_parts = old_path.split(os.sep), new_path.split(os.sep)
    common_part_count = sum(takewhile(bool, map(eq, reversed(old_parts), reversed(new_parts))))
    return -common_part_count, len(old_parts)


def list_pending_field_names(edits: Iterable[Edit]) -> list[str]:
    """Return the names of the fields that the rows of an unfinished `--overwrite` run have yet to inherit."""
    return list(dict.fromkeys(chain.from_iterable(edit.fields for edit in edits if not edit.is_orphan)))


def log_orphans(edits: list[Edit], backup_path: Path) -> None:
    """Warn that `edits` are no longer in the results file."""
    for edit in edits[:_MAX_LOGGED_EDITS]:
        logger.warning("no row holds your edit of %s: %s", escape_unprintable(edit.file), edit.describe())
    if edits:
        logger.warning(
            "the edits of %s images that were removed or changed, or whose label is not in this run, are saved in %s",
            f"{len(edits):,}",
            backup_path,
        )
