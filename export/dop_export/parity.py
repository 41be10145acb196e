"""The parity check that every engine's output must pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_COSINE = {
    "fp32": 0.9999,
    "fp16": 0.999,
    "bf16": 0.995,
    "int8": 0.98,
    "fp8": 0.98,
    "fp16-merged": 0.99,
    "fp8-merged": 0.98,
}
"""The minimum cosine similarity to the fp32 torch output, for each precision with and without token merging."""


def compute_min_cosine(features: Tensor, reference: Tensor) -> float:
    """Return the minimum cosine similarity between corresponding vectors of `features` and `reference`.

    Return -1 if the shapes differ or `features` has a non-finite value.
    """
    if features.shape != reference.shape or not torch.isfinite(features).all():
        return -1.0
    return F.cosine_similarity(features.cpu().double(), reference.cpu().double(), dim=-1).min().item()
