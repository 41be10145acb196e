"""TensorRT runtime calls, against a fake that enforces the documented API contract. No plan is executed."""

import ctypes
import importlib
import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
import pytest
import torch

from dop_rt import DopError
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.bundle.bundle import ENCODER_INPUTS
from dop_rt.engines.base import ExecutionTarget
from tests.helpers import make_test_image

trt = pytest.importorskip("tensorrt_rtx")

FAKE_STREAM_HANDLE = 7  # of `fake_cuda`'s current stream


class Execution(NamedTuple):
    profile_index: int
    batch_size: int
    stream_handle: int
    input_address: int


class FakeEngine:
    """Has the real plan's inputs and profiles. Its output is the first 32 values of each input row."""

    def __init__(self, encoder_name, profiles, fake_cuda):
        self.input_axes = ENCODER_INPUTS[encoder_name]
        self.profiles = profiles
        self.fake_cuda = fake_cuda
        self.tensor_names = [*self.input_axes, "features"]
        self.num_io_tensors = len(self.tensor_names)
        self.num_optimization_profiles = len(profiles)
        self.failing_call = None  # the kind of context call that returns False
        self.executions = []
        self.contexts = []

    def get_tensor_name(self, index):
        return self.tensor_names[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self.input_axes else trt.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, profile_index):
        return list(zip(*(self.profiles[profile_index][axis] for axis in self.input_axes[name]), strict=True))

    def create_execution_context(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.contexts.append(FakeContext(self))
        return self.contexts[-1]


class FakeContext:
    def __init__(self, engine):
        self.engine = engine
        self.shapes = {}
        self.addresses = {}
        self.workspace_address = self.workspace_bytes = None
        self.last_executed_state = None
        self.is_captured = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.profile_index = profile_index
        self.shapes = {}
        return self.engine.failing_call != "profile"

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        min_shape, _, max_shape = self.engine.get_tensor_profile_shape(name, self.profile_index)
        is_in_range = all(low <= size <= high for low, size, high in zip(min_shape, shape, max_shape, strict=False))
        return is_in_range and self.engine.failing_call != "shape"

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0 and self.engine.failing_call != "address"

    def update_device_memory_size_for_shapes(self):
        assert self.shapes.keys() == self.engine.input_axes.keys()
        return 1000 * self.shapes[self.engine.tensor_names[0]][0]

    def set_device_memory(self, address, size):
        assert address % 256 == 0
        self.workspace_address, self.workspace_bytes = address, size

    def get_bound_array(self, name, shape):
        return np.ctypeslib.as_array(ctypes.cast(self.addresses[name], ctypes.POINTER(ctypes.c_float)), shape)

    def execute_async_v3(self, stream_handle):
        assert stream_handle, "the default stream adds synchronizations"
        assert self.workspace_bytes >= self.update_device_memory_size_for_shapes()
        assert not self.is_captured, "a CUDA graph has captured this context's state"
        state = (dict(self.shapes), self.workspace_address, self.workspace_bytes)
        is_capturing = self.engine.fake_cuda.is_capturing
        if is_capturing:
            assert state == self.last_executed_state, "the first execution after a state change cannot be captured"
        self.last_executed_state = state
        self.is_captured = is_capturing

        input_name = self.engine.tensor_names[0]
        values = self.get_bound_array(input_name, self.shapes[input_name])
        batch_size = len(values)
        self.get_bound_array("features", (batch_size, 32))[:] = values.reshape(batch_size, -1)[:, :32]
        execution = Execution(self.profile_index, batch_size, stream_handle, self.addresses[input_name])
        self.engine.executions.append(execution)
        return self.engine.failing_call != "execute"


@pytest.fixture
def fake_tensorrt(monkeypatch, tmp_path, fp32_backbone, fake_cuda):
    """TensorRT-RTX builds real plans, but deserializing one returns a `FakeEngine`."""
    monkeypatch.setenv("DOP_RT_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    module = importlib.import_module("dop_rt.engines.tensorrt_engine")
    state = SimpleNamespace(device_name="GPU A", module=module, can_deserialize=True)
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda _: state.engine if state.can_deserialize else None)
    monkeypatch.setattr(trt, "Runtime", lambda _: runtime)
    monkeypatch.setattr(module, "get_device_name", lambda _: state.device_name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))

    def load_encoder(encoder_name="image", backbone=fp32_backbone, eager=True, approximate=False):
        model = EncoderArtifacts(backbone.artifacts, encoder_name)
        state.engine = FakeEngine(encoder_name, module.list_profiles(model), fake_cuda)
        return module.load(model, ExecutionTarget(torch.device("cpu"), "fp32", eager, approximate=approximate))

    state.load_encoder = load_encoder
    yield state
    del sys.modules[module.__name__]


def test_encoder_uses_input_buffer_current_stream_and_per_batch_workspace(fake_tensorrt):
    encoder = fake_tensorrt.load_encoder()
    pixels = fake_tensorrt.module._ensure_aligned(torch.randn(260, 3, 56, 56))
    assert torch.equal(encoder(pixels), pixels[:, 0, 0, :32])
    assert fake_tensorrt.engine.executions == [
        Execution(1, 256, FAKE_STREAM_HANDLE, pixels.data_ptr()),
        Execution(0, 4, FAKE_STREAM_HANDLE, pixels[256:].data_ptr()),
    ]
    encoder(pixels[:20])
    assert [context.workspace_bytes for context in fake_tensorrt.engine.contexts] == [20_000, 4000]


def test_text_chunks_are_aligned_at_any_offset(fake_tensorrt, backbone_and_reference):
    backbone, _ = backbone_and_reference
    encoder = fake_tensorrt.load_encoder("text", backbone)
    row_length = 40 if backbone.artifacts.tokenizer.padding else 37
    values = torch.randn(300, row_length, 32)
    indices = torch.zeros(300, row_length, dtype=torch.int64)
    for rows in (slice(300), slice(3, 10), slice(101, 102)):
        actual = encoder(values[rows], indices[rows], indices[rows], indices[rows, :1])
        assert torch.equal(actual, values[rows, :1])


def test_small_batch_graphs_have_exclusive_contexts(fake_tensorrt):
    encoder = fake_tensorrt.load_encoder(eager=False)
    for batch_size in (1, 2, 9, 1, 7, 30):
        encoder(torch.zeros(batch_size, 3, 56, 56))
    actual = [(context.shapes["pixels"][0], context.is_captured) for context in fake_tensorrt.engine.contexts]
    assert actual == [(1, True), (2, True), (30, False), (8, True)]


def test_failed_api_call_raises_error(fake_tensorrt):
    for failing_call in ("profile", "shape", "address", "execute"):
        encoder = fake_tensorrt.load_encoder()
        fake_tensorrt.engine.failing_call = failing_call
        with pytest.raises(DopError, match="TensorRT could not"):
            encoder(torch.zeros(1, 3, 56, 56))
    fake_tensorrt.can_deserialize = False
    with pytest.raises(DopError, match="could not load"):
        fake_tensorrt.load_encoder()


def test_plan_is_cached_per_gpu_and_tensorrt_version(fake_tensorrt, tmp_path, monkeypatch):
    def load_and_list_plans():
        fake_tensorrt.load_encoder()
        return {path.name for path in tmp_path.rglob("*.plan") if path.is_file()}

    expected = {f"image.fp32.GPU-A.sm90.tensorrt-{trt.__version__}.plan"}
    assert load_and_list_plans() == load_and_list_plans() == expected
    fake_tensorrt.device_name = "GPU B"
    assert len(load_and_list_plans()) == 2
    monkeypatch.setattr(fake_tensorrt.module, "VERSION", "99")
    assert len(load_and_list_plans()) == 3


def test_token_merging_has_own_graph_and_plan(fake_tensorrt, tmp_path):
    fake_tensorrt.load_encoder(approximate=True)
    expected = {"image.fp32-merged.onnx", f"image.fp32-merged.GPU-A.sm90.tensorrt-{trt.__version__}.plan"}
    assert {path.name for path in tmp_path.glob("derived/*/image.*")} == expected


class OnnxBackedContext:
    """An execution context of a stand-alone classifier, which ONNX Runtime computes at the bound addresses."""

    def __init__(self, session):
        self.session, self.addresses = session, {}

    def set_input_shape(self, name, shape):
        self.shapes = {node.name: (shape[0], *node.shape[1:]) for node in self.session.get_outputs()} | {name: shape}
        return True

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def set_tensor_address(self, name, address):
        element_type = ctypes.c_uint8 if name == "images" else ctypes.c_float
        self.addresses[name] = np.ctypeslib.as_array(
            ctypes.cast(address, ctypes.POINTER(element_type)), self.shapes[name]
        )
        return True

    def execute_async_v3(self, stream_handle):
        outputs = self.session.run(["scores", "embeddings"], {"images": self.addresses["images"]})
        self.addresses["scores"][:], self.addresses["embeddings"][:] = outputs
        return True


def test_standalone_plan_is_built_checked_and_described(fake_tensorrt, run_cli, clip_bundle, tmp_path, monkeypatch):
    plan_module = importlib.import_module("dop_rt.standalone.plan")
    write_plan = plan_module.write_plan

    def write_plan_and_load_model(model, path):
        write_plan(model, path)
        session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        fake_tensorrt.engine = SimpleNamespace(create_execution_context=lambda: OnnxBackedContext(session))

    monkeypatch.setattr(plan_module, "write_plan", write_plan_and_load_model)
    candidate = SimpleNamespace(target=ExecutionTarget(torch.device("cpu"), "fp16", True), unavailable_reason=None)
    monkeypatch.setattr("dop_rt.standalone.export.list_candidates", lambda _: [candidate])
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    images_directory = tmp_path / "images"
    for seed in range(110):
        directory = images_directory / "ab"[seed % 2] if seed < 4 else tmp_path / "unlabelled"
        directory.mkdir(parents=True, exist_ok=True)
        make_test_image(seed).save(directory / f"{seed}.png")
    options = ["--bundle", clip_bundle, "--label=a", "--label=b", "--examples", images_directory]
    result = run_cli("export", *options, "--adapt", directory, "--engine=tensorrt", "--out", tmp_path / "c.plan")
    assert result.exit_code == 0, result.output
    assert (tmp_path / "c.plan").stat().st_size
    assert json.loads((tmp_path / "c.plan.json").read_text())["labels"] == '["a", "b"]'
