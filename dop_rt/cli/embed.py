"""`dop-rt embed`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from dop_rt.cli import options
from dop_rt.cli.paths import OutputPath, check_and_expand_paths, check_format, input_options
from dop_rt.config import Settings
from dop_rt.results.formats import JsonLinesFormat, get_format_name
from dop_rt.results.metadata import RunMetadata
from dop_rt.results.parquet_journal import ParquetFormat
from dop_rt.utils.logging import logger

_FORMATS = ("parquet", "jsonl")


@click.command(cls=options.GroupedCommand)
@input_options
@click.option("-o", "--output", type=OutputPath(), help="The .parquet or .jsonl file. An existing one is resumed.")
@click.option(
    "--format", "format_name", type=click.Choice(_FORMATS), help="[default: by the file extension of -o, or jsonl]"
)
@click.option("--overwrite", is_flag=True, help="Replace the rows of the -o file. Your columns are carried over.")
@options.model_options
@options.store_option
@options.make_field_options(Settings, only=["whole"])
@options.quiet_option
def embed(
    paths: tuple[str, ...],
    exclude_patterns: tuple[str, ...],
    image_column: str | None,
    output: Path | None,
    format_name: str | None,
    overwrite: bool,
    whole: bool | None,
    **model_options: Any,
) -> None:
    """Write the embedding of each image, with no labels. PATH is as in dop-rt classify."""
    format_name = format_name or (get_format_name(output) if output else "jsonl")
    format_name = check_format(format_name, output, _FORMATS, ".parquet or .jsonl")
    input_paths = check_and_expand_paths(paths, output, overwrite)

    from dop_rt.batch_job import InputScan, classify_files
    from dop_rt.embedding_job import compute_run_id, embed_to_rows, load_embedder
    from dop_rt.results.output import open_output

    scan = InputScan(input_paths, exclude_patterns, image_column).require_images()
    whole = Settings.whole if whole is None else whole
    embedder = load_embedder(whole=whole, **options.drop_unset(model_options))
    run_id = compute_run_id(embedder, whole)
    metadata = RunMetadata(run_id, [], working_folder=os.getcwd(), home=str(output.resolve().parent) if output else "")
    row_format = (ParquetFormat if format_name == "parquet" else JsonLinesFormat)(has_embeddings=True)
    with open_output(output, row_format, metadata, overwrite) as results:
        summary = classify_files(partial(embed_to_rows, embedder, run_id), scan, results, () if "-" in paths else paths)
    summary.action = "embedded"
    logger.info("%s", summary)
    sys.exit(1 if summary.failed else 0)
