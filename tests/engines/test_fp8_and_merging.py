"""fp8 and token merging, from the engine selection to the TensorRT plan. Nothing here runs on a GPU."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from benchmarks.synthetic_data import write_minimal_bundle
from dop_export.parity import compute_min_cosine
from dop_export.tensorrt_plan import build_plan
from dop_rt import Classifier, DopError
from dop_rt.bundle.artifact_cache import ArtifactCache, EncoderArtifacts
from dop_rt.bundle.bundle import Bundle
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.engines import parity_check
from dop_rt.engines.candidates import Candidate, list_candidates
from dop_rt.engines.parity_check import EngineSelector
from dop_rt.engines.selection import select_engines
from dop_rt.models import siglip
from dop_rt.models.clip import CLIP
from dop_rt.models.layers import Block
from dop_rt.models.token_merging import TokenMergingConfig
from dop_rt.runtime import bundle_export
from tests.engines.helpers import IMAGES, load_cpu_backbone
from tests.helpers import LABELS

CPU = torch.device("cpu")
TOKEN_MERGING = TokenMergingConfig(block_index=0, token_count=44)  # of 49


@pytest.fixture(scope="module")
def minimal_bundle(siglip_checkpoint, tmp_path_factory):
    return write_minimal_bundle(siglip_checkpoint, tmp_path_factory.mktemp("minimal"))


@pytest.fixture
def model(minimal_bundle, monkeypatch, empty_cache):
    """The tiny SigLIP's image encoder, with token merging enabled."""
    monkeypatch.setitem(siglip._TOKEN_MERGING_CONFIGS, ("vit_tiny_pooled", 256), TOKEN_MERGING)
    return EncoderArtifacts(ArtifactCache(Bundle.open(minimal_bundle)), "image")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes torch report one GPU of compute capability 8.9."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))


def select_with_cached_cosine(model, monkeypatch, runtime, exact=False, cosine=1.0):
    """Select engines as if every candidate with token merging had measured `cosine`, and every other one 1."""
    selector = EngineSelector(model.artifacts)
    (candidate, *_) = list_candidates(runtime)
    merging = Candidate(candidate.engine, candidate.target._replace(approximate=True))
    merging_key = selector.compute_encoder_key("image", merging)
    monkeypatch.setattr(parity_check, "read_cached_check", lambda key: cosine if key == merging_key else 1.0)
    return select_engines(selector, runtime, exact)


def test_gpu_merges_tokens_only_for_auto_and_fp8_unless_exact(model, monkeypatch, fake_gpu):
    expected_variants = {
        ("auto", False): ("fp16-merged", "fp16"),
        ("auto", True): ("fp16", "fp16"),
        ("fp8", False): ("fp8-merged", "fp16"),
        ("fp8", True): ("fp8", "fp16"),
        ("fp16", False): ("fp16", "fp16"),
        ("fp32", False): ("fp32", "fp32"),
    }
    selections = []
    for (precision, exact), expected in expected_variants.items():
        selection = select_with_cached_cosine(model, monkeypatch, RuntimeConfig("torch", precision=precision), exact)
        assert (selection.image.variant, selection.text.variant) == expected
        selections.append(selection)
    assert str(selections[0]) == "torch in fp16 on cuda:0 with token merging"
    assert len({selection.result_key for selection in selections}) == 5
    assert len({selection.image_key for selection in selections}) == 5


@pytest.mark.parametrize(("cosine", "expected_variant"), [(0.995, "fp16-merged"), (0.97, "fp16")])
def test_merging_has_own_tolerance_and_falls_back_to_fp16(model, monkeypatch, fake_gpu, cosine, expected_variant):
    selection = select_with_cached_cosine(model, monkeypatch, RuntimeConfig("torch"), cosine=cosine)
    assert selection.image.variant == expected_variant


def test_tokens_are_not_merged_on_cpu_or_without_merging_config(model, monkeypatch, fake_gpu):
    assert not select_with_cached_cosine(model, monkeypatch, RuntimeConfig("torch", "cpu")).image.target.approximate
    monkeypatch.setattr(siglip, "_TOKEN_MERGING_CONFIGS", {})
    assert select_with_cached_cosine(model, monkeypatch, RuntimeConfig("torch")).image.variant == "fp16"


def test_fp8_is_rejected_where_unsupported_and_never_automatic(clip_bundle, monkeypatch, fake_gpu):
    assert "fp8" not in {candidate.target.precision for candidate in list_candidates(RuntimeConfig())}
    assert (
        "tensorrt and torch only"
        in list_candidates(RuntimeConfig("onnxruntime", precision="fp8"))[0].unavailable_reason
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(DopError, match=r"capability 8\.9 or later, and cuda:0 has 8\.6"):
        Classifier(LABELS, bundle=clip_bundle, precision="fp8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DopError, match="fp8 needs a GPU"):
        Classifier(LABELS, bundle=clip_bundle, precision="fp8")
    monkeypatch.setattr("dop_rt.models.registry.CLIP", replace(CLIP, supports_int8=lambda _: False))
    with pytest.raises(DopError, match="fp8 supports plain ViTs only"):
        Classifier(LABELS, load_cpu_backbone(clip_bundle, engine="torch", precision="fp8"))


def test_minimal_bundle_runs_fp8_with_merging_without_onnx(model, minimal_bundle, monkeypatch, empty_cache):
    for module_name in ("onnx", "onnxscript", "onnxruntime", "dop_export.onnx_graph"):
        monkeypatch.setitem(sys.modules, module_name, None)
    fp8, fp32 = (
        Classifier(LABELS, load_cpu_backbone(minimal_bundle, engine="torch", precision=precision), method="ensemble")
        for precision in ("fp8", "fp32")
    )
    assert str(fp8.engine_selection) == "torch in fp8 on cpu with token merging"
    embeddings = fp8.embed(IMAGES)
    assert 0.98 < (embeddings * fp32.embed(IMAGES)).sum(-1).min() < 1 - 1e-5
    np.testing.assert_allclose(fp8.embed(IMAGES[2:3])[0], embeddings[2], atol=2e-3)
    assert [path.name for path in empty_cache.glob("derived/*/image.*")] == ["image.fp8.json"]


def test_exported_calibration_is_used_and_identifies_derived_files(clip_bundle, tmp_path, empty_cache):
    model = EncoderArtifacts(ArtifactCache(Bundle.open(clip_bundle)), "image")
    input_scales = json.loads((clip_bundle / "image.fp8.json").read_text())
    tower = model.build_tower(CPU, "fp8")
    assert tower.blocks[0].qkv_proj.input_scale == input_scales["blocks.0.qkv_proj"]
    assert not list(empty_cache.glob("derived/*"))

    (tmp_path / "image.fp8.json").write_text(json.dumps(input_scales | {"blocks.0.qkv_proj": 64.0}))
    manifest = replace(model.artifacts.bundle.manifest, files=dict(model.artifacts.bundle.manifest.files))
    del manifest.files["image.fp8.json"]
    recalibrated = EncoderArtifacts(ArtifactCache(Bundle(tmp_path, manifest), is_draft=True), "image")
    assert recalibrated.get_variant_id("fp8", False) != model.get_variant_id("fp8", False)


def test_export_may_replace_bundle_with_fp8_and_merged_files(clip_bundle, model, tmp_path):
    directory = shutil.copytree(clip_bundle, tmp_path / "bundle")
    for precision, suffix in (("fp8", "onnx.data"), ("fp8", "GPU.sm90.tensorrt-11.1.plan"), ("fp16", "onnx")):
        (directory / f"image.{model.get_variant_id(precision, True)}.{suffix}").touch()
    (directory / "notes.txt").touch()
    with pytest.raises(DopError, match=r"contains notes\.txt"):  # the first foreign name, in alphabetical order
        bundle_export.export_bundle(None, RuntimeConfig(device="cpu"), directory)


def test_implicit_export_for_gpu_runs_on_cpu_in_fp32(clip_checkpoint, monkeypatch, empty_cache, fake_gpu):
    monkeypatch.setattr(EncoderArtifacts, "get_onnx_path", lambda *_: None)
    monkeypatch.setattr(bundle_export, "load_priors", lambda *_: None)
    artifacts = bundle_export.open_artifacts(ModelSpec.parse(clip_checkpoint), RuntimeConfig(precision="fp8"))
    parity_results = artifacts.bundle.manifest.parity
    assert {(result.engine, result.device, result.precision) for result in parity_results} == {("torch", "cpu", "fp32")}


def test_fp8_blocks_compile_whole_and_share_graph_despite_different_scales(model):
    traced_graphs = []

    def record_graph(graph_module, example_inputs):
        traced_graphs.append(graph_module)
        return graph_module

    pixels = model.artifacts.load_probe("image").inputs[0]
    for approximate, expected_graph_count in ((False, 1), (True, 2)):
        torch.compiler.reset()
        traced_graphs.clear()
        tower = model.build_tower(CPU, "fp8", approximate)
        tower.blocks[1].qkv_proj.input_scale *= 2
        expected = tower(pixels)
        for block in tower.blocks:
            assert isinstance(block, Block)
            block.compile(backend=record_graph, dynamic=True, fullgraph=True)
        with torch._dynamo.config.patch(specialize_float=True):
            torch.testing.assert_close(tower(pixels), expected)
            tower(pixels[:3])
        assert len(traced_graphs) == expected_graph_count
    # Meta tensors have no values, so any read by the host would raise.
    assert model.build_tower(torch.device("meta"), "fp8", True)(pixels.to("meta")).shape == (4, 32)


@pytest.mark.parametrize(("precision", "fp8_layer_count"), [("fp16", 0), ("fp8", 8)])
def test_merged_onnx_graph_matches_torch_and_builds_plan(model, precision, fp8_layer_count, tmp_path, monkeypatch):
    onnx_path = model.get_onnx_path(precision, approximate=True)
    graph = onnx.load(onnx_path).graph
    matrix_types = [tensor.data_type for tensor in graph.initializer if len(tensor.dims) == 2]
    assert matrix_types.count(onnx.TensorProto.FLOAT8E4M3FN) == fp8_layer_count
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == fp8_layer_count
    pixels = model.artifacts.load_probe("image").inputs[0][:3].half()
    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])
    assert compute_min_cosine(actual, model.build_tower(CPU, precision, approximate=True)(pixels)) > 0.99999

    trt = pytest.importorskip("tensorrt_rtx")
    create_default_config = trt.Builder.create_builder_config

    def create_sm89_config(builder):
        config = create_default_config(builder)
        config.num_compute_capabilities = 1
        assert config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        return config

    monkeypatch.setattr(trt.Builder, "create_builder_config", create_sm89_config)
    build_plan(trt, onnx_path, [{"batch": (1, 1, 8)}], tmp_path / "plan")
    assert (tmp_path / "plan").stat().st_size > 0
