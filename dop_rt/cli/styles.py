"""The `dop-rt styles` command."""

from pathlib import Path
from typing import Any

import click

from dop_rt.cli import options
from dop_rt.config import ClassifierConfig, Settings
from dop_rt.results.overwrite_check import OverwriteGuard


@click.command(cls=options.GroupedCommand)
@options.label_options
@click.option(
    "--words",
    "word_count",
    default=5,
    show_default=True,
    type=click.IntRange(1, 100),
    help="Number of words per style token.",
)
@options.make_plot_option("Write a t-SNE plot of the prompt embeddings before and after TDL.")
@options.method_option
@options.model_options
@options.make_field_options(Settings)
@options.quiet_option
def styles(
    labels_file: str | None,
    typed_labels: tuple[str, ...],
    word_count: int,
    plot_path: Path | None,
    **classifier_options: Any,
) -> None:
    """List the words nearest to each learned style token."""
    OverwriteGuard(plot_path).check_options(click.get_current_context().params)
    labels = options.collect_labels(labels_file, typed_labels)
    config = ClassifierConfig.from_options(labels, **options.drop_unset(classifier_options))
    if not config.settings.styles:
        raise click.UsageError("this method has no style tokens (styles=0); use --method dop or paper")

    from dop_rt.classifier import Classifier
    from dop_rt.evaluation.style_tokens import embed_style_prompts, find_nearest_words, plot_tsne

    classifier = Classifier.from_config(config)
    for style_word, nearest_words in find_nearest_words(classifier, word_count).items():
        click.echo(f"{style_word:<14}" + ", ".join(f"{word} {cosine:.2f}" for word, cosine in nearest_words))
    if plot_path:
        plot_tsne(embed_style_prompts(classifier), classifier.style_words, plot_path)
