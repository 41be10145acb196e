"""The numerical results of OpenVINO, ONNX Runtime and torch on the CPU."""

import numpy as np
import pytest
import torch

from dop_export.parity import MIN_COSINE, compute_min_cosine
from dop_rt import Classifier, DopError
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines import onnxruntime_engine
from dop_rt.engines.base import ExecutionTarget
from tests.engines.helpers import IMAGES, load_cpu_backbone
from tests.helpers import LABELS, get_scores


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_fp32_engine_matches_torch(backbone_and_reference, engine):
    torch_backbone, _ = backbone_and_reference
    backbone = load_cpu_backbone(torch_backbone.spec.bundle, engine=engine, precision="fp32")
    torch_classifier = Classifier(LABELS, torch_backbone, early_exit=False)
    classifier = Classifier(LABELS, backbone, early_exit=False)
    assert str(classifier.engine_selection) == f"{engine} in fp32 on cpu"
    assert classifier.key == torch_classifier.key
    expected = [get_scores(prediction) for prediction in torch_classifier.classify_many(IMAGES)]
    actual = [get_scores(prediction) for prediction in classifier.classify_many(IMAGES)]
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("engine", "precision"), [("openvino", "int8"), ("onnxruntime", "int8"), ("onnxruntime", "fp16"), ("torch", "bf16")]
)
def test_reduced_precision_approximates_fp32_with_different_key(clip_bundle, fp32_backbone, engine, precision):
    backbone = load_cpu_backbone(clip_bundle, engine=engine, precision=precision)
    classifier = Classifier(LABELS, backbone, early_exit=False)
    fp32_classifier = Classifier(LABELS, fp32_backbone, early_exit=False)
    assert classifier.engine_selection.image.target.precision == precision
    assert classifier.key != fp32_classifier.key
    actual, expected = classifier.classify(IMAGES[0]), fp32_classifier.classify(IMAGES[0])
    assert actual.label == expected.label
    assert actual.cosine == pytest.approx(expected.cosine, abs=0.02)


def test_openvino_embedding_is_independent_of_batch_size(clip_bundle):
    classifier = Classifier(LABELS, load_cpu_backbone(clip_bundle, engine="openvino"))
    assert np.array_equal(classifier.embed(IMAGES), np.concatenate([classifier.embed([image]) for image in IMAGES]))


@pytest.mark.parametrize("thread_count", [1, 3, 16])
@pytest.mark.parametrize("encoder_name", ["image", "text"])
def test_onnxruntime_data_parallel_encoder_preserves_row_order(fp32_backbone, encoder_name, thread_count):
    probe = fp32_backbone.artifacts.load_probe(encoder_name).resize_batch(7)
    target = ExecutionTarget(torch.device("cpu"), "int8", threads=thread_count)
    encoder = onnxruntime_engine.load(EncoderArtifacts(fp32_backbone.artifacts, encoder_name), target)
    batch_output = encoder(*probe.inputs)
    assert compute_min_cosine(batch_output, probe.features) > MIN_COSINE["int8"]
    row_outputs = [encoder(*row) for row in zip(*(tensor.split(1) for tensor in probe.inputs), strict=True)]
    torch.testing.assert_close(batch_output, torch.cat(row_outputs), atol=5e-3, rtol=0)
    # Both sessions are now loaded, so with three threads the seventh image runs on the multi-threaded one.
    torch.testing.assert_close(encoder(*probe.inputs), batch_output, atol=5e-3, rtol=0)


def test_onnxruntime_rejects_cpu_fallback_for_cuda_target(fp32_backbone, monkeypatch):
    model = EncoderArtifacts(fp32_backbone.artifacts, "image")
    cpu_session = onnxruntime_engine.ort.InferenceSession(model.get_onnx_path(), providers=["CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime_engine.ort, "InferenceSession", lambda *_, **__: cpu_session)
    with pytest.raises(DopError, match="could not start its CUDAExecutionProvider"):
        onnxruntime_engine.load(model, ExecutionTarget(torch.device("cuda", 0), "fp32"))
