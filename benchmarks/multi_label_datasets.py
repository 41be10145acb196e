"""The datasets of `benchmarks.multi_label`, each with all the labels of every image."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.suite import read_labelled_dataset
from dop_rt.config import Label
from dop_rt.data.labels import make_label, read_labels
from dop_rt.evaluation.dataset import sample_examples

_BROAD_COCO_CLASSES = {"animal": range(14, 24), "vehicle": range(1, 9), "food": range(46, 56)}
# Model-labelled, from the class names.
_IMAGENET_VEHICLES = """
    403 404 405 407 408 436 444 466 468 472 484 510 511 547 554 555 561 565 569 571 573 575 576 586 595 603 609 612 625
    627 628 654 656 661 665 670 671 675 690 705 717 724 734 751 757 779 780 802 803 814 817 820 829 833 847 864 866 867
    870 871 874 880 895 914
"""
_BROAD_IMAGENET_CLASSES = {
    "dog": [*range(151, 269)],
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "food": [*range(924, 958), *range(959, 966)],
    "vehicle": [*map(int, _IMAGENET_VEHICLES.split())],
}
_IMAGENET_ANIMALS = range(398)


class MultiLabelDataset(NamedTuple):
    labels: list[Label]
    paths: list[str]
    targets: NDArray[np.bool_]  # [images, labels]


def read_coco_datasets(directory: Path) -> dict[str, MultiLabelDataset]:
    """Read COCO in YOLO's layout, with its 80 labels and with three broad ones."""
    labels = read_labels(directory / "config.yaml")
    images = sorted(directory.glob("images/*/*.jpg"))
    targets = np.zeros((len(images), len(labels)), dtype=bool)
    for row, image in enumerate(images):
        annotations = directory / "labels" / image.parent.name / f"{image.stem}.txt"
        if annotations.exists():  # an image without objects has none
            targets[row, [int(line.split()[0]) for line in annotations.read_text().splitlines()]] = True
    paths = list(map(str, images))
    return {
        "COCO": MultiLabelDataset(labels, paths, targets),
        "COCO, broad": _group_classes(paths, targets, _BROAD_COCO_CLASSES),
    }


def read_imagenet_datasets(directory: Path) -> dict[str, MultiLabelDataset]:
    """Read a sample of ImageNet with four broad labels, and with `animal` as well, which includes two of them."""
    paths, targets = _read_class_directories(directory, None)[1:]
    return {
        "Four labels": _group_classes(paths, targets, _BROAD_IMAGENET_CLASSES),
        "Nested": _group_classes(paths, targets, {**_BROAD_IMAGENET_CLASSES, "animal": _IMAGENET_ANIMALS}),
    }


def read_single_label_datasets(suite: Path, sample_size: int) -> dict[str, MultiLabelDataset]:
    """Read the other datasets of the suite, in which each image has exactly one label."""
    names = ("TrashNet", "RSSCN7", "PACS", "Caltech101")
    return {name: _read_class_directories(suite / name.lower(), sample_size) for name in names}


def _read_class_directories(directory: Path, sample_size: int | None) -> MultiLabelDataset:
    examples, labels = read_labelled_dataset(directory, all_imagenet_labels=True)
    examples = sample_examples(examples, sample_size or len(examples), 0)
    targets = np.array([[example.label == label.name for label in labels] for example in examples])
    return MultiLabelDataset(labels, [example.path for example in examples], targets)


def _group_classes(
    paths: Sequence[str], targets: NDArray[np.bool_], classes_by_label: Mapping[str, Collection[int]]
) -> MultiLabelDataset:
    labels = [make_label(name, "the benchmark") for name in classes_by_label]
    columns = [targets[:, list(classes)].any(1) for classes in classes_by_label.values()]
    return MultiLabelDataset(labels, list(paths), np.stack(columns, 1))
