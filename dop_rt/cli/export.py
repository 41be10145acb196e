"""The `dop-rt export` command."""

from pathlib import Path
from typing import Any

import click

from dop_rt.cli import options
from dop_rt.config import ClassifierConfig, ModelSpec, OutputConfig, RuntimeConfig, Settings
from dop_rt.results.overwrite_check import OverwriteGuard
from dop_rt.utils.logging import logger
from dop_rt.utils.option_fields import pop_fields

_CLASSIFIER_EXTENSIONS = (".onnx", ".plan")
_ONNX_USAGE = """to run it:
    session = onnxruntime.InferenceSession({path!r})
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    scores, embeddings = session.run(None, {{"images": images}})  # uint8 RGB [batch, size, size, 3]
examples/run_onnx.py in dop-rt's source labels a directory with it"""
_PLAN_USAGE = "its labels are in {path}.json; examples/run_plan.py in dop-rt's source labels a directory with it"


@click.command(cls=options.GroupedCommand)
@options.label_options
@click.option(
    "--out",
    "output_path",
    type=click.Path(path_type=Path),
    metavar="DIR|FILE",
    help="The bundle directory, or with labels an .onnx or .plan file.  "
    "[default: a bundle in the cache, which also makes the backbone the default]",
)
@options.make_field_options(Settings, only=("template",))
@options.make_field_options(OutputConfig, only=("multi_label", "min_score"))
@options.examples_option
@click.option(
    "--adapt",
    type=click.Path(exists=True),
    multiple=True,
    metavar="PATH",
    help="Adapt to the unlabelled images in this directory. May be repeated.",
)
@options.backbone_option
@options.bundle_option
@options.make_field_options(RuntimeConfig, only=("engine", "device", "precision"))
@options.quiet_option
def export(
    labels_file: str | None,
    typed_labels: tuple[str, ...],
    output_path: Path | None,
    adapt: tuple[str, ...],
    **option_values: Any,
) -> None:
    """Write a bundle or, with labels, a stand-alone classifier. Check it against fp32 torch, and print its path."""
    option_values = options.drop_unset(option_values)
    if labels_file or typed_labels or (output_path and output_path.suffix.lower() in _CLASSIFIER_EXTENSIONS):
        labels = options.collect_labels(labels_file, typed_labels, option_values.get("multi_label"))
        config = ClassifierConfig.from_options(labels, method="ensemble", adapt=bool(adapt), **option_values)
        _export_classifier(config, adapt, output_path)
        return
    runtime = RuntimeConfig(**pop_fields(RuntimeConfig, option_values))
    backbone = option_values.pop("backbone", None)
    if name := next(iter(option_values), "adapt" if adapt else None):
        raise click.UsageError(f"--{name.replace('_', '-')} applies only to a stand-alone classifier; add --labels")
    _export_bundle(backbone, runtime, output_path)


def _export_bundle(backbone: str | None, runtime: RuntimeConfig, output_directory: Path | None) -> None:
    from dop_rt.runtime.bundle_export import export_bundle

    bundle = export_bundle(backbone, runtime, output_directory)
    for parity in bundle.manifest.parity:
        columns = (parity.encoder, parity.engine, parity.precision, parity.device, parity.cosine)
        logger.info("%-6s  %-11s  %s  %s  cosine %.6f", *columns)
    if backbone and not output_directory:
        ModelSpec.parse(backbone).save_as_default()
        logger.warning("%s is now the default backbone", bundle.manifest.backbone)
    click.echo(bundle.directory)


def _export_classifier(config: ClassifierConfig, adaptation_paths: tuple[str, ...], output_path: Path | None) -> None:
    is_plan = config.runtime.engine == "tensorrt"
    if not output_path or output_path.suffix.lower() != (".plan" if is_plan else ".onnx"):
        raise click.UsageError("with labels, give --out FILE.onnx, or --engine tensorrt --out FILE.plan")
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise click.UsageError(f"--out {output_path} must be a file in an existing directory")

    from dop_rt.standalone.export import export_classifier, get_plan_metadata_path

    for path in (output_path, get_plan_metadata_path(output_path)) if is_plan else (output_path,):
        guard = OverwriteGuard(path)
        guard.check_options(click.get_current_context().params)
        guard.check_images("one of the images", adaptation_paths)
    agreement = export_classifier(config, adaptation_paths, output_path)
    logger.info(
        "%.1f MB; on the probe images, its embeddings' cosine with fp32 is at least %.4f, and its scores are within "
        "%.1g of the runtime's",
        output_path.stat().st_size / 1e6,
        *agreement,
    )
    logger.info("it gives the results of --method ensemble; DoP's extra views and VDL need the full runtime")
    logger.info("%s", (_PLAN_USAGE if is_plan else _ONNX_USAGE).format(path=str(output_path)))
    click.echo(output_path)
