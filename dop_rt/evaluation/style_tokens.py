"""Inspect the style tokens that TDL learned: their nearest words, and the paper's t-SNE figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from dop_rt.classifier import Classifier
from dop_rt.method.prompts import SAMPLE_PROMPT, PromptBuilder, make_permutation
from dop_rt.method.tdl import initialize_style_tokens
from dop_rt.models.layers import l2_normalize

_MAX_PLOTTED_LABELS = 50


def find_nearest_words(classifier: Classifier, word_count: int) -> dict[str, list[tuple[str, float]]]:
    """Find the whole words of the vocabulary that are nearest to each style token.

    Args:
        classifier: A classifier whose method has style tokens.
        word_count: The number of words per token.

    Returns:
        Pairs of a word and its cosine, nearest first, by the word that the token was initialized from.
    """
    text, styles = classifier.pipeline.embedder.encoders.text, classifier.pipeline.head.label_embeddings.styles
    assert styles
    words_by_token_id = text.tokenizer.list_whole_words()
    words = list(words_by_token_id.values())
    with classifier.backbone.runner.activate_text():
        word_embeddings = l2_normalize(text.inference.token_embeddings[list(words_by_token_id)])
        nearest = (l2_normalize(styles.tokens) @ word_embeddings.T).topk(min(word_count, len(words)))
        cosines, word_indices = nearest.values.tolist(), nearest.indices.tolist()
    return {
        style_word: [(words[index], cosine) for index, cosine in zip(word_indices[row], cosines[row], strict=True)]
        for row, style_word in enumerate(classifier.style_words)
    }


def embed_style_prompts(classifier: Classifier) -> dict[str, Tensor]:
    """Return the embeddings [K, M, D] of "a S style photo of a {label}." before and after TDL, by plot title.

    S is each of the K style tokens, and the M labels are a seeded sample of the classifier's.
    """
    text, label_embeddings = classifier.pipeline.embedder.encoders.text, classifier.pipeline.head.label_embeddings
    assert label_embeddings.styles
    label_indices = make_permutation(len(label_embeddings.labels), str(classifier.settings.seed))[:_MAX_PLOTTED_LABELS]
    labels = [label_embeddings.labels[index] for index in label_indices]
    builder = PromptBuilder(text.tokenizer)
    prompts = builder.pack(builder.tokenize_labels(SAMPLE_PROMPT, labels, styled=True))
    with classifier.backbone.runner.activate_text():
        tokens_by_title = {
            "before TDL": initialize_style_tokens(classifier.settings, builder, text.inference),
            "after TDL": label_embeddings.styles.tokens,
        }
        return {title: text.inference(prompts, tokens).cpu() for title, tokens in tokens_by_title.items()}


def plot_tsne(embeddings_by_title: Mapping[str, Tensor], style_words: Sequence[str], output_path: Path) -> None:
    """Plot each tensor [K, M, D] of `embed_style_prompts` as one t-SNE panel, with one colour per style word."""
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, len(embeddings_by_title))
    for axes, (title, embeddings) in zip(panels, embeddings_by_title.items(), strict=True):
        rows = embeddings.flatten(0, 1).numpy()
        points = TSNE(perplexity=min(10, len(rows) - 1), metric="cosine", random_state=0).fit_transform(rows)
        for style_word, style_points in zip(style_words, points.reshape(len(style_words), -1, 2), strict=True):
            axes.scatter(*style_points.T, s=18, label=style_word)
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", ncols=1 + len(style_words) // 20)
    figure.savefig(output_path, dpi=100)
