"""Converts examples with named labels to the tensors of the multi-label fit, and assembles its adapter."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from dop_rt.method.head import ClassificationHead
from dop_rt.method.logit_adapter import DUPLICATE_COSINE, select_round_robin
from dop_rt.method.multi_label_fit import (
    MAX_EXAMPLE_COUNT,
    KernelLogisticAdapter,
    LabelSetOverride,
    MultiLabelExamples,
    fit_multi_label,
)

_MATCH_BATCH_SIZE = 256


def build_label_set_override(
    embeddings: Tensor, labels: Sequence[Collection[str]], label_names: Sequence[str]
) -> LabelSetOverride:
    """Return the step that gives each of `embeddings` [N, D] exactly its `labels`."""
    given_names = sorted(set().union(*labels))
    column_by_name = {name: column for column, name in enumerate(given_names)}
    columns = torch.tensor([column_by_name.get(name, len(given_names)) for name in label_names])
    has_label = torch.cat([_build_mask(labels, given_names), torch.zeros(len(labels), 1, dtype=torch.bool)], 1)
    return LabelSetOverride(embeddings.float(), has_label.float(), columns).to(embeddings.device)


def fit_label_offsets(
    embeddings: Tensor,
    labels: Sequence[tuple[str, ...]],
    known_labels: Collection[str],
    is_complete: bool,
    head: ClassificationHead,
) -> KernelLogisticAdapter | None:
    """Fit the step that adjusts other images' scores. Return None if the examples would change no score.

    Args:
        embeddings: The examples [N, D]. Duplicates are one image, with the labels of all of them.
        labels: Each example's labels, which may include some that `head` lacks. Empty means "none of these".
        known_labels: The labels that the examples were chosen for. They say nothing about any other.
        is_complete: Whether each example lists all of the `known_labels` that it shows.
        head: A multi-label head.
    """
    assert head.scorer
    label_names = [label.name for label in head.label_embeddings.labels]
    source_indices, signs = head.scorer.source_indices.cpu(), head.scorer.signs.cpu()
    rows, label_sets = _merge_duplicates(embeddings, labels)
    log_odds = head.compute_zero_shot_logits(embeddings[rows]).cpu()
    features = embeddings[rows].float().cpu()  # the fit reads values in each iteration, which would stall a GPU

    is_given = _build_mask(label_sets, label_names)
    lists_all_labels = torch.tensor([is_complete or not names for names in label_sets])
    is_absent = lists_all_labels[:, None] & _build_mask([known_labels], label_names)
    for negation in (signs < 0).nonzero()[:, 0].tolist():
        is_absent[:, source_indices[negation]] |= is_given[:, negation]
    examples = MultiLabelExamples(features, is_given & (signs > 0), is_absent & (signs > 0), _index_groups(label_sets))

    coefficients = signs * fit_multi_label(examples, log_odds)[:, source_indices]  # a negation remains the complement
    covered_labels = coefficients.any(0).nonzero()[:, 0]
    if not len(covered_labels):
        return None
    return KernelLogisticAdapter(features, covered_labels, coefficients[:, covered_labels]).to(embeddings.device)


def _merge_duplicates(embeddings: Tensor, labels: Sequence[tuple[str, ...]]) -> tuple[list[int], list[frozenset[str]]]:
    """Return the rows of at most `MAX_EXAMPLE_COUNT` distinct images, and the labels of all duplicates of each."""
    selected_rows = select_round_robin(_index_groups([frozenset(names) for names in labels]), MAX_EXAMPLE_COUNT)
    labels_by_row: dict[int, frozenset[str]] = {}
    for batch_rows in selected_rows.split(_MATCH_BATCH_SIZE):
        is_duplicate = (embeddings[batch_rows] @ embeddings.T > DUPLICATE_COSINE).cpu()
        for row, mask in zip(batch_rows.tolist(), is_duplicate, strict=True):
            duplicate_rows = [*mask.nonzero()[:, 0].tolist(), row]
            labels_by_row[min(duplicate_rows)] = frozenset(name for index in duplicate_rows for name in labels[index])
    return list(labels_by_row), list(labels_by_row.values())


def _index_groups(label_sets: Sequence[frozenset[str]]) -> Tensor:
    index_by_set: dict[frozenset[str], int] = {}
    return torch.tensor([index_by_set.setdefault(names, len(index_by_set)) for names in label_sets])


def _build_mask(label_sets: Sequence[Collection[str]], label_names: Sequence[str]) -> Tensor:
    """Return whether [len(label_sets), len(label_names)] each set contains each name."""
    index_by_name = {name: index for index, name in enumerate(label_names)}
    pairs = [
        (row, index_by_name[name]) for row, names in enumerate(label_sets) for name in names if name in index_by_name
    ]
    mask = torch.zeros(len(label_sets), len(label_names), dtype=torch.bool)
    mask[torch.tensor(pairs, dtype=torch.int64).view(-1, 2).unbind(1)] = True
    return mask
