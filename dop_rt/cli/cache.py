"""The `dop-rt cache` command."""

import shutil
from contextlib import suppress
from pathlib import Path

import click

from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.cache_contents import SECTIONS, CacheSection, list_cached_paths


@click.command()
@click.option("--clear", is_flag=True, help="Delete the cached files. Settings and your own files are kept.")
def cache(clear: bool) -> None:
    """Show the cache's disk usage, or clear the cache."""
    if clear:
        for section in SECTIONS:
            _clear_section(section)
    click.echo("\n".join([str(get_cache_directory()), *(describe_disk_usage() or ["empty"])]))


def describe_disk_usage() -> list[str]:
    """Return one line for each section of the cache that has files, with its size and its purpose."""
    return [
        f"{section.name:<9} {sum(map(_compute_size, paths)) / 1e6:>8,.1f} MB  {section.description}"
        for section in SECTIONS
        if (paths := list_cached_paths(section))
    ]


def _compute_size(path: Path) -> int:
    byte_count = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # another process may be replacing the file
            if file.is_file():
                byte_count += file.stat().st_size
    return byte_count


def _clear_section(section: CacheSection) -> None:
    """Delete dop-rt's files in `section`, and the directories that this empties. A link to a directory is kept."""
    paths = list_cached_paths(section)
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if paths:
        for directory in (*{path.parent for path in paths}, get_cache_directory() / section.name):
            with suppress(OSError):
                directory.rmdir()
