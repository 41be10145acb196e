"""The whole method on torch's `meta` device, which exposes mixed devices and host synchronizations without a GPU."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.engines import parity_check
from dop_rt.engines.candidates import ENGINE_PRIORITY
from dop_rt.runtime import text_encoders
from dop_rt.runtime.backbone import Backbone
from dop_rt.utils.transfer import AsyncHostCopy
from tests.gpu.fake_cuda import FAKE_KERNELS
from tests.helpers import LABELS, make_test_image

META = torch.device("meta")
IMAGE, TILED_IMAGE = make_test_image(0), make_test_image(22, (300, 40))


class MetaDeviceMode(TorchDispatchMode):
    """Treats `meta` as a GPU: mixed devices raise, every value read by the host is `value`, and waits are counted."""

    def __init__(self):
        super().__init__()
        self.fake_mode, self.sync_count, self.value, self.ran_backward = FakeTensorMode(), 0, 1, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        self.ran_backward |= "backward" in name
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.sync_count += 1
            return self.value
        if name in ("_to_copy", "copy_"):
            if len(devices | {kwargs.get("device") or args[0].device}) > 1:
                self.sync_count += not (kwargs.get("non_blocking") or args[2:] == (True,))
            if args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
                return torch.full(args[0].shape, self.value, dtype=kwargs.get("dtype") or args[0].dtype)
        elif len(devices) > 1:
            self.sync_count += name.startswith("index")  # indices on the host are copied synchronously
            fake_args, fake_kwargs = tree_map_only(
                torch.Tensor, lambda tensor: self.fake_mode.from_tensor(tensor.detach()), (args, kwargs)
            )
            with self.fake_mode:
                operator(*fake_args, **fake_kwargs)
        return operator(*args, **kwargs)


@pytest.fixture
def meta_mode(monkeypatch, empty_cache):
    """A parity check needs values, so it is made to pass."""
    mode, read = MetaDeviceMode(), AsyncHostCopy.read

    def count_read(host_copy):
        mode.sync_count += 1
        return read(host_copy)

    monkeypatch.setattr(AsyncHostCopy, "read", count_read)
    monkeypatch.setattr(sys.modules["dop_rt.engines.candidates"], "resolve_device", lambda _: META)
    monkeypatch.setitem(ENGINE_PRIORITY, "meta", ("torch",))
    monkeypatch.setattr(text_encoders.TextEncoders, "_gradient_precision", "fp16")
    monkeypatch.setattr(parity_check, "compute_min_cosine", lambda *_: 1.0)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(text_encoders, "check_text_tower", lambda *args: parity_check.check_text_tower(*args[:4], True))
    return mode


def load_on_meta(backbone):
    copy = Backbone(backbone.spec, RuntimeConfig("torch", precision="fp16", batch_size=8))
    copy.runner.ops = FAKE_KERNELS
    return copy


def test_meta_mode_rejects_mixed_devices():
    with MetaDeviceMode(), pytest.raises(RuntimeError, match="device"):
        torch.ones(2, 2, device=META) @ torch.ones(2, 2)


@pytest.mark.parametrize("options", [{}, {"method": "paper", "views": 3, "tdl_epochs": 1}, {"multi_label": True}])
def test_method_stays_on_its_device(backbone_and_reference, meta_mode, image_directory, options):
    with meta_mode:
        classifier = Classifier(LABELS, load_on_meta(backbone_and_reference[0]), **options)
        predictions = list(classifier.classify_many([*sorted(image_directory.iterdir())[:2], TILED_IMAGE] * 3))
    expected_views = 1 if "multi_label" in options else classifier.settings.views
    assert [prediction.views for prediction in predictions] == [expected_views] * 9
    assert meta_mode.ran_backward or "multi_label" in options


def test_batch_synchronizes_once_and_cascade_six_times(fp32_backbone, meta_mode):
    batches = [TILED_IMAGE, IMAGE] * 12
    with meta_mode:
        classifier = Classifier(LABELS, load_on_meta(fp32_backbone))
        classifier.warm_up()
        for is_low_margin, images, expected_sync_count in ((0, [IMAGE], 1), (0, batches, 3), (1, batches, 3 + 6)):
            meta_mode.value, meta_mode.sync_count = is_low_margin, 0
            assert len(list(classifier.classify_many(images))) == len(images)
            assert meta_mode.sync_count == expected_sync_count
