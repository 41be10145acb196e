"""Fits a classifier to labelled examples (few-shot) and to a sample of unlabelled images (transductive)."""

import hashlib
import heapq
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.config import ExampleSource
from dop_rt.data.decoding import ImageInput
from dop_rt.data.examples import read_examples
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.request import ImageRequest
from dop_rt.data.sources import FileSource, ImageSource
from dop_rt.errors import UsageError
from dop_rt.method import multi_label_fit
from dop_rt.method.few_shot import fit_few_shot
from dop_rt.method.head import ClassificationHead
from dop_rt.method.logit_adapter import LabelOverride, LogitAdapter
from dop_rt.method.transductive import MAX_SAMPLE_SIZE, RECIPE_VERSION, fit_transductive
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.runtime.multi_label_examples import build_label_set_override, fit_label_offsets
from dop_rt.utils.cache import compute_cache_key
from dop_rt.utils.logging import logger, make_progress_bar

_Rank = tuple[bytes, str]


class EncodedExamples(NamedTuple):
    """Labelled images as embeddings, which can serve any label set."""

    embeddings: Tensor  # [N, D]
    labels: list[tuple[str, ...]]  # empty for "none of these"
    is_representative: bool  # corrections are not: they are the hardest images
    key: str
    known_labels: frozenset[str] = frozenset()  # the label set that the examples were read for
    is_complete: bool = False  # each example lists every one of `known_labels` that it shows

    def select_labels(self, label_names: Sequence[str]) -> "EncodedExamples":
        """Return the examples without other labels, and without the images that have only other labels."""
        names = set(label_names)
        rows = [row for row, labels in enumerate(self.labels) if not labels or names.intersection(labels)]
        labels = [tuple(label for label in self.labels[row] if label in names) for row in rows]
        return self._replace(embeddings=self.embeddings[rows], labels=labels)


class AdaptationState(NamedTuple):
    """What a classifier has learned from images. `key` identifies it, and is empty if there is nothing."""

    examples: EncodedExamples | None = None
    adapter: LogitAdapter = LogitAdapter()
    key: str = ""

    def to(self, device: torch.device) -> "AdaptationState":
        examples = self.examples and self.examples._replace(embeddings=self.examples.embeddings.to(device))
        return AdaptationState(examples, self.adapter.to(device), self.key)


def encode_examples(
    source: ExampleSource, label_names: Sequence[str], embedder: ImageEmbedder
) -> EncodedExamples | None:
    """Embed the examples, in an order that depends only on their content. Return None if all have been deleted.

    Raises:
        UsageError: An example cannot be read, or its label is not in `label_names`.
    """
    examples = read_examples(source, label_names)
    if examples.missing_paths:
        logger.warning(
            "%s corrections are ignored because their images cannot be found, such as %r",
            f"{len(examples.missing_paths):,}",
            examples.missing_paths[0],
        )
    if not examples.labels:
        return None
    embedded = embedder.iter_embeddings(examples.labels)
    rows = []
    for request, embedding in make_progress_bar("examples", embedded, len(examples.labels), "image"):
        if embedding is None:
            raise UsageError(f"the example {request.path}: {request.error}; fix or remove it")
        rows.append((_get_content_id(request), examples.labels[str(request.path)], embedding))
    content_ids, labels, embeddings = zip(*sorted(rows, key=itemgetter(0, 1)), strict=True)
    key = compute_cache_key(content_ids, labels, examples.is_representative)
    stacked = torch.stack(embeddings).to(embedder.runner.device)
    maps_to_label_sets = isinstance(source, Mapping) and not any(isinstance(value, str) for value in source.values())
    is_complete = maps_to_label_sets or not examples.is_representative
    return EncodedExamples(stacked, list(labels), examples.is_representative, key, frozenset(label_names), is_complete)


def fit_examples(
    examples: EncodedExamples | None, embedder: ImageEmbedder, head: ClassificationHead
) -> AdaptationState:
    """Fit `examples`, which may be for another label set. Single-label corrections only keep their own labels."""
    if not examples:
        return AdaptationState()
    label_names = [label.name for label in head.label_embeddings.labels]
    all_examples, examples = examples, examples.select_labels(label_names)
    with embedder.runner.activate(synchronize=True):
        if head.output.multi_label:  # an image that has only other labels can be a negative
            offsets = fit_label_offsets(
                all_examples.embeddings, all_examples.labels, examples.known_labels, examples.is_complete, head
            )
            override = build_label_set_override(examples.embeddings, examples.labels, label_names)
            key = compute_cache_key(multi_label_fit.RECIPE_VERSION, examples.key, examples.is_complete)
            return AdaptationState(examples, LogitAdapter((offsets, override) if offsets else (override,)), key)
        embeddings, label_indices = _select_labelled_rows(examples, head)
        if examples.is_representative:
            adapter = fit_few_shot(embeddings, head.compute_zero_shot_logits(embeddings), label_indices)
        else:
            adapter = LogitAdapter((LabelOverride(embeddings, label_indices),) if len(label_indices) else ())
    return AdaptationState(examples, adapter, examples.key)


def fit_unlabelled_images(
    images: Iterable[ImageInput | PreloadedImage],
    examples: EncodedExamples | None,
    embedder: ImageEmbedder,
    head: ClassificationHead,
) -> AdaptationState | None:
    """Fit a seeded sample of `images`, together with `examples`. Return None if there are too few images."""
    if not (sample := _embed_sample(images, embedder, head.settings.seed)):
        return None
    content_ids, sample_embeddings = zip(*sample, strict=True)
    few_shot = fit_examples(examples, embedder, head).adapter if examples and examples.is_representative else None
    with embedder.runner.activate(synchronize=True):
        example_embeddings, label_indices = _select_labelled_rows(examples, head)
        embeddings = torch.cat([torch.stack(sample_embeddings).to(example_embeddings.device), example_embeddings])
        known_labels = torch.cat([label_indices.new_full((len(sample),), -1), label_indices])
        adapter = fit_transductive(embeddings, head.compute_zero_shot_logits(embeddings), known_labels, few_shot)
    key = compute_cache_key(RECIPE_VERSION, examples and examples.key, content_ids)
    return AdaptationState(examples, adapter, key) if adapter else None


def _get_content_id(request: ImageRequest) -> str:
    if digest := request.sha256 or request.compute_sha256():
        return digest.hex()
    return request.image.digest if request.image else ""


def _rank_source(source: ImageSource, seed: int) -> _Rank:
    """Return a sort key that depends on neither the order of the inputs nor the working directory."""
    assert source.key is not None
    text = f"{seed} {source.get_sampling_key()}"
    return hashlib.sha256(os.fsencode(text)).digest(), os.path.abspath(source.key)


def _rank_request(request: ImageRequest, seed: int) -> _Rank:
    if request.source and request.source.key is not None:
        return _rank_source(request.source, seed)
    return hashlib.sha256(f"{seed} {_get_content_id(request)}".encode()).digest(), ""


def _preselect_sources(
    images: Iterable[ImageInput | PreloadedImage], seed: int
) -> Iterator[ImageInput | PreloadedImage]:
    """Sample the sources before they are read. An image in memory cannot be held back, so all of those pass."""
    ranked_sources: list[tuple[_Rank, ImageSource]] = []
    for image in images:
        source = FileSource(os.fspath(image)) if isinstance(image, str | os.PathLike) else image
        if isinstance(source, ImageSource) and source.key is not None:
            ranked_sources.append((_rank_source(source, seed), source))
            if len(ranked_sources) > 4 * MAX_SAMPLE_SIZE:
                ranked_sources = heapq.nsmallest(MAX_SAMPLE_SIZE, ranked_sources, key=itemgetter(0))
        else:
            yield image
    sample = [source for _, source in heapq.nsmallest(MAX_SAMPLE_SIZE, ranked_sources, key=itemgetter(0))]
    yield from sorted(sample, key=lambda source: source.get_read_order())


def _embed_sample(
    images: Iterable[ImageInput | PreloadedImage], embedder: ImageEmbedder, seed: int
) -> list[tuple[str, Tensor]]:
    """Return the content id and the embedding of each sampled image, sorted by content id."""
    embedded = make_progress_bar("adapting", embedder.iter_embeddings(_preselect_sources(images, seed)), unit="image")
    rows = (
        (_rank_request(request, seed), _get_content_id(request), embedding.clone())
        for request, embedding in embedded
        if embedding is not None
    )
    sample = heapq.nsmallest(MAX_SAMPLE_SIZE, rows, key=itemgetter(0))
    return sorted(((content_id, embedding) for _, content_id, embedding in sample), key=itemgetter(0))


def _select_labelled_rows(examples: EncodedExamples | None, head: ClassificationHead) -> tuple[Tensor, Tensor]:
    """Return the embeddings [N, D] and the label indices [N] of the examples that have a label."""
    text = head.label_embeddings
    index_by_name = {label.name: index for index, label in enumerate(text.labels)}
    pairs = [
        (row, index_by_name[labels[0]]) for row, labels in enumerate(examples.labels if examples else []) if labels
    ]
    rows, label_indices = torch.tensor(pairs, dtype=torch.int64, device=text.anchor.device).view(-1, 2).T
    return (examples.embeddings if examples else text.anchor)[rows], label_indices
