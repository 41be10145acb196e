"""Recognize the files that this or an earlier version wrote to the cache. `DOP_RT_CACHE` may also hold the user's.

Code that writes a new kind of file to the cache must add its name here, or `dop-rt cache --clear` leaves the file.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dop_rt.utils.cache import get_cache_directory

_KEY = "[0-9a-f]{24}"
_SQLITE = r"\.sqlite(?:-wal|-shm|-journal)?"
_TEMPORARY_FILE = re.compile(r"\.(.+)\.[0-9a-f]{32}")  # of `write_atomically`
_STAGING_DIRECTORY = re.compile(r"\..+\.dop-rt-(?:partial|previous)")  # of `write_directory_atomically`


class CacheSection(NamedTuple):
    """A subdirectory of the cache. The patterns are regular expressions for the names in it."""

    name: str
    description: str
    file_pattern: str = ""
    directory_pattern: str = ""  # such a directory is dop-rt's as a whole


SECTIONS = (
    CacheSection("bundles", "exported models"),
    CacheSection(
        "derived",
        "ONNX graphs and TensorRT plans that are not in a bundle",
        r".+\.sm\d+\.tensorrt-.+\.timings",
        rf"(?:copy-)?{_KEY}(?:-\d+)?",
    ),
    CacheSection(
        "compiled", "torch.compile's and Triton's kernels", "", "inductor|triton/(?:[A-Z2-7]{52}|[0-9a-f]{64})"
    ),
    CacheSection("features", "image embeddings", f"store{_SQLITE}"),
    CacheSection("prompts", "label embeddings", f"store{_SQLITE}"),
    CacheSection("banks", "label embeddings of an earlier version", rf"{_KEY}\.\w+\.safetensors"),
    CacheSection("evals", "per-image outcomes of dop-rt eval", f"(?:outcomes|store){_SQLITE}"),
    CacheSection(
        "checks",
        "checksums, archive indexes, parity and self-test results",
        f"{_KEY}|[0-9a-f]{{32}}|(?:content-ids|archive-indexes){_SQLITE}",
    ),
)


def list_cached_paths(section: CacheSection) -> list[Path]:
    """Return the files and the whole directories in `section` that dop-rt created. Links are the user's."""
    directory = get_cache_directory() / section.name
    paths = []
    for path in (*directory.glob("*"), *(directory.glob("triton/*") if section.name == "compiled" else ())):
        name = path.relative_to(directory).as_posix()
        if path.is_symlink():
            continue
        if not path.is_dir():
            if re.fullmatch(section.file_pattern, match[1] if (match := _TEMPORARY_FILE.fullmatch(name)) else name):
                paths.append(path)
        elif re.fullmatch(section.directory_pattern, name) or _STAGING_DIRECTORY.fullmatch(name):
            paths.append(path)
        elif section.name == "bundles":
            paths += _iter_bundle_files(path)
    return paths


def _iter_bundle_files(directory: Path) -> Iterator[Path]:
    """Yield the files of a cached bundle, its manifest last. A bundle under another name was exported by the user."""
    manifest_path = directory / "manifest.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest = json.loads(manifest_path.read_bytes())
        cached_name = re.escape(re.sub(r"[^\w.-]+", "_", manifest["backbone"]))
        if "dop-rt" in manifest["tools"] and re.fullmatch(f"{cached_name}(?:-{_KEY})?", directory.name):
            yield from (directory / name for name in os.listdir(directory) if name in manifest["files"])
            yield manifest_path
