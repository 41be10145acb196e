"""The precisions and libraries that OpenVINO and ONNX Runtime report as available."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import onnxruntime as ort
import pytest
import torch

from dop_rt.engines import onnxruntime_engine, openvino_engine
from dop_rt.engines.base import ExecutionTarget

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CUDA_PROVIDER_PATH = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"

needs_cuda_provider = pytest.mark.skipif(not CUDA_PROVIDER_PATH.exists(), reason="this needs onnxruntime-gpu on Linux")


@pytest.mark.parametrize(
    ("engine", "device", "precision"),
    [(openvino_engine, CPU, "fp8"), (onnxruntime_engine, CPU, "fp8"), (onnxruntime_engine, CPU, "bf16")],
)
def test_unsupported_precision_is_unavailable(engine, device, precision):
    assert "supports only fp32, fp16" in engine.get_unavailable_reason(ExecutionTarget(device, precision))


@pytest.mark.parametrize(
    ("cpu_feature", "expected"), [("avx_ne_convert", []), ("amx_bf16", ["bf16"]), ("fp16_arith", ["fp16"])]
)
def test_openvino_half_precision_needs_arithmetic_instructions(monkeypatch, cpu_feature, expected):
    monkeypatch.setattr(openvino_engine.ov.Core, "get_property", lambda *_: ["FP32", "BF16", "FP16", "INT8"])
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {cpu_feature: True})
    monkeypatch.setattr(openvino_engine, "_supports_precision", openvino_engine._supports_precision.__wrapped__)
    targets = [ExecutionTarget(CPU, precision) for precision in ("bf16", "fp16")]
    assert [target.precision for target in targets if not openvino_engine.get_unavailable_reason(target)] == expected


@needs_cuda_provider
def test_available_cuda_provider_has_every_library_but_the_driver(capsys):
    assert onnxruntime_engine.get_unavailable_reason(ExecutionTarget(CUDA, "fp16")) is None
    linker_output = subprocess.check_output(["ldd", CUDA_PROVIDER_PATH], text=True)
    required_libraries = set(re.findall(r"^\s(libcu\S+) =>", linker_output, re.MULTILINE)) - {"libcuda.so.1"}
    assert "libcurand.so.10" in required_libraries
    for library in required_libraries:
        ctypes.CDLL(library, os.RTLD_NOLOAD)  # raises OSError unless it is already loaded
    assert not capsys.readouterr().out


@needs_cuda_provider
def test_missing_cuda_library_is_named(monkeypatch, capsys):
    def load_library(name):
        if "curand" in name:
            raise OSError("cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", load_library)
    monkeypatch.setattr(
        onnxruntime_engine, "_preload_cuda_libraries", onnxruntime_engine._preload_cuda_libraries.__wrapped__
    )
    reason = onnxruntime_engine.get_unavailable_reason(ExecutionTarget(CUDA, "fp16"))
    assert reason == 'its CUDA provider cannot load libcurand.so.10; install "onnxruntime-gpu[cuda,cudnn]"'
    assert not capsys.readouterr().out
