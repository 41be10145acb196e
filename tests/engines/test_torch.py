"""The PyTorch engine. `torch.compile` runs with backends that only trace."""

import threading
from functools import partialmethod

import pytest
import torch

from dop_rt import Classifier
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines.parity_check import check_text_tower
from dop_rt.engines.torch_engine import make_encoder
from dop_rt.runtime import text_encoders
from dop_rt.runtime.backbone import Backbone
from tests.helpers import LABELS, make_test_image

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


@pytest.fixture
def set_compile_backend(monkeypatch):
    def set_backend(backend):
        monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=backend))

    yield set_backend
    torch._dynamo.reset()


def compile_to_negated_outputs(graph_module, example_inputs):
    return lambda *inputs: [-output for output in graph_module(*inputs)]


def raise_compiler_error(graph_module, example_inputs):
    raise KeyError("simulated compiler failure")


def test_towers_compile_to_one_graph_despite_recompile_limit(backbone_and_reference, set_compile_backend):
    artifacts = backbone_and_reference[0].artifacts
    traced_inputs = []

    def record_trace(graph_module, example_inputs):
        traced_inputs.append(example_inputs)
        return graph_module

    set_compile_backend(record_trace)
    with torch._dynamo.config.patch(recompile_limit=1):
        for encoder_name in ("image", "text"):
            tower = EncoderArtifacts(artifacts, encoder_name).build_tower(CPU)
            probe = artifacts.load_probe(encoder_name).resize_batch(3)
            actual = make_encoder(tower, CPU, compiled=True)(*probe.inputs)
            torch.testing.assert_close(actual, probe.features, atol=1e-4, rtol=0)
    assert len(traced_inputs) == 2
    # A 0-dimensional input would be an unspecialized float, which a CUDA graph cannot read.
    assert not any(isinstance(value, torch.Tensor) and value.dim() == 0 for inputs in traced_inputs for value in inputs)


def test_cudnn_attention_stays_disabled_until_last_thread_exits():
    first_entered, first_may_exit = threading.Event(), threading.Event()
    observed_flags = []

    def run_first_tower():
        first_entered.set()
        first_may_exit.wait()

    def run_second_tower():
        first_may_exit.set()
        first_thread.join()
        observed_flags.append(torch.backends.cuda.cudnn_sdp_enabled())

    first_thread = threading.Thread(target=make_encoder(run_first_tower, CUDA))
    first_thread.start()
    first_entered.wait()
    make_encoder(run_second_tower, CUDA)()
    assert observed_flags == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("backend", [compile_to_negated_outputs, raise_compiler_error])
def test_faulty_compiler_falls_back_to_eager_tower(fp32_backbone, set_compile_backend, monkeypatch, caplog, backend):
    expected = Classifier(LABELS, fp32_backbone, early_exit=False).classify(make_test_image(0))
    set_compile_backend(backend)
    monkeypatch.setattr(text_encoders, "uses_torch_compile", lambda _: True)
    backbone = Backbone(fp32_backbone.spec, fp32_backbone.runtime)
    backbone.runner.get_vdl_encoder = lambda text: text.compiled_vdl
    assert Classifier(LABELS, backbone, early_exit=False).classify(make_test_image(0)) == expected
    assert "fails its parity check when compiled" in caplog.text


def test_check_text_tower_detects_wrong_gradient_with_correct_output(backbone_and_reference):
    model = EncoderArtifacts(backbone_and_reference[0].artifacts, "text")
    tower = model.build_tower(CPU)

    def encode_with_negated_gradient(values, *indices):
        return tower(2 * values.detach() - values, *indices)

    assert check_text_tower(model.build_tower(CPU, "bf16"), model, CPU, "bf16", check_gradient=True) is None
    assert "gradient cosine -1.000" in check_text_tower(
        encode_with_negated_gradient, model, CPU, "fp32", check_gradient=True
    )


def test_text_encoder_retries_with_smaller_chunks_after_oom(fp32_backbone):
    labels = [f"thing {index}" for index in range(150)]
    options = {"early_exit": False, "shortlist": 0, "top_k": 1}
    expected = Classifier(labels, fp32_backbone, **options).classify(make_test_image(0))
    backbone = Backbone(fp32_backbone.spec, fp32_backbone.runtime)
    encoder = backbone.runner.get_encoders().text.vdl
    original_tower = encoder.tower

    def raise_oom_on_multiple_rows(values, *indices):
        if len(values) > 1:
            raise torch.OutOfMemoryError
        return original_tower(values, *indices)

    encoder.tower = raise_oom_on_multiple_rows
    actual = Classifier(labels, backbone, **options).classify(make_test_image(0))
    assert actual.label == expected.label
    assert actual.score == pytest.approx(expected.score, abs=1e-3)
    assert encoder.max_tokens < 288
