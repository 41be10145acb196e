"""`dop-rt search`."""

import sys
import time
from pathlib import Path
from typing import Any

import click

from dop_rt.cli import options
from dop_rt.cli.paths import OutputPath, check_and_expand_paths, check_format, input_options
from dop_rt.config import Settings
from dop_rt.data.locations import may_exist, redact_url
from dop_rt.results.formats import get_format_name
from dop_rt.results.hits import HITS_PAGE_MARK, format_hits
from dop_rt.results.overwrite_check import OverwriteGuard
from dop_rt.utils.files import write_atomically
from dop_rt.utils.logging import logger

_FORMATS = ("paths", "paths0", "table", "jsonl", "csv", "parquet", "html")
_FORMAT_BY_EXTENSION = {".txt": "paths", ".html": "html", ".htm": "html"}
_MAX_PAGE_IMAGES = 10_000


@click.command(cls=options.GroupedCommand)
@input_options
@click.option("--text", "texts", metavar="TEXT", multiple=True, help="A description to search for. May be repeated.")
@click.option(
    "--like", "example_paths", metavar="IMAGE", multiple=True, help="An example image to search for. May be repeated."
)
@click.option(
    "--top-k", type=click.IntRange(1), metavar="N", default=20, show_default=True, help="Number of images to return."
)
@click.option("-o", "--output", type=OutputPath(), help="The file to write. An .html file shows the images.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(_FORMATS),
    help="paths0 is for xargs -0.  [default: by the file extension of -o; table on a terminal; otherwise paths]",
)
@click.option("--overwrite", is_flag=True, help="Replace the -o file even if it is not a page of hits.")
@options.model_options
@options.store_option
@options.make_field_options(Settings, only=["whole"])
@options.quiet_option
def search(
    paths: tuple[str, ...],
    exclude_patterns: tuple[str, ...],
    image_column: str | None,
    texts: tuple[str, ...],
    example_paths: tuple[str, ...],
    top_k: int,
    output: Path | None,
    format_name: str | None,
    overwrite: bool,
    **model_options: Any,
) -> None:
    """Rank images by their similarity to a text or to an example image. PATH is as in dop-rt classify.

    Several --text and --like options are averaged into one query.
    """
    format_name = check_format(
        format_name or _infer_format(output), output, _FORMATS, ".html, .txt, .csv, .jsonl or .parquet"
    )
    if format_name == "html" and top_k > _MAX_PAGE_IMAGES:
        raise click.UsageError(
            f"a page holds at most {_MAX_PAGE_IMAGES:,} images; lower --top-k, or use another format"
        )
    _check_query(texts, example_paths)
    OverwriteGuard(output or sys.stdout).check("one of the --like images", example_paths)
    is_replaceable = not output or _is_replaceable(output)
    input_paths = check_and_expand_paths(paths, None if is_replaceable else output, overwrite)
    if not is_replaceable and not overwrite:
        raise click.UsageError(f"{output} exists and was not modified; choose another -o, or use --overwrite")

    from dop_rt.embedding_job import load_embedder
    from dop_rt.results.input_scan import InputScan, format_skipped
    from dop_rt.runtime.search import embed_query, search_images

    scan = InputScan(input_paths, exclude_patterns, image_column).require_images()
    embedder = load_embedder(**options.drop_unset(model_options))
    query = embed_query(embedder, texts, example_paths)
    start_time = time.perf_counter()
    result = search_images(embedder, scan.iter_images(), query, top_k)
    elapsed_seconds = time.perf_counter() - start_time
    summary = [f"{result.searched_count:,} searched in {elapsed_seconds:.1f} s", f"{result.encoded_count:,} encoded"]
    summary += [f"{result.failed_count:,} failed"] if result.failed_count else []
    summary += [format_skipped(scan.scanner.files.skipped)] if scan.scanner.files.skipped else []

    if format_name == "html":
        from dop_rt.report.hits_page import render_hits_page

        data = render_hits_page(
            result.hits, texts, example_paths, result.searched_count, embedder.backbone.name
        ).encode()
    else:
        data = format_hits([hit.to_dict() for hit in result.hits], format_name, byte_order_mark=output is not None)
    _write_output(output, data)
    logger.info("%s", ", ".join(summary))
    sys.exit(1 if result.failed_count else 0)


def _infer_format(output: Path | None) -> str | None:
    if not output:
        return "table" if sys.stdout.isatty() else "paths"
    return _FORMAT_BY_EXTENSION.get(output.suffix.lower()) or get_format_name(output)


def _check_query(texts: tuple[str, ...], example_paths: tuple[str, ...]) -> None:
    if not texts and not example_paths:
        raise click.UsageError("no query was given; pass --text TEXT or --like IMAGE")
    if not all(map(str.strip, texts)):
        raise click.UsageError("--text is empty; give at least one word")
    for path in example_paths:
        if not may_exist(path) or Path(path).is_dir():
            raise click.UsageError(f"--like {redact_url(path)} is not a file; give an image")


def _is_replaceable(output: Path) -> bool:
    """Return whether writing `output` loses nothing: it is new, empty, a stream, or an earlier page of hits."""
    if not output.is_file():
        return True
    with output.open("rb") as file:
        return file.read(len(HITS_PAGE_MARK)) in (b"", HITS_PAGE_MARK)


def _write_output(output: Path | None, data: bytes) -> None:
    if not output:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    elif output.exists() and not output.is_file():
        output.write_bytes(data)
    else:
        with write_atomically(output.resolve()) as temporary_path:
            temporary_path.write_bytes(data)
