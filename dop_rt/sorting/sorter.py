"""Copy, link or move images into label directories. A file is deleted only after its content is stored elsewhere."""

import errno
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.directory_names import make_directory_names
from dop_rt.data.locations import is_local_file_path
from dop_rt.data.sort_records import JournalEntry, TransferMode
from dop_rt.errors import ImageError
from dop_rt.results.writer import make_write_error
from dop_rt.sorting.companions import StemIndex
from dop_rt.sorting.destinations import Destination, DestinationChooser, DestinationState
from dop_rt.sorting.journal import Journal, compute_signature
from dop_rt.sorting.origins import FileLocator, LocatedFile, MissingImageError
from dop_rt.sorting.task import SortOutcome, SortTask
from dop_rt.sorting.transfer import (
    TEMPORARY_NAME,
    SourceChangedError,
    copy_verified,
    is_same_directory_entry,
    remove_duplicate,
    retarget_link,
    try_rename,
)
from dop_rt.utils.logging import logger, make_progress_bar

_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Sorter:
    """Brings an output directory up to date with a list of tasks.

    Args:
        journal: The journal of the output directory.
        index: The listings of the directories.
        mode: How files are transferred.
        dry_run: Count the outcomes without changing any file.

    Attributes:
        directory_counts: The number of images for each label directory.
        outcome_counts: The number of images with each outcome.
        companion_count: The number of files without a task that were transferred with their image.
    """

    def __init__(self, journal: Journal, index: StemIndex, mode: TransferMode, dry_run: bool) -> None:
        self.directory_counts = Counter[str]()
        self.outcome_counts = Counter[SortOutcome]()
        self.companion_count = 0
        self._journal = journal
        self._index = index
        self._locator = FileLocator(journal, index)
        self._chooser = DestinationChooser(journal, index)
        self._mode = mode
        self._dry_run = dry_run

    def sort_images(self, groups: Sequence[Sequence[SortTask]]) -> None:
        """Run the tasks in `groups`, which `plan_sort` returns. An image that cannot be sorted is logged and counted.

        Raises:
            DopError: The output directory has run out of space.
        """
        directory_by_label = make_directory_names({label for group in groups for label in group[0].labels})
        for group in make_progress_bar("images", groups, unit="image"):
            if group[0].labels:
                self._sort_group(group, [directory_by_label[label] for label in group[0].labels])
            else:
                self.outcome_counts[SortOutcome.ERROR_ROW] += 1
        if not self._dry_run:
            for label_directory in {*directory_by_label.values(), *self._journal.label_directories}:
                directory = Path(self._journal.output_directory, label_directory)
                with suppress(OSError):
                    (directory / TEMPORARY_NAME).unlink(missing_ok=True)
                    directory.rmdir()  # fails unless it is empty

    def _sort_group(self, group: Sequence[SortTask], label_directories: list[str]) -> None:
        """Transfer companions together. If one has changed or cannot be transferred, the remaining ones stay."""
        is_protected = any(task.protection_reason for task in group)
        mode = "copy" if is_protected else self._mode
        distinct_directories = {self._journal.get_directory(name): name for name in label_directories}.values()
        pending_sources = [task.source for task in group]
        try:
            images = []
            for task in group:
                try:
                    images.append(self._locator.locate_image(task, mode))
                except MissingImageError as error:
                    self._count_failure(task.source, error)
                    pending_sources.remove(task.source)
            if not images:
                return
            companions = list(self._locator.locate_companions(images, mode))
            stems = {name: self._chooser.choose_stem(name, images, companions) for name in distinct_directories}
            group_id = images[0].content_id if companions or len(images) > 1 else ""
            # The images go last, because a resumed run looks for companions beside them.
            for companion in companions:
                self.companion_count += self._sort_file(companion, stems, group_id) is not SortOutcome.UP_TO_DATE
            for image in images:
                outcome = self._sort_file(image, stems, group_id)
                is_copied_instead = is_protected and outcome is SortOutcome.SORTED
                self.outcome_counts[SortOutcome.PROTECTED if is_copied_instead else outcome] += 1
                self.directory_counts.update(set(label_directories))
                pending_sources.remove(image.source)
        except (ImageError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _OUT_OF_SPACE_ERRNOS:
                raise make_write_error(self._journal.output_directory, error) from error
            for source in pending_sources:
                self._count_failure(source, error)

    def _sort_file(self, file: LocatedFile, stems: dict[str, str], group_id: str) -> SortOutcome:
        """Create the missing files of `file`, and then delete its stale ones. `stems` is keyed by label directory."""
        destinations = [self._chooser.choose_destination(file, name, stem) for name, stem in stems.items()]
        paths = [destination.path for destination in destinations]
        kept_entries = [destination.entry for destination in destinations if destination.entry]
        stale_entries = [entry for entry in file.entries if entry not in kept_entries]
        vacant_destinations = [item for item in destinations if item.state is DestinationState.VACANT]
        should_remove_origin = (
            file.mode == "move"
            and not file.keeps_origin
            and file.origin not in paths
            and not any(is_same_directory_entry(path, file.origin) for path in paths)
        )
        if file.entries and (vacant_destinations or stale_entries):
            outcome = SortOutcome.RELABELLED
        elif vacant_destinations or should_remove_origin:
            outcome = SortOutcome.SORTED
        else:
            outcome = SortOutcome.UP_TO_DATE
        if self._dry_run:
            return outcome

        for destination in destinations:
            if destination.state is not DestinationState.VACANT:
                self._record_existing_file(file, destination, group_id, should_remove_origin)
        for entry in stale_entries:
            if entry.mode == "link" and self._journal.get_destination(entry) in paths:  # a new file needs its name
                self._remove_entry(entry, file, paths=[])
        for destination in vacant_destinations:
            can_rename = should_remove_origin and destination is vacant_destinations[-1]
            if self._create_file(file, destination, group_id, can_rename):
                should_remove_origin = False
        if file.has_source_link and os.path.realpath(file.source) not in paths:
            retarget_link(file.source, paths[0])
        if should_remove_origin:
            remove_duplicate(file.origin, file.content_id, paths)
        for entry in stale_entries:
            self._remove_entry(entry, file, paths)
        return outcome

    def _record_existing_file(
        self, file: LocatedFile, destination: Destination, group_id: str, is_moving: bool
    ) -> None:
        if entry := destination.entry:
            mode = "move" if is_moving and entry.mode == "copy" else entry.mode
            new_entry = entry._replace(source=file.source, content_id=file.content_id, mode=mode, group_id=group_id)
            if new_entry != entry:
                self._journal.append(new_entry)
        elif destination.state is DestinationState.DUPLICATE and file.mode == "move":
            self._journal.append(_make_entry(file, destination, group_id)._replace(mode="adopted"))
        elif destination.state is DestinationState.ORIGIN and file.origin != file.source:
            self._journal.append(_make_entry(file, destination, group_id))

    def _create_file(self, file: LocatedFile, destination: Destination, group_id: str, can_rename: bool) -> bool:
        """Record and create the file at `destination`. Return whether the origin itself was renamed."""
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(destination.path))  # not `makedirs`: a link may lead to an unmounted volume
        entry = _make_entry(file, destination, group_id)
        self._journal.append(entry)
        self._index.add_file(destination.path)
        if file.mode == "link":
            os.symlink(file.origin, destination.path)
        elif can_rename and not os.path.islink(file.origin) and try_rename(file.origin, destination.path):
            return True
        else:
            copy_verified(file.origin, destination.path, file.content_id)
        return False

    def _remove_entry(self, entry: JournalEntry, file: LocatedFile, paths: list[str]) -> None:
        """Delete the file of a stale entry, unless it is the user's or one of the current `paths`."""
        path = self._journal.get_destination(entry)
        is_current = any(is_same_directory_entry(path, current_path) for current_path in paths)
        if not is_current and entry.mode != "adopted" and self._journal.is_unmodified(entry, verify_content=True):
            if entry.mode == "link":
                os.unlink(path)
            else:
                remove_duplicate(path, file.content_id, paths)
        self._journal.cancel(entry)

    def _count_failure(self, source: str, error: ImageError | OSError) -> None:
        self.outcome_counts[
            SortOutcome.SOURCE_CHANGED if isinstance(error, SourceChangedError) else SortOutcome.FAILED
        ] += 1
        cause = error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
        if isinstance(error, OSError) and error.filename not in (None, source):
            cause += f" ({error.filename})"
        logger.warning("%s", escape_unprintable(f"{source} is not sorted: {cause}"))


def _make_entry(file: LocatedFile, destination: Destination, group_id: str) -> JournalEntry:
    signature = ""  # the copy of a member is recognized by its content
    if is_local_file_path(file.origin):
        signature = file.origin if file.mode == "link" else compute_signature(file.origin)
    file_name = os.path.basename(destination.path)
    return JournalEntry(
        destination.label_directory, file_name, file.source, file.content_id, file.mode, signature, group_id
    )
