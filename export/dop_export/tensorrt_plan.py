"""Build a TensorRT plan from an ONNX file. `tensorrt` is an optional dependency, so the caller passes the module."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx

Profile = Mapping[str, tuple[int, int, int]]
"""The minimum, optimal and maximum size of each dynamic axis, keyed by its name in the ONNX file."""


@cache
def get_logger(trt: Any) -> Any:
    """Return a cached logger, because TensorRT keeps the first one that it receives until the process exits."""
    return trt.Logger(trt.Logger.ERROR)


def _read_input_shapes(onnx_path: Path, profile: Profile) -> dict[str, list[tuple[int, ...]]]:
    """Return each input's minimum, optimal and maximum shape under `profile`."""
    shapes = {}
    for graph_input in onnx.load(onnx_path, load_external_data=False).graph.input:
        dims = graph_input.type.tensor_type.shape.dim
        axis_ranges = [profile[dim.dim_param] if dim.dim_param else (dim.dim_value,) * 3 for dim in dims]
        shapes[graph_input.name] = list(zip(*axis_ranges, strict=True))
    return shapes


def build_plan(
    trt: Any, onnx_path: Path, profiles: Sequence[Profile], output_path: Path, timing_cache_data: bytes = b""
) -> bytes:
    """Build a plan for the current GPU.

    The network is strongly typed, as TensorRT 11 requires: every layer runs in the dtype that the ONNX file specifies.

    Args:
        trt: The `tensorrt` module.
        onnx_path: The ONNX file to compile.
        profiles: The shape ranges of each optimization profile.
        output_path: The plan file to write.
        timing_cache_data: The serialized timing cache of an earlier build. Ignored if TensorRT rejects it.

    Returns:
        The serialized timing cache, including this build's measurements.

    Raises:
        RuntimeError: TensorRT cannot parse the file, rejects a profile, or fails to build the plan.
    """
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger(trt))
    if not parser.parse_from_file(str(onnx_path)):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeError(f"TensorRT cannot parse {onnx_path.name}: {errors}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # run fp32 layers at full precision
    # Size the activation memory for the actual input shapes, so that a smaller batch needs less.
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    for profile in profiles:
        optimization_profile = builder.create_optimization_profile()
        for name, shapes in _read_input_shapes(onnx_path, profile).items():
            optimization_profile.set_shape(name, *shapes)
        if config.add_optimization_profile(optimization_profile) < 0:
            raise RuntimeError(f"TensorRT rejected the optimization profile {profile} for {onnx_path.name}")
    timing_cache = config.create_timing_cache(timing_cache_data)
    if timing_cache is None or not config.set_timing_cache(timing_cache, False):  # corrupt, or from another GPU
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError(f"TensorRT cannot build a plan from {onnx_path.name}")
    output_path.write_bytes(plan)
    return bytes(timing_cache.serialize())
