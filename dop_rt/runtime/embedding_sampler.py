"""Samples a run's embeddings, to tell afterwards whether another option would suit its images."""

from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.method.head import ClassificationHead
from dop_rt.method.multi_label import should_suggest_multi_label
from dop_rt.method.transductive import should_suggest_adaptation
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.priors import has_priors

_MAX_SAMPLE_SIZE = 512


class SampleSummary(NamedTuple):
    unmatched_fraction: float = 0.0  # of images that match no label; 0 unless there are enough to report
    suits_adaptation: bool = False


class EmbeddingSampler:
    """Keeps an evenly spaced sample of the embeddings that it receives."""

    def __init__(self) -> None:
        self._sample: list[Tensor] = []
        self._seen_count = 0
        self._stride = 1

    def add(self, embeddings: Tensor) -> None:
        self._sample += embeddings[-self._seen_count % self._stride :: self._stride].clone()
        self._seen_count += len(embeddings)
        while len(self._sample) > _MAX_SAMPLE_SIZE:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def summarize(self, backbone: Backbone, head: ClassificationHead) -> SampleSummary:
        """Analyse the sample. The summary is empty if the backbone's priors would have to be learned first."""
        if not self._sample or not has_priors(backbone.artifacts):
            return SampleSummary()
        background, threshold = backbone.priors.background, backbone.family.multi_label_threshold
        with backbone.runner.activate():
            embeddings = torch.stack(self._sample).nan_to_num()
            best_scores = background.compute_scores(embeddings, head.class_embeddings, threshold).amax(1)
            unmatched_count = int((best_scores < 0.5).sum())
            if should_suggest_multi_label(unmatched_count, len(embeddings)):
                return SampleSummary(unmatched_fraction=unmatched_count / len(embeddings))
            logits = head.compute_zero_shot_logits(embeddings)
            return SampleSummary(suits_adaptation=should_suggest_adaptation(embeddings, logits))
