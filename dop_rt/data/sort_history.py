"""Find the images that `dop-rt sort` has moved, from the journals of its output directories."""

import glob
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.excluded_directories import SORT_JOURNAL_NAME
from dop_rt.data.sort_records import AppliedCorrection, JournalEntry, parse_journal
from dop_rt.utils.cache import compute_cache_key, get_cache_directory
from dop_rt.utils.files import write_atomically

_REGISTRY_NAME = "sort-outputs"


def register_output_directory(output_directory: str) -> None:
    """Record the absolute path of a sort's output directory for `SortHistory`. Write errors are ignored."""
    path = get_cache_directory() / _REGISTRY_NAME / compute_cache_key(output_directory)
    with suppress(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(os.fsencode(output_directory))


def normalize_unicode(path: str) -> str:
    """Return `path` in NFC. macOS, browsers and spreadsheets disagree on the normalization of the same name."""
    return unicodedata.normalize("NFC", path)


class _Index(NamedTuple):
    files_by_content: defaultdict[str, list[str]]
    content_ids_by_path: defaultdict[str, list[str]]
    corrections_by_path: defaultdict[str, list[AppliedCorrection]]


class SortHistory:
    """What earlier sorts did. Construction is free, because the journals are read at the first query.

    Every `path` argument is absolute, with links resolved in its directory (`PathResolver.canonicalize`).

    Args:
        search_directories: Directories that may be an output directory or its parent, such as the one that contains
            the results file. The working directory and the output directories that this user has sorted into are
            always included.
    """

    def __init__(self, search_directories: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._search_directories = [os.curdir, *(os.fspath(directory) for directory in search_directories)]

    def find_sorted_file(self, path: str, content_id: str | None) -> str | None:
        """Return an existing sorted file with the image that was at `path`, or None. Its content is verified.

        Args:
            path: The image's earlier path. It is used only if `content_id` is None.
            content_id: The image's content id.
        """
        content_id = content_id or next(reversed(self.list_content_ids(path)), None)
        files = self._index.files_by_content.get(content_id or "", [])
        return next((file for file in reversed(files) if try_compute_content_id(file) == content_id), None)

    def list_content_ids(self, path: str) -> list[str]:
        """Return the content ids of the images that were sorted from or to `path`, oldest first."""
        return self._index.content_ids_by_path.get(normalize_unicode(path), [])

    def list_corrections(self, path: str) -> list[AppliedCorrection]:
        """Return the applied corrections that named `path`, oldest first."""
        return self._index.corrections_by_path.get(normalize_unicode(path), [])

    @cached_property
    def _index(self) -> _Index:
        index = _Index(defaultdict(list), defaultdict(list), defaultdict(list))
        for _, output_directory, data in sorted(self._read_journals()):
            for record in parse_journal(data, output_directory):
                if isinstance(record, JournalEntry):
                    file = os.path.join(output_directory, record.label_directory, record.file_name)
                    index.files_by_content[record.content_id].append(file)
                    for path in (record.source, file):
                        index.content_ids_by_path[normalize_unicode(path)].append(record.content_id)
                elif isinstance(record, AppliedCorrection) and not record.is_results_edit:
                    index.corrections_by_path[normalize_unicode(record.source)].append(record)
        return index

    def _read_journals(self) -> Iterator[tuple[int, str, bytes]]:
        """Yield the modification time, the output directory and the content of each journal."""
        directories = list(self._search_directories)
        for directory in self._search_directories:
            directories += glob.glob(os.path.join(glob.escape(directory), "*", ""))
        for path in (get_cache_directory() / _REGISTRY_NAME).glob("[!.]*"):
            with suppress(OSError):
                directories.append(os.fsdecode(path.read_bytes()))
        for directory in set(map(os.path.realpath, directories)):
            with suppress(OSError):
                journal_path = Path(directory, SORT_JOURNAL_NAME)
                yield journal_path.stat().st_mtime_ns, directory, journal_path.read_bytes()
