"""The GPU self-test, the fallback between modes and the deferred compilation, on an emulated GPU."""

import json
from dataclasses import replace

import pytest
import torch

from dop_kernels import TORCH_OPS
from dop_rt import Classifier, DopError
from dop_rt.cli.doctor import _describe_self_tests
from dop_rt.config import RuntimeConfig
from dop_rt.engines.base import ExecutionTarget
from dop_rt.runtime import device_check, model_runner
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.device_check import ExecutionMode
from dop_rt.runtime.self_test import run_self_test
from tests.gpu.fake_cuda import FAKE_KERNELS
from tests.helpers import LABELS, make_test_image, wait_until
from tests.runtime.faulty_self_test import inject_fault

RUNTIME = RuntimeConfig("torch", "cpu", "fp32", batch_size=4)
IMAGE = make_test_image(0)


@pytest.mark.parametrize("mode", list(ExecutionMode))
def test_self_test_passes_without_fault(backbone_and_reference, fake_cuda, monkeypatch, mode):
    inject_fault(monkeypatch, None)
    assert run_self_test(backbone_and_reference[0].spec, RUNTIME, mode) == (None, True)
    assert (fake_cuda.replays > 0) == (mode is ExecutionMode.COMPILED)


@pytest.mark.parametrize(
    ("fault", "message", "is_conclusive"),
    [
        ("render", "rendered pixel", True),
        ("adamw", "refined scores", True),
        ("long_step", "VDL kernel", True),
        ("filter", "refined scores", True),
        ("order", "embedding", True),
        ("stale_graph", "", True),
        ("error", "illegal memory access", True),
        ("oom", "out of memory", False),
    ],
)
def test_self_test_detects_fault(backbone_and_reference, fake_cuda, monkeypatch, fault, message, is_conclusive):
    inject_fault(monkeypatch, fault)
    mode = ExecutionMode.COMPILED if fault == "stale_graph" else ExecutionMode.EAGER
    result = run_self_test(backbone_and_reference[0].spec, RUNTIME, mode)
    assert result.error
    assert message in result.error
    assert result.is_conclusive == is_conclusive


@pytest.fixture
def load_with_faults(fp32_backbone, empty_cache, monkeypatch):
    """A function that loads a backbone as if the CPU were a GPU whose self-test has a fault in some modes."""
    monkeypatch.setattr("dop_rt.runtime.backbone.needs_self_test", lambda _: True)
    monkeypatch.setattr(device_check, "SELF_TEST_MODULE", "tests.runtime.faulty_self_test")
    monkeypatch.setattr(model_runner, "get_ops", lambda _: FAKE_KERNELS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def load(device="auto", **faults):
        monkeypatch.setenv("INJECTED_FAULTS", json.dumps(faults))
        return Backbone(fp32_backbone.spec, replace(RUNTIME, device=device))

    return load


def test_crash_in_kernels_falls_back_to_torch_ops_and_is_cached(load_with_faults, fake_cuda, monkeypatch, caplog):
    backbone = load_with_faults(EAGER="crash")
    classifier = Classifier(LABELS, backbone)
    classifier.warm_up()
    assert classifier.classify(IMAGE).label
    assert (backbone.runner.ops, backbone.runner.is_compiled) == (TORCH_OPS, False)
    monkeypatch.delattr(device_check, "start_python_module")
    assert load_with_faults().runner.ops is TORCH_OPS
    assert caplog.text.count("the GPU self-test failed") == 1
    errors = [error for _, error in device_check.list_self_test_outcomes(backbone.device)]
    assert errors == ["its process exited with status 139", None]


def test_faults_in_every_mode_fall_back_to_cpu(load_with_faults, monkeypatch):
    backbone = load_with_faults(EAGER="order", TORCH_OPS="order")
    assert backbone.runtime.device == "cpu"
    assert Classifier(LABELS, backbone).classify(IMAGE).label
    with pytest.raises(DopError, match="fails its self-test"):
        load_with_faults(device="cpu")  # a device that is named is never replaced
    monkeypatch.setattr(device_check, "get_device_name", lambda _: "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    eager_line, torch_ops_line = _describe_self_tests()
    assert "eager mode: failed" in eager_line
    assert "without Triton kernels: failed" in torch_ops_line


def test_fp8_does_not_fall_back_to_cpu_emulation(fp32_backbone, monkeypatch):
    monkeypatch.setattr(
        "dop_rt.runtime.backbone._get_target", lambda _: ExecutionTarget(torch.device("cpu"), "fp8", False, 99)
    )
    monkeypatch.setattr("dop_rt.runtime.backbone.needs_self_test", lambda _: True)
    monkeypatch.setattr("dop_rt.runtime.backbone.select_initial_mode", lambda *_: None)
    with pytest.raises(DopError, match="fails its self-test"):
        Backbone(fp32_backbone.spec, replace(RUNTIME, device="auto", precision="fp8"))


def test_faulty_graphs_keep_long_run_eager(load_with_faults, fake_cuda, monkeypatch, caplog):
    monkeypatch.setattr(model_runner, "_CALLS_BEFORE_COMPILING", 1)
    classifier = Classifier(LABELS, load_with_faults(COMPILED="stale_graph"), method="ensemble")
    expected = classifier.classify(IMAGE)

    def classify_until_failure_is_logged():
        assert classifier.classify(IMAGE) == expected  # the test runs in the background meanwhile
        return "failed in compiled mode" in caplog.text

    wait_until(classify_until_failure_is_logged)
    classifier.warm_up()
    assert (classifier.backbone.runner.ops, fake_cuda.captures) == (FAKE_KERNELS, 0)
    assert caplog.text.count("the GPU self-test failed") == 1


def test_busy_device_is_not_cached(load_with_faults):
    backbone = load_with_faults(EAGER="oom")
    assert backbone.runner.ops is TORCH_OPS
    assert [error for _, error in device_check.list_self_test_outcomes(backbone.device)] == [None]


@pytest.mark.parametrize(("limit", "value"), [("_TILES_BEFORE_COMPILING", 9), ("_CALLS_BEFORE_COMPILING", 2)])
def test_graphs_are_captured_only_after_enough_work(fp32_backbone, fake_cuda, monkeypatch, limit, value):
    monkeypatch.setattr(model_runner, limit, value)
    classifier = Classifier(LABELS, Backbone(fp32_backbone.spec, RUNTIME), method="ensemble")
    images = list(map(make_test_image, range(4)))
    expected = [prediction.score for prediction in classifier.classify_batch(images)]
    classifier.classify_batch(images)
    assert fake_cuda.captures == 0
    assert [prediction.score for prediction in classifier.classify_batch(images)] == pytest.approx(expected, abs=1e-5)
    assert fake_cuda.captures > 0
