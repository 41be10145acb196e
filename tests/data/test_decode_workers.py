"""Decode workers against decoding in the calling process."""

import gc
import hashlib
import os
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.data import decode_workers
from dop_rt.data.decoding import decode_image
from dop_rt.data.pinned_memory import PinnedMemoryPool
from dop_rt.data.request import ImageRequest
from dop_rt.runtime.backbone import Backbone
from tests.gpu.fake_cuda import FAKE_KERNELS
from tests.helpers import LABELS, make_test_image

pytestmark = pytest.mark.skipif(os.name != "posix", reason="only threads decode on this platform")
VIEW_SIZE = 56


@pytest.fixture
def paths(tmp_path):
    image_paths = [str(tmp_path / f"{seed}.{('jpg', 'png', 'webp')[seed % 3]}") for seed in range(70)]
    for seed, path in enumerate(image_paths):
        make_test_image(seed, (40 + 5 * seed, 90 - seed)).save(path)
    return image_paths


def make_pool():
    return decode_workers.DecodeWorkerPool(2, VIEW_SIZE, PinnedMemoryPool(torch.device("cpu")))


def make_requests(paths):
    return [ImageRequest.from_input(path, VIEW_SIZE) for path in paths]


def list_workers():
    children = (child for child in psutil.process_iter(["ppid", "cmdline"]) if child.info["ppid"] == os.getpid())
    return {child for child in children if decode_workers.__name__ in (child.info["cmdline"] or ())}


def assert_hashes_and_decodes(pool, paths):
    requests = make_requests(paths)
    pool.hash_sources(requests)
    pool.decode_sources(requests)
    for request in requests:
        assert request.sha256 == hashlib.sha256(Path(request.path).read_bytes()).digest()
        np.testing.assert_array_equal(request.image.pixels, decode_image(request.path, VIEW_SIZE).pixels)


def test_workers_match_local_decoding_and_exit_with_pool(paths, tmp_path, monkeypatch):
    initial_workers, pool = list_workers(), make_pool()
    pool.decode_sources(make_requests(paths[:10]))
    assert list_workers() <= initial_workers
    assert_hashes_and_decodes(pool, paths)
    monkeypatch.chdir(tmp_path)
    assert_hashes_and_decodes(pool, list(map(os.path.basename, paths)))
    assert len(list_workers() - initial_workers) == 2
    del pool
    gc.collect()
    assert list_workers() <= initial_workers


def test_workers_ignore_working_directory_modules_and_socket_timeout(paths, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    socket.setdefaulttimeout(1e-3)
    try:
        assert_hashes_and_decodes(make_pool(), paths)
    finally:
        socket.setdefaulttimeout(None)


def test_workers_skip_large_and_invalid_files(paths, tmp_path):
    Image.new("L", (2100, 2100)).save(tmp_path / "large.png")
    (tmp_path / "invalid.png").write_text("junk")
    requests = make_requests([*(tmp_path / name for name in ("large.png", "invalid.png", "absent.png")), *paths])
    make_pool().decode_sources(requests)
    assert [(request.image, request.error) for request in requests[:3]] == [(None, None)] * 3
    assert all(request.image for request in requests[3:])


def test_file_modified_after_hashing_loses_its_hash(paths):
    pool, requests = make_pool(), make_requests(paths)
    pool.hash_sources(requests)
    make_test_image(99).save(paths[1])
    pool.decode_sources(requests)
    assert [index for index, request in enumerate(requests) if not request.sha256] == [1]


def test_predictions_are_unchanged_by_workers_and_by_their_death(fp32_backbone, paths, monkeypatch, caplog):
    backbone = Backbone(fp32_backbone.spec, RuntimeConfig("torch", "cpu", "fp32", 128, threads=2))
    backbone.runner.ops = FAKE_KERNELS
    initial_workers, locally_decoded = list_workers(), []
    classifier, inputs = Classifier(LABELS, backbone, method="clip", store=False), [*paths, "absent.png"]
    expected = [row for path in inputs for row in classifier.classify_batch([path])]

    def record_decode(source, view_size):
        locally_decoded.append(source.key)
        return decode_image(source, view_size)

    monkeypatch.setattr("dop_rt.data.request.decode_image", record_decode)
    for expected_locally_decoded in (inputs[-1:], inputs):
        locally_decoded.clear()
        actual = list(classifier.classify_many(inputs))
        assert [(row.path, row.error) for row in actual] == [(row.path, row.error) for row in expected]
        assert [row.cosine for row in actual] == pytest.approx([row.cosine for row in expected], abs=1e-5)
        assert set(locally_decoded) == set(expected_locally_decoded)
        for worker in list_workers() - initial_workers:
            worker.kill()
    assert caplog.text.count("a decode worker failed") == 1
    assert list_workers() <= initial_workers
