"""Bundles whose files are links, as in the hub's cache and in DVC."""

import os

import onnx
import pytest

from dop_rt import Classifier
from dop_rt.bundle.bundle import Bundle
from tests.helpers import LABELS, make_test_image


def replace_files_with_links(directory, make_link):
    for index, path in enumerate(list(directory.iterdir())):
        blob_path = directory.parent / "blobs" / str(index) / "blob"
        blob_path.parent.mkdir(parents=True)
        make_link(path.rename(blob_path), path)


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_symlinked_bundle_gives_same_prediction(clip_bundle, bundle_copy, engine, precision):
    replace_files_with_links(bundle_copy, os.symlink)
    options = {"engine": engine, "precision": precision, "method": "clip"}
    linked, original = (Classifier(LABELS, bundle=path, **options) for path in (bundle_copy, clip_bundle))
    assert linked.key == original.key
    assert linked.classify(make_test_image(0)).top == original.classify(make_test_image(0)).top


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_linked_graph_is_copied_once_and_repaired(bundle_copy, empty_cache, make_link):
    assert Bundle.open(bundle_copy).get_file("image.fp32.onnx").parent == bundle_copy
    replace_files_with_links(bundle_copy, make_link)
    bundle = Bundle.open(bundle_copy)
    assert bundle.get_file("image.safetensors").parent == bundle_copy
    graph_path = bundle.get_file("image.fp32.onnx")
    graph_inode = graph_path.stat().st_ino
    graph_path.with_name("image.safetensors").write_bytes(b"corrupt")
    onnx.load(bundle.get_file("image.fp32.onnx"))
    assert graph_path.stat().st_ino == graph_inode


def test_unwritable_cache_leaves_linked_graph_in_place(bundle_copy, empty_cache, caplog):
    replace_files_with_links(bundle_copy, os.link)
    empty_cache.write_text("not a directory")
    assert Bundle.open(bundle_copy).get_file("image.fp32.onnx").parent == bundle_copy
    assert "set DOP_RT_CACHE" in caplog.text
