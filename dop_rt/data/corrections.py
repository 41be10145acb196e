"""Read a corrections file: a CSV with the columns `path` and `label`, and optionally `content`.

A correction belongs to an image's content. It applies wherever that content is, and never to other content at its path.
"""

import difflib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.content_id import CONTENT_ID_PATTERN, try_compute_content_id
from dop_rt.data.content_id_cache import ContentIdCache
from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, LabelMatcher, unescape_cell
from dop_rt.data.directory_names import NONE_OF_THESE
from dop_rt.data.locations import get_containing_file, is_url, redact_url
from dop_rt.data.sort_history import SortHistory, normalize_unicode
from dop_rt.data.tables import read_table
from dop_rt.errors import UsageError

_REQUIRED_COLUMNS = ("path", "label")


class Correction(NamedTuple):
    """The labels that the user gave one image."""

    path: str  # absolute, with links resolved in its directory; the image may no longer be there
    content_id: str | None  # from the `content` column, or else inferred; None if the image cannot be found
    labels: tuple[str, ...]  # empty for "none of these"
    line_number: int  # of its first row
    matches_by_path: bool  # it has no `content` cell, and nothing shows that its image has been replaced


class Corrections:
    """The corrections of one file, which `load_corrections` returns. Iteration yields each `Correction` in order."""

    def __init__(self, corrections: Iterable[Correction] = ()) -> None:
        self._corrections = list(corrections)
        self._by_content = {correction.content_id: correction for correction in self if correction.content_id}
        self._by_path = defaultdict[str, list[Correction]](list)
        for correction in self:
            self._by_path[normalize_unicode(correction.path)].append(correction)

    def __iter__(self) -> Iterator[Correction]:
        return iter(self._corrections)

    def __len__(self) -> int:
        return len(self._corrections)

    def find_correction(self, path: str, content_id: str | None) -> Correction | None:
        """Return the correction of an image, or None. This is cheap enough to call for every row.

        Args:
            path: The image's absolute path, with links resolved in its directory (`PathResolver.canonicalize`).
            content_id: The row's `content`. If it is None and a correction names `path`, the file is hashed.
        """
        if content_id and (correction := self._by_content.get(content_id)):
            return correction
        for correction in reversed(self._by_path.get(normalize_unicode(path), ())):
            if correction.path != path and _are_distinct_files(correction.path, path):
                continue
            if correction.matches_by_path:
                return correction
            if not content_id and try_compute_content_id(path) in (None, correction.content_id):
                return correction
        return None


def load_corrections(
    path: str | os.PathLike[str], labels: Collection[str] = (), history: SortHistory | None = None
) -> Corrections:
    """Read a corrections file. Rows with the same `path` and `content` give one image several labels.

    Args:
        path: The corrections file. A relative image path in it is resolved against the file's directory, and then
            against the working directory.
        labels: The known label names. A cell that unambiguously matches one, such as `Dog` for `dog` or a
            spreadsheet's `7` for `007`, is returned as that name. Any other label is returned unchanged.
        history: Identifies the image of a row that has no `content`. By default it searches beside `path`.

    Raises:
        UsageError: A column is missing, a row is malformed, or identical images have different labels.
    """
    history = history or SortHistory([Path(path).absolute().parent])
    saved_ns = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
    content_ids = ContentIdCache()
    corrections = [
        correction if correction.content_id else _infer_content_id(correction, history, content_ids, saved_ns)
        for correction in _parse_rows(path, LabelMatcher(labels), history)
    ]
    first_by_content: dict[str, Correction] = {}
    for correction in corrections:
        first = first_by_content.setdefault(correction.content_id, correction) if correction.content_id else correction
        if set(first.labels) != set(correction.labels):
            raise UsageError(
                f"{path}, lines {first.line_number} and {correction.line_number}: {first.path} and {correction.path} "
                "have identical content but different labels; delete the lines of one of them"
            )
    return Corrections(corrections)


def read_corrections(path: str | os.PathLike[str], labels: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
    """Return the labels by absolute image path, ignoring `content`. To match images, use `load_corrections`."""
    history = SortHistory([Path(path).absolute().parent])
    return {correction.path: correction.labels for correction in _parse_rows(path, LabelMatcher(labels), history)}


def find_nearest_label(label: str, known_labels: Collection[str]) -> str:
    """Return the one of `known_labels` whose spelling is most like `label`, for an error message."""
    return next(iter(difflib.get_close_matches(label, known_labels, n=1, cutoff=0)), NONE_OF_THESE)


def _parse_rows(path: str | os.PathLike[str], matcher: LabelMatcher, history: SortHistory) -> list[Correction]:
    table = read_table(path, _REQUIRED_COLUMNS)
    if any(table.header.count(name) != 1 for name in _REQUIRED_COLUMNS):
        raise UsageError(f"{path} is not a corrections file; it needs one column named path and one named label")
    base_directory = Path(path).absolute().parent
    corrections: dict[tuple[str, str | None], Correction] = {}  # until the end, the label "" is "none of these"
    for line_number, cells in table.rows:
        location = f"{path}, line {line_number}"
        row = dict(zip(table.header, cells, strict=False))
        if any(map(str.strip, cells[len(table.header) :])):
            raise UsageError(f"{location} has more cells than the header; quote text that contains {table.separator!r}")
        if not row["path"].strip():
            raise UsageError(f"{location} has a label but no path; add the path, or delete the line")
        content_id = row.get("content", "").strip() or None
        if content_id and not CONTENT_ID_PATTERN.fullmatch(content_id):
            raise UsageError(f"{location} has the content {content_id!r}; copy it from the results file, or clear it")
        image_path = _resolve_image_path(row["path"], base_directory, history)
        key = (image_path, content_id)
        correction = corrections.get(key) or Correction(image_path, content_id, (), line_number, not content_id)
        labels = tuple(dict.fromkeys([*correction.labels, _parse_label_cell(row["label"].strip(), matcher)]))
        if "" in labels and len(labels) > 1:
            raise UsageError(f'{location}: {row["path"]} has both a label and "none of these"; delete one of its lines')
        corrections[key] = correction._replace(labels=labels)
    return [correction._replace(labels=tuple(filter(None, correction.labels))) for correction in corrections.values()]


def _infer_content_id(
    correction: Correction, history: SortHistory, content_ids: ContentIdCache, saved_ns: int
) -> Correction:
    """Identify the image of a correction that has only a path. `saved_ns` is the corrections file's mtime."""
    current_id = content_ids.get_content_id(correction.path)
    applied_ids = [
        applied.content_id
        for applied in history.list_corrections(correction.path)
        if set(applied.labels) == set(correction.labels)
    ]
    sorted_ids = history.list_content_ids(correction.path)
    if applied_ids and current_id not in applied_ids:
        earlier_id = applied_ids[-1]
    elif sorted_ids and not current_id:
        earlier_id = sorted_ids[-1]
    elif sorted_ids and not applied_ids and _is_newer_file(correction.path, saved_ns):
        # The file at the path appeared after the correction was written, so an image that preceded it is meant.
        earlier_id = next((content_id for content_id in reversed(sorted_ids) if content_id != current_id), "")
    else:
        earlier_id = ""
    return correction._replace(content_id=earlier_id or current_id, matches_by_path=not earlier_id)


def _is_newer_file(path: str, time_ns: int) -> bool:
    return not is_url(path) and os.stat(get_containing_file(path)).st_ctime_ns > time_ns


def _parse_label_cell(cell: str, matcher: LabelMatcher) -> str:
    """Return the label name in `cell`, or an empty string for "none of these"."""
    label = unescape_cell(cell, literal_backslashes=True)
    if label not in matcher.labels:
        label = matcher.restore(unescape_cell(cell))
    return "" if label == NONE_OF_THESE and label not in matcher.labels else label


def _resolve_image_path(cell: str, base_directory: Path, history: SortHistory) -> str:
    """Return the first interpretation of `cell` that exists, or else that was sorted, or else the first."""
    names = (
        unescape_cell(cell, LITERAL_BACKSLASH_PATHS),
        unescape_cell(cell, literal_backslashes=True),
        cell,
        unescape_cell(cell.strip(), LITERAL_BACKSLASH_PATHS),
    )
    if is_url(cell.strip()):
        return redact_url(names[-1])
    candidates = []
    for name in dict.fromkeys(names):
        for root in (base_directory, os.getcwd()):
            path = _match_normalization(os.path.join(root, name))
            file = get_containing_file(path)
            directory, file_name = os.path.split(file)
            candidates.append(os.path.join(os.path.realpath(directory), file_name) + path[len(file) :])
            if os.path.lexists(get_containing_file(candidates[-1])):
                return candidates[-1]
    return next(filter(history.list_content_ids, candidates), candidates[0])


def _match_normalization(path: str) -> str:
    """Return the absolute `path` with each component in the Unicode normalization that it has on the disk."""
    directory, name = os.path.split(path)
    if path.isascii() or not name or os.path.lexists(path):
        return path
    directory = _match_normalization(directory)
    with suppress(OSError):
        if not name.isascii() and not os.path.lexists(os.path.join(directory, name)):
            normalized_name = normalize_unicode(name)
            name = next((entry for entry in os.listdir(directory) if normalize_unicode(entry) == normalized_name), name)
    return os.path.join(directory, name)


def _are_distinct_files(first_path: str, second_path: str) -> bool:
    with suppress(OSError):
        return not os.path.samefile(first_path, second_path)
    return False
