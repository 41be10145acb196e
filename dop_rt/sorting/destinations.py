"""Choose the name of each file in a label directory. Companions share a stem, which no other shot uses."""

import os
from collections.abc import Iterator
from enum import Enum, auto
from itertools import chain, count
from typing import NamedTuple

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.locations import is_local_file_path
from dop_rt.data.sort_records import JournalEntry
from dop_rt.sorting.companions import StemIndex, needs_pairing, split_name
from dop_rt.sorting.journal import Journal
from dop_rt.sorting.origins import LocatedFile
from dop_rt.sorting.transfer import is_same_directory_entry
from dop_rt.utils.cache import compute_cache_key

_MAX_STEM_BYTES = 200


class DestinationState(Enum):
    VACANT = auto()  # or it has an outdated link, which is deleted first
    SORTED = auto()  # an earlier run put the file there
    ORIGIN = auto()  # the file to transfer is already there
    DUPLICATE = auto()  # the user put the same content there, or the journal was lost


class Destination(NamedTuple):
    """Where one file belongs in one label directory."""

    label_directory: str
    path: str
    state: DestinationState
    entry: JournalEntry | None = None  # if `state` is SORTED


class DestinationChooser:
    """Chooses destinations. It changes nothing on the disk.

    Args:
        journal: The journal of the output directory.
        index: The listings of the directories.
    """

    def __init__(self, journal: Journal, index: StemIndex) -> None:
        self._journal = journal
        self._index = index

    def choose_stem(self, label_directory: str, images: list[LocatedFile], companions: list[LocatedFile]) -> str:
        """Return the stem of a group in `label_directory`: the one that it has there, or else one that is free."""
        directory = self._journal.get_directory(label_directory)
        files = [*images, *companions]
        own_paths = (
            path
            for file in files
            for path in (file.origin, *self._list_sorted_paths(file))
            if _is_in_directory(path, directory)
        )
        for stem in dict.fromkeys(split_name(os.path.basename(path))[0] for path in own_paths):
            if all(self._check_destination(image, label_directory, stem) for image in images):
                return stem
        first_stem = _split_visible_name(images[0])[0]
        return next(stem for stem in _iter_stems(first_stem, images[0]) if self._is_free(stem, label_directory, files))

    def choose_destination(self, file: LocatedFile, label_directory: str, stem: str) -> Destination:
        """Return the destination of `file`. It has `stem`, unless another version of a sidecar has taken that."""
        stems = _iter_stems(stem, file)
        if file.is_superseded:
            next(stems)
        return next(filter(None, (self._check_destination(file, label_directory, candidate) for candidate in stems)))

    def _list_sorted_paths(self, file: LocatedFile) -> list[str]:
        return [self._journal.get_destination(entry) for entry in file.entries if entry.content_id == file.content_id]

    def _is_free(self, stem: str, label_directory: str, files: list[LocatedFile]) -> bool:
        """Return whether `files` can have `stem`, and would then pair with no other file."""
        if not all(self._check_destination(file, label_directory, stem) for file in files):
            return False
        names = {stem + _split_visible_name(file)[1] for file in files}
        other_names = set(self._index.list_names(self._journal.get_directory(label_directory), stem)) - names
        return not other_names or not any(map(needs_pairing, names | other_names))

    def _check_destination(self, file: LocatedFile, label_directory: str, stem: str) -> Destination | None:
        """Return the destination of `file` with `stem`, or None if another file has that name."""
        journal = self._journal
        path = os.path.join(journal.get_directory(label_directory), stem + _split_visible_name(file)[1])
        for entry in file.entries:
            if journal.get_destination(entry) == path:
                if entry.mode == "link" and (file.mode != "link" or entry.signature != file.origin):
                    return Destination(label_directory, path, DestinationState.VACANT)
                return Destination(label_directory, path, DestinationState.SORTED, entry)
        if not os.path.lexists(path):
            if path in journal.reserved_paths and not journal.find_by_destination(path, include_cancelled=True):
                return None
            return Destination(label_directory, path, DestinationState.VACANT)
        if is_same_directory_entry(path, file.origin):
            return Destination(label_directory, path, DestinationState.ORIGIN)
        if path not in journal.reserved_paths and not journal.find_by_destination(path) and _is_duplicate(path, file):
            return Destination(label_directory, path, DestinationState.DUPLICATE)
        return None


def _is_in_directory(path: str, directory: str) -> bool:
    return os.path.dirname(path) == directory or is_same_directory_entry(os.path.dirname(path), directory)


def _is_duplicate(path: str, file: LocatedFile) -> bool:
    """Return whether the file at `path` has the content of `file`. A link counts only if links are being created."""
    if not os.path.isfile(path) or (os.path.islink(path) and file.mode != "link"):
        return False
    has_other_size = is_local_file_path(file.origin) and os.path.getsize(path) != os.path.getsize(file.origin)
    return not has_other_size and try_compute_content_id(path) == file.content_id


def _split_visible_name(file: LocatedFile) -> tuple[str, str]:
    name = file.name or os.path.basename(file.source)
    return split_name("_" + name[1:] if name.startswith(".") else name)


def _iter_stems(stem: str, file: LocatedFile) -> Iterator[str]:
    """Yield `stem`, and then `stem` with deterministic hash suffixes."""
    prefix = stem
    while len(os.fsencode(prefix)) > _MAX_STEM_BYTES:
        prefix = prefix[:-1]
    hashes = (compute_cache_key(file.source, file.content_id, attempt)[:6] for attempt in count())
    return chain([stem], (f"{prefix}-{suffix}" for suffix in hashes))
