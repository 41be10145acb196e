"""Measure the accuracy of TPT and ZERO, on the same sample and 64 views as `dop-rt eval --method paper`.

This benchmark and that command share the view features through the feature store.
"""

from collections.abc import Callable
from pathlib import Path

import click
import torch
from torch import Tensor

from benchmarks.baselines import Tpt, Zero, ZeroShot
from benchmarks.reference_clip import ReferenceClip, select_fastest_dtype
from benchmarks.timing import measure_ms
from dop_rt import Classifier
from dop_rt.config import ModelSpec
from dop_rt.evaluation import formatting, metrics
from dop_rt.evaluation.dataset import Example, read_dataset, sample_examples
from dop_rt.utils.logging import make_progress_bar

_Method = Callable[[Tensor], Tensor]


def _embed_views(classifier: Classifier, path: str) -> Tensor:
    """Return the features [N, D] of all of the image's views, with the centre view first."""
    embedder = classifier.pipeline.embedder
    request = embedder.loader.create_request(path)
    batch = embedder.loader.load_batch([request])
    if request.error:
        raise click.ClickException(f"{path}: {request.error}")
    with embedder.runner.activate(synchronize=True):
        first_view = embedder.embed_batch(batch)
        return torch.cat([first_view, embedder.embed_views([request], range(1, classifier.settings.views))[0]])


def _run_method(method: _Method, views: Tensor, label_names: list[str]) -> metrics.Outcome:
    outputs: list[Tensor] = []
    elapsed_ms = measure_ms(lambda: outputs.append(method(views).cpu()))
    top_scores, top_indices = outputs[0].topk(min(5, len(label_names)))
    top_labels = [label_names[index] for index in top_indices.tolist()]
    return metrics.Outcome(top_labels, float(top_scores[0]), len(views), False, elapsed_ms)


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--sample", "sample_size", default=100, show_default=True, help="The number of images.")
@click.option(
    "--tpt/--no-tpt",
    "include_tpt",
    default=True,
    help="Include TPT. With 1,000 labels on a CPU, it takes almost a minute per image.",
)
@click.option("--backbone", "backbone_name", default="vit_b16", show_default=True)
def main(dataset: Path, sample_size: int, include_tpt: bool, backbone_name: str) -> None:
    examples, labels = read_dataset(dataset)
    label_names = [label.name for label in labels]
    label_texts = [label.synonyms[0] for label in labels]
    classifier = Classifier(labels, backbone_name, method="paper")
    checkpoint, device = ModelSpec.parse(backbone_name), classifier.backbone.device
    clip = ReferenceClip.load(checkpoint.architecture, checkpoint.weights, device, select_fastest_dtype(device))

    zero_shot = ZeroShot(clip, label_texts)
    ensemble_features = Classifier(labels, classifier.backbone, method="ensemble").pipeline.head.label_embeddings.anchor
    methods: dict[str, _Method] = {
        "clip": zero_shot,
        **({"TPT": Tpt(clip, label_texts)} if include_tpt else {}),
        "ZERO": Zero(zero_shot.class_features, clip.scale),
        "ZERO on the ensemble": Zero(ensemble_features, clip.scale),
    }
    outcomes: dict[str, dict[Example, metrics.Outcome]] = {name: {} for name in methods}
    for example in make_progress_bar("images", sample_examples(examples, sample_size, 0), unit="image"):
        views = _embed_views(classifier, example.path)
        for name, method in methods.items():
            outcomes[name][example] = _run_method(method, views[:1] if method is zero_shot else views, label_names)
    click.echo(
        formatting.format_table({name: metrics.compute_metrics(outcomes[name], outcomes["clip"]) for name in methods})
    )
    click.echo("The ms column excludes the image encoder.")


if __name__ == "__main__":
    main()
