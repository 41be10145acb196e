"""Recognize companions: the files of one shot, which applications pair by their directory and stem."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

from dop_rt.data.file_scanner import IMAGE_EXTENSIONS
from dop_rt.data.raw import RAW_EXTENSIONS

# Edits and metadata, the video of a Live Photo, and a camera's voice memo and thumbnail.
_SIDECAR_EXTENSIONS = (".xmp", ".aae", ".pp3", ".dop", ".on1", ".acr", ".mov", ".mp4", ".wav", ".thm")
# Google Takeout. These count only after an image extension, because `a.json` may be anything.
_METADATA_SUFFIXES = (".supplemental-metadata.json", ".json")


@lru_cache(64)  # sorting one image splits its name many times
def split_name(name: str) -> tuple[str, str]:
    """Split a file name into its stem and suffix. The suffix of `a.dng.xmp` is `.dng.xmp`."""
    if name.lower().endswith((*_SIDECAR_EXTENSIONS, *_METADATA_SUFFIXES)):
        for suffix in (*_SIDECAR_EXTENSIONS, *_METADATA_SUFFIXES):
            if name[-len(suffix) :].lower() == suffix:
                stem, extension = os.path.splitext(name[: -len(suffix)])
                if extension.lower() in IMAGE_EXTENSIONS:
                    return stem, name[len(stem) :]
    return os.path.splitext(name)


def is_sidecar(name: str) -> bool:
    """Return whether `name` is a file that describes or accompanies an image."""
    suffix = split_name(name)[1].lower()
    return suffix in _SIDECAR_EXTENSIONS or suffix.count(".") > 1


def is_raw(name: str) -> bool:
    return name.lower().endswith(RAW_EXTENSIONS)


def needs_pairing(name: str) -> bool:
    """Return whether `name` makes companions of the images with its stem. `a.jpg` and `a.png` alone are unrelated."""
    return is_raw(name) or is_sidecar(name)


class StemIndex:
    """Lists the images and sidecars that share a stem. Each directory is read once."""

    def __init__(self) -> None:
        self._names_by_directory: dict[str, defaultdict[str, set[str]]] = {}

    def list_names(self, directory: str, stem: str) -> list[str]:
        """Return the existing files in `directory` whose stem is `stem`, ignoring case."""
        names = self._load_directory(directory).get(stem.casefold(), ())
        return sorted(name for name in names if os.path.isfile(os.path.join(directory, name)))

    def has_pairing_file(self, directory: str, stem: str) -> bool:
        """Return whether `directory` has had a RAW file or a sidecar with `stem`. It may have been moved since."""
        return any(map(needs_pairing, self._load_directory(directory).get(stem.casefold(), ())))

    def add_file(self, path: str) -> None:
        """Include a file that was created after its directory was read."""
        directory, name = os.path.split(path)
        if name.lower().endswith(IMAGE_EXTENSIONS) or is_sidecar(name):
            self._load_directory(directory)[split_name(name)[0].casefold()].add(name)

    def _load_directory(self, directory: str) -> defaultdict[str, set[str]]:
        if directory not in self._names_by_directory:
            self._names_by_directory[directory] = defaultdict(set)
            with suppress(OSError):
                for name in os.listdir(directory):
                    self.add_file(os.path.join(directory, name))
        return self._names_by_directory[directory]
