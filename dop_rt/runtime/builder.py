"""Assembles a `Pipeline` from a configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dop_rt.config import ClassifierConfig
from dop_rt.data.labels import validate_labels
from dop_rt.data.negations import find_negations
from dop_rt.method.cascade import DopCascade, build_stages
from dop_rt.method.head import ClassificationHead
from dop_rt.method.multi_label import MultiLabelScorer
from dop_rt.method.prompts import sample_style_words
from dop_rt.runtime.adaptation import AdaptationState, EncodedExamples, encode_examples, fit_examples
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.runtime.label_embeddings import TextEmbeddingCache, prepare_label_embeddings
from dop_rt.runtime.pipeline import Pipeline
from dop_rt.runtime.postprocess import Postprocessor
from dop_rt.runtime.refiner import Escalation, Refiner
from dop_rt.utils.kv_store import KeyValueStore, open_feature_store


@dataclass(frozen=True)
class ClassifierState:
    """Results that one classifier hands to another, so that they are not computed again.

    Attributes:
        text_cache: The labels' embeddings.
        embedding_store: A store in memory, for a classifier that adapts without the store on disk.
        examples: `config.examples`, already encoded, possibly for another label set.
        adaptation: What was fitted to images for this label set. It takes precedence over `examples`.
    """

    text_cache: TextEmbeddingCache = field(default_factory=TextEmbeddingCache)
    embedding_store: KeyValueStore | None = None
    examples: EncodedExamples | None = None
    adaptation: AdaptationState | None = None


def get_exit_margin(config: ClassifierConfig, backbone: Backbone) -> float:
    return backbone.family.exit_margin if config.settings.exit_margin is None else config.settings.exit_margin


def build_pipeline(
    config: ClassifierConfig, backbone: Backbone, escalation_backbone: Backbone | None, state: ClassifierState
) -> tuple[Pipeline, AdaptationState]:
    """Prepare the labels and fit the examples. Return the pipeline, and the adaptation that it applies."""
    settings, output = config.settings, config.output
    store = open_feature_store() if config.store else state.embedding_store
    embedder = ImageEmbedder(backbone, settings, store)
    label_embeddings = prepare_label_embeddings(config.labels, backbone, settings, state.text_cache)
    label_names = [label.name for label in label_embeddings.labels]
    validate_labels(label_embeddings.labels, 1 if output.multi_label else 2)  # merging may have left too few
    negations = find_negations(label_embeddings.labels, output)
    uses_styles = not output.multi_label and not negations

    escalation = None
    if escalation_backbone:  # it runs one pass, against the anchor
        one_pass = replace(settings, styles=0, anchor="ensemble" if settings.anchor == "none" else settings.anchor)
        escalation_labels = prepare_label_embeddings(
            label_embeddings.labels, escalation_backbone, one_pass, state.text_cache, deduplicate=False
        )
        escalation_head = ClassificationHead(escalation_labels, one_pass, escalation_backbone.scale)
        escalation = Escalation(
            ImageEmbedder(escalation_backbone, one_pass, store),
            _attach_scorer(escalation_head, negations, escalation_backbone),
            settings.escalate_margin,
        )
    stages = build_stages(settings, get_exit_margin(config, backbone)) if uses_styles else []
    cascade = DopCascade(label_embeddings, settings, backbone.scale, backbone.runner.ops)
    refiner = Refiner(embedder, cascade, stages, escalation)
    head = ClassificationHead(label_embeddings, settings, backbone.scale, output, refiner.max_margin)
    head = _attach_scorer(head, negations, backbone)

    adaptation = AdaptationState()
    if state.adaptation:
        adaptation = state.adaptation.to(backbone.device)
    elif state.examples:
        adaptation = fit_examples(state.examples, embedder, head)
    elif config.examples is not None:
        adaptation = fit_examples(encode_examples(config.examples, label_names, embedder), embedder, head)
    examples = adaptation.examples
    head = replace(head, adapter=adaptation.adapter, example_embeddings=examples.embeddings if examples else None)

    style_words = sample_style_words(settings.styles, settings.seed) if uses_styles else []
    escalation_name = escalation_backbone.name if escalation_backbone else None
    postprocessor = Postprocessor(output, label_names, style_words, backbone.name, escalation_name)
    return Pipeline(embedder, head, refiner, postprocessor, examples.labels if examples else ()), adaptation


def list_scorer_key_parts(pipeline: Pipeline) -> list[str]:
    """Return a part for the classifier's key if `limit_distances` has moved a label, and otherwise none."""
    escalation = pipeline.refiner.escalation
    heads = [pipeline.head, *([escalation.head] if escalation else [])]
    with pipeline.embedder.runner.activate_text():
        has_moved_label = any(
            (head.scorer.label_features != head.class_embeddings[head.scorer.source_indices]).any()
            for head in heads
            if head.scorer
        )
    return ["limited label distances"] if has_moved_label else []


def _attach_scorer(head: ClassificationHead, negations: Mapping[int, int], backbone: Backbone) -> ClassificationHead:
    """Return `head` with a scorer, if it is in multi-label mode or has `negations`."""
    if not negations and not head.output.multi_label:
        return head
    background, threshold = backbone.priors.background, backbone.family.multi_label_threshold
    with backbone.runner.activate_text():
        features = head.class_embeddings
        if head.settings.anchor == "ensemble" and not head.settings.template:  # the prompts that the nouns have
            features = background.limit_distances(features)
        return replace(head, scorer=MultiLabelScorer.from_negations(negations, features, background, threshold))
