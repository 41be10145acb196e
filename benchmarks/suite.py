"""The benchmark datasets: their labels, and their images in a seeded random order."""

import random
from pathlib import Path
from typing import NamedTuple

from dop_rt.config import Label
from dop_rt.data.file_scanner import ImageFileScanner
from dop_rt.data.labels import make_label, read_labels
from dop_rt.evaluation.dataset import Dataset, read_dataset
from dop_rt.evaluation.presets import DATASETS

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
SUITE = ("pacs", "imagenet", "rsscn7", "trashnet", "caltech101")

_RSSCN7_LABEL_TEXTS = {
    "aGrass": "grassland",
    "bField": "farmland",
    "cIndustry": "industrial area",
    "dRiverLake": "river or lake",
    "eForest": "forest",
    "fResident": "residential area",
    "gParking": "parking lot",
}
_MAX_HELD_OUT_IMAGES = 16


class BenchmarkDataset(NamedTuple):
    name: str
    labels: list[Label]
    paths: list[str]  # shuffled with a fixed seed, so every prefix is a random sample
    held_out_paths: list[str]  # never timed: for warm-up, tuning and calibration
    ground_truth: dict[str, str]  # path -> label name; empty if unknown

    @property
    def label_texts(self) -> list[str]:
        """The text that goes into the prompt for every label: its first synonym."""
        return [label.synonyms[0] for label in self.labels]

    def replace_labels(self, label_texts: list[str]) -> "BenchmarkDataset":
        """Return a dataset with the same images, `label_texts` as its labels and no ground truth."""
        return self._replace(labels=[make_label(text, "the benchmark") for text in label_texts], ground_truth={})


def load_datasets(directory: Path | None, labels_file: Path | None) -> list[BenchmarkDataset]:
    """Load the datasets to benchmark on.

    Args:
        directory: A directory with subdirectories named in `SUITE`, or a single dataset. None selects the examples.
        labels_file: The labels for a single dataset that has no class directories.
    """
    if not directory:
        return [_load_dataset(EXAMPLES_DIRECTORY / "images", labels_file or EXAMPLES_DIRECTORY / "labels.txt")]
    suite_directories = [] if labels_file else [directory / name for name in SUITE if (directory / name).is_dir()]
    return [_load_dataset(path.absolute(), labels_file) for path in suite_directories or [directory]]


def read_labelled_dataset(directory: Path, all_imagenet_labels: bool = False) -> Dataset:
    """Read a dataset of class directories. RSSCN7's directory names get English synonyms.

    Args:
        directory: The root of the dataset.
        all_imagenet_labels: If the class directories are WordNet ids, use all 1,000 ImageNet labels.
    """
    use_imagenet_labels = all_imagenet_labels and any(directory.glob("n[0-9][0-9][0-9][0-9]*"))
    examples, labels = read_dataset(directory, DATASETS["imagenet-sketch"] if use_imagenet_labels else None)
    if {label.name for label in labels} == _RSSCN7_LABEL_TEXTS.keys():
        labels = [label._replace(synonyms=(_RSSCN7_LABEL_TEXTS[label.name],)) for label in labels]
    return Dataset(examples, labels)


def _load_dataset(directory: Path, labels_file: Path | None) -> BenchmarkDataset:
    if labels_file:
        labels = read_labels(labels_file)
        ground_truth = {}
        paths = [entry for entry in ImageFileScanner()([str(directory)]) if isinstance(entry, str)]
    else:
        examples, labels = read_labelled_dataset(directory)
        ground_truth = {example.path: example.label for example in examples}
        paths = list(ground_truth)
    paths = random.Random(0).sample(sorted(paths), len(paths))
    held_out_count = min(_MAX_HELD_OUT_IMAGES, len(paths) // 4 + 1)
    return BenchmarkDataset(directory.name, labels, paths[held_out_count:], paths[:held_out_count], ground_truth)


def list_imagenet_labels(count: int) -> list[str]:
    """Return `count` distinct lower-case class names: ImageNet-1k's, then ImageNet-21k's."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    names_21k = (description.split(",")[0] for description in ImageNetInfo("imagenet-21k").label_descriptions())
    return list(dict.fromkeys(name.lower() for name in (*IMAGENET_CLASSNAMES, *names_21k)))[:count]
