"""Find the rows that a finished run removes: those of deleted, moved and skipped images."""

import os
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from dop_rt.data.locations import get_containing_file, is_url
from dop_rt.results.fingerprints import is_same_device
from dop_rt.results.reader import ResultsReader
from dop_rt.results.resume_index import ResumeIndex, RowStatus
from dop_rt.utils.files import StatKey
from dop_rt.utils.logging import logger


def drop_stale_rows(
    index: ResumeIndex,
    reader: ResultsReader,
    input_directories: Collection[str],
    failed_paths: Collection[str],
    complete_shards: Collection[str],
) -> int:
    """Drop the stale rows among those that the run has not reached, and return their number.

    Args:
        index: The rows that the file had before the run.
        reader: The results file.
        input_directories: The directories that the run scanned completely.
        failed_paths: The scanned paths that are not readable files. The rows under them are kept.
        complete_shards: The canonical paths of the shards whose every image now has a row.
    """
    if not index.has_unseen_rows():
        return 0
    input_prefixes, failed_prefixes = _make_prefixes(input_directories), _make_prefixes(failed_paths)
    edited_rows = {edit.row_index for edit in index.edits}
    was_content_seen, was_stamp_seen = index.make_seen_predicates()
    exists = lru_cache(4096)(os.path.lexists)
    renamed_directories: set[str] = set()
    checked_directories: set[str] = set()
    dropped_rows = []
    unreachable_count = skipped_edited_count = 0

    for row_index, image_path, stamp in index.iter_unseen_rows(reader):
        file = get_containing_file(image_path)
        canonical_file = reader.path_resolver.canonicalize(file)
        paths = (file + os.sep, canonical_file + os.sep)
        is_scanned = canonical_file in complete_shards or any(path.startswith(input_prefixes) for path in paths)
        if is_url(file) or canonical_file in complete_shards:
            if is_scanned and not any(path.startswith(failed_prefixes) for path in paths):
                dropped_rows.append(row_index)
        elif not is_scanned:
            if was_content_seen(row_index) and (
                _has_moved(file, stamp, was_stamp_seen(stamp)) if file == image_path else _is_shard_gone(file, stamp)
            ):
                dropped_rows.append(row_index)
                directory = os.path.dirname(file)
                if directory not in checked_directories and not exists(directory):
                    checked_directories.add(directory)
                    renamed_directories.update(_find_previous_names(file, input_directories))
        elif not os.path.isfile(file):
            if _is_deleted(file, stamp, input_directories):
                dropped_rows.append(row_index)
            else:
                unreachable_count += 1
        elif not any(path.startswith(failed_prefixes) for path in paths) and not _is_hidden(file, input_directories):
            if row_index in edited_rows:
                skipped_edited_count += 1
            else:
                dropped_rows.append(row_index)

    if renamed_prefixes := _make_prefixes(renamed_directories):  # their remaining images were deleted or changed
        dropped_rows += [row for row, file, _ in index.iter_unseen_rows(reader) if file.startswith(renamed_prefixes)]
    for row_index in dropped_rows:
        index.set_status(row_index, RowStatus.DROPPED)
    if unreachable_count:
        logger.warning(
            "%s rows are kept because their directory is unreadable or its volume appears to be unmounted",
            f"{unreachable_count:,}",
        )
    if skipped_edited_count:
        logger.warning("%s rows of skipped images are kept because you edited them", f"{skipped_edited_count:,}")
    return len(set(dropped_rows))


def _make_prefixes(directories: Collection[str]) -> tuple[str, ...]:
    return tuple(os.path.join(directory, "") for directory in directories)


def _find_existing_ancestor(file: str) -> Path:
    return next((parent for parent in Path(file).parents if os.path.lexists(parent)), Path())


def _is_hidden(file: str, input_directories: Collection[str]) -> bool:
    """Return whether `file` is hidden in every input directory, so that its row is from a run that named it."""
    suffixes = (file.removeprefix(directory) for directory in input_directories if file.startswith(directory))
    return all(os.sep + "." in suffix for suffix in suffixes)


def _is_deleted(file: str, stamp: str, input_directories: Collection[str]) -> bool:
    """Return whether the image at `file`, which is not a regular file, was deleted. False if uncertain."""
    ancestor = _find_existing_ancestor(file)
    try:
        with os.scandir(ancestor) as entries:
            is_ancestor_empty = next(entries, None) is None
        os.stat(file)
    except NotADirectoryError:
        return True
    except FileNotFoundError:
        if not ancestor.exists():  # a link to an unmounted volume
            return False
        if not is_ancestor_empty:
            return True
        # The mount point of an unmounted volume is an empty directory.
        return str(ancestor) not in input_directories and _is_on_device(ancestor, stamp)
    except OSError:
        return False
    return True


def _is_on_device(directory: Path, stamp: str) -> bool:
    return is_same_device(stamp, StatKey.from_stat(directory.stat()))


def _has_moved(file: str, stamp: str, was_stamp_seen: bool) -> bool:
    """Return whether the image at `file` is gone, given that the run has seen its content at another path.

    That path may hold a copy of an image on an unmounted volume, but a copy has other timestamps.
    """
    if os.path.lexists(file):
        return False
    return was_stamp_seen or (_is_deleted(file, stamp, ()) and _is_on_device(_find_existing_ancestor(file), stamp))


def _is_shard_gone(shard_file: str, stamp: str) -> bool:
    """A member's `stamp` has no device number, so an empty directory is always taken for an unmounted volume."""
    return not os.path.lexists(shard_file) and _is_deleted(shard_file, stamp, ())


def _find_previous_names(moved_file: str, input_directories: Collection[str]) -> list[str]:
    """Return the missing ancestors of `moved_file` that were renamed to one of `input_directories`."""
    path = Path(moved_file)
    return [
        str(parent)
        for parent in path.parents
        if not os.path.lexists(parent)
        and any(os.path.lexists(directory / path.relative_to(parent)) for directory in input_directories)
    ]
