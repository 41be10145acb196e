"""Turn a results file into groups of companion images, each with the labels to sort it under."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.locations import is_local_file_path
from dop_rt.data.sort_records import TransferMode
from dop_rt.results import ResultsReader
from dop_rt.results.formats import Row
from dop_rt.results.label_edits import get_labels, is_label_edited
from dop_rt.sorting.companions import StemIndex, is_raw, split_name
from dop_rt.sorting.journal import Journal
from dop_rt.sorting.protection import MoveProtection
from dop_rt.sorting.task import LabelSource, SortTask
from dop_rt.sorting.task_labels import apply_corrections, check_labels, record_corrections
from dop_rt.utils.logging import logger


class PlanOptions(NamedTuple):
    """The options of `dop-rt sort` that affect the plan."""

    corrections_path: Path | None
    new_labels: Collection[str]  # accepted although the run did not have them
    root: Path | None
    mode: TransferMode


def plan_sort(reader: ResultsReader, options: PlanOptions, journal: Journal, index: StemIndex) -> list[list[SortTask]]:
    """Return the groups to sort. The tasks of a group have the same labels, and its main image comes first.

    The images' paths are reserved in `journal`, and their corrections are recorded there.

    Raises:
        UsageError: The results or the corrections are invalid, or a label is unknown.
    """
    tasks, row_labels = _read_tasks(reader, journal)
    if unverifiable_count := sum(1 for task in tasks if task.labels and not (task.stamp or task.content_id)):
        logger.warning(
            "%s rows have no content hash, so changes to their files cannot be detected", f"{unverifiable_count:,}"
        )
    known_labels = {*((reader.metadata and reader.metadata.labels) or row_labels), *options.new_labels}
    known_labels.update(label for correction in journal.corrections.values() for label in correction.labels)
    tasks = apply_corrections(tasks, reader, options.corrections_path, known_labels, journal)
    check_labels(tasks, known_labels, reader.path, options.corrections_path)
    if options.mode != "copy":
        tasks = list(map(_protect_member, tasks))
    if options.mode == "move":
        protection = MoveProtection(reader, options.root, {task.row_path for task in tasks})
        tasks = [
            task
            if task.sorted_path or task.protection_reason
            else task._replace(protection_reason=protection.find_reason(task.source, task.row_path))
            for task in tasks
        ]
    groups = list(_group_companions(tasks, journal, index))
    record_corrections((task for group in groups for task in group), journal)
    # Symbolic links come first, so that they are followed before their targets are moved.
    return sorted(groups, key=lambda group: not os.path.islink(group[0].source))


def _protect_member(task: SortTask) -> SortTask:
    if task.sorted_path or is_local_file_path(task.source):
        return task
    return task._replace(protection_reason="an input is a shard or a URL")


def _read_tasks(reader: ResultsReader, journal: Journal) -> tuple[list[SortTask], set[str]]:
    """Return one task per image, and the labels that the model gave to any row."""
    tasks: dict[tuple[str, str | None], SortTask] = {}  # different images can have had the same path
    predicted_labels: set[str] = set()
    for row in reader:
        file = _resolve_file(reader, row, journal)
        row_labels = tuple(get_labels(row))
        labels = row_labels or (() if "error" in row else (None,))
        label_source = LabelSource.RESULTS_EDIT if is_label_edited(row) else LabelSource.MODEL
        predicted_labels.update(entry["label"] for entry in row.get("top", ()))
        predicted_labels.update(row_labels if label_source is LabelSource.MODEL else ())
        task = SortTask(file, labels, label_source, row.get("content"), row.get("stamp"), row["path"], row_labels)
        if "member" in row:
            task = task._replace(member=str(row["member"] or ""))
        task = _trace_sorted_file(task, journal)
        journal.reserved_paths.update((file, task.source))
        if not task.sorted_path or (task.source, task.content_id) not in tasks:
            tasks[task.source, task.content_id] = task
    return list(tasks.values()), predicted_labels


def _resolve_file(reader: ResultsReader, row: Row, journal: Journal) -> str:
    """Return the canonical path of the image of `row`, which an earlier sort may have moved away."""
    file = reader.path_resolver.canonicalize(reader.path_resolver.resolve_file(row))
    if "file" in row or os.path.lexists(file):
        return file
    # Only the journal can still tell whether the row's `path` was relative to the results file.
    candidate = reader.path_resolver.canonicalize(str(reader.path.resolve().parent / row["path"]))
    return candidate if journal.find_by_source(candidate) else file


def _trace_sorted_file(task: SortTask, journal: Journal) -> SortTask:
    """If the row describes a file that sorting created, which is not a new image, return the task of its original."""
    file = task.source
    entries = journal.find_by_destination(file, include_cancelled=True)
    if not entries or any(
        entry.is_moved and entry.content_id == task.content_id for entry in journal.find_by_source(file)
    ):
        return task
    if os.path.lexists(file):  # otherwise a sort has relabelled it since it was classified
        entries = list(filter(journal.is_unmodified, journal.find_by_destination(file)))
    for entry in reversed(entries):
        if entry.source != file and (entry.mode == "link" or task.content_id in (None, entry.content_id)):
            return task._replace(source=entry.source, content_id=task.content_id or entry.content_id, sorted_path=file)
    return task


def _group_companions(tasks: list[SortTask], journal: Journal, index: StemIndex) -> Iterator[list[SortTask]]:
    tasks_by_stem = defaultdict[tuple[str, str], list[SortTask]](list)
    for task in tasks:
        directory, name = os.path.split(task.sorted_path or task.source)
        tasks_by_stem[directory, split_name(name)[0]].append(task)
    for (directory, stem), group in tasks_by_stem.items():
        # An image with an error row is transferred like a sidecar, if it has a labelled companion.
        labelled_tasks = [task for task in group if task.labels]
        if (
            len(group) > 1
            and labelled_tasks
            and _are_companions(group, journal, index.has_pairing_file(directory, stem))
        ):
            yield _unify_labels(sorted(labelled_tasks, key=lambda task: (is_raw(task.source), task.source)))
        else:
            yield from ([task] for task in group)


def _are_companions(tasks: list[SortTask], journal: Journal, has_pairing_file: bool) -> bool:
    return has_pairing_file or any(
        is_raw(task.source) or any(entry.group_id for entry in journal.find_by_source(task.source)) for task in tasks
    )


def _unify_labels(tasks: list[SortTask]) -> list[SortTask]:
    """Give companions the labels of their main image, or else every label that the user has given one of them."""
    label_source = max(task.label_source for task in tasks)
    deciding_tasks = [task for task in tasks if task.label_source is label_source]
    if label_source is LabelSource.MODEL:
        deciding_tasks = deciding_tasks[:1]
    labels = tuple(dict.fromkeys(label for task in deciding_tasks for label in task.labels if label)) or (None,)
    return [task._replace(labels=labels, label_source=label_source) for task in tasks]
