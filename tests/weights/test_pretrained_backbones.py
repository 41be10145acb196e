"""Tests that download and export the four named backbones."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from benchmarks.baselines import ZeroShot
from benchmarks.reference_clip import ReferenceClip, load_tokenizer
from benchmarks.reference_dop import ReferenceDop
from dop_export.parity import MIN_COSINE, compute_min_cosine
from dop_export.tensorrt_plan import build_plan
from dop_rt import Classifier, read_labels
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.config import BACKBONES, PRESETS, ModelSpec, RuntimeConfig
from dop_rt.data.crops import compute_view_crops
from dop_rt.data.decoding import decode_image
from dop_rt.data.preprocess import Tile, render_tiles
from dop_rt.method.prompts import STYLE_PROMPT, PromptBuilder
from dop_rt.runtime.backbone import Backbone
from tests.data.image_formats import make_format_variants
from tests.helpers import ROOT, SHARED, get_scores, make_test_image, needs_shared, parse_rows

pytestmark = pytest.mark.weights
EXAMPLE_PATHS = sorted((ROOT / "examples" / "images").iterdir())
BICYCLE_PATH = ROOT / "examples" / "images" / "bicycle-icon.png"
CAT_PATH = ROOT / "examples" / "images" / "cat-cartoon.png"
SAILBOAT_PATH = ROOT / "examples" / "images" / "sailboat-painting.jpg"
LABEL_NAMES = [label.name for label in read_labels(ROOT / "examples" / "labels.txt")]
FP32_RUNTIME = RuntimeConfig("openvino", precision="fp32")


@pytest.fixture(scope="module", autouse=True)
def temporary_cache():
    """A cache that is deleted afterwards: the bundles take 10 GB, and pytest retains its temporary directories."""
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as cache_directory:
        monkeypatch.setenv("DOP_RT_CACHE", cache_directory)
        yield


@pytest.fixture(scope="module")
def default_classifier():
    return Classifier(LABEL_NAMES, device="cpu")


def load_reference_model(backbone_name):
    checkpoint = ModelSpec.parse(backbone_name)
    return ReferenceClip.load(checkpoint.architecture, checkpoint.weights, torch.device("cpu"))


def test_example_images_get_labels_from_their_file_names(default_classifier):
    actual = [prediction.label for prediction in default_classifier.classify_many(EXAMPLE_PATHS)]
    assert actual == [path.name.split("-")[0] for path in EXAMPLE_PATHS]


def test_format_variants_get_label_of_original(default_classifier):
    variants = make_format_variants(Image.open(CAT_PATH).convert("RGB"))
    predictions = default_classifier.classify_many(data for data, _ in variants.values())
    labels = {name: prediction.label for name, prediction in zip(variants, predictions, strict=True)}
    assert {name: label for name, label in labels.items() if label != "cat"} == {}


def test_default_scores_are_independent_of_batch(default_classifier):
    images = [make_test_image(seed) for seed in range(6)]
    classifier = Classifier(LABEL_NAMES, default_classifier.backbone, exit_margin=4)
    batched_predictions = list(classifier.classify_many(images))
    assert any(prediction.views == 4 for prediction in batched_predictions)
    for image, expected in zip(images, batched_predictions, strict=True):
        assert classifier.classify(image).score == pytest.approx(expected.score, abs=0.02)


@pytest.mark.usefixtures("default_classifier")
def test_int8_embeddings_match_open_clip_at_any_batch_size():
    images = [Image.fromarray(decode_image(path, 224).pixels) for path in [*EXAMPLE_PATHS, *EXAMPLE_PATHS[:2]]]
    reference_model = load_reference_model(None)
    classifier = Classifier(LABEL_NAMES, Backbone.load(None, None, RuntimeConfig(precision="int8")))
    batched = classifier.embed(images)  # The last image is padded to a batch of two.
    expected = reference_model.encode_image(torch.stack([reference_model.preprocess(image) for image in images]))
    assert compute_min_cosine(torch.from_numpy(batched), expected) > MIN_COSINE["int8"]
    np.testing.assert_allclose(np.concatenate([classifier.embed([image]) for image in images]), batched, atol=0.02)
    # The single-image model is now compiled, so the last three images run at batch size 1.
    np.testing.assert_allclose(classifier.embed(images), batched, atol=0.02)


def test_default_bundle_has_no_duplicate_weights(default_classifier):
    assert default_classifier.backbone.name == "siglip2_b16"
    paths = list(default_classifier.backbone.artifacts.bundle.directory.iterdir())
    assert sum(path.stat().st_size for path in paths) < 1.7e9
    assert {path.name.partition(".")[0] for path in paths} == {"image", "text", "probes", "tokenizer", "manifest"}


def test_siglip_tokenizer_matches_open_clip_across_scripts(default_classifier):
    words = ("Dog", "Straßenbahn", "собака", "犬", "كلب", "कुत्ता", "R&amp;D_lab", "🐕")
    prompts = [f"a photo of a {word}." for word in words]
    token_ids = [default_classifier.backbone.artifacts.tokenizer(prompt) for prompt in prompts]
    padded_token_ids = [[*ids, *[0] * (64 - len(ids))] for ids in token_ids]
    assert padded_token_ids == load_tokenizer("ViT-B-16-SigLIP2")(prompts).tolist()
    assert Classifier(["猫", "家", "木"], default_classifier.backbone).classify(CAT_PATH).label == "猫"


@pytest.mark.usefixtures("default_classifier")
@pytest.mark.parametrize("backbone_name", BACKBONES)
def test_clip_method_matches_open_clip_and_priors_match_backbone(backbone_name):
    reference_model = load_reference_model(backbone_name)
    images = [Image.open(SAILBOAT_PATH), make_test_image(0, (301, 233))]
    zero_shot = ZeroShot(reference_model, LABEL_NAMES)
    expected = [zero_shot(reference_model.encode_image(reference_model.preprocess(image)[None])) for image in images]
    classifier = Classifier(LABEL_NAMES, Backbone.load(backbone_name, None, FP32_RUNTIME), method="clip", top_k=7)
    actual = [get_scores(prediction, LABEL_NAMES) for prediction in classifier.classify_many(images)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)

    # Re-encoding the packaged style tokens reproduces the packaged features only on the backbone that learned them.
    text_encoders = classifier.pipeline.embedder.encoders.text
    styles = classifier.backbone.priors.styles
    prompt_builder = PromptBuilder(text_encoders.tokenizer)
    style_prompt = prompt_builder.pack([[prompt_builder.tokenize_prompt(STYLE_PROMPT, styled=True)]])
    style_features = text_encoders.inference(style_prompt, styles.tokens[:2])
    assert compute_min_cosine(style_features[:, 0], styles.features[:2]) > 0.99


@pytest.mark.parametrize("backbone_name", ["siglip2_b16", "vit_b16"])
def test_object_at_end_of_elongated_image_is_classified(backbone_name, default_classifier):
    if backbone_name == "siglip2_b16":
        classifier = default_classifier
    else:
        classifier = Classifier(LABEL_NAMES, backbone_name, device="cpu", precision="fp32")
    bicycle = Image.open(BICYCLE_PATH).convert("RGBA").resize((300, 300))
    for size, position in [((300, 650), (0, 0)), ((2400, 300), (2100, 0)), ((300, 3000), (0, 2700))]:
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).text((20, size[1] // 2), "Posted on Monday", "grey")
        image.paste(bicycle, position, mask=bicycle)
        assert classifier.classify(image).label == "bicycle"


@pytest.mark.parametrize("backbone_name", ["siglip2_b16", "rn50"])  # in int8 and in fp32
def test_standalone_file_labels_example_images(run_cli, backbone_name, tmp_path):
    path, labels_path = tmp_path / "classifier.onnx", ROOT / "examples" / "labels.txt"
    result = run_cli("export", "--backbone", backbone_name, "--labels", labels_path, "--out", path)
    assert result.exit_code == 0, result.output
    command = [sys.executable, ROOT / "examples" / "run_onnx.py", path, ROOT / "examples" / "images"]
    actual = [list(row["labels"]) for row in parse_rows(subprocess.check_output(command, text=True))]
    assert actual == [[image_path.name.split("-")[0]] for image_path in EXAMPLE_PATHS]
    assert backbone_name == "rn50" or path.stat().st_size < 120e6
    path.unlink()


def test_multi_label_returns_only_matching_labels(default_classifier):
    classifier = Classifier(["bicycle", "boat", "pizza"], default_classifier.backbone, multi_label=True)
    actual = [prediction.labels for prediction in classifier.classify_many(EXAMPLE_PATHS[:4])]
    assert actual == [("bicycle",), (), (), ("boat",)]


def test_paper_method_matches_reference_dop():
    """The tolerance is 0.01 because fp32 rounding flips the sign of a few of the gradient's smallest components."""
    label_names = LABEL_NAMES[:3]
    settings = replace(PRESETS["paper"], styles=2, tdl_epochs=2, views=8, rho=0.25)
    backbone = Backbone.load("vit_b16", None, FP32_RUNTIME)
    reference_model = load_reference_model("vit_b16")
    classifier = Classifier(label_names, backbone, method=settings)
    reference_dop = ReferenceDop(reference_model, label_names, classifier.style_words)
    reference_dop.learn_style_tokens(settings.tdl_epochs)
    assert compute_min_cosine(classifier.pipeline.head.label_embeddings.styles.tokens, reference_dop.tokens) > 0.999

    image = decode_image(make_test_image(0), 224)
    tiles = [Tile(image, crop) for (crop,) in compute_view_crops(image, backbone.preprocess, settings, range(8))]
    views = reference_model.encode_image(render_tiles(tiles, backbone.preprocess))
    expected = reference_dop.refine_token(views, settings.rho).scores
    np.testing.assert_allclose(get_scores(classifier.classify(make_test_image(0)), label_names), expected, atol=0.01)
    # The tolerance is tight enough to distinguish different hyperparameters.
    assert (expected - reference_dop.refine_token(views, step_count=1).scores).abs().max() > 0.01


@pytest.mark.parametrize("encoder", ["image", "text"])
@pytest.mark.parametrize("backbone_name", ["siglip2_b16", "vit_b16", "rn50"])  # vit_l14 is a larger vit_b16.
def test_fp16_onnx_graph_matches_probe_and_builds_tensorrt_plan(backbone_name, encoder, tmp_path, monkeypatch):
    import openvino

    artifacts = Backbone.load(backbone_name, None, FP32_RUNTIME).artifacts
    encoder_artifacts = EncoderArtifacts(artifacts, encoder)
    onnx_path = encoder_artifacts.get_onnx_path("fp16")
    probe = artifacts.load_probe(encoder).resize_batch(2)
    model = openvino.compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    features = model([probe.inputs[0].half().numpy(), *(tensor.numpy() for tensor in probe.inputs[1:])])[0]
    assert compute_min_cosine(torch.from_numpy(features), probe.features) >= MIN_COSINE["fp16"]

    tensorrt = pytest.importorskip("tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    from dop_rt.engines.tensorrt_engine import list_profiles

    del sys.modules["dop_rt.engines.tensorrt_engine"]
    plan_path = tmp_path / "plan"
    build_plan(tensorrt, onnx_path, list_profiles(encoder_artifacts), plan_path)
    assert plan_path.stat().st_size > onnx_path.with_suffix(".onnx.data").stat().st_size / 2
    plan_path.unlink()


@pytest.mark.usefixtures("default_classifier")
def test_fp16_inference_does_not_overflow():
    """ONNX Runtime keeps the graph's tensors in fp16. OpenVINO would upcast them, which would hide an overflow."""
    backbone = Backbone.load(None, None, RuntimeConfig("onnxruntime", "cpu", "fp16"))
    classifier = Classifier(LABEL_NAMES, backbone, method="clip")
    assert str(classifier.engine_selection) == "onnxruntime in fp16 on cpu"
    assert classifier.classify(BICYCLE_PATH).label == "bicycle"


@needs_shared
def test_edge_case_images_get_labels_from_their_paths(default_classifier):
    classifier = Classifier(["dog", "horse", "giraffe", "house"], default_classifier.backbone)
    predictions = classifier.classify_many(SHARED / "cases" / "images")
    assert [prediction.path for prediction in predictions if f"images/{prediction.label}" not in prediction.path] == []


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "label_names"),
    [
        ("[dgh]*", ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]),
        ("[pr]*", ["grass", "field", "industry", "river or lake", "forest", "residential_area", "parking_lot"]),
        ("w*", ["black_dog", "white_dog", "black_horse", "white_horse"]),
    ],
)
def test_decoding_cases_get_labels_from_their_file_names(default_classifier, pattern, label_names):
    pytest.importorskip("imagecodecs")
    paths = sorted((SHARED / "cases" / "decoding").glob(pattern))
    assert paths
    predictions = Classifier(label_names, default_classifier.backbone).classify_many(paths)
    assert [prediction.label for prediction in predictions] == [path.stem.partition("-")[0] for path in paths]


@needs_shared
@pytest.mark.usefixtures("default_classifier")
def test_dop_is_at_least_as_accurate_as_clip_on_pacs(run_cli):
    methods = json.loads(run_cli("eval", SHARED / "pacs", "--json", "--sample=200").stdout)["methods"]
    assert methods["dop"]["accuracy"] >= methods["clip"]["accuracy"] > 0.95


@needs_shared
def test_classify_accepts_all_third_party_format_samples(run_cli, cli_options):
    result = run_cli("classify", SHARED / "formats", *cli_options, "--format=jsonl")
    paths = [path for path in (SHARED / "formats").glob("*/*") if not path.name.startswith(("LICENSE", "CREDITS"))]
    assert result.exit_code == 0
    assert len(parse_rows(result.stdout)) == len(paths)
