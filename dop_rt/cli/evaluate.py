"""The `dop-rt eval` command."""

import importlib
import json
import shlex
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dop_rt.cli import options
from dop_rt.config import ClassifierConfig, OutputConfig, Settings
from dop_rt.evaluation.presets import DATASETS, DatasetPreset, select_overrides
from dop_rt.results.formats import get_format_name
from dop_rt.results.overwrite_check import OverwriteGuard
from dop_rt.utils.logging import logger
from dop_rt.utils.option_fields import pop_fields

if TYPE_CHECKING:
    from dop_rt.evaluation.evaluator import EvaluationReport


@click.command("eval", cls=options.GroupedCommand)
@click.argument("dataset", type=click.Path(readable=False))
@click.option("--image-column", metavar="NAME", help="The Parquet column that holds the images.")
@click.option("--label-column", metavar="NAME", help="The Parquet column that holds the classes.  [default: label]")
@click.option(
    "--method",
    "method_list",
    default="clip,dop",
    show_default=True,
    metavar="LIST",
    help="Comma-separated methods, each with optional settings: paper:vdl=false:seed=1. The last is diagnosed.",
)
@click.option("--preset", "preset_name", type=click.Choice(list(DATASETS)), help="One of the paper's datasets.")
@click.option(
    "--sample", "sample_size", type=click.IntRange(1), metavar="N", help="Use a seeded, stratified sample of N images."
)
@click.option(
    "--corrections",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A corrections file whose labels replace the dataset's.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the disagreements, most confident first, as a results file for dop-rt report.",
)
@click.option("--overwrite", is_flag=True, help="Replace the -o file even if it is not unedited output of eval.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@options.make_plot_option("Plot the confusion matrix, accuracy against time, and the effect of --min-score.")
@click.option("--fresh", is_flag=True, help="Ignore the stored outcomes of earlier runs.")
@click.option(
    "--shots", "shot_count", type=click.IntRange(1), metavar="N", help="Hold out N images per class as examples."
)
@options.examples_option
@options.adapt_option
@options.make_field_options(OutputConfig, only=("multi_label", "min_score"))
@options.label_options
@options.escalate_option
@options.model_options
@options.store_option
@options.make_field_options(Settings)
@options.quiet_option
def evaluate(
    dataset: str,
    image_column: str | None,
    label_column: str | None,
    method_list: str,
    preset_name: str | None,
    sample_size: int | None,
    corrections: Path | None,
    output: Path | None,
    overwrite: bool,
    as_json: bool,
    plot_path: Path | None,
    fresh: bool,
    shot_count: int | None,
    labels_file: str | None,
    typed_labels: tuple[str, ...],
    **classifier_options: Any,
) -> None:
    """Measure accuracy on labelled images, and show what is wrong.

    DATASET is a directory of <class>/image or <domain>/<class>/image, or a .tar, .zip or .parquet file, a
    glob of those, or a URL.
    """
    from dop_rt.evaluation.config import EvaluationConfig

    classifier_options = options.drop_unset(classifier_options)
    shared_overrides = pop_fields(Settings, classifier_options)
    preset = DATASETS[preset_name] if preset_name else None
    names = [name.strip() for name in method_list.split(",")]
    methods = {name: parse_method(name, preset, shared_overrides, len(names) == 1) for name in names}
    # One label is enough, because it may only reword one of the dataset's classes.
    labels = options.collect_labels(labels_file, typed_labels, True) if labels_file or typed_labels else []
    config = EvaluationConfig(
        dataset=dataset,
        methods=methods,
        classifier=ClassifierConfig.from_options([], **classifier_options),
        labels=labels,
        preset=preset,
        sample_size=sample_size,
        shot_count=shot_count,
        seed=shared_overrides.get("seed", 0),
        fresh=fresh,
        corrections=corrections,
        image_column=image_column,
        label_column=label_column,
    )
    for path in (plot_path, output):
        OverwriteGuard(path).check_options(click.get_current_context().params)
    if output:
        _check_output(output, overwrite)
    if plot_path:
        importlib.import_module("matplotlib")  # if it is missing, fail before the evaluation

    from dop_rt.evaluation.evaluator import evaluate_dataset

    report = evaluate_dataset(config)
    _print_report(report, as_json, labels_file)
    if output:
        _write_output(report, output, overwrite)
    if plot_path:
        from dop_rt.evaluation.plots import plot_evaluation

        plot_evaluation(report.metrics, report.metadata.multi_label, plot_path)
    sys.exit(1 if report.failed_count else 0)


def parse_method(
    text: str, preset: DatasetPreset | None, shared_overrides: Mapping[str, Any], is_only_method: bool = False
) -> Settings:
    """Parse one item of `--method`. `paper:vdl=false:seed=1` is the method `paper` with two settings overridden.

    The settings in `text` take precedence over those that `select_overrides` derives from the other arguments.

    Raises:
        UsageError, click.BadParameter: The method or a setting is unknown, or a value is invalid.
    """
    method, *assignments = text.split(":")
    overrides = select_overrides(method, preset, shared_overrides, is_only_method)
    specs = {spec.name: spec for spec in fields(Settings)}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        name = name.replace("-", "_")
        overrides[name] = options.get_click_type(specs[name]).convert(value, None, None) if name in specs else value
    return Settings.preset(method, **overrides)


def _check_output(output: Path, overwrite: bool) -> None:
    is_special_file = output.exists() and not output.is_file()
    if get_format_name(output) in (None, "table") or not output.parent.is_dir() or is_special_file:
        raise click.UsageError(f"-o {output} must be a .jsonl, .csv or .parquet file in an existing directory")
    if not overwrite:
        from dop_rt.evaluation.disagreements import check_replaceable

        check_replaceable(output)


def _write_output(report: "EvaluationReport", output: Path, overwrite: bool) -> None:
    from dop_rt.evaluation.disagreements import write_disagreements

    _check_output(output, overwrite)  # it may have been edited during the evaluation
    write_disagreements(output, report.disagreements, report.metadata)
    hint = f"; review them with: dop-rt report {shlex.quote(str(output))}" if report.disagreements else ""
    logger.info("wrote %s disagreements to %s%s", f"{len(report.disagreements):,}", output, hint)


def _print_report(report: "EvaluationReport", as_json: bool, labels_file: str | None) -> None:
    from dop_rt.evaluation import formatting

    *_, last_name = report.metrics
    multi_label, last_metrics = report.metadata.multi_label, report.metrics[last_name]
    if as_json:
        click.echo(json.dumps(report.to_dict()))
    else:
        format_table = formatting.format_multi_label_table if multi_label else formatting.format_table
        diagnosis = formatting.format_diagnosis(last_name, last_metrics, multi_label)
        click.echo(f"{format_table(report.metrics)}\n\n{diagnosis}\n")
    summary = f"{report.image_count:,} images of {len(report.labels):,} classes"
    if report.baseline_name and len(report.metrics) > 1:
        summary += f"; fixed and broken count the images that differ in correctness from {report.baseline_name!r}"
    logger.info("%s", summary)
    if report.is_near_chance_level:
        logger.warning(
            "accuracy is near chance level, so the class names (such as %r) may not describe the images; "
            "set them with --preset or --labels",
            report.labels[0].name,
        )
    if advice := formatting.format_advice(last_metrics, labels_file):
        logger.info("%s", advice)
