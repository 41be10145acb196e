"""Read and sample a labelled dataset, in directories or in shards."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from dop_rt.config import Label
from dop_rt.data.directory_names import NONE_OF_THESE, parse_directory_name
from dop_rt.data.labels import format_first_items, make_label, normalize_spelling
from dop_rt.errors import UsageError
from dop_rt.evaluation.dataset_scanner import scan_dataset
from dop_rt.evaluation.presets import DatasetPreset
from dop_rt.method.prompts import make_permutation
from dop_rt.utils.logging import logger

_WORDNET_ID = re.compile(r"n[0-9]{8}")
# open_clip names two ImageNet classes "missile" and two "sunglasses". These are the second of each pair.
_IMAGENET_PROMPT_OVERRIDES = {"n04008634": "projectile", "n04356056": "dark glasses"}


class Example(NamedTuple):
    """An image and its ground-truth label."""

    path: str
    domain: str
    label: str


class Dataset(NamedTuple):
    examples: list[Example]
    labels: list[Label]


def read_dataset(
    root: Path | str,
    preset: DatasetPreset | None = None,
    labels: Sequence[Label] = (),
    include_negatives: bool = False,
    image_column: str | None = None,
    label_column: str | None = None,
) -> Dataset:
    """List the images in `root`, with their domains and labels.

    Args:
        root: A directory of `<domain>/<class>/image` or `<class>/image`, or shards: a path, a pattern or a URL.
        preset: The metadata of one of the paper's datasets.
        labels: The classes. The default is those of `preset`, or else the names of the class directories.
            If the classes are numbers that match no label, they are indices into `labels`.
        include_negatives: Whether to include the images in "(none of these)" directories, with that as their label.
        image_column: The Parquet column with the images.
        label_column: The Parquet column with the classes. The default is `label`.

    Raises:
        UsageError: `root` has another layout, or a class directory matches no label.
    """
    preset = preset or DatasetPreset()
    positives, negatives = [], []
    for path, (domain, directory_name) in scan_dataset(str(root), preset.split, image_column, label_column).items():
        class_name = parse_directory_name(directory_name)
        if class_name is None:
            negatives.append(Example(path, domain, NONE_OF_THESE))
        else:
            positives.append(Example(path, domain, class_name))
    if negatives and not include_negatives:
        logger.info("the images in %s are evaluated only with --multi-label", NONE_OF_THESE)

    class_names = sorted({example.label for example in positives})
    labels_by_class = _resolve_labels(class_names, labels, preset)
    if unknown_names := [name for name in class_names if name not in labels_by_class]:
        raise UsageError(f"the class directory {unknown_names[0]} is not among the labels; check --labels or --preset")
    distinct_labels = list(dict.fromkeys(labels_by_class.values()))
    if len(distinct_labels) != len(labels):
        first_names = format_first_items([repr(label.name) for label in distinct_labels])
        logger.info("%s labels: %s", f"{len(distinct_labels):,}", first_names)
        if all(label.name.isdigit() for label in distinct_labels):
            logger.warning("the classes are numbers; if they are indices, list their names in order in --labels")
    examples = [Example(path, domain, labels_by_class[class_name].name) for path, domain, class_name in positives]
    return Dataset(examples + negatives if include_negatives else examples, distinct_labels)


def sample_examples(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Return `count` examples in their original order, stratified by domain and class.

    For one `seed`, a larger sample contains every smaller one.
    """
    strata = defaultdict(list)
    for index, example in enumerate(examples):
        strata[example.domain, example.label].append(index)
    ranked_indices = []
    for stratum, indices in strata.items():  # spread each stratum evenly over [0, 1), from a random offset
        offset = random.Random(f"start {seed} {stratum}").random()
        permutation = make_permutation(len(indices), f"order {seed} {stratum}")
        ranked_indices += [((rank + offset) / len(indices), indices[row]) for rank, row in enumerate(permutation)]
    selected_indices = sorted(index for _, index in sorted(ranked_indices)[:count])
    return [examples[index] for index in selected_indices]


def sample_shots(examples: Sequence[Example], count: int, seed: int) -> dict[str, str]:
    """Return the labels, by path, of up to `count` seeded examples per class. Each class keeps one test image."""
    paths_by_label = defaultdict(list)
    for example in examples:
        paths_by_label[example.label].append(example.path)
    return {
        paths[index]: label
        for label, paths in paths_by_label.items()
        for index in make_permutation(len(paths), f"shots {seed} {label}")[1 : count + 1]
    }


def _resolve_labels(class_names: Sequence[str], labels: Sequence[Label], preset: DatasetPreset) -> dict[str, Label]:
    """Return labels by class name. If `labels` only reword some of the classes, the other classes are inferred."""
    given = _match_labels(class_names, labels)
    if labels and given.keys() >= set(class_names):
        return given
    labels_by_index = {str(index): label for index, label in enumerate(labels)}
    if labels and given.keys().isdisjoint(class_names) and labels_by_index.keys() >= set(class_names):
        logger.info("the classes are taken as indices into the labels: 0 is %r", labels[0].name)
        return labels_by_index
    inferred = _infer_labels(class_names, preset)
    reworded = _match_labels([label.name for label in inferred.values()], labels)
    labels_by_class = {name: reworded.get(label.name, label) for name, label in inferred.items()}
    return labels_by_class if set(labels) <= set(labels_by_class.values()) else given


def _match_labels(class_names: Sequence[str], labels: Sequence[Label]) -> dict[str, Label]:
    """Return `labels` by name, and by each of `class_names` that differs from a name only in spelling."""
    labels_by_class = {label.name: label for label in labels}
    labels_by_spelling = {normalize_spelling(label.name): label for label in labels}
    for name in class_names:
        if label := labels_by_spelling.get(normalize_spelling(name)):
            labels_by_class.setdefault(name, label)
    return labels_by_class


def _infer_labels(class_names: Sequence[str], preset: DatasetPreset) -> dict[str, Label]:
    """Return labels by class name, from ImageNet's classes, from `preset`, or from the names themselves."""
    if preset.imagenet_subset or all(map(_WORDNET_ID.fullmatch, class_names)):
        return _make_imagenet_labels(_read_synsets(preset.imagenet_subset) if preset.imagenet_subset else class_names)
    if preset.class_names and all(map(str.isdigit, class_names)):
        return {str(index): make_label(name, f"class {index}") for index, name in enumerate(preset.class_names)}
    labels_by_spelling: dict[str, Label] = {}  # "Dog" in one domain and "dog" in another are one class
    return {
        name: labels_by_spelling.setdefault(normalize_spelling(name), make_label(name, f"the directory {name}"))
        for name in class_names
    }


def _read_synsets(subset: str) -> list[str]:
    return files("timm.data").joinpath("_info", f"{subset}_synsets.txt").read_text().split()


def _make_imagenet_labels(synsets: Sequence[str]) -> dict[str, Label]:
    """Return the labels of `synsets`, by WordNet id and by class index. A name includes its id, so it is unique."""
    from open_clip import IMAGENET_CLASSNAMES

    selected_synsets = set(synsets)
    labels_by_class = {}
    for index, (synset, name) in enumerate(zip(_read_synsets("imagenet"), IMAGENET_CLASSNAMES, strict=True)):
        if synset in selected_synsets:
            label = Label(f"{synset} {name}", (_IMAGENET_PROMPT_OVERRIDES.get(synset, name),), f"class {synset}")
            labels_by_class[synset] = labels_by_class[str(index)] = label
    return labels_by_class
