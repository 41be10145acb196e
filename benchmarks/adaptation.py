"""Measure few-shot and transductive adaptation, for the tables in docs/adaptation.md.

SUITE is the directory of the benchmark suite. EXTRA_DATASETS are further dataset directories. A dataset whose class
directories are named by WordNet ids is classified against all 1,000 ImageNet labels. Each image gets one view.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from torch import Tensor

from benchmarks.adaptation_experiments import (
    EncodedDataset,
    Metrics,
    evaluate_corrections,
    evaluate_dominant_classes,
    evaluate_few_shot,
    evaluate_samples,
    evaluate_transductive,
)
from benchmarks.suite import SUITE, read_labelled_dataset
from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.evaluation.dataset import sample_examples
from dop_rt.evaluation.formatting import align_columns
from dop_rt.runtime.backbone import Backbone

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_CORRECTION_COUNT = 20
_SHOT_COUNTS = (1, 4, 16)
_MIN_IMAGES_PER_LABEL = 8  # With fewer on average, the few-shot rows are omitted.
_OTHER_CLASS_FRACTION = 0.15  # Of the images outside a dominant class, the fraction that is kept.
_IMAGENET_DOG_INDICES = torch.arange(151, 269)


def _build_dataset(classifier: Classifier, features: Tensor, targets: Tensor) -> EncodedDataset:
    label_features = classifier.pipeline.head.label_embeddings.anchor.cpu()
    return EncodedDataset(features, targets, label_features, classifier.backbone.scale * features @ label_features.T)


def _encode_dataset(directory: Path, backbone: Backbone, sample_size: int) -> EncodedDataset:
    examples, labels = read_labelled_dataset(directory, all_imagenet_labels=True)
    examples = sample_examples(examples, sample_size, 0)
    classifier = Classifier(labels, backbone, method="ensemble")
    label_indices = {name: index for index, name in enumerate(classifier.labels)}
    targets = torch.tensor([label_indices[example.label] for example in examples])
    return _build_dataset(
        classifier, torch.from_numpy(classifier.embed([example.path for example in examples])), targets
    )


def _select_dogs(imagenet: EncodedDataset, backbone: Backbone) -> EncodedDataset:
    """Return the dogs of the ImageNet sample, with the labels `dog` and `wolf`."""
    dogs = imagenet[torch.isin(imagenet.targets, _IMAGENET_DOG_INDICES)]
    classifier = Classifier(["dog", "wolf"], backbone, method="ensemble")
    return _build_dataset(classifier, dogs.features, torch.zeros_like(dogs.targets))


def _evaluate_dataset(dataset: EncodedDataset, distractor_features: Tensor, logit_scale: float) -> dict[str, Metrics]:
    logits = dataset.zero_shot_logits
    rows = {
        "zero-shot": {
            "images": len(dataset),
            "accuracy": dataset.compute_accuracy(logits),
            "calibration error": dataset.compute_calibration_error(logits),
        }
    }
    distractor_logits = logit_scale * distractor_features @ dataset.label_features.T
    rows |= evaluate_transductive(dataset, distractor_features, distractor_logits)
    rows["--adapt, dominant class"] = evaluate_dominant_classes(dataset, _OTHER_CLASS_FRACTION)
    rows["--adapt, single class"] = evaluate_dominant_classes(dataset, other_fraction=0, trial_count=1)
    rows[f"{_CORRECTION_COUNT} corrections"] = evaluate_corrections(dataset, _CORRECTION_COUNT)
    if len(dataset) >= _MIN_IMAGES_PER_LABEL * logits.shape[1]:
        for shot_count in _SHOT_COUNTS:
            rows[f"{shot_count}-shot"] = evaluate_few_shot(dataset, shot_count, compare_methods=shot_count > 4)
    return rows


def _print_rows(dataset_name: str, rows: dict[str, Metrics]) -> None:
    cells = [
        [row_name, ", ".join(f"{name} {round(value, 1)}" for name, value in metrics.items())]
        for row_name, metrics in rows.items()
        if metrics
    ]
    click.echo(f"\n{dataset_name}\n{align_columns(cells)}")


@click.command(help=__doc__)
@click.argument("suite", type=_DIRECTORY)
@click.argument("extra_datasets", nargs=-1, type=_DIRECTORY)
@click.option("--sample", "sample_size", default=1400, show_default=True, help="Images per dataset of the suite.")
@click.option("--extra-sample", "extra_sample_size", default=700, show_default=True, help="Images per extra dataset.")
@click.option("--backbone", "backbone_name", help="The backbone to measure, instead of the default one.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results here.")
def main(
    suite: Path,
    extra_datasets: Sequence[Path],
    sample_size: int,
    extra_sample_size: int,
    backbone_name: str | None,
    json_path: Path | None,
) -> None:
    backbone = Backbone.load(backbone_name, None, RuntimeConfig())
    datasets = {name: _encode_dataset(suite / name, backbone, sample_size) for name in SUITE}
    datasets |= {path.name: _encode_dataset(path, backbone, extra_sample_size) for path in extra_datasets}
    results = {}
    for name, dataset in datasets.items():
        # The distractor images must be unrelated to this dataset's labels.
        distractors = datasets["trashnet" if len(dataset.label_features) >= 1000 else "imagenet"]
        results[name] = _evaluate_dataset(dataset, distractors.features, backbone.scale)
        if name == "imagenet":
            results[name]["--adapt, dog or wolf"] = evaluate_samples([_select_dogs(dataset, backbone)])
        _print_rows(name, results[name])
    if json_path:
        json_path.write_text(json.dumps({"backbone": backbone.name, "datasets": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
