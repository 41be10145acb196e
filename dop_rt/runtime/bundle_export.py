"""Exports a checkpoint as a bundle, and opens the bundle that a `ModelSpec` names.

It is in this layer because an export runs the model, for the parity checks and the priors.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from dop_rt.bundle.artifact_cache import ArtifactCache, EncoderArtifacts
from dop_rt.bundle.bundle import ENCODER_INPUTS, Bundle
from dop_rt.bundle.checkpoint import get_cached_bundle_directory
from dop_rt.bundle.writer import create_bundle, finalize_bundle
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.engines.candidates import list_candidates, require_available_candidate
from dop_rt.engines.parity_check import EngineSelector
from dop_rt.engines.selection import select_engines
from dop_rt.errors import CorruptBundleError, EngineError, ParityError, UsageError
from dop_rt.models.registry import get_family
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.runtime.priors import load_priors
from dop_rt.utils.files import recover_directory, write_directory_atomically
from dop_rt.utils.locks import lock_path
from dop_rt.utils.logging import logger, make_progress_bar
from dop_rt.utils.telemetry import disable_telemetry

_BUNDLE_FILE_PATTERN = re.compile(
    r"(manifest|tokenizer|image\.fp8)\.json|(image|glance|text|probes|lore)\."
    r"(safetensors|(fp|int)\d+(-merged)?(-[0-9a-f]{8})?\.(onnx|onnx\.data|.+\.plan))"
)


def export_bundle(backbone: str | None, runtime: RuntimeConfig, output_directory: Path | None = None) -> Bundle:
    """Export a checkpoint, calibrate it for fp8, and check every usable engine against it.

    Args:
        backbone: A name or an `architecture:weights` pair. None is the default backbone.
        runtime: The engines and the device to check.
        output_directory: The default is in the cache. A bundle there is replaced once the new one is complete.

    Raises:
        UsageError: `output_directory` contains files that are not part of a bundle.
        BundleError: The checkpoint cannot be loaded or exported.
        EngineError: No engine can run, or one fails its parity check.
    """
    disable_telemetry()
    spec = ModelSpec.parse(backbone)
    directory = output_directory.resolve() if output_directory else get_cached_bundle_directory(spec)
    with lock_path(directory):
        recover_directory(directory)
        _require_replaceable(directory, spec)
        _write_bundle(spec, runtime, directory, is_explicit=True)
    return Bundle.open(directory)


def open_artifacts(spec: ModelSpec, runtime: RuntimeConfig) -> ArtifactCache:
    """Open `spec.bundle`, or else the checkpoint's cached bundle, which is exported if it is missing or corrupt."""
    if not spec.bundle:
        return _CachedBundleArtifacts(spec, runtime)
    if not spec.bundle.exists():
        with suppress(OSError), lock_path(spec.bundle):
            recover_directory(spec.bundle)
    bundle = Bundle.open(spec.bundle)
    if spec.architecture and spec.name != bundle.manifest.backbone:
        raise UsageError(f"the bundle {spec.bundle} holds {bundle.manifest.backbone}, not {spec.name}; name just one")
    return ArtifactCache(bundle)


class _CachedBundleArtifacts(ArtifactCache):
    """A bundle in the cache, which can be exported again if it is deleted or corrupted while in use."""

    def __init__(self, spec: ModelSpec, runtime: RuntimeConfig) -> None:
        self._spec, self._runtime = spec, runtime
        super().__init__(self._open_or_export(verify_digests=False))

    def recover_bundle(self) -> Bundle:
        return self._open_or_export(verify_digests=True)

    def _open_or_export(self, verify_digests: bool) -> Bundle:
        directory = get_cached_bundle_directory(self._spec)
        if bundle := _open_if_intact(directory, verify_digests):
            return bundle
        with lock_path(directory):
            recover_directory(directory)
            if not _open_if_intact(directory, verify_digests):  # another process may have exported it meanwhile
                _write_bundle(self._spec, _select_export_runtime(self._runtime), directory, is_explicit=False)
        return Bundle.open(directory)


def _select_export_runtime(runtime: RuntimeConfig) -> RuntimeConfig:
    """Return the runtime of an implicit export. It avoids a GPU, whose self-test cannot run until the bundle exists."""
    if list_candidates(runtime)[0].target.device.type == "cpu":
        return runtime
    return RuntimeConfig("torch", "cpu", "fp32", threads=runtime.threads)


def _open_if_intact(directory: Path, verify_digests: bool) -> Bundle | None:
    with suppress(CorruptBundleError):
        return Bundle.open(directory, verify_digests) if directory.exists() else None
    return None


def _require_replaceable(directory: Path, spec: ModelSpec) -> None:
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file; give --out a new or empty directory")
    names = sorted(path.name for path in directory.iterdir()) if directory.exists() else []
    foreign_names = [
        name for name in names if not _BUNDLE_FILE_PATTERN.fullmatch(name) or str(directory / name) == spec.weights
    ]
    if foreign_names or names == ["manifest.json"]:
        raise UsageError(
            f"{directory} contains {(foreign_names or names)[0]}, which an export would delete; "
            "give --out a new or empty directory, or one that contains only a bundle"
        )


def _check_engine(selector: EngineSelector, runtime: RuntimeConfig, engine: str) -> None:
    try:
        select_engines(selector, replace(runtime, engine=engine), exact=True)
    except ParityError:
        raise
    except EngineError as error:  # the bundle is still usable if an alternative engine cannot start on this machine
        logger.warning("not checked: %s", error)


def _write_bundle(spec: ModelSpec, runtime: RuntimeConfig, directory: Path, is_explicit: bool) -> None:
    """Write a bundle. An implicit export delays a first prediction, so it omits what `runtime` does not need."""
    candidates = list_candidates(runtime)
    require_available_candidate(candidates)
    logger.info("exporting %s to %s", spec.name, directory)
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),  # the probes are computed in fp32, whatever modes the caller has set
        write_directory_atomically(directory) as temporary_directory,
        make_progress_bar("export", total=4 + len(ENCODER_INPUTS)) as progress,
    ):
        artifacts = ArtifactCache(create_bundle(temporary_directory, spec), is_draft=True)
        selector = EngineSelector(artifacts, ignore_cache=True)
        runner = ModelRunner(selector, runtime, candidates[0].target)
        progress.update()
        with runner.activate_text():
            for encoder_name in ENCODER_INPUTS:
                EncoderArtifacts(artifacts, encoder_name).get_onnx_path()
                progress.update()
            runner.get_encoders()
            progress.update()
            if is_explicit:
                if get_family(artifacts.config).supports_int8(artifacts.config):
                    artifacts.load_fp8_scales()
                for engine in dict.fromkeys(option.engine for option in candidates if not option.unavailable_reason):
                    _check_engine(selector, runtime, engine)
            progress.update()
            load_priors(artifacts, runner)
        finalize_bundle(artifacts.bundle, list(dict.fromkeys(selector.parity)))
        progress.update()
