"""`dop-rt export --labels`: one file that gives the results of `--method ensemble`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import openvino as ov
import pytest

from dop_rt import Classifier
from dop_rt.config import DEFAULT_BACKBONE, ModelSpec
from dop_rt.standalone import export
from tests.helpers import LABELS, ROOT, assert_cli_error, get_scores, make_test_image, parse_rows


@pytest.fixture
def export_file(run_cli, cli_options, tmp_path):
    """A function that exports the tiny CLIP in fp32, unless its arguments override that, and returns the path."""

    def export_file(*arguments):
        result = run_cli("export", *cli_options, "--out", tmp_path / "classifier.onnx", *arguments)
        assert result.exit_code == 0, result.output
        assert "MB" in result.stderr
        return tmp_path / "classifier.onnx"

    return export_file


def make_images(classifier, seeds):
    return np.stack([make_test_image(seed, (classifier.backbone.preprocess.size,) * 2) for seed in seeds])


def assert_file_matches_classifier(path, classifier, images, tolerance=1e-3):
    expected_scores = [get_scores(prediction, classifier.labels) for prediction in classifier.classify_many(images)]
    session = ort.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == classifier.labels
    openvino_model = ov.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for count in (1, len(images)):
        inputs = {"images": images[:count]}
        for scores, embeddings in (session.run(["scores", "embeddings"], inputs), openvino_model(inputs).to_tuple()):
            np.testing.assert_allclose(scores, expected_scores[:count], atol=tolerance)
            np.testing.assert_allclose(embeddings, classifier.embed(images[:count]), atol=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.03)])
def test_file_matches_ensemble_in_both_engines(export_file, fp32_backbone, precision, tolerance):
    path = export_file("--engine=auto", "--precision", precision)
    classifier = Classifier(LABELS, fp32_backbone, method="ensemble")
    assert_file_matches_classifier(path, classifier, make_images(classifier, range(5)), tolerance)
    assert list(path.parent.iterdir()) == [path]


def test_export_does_not_change_default_backbone(run_cli, clip_checkpoint, empty_cache, tmp_path):
    options = ["--backbone", clip_checkpoint, "--engine=torch", "--precision=fp32", "--label=a", "--label=b"]
    assert run_cli("export", *options, "--out", tmp_path / "c.onnx").exit_code == 0
    assert ModelSpec.parse(None).name == DEFAULT_BACKBONE


def test_int8_file_matches_int8_runtime(export_file, clip_bundle):
    path = export_file("--engine=onnxruntime", "--precision=int8")
    classifier = Classifier(LABELS, bundle=clip_bundle, method="ensemble", engine="onnxruntime", precision="int8")
    images = make_images(classifier, range(5))
    (scores,) = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, list(map(get_scores, classifier.classify_many(images))), atol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_export_works_after_cache_is_hard_linked(run_cli, clip_bundle, empty_cache, tmp_path, precision):
    bundle_copy = shutil.copytree(clip_bundle, tmp_path / "bundle")
    for snapshot in ("first", "second"):
        shutil.copytree(bundle_copy, tmp_path / snapshot, copy_function=os.link)
        options = ["--bundle", bundle_copy, "--engine=torch", "--precision", precision, "--label=a", "--label=b"]
        result = run_cli("export", *options, "--out", tmp_path / "c.onnx")
        assert result.exit_code == 0, result.output
        shutil.copytree(empty_cache / "derived", tmp_path / snapshot / "derived", copy_function=os.link)


@pytest.mark.parametrize("multi_label", [False, True])
def test_file_carries_examples_and_adaptation(export_file, fp32_backbone, tmp_path, multi_label):
    size = (fp32_backbone.preprocess.size,) * 2
    examples_directory, unlabelled_directory = tmp_path / "examples", tmp_path / "unlabelled"
    for seed in range(130):
        directory = examples_directory / LABELS[seed % 3] if seed < 6 else unlabelled_directory
        directory.mkdir(parents=True, exist_ok=True)
        make_test_image(seed, size).save(directory / f"{seed}.png")
    arguments = ["--multi-label"] if multi_label else ["--adapt", unlabelled_directory]
    path = export_file("--examples", examples_directory, *arguments)
    classifier = Classifier(
        LABELS, fp32_backbone, method="ensemble", examples=examples_directory, multi_label=multi_label
    )
    if not multi_label:
        classifier = classifier.adapt(unlabelled_directory)
        assert len(classifier.adaptation.adapter.steps) >= 3
    assert_file_matches_classifier(path, classifier, make_images(classifier, [0, 1, 10, 11, 200, 201]))


def test_example_script_labels_directory_as_classify_does(run_cli, siglip_bundle, image_directory, tmp_path):
    options = ["--bundle", siglip_bundle, "--engine=torch", "--precision=fp32", "--label=dog", "--label=not a dog"]
    assert run_cli("export", *options, "--out", tmp_path / "c.onnx").exit_code == 0
    command = [sys.executable, ROOT / "examples" / "run_onnx.py", tmp_path / "c.onnx", image_directory]
    rows = parse_rows(subprocess.check_output(command, text=True))
    expected = parse_rows(run_cli("classify", image_directory, *options, "--method=ensemble", "--format=jsonl").stdout)
    assert [row["labels"] for row in rows] == [
        pytest.approx({row["label"]: row["score"]}, abs=2e-3) for row in expected
    ]


def test_example_script_applies_each_label_threshold(export_file, image_directory):
    path = export_file("--multi-label", "--min-score=1", f"--min-score={LABELS[1]}=0")
    command = [sys.executable, ROOT / "examples" / "run_onnx.py", path, image_directory]
    rows = parse_rows(subprocess.check_output(command, text=True))
    assert [list(row["labels"]) for row in rows] == [[LABELS[1]]] * 12


def test_failed_check_keeps_existing_file(run_cli, cli_options, tmp_path, monkeypatch):
    run_file = export._run_onnx_file
    monkeypatch.setattr(export, "_run_onnx_file", lambda *arguments: [-array for array in run_file(*arguments)])
    path = tmp_path / "classifier.onnx"
    path.write_text("previous")
    assert_cli_error(run_cli("export", *cli_options, "--out", path), 1, "fails its check")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_invalid_options_are_rejected(run_cli, cli_options, clip_bundle, tmp_path):
    path = tmp_path / "classifier.onnx"
    for arguments, expected_message in [
        (cli_options, "--out FILE.onnx"),
        ([*cli_options, "--out", tmp_path / "classifier.plan"], "--engine tensorrt"),
        ([*cli_options, "--out", tmp_path / "absent" / "c.onnx"], "existing directory"),
        ([*cli_options, "--out", clip_bundle / "image.fp32.onnx"], "a file of the bundle"),
        ([*cli_options, "--out", path, "--precision=bf16"], "fp32, fp16 or int8"),
        (["--out", path], "no labels"),
        (["--multi-label"], "--multi-label applies only"),
    ]:
        assert_cli_error(run_cli("export", *arguments), 2, expected_message)
    assert not path.exists()
