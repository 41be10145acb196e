"""Selecting an engine and a precision, and falling back after a failed parity check."""

import platform
from dataclasses import replace

import pytest
import torch

from dop_rt import Classifier, DopError
from dop_rt.config import RuntimeConfig
from dop_rt.engines import openvino_engine
from dop_rt.engines.candidates import list_candidates
from dop_rt.models.clip import CLIP
from tests.engines.helpers import IMAGES, load_cpu_backbone
from tests.helpers import LABELS


def load_faulty_encoder(model, target, original_load=openvino_engine.load):
    """Return an encoder that repeats its first output row, and so is correct only at batch size 1."""
    encoder = original_load(model, target)

    def encode(*inputs):
        output = encoder(*inputs)
        return output[:1].expand_as(output)

    return encode


def test_parity_failure_falls_back_for_auto_and_raises_for_explicit_engine(
    clip_bundle, monkeypatch, caplog, empty_cache
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(openvino_engine, "load", load_faulty_encoder)
    assert str(Classifier(LABELS, load_cpu_backbone(clip_bundle)).engine_selection) == "onnxruntime in fp32 on cpu"
    assert "wrong with openvino" in caplog.text
    with pytest.raises(DopError, match="wrong with openvino"):
        Classifier(LABELS, load_cpu_backbone(clip_bundle, engine="openvino"))


def test_parity_is_checked_at_first_use_despite_cached_pass(clip_bundle, monkeypatch, empty_cache):
    def make_classifier():
        return Classifier(LABELS, load_cpu_backbone(clip_bundle, precision="fp32"))

    make_classifier()
    monkeypatch.setattr(openvino_engine, "load", load_faulty_encoder)
    with pytest.raises(DopError, match="wrong with openvino"):
        list(make_classifier().classify_many(IMAGES))
    assert make_classifier().engine_selection.image.engine == "onnxruntime"


@pytest.mark.parametrize(
    ("cpu_features", "expected_engine", "expected_precision"),
    [(["avx2", "avx_vnni"], "openvino", "int8"), (["avx2"], "onnxruntime", "int8"), ([], "openvino", "fp32")],
)
def test_auto_selects_int8_by_cpu_features_except_for_clip_method(
    clip_bundle, monkeypatch, cpu_features, expected_engine, expected_precision, empty_cache
):
    monkeypatch.setattr(openvino_engine, "_supports_precision", lambda precision: precision in ("fp32", "int8"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(cpu_features, True))
    backbone = load_cpu_backbone(clip_bundle)
    selections = [str(Classifier(LABELS, backbone, method=method).engine_selection) for method in ("ensemble", "clip")]
    assert selections == [f"{expected_engine} in {expected_precision} on cpu", "openvino in fp32 on cpu"]
    explicit_selection = Classifier(
        LABELS, load_cpu_backbone(clip_bundle, precision="int8"), method="clip"
    ).engine_selection
    assert str(explicit_selection) == f"{expected_engine} in int8 on cpu"
    assert "torch in bf16 on cpu" not in map(str, list_candidates(backbone.runtime))


def test_bf16_gets_int8_tolerance_if_model_has_no_int8(clip_bundle, monkeypatch, empty_cache):
    def load_noisy_encoder(model, target):
        tower = model.build_tower(target.device)
        noise_scale = 0.15 if model.name == "image" and target.precision == "bf16" else 0.0

        def encode(*inputs):
            output = tower(*inputs)
            return output + noise_scale * output.roll(1, -1)

        return encode

    monkeypatch.setattr(openvino_engine, "load", load_noisy_encoder)
    monkeypatch.setattr(openvino_engine, "_supports_precision", lambda _: True)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr("dop_rt.models.registry.CLIP", replace(CLIP, supports_int8=lambda _: False))
    selections = [
        Classifier(LABELS, load_cpu_backbone(clip_bundle), method=method).engine_selection
        for method in ("ensemble", "clip")
    ]
    assert [selection.image.target.precision for selection in selections] == ["bf16", "fp32"]
    with pytest.raises(DopError, match="plain ViTs only"):
        Classifier(LABELS, load_cpu_backbone(clip_bundle, precision="int8"))


def test_first_candidate_on_arm_is_fp16(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert str(list_candidates(RuntimeConfig(device="cpu"))[0]) == "openvino in fp16 on cpu"


@pytest.mark.parametrize(
    ("runtime_options", "expected_message"),
    [
        ({"engine": "tensorrt", "device": "cpu"}, "cannot use tensorrt"),
        ({"engine": "onnxruntime", "precision": "bf16"}, "cannot use onnxruntime in bf16"),
        ({"engine": "torch", "precision": "int8"}, "by openvino and onnxruntime on a CPU only"),
        ({"device": "cuda:99"}, "device cuda:99 is not available"),
    ],
)
def test_unavailable_runtime_is_rejected(clip_bundle, runtime_options, expected_message):
    with pytest.raises(DopError, match=expected_message):
        Classifier(LABELS, bundle=clip_bundle, **runtime_options)
