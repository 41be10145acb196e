"""Builds and runs the TensorRT plan of a classifier's ONNX model."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import tensorrt as trt
import torch
from numpy.typing import NDArray

from dop_export.classifier_graph import INPUT_NAME, OUTPUT_NAMES
from dop_export.tensorrt_plan import build_plan, get_logger
from dop_rt.engines.tensorrt_engine import check_result
from dop_rt.errors import EngineError, format_error

_PROFILE = {"batch": (1, 32, 256)}


def write_plan(model: onnx.ModelProto, path: Path) -> None:
    """Build the plan of `model` for the current CUDA device."""
    with TemporaryDirectory() as directory:
        onnx_path = Path(directory, "classifier.onnx")
        onnx.save(model, onnx_path)
        try:
            build_plan(trt, onnx_path, [_PROFILE], path)
        except RuntimeError as error:
            raise EngineError(format_error(error)) from error


def run_plan(path: Path, device: torch.device, images: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Return the scores and the embeddings of `images`."""
    runtime = trt.Runtime(get_logger(trt))
    engine = check_result(runtime.deserialize_cuda_engine(path.read_bytes()), "load the plan")
    context = check_result(engine.create_execution_context(), "create an execution context")
    check_result(context.set_input_shape(INPUT_NAME, images.shape), f"set the shape of {INPUT_NAME}")
    tensors = {INPUT_NAME: torch.from_numpy(images).to(device)}
    tensors |= {name: torch.empty(tuple(context.get_tensor_shape(name)), device=device) for name in OUTPUT_NAMES}
    for name, tensor in tensors.items():
        check_result(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
    check_result(context.execute_async_v3(torch.cuda.current_stream(device).cuda_stream), "run the plan")
    return [tensors[name].cpu().numpy() for name in OUTPUT_NAMES]
