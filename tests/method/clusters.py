"""Synthetic clustered features with noisy zero-shot logits."""

import torch
from torch.nn.functional import normalize, one_hot


def make_clusters(cluster_sizes, seed=0, width=64, label_count=None, logit_noise=1.2):
    """Return L2-normalised features [N, width], label indices [N], and logits [N, M] with noise and per-label bias."""
    generator = torch.Generator().manual_seed(seed)
    cluster_count = len(cluster_sizes)
    label_count = label_count or cluster_count
    targets = torch.arange(cluster_count).repeat_interleave(torch.tensor(cluster_sizes))
    centres = torch.randn(cluster_count, width, generator=generator)
    global_mean = torch.randn(width, generator=generator)
    features = normalize(global_mean + 0.7 * centres[targets] + torch.randn(len(targets), width, generator=generator))
    noise = torch.randn(len(targets), label_count, generator=generator)
    label_bias = 0.3 * torch.randn(label_count, generator=generator)
    return features, targets, 3 * one_hot(targets, label_count) + logit_noise * (noise + label_bias)


def apply_adapter(adapter, features, logits):
    return logits + adapter.compute_offsets(features, logits)


def compute_accuracy(logits, targets):
    return float((logits.argmax(1) == targets).float().mean())
