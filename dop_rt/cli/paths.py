"""The input paths and the output file of `classify`, `embed` and `search`."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from dop_rt.data.locations import is_url, may_exist, redact_url
from dop_rt.results.overwrite_check import OverwriteGuard
from dop_rt.results.writer import is_results_file


class OutputPath(click.Path):
    """A local file in an existing directory."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_url(os.fspath(value)):
            raise click.UsageError(f"-o cannot be a URL such as {redact_url(value)}; write a local file and upload it")
        path = super().convert(value, param, ctx)
        if not (directory := Path(os.fsdecode(path)).parent).is_dir():
            raise click.UsageError(f"the directory {directory} does not exist; create it, or choose another -o")
        return path


def input_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the parameters `paths`, `exclude_patterns` and `image_column`."""
    command = click.option(
        "--image-column",
        metavar="NAME",
        help="The Parquet column that holds the images.  [default: the only image column, or 'image']",
    )(command)
    command = click.option(
        "--exclude",
        "exclude_patterns",
        metavar="GLOB",
        multiple=True,
        help="Skip the files and directories that match, such as '*.gif' or 'drafts'. May be repeated.",
    )(command)
    path_type = click.Path(readable=False, allow_dash=True)
    return click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=path_type)(command)


def check_format(format_name: str | None, output: Path | None, supported: Collection[str], extensions: str) -> str:
    """Return `format_name`, which `--format` or the extension of `output` gave, if `output` can take it.

    Args:
        format_name: The format, or None if the extension of `output` is unknown.
        output: The value of `-o`.
        supported: The command's formats.
        extensions: Their file extensions, for the error message.
    """
    if format_name is None:
        raise click.UsageError(f"cannot infer the format of {output}; use {extensions}, or give --format")
    if format_name not in supported:
        raise click.UsageError(f"the {format_name} format cannot hold embeddings; use -o with {extensions}")
    if format_name == "parquet" and (not output or (output.exists() and not output.is_file())):
        raise click.UsageError("Parquet cannot be written to a stream; give -o FILE.parquet")
    return format_name


def check_and_expand_paths(paths: tuple[str, ...], output: Path | None, overwrite: bool) -> Iterator[str]:
    """Check that a path exists and that `output` is no input. Return `paths`, with standard input's lines for -."""
    if not any(path == "-" or may_exist(path) for path in paths):
        raise click.UsageError(f"{redact_url(paths[0])} does not exist; give an image file or a directory")
    guard, stdin_role = OverwriteGuard(output or sys.stdout), "the list on standard input"
    guard.check_options(click.get_current_context().params)
    guard.check(stdin_role, [sys.stdin] if "-" in paths else [])
    lines: Iterable[bytes] = sys.stdin.buffer if "-" in paths else ()
    if guard and output and not is_results_file(output):  # a results file is not an image, so it needs no scan
        if "-" in paths and (output_size := output.stat().st_size):
            lines = list(lines)
            if sum(map(len, lines)) == output_size and b"".join(lines) == output.read_bytes():  # piped from `output`
                raise guard.make_error(stdin_role)
        guard.check_images("one of the images", _expand_stdin(paths, lines if isinstance(lines, list) else ()))
    elif overwrite:
        guard.check("one of the paths", paths)
    return _expand_stdin(paths, lines)


def _expand_stdin(paths: tuple[str, ...], lines: Iterable[bytes]) -> Iterator[str]:
    for path in paths:
        if path == "-":
            yield from filter(None, (os.fsdecode(line.rstrip(b"\r\n")).removeprefix("\ufeff") for line in lines))
        else:
            yield path
