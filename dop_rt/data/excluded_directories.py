"""Recognize the directories that hold generated or deleted copies of images, and those that an application manages."""

import os
import re
from pathlib import PurePath

SORT_JOURNAL_NAME = ".dop-rt-sorted.jsonl"
"""The file that marks an output directory of `dop-rt sort`."""

# A name that could also be a label, such as "trash" or "recycle bin", must not match.
_SYSTEM_DIRECTORY_PATTERN = re.compile(
    "|".join(
        (
            r"(?i:@eaDir|#recycle|#snapshot|@sharesnap|@sharebin|@SynologyDrive\w*|@tmp)",  # Synology, Asustor
            r"(?i:@Recycle|@Recently-Snapshot|@__thumb|@Transcode|Network Recycle Bin(?: \d+)?)",  # QNAP
            r"~snapshot|trashbox",  # NetApp, Buffalo
            r"(?i:\$RECYCLE\.BIN|System Volume Information)|RECYCLER",  # Windows
            r"__MACOSX|Network Trash Folder|Temporary Items|lost\+found",  # macOS, Netatalk, Linux
        )
    )
)
# Apple Photos, iPhoto, Aperture and Capture One keep the user's images in one of `_ORIGINALS_DIRECTORY_NAMES`.
_LIBRARY_SUFFIXES = (
    *(".photoslibrary", ".photolibrary", ".migratedphotolibrary", "iphoto library"),
    *(".aplibrary", ".migratedaplibrary", ".cocatalog"),
)
_ORIGINALS_DIRECTORY_NAMES = ("originals", "masters")
_LIGHTROOM_SUFFIXES = (".lrlibrary", ".lrdata")


def is_system_directory(name: str) -> bool:
    """Return whether a NAS or an operating system keeps thumbnails, snapshots or deleted files under `name`.

    Hidden names, such as `.Trashes` and `.snapshot`, are not included: the scanner skips every hidden name.
    """
    return _SYSTEM_DIRECTORY_PATTERN.fullmatch(name) is not None


def is_photo_library(name: str) -> bool:
    """Return whether a directory called `name` is a photo application's library, which moving a file would corrupt."""
    return name.lower().endswith((*_LIBRARY_SUFFIXES, *_LIGHTROOM_SUFFIXES))


def is_preview_directory(parent_name: str, name: str) -> bool:
    """Return whether the subdirectory `name` of `parent_name` holds a photo application's previews or other data."""
    parent_name, name = parent_name.lower(), name.lower()
    if parent_name.endswith(_LIBRARY_SUFFIXES):
        return name not in _ORIGINALS_DIRECTORY_NAMES
    is_capture_one_cache = (parent_name, name) == ("captureone", "cache")
    return is_capture_one_cache or name.endswith(".lrdata") or name in ("previews.noindex", "ipod photo cache")


def find_managed_directory(path: str | os.PathLike[str]) -> str | None:
    """Return the outermost ancestor of `path` that is a system directory, a photo library or a preview directory.

    Only names are compared, so `path` should be absolute, with links resolved. Returns None if there is no such
    ancestor.
    """
    for directory in reversed(PurePath(path).parents):
        name = directory.name
        if is_system_directory(name) or is_photo_library(name) or is_preview_directory(directory.parent.name, name):
            return str(directory)
    return None
