"""The `dop-rt sort` command."""

import sys
from pathlib import Path

import click

from dop_rt.cli import options
from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.sorting.task import LabelSource, SortOutcome
from dop_rt.utils.logging import logger

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MODE_DESCRIPTIONS = {"copy": "copied", "link": "linked", "move": "moved"}
_OUTCOME_DESCRIPTIONS = {
    SortOutcome.PROTECTED: "copied instead",
    SortOutcome.RELABELLED: "relabelled",
    SortOutcome.UP_TO_DATE: "already sorted",
    SortOutcome.SOURCE_CHANGED: "changed since they were classified",
    SortOutcome.FAILED: "failed",
    SortOutcome.ERROR_ROW: "skipped (error rows)",
}


@click.command()
@click.argument("results_path", metavar="RESULTS", type=_EXISTING_FILE)
@click.option(
    "--into",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Output directory, which gets one subdirectory per label.",
)
@click.option(
    "--corrections",
    "corrections_path",
    type=_EXISTING_FILE,
    help="CSV file with the columns path and label. It overrides the labels in RESULTS, also in later sorts into DIR.",
)
@click.option(
    "--new-label",
    "new_labels",
    multiple=True,
    metavar="NAME",
    help="Accept a corrected label that the run did not have. Repeatable.",
)
@click.option("--link", is_flag=True, help="Create symbolic links instead of copies.")
@click.option("--move", is_flag=True, help="Move the images instead of copying them.")
@click.option("--dry-run", is_flag=True, help="Print the counts without changing any file.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Base directory of the rows' relative paths, if the images have moved.",
)
@options.quiet_option
def sort(
    results_path: Path,
    output_directory: Path,
    corrections_path: Path | None,
    new_labels: tuple[str, ...],
    link: bool,
    move: bool,
    dry_run: bool,
    root: Path | None,
) -> None:
    """Copy each image of a results file into DIR/<label>/."""
    from dop_rt.data.sort_records import TransferMode
    from dop_rt.results import ResultsReader
    from dop_rt.sorting.companions import StemIndex
    from dop_rt.sorting.journal import open_journal
    from dop_rt.sorting.plan import PlanOptions, plan_sort
    from dop_rt.sorting.sorter import Sorter

    if link and move:
        raise click.UsageError("pass --link or --move, not both")
    mode: TransferMode = "link" if link else "move" if move else "copy"
    action = _MODE_DESCRIPTIONS[mode]
    reader = ResultsReader(results_path, root)
    index = StemIndex()
    with open_journal(output_directory, dry_run) as journal:
        groups = plan_sort(reader, PlanOptions(corrections_path, new_labels, root, mode), journal, index)
        tasks = [task for group in groups for task in group]
        for reason in dict.fromkeys(task.protection_reason for task in tasks if task.protection_reason):
            logger.warning("%s, so its images are copied and not %s", escape_unprintable(reason), action)
        sorter = Sorter(journal, index, mode, dry_run)
        sorter.sort_images(groups)

    for label_directory, image_count in sorter.directory_counts.most_common():
        click.echo(f"{image_count:>7,}  {escape_unprintable(label_directory)}")
    counts = sorter.outcome_counts
    action = f"would be {action}" if dry_run else action
    parts = [f"{counts[SortOutcome.SORTED]:,} {action} into {output_directory}"]
    parts += [f"{counts[outcome]:,} {text}" for outcome, text in _OUTCOME_DESCRIPTIONS.items() if counts[outcome]]
    parts += [f"{sorter.companion_count:,} companion files included"] if sorter.companion_count else []
    corrected_count = sum(task.label_source is not LabelSource.MODEL for task in tasks)
    logger.info("%s", ", ".join(parts) + (f"; {corrected_count:,} corrected" if corrected_count else ""))
    sys.exit(1 if counts[SortOutcome.SOURCE_CHANGED] or counts[SortOutcome.FAILED] else 0)
