"""The CUDA path against the CPU's, on both families' tiny models. The torch engine's tests need no ONNX."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.synthetic_data import write_minimal_bundle
from dop_rt import Classifier
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.engines.candidates import list_candidates
from dop_rt.engines.cuda_graphs import release_graphs
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.builder import ClassifierState
from dop_rt.runtime.device_check import ExecutionMode
from dop_rt.runtime.label_embeddings import TextEmbeddingCache
from tests.helpers import LABELS, get_scores, make_test_image

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
IMAGES = [make_test_image(seed, (60 + seed, 90 - seed)) for seed in range(21)] + [make_test_image(21, (400, 50))]


@pytest.fixture(scope="module", params=["clip_checkpoint", "siglip_checkpoint"])
def minimal_bundle(request, tmp_path_factory):
    return write_minimal_bundle(request.getfixturevalue(request.param), tmp_path_factory.mktemp("minimal"))


@pytest.fixture(scope="module")
def cpu_backbone(minimal_bundle):
    return Backbone.load(None, minimal_bundle, RuntimeConfig("torch", "cpu", "fp32"))


@pytest.fixture(scope="module")
def gpu_backbone(minimal_bundle):
    return load_on_gpu(minimal_bundle, precision="fp32", batch_size=8)


def load_on_gpu(bundle, engine="torch", **options):
    runtime = RuntimeConfig(engine, "cuda", **options)
    if reason := list_candidates(runtime)[0].unavailable_reason:
        pytest.skip(f"{engine}: {reason}")
    return Backbone(ModelSpec(bundle=bundle), runtime, ExecutionMode.EAGER if runtime.eager else ExecutionMode.COMPILED)


def compute_scores(backbone, **options):
    return np.array(list(map(get_scores, Classifier(LABELS, backbone, **options).classify_many(IMAGES))))


@pytest.mark.parametrize("engine", ["torch", "tensorrt", "onnxruntime"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.02), ("fp16", 0.08)])
def test_engine_matches_cpu(minimal_bundle, cpu_backbone, engine, precision, tolerance, caplog):
    backbone = load_on_gpu(minimal_bundle, engine, precision=precision)
    assert str(backbone.runner.get_encoders().selection) == f"{engine} in {precision} on cuda:0"
    assert backbone.runner.ops.name == "triton"
    actual, expected = (
        compute_scores(model, state=ClassifierState(TextEmbeddingCache(None)), early_exit=False)
        for model in (backbone, cpu_backbone)
    )
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    classifier = Classifier(LABELS, backbone, method="ensemble")
    single_image_scores = [get_scores(classifier.classify(image)) for image in IMAGES]
    np.testing.assert_allclose(single_image_scores, compute_scores(cpu_backbone, method="ensemble"), atol=tolerance)
    assert "parity check" not in caplog.text


@pytest.mark.parametrize("options", [{"method": "paper", "tdl_epochs": 1}, {"early_exit": False, "shortlist": 3}])
def test_graphs_match_eager_at_every_batch_size(minimal_bundle, gpu_backbone, options):
    expected = compute_scores(load_on_gpu(minimal_bundle, precision="fp32", eager=True), **options)
    classifier = Classifier(LABELS, gpu_backbone, **options)
    for image_count in (1, 3, 22, 4, 1):
        actual = list(map(get_scores, classifier.classify_many(IMAGES[-image_count:])))
        np.testing.assert_allclose(actual, expected[-image_count:], atol=0.01)


def test_pooled_low_margin_images_match_single_images(gpu_backbone):
    sorted_logits = np.log(np.sort(compute_scores(gpu_backbone, exit_margin=0)))
    median_margin = float(np.median(sorted_logits[:, -1] - sorted_logits[:, -2]))
    classifier = Classifier(LABELS, gpu_backbone, exit_margin=median_margin)
    pooled, single = list(classifier.classify_many(IMAGES * 3)), list(map(classifier.classify, IMAGES)) * 3
    assert 0 < sum(prediction.views > 1 for prediction in pooled) < len(pooled)
    np.testing.assert_allclose(list(map(get_scores, pooled)), list(map(get_scores, single)), atol=0.01)


def test_graphs_survive_other_backbones_and_label_sets(minimal_bundle, gpu_backbone):
    expected = compute_scores(gpu_backbone, early_exit=False)
    for index in range(40):  # more than torch's pool of streams
        Classifier([*LABELS, f"thing {index}"], gpu_backbone, early_exit=False).classify(IMAGES[0])
    compute_scores(load_on_gpu(minimal_bundle, precision="fp32"), early_exit=False)
    for release in (gc.collect, release_graphs):
        release()
        torch.cuda.empty_cache()
        np.testing.assert_allclose(compute_scores(gpu_backbone, early_exit=False), expected, atol=1e-3)


def test_threads_capture_and_replay_on_two_backbones(minimal_bundle, gpu_backbone):
    expected = compute_scores(gpu_backbone, early_exit=False)
    backbones = [gpu_backbone, load_on_gpu(minimal_bundle, precision="fp32")] * 2
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda backbone: compute_scores(backbone, early_exit=False), backbones):
            np.testing.assert_allclose(actual, expected, atol=0.01)


def test_escalation_matches_cpu(minimal_bundle, cpu_backbone, gpu_backbone):
    options = {"method": "ensemble", "escalate": minimal_bundle, "escalate_margin": 1000}
    actual, expected = compute_scores(gpu_backbone, **options), compute_scores(cpu_backbone, **options)
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_self_test_passes_and_warm_up_enables_compilation(minimal_bundle, cpu_backbone, caplog):
    backbone = Backbone.load(None, minimal_bundle, RuntimeConfig("torch", batch_size=2))
    assert (backbone.device.type, backbone.runner.ops.name, backbone.runner.is_compiled) == ("cuda", "triton", False)
    Classifier(LABELS, backbone).warm_up()
    assert backbone.runner.is_compiled, caplog.text
    actual, expected = (compute_scores(model, early_exit=False) for model in (backbone, cpu_backbone))
    np.testing.assert_allclose(actual, expected, atol=0.08)


def test_real_out_of_memory_halves_batch_size(minimal_bundle):
    classifier = Classifier(LABELS, load_on_gpu(minimal_bundle, eager=True, batch_size=8192), method="clip")
    expected = classifier.classify(IMAGES[0]).cosine
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = [prediction.cosine for prediction in classifier.classify_many(IMAGES[:1] * 8192)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert classifier.backbone.runner.batch_size < 8192
    np.testing.assert_allclose(actual, expected, atol=0.01)
