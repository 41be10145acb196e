"""Most tests run on a tiny CLIP or a tiny SigLIP with random weights, in a temporary cache."""

import os
import signal

import pytest
import torch
from click.testing import CliRunner

from benchmarks.random_models import TINY_CLIP_CONFIG, make_tiny_siglip_config, save_random_model
from benchmarks.reference_clip import ReferenceClip
from dop_rt.cli import main
from dop_rt.config import RuntimeConfig
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.bundle_export import export_bundle
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.utils.logging import logger
from tests.gpu.fake_cuda import FakeCuda
from tests.helpers import LABELS, make_test_image

signal.signal(
    signal.SIGINT, signal.default_int_handler
)  # a shell's background job ignores SIGINT, as would its children


def pytest_collection_modifyitems(items):
    """Start the slowest file first, so that the second process runs the others in parallel with it."""
    items.sort(key=lambda item: not item.get_closest_marker("weights"))


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    os.environ["DOP_RT_CACHE"] = str(directory)
    return directory


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOP_RT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def reset_logger():
    """Undo the command line's logger configuration, so that `caplog` works."""
    yield
    logger.handlers, logger.propagate = [], True
    logger.setLevel(0)


@pytest.fixture(scope="session")
def clip_checkpoint(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"), "tiny", TINY_CLIP_CONFIG)


@pytest.fixture(scope="session")
def siglip_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip")
    return save_random_model(directory, "tiny-siglip", make_tiny_siglip_config(directory), 1, scale=70)


@pytest.fixture(scope="session")
def clip_bundle(clip_checkpoint, session_cache, tmp_path_factory):
    return export_bundle(clip_checkpoint, RuntimeConfig(device="cpu"), tmp_path_factory.mktemp("bundle")).directory


@pytest.fixture(scope="session")
def siglip_bundle(siglip_checkpoint, session_cache, tmp_path_factory):
    return export_bundle(siglip_checkpoint, RuntimeConfig("torch", "cpu"), tmp_path_factory.mktemp("siglip")).directory


@pytest.fixture(scope="session")
def fp32_backbone(clip_bundle):
    """The tiny CLIP in fp32 torch."""
    return Backbone.load(None, clip_bundle, RuntimeConfig("torch", "cpu", "fp32"))


@pytest.fixture(scope="session")
def reference_model(clip_checkpoint):
    """The tiny CLIP as open_clip runs it."""
    return ReferenceClip.load(*clip_checkpoint.split(":"), torch.device("cpu"))


@pytest.fixture(scope="session", params=["clip", "siglip"])
def backbone_and_reference(request):
    """Each family's tiny model, in dop-rt's fp32 torch and in open_clip."""
    get_fixture = request.getfixturevalue
    if request.param == "clip":
        return get_fixture("fp32_backbone"), get_fixture("reference_model")
    backbone = get_fixture("fp32_backbone").load_sibling(get_fixture("siglip_bundle"))
    return backbone, ReferenceClip.load(*get_fixture("siglip_checkpoint").split(":"), torch.device("cpu"))


@pytest.fixture
def fake_cuda(monkeypatch):
    """Emulates CUDA graphs for every backbone that is loaded afterwards without `eager`."""
    fake = FakeCuda(monkeypatch)
    yield fake
    fake.close()


@pytest.fixture
def encoded_view_counts(monkeypatch):
    """A list that gains the number of views of each call of an image encoder."""
    counts, embed_views = [], ModelRunner.embed_views

    def count_views(runner, encoders, views):
        counts.append(len(views.tile_weights))
        return embed_views(runner, encoders, views)

    monkeypatch.setattr(ModelRunner, "embed_views", count_views)
    return counts


@pytest.fixture
def image_directory(tmp_path):
    """Twelve PNG files."""
    directory = tmp_path / "images"
    directory.mkdir()
    for index in range(12):
        make_test_image(index).save(directory / f"{index:02}.png")
    return directory


@pytest.fixture
def run_cli():
    return lambda *arguments, **options: CliRunner().invoke(main, list(map(str, arguments)), **options)


@pytest.fixture(scope="session")
def model_options(clip_bundle):
    return ["--bundle", str(clip_bundle), "--engine", "torch", "--precision", "fp32", "--device", "cpu"]


@pytest.fixture(scope="session")
def cli_options(model_options):
    return [*model_options, *(f"--label={label}" for label in LABELS)]
