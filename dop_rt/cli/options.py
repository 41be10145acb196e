"""Options that several commands share. An omitted option is None, so that defaults exist only in `dop_rt.config`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from dop_rt.config import (
    BACKBONES,
    DEFAULT_BACKBONE,
    PRESETS,
    Label,
    OptionGroup,
    OutputConfig,
    RuntimeConfig,
    ServerLimits,
    Settings,
)
from dop_rt.utils.logging import logger


def _get_field_names(config_class: type[OptionGroup]) -> set[str]:
    return {spec.name for spec in fields(config_class)}


_PLOT_EXTENSIONS = (".png", ".svg", ".pdf")
_DEFAULT_SECTION = "Options"
# The sections of `--help`, in order. An option is listed in the first one that has its parameter name.
_PARAMETERS_BY_SECTION = {
    "Labels": {"labels_file", "typed_labels", "template", "multi_label"},
    _DEFAULT_SECTION: set(),
    "Output": {
        "output",
        "format_name",
        "overwrite",
        "embeddings",
        "as_json",
        "plot_path",
        *_get_field_names(OutputConfig),
    },
    "Adaptation": {"examples", "adapt", "shot_count"},
    "Server limits": _get_field_names(ServerLimits),
    "Model": {"backbone", "bundle", "method", "escalate"},
    "Runtime": {"store", "address", "workers", *_get_field_names(RuntimeConfig)},
    "Method settings, which override those of --method": _get_field_names(Settings),
}


class GroupedCommand(click.Command):
    """A command whose `--help` lists its options in sections. Importing cloup for this would slow every start."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records_by_section: dict[str, list[tuple[str, str]]] = {title: [] for title in _PARAMETERS_BY_SECTION}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                titles = (title for title, names in _PARAMETERS_BY_SECTION.items() if option.name in names)
                records_by_section[next(titles, _DEFAULT_SECTION)].append(record)
        for title, records in records_by_section.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def drop_unset(option_values: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given on the command line: those that are not None."""
    return {name: value for name, value in option_values.items() if value is not None}


def collect_labels(
    labels_file: str | None, typed_labels: Sequence[str], multi_label: bool | None = False
) -> list[Label]:
    """Read, validate and log the labels of `label_options`.

    Args:
        labels_file: The value of `--labels`.
        typed_labels: The values of `--label`, which follow the file's labels.
        multi_label: Whether one label is enough. Otherwise two are required.

    Raises:
        click.UsageError: Neither option was given.
        UsageError: A label is invalid, or there are too few.
    """
    from dop_rt.data.labels import format_first_items, parse_label, read_labels, validate_labels

    if not labels_file and not typed_labels:
        raise click.UsageError("no labels were given; pass --labels FILE, or --label TEXT for each label")
    labels = [parse_label(text.strip(), f"--label number {number}") for number, text in enumerate(typed_labels, 1)]
    labels = validate_labels([*(read_labels(labels_file) if labels_file else []), *labels], 1 if multi_label else 2)
    logger.info("%s labels: %s", f"{len(labels):,}", format_first_items([repr(label.name) for label in labels]))
    return labels


def get_click_type(spec: Field[Any]) -> "click.ParamType[Any]":
    """Return the click type that parses a field made by `define_option`."""
    choices = spec.metadata.get("choices")
    return click.Choice(choices) if choices else click.types.convert_type(spec.metadata["type"])


def make_field_options[Command: Callable[..., Any]](
    config_class: type[OptionGroup], only: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds one option for each field of `config_class`, or for the fields named in `only`."""
    default_title = "dop" if config_class is Settings else "default"
    specs = [spec for spec in fields(config_class) if not only or spec.name in only]
    return _combine_decorators(*(_make_field_option(spec, default_title) for spec in specs))


def make_plot_option[Command: Callable[..., Any]](help_text: str) -> Callable[[Command], Command]:
    """Return a decorator that adds `--plot`, as the parameter `plot_path`."""
    path_type = click.Path(dir_okay=False, path_type=Path)
    return click.option("--plot", "plot_path", type=path_type, callback=_validate_plot_path, help=help_text)


def _make_field_option(spec: Field[Any], default_title: str) -> Callable[[Any], Any]:
    flag = spec.name.replace("_", "-")
    if isinstance(spec.default, bool):
        help_text = f"{spec.metadata['help']}  [{default_title}: {'on' if spec.default else 'off'}]"
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help_text)
    shown_default = spec.metadata.get("shown_default", "the backbone's" if spec.default is None else repr(spec.default))
    help_text = f"{spec.metadata['help']}  [{default_title}: {shown_default}]"
    if spec.name == "min_score":  # `OutputConfig` parses the strings
        return click.option(f"--{flag}", metavar="[LABEL=]X", multiple=True, callback=_get_if_given, help=help_text)
    return click.option(f"--{flag}", type=get_click_type(spec), help=help_text)


def _combine_decorators[Command: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def _get_if_given(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    return values or None


def _set_log_level(context: click.Context, option: click.Parameter, quiet: bool) -> None:
    if quiet:
        logger.setLevel(logging.WARNING)


def _validate_plot_path(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and (path.suffix.lower() not in _PLOT_EXTENSIONS or not path.parent.is_dir()):
        raise click.BadParameter(f"{path} must be a .png, .svg or .pdf file in an existing directory")
    return path


quiet_option = click.option(
    "-q", "--quiet", is_flag=True, expose_value=False, callback=_set_log_level, help="Log only warnings and errors."
)
backbone_option = click.option(
    "--backbone",
    metavar="NAME",
    help=f"{', '.join(BACKBONES)}, or open_clip's ARCHITECTURE:WEIGHTS.  "
    f"[default: {DEFAULT_BACKBONE}, or the last one that was exported without --out]",
)
method_option = click.option("--method", type=click.Choice(list(PRESETS)), help="The method.  [default: dop]")
escalate_option = click.option(
    "--escalate", metavar="NAME|DIR", help="A larger backbone, or its bundle directory, for low-margin images."
)
store_option = click.option("--store/--no-store", default=None, help="Cache image embeddings on disk.  [default: on]")
examples_option = click.option(
    "--examples",
    type=click.Path(exists=True),
    metavar="DIR|FILE",
    help="Few-shot examples: a directory of <label>/image, or a corrections file.",
)
adapt_option = click.option("--adapt", is_flag=True, help="Adapt to the unlabelled images that are being classified.")
bundle_option = click.option(
    "--bundle", type=click.Path(path_type=Path), metavar="DIR", help="A directory that dop-rt export --out wrote."
)
model_options = _combine_decorators(backbone_option, bundle_option, make_field_options(RuntimeConfig))
label_options = _combine_decorators(
    click.option(
        "--labels",
        "labels_file",
        type=click.Path(exists=True, dir_okay=False),
        help="A labels file: text with one label per line, or CSV, TSV, JSON or YAML.",
    ),
    click.option("--label", "typed_labels", metavar="TEXT", multiple=True, help="One label. May be repeated."),
)
