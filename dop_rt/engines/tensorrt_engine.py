"""The TensorRT engine, for version 11.1 and later. It uses torch's tensors, allocator and current stream."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorrt as trt
import torch
from torch import Tensor

from dop_export.tensorrt_plan import Profile, build_plan, get_logger
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines.base import Encoder, ExecutionTarget, allocate_output, get_device_name
from dop_rt.engines.cuda_graphs import get_capture_resources, wrap_in_cuda_graph
from dop_rt.errors import EngineError
from dop_rt.models.layers import DTYPES
from dop_rt.models.packing import TARGET_ROW_LENGTH, get_max_row_length
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.files import write_atomically

VERSION: str = trt.__version__

_ALIGNMENT_BYTES = 256  # required of every address that is passed to TensorRT
_MAX_SMALL_BATCH_SIZE = 8  # image batches of up to this size use the first optimization profile and a CUDA graph


def get_unavailable_reason(target: ExecutionTarget) -> str | None:
    """Return why TensorRT cannot run `target`, or None if it can."""
    if target.device.type != "cuda":
        return "it needs a CUDA device"
    return "it has no bf16 graph; use fp8, fp16 or fp32" if target.precision == "bf16" else None


def list_profiles(model: EncoderArtifacts) -> list[Profile]:
    """Return the optimization profiles, by ascending batch size. A profile maps a dynamic axis to (min, opt, max)."""
    if model.name == "image":
        return [{"batch": (1, 1, _MAX_SMALL_BATCH_SIZE)}, {"batch": (1, 128, 256)}]
    if padding := model.artifacts.tokenizer.padding:
        return [{"batch": (1, 128, 256), "slots": (padding.length,) * 3, "prompts": (1, 1, 1)}]
    max_row_length = get_max_row_length(model.artifacts.config["text_cfg"].get("context_length", 77))
    return [
        {"batch": (1, 32, 128), "slots": (1, TARGET_ROW_LENGTH, max_row_length), "prompts": (1, 32, max_row_length)}
    ]


def _get_plan_path(model: EncoderArtifacts, target: ExecutionTarget) -> Path:
    """Return the path of the serialized engine, and build it if necessary.

    A plan is valid for one GPU model and one TensorRT version, so the file name contains both.
    """
    major, minor = torch.cuda.get_device_capability(target.device)
    platform_tag = re.sub(r"[^\w.]+", "-", f"{get_device_name(target.device)}.sm{major}{minor}.tensorrt-{VERSION}")

    def write_plan(path: Path) -> None:
        timing_cache_path = get_cache_directory() / "derived" / f"{platform_tag}.timings"
        timing_cache = timing_cache_path.read_bytes() if timing_cache_path.exists() else b""
        onnx_path = model.get_onnx_path(target.precision, target.approximate)
        timing_cache = build_plan(trt, onnx_path, list_profiles(model), path, timing_cache)
        with write_atomically(timing_cache_path) as temporary_path:
            temporary_path.write_bytes(timing_cache)

    variant_id = model.get_variant_id(target.precision, target.approximate)
    return model.artifacts.get_file(f"{model.name}.{variant_id}.{platform_tag}.plan", write_plan)


def check_result(result: Any, action: str) -> Any:
    """Return `result`, or raise an `EngineError` if it is False or None, which is how TensorRT reports most errors."""
    if not result:
        raise EngineError(f"TensorRT could not {action}; try --engine torch")
    return result


def _allocate_aligned_like(tensor: Tensor) -> Tensor:
    """Return an uninitialized, contiguous tensor like `tensor`, at an aligned address."""
    buffer = tensor.new_empty(tensor.numel() + _ALIGNMENT_BYTES)
    offset = -buffer.data_ptr() % _ALIGNMENT_BYTES // tensor.element_size()
    return buffer[offset : offset + tensor.numel()].view(tensor.shape)


def _ensure_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous and aligned, and otherwise a copy that is."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return _allocate_aligned_like(tensor).copy_(tensor)


@dataclass
class _ContextState:
    context: Any  # trt.IExecutionContext
    static_workspace: Tensor | None = None  # set only for a CUDA graph, which needs a fixed address


class TensorRtEncoder:
    """An encoder that enqueues a TensorRT engine on torch's current stream, without synchronizing."""

    def __init__(self, model: EncoderArtifacts, target: ExecutionTarget) -> None:
        self._model = model
        self._target = target
        plan_path = _get_plan_path(model, target)
        self._runtime = trt.Runtime(get_logger(trt))  # must outlive the engine
        engine = check_result(self._runtime.deserialize_cuda_engine(plan_path.read_bytes()), f"load {plan_path}")
        self._engine = engine
        tensor_names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._input_names = [name for name in tensor_names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        (self._output_name,) = set(tensor_names) - set(self._input_names)
        self._max_batch_sizes: list[int] = []  # by profile index
        for profile_index in range(engine.num_optimization_profiles):
            _, _, max_shape = engine.get_tensor_profile_shape(self._input_names[0], profile_index)
            self._max_batch_sizes.append(max_shape[0])
        self._context_states: dict[int, _ContextState] = {}  # by profile index

    def __call__(self, values: Tensor, /, *indices: Tensor) -> Tensor:
        inputs = (values.to(DTYPES[self._target.precision]), *indices)
        chunks = zip(*(tensor.split(self._max_batch_sizes[-1]) for tensor in inputs), strict=True)
        outputs = [self._enqueue_chunk(list(map(_ensure_aligned, chunk))) for chunk in chunks]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _enqueue_chunk(self, inputs: list[Tensor]) -> Tensor:
        stream_handle = torch.cuda.current_stream(self._target.device).cuda_stream
        output = _ensure_aligned(allocate_output(self._model, *inputs))
        profile_index = next(index for index, max_size in enumerate(self._max_batch_sizes) if len(output) <= max_size)
        state = self._get_context_state(profile_index, stream_handle)
        context = state.context
        for name, tensor in zip(self._input_names, inputs, strict=True):
            shape = tuple(tensor.shape)
            check_result(context.set_input_shape(name, shape), f"set the shape of {name} to {shape}")
            check_result(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        check_result(context.set_tensor_address(self._output_name, output.data_ptr()), f"bind {self._output_name}")
        if state.static_workspace is None:
            # torch allocates the workspace for each call, so that a smaller batch uses less memory, and so that a
            # failure is a torch.OutOfMemoryError, on which the caller halves the batch size.
            workspace_bytes = max(_ALIGNMENT_BYTES, context.update_device_memory_size_for_shapes())
            workspace = _ensure_aligned(output.new_empty(workspace_bytes, dtype=torch.uint8))
            context.set_device_memory(workspace.data_ptr(), workspace_bytes)
            if get_capture_resources() is not None:
                state.static_workspace = workspace
        check_result(context.execute_async_v3(stream_handle), "run the plan")
        return output

    def _get_context_state(self, profile_index: int, stream_handle: int) -> _ContextState:
        """Return a profile's execution context. A CUDA graph captures a context's state, so it gets exclusive ones."""
        capture_resources = get_capture_resources()
        states = self._context_states if capture_resources is None else capture_resources.setdefault(self, {})
        if profile_index not in states:
            context = self._engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            if context is None:
                raise torch.OutOfMemoryError("TensorRT cannot allocate an execution context")
            is_selected = context.set_optimization_profile_async(profile_index, stream_handle)
            check_result(is_selected, f"select optimization profile {profile_index}")
            states[profile_index] = _ContextState(context)
        return states[profile_index]


def load(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return a TensorRT encoder for `model` on `target`. Small image batches replay a CUDA graph."""
    encoder = TensorRtEncoder(model, target)
    if model.name == "text":
        return encoder
    run_graph = wrap_in_cuda_graph(lambda pixels: [encoder(pixels)], target)

    def encode_images(pixels: Tensor, *_: Tensor) -> Tensor:
        return run_graph(pixels)[0] if len(pixels) <= _MAX_SMALL_BATCH_SIZE else encoder(pixels)

    return encode_images
