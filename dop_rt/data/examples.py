"""Read the labelled example images for few-shot adaptation."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dop_rt.config import ExampleSource
from dop_rt.data.corrected_images import CorrectedImageFinder, list_directory_images
from dop_rt.data.corrections import find_nearest_label, load_corrections
from dop_rt.data.directory_names import parse_directory_name
from dop_rt.data.file_scanner import ImageFileScanner
from dop_rt.data.labels import format_first_items, normalize_spelling
from dop_rt.data.sort_history import SortHistory
from dop_rt.errors import UsageError

_SOURCE_HINT = "pass a directory of <label>/image, or a corrections file"


class LabelledImages(NamedTuple):
    """Example images and their labels."""

    labels: dict[str, tuple[str, ...]]  # by image path; an empty tuple means "none of these"
    is_representative: bool  # False for corrections, which are biased towards the hardest images
    missing_paths: list[str]  # of the corrected images that cannot be found


def read_examples(source: ExampleSource, label_names: Sequence[str]) -> LabelledImages:
    """Read the examples in `source`.

    Args:
        source: A directory of `<label>/image`, a corrections file, or a mapping from image paths to labels.
        label_names: The classifier's labels. A label that differs from one only in case or spacing is mapped to it.

    Raises:
        UsageError: `source` is missing or empty, or an example is unreadable, unlabelled or has an unknown label.
    """
    labels_by_path: dict[str, tuple[str, ...]]
    missing_paths: list[str] = []
    is_representative = True
    if isinstance(source, Mapping):
        labels_by_path = {
            os.fspath(path): (labels,) if isinstance(labels, str) else tuple(labels) for path, labels in source.items()
        }
    elif not os.path.exists(source):
        raise UsageError(f"the examples path {source} does not exist; {_SOURCE_HINT}")
    elif os.path.isdir(source):
        labels_by_path = _read_example_directory(Path(source))
    else:
        labels_by_path, missing_paths = _read_corrected_images(Path(source), label_names)
        is_representative = False
    if not labels_by_path and not missing_paths:
        raise UsageError(f"the examples contain no image; {_SOURCE_HINT}")
    exact_names = set(label_names)
    names_by_spelling = {normalize_spelling(name): name for name in label_names}

    def resolve_label(label: str, path: str) -> str:
        if label in exact_names:
            return label
        if (spelling := normalize_spelling(label)) in names_by_spelling:
            return names_by_spelling[spelling]
        choices = format_first_items(list(map(repr, label_names)))
        raise UsageError(
            f"the example {path} has the label {label!r}, which is not among {choices} "
            f"(the nearest is {find_nearest_label(label, label_names)!r}); add or rename it"
        )

    resolved = {path: tuple(resolve_label(label, path) for label in labels) for path, labels in labels_by_path.items()}
    return LabelledImages(resolved, is_representative, missing_paths)


def iter_neighbouring_images(source: ExampleSource, label_names: Sequence[str]) -> Iterator[str]:
    """Yield the image files in the directories that contain an example, without descending into subdirectories."""
    for directory in sorted(
        {os.path.dirname(os.path.abspath(path)) for path in read_examples(source, label_names).labels}
    ):
        yield from list_directory_images(directory)


def _read_corrected_images(path: Path, label_names: Sequence[str]) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    """Return the labels by the current path of each corrected image, and the last known paths of the missing ones."""
    history = SortHistory([path.absolute().parent])
    finder = CorrectedImageFinder(path.absolute().parent, history)
    labels_by_path, missing_paths = {}, []
    for correction in load_corrections(path, label_names, history):
        if image_path := finder.find_image(correction):
            labels_by_path[image_path] = correction.labels
        else:
            missing_paths.append(correction.path)
    if missing_paths and not labels_by_path and not any(os.path.isdir(os.path.dirname(file)) for file in missing_paths):
        raise UsageError(f"no image in {path} can be found, such as {missing_paths[0]}; check its paths")
    return labels_by_path, missing_paths


def _read_example_directory(root: Path) -> dict[str, tuple[str, ...]]:
    labels_by_path: dict[str, tuple[str, ...]] = {}
    for file in ImageFileScanner()([str(root)]):
        if not isinstance(file, str):
            raise UsageError(f"the example {file.path}: {file.content}")
        directories = Path(file).relative_to(root).parts[:-1]
        if not directories:
            raise UsageError(f"the example {file} has no label; move it to a subdirectory named after its label")
        label = parse_directory_name(directories[0])
        labels_by_path[file] = () if label is None else (label,)
    return labels_by_path
