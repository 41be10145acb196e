"""Opening bundles, detecting corruption, and rebuilding derived artifacts."""

import shutil
from pathlib import Path

import pytest

from dop_rt import Classifier, DopError
from tests.helpers import LABELS, make_test_image


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_moved_bundle_classifies_new_labels_without_checkpoint(bundle_copy, monkeypatch):
    monkeypatch.delattr("dop_rt.bundle.writer.load_checkpoint")
    classifier = Classifier(["kettle", "teapot"], bundle=bundle_copy, early_exit=False)
    assert classifier.classify(make_test_image(0)).views > 1


@pytest.mark.parametrize(
    ("file_name", "corrupt_file", "expected_cause"),
    [
        ("manifest.json", Path.unlink, "is missing"),
        ("manifest.json", lambda path: path.write_text("{"), "not valid"),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace("bicubic", "bilinear")), "not valid"),
        ("text.safetensors", Path.unlink, "is missing"),
        ("image.fp32.onnx", lambda path: path.write_bytes(b"x"), "wrong size"),
        ("image.safetensors", flip_last_bit, "wrong checksum"),
    ],
)
def test_corrupt_bundle_error_includes_export_command(bundle_copy, file_name, corrupt_file, expected_cause):
    corrupt_file(bundle_copy / file_name)
    with pytest.raises(DopError, match=f"{expected_cause}.*dop-rt export .*--out {bundle_copy}"):
        Classifier(LABELS, bundle=bundle_copy, method="clip").classify(make_test_image(0))


def test_bundle_of_different_backbone_is_rejected(clip_bundle):
    with pytest.raises(DopError, match="not rn50"):
        Classifier(LABELS, "rn50", bundle=clip_bundle)


def test_running_classifier_rebuilds_deleted_cache(clip_checkpoint, fp32_backbone, empty_cache):
    classifier = Classifier(LABELS, clip_checkpoint, engine="torch", precision="fp32", device="cpu", early_exit=False)
    shutil.rmtree(empty_cache)
    expected = Classifier(LABELS, fp32_backbone, early_exit=False).classify(make_test_image(0))
    assert classifier.classify(make_test_image(0)).score == pytest.approx(expected.score, abs=0.01)


def test_corrupt_derived_artifact_is_rebuilt(fp32_backbone, empty_cache):
    def get_artifact_path():
        return fp32_backbone.artifacts.get_file("extra.bin", lambda path: path.write_bytes(b"intact"))

    def corrupt_checksums(path):
        path.with_name("checksums.json").write_text("[")

    for corrupt_file in (flip_last_bit, Path.unlink, corrupt_checksums):
        corrupt_file(get_artifact_path())
        assert get_artifact_path().read_bytes() == b"intact"
