"""Prepares a classifier on the CPU, and writes it as a checked ONNX file or TensorRT plan."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from dop_export.classifier_graph import INPUT_NAME, OUTPUT_NAMES
from dop_export.gelu_rewrite import replace_polynomial_gelu
from dop_rt.classifier import Classifier
from dop_rt.config import ClassifierConfig, RuntimeConfig
from dop_rt.data.file_scanner import ImageFileScanner
from dop_rt.engines.base import ExecutionTarget
from dop_rt.engines.candidates import list_candidates, require_available_candidate
from dop_rt.engines.selection import select_approximations
from dop_rt.errors import UsageError
from dop_rt.runtime.backbone import Backbone
from dop_rt.standalone.check import Agreement, check_classifier
from dop_rt.standalone.graph import build_classifier_model, describe_classifier
from dop_rt.utils.files import write_atomically


def _select_preparation_runtime(runtime: RuntimeConfig) -> RuntimeConfig:
    """Return the CPU runtime that encodes the labels and the examples with the arithmetic closest to the file's."""
    if runtime.engine == "tensorrt":
        return RuntimeConfig(device="cpu", precision="fp32")
    if runtime.precision not in ("auto", "fp32", "fp16", "int8") or runtime.device not in ("auto", "cpu"):
        raise UsageError("an ONNX classifier is exported on the CPU, with --precision fp32, fp16 or int8")
    return replace(runtime, device="cpu", precision="fp32" if runtime.precision == "fp16" else runtime.precision)


def _select_target(runtime: RuntimeConfig, backbone: Backbone) -> ExecutionTarget:
    """Return the arithmetic of the file's image encoder."""
    approximations = select_approximations(backbone.artifacts, runtime.precision)
    if runtime.engine == "tensorrt":
        return list_candidates(runtime)[0].target._replace(approximate=approximations.merges_tokens)
    default_precision = "int8" if approximations.allows_int8 else "fp32"
    precision = default_precision if runtime.precision == "auto" else runtime.precision
    return ExecutionTarget(backbone.device, precision, True, backbone.threads)


def _run_onnx_file(path: Path, images: NDArray[np.uint8]) -> list[NDArray[Any]]:
    import onnxruntime as ort  # after `Backbone` has disabled its telemetry

    options = ort.SessionOptions()
    options.log_severity_level = 3  # errors only
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run(OUTPUT_NAMES, {INPUT_NAME: images})


def get_plan_metadata_path(plan_path: Path) -> Path:
    """Return the JSON file that accompanies a plan, which cannot hold metadata itself."""
    return plan_path.with_name(f"{plan_path.name}.json")


def export_classifier(config: ClassifierConfig, adaptation_paths: Sequence[str], output_path: Path) -> Agreement:
    """Write the classifier `config` to `output_path`, which is replaced only after the new file passes its check.

    Args:
        config: Its method has no per-image stage. If its engine is "tensorrt", the file is a plan.
        adaptation_paths: The files and directories of unlabelled images to adapt to, if `config.needs_adaptation`.
        output_path: The file to write.

    Raises:
        DopError: An option or an example is invalid, or the file fails its check.
    """
    runtime, is_plan = config.runtime, config.runtime.engine == "tensorrt"
    if is_plan:
        require_available_candidate(list_candidates(runtime))
    images = ImageFileScanner()(adaptation_paths) if adaptation_paths else None
    classifier = Classifier.from_config(replace(config, runtime=_select_preparation_runtime(runtime)), images)
    target = _select_target(runtime, classifier.backbone)
    model = build_classifier_model(classifier, target)
    if target.precision == "int8" and runtime.engine != "openvino":  # as the ONNX Runtime engine does
        replace_polynomial_gelu(model.graph)
    with write_atomically(output_path) as temporary_path:
        if not is_plan:
            onnx.save(model, temporary_path, "protobuf")
            return check_classifier(partial(_run_onnx_file, temporary_path), classifier, target)
        from dop_rt.standalone.plan import run_plan, write_plan

        with torch.cuda.device(target.device):
            write_plan(model, temporary_path)
            agreement = check_classifier(partial(run_plan, temporary_path, target.device), classifier, target)
        with write_atomically(get_plan_metadata_path(output_path)) as metadata_path:
            metadata_path.write_text(json.dumps(describe_classifier(classifier), indent=2) + "\n")
        return agreement
