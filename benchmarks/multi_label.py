"""Measure multi-label classification with and without examples, for the table in docs/learning.md.

COCO is a directory in YOLO's layout, and SUITE is the directory of the benchmark suite. Each split takes its examples
from one half of a dataset, and measures micro F1 at the default threshold on the other half.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.multi_label_datasets import (
    MultiLabelDataset,
    read_coco_datasets,
    read_imagenet_datasets,
    read_single_label_datasets,
)
from dop_rt import Classifier
from dop_rt.config import ExampleSource, RuntimeConfig
from dop_rt.data.directory_names import make_directory_name
from dop_rt.evaluation.formatting import align_columns
from dop_rt.runtime.backbone import Backbone

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_THRESHOLD = 0.5


class Candidate(NamedTuple):
    """An image that may become an example."""

    path: str
    labels: tuple[str, ...]
    filed_label: str | None  # one of `labels`, at random
    threshold_distance: float  # of the zero-shot score that is nearest to the threshold
    is_wrong: bool  # the zero-shot labels differ from `labels`


def _label_completely(candidates: Sequence[Candidate], directory: Path, count: int) -> ExampleSource:
    return {candidate.path: candidate.labels for candidate in candidates[:count]}


def _correct_least_confident(candidates: Sequence[Candidate], directory: Path, count: int) -> ExampleSource:
    return _label_completely(sorted(candidates, key=lambda candidate: candidate.threshold_distance), directory, count)


def _correct_errors(candidates: Sequence[Candidate], directory: Path, count: int) -> ExampleSource:
    return _label_completely([candidate for candidate in candidates if candidate.is_wrong], directory, count)


def _file_under_all_labels(candidates: Sequence[Candidate], directory: Path, count: int) -> ExampleSource:
    for candidate in candidates[:count]:
        for label in candidate.labels or (None,):
            _link_example(directory, label, candidate.path)
    return directory


def _file_under_one_label(
    candidates: Sequence[Candidate], directory: Path, count: int, label_fraction: float = 1.0
) -> ExampleSource:
    """File up to `count` images under each label, for `label_fraction` of the labels and for at least one."""
    labels = list(dict.fromkeys(candidate.filed_label for candidate in candidates if candidate.filed_label))
    for label in labels[: max(1, int(label_fraction * len(labels)))]:
        for path in [candidate.path for candidate in candidates if candidate.filed_label == label][:count]:
            _link_example(directory, label, path)
    return directory


def _link_example(directory: Path, label: str | None, path: str) -> None:
    label_directory = directory / make_directory_name(label)
    label_directory.mkdir(exist_ok=True)
    (label_directory / f"{len(list(label_directory.iterdir()))}{Path(path).suffix}").symlink_to(Path(path).absolute())


_SCENARIOS: dict[str, Callable[[Sequence[Candidate], Path], ExampleSource]] = {
    "4 random images": partial(_label_completely, count=4),
    "16 random images": partial(_label_completely, count=16),
    "128 random images": partial(_label_completely, count=128),
    "20 least confident images": partial(_correct_least_confident, count=20),
    "20 wrong images": partial(_correct_errors, count=20),
    "directory, 128 images under all their labels": partial(_file_under_all_labels, count=128),
    "directory, 1 per label": partial(_file_under_one_label, count=1),
    "directory, 4 per label": partial(_file_under_one_label, count=4),
    "directory, 16 per label": partial(_file_under_one_label, count=16),
    "directory, 16 for half of the labels": partial(_file_under_one_label, count=16, label_fraction=0.5),
    "directory, 16 for one label": partial(_file_under_one_label, count=16, label_fraction=0),
}


def _compute_scores(classifier: Classifier, paths: Sequence[str]) -> NDArray[np.float64]:
    rows = (dict(prediction.top) for prediction in classifier.classify_many(paths))
    return np.array([[scores[name] for name in classifier.labels] for scores in rows])


def _compute_unlimited_scores(classifier: Classifier, paths: Sequence[str]) -> NDArray[np.float64]:
    """Return the zero-shot scores without `BackgroundModel.limit_distances`."""
    backbone = classifier.backbone
    embeddings = torch.from_numpy(classifier.embed(paths)).to(backbone.device)
    label_embeddings, threshold = classifier.pipeline.head.class_embeddings, backbone.family.multi_label_threshold
    return backbone.priors.background.compute_scores(embeddings, label_embeddings, threshold).double().cpu().numpy()


def _list_candidates(
    dataset: MultiLabelDataset, scores: NDArray[np.float64], rows: NDArray[np.int64], generator: np.random.Generator
) -> list[Candidate]:
    candidates = []
    for row in rows:
        labels = tuple(dataset.labels[index].name for index in dataset.targets[row].nonzero()[0])
        filed_label = labels[generator.integers(len(labels))] if labels else None
        is_wrong = bool(((scores[row] >= _THRESHOLD) != dataset.targets[row]).any())
        threshold_distance = abs(scores[row] - _THRESHOLD).min()
        candidates.append(Candidate(dataset.paths[row], labels, filed_label, threshold_distance, is_wrong))
    return candidates


def evaluate_dataset(dataset: MultiLabelDataset, backbone: Backbone, split_count: int) -> dict[str, Any]:
    """Return the zero-shot mAP, and the micro F1 of each scenario in each split."""
    build_classifier = partial(Classifier, dataset.labels, backbone, multi_label=True, top_k=len(dataset.labels))
    classifier = build_classifier()
    zero_shot_scores = _compute_scores(classifier, dataset.paths)
    unlimited_scores = _compute_unlimited_scores(classifier, dataset.paths)
    f1_by_scenario: dict[str, list[float]] = {}
    for seed in range(split_count):
        generator = np.random.default_rng(seed)
        fit_rows, test_rows = np.array_split(generator.permutation(len(dataset.paths)), 2)
        candidates = _list_candidates(dataset, zero_shot_scores, fit_rows, generator)
        scores_by_scenario = {
            "none, without the distance limit": unlimited_scores[test_rows],
            "none": zero_shot_scores[test_rows],
        }
        for name, make_examples in _SCENARIOS.items():
            with TemporaryDirectory() as directory:
                classifier = build_classifier(examples=make_examples(candidates, Path(directory)))
            scores_by_scenario[name] = _compute_scores(classifier, [dataset.paths[row] for row in test_rows])
        for name, scores in scores_by_scenario.items():
            f1 = f1_score(dataset.targets[test_rows], scores >= _THRESHOLD, average="micro")
            f1_by_scenario.setdefault(name, []).append(round(f1, 4))
    columns = dataset.targets.any(0)
    return {
        "images": len(dataset.paths),
        "labels": len(dataset.labels),
        "zero_shot_map": round(average_precision_score(dataset.targets[:, columns], zero_shot_scores[:, columns]), 4),
        "f1": f1_by_scenario,
    }


@click.command(help=__doc__)
@click.argument("coco", type=_DIRECTORY)
@click.argument("suite", type=_DIRECTORY, required=False)
@click.option("--sample", "sample_size", default=1000, show_default=True, help="Images per single-label dataset.")
@click.option("--splits", "split_count", default=10, show_default=True, help="Random splits per dataset.")
@click.option("--backbone", "backbone_name", help="The backbone to measure, instead of the default one.")
@click.option("--bundle", type=_DIRECTORY, help="An exported backbone to measure.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results here.")
def main(
    coco: Path,
    suite: Path | None,
    sample_size: int,
    split_count: int,
    backbone_name: str | None,
    bundle: Path | None,
    json_path: Path | None,
) -> None:
    backbone = Backbone.load(backbone_name, bundle, RuntimeConfig())
    datasets = read_coco_datasets(coco)
    if suite:
        datasets |= read_imagenet_datasets(suite / "imagenet") | read_single_label_datasets(suite, sample_size)
    results = {name: evaluate_dataset(dataset, backbone, split_count) for name, dataset in datasets.items()}
    rows = [["examples", *results]]
    for scenario in results["COCO"]["f1"]:
        rows.append([scenario, *(f"{fmean(result['f1'][scenario]):.3f}" for result in results.values())])
    rows.append(["zero-shot mAP", *(f"{result['zero_shot_map']:.3f}" for result in results.values())])
    click.echo(align_columns(rows))
    if json_path:
        json_path.write_text(json.dumps({"backbone": backbone.name, "datasets": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
