"""Prevent a command from overwriting one of its inputs, whichever path or link refers to it."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dop_rt.data.locations import get_containing_file
from dop_rt.errors import UsageError
from dop_rt.utils.cache import get_cache_directory

PathOrStream = str | os.PathLike[str] | IO[Any] | None


def _stat_regular_file(file: PathOrStream) -> os.stat_result | None:
    """Return None unless `file` is a regular file. A terminal or /dev/null may be both an input and the output."""
    with suppress(OSError, ValueError):
        if file is not None:
            target = get_containing_file(os.fspath(file)) if isinstance(file, str | os.PathLike) else file.fileno()
            status = os.stat(target)
            return status if stat.S_ISREG(status.st_mode) else None
    return None


class OverwriteGuard:
    """Compares a command's inputs with its output file. Run the checks before anything is written.

    If `output` is not an existing regular file, the guard is falsy and its checks do nothing.

    Args:
        output: The output path, standard output, or None.
    """

    def __init__(self, output: PathOrStream) -> None:
        self._output_name = output if isinstance(output, str | os.PathLike) else "standard output"
        self._output_status = _stat_regular_file(output)

    def __bool__(self) -> bool:
        return self._output_status is not None

    def is_output(self, status: os.stat_result | None) -> bool:
        """Return whether `status` belongs to the output file."""
        return self._output_status is not None and status is not None and os.path.samestat(status, self._output_status)

    def check(self, description: str, inputs: Iterable[PathOrStream]) -> None:
        """Raise `UsageError` if the output is one of `inputs`.

        Args:
            description: A noun phrase for the error message, such as "one of the images".
            inputs: The files to compare. They are not iterated if the guard is falsy.
        """
        if self and any(self.is_output(_stat_regular_file(file)) for file in inputs):
            raise self.make_error(description)

    def check_images(self, description: str, paths: Iterable[str]) -> None:
        """Run `check` on the images and shards in `paths`, which are files, directories or patterns to scan."""
        if self:
            from dop_rt.data.file_scanner import ImageFileScanner
            from dop_rt.data.input_scanner import expand_paths

            sources = ImageFileScanner(includes_shards=True)(expand_paths(paths))
            self.check(description, (source if isinstance(source, str) else source.path for source in sources))

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Run `check` on every input that a command's options refer to. `options` is click's `Context.params`."""
        if not self:
            return
        self.check("the labels file", [options.get("labels_file")])
        self.check("the results file", [options.get("results")])
        self.check("the corrections file", [options.get("corrections")])
        backbones = [str(options.get(name) or "") for name in ("backbone", "escalate")]
        self.check("the weights file", [os.path.expanduser(backbone.partition(":")[2]) for backbone in backbones])
        for bundle in filter(None, (options.get("bundle"), options.get("escalate"), get_cache_directory() / "bundles")):
            self.check("a file of the bundle", Path(bundle).rglob("*"))
        examples = options.get("examples")
        if examples and os.path.isfile(examples):
            self.check("the examples file", [examples])
            from dop_rt.data.corrections import read_corrections  # deferred: it imports sqlite3

            self.check("one of the examples", read_corrections(examples))
        elif examples:
            self.check_images("one of the examples", [str(examples)])
        if dataset := options.get("dataset"):
            self.check_images("one of the images", [str(dataset)])

    def make_error(self, description: str) -> UsageError:
        """Return the error which says that the output is the input that `description` names."""
        return UsageError(f"{self._output_name} is {description}, and was not modified; choose another output file")
