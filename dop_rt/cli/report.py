"""The `dop-rt report` command."""

from pathlib import Path

import click
from click.core import ParameterSource

from dop_rt.cli import options
from dop_rt.utils.files import write_atomically
from dop_rt.utils.logging import logger

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("results", type=_EXISTING_FILE)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The HTML file to write.  [default: RESULTS with the extension .html]",
)
@click.option("--corrections", type=_EXISTING_FILE, help="A corrections file to load into the page.")
@click.option(
    "--images",
    "max_images",
    type=click.IntRange(1, 10_000),
    default=1000,
    show_default=True,
    metavar="N",
    help="Maximum number of images to include for review.",
)
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Base directory of relative image paths.  [default: the working directory of the classify run]",
)
@click.option("--overwrite", is_flag=True, help="Replace the output file even if it is not a report.")
@options.quiet_option
def report(
    results: Path, output: Path | None, corrections: Path | None, max_images: int, root: Path | None, overwrite: bool
) -> None:
    """Write an HTML page for reviewing and correcting a .jsonl, .csv or .parquet results file."""
    from dop_rt.data.corrections import Corrections, load_corrections
    from dop_rt.data.sort_history import SortHistory
    from dop_rt.report.next_commands import CommandOptions
    from dop_rt.report.page import MARK, render_page
    from dop_rt.report.summary import ResultsSummary
    from dop_rt.results import ResultsReader
    from dop_rt.results.overwrite_check import OverwriteGuard

    output = output or results.with_suffix(".html")
    if output.exists() and not output.is_file():
        raise click.UsageError(f"the output path {output} is not a regular file; choose another -o")
    guard = OverwriteGuard(output)
    context = click.get_current_context()
    guard.check_options(context.params)
    reader = ResultsReader(results, root)
    run_labels = reader.metadata.labels if reader.metadata else ()
    history = SortHistory(path.resolve().parent for path in (results, corrections) if path)
    loaded_corrections = load_corrections(corrections, run_labels, history) if corrections else Corrections()
    if guard:  # the output file exists
        with output.open("rb") as file:
            header = file.read(len(MARK))
        if header != MARK:
            guard.check("one of the images", (correction.path for correction in loaded_corrections))
            guard.check("one of the images", map(reader.path_resolver.resolve_file, reader))
            if header and not overwrite:
                raise click.UsageError(f"{output} exists and is not a report; choose another -o, or use --overwrite")
    has_image_limit = context.get_parameter_source("max_images") is ParameterSource.COMMANDLINE
    command_options = CommandOptions(output, max_images if has_image_limit else None, root, _list_classify_flags())
    summary = ResultsSummary(reader, loaded_corrections, max_images)
    html = render_page(summary, history, command_options, corrections.stat().st_mtime if corrections else 0)
    with write_atomically(output.resolve()) as temporary_path:
        temporary_path.write_bytes(html.encode())
    logger.info("wrote %s", output)


def _list_classify_flags() -> list[str]:
    """Return the options of `dop-rt classify` that take no value."""
    from dop_rt.cli.classify import classify

    flags = [option for option in classify.params if isinstance(option, click.Option) and option.is_flag]
    return [name for flag in flags for name in (*flag.opts, *flag.secondary_opts)]
