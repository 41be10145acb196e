"""`dop-rt classify`."""

import logging
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from dop_rt.cli import options
from dop_rt.cli.paths import OutputPath, check_and_expand_paths, check_format, input_options
from dop_rt.config import ClassifierConfig, OutputConfig, Settings
from dop_rt.results.formats import CsvFormat, JsonLinesFormat, RowFormat, TableFormat, get_format_name
from dop_rt.results.parquet_journal import ParquetFormat
from dop_rt.utils.logging import logger

if TYPE_CHECKING:
    from dop_rt.runtime.embedding_sampler import SampleSummary

_FORMATS = ("table", "jsonl", "csv", "parquet")
_EMBEDDING_FORMATS = ("jsonl", "parquet")


@click.command(cls=options.GroupedCommand)
@options.label_options
@input_options
@click.option("-o", "--output", type=OutputPath(), help="The results file. An existing one is resumed.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(_FORMATS),
    help="[default: by the file extension of -o, or table; jsonl with --embeddings]",
)
@click.option("--embeddings", is_flag=True, help="Add each image's embedding to JSON Lines or Parquet rows.")
@click.option("--overwrite", is_flag=True, help="Replace the rows of the -o file. Your edits are carried over.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster, or on a new one with 'local'.")
@click.option("--workers", type=click.IntRange(1), help="Number of Ray workers.  [default: one per GPU, or per 4 CPUs]")
@options.make_field_options(OutputConfig)
@options.examples_option
@options.adapt_option
@options.method_option
@options.escalate_option
@options.model_options
@options.store_option
@options.make_field_options(Settings)
@options.quiet_option
def classify(
    paths: tuple[str, ...],
    labels_file: str | None,
    typed_labels: tuple[str, ...],
    exclude_patterns: tuple[str, ...],
    image_column: str | None,
    output: Path | None,
    format_name: str | None,
    overwrite: bool,
    address: str | None,
    workers: int | None,
    **classifier_options: Any,
) -> None:
    """Label images. A PATH is an image file, a directory, a .tar, .zip or .parquet shard, or a URL or glob of those.

    A PATH of - reads paths from standard input.
    """
    has_embeddings = classifier_options["embeddings"]
    format_name = format_name or (get_format_name(output) if output else "jsonl" if has_embeddings else "table")
    if has_embeddings:
        format_name = check_format(format_name, output, _EMBEDDING_FORMATS, ".parquet or .jsonl")
    else:
        format_name = check_format(format_name, output, _FORMATS, ".jsonl, .csv, .parquet or .txt")
    if workers and not address:
        raise click.UsageError("--workers needs --ray; add --ray local")
    input_paths: Iterable[str] = check_and_expand_paths(paths, output, overwrite)
    labels = options.collect_labels(labels_file, typed_labels, classifier_options["multi_label"])
    config = ClassifierConfig.from_options(labels, **options.drop_unset(classifier_options))
    _warn_if_examples_cover_inputs(paths, classifier_options["examples"])
    adaptation_paths = []
    if config.needs_adaptation:  # the paths are scanned twice, and standard input can be read only once
        input_paths = adaptation_paths = list(input_paths)

    from dop_rt.batch_job import (
        InputScan,
        ScanInputs,
        ShardWorker,
        Worker,
        build_classifier,
        classify_files,
        classify_to_rows,
        describe_run,
    )
    from dop_rt.results.output import open_output
    from dop_rt.runtime.embedding_sampler import EmbeddingSampler

    if address:
        from dop_rt.distributed import start_workers

    scan, sampler = InputScan(input_paths, exclude_patterns, image_column).require_images(), EmbeddingSampler()
    adaptation_inputs = ScanInputs(adaptation_paths, exclude_patterns, image_column)
    with ExitStack() as stack:
        worker: Worker | ShardWorker
        if address:
            metadata, worker = stack.enter_context(start_workers(config, adaptation_inputs, address, workers))
        else:
            classifier = build_classifier(config, adaptation_inputs)
            metadata, worker = describe_run(classifier), partial(classify_to_rows, classifier, sampler=sampler)
        metadata = replace(
            metadata,
            arguments=tuple(_iter_rerun_arguments(click.get_current_context())),
            working_folder=os.getcwd(),
            home=str(output.resolve().parent) if output else "",
        )
        multi_label = config.output.multi_label
        top_k = min(config.output.top_k, len(metadata.labels))
        has_shard_columns = format_name == "csv" and scan.has_shards(paths)
        row_formats: dict[str, RowFormat] = {
            "jsonl": JsonLinesFormat(has_embeddings),
            "parquet": ParquetFormat(multi_label, has_embeddings),
            "csv": CsvFormat(top_k, output is not None, multi_label, has_shards=has_shard_columns),
            "table": TableFormat(metadata.labels, classifier_options["top_k"] is not None, multi_label),
        }
        results = stack.enter_context(open_output(output, row_formats[format_name], metadata, overwrite))
        summary = classify_files(worker, scan, results, () if "-" in paths else paths)
    logger.info("%s", summary)
    if not address and not multi_label and logger.isEnabledFor(logging.INFO):
        _log_hint(sampler.summarize(classifier.backbone, classifier.pipeline.head), config.needs_adaptation)
    sys.exit(1 if summary.failed else 0)


def _log_hint(sample: "SampleSummary", is_adapted: bool) -> None:
    if sample.unmatched_fraction:
        percentage = 100 * sample.unmatched_fraction
        logger.info(
            "about %.0f%% of the images match no label well; --multi-label can leave them unlabelled", percentage
        )
    elif sample.suits_adaptation and not is_adapted:
        logger.info("these images form clusters but many labels are uncertain, so --adapt is likely to improve them")


def _warn_if_examples_cover_inputs(paths: tuple[str, ...], examples: str | None) -> None:
    if not examples or not os.path.isdir(examples):
        return
    directory = Path(examples).resolve()
    if all(path != "-" and Path(os.path.realpath(path)).is_relative_to(directory) for path in paths):
        logger.warning(
            "every image is one of the --examples and keeps its own label, so this run can find no mislabelled image; "
            "to find them, run: %s",
            shlex.join(["dop-rt", "eval", examples, "-o", "disagreements.csv"]),
        )


def _iter_rerun_arguments(context: click.Context) -> Iterator[str]:
    """Yield the arguments that reproduce this run's rows and resume its results file."""
    for path in context.params["paths"]:
        yield os.path.join(".", path) if path.startswith("-") and path != "-" else path
    for option in context.command.params:
        name = str(option.name)
        if not isinstance(option, click.Option) or name == "overwrite" or name not in context.params:
            continue
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            value = context.params[name]
            if option.is_flag:
                yield (option.opts if value else option.secondary_opts)[0]
            else:
                for item in value if option.multiple else [value]:
                    yield from (option.opts[0], str(item))
