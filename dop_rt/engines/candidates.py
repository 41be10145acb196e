"""List the combinations of engine and precision that a `RuntimeConfig` allows, fastest first."""

import importlib
import platform
from typing import NamedTuple, cast

import torch

from dop_export.parity import MIN_COSINE
from dop_rt.bundle.artifact_cache import format_variant
from dop_rt.config import RuntimeConfig
from dop_rt.engines.base import Engine, ExecutionTarget
from dop_rt.errors import EngineError, format_error
from dop_rt.utils.cpu import get_cpu_count

ENGINE_PRIORITY = {
    "cpu": ("openvino", "onnxruntime", "torch", "tensorrt"),
    "cuda": ("tensorrt", "torch", "onnxruntime", "openvino"),
}

_GPU_OPTIMIZED_ENGINES = ("tensorrt", "torch")  # they support fp8 and token merging
_MIN_FP8_CAPABILITY = (8, 9)
_INT8_CPU_FEATURES = ("avx512_vnni", "avx_vnni", "amx_int8")


class Candidate(NamedTuple):
    """An engine and the target on which it would run an encoder."""

    engine: str
    target: ExecutionTarget
    uses_int8_tolerance: bool = False  # it replaces int8 for a model that cannot be quantized

    def __str__(self) -> str:
        suffix = " with token merging" if self.target.approximate else ""
        return f"{self.engine} in {self.target.precision} on {self.target.device}{suffix}"

    @property
    def variant(self) -> str:
        """The precision, with a suffix if tokens are merged."""
        return format_variant(self.target.precision, self.target.approximate)

    @property
    def min_cosine(self) -> float:
        """The lowest cosine similarity with the fp32 reference that passes the parity check."""
        return MIN_COSINE["int8" if self.uses_int8_tolerance else self.variant]

    @property
    def module(self) -> Engine:
        """The engine's module, which is imported on first access."""
        return cast(Engine, importlib.import_module(f"dop_rt.engines.{self.engine}_engine"))

    @property
    def unavailable_reason(self) -> str | None:
        """Why this candidate cannot run on this machine, or None if it can. This may import the engine."""
        if self.target.precision == "int8" and self.engine not in ("openvino", "onnxruntime"):
            return "int8 is supported by openvino and onnxruntime on a CPU only"
        if self.target.precision == "fp8" and self.engine not in _GPU_OPTIMIZED_ENGINES:
            return "fp8 is supported by tensorrt and torch only"
        try:
            return self.module.get_unavailable_reason(self.target)
        except (ImportError, OSError) as error:
            hint = "install dop-rt's tensorrt extra" if self.engine == "tensorrt" else f"install {self.engine}"
            return f"it cannot be imported ({format_error(error)}); {hint}"


def resolve_device(name: str) -> torch.device:
    """Return the device for "auto", "cpu", "cuda" or "cuda:N". A CUDA device always has an explicit index.

    Raises:
        EngineError: The CUDA device does not exist.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= device_count:
        raise EngineError(
            f"device {name} is not available: torch detects {device_count} CUDA devices; "
            "run dop-rt doctor, or use --device cpu"
        )
    return torch.device("cuda", index)


def _select_int8_engine() -> str | None:
    """Return the fastest int8 engine for this CPU, or None if int8 is no faster than fp32.

    With only AVX2, ONNX Runtime's int8 matrix multiplication is twice as fast as fp32, and OpenVINO's is no faster.
    """
    cpu_features = torch.cpu.get_capabilities()
    if any(map(cpu_features.get, _INT8_CPU_FEATURES)):
        return "openvino"
    return "onnxruntime" if cpu_features.get("avx2") else None


def _list_float_precisions(engine: str, device: torch.device) -> list[str]:
    """Return the floating-point precisions to try, fastest first. Emulated ones are slower than fp32, and omitted."""
    if device.type == "cuda":
        return ["fp16", "fp32"]
    cpu_features = torch.cpu.get_capabilities()
    if engine == "torch" and (cpu_features.get("avx512_bf16") or cpu_features.get("amx_bf16")):
        return ["bf16", "fp32"]
    if engine == "openvino":  # its `get_unavailable_reason` checks for hardware support
        is_arm = platform.machine().lower() in ("arm64", "aarch64")
        return ["fp16" if is_arm else "bf16", "fp32"]
    return ["fp32"]


def _require_fp8_device(runtime: RuntimeConfig, device: torch.device) -> None:
    """Raise an `EngineError` unless `device` has fp8 kernels, or `runtime` explicitly selects torch's CPU emulation."""
    requirement = "--precision fp8 needs a GPU of compute capability {}.{} or later".format(*_MIN_FP8_CAPABILITY)
    if device.type == "cpu":
        if (runtime.engine, runtime.device) != ("torch", "cpu"):
            raise EngineError(f"{requirement}; omit it, or emulate it slowly with --engine torch --device cpu")
    elif (capability := torch.cuda.get_device_capability(device)) < _MIN_FP8_CAPABILITY:
        raise EngineError(f"{requirement}, and {device} has {capability[0]}.{capability[1]}; omit --precision")


def list_candidates(runtime: RuntimeConfig, allow_int8: bool = True, for_text: bool = False) -> list[Candidate]:
    """Return the candidates that `runtime` allows, fastest first, without importing any engine.

    Args:
        runtime: The requested engine, device and precision, any of which may be "auto".
        allow_int8: Whether an automatically selected precision may be int8.
        for_text: Whether the candidates are for the text encoder. The precisions "int8" and "fp8" constrain only
            the image encoder, so the text encoder treats them as "auto".

    Raises:
        EngineError: The requested CUDA device does not exist, or the device does not support the requested fp8.
    """
    device = resolve_device("cpu" if runtime.needs_cpu and runtime.device == "auto" else runtime.device)
    if runtime.precision == "fp8":
        _require_fp8_device(runtime, device)
    thread_count = runtime.threads or get_cpu_count()
    is_auto_precision = runtime.precision == "auto" or (for_text and runtime.precision in ("int8", "fp8"))
    int8_engine = _select_int8_engine() if allow_int8 and device.type == "cpu" else None
    engines = ENGINE_PRIORITY[device.type] if runtime.engine == "auto" else [runtime.engine]
    candidates = []
    for engine in engines:
        precisions = _list_float_precisions(engine, device) if is_auto_precision else [runtime.precision]
        if is_auto_precision and engine == int8_engine:
            precisions.insert(0, "int8")
        for precision in precisions:
            candidates.append(Candidate(engine, ExecutionTarget(device, precision, runtime.eager, thread_count)))
    # Both sorts are stable: they move one group to the front, and otherwise keep the order of `ENGINE_PRIORITY`.
    if device.type == "cuda":  # any engine in fp16 is faster than any engine in fp32
        return sorted(candidates, key=lambda candidate: candidate.target.precision == "fp32")
    fastest = (int8_engine, "int8")
    return sorted(candidates, key=lambda candidate: (candidate.engine, candidate.target.precision) != fastest)


def list_merging_candidates(candidates: list[Candidate]) -> list[Candidate]:
    """Return a copy with token merging of each of `candidates` whose engine and precision support it."""
    return [
        candidate._replace(target=candidate.target._replace(approximate=True))
        for candidate in candidates
        if candidate.engine in _GPU_OPTIMIZED_ENGINES and candidate.target.precision in ("fp16", "fp8")
    ]


def require_available_candidate(candidates: list[Candidate]) -> None:
    """Raise an `EngineError` that lists every `unavailable_reason` if none of `candidates` can run."""
    if all(candidate.unavailable_reason for candidate in candidates):
        reasons = (f"cannot use {candidate}: {candidate.unavailable_reason}" for candidate in candidates)
        raise EngineError("; ".join(reasons))
