"""Checks an exported classifier's outputs on the bundle's probe images."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dop_export.parity import MIN_COSINE
from dop_rt.bundle.artifact_cache import format_variant
from dop_rt.classifier import Classifier
from dop_rt.engines.base import ExecutionTarget
from dop_rt.errors import ParityError
from dop_rt.standalone.graph import Scorer

RunFunction = Callable[[NDArray[np.uint8]], list[NDArray[Any]]]
"""Maps images [B, size, size, 3] to their scores and embeddings."""

_MAX_SCORE_ERROR = 0.002


class Agreement(NamedTuple):
    min_cosine: float  # of the embeddings, with open_clip's in fp32
    max_score_error: float  # from the scores that the runtime gives the same embeddings


def check_classifier(run: RunFunction, classifier: Classifier, target: ExecutionTarget) -> Agreement:
    """Compare the outputs of `run` with the probes' embeddings and with `classifier`'s head.

    Raises:
        ParityError: The embeddings or the scores differ by more than their tolerance.
    """
    preprocess, probe = classifier.backbone.preprocess, classifier.backbone.artifacts.load_probe("image")
    pixels = probe.inputs[0].permute(0, 2, 3, 1) * torch.tensor(preprocess.std) + torch.tensor(preprocess.mean)
    images = (255 * pixels).round().to(torch.uint8).contiguous()
    scores, embeddings = map(torch.from_numpy, run(images.numpy()))
    agreement = Agreement(
        min_cosine=(embeddings * probe.features).sum(-1).min().item(),
        max_score_error=(scores - Scorer(classifier)(embeddings)).abs().max().item(),
    )
    min_cosine = MIN_COSINE[format_variant(target.precision, target.approximate)]
    if not (agreement.min_cosine >= min_cosine and agreement.max_score_error <= _MAX_SCORE_ERROR):
        raise ParityError(
            f"the export fails its check (cosine {agreement.min_cosine:.4f}, score error "
            f"{agreement.max_score_error:.4f}) and was not written; try a higher --precision"
        )
    return agreement
