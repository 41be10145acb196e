"""Apply the user's corrections to sort tasks, validate their labels, and remember them for later sorts."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.corrections import Correction, Corrections, find_nearest_label, load_corrections
from dop_rt.data.sort_history import SortHistory, normalize_unicode
from dop_rt.data.sort_records import AppliedCorrection
from dop_rt.errors import UsageError
from dop_rt.results import ResultsReader
from dop_rt.sorting.journal import Journal
from dop_rt.sorting.task import LabelSource, SortTask
from dop_rt.utils.logging import logger


def apply_corrections(
    tasks: list[SortTask],
    reader: ResultsReader,
    corrections_path: Path | None,
    known_labels: Collection[str],
    journal: Journal,
) -> list[SortTask]:
    """Return `tasks` with the labels from the corrections file, or else from the corrections of earlier sorts.

    Raises:
        UsageError: The corrections file is invalid, or one of its paths is ambiguous.
    """
    if journal.corrections:
        tasks = [_apply_earlier_correction(task, journal) for task in tasks]
    if not corrections_path:
        return tasks
    history = SortHistory([journal.output_directory, corrections_path.absolute().parent])
    corrections = load_corrections(corrections_path, known_labels, history)
    matches = {
        task_index: correction
        for task_index, task in enumerate(tasks)
        if (correction := _find_correction(task, corrections))
    }
    matched_ids = {correction.content_id or correction.path for correction in matches.values()}
    unmatched = [
        correction for correction in corrections if (correction.content_id or correction.path) not in matched_ids
    ]
    relative_matches = _match_relative_paths(unmatched, tasks, reader, corrections_path)
    tasks, ignored = list(tasks), []
    for correction in sorted(set(unmatched).difference(relative_matches.values()), key=lambda item: item.line_number):
        if moved_tasks := _make_moved_image_tasks(correction, journal):
            matches |= dict.fromkeys(range(len(tasks), len(tasks) + len(moved_tasks)), correction)
            tasks += moved_tasks
        else:
            ignored.append(correction)
    if ignored:
        logger.warning(
            "%s corrections are ignored because no row has their image, such as line %s of %s (%r)",
            f"{len(ignored):,}",
            ignored[0].line_number,
            corrections_path,
            ignored[0].path,
        )
    for task_index, correction in (relative_matches | matches).items():
        tasks[task_index] = tasks[task_index]._replace(
            labels=correction.labels or (None,),
            label_source=LabelSource.CORRECTIONS_FILE,
            corrected_path=correction.path,
        )
    return tasks


def check_labels(
    tasks: Iterable[SortTask], known_labels: Collection[str], results_path: Path, corrections_path: Path | None
) -> None:
    """Raise `UsageError` if a task has a label that is not in `known_labels`, such as a typing error."""
    for task in tasks:
        for label in task.labels:
            if label is not None and label not in known_labels:
                file = corrections_path if task.label_source is LabelSource.CORRECTIONS_FILE else results_path
                raise UsageError(
                    f"{file} gives {task.row_path} the label {label!r}, which the run did not have (the nearest is "
                    f"{find_nearest_label(label, known_labels)!r}); change it, or accept it with --new-label"
                )


def record_corrections(tasks: Iterable[SortTask], journal: Journal) -> None:
    """Store the labels that come from the user in `journal`, so that later sorts keep them."""
    for task in tasks:
        earlier = journal.corrections.get(task.content_id or "")
        is_undone_edit = task.label_source is LabelSource.MODEL and earlier and earlier.source == task.source
        if (task.label_source >= LabelSource.RESULTS_EDIT or is_undone_edit) and (
            content_id := _get_content_id(task, journal)
        ):
            labels = tuple(filter(None, task.labels))
            is_edit = task.label_source is not LabelSource.CORRECTIONS_FILE
            record = AppliedCorrection(task.corrected_path or task.source, content_id, labels, task.row_labels, is_edit)
            if journal.corrections.get(content_id) != record:
                journal.append(record)


def _get_content_id(task: SortTask, journal: Journal) -> str | None:
    """Return the content id of the image of `task`, even if its row has none."""
    if content_id := task.content_id or try_compute_content_id(task.source):
        return content_id
    return next((entry.content_id for entry in reversed(journal.find_by_source(task.source))), None)


def _apply_earlier_correction(task: SortTask, journal: Journal) -> SortTask:
    correction = journal.corrections.get(_get_content_id(task, journal) or "")
    if not correction:
        return task
    if correction.is_results_edit and not task.sorted_path:
        return task  # the original's row still has the edit, unless the user has undone it
    if task.label_source is LabelSource.RESULTS_EDIT and task.row_labels != correction.row_labels:
        return task  # the edit is newer than the correction
    return task._replace(labels=correction.labels or (None,), label_source=LabelSource.EARLIER_CORRECTION)


def _find_correction(task: SortTask, corrections: Corrections) -> Correction | None:
    correction = corrections.find_correction(task.source, task.content_id)
    if not correction and task.sorted_path:
        return corrections.find_correction(task.sorted_path, task.content_id)
    return correction


def _make_moved_image_tasks(correction: Correction, journal: Journal) -> list[SortTask]:
    """Return tasks for the corrected images that `--move` has sorted. `classify` removes the rows of such images."""
    content_id = correction.content_id
    entries = journal.find_by_content(content_id) if content_id else []
    sorted_paths = {
        entry.source: journal.get_destination(entry)
        for entry in entries
        if entry.is_moved and journal.is_unmodified(entry)
    }
    journal.reserved_paths.update(sorted_paths, sorted_paths.values())
    return [
        SortTask(source, (), LabelSource.MODEL, content_id, None, source, (), sorted_path)
        for source, sorted_path in sorted_paths.items()
    ]


def _match_relative_paths(
    corrections: list[Correction], tasks: list[SortTask], reader: ResultsReader, corrections_path: Path
) -> dict[int, Correction]:
    """Match the corrections whose images were not found to tasks, by their relative paths. The keys index `tasks`.

    `load_corrections` has resolved such a path against the directory of the corrections file, so each task's relative
    paths are resolved in the same way for the comparison.
    """
    by_path = {
        normalize_unicode(correction.path): correction for correction in corrections if not correction.content_id
    }
    corrections_directory = corrections_path.absolute().parent
    indices_by_correction = defaultdict[Correction, set[int]](set)
    for task_index, task in enumerate(tasks if by_path else ()):
        for path in (
            task.row_path,
            _make_relative(task.source, Path()),
            _make_relative(task.source, reader.path.parent),
        ):
            file = reader.path_resolver.canonicalize(os.path.join(corrections_directory, path))
            if correction := by_path.get(normalize_unicode(file)):
                indices_by_correction[correction].add(task_index)
    for correction, indices in indices_by_correction.items():
        if len(indices) > 1:
            raise UsageError(
                f"{corrections_path}, line {correction.line_number} matches {len(indices)} rows of {reader.path}; "
                "use an absolute path"
            )
    return {indices.pop(): correction for correction, indices in indices_by_correction.items()}


def _make_relative(file: str, directory: Path) -> str:
    try:
        return os.path.relpath(file, directory.resolve())
    except ValueError:  # on another Windows drive
        return file
