"""Select the images to evaluate, with their expected labels, and hold out the few-shot examples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dop_rt.config import ExampleSource
from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.directory_names import NONE_OF_THESE
from dop_rt.data.examples import read_examples
from dop_rt.data.source_lookup import find_source
from dop_rt.errors import UsageError
from dop_rt.evaluation.config import EvaluationConfig
from dop_rt.evaluation.dataset import Example, sample_examples, sample_shots
from dop_rt.utils.logging import logger

ExpectedLabels = dict[Example, tuple[str, ...]]
"""The ground truth of each image. An empty tuple means "none of these"."""


class Selection(NamedTuple):
    expected_labels: ExpectedLabels  # of the images to evaluate
    examples: ExampleSource | None  # the few-shot examples, none of which is evaluated


def select_images(config: EvaluationConfig, images: Sequence[Example]) -> Selection:
    """Apply the corrections, hold out the examples, and sample the remaining `images`.

    The strata of the sample are the dataset's own classes, so corrections do not change which images are sampled.

    Raises:
        UsageError: The corrections or the examples are invalid, or no image is left to evaluate.
    """
    multi_label, examples = config.classifier.output.multi_label, config.classifier.examples
    label_names = [label.name for label in config.classifier.labels]
    expected: ExpectedLabels = (
        merge_duplicate_images(images) if multi_label else {image: (image.label,) for image in images}
    )
    if config.corrections:
        corrected = _match_by_content(expected, read_examples(config.corrections, label_names).labels)
        logger.info("%s corrections match images of the dataset", f"{len(corrected):,}")
        expected |= corrected

    if config.shot_count:
        examples = _sample_shots(expected, config.shot_count, config.seed)
    if examples is not None:
        held_out = _match_by_content(expected, read_examples(examples, label_names).labels)
        expected = {image: labels for image, labels in expected.items() if image not in held_out}
        if not expected:
            raise UsageError("every image of the dataset is an example, so none is left to evaluate; use --shots N")
        if held_out:
            logger.info("%s images of the dataset are examples, and are not evaluated", f"{len(held_out):,}")

    sample = sample_examples(list(expected), config.sample_size, config.seed) if config.sample_size else expected
    return Selection({image: expected[image] for image in sample if multi_label or expected[image]}, examples)


def merge_duplicate_images(images: Sequence[Example]) -> ExpectedLabels:
    """Return the first image of each distinct content, with the labels of all its copies."""
    first_by_content: dict[str, Example] = {}
    labels_by_image: dict[Example, dict[str, None]] = {}  # each value is an ordered set
    for image in images:
        first_image = first_by_content.setdefault(_identify_image(image.path), image)
        labels = labels_by_image.setdefault(first_image, {})
        if image.label != NONE_OF_THESE:
            labels[image.label] = None
    return {image: tuple(labels) for image, labels in labels_by_image.items()}


def _identify_image(path: str) -> str:
    return try_compute_content_id(path) or path


def _sample_shots(expected: ExpectedLabels, shot_count: int, seed: int) -> dict[str, tuple[str, ...]]:
    """Return all labels, by path, of the images that are drawn for any class or for "none of these"."""
    candidates = [
        image._replace(label=label) for image, labels in expected.items() for label in labels or (NONE_OF_THESE,)
    ]
    if not (shot_paths := sample_shots(candidates, shot_count, seed)):
        raise UsageError(f"--shots {shot_count} needs a class with at least 2 images; add images")
    return {image.path: labels for image, labels in expected.items() if image.path in shot_paths}


def _match_by_content(images: Iterable[Example], labels_by_path: Mapping[str, tuple[str, ...]]) -> ExpectedLabels:
    """Return those of `images` that are identical to a key of `labels_by_path`, with the labels of that key."""
    sizes = {find_source(path).get_size() for path in labels_by_path}  # an image of another size is not read
    labels_by_content = {_identify_image(path): labels for path, labels in labels_by_path.items()}
    candidates = (image for image in images if find_source(image.path).get_size() in sizes)
    return {
        image: labels_by_content[content]
        for image in candidates
        if (content := _identify_image(image.path)) in labels_by_content
    }
