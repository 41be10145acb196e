import gc
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dop_rt import Classifier, DopError
from dop_rt.engines.parity_check import ParityCheckedEncoder
from dop_rt.runtime.backbone import Backbone
from tests.helpers import LABELS, encode_image, get_scores, make_test_image

IMAGE = make_test_image(0)


@pytest.fixture(scope="module")
def classifier(fp32_backbone):
    return Classifier(LABELS, fp32_backbone, early_exit=False)


def test_all_input_types_give_same_scores(classifier, tmp_path):
    path = tmp_path / "a.png"
    IMAGE.save(path)
    inputs = [path, str(path), path.read_bytes(), IMAGE, np.asarray(IMAGE), np.asarray(IMAGE) / 255]
    scores = [get_scores(classifier.classify(image)) for image in inputs]
    np.testing.assert_allclose(scores, [scores[-1]] * len(scores), atol=1e-5)
    assert classifier.classify(path).path == str(path)


def test_classify_many_is_lazy_and_ordered(classifier):
    seeds = itertools.count()
    predictions = classifier.classify_many(map(make_test_image, seeds))
    for seed, actual in enumerate(itertools.islice(predictions, 3)):
        expected = classifier.classify(make_test_image(seed))
        np.testing.assert_allclose(get_scores(actual), get_scores(expected), atol=2e-3)
    assert next(seeds) <= 2 * classifier.backbone.runner.batch_size


def test_reused_buffer_is_copied(classifier):
    def iter_frames(buffer):
        for seed in range(2):
            buffer[:] = make_test_image(seed)
            yield buffer

    first, second = classifier.classify_many(iter_frames(np.zeros((70, 90, 3), np.uint8)))
    assert first.cosine != second.cosine


def test_invalid_image_fails_only_itself(classifier):
    predictions = classifier.classify_many([encode_image(IMAGE), b"junk", "absent.png", make_test_image(1)])
    assert [prediction.error is None for prediction in predictions] == [True, False, False, True]
    with pytest.raises(DopError, match=r"absent\.png: the file cannot be read"):
        classifier.classify("absent.png")


def test_cosine_is_independent_of_other_labels(clip_bundle):
    classifier = Classifier(LABELS, bundle=clip_bundle)
    expected = classifier.classify(IMAGE)
    actual = Classifier([expected.label, expected.top[-1].label], classifier.backbone, exit_margin=0).classify(IMAGE)
    assert (actual.label, actual.cosine) == (expected.label, pytest.approx(expected.cosine, abs=2e-3))


@pytest.mark.parametrize("threshold", [{"min_score": 1}, {"min_cosine": 0.99}])
def test_label_below_threshold_is_none(fp32_backbone, threshold):
    unfiltered = Classifier(LABELS, fp32_backbone, top_k=1).classify(IMAGE)
    filtered = Classifier(LABELS, fp32_backbone, top_k=1, **threshold).classify(IMAGE)
    assert (filtered.label, filtered.top) == (None, ((unfiltered.label, unfiltered.score),))


def test_caller_torch_modes_and_threads_do_not_change_prediction(classifier):
    def classify_in_other_modes(_):
        with torch.inference_mode(), torch.autocast("cpu"):
            return classifier.classify(IMAGE)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(classify_in_other_modes, range(8))) == {classifier.classify(IMAGE)}


def test_out_of_memory_halves_batch_size(fp32_backbone, monkeypatch):
    backbone, images = Backbone(fp32_backbone.spec, fp32_backbone.runtime), list(map(make_test_image, range(20)))
    classifier, encode = Classifier(LABELS, backbone, method="clip"), ParityCheckedEncoder.__call__
    expected, capacity = list(map(get_scores, classifier.classify_many(images))), 6

    def encode_or_raise_oom(encoder, pixels):
        if len(pixels) > capacity:
            raise torch.OutOfMemoryError
        return encode(encoder, pixels)

    monkeypatch.setattr(ParityCheckedEncoder, "__call__", encode_or_raise_oom)
    np.testing.assert_allclose(list(map(get_scores, classifier.classify_many(images))), expected, atol=1e-4)
    assert backbone.runner.batch_size == 5
    capacity = 0
    with pytest.raises(DopError, match="out of memory on a single image"):
        classifier.classify(images[0])


def test_encoder_overflow_is_an_error(fp32_backbone, monkeypatch):
    classifier = Classifier(LABELS, fp32_backbone)
    monkeypatch.setattr(ParityCheckedEncoder, "__call__", lambda _, pixels: torch.full((len(pixels), 32), torch.nan))
    with pytest.raises(DopError, match="--precision fp32"):
        classifier.classify(IMAGE)


def test_classify_many_scans_directory(classifier, image_directory):
    paths = [prediction.path for prediction in classifier.classify_many(image_directory)]
    assert paths == sorted(map(str, image_directory.iterdir()))


def test_images_before_an_input_error_are_classified(classifier):
    def iter_then_fail():
        yield from map(make_test_image, range(35))
        raise ConnectionError("the camera disconnected")

    predictions = []
    with pytest.raises(ConnectionError):
        predictions.extend(classifier.classify_many(iter_then_fail()))
    assert len(predictions) == 35


def test_embed_matches_open_clip(backbone_and_reference, image_directory):
    backbone, reference = backbone_and_reference
    images, classifier = list(map(make_test_image, range(12))), Classifier(LABELS, backbone)
    expected = reference.encode_image(torch.stack(list(map(reference.preprocess, images))))
    assert classifier.embed(image_directory).dtype == np.float32
    np.testing.assert_allclose(classifier.embed(image_directory), expected, atol=1e-5)
    assert classifier.embed([]).shape == (0, 32)
    with pytest.raises(DopError, match=r"absent\.png"):
        classifier.embed([images[0], "absent.png"])


def test_unpickling_encodes_no_label(fp32_backbone, siglip_bundle, empty_cache, monkeypatch):
    original = Classifier(LABELS, fp32_backbone, method="paper", views=3, escalate=siglip_bundle, top_k=2)
    data = pickle.dumps(original)
    monkeypatch.setenv("DOP_RT_CACHE", str(empty_cache / "other"))
    monkeypatch.delattr("dop_rt.runtime.label_embeddings.build_prompt_ensemble")
    monkeypatch.delattr("dop_rt.runtime.label_embeddings.learn_style_tokens")
    copy = pickle.loads(data)
    assert (copy.key, copy.classify(IMAGE)) == (original.key, original.classify(IMAGE))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_raises_instead_of_hanging(classifier, fp32_backbone):
    def run_child():
        calls = (
            lambda: classifier.classify(IMAGE),
            lambda: classifier.classify_many([IMAGE]),
            lambda: Classifier(LABELS, fp32_backbone),
        )
        for call in calls:
            with pytest.raises(DopError, match="spawn"):
                call()

    classifier.classify(IMAGE)
    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_cpu_run_never_uses_cuda_api(fp32_backbone, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name in ("stream", "device", "Stream", "current_stream"):
        monkeypatch.delattr(torch.cuda, name)
    backbone = Backbone(fp32_backbone.spec, fp32_backbone.runtime)
    assert Classifier(LABELS, backbone, early_exit=False).classify(IMAGE).views == 4


def test_classifier_is_freed_without_garbage_collector(fp32_backbone, siglip_bundle):
    gc.disable()
    try:
        classifier = Classifier(LABELS, fp32_backbone, early_exit=False, escalate=siglip_bundle, escalate_margin=0.01)
        classifier.classify(IMAGE)
        references = list(
            map(weakref.ref, (classifier, classifier.pipeline, classifier.pipeline.head.label_embeddings.anchor))
        )
        del classifier
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_import_leaves_environment_unchanged_and_loading_disables_telemetry(clip_bundle):
    script = f"""
import os, torch
names = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY")
for name in names:
    os.environ.pop(name, None)
environment = dict(os.environ)
from dop_rt import Classifier
assert dict(os.environ) == environment
assert not {{"onnxruntime", "openvino", "huggingface_hub"}} & __import__("sys").modules.keys()
Classifier(["cat", "dog"], bundle={str(clip_bundle)!r}, engine="torch", device="cpu")
assert [os.environ[name] for name in names] == ["1"] * 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_invalid_arguments_are_named(fp32_backbone, classifier):
    with pytest.raises(DopError, match="must be a list"):
        Classifier("labels.txt", fp32_backbone)
    with pytest.raises(DopError, match=r"label 2: the label is \d+ tokens too long"):
        Classifier(["dog", "very " * 80], fp32_backbone)
    with pytest.raises(DopError, match="already loaded"):
        Classifier(LABELS, fp32_backbone, device="cpu")
    with pytest.raises(DopError, match=r"call classifier\.adapt"):
        Classifier(LABELS, fp32_backbone, adapt=True)
    with pytest.raises(DopError, match="use classify for one"):
        classifier.classify_many("a.png")


def test_25000_labels_get_normalized_scores(fp32_backbone):
    labels = [f"{number:x}" for number in range(25_000)]
    prediction = Classifier(labels, fp32_backbone, anchor="photo", early_exit=False, top_k=25_000).classify(IMAGE)
    assert sum(score for _, score in prediction.top) == pytest.approx(1, abs=1e-3)
    assert {label for label, _ in prediction.top} == set(labels)
