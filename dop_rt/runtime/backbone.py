"""A loaded model: one bundle on one device."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch

from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.data.decode_workers import DecodeWorkerPool
from dop_rt.engines.base import ExecutionTarget
from dop_rt.engines.candidates import list_candidates, require_available_candidate
from dop_rt.engines.parity_check import EngineSelector
from dop_rt.engines.torch_engine import set_compiler_cache_directory
from dop_rt.errors import EngineError
from dop_rt.models.registry import get_family
from dop_rt.runtime.bundle_export import open_artifacts
from dop_rt.runtime.device_check import ExecutionMode, SelfTest, needs_self_test, select_initial_mode
from dop_rt.runtime.execution_context import require_unforked_process
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.runtime.priors import BackbonePriors, load_priors
from dop_rt.utils.telemetry import disable_telemetry

_MAX_DECODE_THREADS = 16


def _get_target(runtime: RuntimeConfig) -> ExecutionTarget:
    candidates = list_candidates(runtime)
    require_available_candidate(candidates)
    return candidates[0].target


class Backbone:
    """A model's description and its `ModelRunner`. Any number of classifiers and threads may share it.

    Args:
        spec: The model. A checkpoint that has no cached bundle is downloaded and exported.
        runtime: The engine, device and precision.
        mode: How to run on a GPU. By default the self-test decides, and `device="auto"` may fall back to the CPU.

    Raises:
        EngineError: No engine can run with `runtime`.
        BundleError: The bundle cannot be built or opened.
    """

    def __init__(self, spec: ModelSpec, runtime: RuntimeConfig, mode: ExecutionMode | None = None) -> None:
        require_unforked_process()
        disable_telemetry()
        target = _get_target(runtime)  # fails before a download or an export
        if target.threads < torch.get_num_threads():
            torch.set_num_threads(target.threads)
        if target.device.type == "cuda":
            set_compiler_cache_directory()
        self.artifacts = open_artifacts(spec, runtime)
        compilation_test = None
        if mode is None and needs_self_test(target.device):
            mode = select_initial_mode(self.artifacts.bundle, runtime)
            if mode:
                compilation_test = SelfTest(self.artifacts.bundle, runtime, ExecutionMode.COMPILED)
            elif runtime.device == "auto" and runtime.precision != "fp8":  # a CPU would only emulate fp8
                runtime = replace(runtime, device="cpu")
                target = _get_target(runtime)
            else:
                raise EngineError(f"{target.device} fails its self-test; see dop-rt doctor, or use --device cpu")
        if mode is ExecutionMode.TORCH_OPS and runtime.engine == "auto":  # the preferred engine may be at fault
            runtime = replace(runtime, engine="torch")
        self.spec, self.runtime = spec, runtime
        self.device, self.threads = target.device, target.threads
        self.decode_thread_count = min(_MAX_DECODE_THREADS, target.threads)
        manifest = self.artifacts.bundle.manifest
        self.name, self.preprocess, self.scale = manifest.backbone, manifest.preprocess, manifest.scale
        self.family = get_family(manifest.config)
        self.width: int = manifest.config["embed_dim"]
        selector = EngineSelector(self.artifacts)
        self.runner = ModelRunner(selector, runtime, target, mode or ExecutionMode.EAGER, compilation_test)

    def __reduce__(self) -> tuple[Any, ...]:
        return Backbone, (self.spec, self.runtime)

    @classmethod
    def load(cls, backbone: str | None, bundle: str | os.PathLike[str] | None, runtime: RuntimeConfig) -> Self:
        """Load the model that the `backbone` and `bundle` options name."""
        return cls(ModelSpec.parse(backbone, bundle), runtime)

    def load_sibling(self, name_or_bundle: str | os.PathLike[str]) -> Self:
        """Load another model with the same runtime configuration."""
        return type(self)(ModelSpec.parse_name_or_bundle(name_or_bundle), self.runtime)

    @cached_property
    def priors(self) -> BackbonePriors:
        return load_priors(self.artifacts, self.runner)

    @cached_property
    def decode_workers(self) -> DecodeWorkerPool | None:
        """None unless a kernel renders the views. On a CPU, the encoder leaves no core for them."""
        memory_pool = self.runner.memory_pool
        return DecodeWorkerPool(self.decode_thread_count, self.preprocess.size, memory_pool) if memory_pool else None
