"""The pipeline's GPU code path, emulated on a CPU, against its CPU code path."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch

from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.data import pinned_memory
from dop_rt.data.request import RequestStatus
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.model_runner import choose_batch_size
from dop_rt.runtime.refiner import Refiner
from dop_rt.utils.kv_store import KeyValueStore
from dop_rt.utils.transfer import AsyncHostCopy
from tests.gpu.fake_cuda import FAKE_KERNELS
from tests.helpers import LABELS, get_scores, make_test_image

IMAGES = [make_test_image(seed) for seed in range(22)] + [make_test_image(22, (300, 40)), b"junk"]


def load_asynchronous(backbone, eager=True, batch_size=4):
    """Return the same model, set up to render with a kernel and to overlap batches as on a GPU."""
    copy = Backbone(backbone.spec, RuntimeConfig("torch", "cpu", "fp32", batch_size, eager=eager))
    copy.runner.ops, copy.runner.is_asynchronous = FAKE_KERNELS, True
    return copy


def load_synchronous(backbone):
    copy = load_asynchronous(backbone)
    copy.runner.is_asynchronous = False
    return copy


def assert_same_predictions(actual_predictions, expected_predictions):
    exact_fields = ("path", "label", "labels", "error", "views", "style", "backbone")
    for actual, expected in zip(actual_predictions, expected_predictions, strict=True):
        assert [getattr(actual, name) for name in exact_fields] == [getattr(expected, name) for name in exact_fields]
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=2e-3)
        assert actual.cosine == pytest.approx(expected.cosine, abs=2e-3)


def compute_median_margin(backbone):
    predictions = Classifier(LABELS, backbone, exit_margin=0).classify_many(IMAGES[:22])
    sorted_logits = np.log(np.sort(list(map(get_scores, predictions))))
    return float(np.median(sorted_logits[:, -1] - sorted_logits[:, -2]))


@pytest.fixture
def examples(image_directory):
    return {str(path): LABELS[index % 2] for index, path in enumerate(sorted(image_directory.iterdir())[:4])}


def test_low_margin_images_are_pooled_across_batches(backbone_and_reference, monkeypatch):
    backbone, _ = backbone_and_reference
    margin = compute_median_margin(backbone)
    expected = list(Classifier(LABELS, load_synchronous(backbone), exit_margin=margin).classify_many(IMAGES))
    pool_sizes, refine_logits = [], Refiner.refine_logits

    def record_pool(refiner, requests, state):
        assert {request.status for request in requests} == {RequestStatus.PENDING}
        pool_sizes.append(len(requests))
        return refine_logits(refiner, requests, state)

    monkeypatch.setattr(Refiner, "refine_logits", record_pool)
    actual = Classifier(LABELS, load_asynchronous(backbone), exit_margin=margin).classify_many(IMAGES)
    assert_same_predictions(actual, expected)
    assert sum(pool_sizes) == sum(prediction.views > 1 for prediction in expected) > 8
    assert len(pool_sizes) == 2


def test_request_status_follows_the_pipeline(fp32_backbone, image_directory, empty_cache):
    classifier = Classifier(LABELS, fp32_backbone, early_exit=False)
    loader, paths = classifier.pipeline.embedder.loader, [image_directory / name for name in ("00.png", "01.png", "x")]
    classifier.classify(paths[0])
    requests = list(map(loader.create_request, paths))
    assert [request.status.name for request in requests] == ["NEW"] * 3
    batch = loader.load_batch(requests)
    assert [request.status.name for request in requests] == ["CACHED", "DECODED", "FAILED"]
    list(classifier.pipeline.run([batch]))
    assert [request.status.name for request in requests] == ["FINISHED", "FINISHED", "FAILED"]
    assert not any(request.image for request in requests)


@pytest.mark.parametrize(
    "options",
    [{"multi_label": True, "top_k": 1, "min_score": 1e-4}, {"min_score": 1}, {"early_exit": False}, {"escalate": True}],
)
def test_overlap_and_store_do_not_change_predictions(
    fp32_backbone, siglip_bundle, image_directory, examples, empty_cache, options
):
    options = options | {"examples": examples} | ({"escalate": siglip_bundle} if "escalate" in options else {})
    paths = [*sorted(image_directory.iterdir()), "absent.png"]
    expected = list(Classifier(LABELS, load_synchronous(fp32_backbone), store=False, **options).classify_many(paths))
    classifier = Classifier(LABELS, load_asynchronous(fp32_backbone), **options)
    assert_same_predictions(classifier.classify_batch(paths[5:6]), expected[5:6])
    for _ in range(2):
        assert_same_predictions(classifier.classify_many(paths), expected)
    assert classifier.pipeline.embedder.cache_hit_count >= 12


def test_background_writes_are_stored_when_run_ends(fp32_backbone, image_directory, empty_cache, monkeypatch):
    monkeypatch.setattr("dop_rt.runtime.image_embedder._MIN_BACKGROUND_WRITE_SIZE", 1)
    put, writer_threads = KeyValueStore.put, set()

    def put_slowly(store, entries):
        writer_threads.add(threading.current_thread().name)
        time.sleep(0.05)
        put(store, entries)

    classifier = Classifier(LABELS, load_asynchronous(fp32_backbone), method="ensemble")
    monkeypatch.setattr(KeyValueStore, "put", put_slowly)
    list(classifier.classify_many(image_directory))
    assert writer_threads == {"dop-rt-store_0"}
    classifier.classify_batch(sorted(image_directory.iterdir()))
    assert classifier.pipeline.embedder.cache_hit_count == 12


def test_next_batch_is_enqueued_before_current_is_read(fp32_backbone, encoded_view_counts, monkeypatch):
    seeds, enqueued_counts, read = itertools.count(), [], AsyncHostCopy.read

    def record_read(host_copy):
        enqueued_counts.append(len(encoded_view_counts))
        return read(host_copy)

    monkeypatch.setattr(AsyncHostCopy, "read", record_read)
    classifier = Classifier(LABELS, load_asynchronous(fp32_backbone), exit_margin=0)
    predictions = classifier.classify_many(make_test_image(seed) for seed in seeds)
    assert len(list(itertools.islice(predictions, 8))) == 8
    assert enqueued_counts == [2, 3]
    assert next(seeds) == 20  # two batches yielded, one in flight and two being loaded


def test_images_before_an_input_error_are_classified(fp32_backbone):
    def iter_then_fail():
        yield from IMAGES[:10]
        raise ConnectionError

    classifier, predictions = Classifier(LABELS, load_asynchronous(fp32_backbone), exit_margin=1e9), []
    with pytest.raises(ConnectionError):
        predictions.extend(classifier.classify_many(iter_then_fail()))
    assert [prediction.error for prediction in predictions] == [None] * 10


def test_reused_buffer_and_full_pinned_blocks_keep_pixels(fp32_backbone, monkeypatch):
    def iter_frames(buffer):
        for image in IMAGES[:9]:
            buffer[:] = image
            yield buffer

    monkeypatch.setattr(pinned_memory, "_BLOCK_BYTES", 50_000)
    actual = Classifier(LABELS, load_asynchronous(fp32_backbone)).embed(iter_frames(np.zeros((70, 90, 3), np.uint8)))
    np.testing.assert_allclose(actual, Classifier(LABELS, fp32_backbone).embed(IMAGES[:9]), atol=2e-3)


def test_views_are_encoded_together_without_early_exit(fp32_backbone, encoded_view_counts):
    expected = Classifier(LABELS, load_synchronous(fp32_backbone), early_exit=False).classify_batch(IMAGES[-3:])
    encoded_view_counts.clear()
    classifier = Classifier(LABELS, load_asynchronous(fp32_backbone, batch_size=16), early_exit=False)
    assert_same_predictions(classifier.classify_batch(IMAGES[-3:]), expected)
    assert encoded_view_counts == [8]


@pytest.mark.parametrize("multi_label", [False, True])
def test_single_image_runs_as_one_graph(backbone_and_reference, examples, fake_cuda, encoded_view_counts, multi_label):
    backbone, _ = backbone_and_reference
    options = {"examples": examples, "exit_margin": 0, "multi_label": multi_label}
    images = [make_test_image(seed, (40 + seed, 60)) for seed in range(30, 35)]
    expected = Classifier(LABELS, load_synchronous(backbone), **options).classify_batch(images)
    classifier = Classifier(LABELS, load_asynchronous(backbone, eager=False), **options)
    classifier.warm_up()
    capture_count, replay_count = fake_cuda.captures, fake_cuda.replays
    encoded_view_counts.clear()
    assert_same_predictions(map(classifier.classify, images), expected)
    assert (fake_cuda.captures - capture_count, fake_cuda.replays - replay_count) == (0, 5)
    assert encoded_view_counts == []


def test_no_graph_is_captured_after_warm_up(backbone_and_reference, fake_cuda):
    classifier = Classifier(LABELS[:2], load_asynchronous(backbone_and_reference[0], eager=False), exit_margin=1e9)
    classifier.warm_up()
    capture_count = fake_cuda.captures
    assert {prediction.views for count in (1, 3) for prediction in classifier.classify_batch(IMAGES[:count])} == {4}
    assert fake_cuda.captures == capture_count


@pytest.mark.parametrize(
    ("free_bytes", "view_size", "expected"), [(78e9, 224, 256), (5.3e9, 224, 128), (5.3e9, 512, 32), (0, 224, 8)]
)
def test_batch_size_follows_free_memory(monkeypatch, free_bytes, view_size, expected):
    monkeypatch.setattr("dop_rt.runtime.model_runner.get_free_memory", lambda _: free_bytes)
    assert choose_batch_size(torch.device("cuda"), view_size) == expected
