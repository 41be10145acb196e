"""Runners for dop-rt and for the baselines that use 64 views per image."""

from collections.abc import Callable, Sequence
from typing import Any

import pillow_heif
from PIL import Image
from torch import Tensor

from benchmarks.baselines import Tpt, Zero, ZeroShot
from benchmarks.context import BenchmarkContext
from benchmarks.harness import Runner
from benchmarks.reference_clip import ReferenceClip
from benchmarks.reference_dop import ReferenceDop
from benchmarks.suite import BenchmarkDataset
from dop_rt.method.prompts import sample_style_words

MultiViewMethod = Callable[[Tensor], Tensor]
"""A function from the view embeddings [N, D] of one image to label scores [M]."""

MULTI_VIEW_BASELINES: dict[str, Callable[[ReferenceClip, list[str]], MultiViewMethod]] = {
    "TPT": Tpt,
    # Untrained style tokens have the same inference cost as trained ones.
    "plain DoP": lambda clip, labels: ReferenceDop(clip, labels, sample_style_words(10, 0)),
    "ZERO": lambda clip, labels: Zero(ZeroShot(clip, labels).class_features, clip.scale),
}


def make_multi_view_runner(name: str, clip: ReferenceClip, dataset: BenchmarkDataset) -> Runner:
    """Return a warmed-up runner for `MULTI_VIEW_BASELINES[name]`."""
    pillow_heif.register_heif_opener()
    make_method = MULTI_VIEW_BASELINES[name]
    # Warm up on 16 views and two labels, because a full-size call can take minutes.
    warmup_method = make_method(clip, dataset.label_texts[:2])
    warmup_method(clip.encode_image(clip.make_views(Image.open(dataset.held_out_paths[0]), 16)))
    method = make_method(clip, dataset.label_texts)

    def predict_label(path: str) -> str:
        scores = method(clip.encode_image(clip.make_views(Image.open(path))))
        return dataset.labels[int(scores.argmax())].name

    return lambda paths: [predict_label(path) for path in paths]


def make_dop_runner(context: BenchmarkContext, dataset: BenchmarkDataset, **options: Any) -> Runner:
    """Return a runner for `context.make_classifier(dataset, **options)`. It raises RuntimeError if an image fails."""
    classifier = context.make_classifier(dataset, **options)

    def predict_labels(paths: Sequence[str]) -> list[str]:
        predictions = [classifier.classify(paths[0])] if len(paths) == 1 else list(classifier.classify_many(paths))
        for prediction in predictions:
            if prediction.error:
                raise RuntimeError(f"{prediction.path}: {prediction.error}")
        return [str(prediction.label) for prediction in predictions]

    return predict_labels
