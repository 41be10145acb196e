"""Find on the disk where each file of a group is now: at its source, or else in the output directory."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dop_rt.data.content_id import compute_content_id, compute_source_content_id
from dop_rt.data.locations import is_local_file_path, is_missing
from dop_rt.data.sort_records import JournalEntry, TransferMode
from dop_rt.data.source_lookup import find_source
from dop_rt.errors import ImageError
from dop_rt.results.fingerprints import is_stamp_current
from dop_rt.sorting.companions import StemIndex, is_sidecar, needs_pairing, split_name
from dop_rt.sorting.journal import Journal, compute_signature
from dop_rt.sorting.members import choose_file_name
from dop_rt.sorting.task import SortTask
from dop_rt.sorting.transfer import SourceChangedError, is_same_directory_entry
from dop_rt.utils.files import StatKey


class MissingImageError(ImageError):
    """Neither an image nor any sorted copy of it exists."""


class LocatedFile(NamedTuple):
    """An image or a companion file, ready to be transferred."""

    source: str  # the absolute path of the original
    origin: str  # the file to transfer: `source`, or a sorted file if that is unavailable
    content_id: str
    mode: TransferMode
    entries: list[JournalEntry]  # its unmodified files from earlier runs
    keeps_origin: bool = False  # `origin` is the user's file in the output directory, so even a move only copies it
    has_source_link: bool = False  # `source` is now a link to one of the sorted files
    is_superseded: bool = False  # an earlier version of a sidecar, which gives up its name to the current one
    name: str = ""  # the name for its copies, if `source` is not a local file


def get_suffix(path: str) -> str:
    return split_name(os.path.basename(path))[1]


class FileLocator:
    """Locates images and their companions.

    Args:
        journal: The journal of the output directory.
        index: The listings of the directories.
    """

    def __init__(self, journal: Journal, index: StemIndex) -> None:
        self._journal = journal
        self._index = index

    def locate_image(self, task: SortTask, mode: TransferMode) -> LocatedFile:
        """Locate the image of `task`, which is transferred with `mode` if it is still at its source.

        Raises:
            SourceChangedError: The source has changed since it was classified.
            MissingImageError: The image is nowhere.
        """
        entries = self._journal.find_by_source(task.source)
        if not is_local_file_path(task.source):
            return self._locate_member(task, entries)
        has_source_link = os.path.islink(task.source) and self._is_sorted_file(os.path.realpath(task.source))
        has_source_link = has_source_link and any(entry.mode != "link" for entry in entries)
        is_available = not task.sorted_path and not has_source_link and os.path.isfile(task.source)
        if is_available and (content_id := _verify_source(task, entries)):
            return self._use_source(task.source, content_id, entries or self._journal.pop_orphans(content_id), mode)
        content_id = task.content_id or (entries[-1].content_id if entries else "")
        if file := self._use_sorted_file(task.source, content_id, entries):
            return file._replace(has_source_link=has_source_link)
        raise SourceChangedError() if os.path.exists(task.source) else MissingImageError("it no longer exists")

    def locate_companions(self, images: list[LocatedFile], mode: TransferMode) -> Iterator[LocatedFile]:
        """Yield the files that accompany `images`, which are companions of each other, and that have no task."""
        image_suffixes = {get_suffix(image.source) for image in images}
        source_by_suffix = {
            get_suffix(path): path
            for image in images
            if image.origin == image.source
            for path in self._list_companions(image.source)
        }
        entries_by_suffix = self._find_companion_entries(images)
        for suffix in sorted({*source_by_suffix, *entries_by_suffix} - image_suffixes):
            yield from self._locate_versions(source_by_suffix.get(suffix), entries_by_suffix[suffix], mode)
        for image in images:  # sidecars that an application has written beside a moved image
            if image.origin != image.source and image.mode == "move" and not image.keeps_origin:
                for path in self._list_companions(image.origin):
                    suffix = get_suffix(path)
                    if (
                        is_sidecar(path)
                        and suffix not in image_suffixes
                        and not self._journal.find_by_destination(path)
                    ):
                        image_suffixes.add(suffix)
                        source = image.source.removesuffix(get_suffix(image.source)) + suffix
                        yield LocatedFile(source, path, compute_content_id(path), "move", [])

    def _locate_member(self, task: SortTask, entries: list[JournalEntry]) -> LocatedFile:
        """Locate an image in a shard or at a URL. Its content is verified only when it is copied."""
        if task.sorted_path or is_missing(task.source):
            file = self._use_sorted_file(task.source, task.content_id or "", entries)
            if not file:
                raise MissingImageError("it no longer exists")
        else:
            content_id = task.content_id or compute_source_content_id(find_source(task.source))
            file = self._use_source(task.source, content_id, entries or self._journal.pop_orphans(content_id), "copy")
        return file._replace(name=choose_file_name(task, file.entries))

    def _is_sorted_file(self, path: str) -> bool:
        return bool(self._journal.find_by_destination(path, include_cancelled=True))

    def _list_companions(self, path: str) -> list[str]:
        directory, name = os.path.split(path)
        stem = split_name(name)[0]
        if not self._index.has_pairing_file(directory, stem):
            return []
        names = [other for other in self._index.list_names(directory, stem) if split_name(other)[0] == stem]
        return [os.path.join(directory, other) for other in names] if any(map(needs_pairing, names)) else []

    def _find_companion_entries(self, images: list[LocatedFile]) -> defaultdict[str, list[JournalEntry]]:
        """Return the entries of the group of `images` by suffix. Identical images elsewhere share the group id."""
        image_entries = [entry for image in images for entry in image.entries]
        group_ids = {image.content_id for image in images}
        group_ids.update([entry.group_id for entry in image_entries if entry.content_id in group_ids])
        sources = {image.source for image in images}.union(entry.source for entry in image_entries)
        stems = {source.removesuffix(get_suffix(source)) for source in sources}
        entries_by_suffix = defaultdict[str, list[JournalEntry]](list)
        for group_id in sorted(group_ids.union(entry.group_id for entry in image_entries)):
            for entry in self._journal.find_by_group(group_id):
                suffix = get_suffix(entry.source)
                # The links of an earlier shot with the same path now lead to this one.
                if entry.source.removesuffix(suffix) in stems and (group_id in group_ids or entry.mode == "link"):
                    entries_by_suffix[suffix].append(entry)
        return entries_by_suffix

    def _locate_versions(
        self, source: str | None, entries: list[JournalEntry], mode: TransferMode
    ) -> Iterator[LocatedFile]:
        """Yield each version of one companion. Applications rewrite a sidecar at its source and in the output."""
        if source and self._is_sorted_file(os.path.realpath(source)) and os.path.islink(source):
            source = None
        source_id = None
        if source:
            signature = compute_signature(source)
            known_ids = (
                entry.content_id for entry in entries if (entry.source, entry.signature) == (source, signature)
            )
            # A video is expensive to hash at every run. Only a move needs certainty.
            source_id = (next(known_ids, None) if mode != "move" else None) or compute_content_id(source)
        else:
            entries = [self._refresh_entry(entry) for entry in entries]
        latest_by_content = {entry.content_id: entry for entry in reversed(entries) if entry.mode != "link"}
        if not source and not latest_by_content:
            latest_by_content = {entry.content_id: entry for entry in entries[-1:]}
        for content_id, latest in latest_by_content.items():
            version_entries = [entry for entry in entries if entry.content_id == content_id]
            if content_id != source_id and (file := self._use_sorted_file(latest.source, content_id, version_entries)):
                yield file._replace(is_superseded=bool(source))
        if source and source_id:
            yield self._use_source(source, source_id, entries, mode)

    def _refresh_entry(self, entry: JournalEntry) -> JournalEntry:
        """Record the current content of a moved companion, so that it still travels after it has been edited."""
        path = self._journal.get_destination(entry)
        if entry.mode == "move" and os.path.isfile(path) and not os.path.islink(path):
            signature = compute_signature(path)
            if signature != entry.signature and (content_id := compute_content_id(path)) != entry.content_id:
                entry = entry._replace(content_id=content_id, signature=signature)
                self._journal.append(entry)
        return entry

    def _select_entries(
        self, source: str, content_id: str, entries: list[JournalEntry], verify_content: bool
    ) -> list[JournalEntry]:
        """Return those of `entries` whose files are the unmodified work of sorting, and cancel those without a file."""
        selected = []
        for entry in entries:
            path = self._journal.get_destination(entry)
            # A copy of the source's previous content is a different image, and may be its only copy.
            if entry.content_id != content_id and entry.mode != "link":
                continue
            if self._journal.is_unmodified(entry, verify_content):
                # A label directory may have become a link to the directory of the original.
                if not is_same_directory_entry(path, source):
                    selected.append(entry)
            elif not os.path.lexists(path) and os.path.isdir(os.path.dirname(os.path.dirname(path))):
                self._journal.cancel(entry)
        return selected

    def _use_source(self, source: str, content_id: str, entries: list[JournalEntry], mode: TransferMode) -> LocatedFile:
        entries = self._select_entries(source, content_id, entries, verify_content=mode == "move")
        if mode == "link" and any(entry.is_moved for entry in entries):
            mode = "copy"  # the moved file is the original now, and a link to a second copy must not replace it
        return LocatedFile(source, source, content_id, mode, entries)

    def _use_sorted_file(self, source: str, content_id: str, entries: list[JournalEntry]) -> LocatedFile | None:
        get_destination = self._journal.get_destination
        entries = [entry for entry in entries if entry.content_id == content_id]  # other links are a newer image's
        if not any(os.path.exists(get_destination(entry)) for entry in entries):
            return None  # the entries stay, in case the user puts the file back
        entries = self._select_entries(source, content_id, entries, verify_content=False)
        for entry in sorted(entries, key=lambda entry: (entry.mode == "link", entry.mode == "adopted")):
            path = get_destination(entry)
            if entry.mode != "link":
                return LocatedFile(source, path, content_id, "move", entries, keeps_origin=entry.mode == "adopted")
            if os.path.isfile(path) and compute_content_id(path) == content_id:
                return LocatedFile(source, os.path.realpath(path), content_id, "link", entries)
        return None


def _verify_source(task: SortTask, entries: list[JournalEntry]) -> str | None:
    """Return the content id of `task.source`, or None if the image was moved and a new file has its path.

    Raises:
        SourceChangedError: The source has changed since it was classified.
    """
    if task.content_id and is_stamp_current(task.stamp or "", StatKey.from_stat(os.stat(task.source))):
        return task.content_id
    content_id = compute_content_id(task.source)
    if content_id == task.content_id or not (task.content_id or task.stamp):
        return content_id
    if any(entry.is_moved and entry.content_id == task.content_id for entry in entries):
        return None
    raise SourceChangedError
