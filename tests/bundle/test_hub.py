"""Downloads by the real hub client, from a simulated hub on loopback."""

import errno
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
from huggingface_hub import constants, file_download

from benchmarks.random_models import TINY_CLIP_CONFIG
from dop_rt import DopError
from dop_rt.bundle.checkpoint import load_checkpoint
from dop_rt.bundle.hub import download_file
from dop_rt.config import BACKBONES, ModelSpec
from dop_rt.config.model_spec import HUB_REVISIONS

REPOSITORY, REVISION = "owner/model", "1" * 40
WEIGHTS_FILE_NAMES = ["model.safetensors", "model.bin"]


def compute_etag(file_name, content):
    if file_name.endswith(".json"):
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub that has `files` at `REVISION` only, and corrupts its next `corrupt_count` downloads."""
    state = SimpleNamespace(files={"model.safetensors": b"weights", "config.json": b"{}"}, corrupt_count=0, downloads=0)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file_name = self.path.removeprefix(f"/{REPOSITORY}/resolve/{REVISION}/")
            content = state.files.get(file_name, b"")
            self.send_response_only(200 if content else 404)
            self.send_header(
                *("ETag", compute_etag(file_name, content)) if content else ("X-Error-Code", "EntryNotFound")
            )
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            content = self.do_HEAD()
            state.downloads += bool(content)
            self.wfile.write(bytes(len(content)) if state.downloads <= state.corrupt_count else content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(HUB_REVISIONS, REPOSITORY, REVISION)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


@pytest.mark.parametrize("backbone_name", BACKBONES)
def test_weights_and_tokenizer_of_named_backbone_are_pinned(backbone_name):
    spec = ModelSpec.parse(backbone_name)
    repository = open_clip.get_pretrained_cfg(spec.architecture, spec.weights)["hf_hub"].rpartition("/")[0]
    tokenizer_repository = open_clip.get_model_config(spec.architecture)["text_cfg"].get("hf_tokenizer_name")
    assert {repository, tokenizer_repository or repository} <= HUB_REVISIONS.keys()


def test_tag_loads_pinned_weights_with_its_settings(hub, clip_checkpoint, reference_model, monkeypatch):
    hub.files["open_clip_model.safetensors"] = Path(ModelSpec.parse(clip_checkpoint).weights).read_bytes()
    tag_config = {"hf_hub": f"{REPOSITORY}/", "mean": (0.5,) * 3, "resize_mode": "squash"}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", {"release": tag_config})
    model, config, preprocess = load_checkpoint(ModelSpec.parse("tiny:release"))
    assert model.text_projection.equal(reference_model.model.text_projection)
    assert (config, preprocess.mean, preprocess.resize_mode) == (TINY_CLIP_CONFIG, [0.5] * 3, "squash")


@pytest.mark.parametrize("disables_symlinks", [False, True])
@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json"])
def test_corrupt_file_is_downloaded_again(hub, monkeypatch, file_name, disables_symlinks):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", disables_symlinks)
    hub.corrupt_count = 1
    path = download_file(REPOSITORY, [file_name])
    assert (path.read_bytes(), path.is_symlink()) == (hub.files[file_name], not disables_symlinks)
    path.write_bytes(b"corrupt")
    for _ in range(2):
        assert download_file(REPOSITORY, [file_name]).read_bytes() == hub.files[file_name]
    assert hub.downloads == 3


def test_repeatedly_corrupt_download_is_rejected(hub):
    hub.corrupt_count = 2
    with pytest.raises(DopError, match=r"model\.safetensors .* wrong checksum"):
        download_file(REPOSITORY, WEIGHTS_FILE_NAMES)


def test_second_file_name_is_used_only_if_first_is_absent(hub, monkeypatch):
    hub.files = {"model.bin": b"pickle"}
    assert download_file(REPOSITORY, WEIGHTS_FILE_NAMES).name == "model.bin"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download_file(REPOSITORY, WEIGHTS_FILE_NAMES).name == "model.bin"
    with pytest.raises(DopError, match="check the network connection"):
        download_file(REPOSITORY, ["absent.bin"])


def test_full_disk_is_reported_as_such(hub, monkeypatch, tmp_path):
    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_download, "http_get", raise_no_space)
    with pytest.raises(DopError, match=rf"model\.safetensors .*No space left.*make {tmp_path}/hub writable"):
        download_file(REPOSITORY, WEIGHTS_FILE_NAMES)
