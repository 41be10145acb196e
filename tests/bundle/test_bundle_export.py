"""The content of an exported bundle, and the atomicity of an export."""

import json
from pathlib import Path

import pytest

from dop_export.parity import MIN_COSINE
from dop_rt import Classifier, DopError
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.config import RuntimeConfig
from dop_rt.runtime.bundle_export import export_bundle
from dop_rt.utils.files import write_directory_atomically
from tests.helpers import LABELS, ROOT, make_test_image


def test_manifest_lists_files_and_parity_results(clip_bundle):
    manifest = json.loads((clip_bundle / "manifest.json").read_text())
    paths = list(clip_bundle.iterdir())
    assert (manifest["format"], manifest["preprocess"]["size"]) == (2, 56)
    assert manifest["files"].keys() == {path.name for path in paths} - {"manifest.json"}
    assert {path.suffix for path in paths} - {".data"} == {".json", ".safetensors", ".onnx"}

    results = manifest["parity"]
    has_int8_result = any(result["precision"] == "int8" for result in results)
    assert ("image.int8.onnx.data" in manifest["files"]) == has_int8_result
    expected = {(encoder, engine) for encoder in ("image", "text") for engine in ("openvino", "onnxruntime", "torch")}
    assert {(result["encoder"], result["engine"]) for result in results} >= expected
    assert all(result["cosine"] >= MIN_COSINE[result["precision"]] for result in results)


def test_bundle_does_not_contain_source_paths(clip_bundle):
    assert not any(str(ROOT).encode() in path.read_bytes() for path in clip_bundle.iterdir())


def test_fp32_graphs_share_safetensors_weights(clip_bundle):
    assert not list(clip_bundle.glob("*.fp32.onnx.data"))
    assert b"image.safetensors" in (clip_bundle / "image.fp32.onnx").read_bytes()


def test_interrupted_export_leaves_output_directory_unchanged(clip_checkpoint, bundle_copy, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(EncoderArtifacts, "get_onnx_path", raise_interrupt)
    original_manifest = (bundle_copy / "manifest.json").read_bytes()
    for output_directory in (bundle_copy, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            export_bundle(clip_checkpoint, RuntimeConfig(), output_directory)
    assert list(tmp_path.iterdir()) == [bundle_copy]
    assert (bundle_copy / "manifest.json").read_bytes() == original_manifest


def test_export_fails_on_parity_error(clip_checkpoint, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(EncoderArtifacts, "get_onnx_path", lambda *_: None)
    monkeypatch.setattr("dop_rt.engines.torch_engine.load", lambda *_: lambda pixels: pixels[:, 0, 0, :32])
    with pytest.raises(DopError, match="image encoder is wrong with torch in fp32"):
        export_bundle(clip_checkpoint, RuntimeConfig("torch", "cpu", "fp32"), tmp_path / "new")
    assert list(tmp_path.iterdir()) == [empty_cache]


def test_export_rejects_directory_with_unrelated_files(clip_checkpoint, bundle_copy):
    (bundle_copy / "notes.txt").write_text("user data")
    with pytest.raises(DopError, match=r"notes\.txt, which an export would delete"):
        export_bundle(clip_checkpoint, RuntimeConfig(), bundle_copy)


@pytest.mark.parametrize("runs_cleanup", [True, False], ids=["interrupt", "kill"])
def test_termination_between_renames_preserves_previous_bundle(bundle_copy, monkeypatch, runs_cleanup):
    original_rename = Path.rename

    def interrupt_final_rename(path, target):
        if path.name.endswith("partial"):
            if not runs_cleanup:
                patch.setattr("dop_rt.utils.files.recover_directory", lambda _: None)
            raise KeyboardInterrupt
        return original_rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt_final_rename)
        with pytest.raises(KeyboardInterrupt), write_directory_atomically(bundle_copy):
            pass
    assert bundle_copy.exists() == runs_cleanup
    assert Classifier(LABELS, bundle=bundle_copy, method="clip").classify(make_test_image(0)).label in LABELS
