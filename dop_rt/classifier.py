"""The public API. It validates its arguments and delegates to `dop_rt.runtime`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from numbers import Integral
from typing import Any, Self, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from dop_rt.config import (
    ClassifierConfig,
    ClassifierOptions,
    ExampleSource,
    KeyParts,
    ModelSpec,
    RuntimeConfig,
    Settings,
    TdlConfig,
)
from dop_rt.data.decoding import ImageInput
from dop_rt.data.examples import iter_neighbouring_images, read_examples
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.input_scanner import is_collection, iter_images
from dop_rt.data.labels import Labels, format_first_items, validate_labels
from dop_rt.data.negations import find_negations
from dop_rt.errors import ImageError, UsageError
from dop_rt.method.prompts import sample_style_words
from dop_rt.method.transductive import MIN_SAMPLE_SIZE
from dop_rt.runtime.adaptation import fit_unlabelled_images
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.builder import ClassifierState, build_pipeline, get_exit_margin, list_scorer_key_parts
from dop_rt.runtime.embedding_batches import iter_embedded_batches
from dop_rt.runtime.embedding_sampler import EmbeddingSampler
from dop_rt.runtime.execution_context import require_unforked_process
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.runtime.prediction import Prediction
from dop_rt.runtime.search import SearchHit, embed_query, search_images
from dop_rt.runtime.text_embedder import embed_texts
from dop_rt.runtime.warm_up import warm_up_pipeline
from dop_rt.utils.kv_store import KeyValueStore
from dop_rt.utils.logging import logger

Images = Iterable[ImageInput | PreloadedImage] | str | os.PathLike[str]
"""An iterable of images, or the path of a directory or a shard, a pattern of those, or a URL."""

_MAX_LOGITS_PER_BATCH = 2**23
_SAMPLE_STORE_BYTES = 2**26


class Classifier:
    """Labels images from a list of words. Threads may share a classifier, and it can be pickled.

    Args:
        labels: A list of labels, a mapping from each label to its prompt texts, or the result of `read_labels`. In
            `["dog", "not a dog"]`, the negation scores 1 minus the multi-label score of the other label.
        backbone: A backbone name, an open_clip `architecture:weights` pair, or another classifier's `.backbone`, which
            is then shared. The default is `siglip2_b16`, unless another has been exported into the cache.
        bundle: A directory that `dop-rt export --out` wrote. Nothing is downloaded.
        method: The name of a method (`dop`, `dop-full`, `paper`, `ensemble` or `clip`), or a `Settings`.
        escalate: A larger backbone, or its bundle directory, for low-margin images.
        examples: A directory of `<label>/image`, a corrections file, or a mapping from each path to a label, or to a
            list of all its labels. Without `multi_label`, corrections affect other images only after `adapt`.
        store: Whether to cache the embeddings of files on disk.
        embeddings: Whether each prediction has its image's `embedding`, from the same pass of the encoder.
        state: Internal. Results of another classifier to reuse.
        **options: The options of `dop-rt classify`, with underscores. Those of `Settings` override `method`.
            `min_score` is a number, or a mapping from labels to numbers in which the key "" stands for the others.

    Attributes:
        labels: The label names, after duplicates have been merged.
        backbone: The loaded model.
        settings: The method's settings.
        key: Equal for classifiers that give the same predictions, up to rounding, before any adaptation.

    Raises:
        DopError: An argument is invalid, or the model cannot be loaded.
    """

    def __init__(
        self,
        labels: Labels,
        backbone: str | ModelSpec | Backbone | None = None,
        *,
        bundle: str | os.PathLike[str] | None = None,
        method: str | Settings = "dop",
        escalate: str | os.PathLike[str] | ModelSpec | Backbone | None = None,
        examples: ExampleSource | None = None,
        store: bool = True,
        embeddings: bool = False,
        state: ClassifierState | None = None,
        **options: Unpack[ClassifierOptions],
    ) -> None:
        if isinstance(backbone, Backbone) and (bundle or any(spec.name in options for spec in fields(RuntimeConfig))):
            raise UsageError("a shared backbone is already loaded; omit bundle, engine, device and precision")
        if "adapt" in options:
            raise UsageError("adapt is not a keyword, because it needs images; call classifier.adapt(images)")
        config = ClassifierConfig.from_options(
            validate_labels(labels, 1 if options.get("multi_label") else 2),
            backbone=backbone.spec if isinstance(backbone, Backbone) else backbone,
            bundle=bundle,
            escalate=escalate.spec if isinstance(escalate, Backbone) else escalate,
            method=method,
            examples=examples,
            store=store,
            embeddings=embeddings,
            **options,
        )
        state = state or ClassifierState()
        negations = find_negations(config.labels, config.output)  # fail before the model is loaded
        if negations and not state.adaptation:
            pairs = [f"{config.labels[i].name!r} of {config.labels[j].name!r}" for i, j in negations.items()]
            logger.info("negations are scored as the complement of a multi-label score: %s", format_first_items(pairs))
        if examples is not None and not state.examples and not state.adaptation:
            read_examples(examples, [label.name for label in config.labels])  # fail before the model is loaded
        self.backbone = backbone if isinstance(backbone, Backbone) else Backbone(config.model, config.runtime)
        self.escalation_backbone = escalate if isinstance(escalate, Backbone) else None
        if config.escalation_model and not self.escalation_backbone:
            self.escalation_backbone = Backbone(config.escalation_model, self.backbone.runtime)

        self.pipeline, self.adaptation = build_pipeline(config, self.backbone, self.escalation_backbone, state)
        self.pipeline.returns_embeddings = embeddings
        self._state = replace(state, adaptation=self.adaptation)
        self.config = replace(config, labels=self.pipeline.head.label_embeddings.labels, runtime=self.backbone.runtime)
        self.settings = config.settings
        self.labels = [label.name for label in self.config.labels]
        self.style_words = sample_style_words(self.settings.styles, self.settings.seed)
        self.engine_selection = self.pipeline.embedder.encoders.selection
        self.key_parts = self._get_key_parts()
        self.key = self.key_parts.compute_key()

    @classmethod
    def from_config(
        cls,
        config: ClassifierConfig,
        images: Images | None = None,
        backbones: tuple[Backbone, Backbone | None] | None = None,
        state: ClassifierState | None = None,
    ) -> Self:
        """Build the classifier that the command line, the server or a Ray worker has configured.

        Args:
            config: The options.
            images: The unlabelled images to adapt to, if `config.needs_adaptation` and `state` has no adaptation yet.
                The default is the images in the same directories as the corrected ones.
            backbones: The backbone and the escalation backbone, if they are already loaded.
            state: Results of another classifier to reuse.

        Raises:
            DopError: The examples are invalid, or the model cannot be loaded.
        """
        backbone, escalate = backbones or (config.model, config.escalation_model)
        options = asdict(config.output) | ({} if backbones else asdict(config.runtime))
        classifier = cls(
            config.labels,
            backbone,
            method=config.settings,
            escalate=escalate,
            examples=config.examples,
            store=config.store,
            embeddings=config.embeddings,
            state=state,
            **options,
        )
        if not config.needs_adaptation or (state and state.adaptation):
            return classifier
        if not config.adapt and not classifier.pipeline.head.complement:
            logger.info("corrections spread through unlabelled images, so they enable adaptation")
        if images is None:
            images = iter_neighbouring_images(config.examples, classifier.labels) if config.examples else []
        return classifier.adapt(images)

    def __reduce__(self) -> tuple[Any, ...]:
        state = ClassifierState(self._state.text_cache, adaptation=self.adaptation.to(torch.device("cpu")))
        return Classifier.from_config, (replace(self.config, examples=None), None, None, state)

    def classify(self, image: ImageInput) -> Prediction:
        """Classify one image.

        Args:
            image: A path, a file's bytes, an open file, a Pillow image, or an array or tensor in RGB order.

        Returns:
            The image's prediction.

        Raises:
            DopError: The image cannot be read.
        """
        (prediction,) = self.classify_batch([image])
        if prediction.error:
            raise _make_image_error(prediction.path, prediction.error)
        return prediction

    def classify_many(self, images: Images) -> Iterator[Prediction]:
        """Classify images lazily, in batches and in order.

        Args:
            images: A directory, or an iterable of anything that `classify` accepts. If the iterable raises, the
                predictions of the images before the error are yielded first.

        Returns:
            One prediction for each image. That of an image that cannot be read has `error` set.

        Raises:
            DopError: `images` is a single image.
        """
        return (prediction for batch in self.classify_batches(images) for prediction in batch)

    def classify_batches(self, images: Images, sampler: EmbeddingSampler | None = None) -> Iterator[list[Prediction]]:
        """Like `classify_many`, but yield one list for each batch. `sampler` receives the images' embeddings."""
        loader, max_size = self.pipeline.embedder.loader, _MAX_LOGITS_PER_BATCH // len(self.labels)
        batches = loader.iter_batches(_expand_images(images), self.backbone.runner.batch_size, max_size)
        # The sample is used to find images that match no label, and a label and its negation match every image.
        return self.pipeline.run(batches, None if self.pipeline.head.complement else sampler)

    def classify_batch(self, images: Sequence[ImageInput | PreloadedImage]) -> list[Prediction]:
        """Like `classify_many`, but as one batch and with no background threads."""
        require_unforked_process()
        return self.pipeline.run_batch(list(map(self.pipeline.embedder.loader.create_request, images)))

    def embed(self, images: Images) -> NDArray[np.float32]:
        """Compute image embeddings.

        Args:
            images: A directory, or an iterable of anything that `classify` accepts.

        Returns:
            A float32 array [images, width] whose rows have unit length.

        Raises:
            DopError: An image cannot be read.
        """
        batches = [np.empty((0, self.backbone.width), np.float32)]
        for requests, embeddings in iter_embedded_batches(self.pipeline.embedder, _expand_images(images)):
            for request in requests:
                if request.error:
                    raise _make_image_error(request.path, request.error)
            batches.append(embeddings)
        return np.concatenate(batches)

    def embed_text(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Compute text embeddings in the space of `embed`. No prompt template is applied.

        Args:
            texts: An iterable of strings.

        Returns:
            A float32 array [texts, width] whose rows have unit length.

        Raises:
            DopError: `texts` is a single string, or a text is empty or too long for the model.
        """
        require_unforked_process()
        if isinstance(texts, str):
            raise UsageError("texts must be an iterable of strings; put a single text in a list")
        return embed_texts(list(texts), self.pipeline.embedder).embeddings

    def search(
        self,
        images: Images,
        text: str | Iterable[str] | None = None,
        like: ImageInput | list[ImageInput] | None = None,
        top_k: int = 20,
    ) -> list[SearchHit]:
        """Rank images by the cosine similarity of their embeddings to a query. The labels play no part.

        Args:
            images: A directory, or an iterable of anything that `classify` accepts. Unreadable images are logged and
                skipped.
            text: A description, or several. No prompt template is applied.
            like: An example image, or a list of them. The embeddings of all texts and examples are averaged.
            top_k: The number of hits.

        Returns:
            The most similar images, best first. Equally similar ones are in input order.

        Raises:
            DopError: The query is empty, a text is too long, or an example cannot be read.
        """
        if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 1:
            raise UsageError(f"top_k must be an integer of at least 1, not {top_k!r}")
        inputs, embedder = _expand_images(images), self.pipeline.embedder
        texts = [text] if isinstance(text, str) else list(() if text is None else text)
        examples = list(like) if isinstance(like, list | tuple) else [] if like is None else [like]
        return search_images(embedder, inputs, embed_query(embedder, texts, examples), top_k).hits

    def adapt(self, images: Images) -> Self:
        """Fit the classifier to a seeded sample of unlabelled images, and spread its corrections through them.

        Args:
            images: A directory, or an iterable of anything that `classify` accepts. Unreadable images are skipped.

        Returns:
            A new classifier on the same backbone. With too few distinct images, it predicts as this one does. If a
            label is a negation, this classifier is returned.

        Raises:
            DopError: This classifier is in multi-label mode.
        """
        config, state, embedder = replace(self.config, adapt=True), self._state, self.pipeline.embedder
        if self.pipeline.head.complement:
            logger.warning("adaptation was skipped: a negation's images form no cluster; use a directory of examples")
            return self
        if not config.store and not state.embedding_store:  # without a store, the sampled images would be encoded twice
            state = replace(state, embedding_store=KeyValueStore(None, _SAMPLE_STORE_BYTES))
            embedder = ImageEmbedder(self.backbone, self.settings, state.embedding_store)
        fitted = fit_unlabelled_images(_expand_images(images), self.adaptation.examples, embedder, self.pipeline.head)
        if not fitted:
            logger.warning("adaptation was skipped: it needs at least %d distinct images", MIN_SAMPLE_SIZE)
        state = replace(state, adaptation=fitted or self.adaptation)
        return self.from_config(config, backbones=(self.backbone, self.escalation_backbone), state=state)

    def warm_up(self) -> None:
        """Load, compile and capture everything that a later image would otherwise wait for."""
        warm_up_pipeline(self.pipeline)

    def _get_key_parts(self) -> KeyParts:
        config = self.config
        uses_priors = config.settings.extract(TdlConfig) == TdlConfig() or config.output.multi_label
        negation_parts = []
        if complement := self.pipeline.head.complement:
            backbones = filter(None, (self.backbone, self.escalation_backbone))
            negation_parts = [complement.source_indices.tolist(), [backbone.priors.digest for backbone in backbones]]
        parts = (
            [embedder.encoders.selection.result_key for embedder in self.pipeline.embedders],
            self.backbone.priors.digest if uses_priors else None,
            [(label.name, label.synonyms) for label in config.labels],
            get_exit_margin(config, self.backbone),
            asdict(config.settings),
            config.output,
            *negation_parts,
            *list_scorer_key_parts(self.pipeline),
        )
        return KeyParts(parts)


def _expand_images(images: Images) -> Iterable[ImageInput | PreloadedImage]:
    require_unforked_process()
    if isinstance(images, str | os.PathLike) and is_collection(os.fspath(images)):
        return iter_images([os.fspath(images)])
    if (
        isinstance(images, str | bytes | os.PathLike | dict)
        or hasattr(images, "read")
        or not isinstance(images, Iterable)
    ):
        raise UsageError("images must be a directory, a shard or an iterable of images; use classify for one")
    return images


def _make_image_error(path: str | None, message: str | None) -> ImageError:
    return ImageError(f"{path}: {message}" if path else message)
