"""Compare the accuracy of fp8 with fp32 on the same images. On a CPU, torch emulates the fp8 arithmetic.

The method is `ensemble`, so fp8 includes token merging if the backbone has it. Both precisions are scored against the
same label embeddings. The embedding store keeps the image embeddings, so an interrupted run resumes.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from benchmarks.suite import BenchmarkDataset, load_datasets
from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.runtime.backbone import Backbone

_MATRIX_PRODUCTS = (F.linear, F.conv2d, F.scaled_dot_product_attention, Tensor.matmul, Tensor.__matmul__)


class _Fp32Accumulation(TorchFunctionMode):
    """Run fp16 matrix products on a CPU in fp32, and round the result as a GPU does. A CPU's fp16 is slow."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATRIX_PRODUCTS and args[0].dtype == torch.float16 and args[0].is_cpu:
            return func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {}).half()
        return func(*args, **kwargs or {})


class Comparison(NamedTuple):
    """Accuracies and the agreement are percentages. `standard_error` is that of the paired difference in accuracy."""

    fp32_accuracy: float
    fp8_accuracy: float
    standard_error: float
    agreement: float
    mean_cosine: float
    min_cosine: float


def compare_embeddings(fp32: Tensor, fp8: Tensor, label_embeddings: Tensor, true_indices: Tensor) -> Comparison:
    """Score two sets of embeddings [N, D] of the same images against `label_embeddings` [M, D]."""
    predicted_indices = (torch.stack([fp32, fp8]) @ label_embeddings.T).argmax(-1)
    fp32_points, fp8_points = 100.0 * (predicted_indices == true_indices)
    cosines = (fp32 * fp8).sum(-1)
    return Comparison(
        fp32_accuracy=fp32_points.mean().item(),
        fp8_accuracy=fp8_points.mean().item(),
        standard_error=(fp8_points - fp32_points).std().item() / math.sqrt(len(fp32)),
        agreement=100 * (predicted_indices[0] == predicted_indices[1]).float().mean().item(),
        mean_cosine=cosines.mean().item(),
        min_cosine=cosines.min().item(),
    )


def average_comparisons(comparisons: Sequence[Comparison]) -> Comparison:
    """Return the unweighted mean over independent datasets."""
    return Comparison(*map(fmean, zip(*comparisons, strict=True)))._replace(
        standard_error=math.hypot(*(comparison.standard_error for comparison in comparisons)) / len(comparisons),
        min_cosine=min(comparison.min_cosine for comparison in comparisons),
    )


def embed_images(backbone: Backbone, paths: Sequence[str]) -> Tensor:
    """Return the first-view embeddings [N, D] of `paths`, which do not depend on the classifier's labels."""
    with _Fp32Accumulation():
        return torch.from_numpy(Classifier(["dog", "cat"], backbone, method="ensemble").embed(paths))


def compute_label_embeddings(backbone: Backbone, dataset: BenchmarkDataset) -> Tensor:
    """Return the prompt ensemble's embeddings [M, D] on the host."""
    return Classifier(dataset.labels, backbone, method="ensemble").pipeline.head.label_embeddings.anchor.cpu()


def _format_row(name: str, comparison: Comparison) -> str:
    return "{:<12}{:>8.2f}{:>8.2f}{:>16.2f}{:>11.1f}{:>13.4f}{:>12.4f}".format(name, *comparison)


@click.command(help=__doc__)
@click.argument("suite_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--sample", "sample_size", type=click.IntRange(2), default=200, help="Images per dataset.")
@click.option("--backbone", "backbone_name")
@click.option("--bundle", "bundle_directory")
@click.option("--device", default="cpu", show_default=True, help="The device that runs fp8.")
def main(
    suite_directory: Path, sample_size: int, backbone_name: str | None, bundle_directory: str | None, device: str
) -> None:
    runtimes = (RuntimeConfig(), RuntimeConfig(precision="fp32"), RuntimeConfig("torch", device, "fp8"))
    text_backbone, *image_backbones = (Backbone.load(backbone_name, bundle_directory, runtime) for runtime in runtimes)
    click.echo(
        f"{'':<12}{'fp32':>8}{'fp8':>8}{'standard error':>16}{'agreement':>11}{'mean cosine':>13}{'min cosine':>12}"
    )
    comparisons = []
    for dataset in load_datasets(suite_directory, None):
        paths = dataset.paths[:sample_size]
        label_names = [label.name for label in dataset.labels]
        true_indices = torch.tensor([label_names.index(dataset.ground_truth[path]) for path in paths])
        fp32, fp8 = (embed_images(backbone, paths) for backbone in image_backbones)
        comparisons.append(
            compare_embeddings(fp32, fp8, compute_label_embeddings(text_backbone, dataset), true_indices)
        )
        click.echo(_format_row(dataset.name, comparisons[-1]))
    click.echo(_format_row("mean", average_comparisons(comparisons)))


if __name__ == "__main__":
    main()
