"""The ONNX Runtime engine, for CPU and CUDA. I/O binding reads and writes torch tensors without copies."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch
from torch import Tensor

from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines.base import Encoder, ExecutionTarget, allocate_output, compute_request_size
from dop_rt.errors import EngineError, format_error
from dop_rt.models.layers import DTYPES

VERSION: str = ort.__version__

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_PRECISIONS = {"cpu": ("fp32", "fp16", "int8"), "cuda": ("fp32", "fp16")}
_MISSING_LIBRARY_PATTERN = re.compile(r"^Failed to load ([\w.]+): ", re.MULTILINE)
_ONNX_ELEMENT_TYPES = {torch.float32: 1, torch.int64: 7, torch.float16: 10}  # values of onnx.TensorProto.DataType
_LOG_SEVERITY_ERROR = 3

ort.disable_telemetry_events()  # on Windows, the environment variable does not disable these events


@cache
def _preload_cuda_libraries() -> list[str]:
    """Load the libraries that the CUDA provider links to, and return the names of those that cannot be loaded.

    The provider has no search path for NVIDIA's wheels, and torch does not load cuRAND.
    """
    with redirect_stdout(io.StringIO()) as output:  # `preload_dlls` reports failures only on standard output
        ort.preload_dlls()
    return _MISSING_LIBRARY_PATTERN.findall(output.getvalue())


def get_unavailable_reason(target: ExecutionTarget) -> str | None:
    """Return why ONNX Runtime cannot run `target`, or None if it can."""
    device_type = target.device.type
    if _PROVIDERS[device_type] not in ort.get_available_providers():
        return "this build has no CUDA provider; replace the onnxruntime package with onnxruntime-gpu"
    if target.precision not in _PRECISIONS[device_type]:
        return f"it supports only {', '.join(_PRECISIONS[device_type])} on {device_type}"
    if device_type == "cuda" and (missing_libraries := _preload_cuda_libraries()):
        return f'its CUDA provider cannot load {", ".join(missing_libraries)}; install "onnxruntime-gpu[cuda,cudnn]"'
    return None


def _load_graph(model: EncoderArtifacts, precision: str, options: Any) -> Path | bytes:
    """Return the graph's path or, if it must be rewritten, its bytes. `options` then locates the weights."""
    path = model.get_onnx_path(precision)
    if not model.has_polynomial_gelu(precision):
        return path
    import onnx

    from dop_export.gelu_rewrite import replace_polynomial_gelu

    onnx_model = onnx.load(path, load_external_data=False)
    replace_polynomial_gelu(onnx_model.graph)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return onnx_model.SerializeToString()


def _create_session(model: EncoderArtifacts, target: ExecutionTarget) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    options.intra_op_num_threads = target.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores for torch between runs
    if model.name == "text":  # AVX2's fastest int8 kernel can saturate, and a label's error would affect every image
        options.add_session_config_entry("session.x64quantprecision", "1")
    provider = _PROVIDERS[target.device.type]
    provider_options: dict[str, Any] = {}
    if target.device.type == "cuda":
        _preload_cuda_libraries()
        provider_options = {
            "device_id": target.device.index,
            "use_tf32": 0,
            "arena_extend_strategy": "kSameAsRequested",  # by default the arena doubles whenever it grows
        }
    graph = _load_graph(model, target.precision, options)
    session = ort.InferenceSession(graph, options, [(provider, provider_options)], enable_fallback=False)
    if provider not in session.get_providers():  # ONNX Runtime returns a CPU session if CUDA fails to initialize
        cause = get_unavailable_reason(target) or "see its log on standard error for the cause, or use --engine torch"
        raise EngineError(f"ONNX Runtime could not start its {provider}: {cause}")
    return session


def _make_session_encoder(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return an encoder that runs a whole batch in one call to one session."""
    session = _create_session(model, target)
    device = target.device
    input_dtype = DTYPES.get(target.precision, torch.float32)
    input_names = [node.name for node in session.get_inputs()]
    output_name = session.get_outputs()[0].name

    def describe_buffer(tensor: Tensor) -> tuple[Any, ...]:
        element_type = _ONNX_ELEMENT_TYPES[tensor.dtype]
        return device.type, device.index or 0, element_type, tuple(tensor.shape), tensor.data_ptr()

    def encode(values: Tensor, *indices: Tensor) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (values.to(input_dtype), *indices)]
        output = allocate_output(model, *inputs)
        binding = session.io_binding()
        for input_name, tensor in zip(input_names, inputs, strict=True):
            binding.bind_input(input_name, *describe_buffer(tensor))
        binding.bind_output(output_name, *describe_buffer(output))
        if device.type == "cuda":  # ONNX Runtime uses a separate stream, which it synchronizes before returning
            torch.cuda.current_stream(device).synchronize()
        try:
            session.run_with_iobinding(binding)
        except RuntimeError as error:
            if "Failed to allocate memory" in str(error):
                raise torch.OutOfMemoryError(format_error(error)) from error
            raise
        return output

    return encode


def _make_data_parallel_encoder(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return an encoder that splits a batch into concurrent single-threaded requests.

    This is faster than intra-op parallelism, unless the rows would occupy at most half of the threads. The same holds
    for a batch's last rows, but the gain on those does not justify loading the second session.
    """
    encoders: dict[int, Encoder] = {}  # by thread count

    def get_encoder(thread_count: int) -> Encoder:
        if thread_count not in encoders:
            encoders[thread_count] = _make_session_encoder(model, target._replace(threads=thread_count))
        return encoders[thread_count]

    def encode(values: Tensor, *indices: Tensor) -> Tensor:
        if 2 * len(values) <= target.threads:
            return get_encoder(target.threads)(values, *indices)
        remainder = len(values) % target.threads
        if not indices and 0 < 2 * remainder <= target.threads and target.threads in encoders:
            return torch.cat([encode(values[:-remainder]), encode(values[-remainder:])])
        request_size = compute_request_size(values, target.threads) if indices else 1
        split_inputs = [tensor.split(request_size) for tensor in (values, *indices)]
        with ThreadPoolExecutor(target.threads) as executor:
            return torch.cat(list(executor.map(get_encoder(1), *split_inputs)))

    return encode


def load(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return an ONNX Runtime encoder for `model` on `target`."""
    if target.precision == "int8":
        return _make_data_parallel_encoder(model, target)
    return _make_session_encoder(model, target)
