"""The shell commands that the page shows for a corrections file and for new thresholds."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.results import ResultsReader
from dop_rt.results.metadata import RunMetadata, get_base_run_id

TIMESTAMP_PLACEHOLDER = "YYYYMMDD-HHMMSS"  # the page replaces this with the time of the download

_PATH_OPTIONS = ("--labels", "--bundle", "--escalate", "--examples", "-o")
# The page appends its own --min-score. The others do not affect the rows, and a cluster's address does not belong in a
# page that may be shared.
_OMITTED_OPTIONS = ("--min-score", "--ray", "--workers", "-q")


class CommandOptions(NamedTuple):
    """What the commands need to know about the command line."""

    output: Path  # the page's path
    max_images: int | None  # the value of --images, if it was given
    root: Path | None  # the value of --root, if it was given
    classify_flags: Collection[str]  # the options of `classify` that take no value


class NextCommands(NamedTuple):
    download_name: str  # has no character that a browser would replace or a shell would interpret
    commands: dict[str, str]  # by subcommand name; they work from any working directory
    classify_note: str  # shown below the classify command; may be empty
    threshold_command: str  # repeats the run with its own examples
    threshold_note: str


def _quote_arguments(*arguments: object) -> str:
    return escape_unprintable(shlex.join(map(str, arguments)))


def _group_arguments(arguments: Sequence[str], flags: Collection[str]) -> Iterator[tuple[str | None, str | None]]:
    """Yield (option, value) pairs. The option is None for a PATH argument, and the value is None for a flag."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "-" or not argument.startswith("-"):
            yield None, argument
        else:
            yield argument, None if argument in flags else next(remaining, None)


def _is_inside_working_directory(path: str) -> bool:
    return not (path == "-" or "://" in path or os.path.isabs(path) or os.pardir in Path(path).parts)


def _make_absolute(path: str, working_directory: str) -> str:
    """Resolve `path` against `working_directory`, unless it names no file, as `-`, a URL or a backbone name does."""
    joined_path = os.path.join(working_directory, path)
    if path == "-" or not os.path.lexists(joined_path):
        return path
    return os.path.realpath(joined_path) if os.pardir in Path(path).parts else joined_path


def _build_rerun_command(metadata: RunMetadata, flags: Collection[str], examples_option: str) -> tuple[str, str]:
    """Return `classify` with the recorded arguments, and a note on how to use that command."""
    pairs = list(_group_arguments(metadata.arguments, flags))
    values_by_option = dict(pairs)
    input_paths = [value or "" for option, value in pairs if option is None]
    # `cd` keeps the rows' relative paths. The page's image paths then contain the working directory in any case.
    needs_working_directory = any(map(_is_inside_working_directory, input_paths))
    arguments: list[str | None] = []
    for option, value in pairs:
        if option in _OMITTED_OPTIONS or (examples_option and option == "--examples"):
            continue
        if value and not needs_working_directory and option in (None, *_PATH_OPTIONS):
            value = _make_absolute(value, metadata.working_folder)
        arguments += [option, value]
    quoted_arguments = _quote_arguments(*(argument for argument in arguments if argument is not None))
    command = f"dop-rt classify {examples_option}{quoted_arguments}"
    if needs_working_directory:
        command = f"{_quote_arguments('cd', metadata.working_folder)} && {command}"

    notes = []
    if "-" in input_paths:
        notes.append("Run it in the same directory as before, with the same paths on standard input.")
    if "--ray" in values_by_option:
        notes.append("Add your --ray and --workers options to run it on Ray again.")
    if examples_path := values_by_option.get("--examples"):
        if examples_option and os.path.isdir(os.path.join(metadata.working_folder, examples_path)):
            notes.append("The corrections replace the directory of examples that the last run had.")
    elif not examples_option and "--adapt" not in values_by_option and metadata.run != get_base_run_id(metadata.run):
        notes.append("Add your --examples option, which an earlier dop-rt version did not record.")
    return command, " ".join(notes)


def _build_classify_command(
    results: ResultsReader, flags: Collection[str], corrections_path: str | None = None
) -> tuple[str, str]:
    """Return the command that repeats the run without --min-score, and a note on how to use it.

    `corrections_path`, which is already quoted, replaces the run's `--examples`.
    """
    metadata = results.metadata
    results_path = _normalize_path(results.path)
    examples_option = f"--examples {corrections_path} " if corrections_path else ""
    # If the results file has moved, the paths in the recorded arguments are stale.
    if metadata and metadata.arguments and metadata.home == str(results_path.resolve().parent):
        return _build_rerun_command(metadata, flags, examples_option)
    note = "Fill in IMAGES, LABELS and your options."
    if corrections_path:
        results_path = results_path.with_stem(f"{results_path.stem}-{TIMESTAMP_PLACEHOLDER}")
        note += " If you run it, pass its output file to the commands below."
    elif metadata and not metadata.arguments:  # `dop-rt eval` wrote the file
        results_path = results_path.with_stem(f"{results_path.stem}-results")
    return f"dop-rt classify {examples_option}IMAGES --labels LABELS {_quote_arguments('-o', results_path)}", note


def _normalize_path(path: Path) -> Path:
    """Return the absolute `path` without `..`, which would keep the working directory in it."""
    return path.parent.resolve() / path.name if path.name != os.pardir else path.resolve()


def build_next_commands(results: ResultsReader, options: CommandOptions, sorted_directory: Path | None) -> NextCommands:
    """Build the classify, sort and report commands for `results`.

    Args:
        results: The results file of the page.
        options: The options to repeat.
        sorted_directory: The output directory into which `sort --move` has moved the images, if any. Otherwise the
            sort command gets a directory that is named after the results file.
    """
    results_path = _normalize_path(results.path)
    stem_words = re.findall(r"\w+", results_path.stem[:40])
    download_name = "-".join([*stem_words, "corrections", f"{TIMESTAMP_PLACEHOLDER}.csv"])
    corrections_path = f"~/Downloads/{download_name}"
    root_option = ["--root", _normalize_path(options.root)] if options.root else []
    shared_arguments = f"{_quote_arguments(results_path, *root_option)} --corrections {corrections_path}"
    default_directory = results_path.with_name(f"sorted-{results_path.stem}{results_path.suffix.replace('.', '-')}")
    images_option = ["--images", options.max_images] if options.max_images else []
    report_options = _quote_arguments("-o", _normalize_path(options.output), *images_option)
    classify_command, classify_note = _build_classify_command(results, options.classify_flags, corrections_path)
    commands = {
        "classify": classify_command,
        "sort": f"dop-rt sort {shared_arguments} --into {_quote_arguments(sorted_directory or default_directory)}",
        "report": f"dop-rt report {shared_arguments} {report_options}",
    }
    threshold_command, threshold_note = _build_classify_command(results, options.classify_flags)
    return NextCommands(download_name, commands, classify_note, threshold_command, threshold_note)
