"""The OpenVINO engine, for CPU. For bf16 and fp16, OpenVINO reads the fp32 graph and lowers the precision itself."""

from functools import cache
from typing import Any

import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray
from torch import Tensor

from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines.base import Encoder, ExecutionTarget, allocate_output, compute_request_size
from dop_rt.errors import EngineError

VERSION: str = ov.__version__.partition("-")[0]

_ELEMENT_TYPES = {"fp32": ov.Type.f32, "fp16": ov.Type.f16, "bf16": ov.Type.bf16}
_PRECISIONS = (*_ELEMENT_TYPES, "int8")
# OpenVINO also reports BF16 and FP16 on CPUs that only convert them to fp32 (AVX-NE-CONVERT), which gains no speed.
_ARITHMETIC_CPU_FEATURES = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_MAX_STREAMS = 8
_IMAGES_PER_REQUEST = 2
_MAX_SINGLE_IMAGE_REQUESTS = 3  # per batch


@cache
def _supports_precision(precision: str) -> bool:
    cpu_features = _ARITHMETIC_CPU_FEATURES.get(precision)
    if cpu_features and not any(map(torch.cpu.get_capabilities().get, cpu_features)):
        return False
    return precision.upper() in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def get_unavailable_reason(target: ExecutionTarget) -> str | None:
    """Return why OpenVINO cannot run `target`, or None if it can."""
    if target.device.type != "cpu":
        return "it runs on the CPU only"
    if target.precision not in _PRECISIONS:
        return f"it supports only {', '.join(_PRECISIONS)}"
    return None if _supports_precision(target.precision) else f"this CPU has no native {target.precision} support"


def _copy_output(request: Any, destination: NDArray[Any]) -> None:
    """Copy a completed request's output to `destination`, without any padding rows."""
    np.copyto(destination, request.get_output_tensor().data[: len(destination)])


def _run_requests(
    queue: Any, inputs: list[NDArray[Any]], output: NDArray[Any], request_size: int, pad_last_request: bool = False
) -> None:
    """Split `inputs` into requests of `request_size` rows, and wait until `queue` has written them all to `output`."""
    try:
        for start in range(0, len(output), request_size):
            rows = slice(start, start + request_size)
            request_inputs = [array[rows] for array in inputs]
            if pad_last_request and len(request_inputs[0]) < request_size:  # one image of a pair
                request_inputs = [array.repeat(request_size, 0) for array in request_inputs]
            queue.start_async(request_inputs, output[rows], share_inputs=True)
    finally:
        queue.wait_all()


class OpenVinoEncoder:
    """An encoder that splits a batch across OpenVINO streams, each with a share of the threads.

    This is faster than running the whole batch on all threads. A single image runs on one stream with all threads.

    Images run in pairs, which halves the memory traffic for weights. Their shapes are static, because with a dynamic
    batch axis the rounding of an image's embedding depends on the batch size.
    """

    def __init__(self, model: EncoderArtifacts, target: ExecutionTarget) -> None:
        self._model = model
        self._target = target
        self._stream_count = min(target.threads, _MAX_STREAMS)
        self._queues: dict[tuple[int, int | None], Any] = {}  # (stream count, static batch size) -> AsyncInferQueue

    def __call__(self, values: Tensor, /, *indices: Tensor) -> Tensor:
        output = allocate_output(self._model, values, *indices)
        inputs = [tensor.contiguous().numpy() for tensor in (values, *indices)]
        if indices:
            queue = self._get_queue(1 if 2 * len(values) <= self._stream_count else self._stream_count)
            _run_requests(queue, inputs, output.numpy(), compute_request_size(values, self._stream_count))
        else:
            self._encode_images(inputs[0], output.numpy())
        return output

    def _encode_images(self, pixels: NDArray[Any], output: NDArray[Any]) -> None:
        # In pairs, a small remainder would leave streams idle, so it runs on the single-image model. The gain does not
        # justify compiling that model, unless the whole batch is one image.
        image_count = len(pixels)
        remainder = image_count % (_IMAGES_PER_REQUEST * self._stream_count)
        can_run_singly = image_count == 1 or (1, 1) in self._queues
        single_count = remainder if remainder <= _MAX_SINGLE_IMAGE_REQUESTS and can_run_singly else 0
        paired_count = image_count - single_count
        if paired_count:
            queue = self._get_queue(self._stream_count, _IMAGES_PER_REQUEST)
            paired_pixels, paired_output = pixels[:paired_count], output[:paired_count]
            _run_requests(queue, [paired_pixels], paired_output, _IMAGES_PER_REQUEST, pad_last_request=True)
        if single_count:
            queue = self._get_queue(stream_count=1, batch_size=1)
            _run_requests(queue, [pixels[paired_count:]], output[paired_count:], request_size=1)

    def _get_queue(self, stream_count: int, batch_size: int | None = None) -> Any:
        """Return the request queue of a model that is compiled on first use. `batch_size=None` means dynamic shapes."""
        if (stream_count, batch_size) not in self._queues:
            self._queues[stream_count, batch_size] = self._create_queue(stream_count, batch_size)
        return self._queues[stream_count, batch_size]

    def _create_queue(self, stream_count: int, batch_size: int | None) -> Any:
        graph_precision, float_precision = "fp32", self._target.precision
        if self._target.precision == "int8":
            graph_precision = "int8"
            float_precision = "bf16" if _supports_precision("bf16") else "fp32"
        core = ov.Core()
        graph = core.read_model(self._model.get_onnx_path(graph_precision))
        if batch_size is not None:
            graph.reshape([batch_size, *graph.input().partial_shape[1:].to_shape()])
        options = {
            "NUM_STREAMS": stream_count,
            "INFERENCE_PRECISION_HINT": _ELEMENT_TYPES[float_precision],
            "INFERENCE_NUM_THREADS": self._target.threads,
            "ENABLE_CPU_PINNING": False,  # torch and the image decoders use the same cores
        }
        compiled_model = core.compile_model(graph, "CPU", options)
        actual_type = compiled_model.get_property("INFERENCE_PRECISION_HINT")
        if actual_type != _ELEMENT_TYPES[float_precision]:
            raise EngineError(f"OpenVINO compiled the model in {actual_type.get_type_name()}, not {float_precision}")
        queue = ov.AsyncInferQueue(compiled_model, 2 * stream_count)
        queue.set_callback(_copy_output)
        return queue


def load(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return an OpenVINO encoder for `model` on `target`. Compilation is deferred to its first call."""
    return OpenVinoEncoder(model, target)
