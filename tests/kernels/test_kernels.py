import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dop_kernels import TORCH_OPS
from dop_kernels.augment import InputFormat
from dop_rt import Classifier
from dop_rt.bundle import writer
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.data.crops import compute_centre_crop, sample_random_crop
from dop_rt.data.decoding import DecodedImage
from dop_rt.data.pinned_memory import PinnedMemoryPool
from dop_rt.data.preprocess import Tile, pack_tiles, render_tiles
from dop_rt.models.preprocess import Preprocess
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.builder import ClassifierState
from dop_rt.runtime.label_embeddings import TextEmbeddingCache
from tests.helpers import LABELS, get_scores, make_test_image

# (images, views, classes, embedding dimensions)
SHAPES = [(1, 1, 2, 32), (3, 5, 7, 33), (2, 64, 130, 96), (1, 19, 1025, 16), (1, 2, 20_000, 16)]


def make_embeddings(device, batch_size, view_count, class_count, width):
    """Return view and class embeddings that are similar, like CLIP's, so that the softmax does not saturate."""
    return (
        F.normalize(1 + 0.3 * torch.randn(batch_size, count, width, device=device), dim=-1)
        for count in (view_count, class_count)
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("broadcast_classes", [False, True])
def test_select_confident_views_matches_reference(triton_ops, device, shape, broadcast_classes):
    views, classes = make_embeddings(device, *shape)
    if broadcast_classes:
        classes = classes[:1].expand_as(classes)
    keep_count = max(1, shape[1] // 3)
    actual = triton_ops.select_confident_views(views, classes, keep_count, 112.0)
    expected = TORCH_OPS.select_confident_views(views, classes, keep_count, 112.0)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_select_confident_views_is_stable_and_sorts_nan_last(triton_ops, device):
    _, classes = make_embeddings(device, 1, 1, 5, 16)
    views = torch.eye(16, device=device)[:1].repeat(1, 20, 1)  # one-hot, so the dot products are exact in any order
    views[0, 0] = torch.nan
    for ops in (triton_ops, TORCH_OPS):
        kept_indices, _ = ops.select_confident_views(views, classes, 20, 100.0)
        assert kept_indices.tolist() == [[*range(1, 20), 0]]


@pytest.mark.parametrize("shape", SHAPES)
def test_compute_mean_entropy_matches_autograd(triton_ops, device, shape):
    views, classes = make_embeddings(device, *shape)
    fp64_classes = classes.double().requires_grad_()
    entropy = torch.special.entr((70 * views.double() @ fp64_classes.mT).softmax(-1).mean(1)).sum(-1)
    expected = entropy.float(), torch.autograd.grad(entropy.sum(), fp64_classes)[0].float()
    for ops in (triton_ops, TORCH_OPS):
        torch.testing.assert_close(ops.compute_mean_entropy(views, classes, 70.0), expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (3, 515)])
def test_apply_adamw_step_matches_torch_optimizer(triton_ops, device, shape):
    for ops in (triton_ops, TORCH_OPS):
        tokens = torch.randn(shape, device=device)
        moments = torch.zeros(2, *shape, device=device)
        parameter = tokens.clone().requires_grad_()
        optimizer = torch.optim.AdamW([parameter], lr=5e-3)
        for step in (1, 2, 3):
            gradient = torch.randn(shape, device=device)
            if step == 2:
                gradient[0, 0] = torch.inf
            parameter.grad = gradient.nan_to_num(posinf=0)
            optimizer.step()
            tokens, moments = ops.apply_adamw_step(tokens, gradient, moments, step, 5e-3)
            torch.testing.assert_close(tokens, parameter.detach(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_render_views_matches_pillow(triton_ops, device, dtype):
    preprocess = Preprocess(35, [0.4, 0.5, 0.6], [0.2, 0.3, 0.25], "bicubic", "shortest")
    crop_rng = random.Random(0)
    pixel_rng = np.random.default_rng(0)
    images = [DecodedImage(pixel_rng.integers(0, 256, (*size, 3), np.uint8)) for size in [(1, 1), (20, 31), (101, 70)]]
    tiles = [Tile(image, compute_centre_crop(image.width, image.height, preprocess)) for image in images]
    tiles += [
        Tile(image, sample_random_crop(image.width, image.height, 0.08, crop_rng)) for image in (*images, *images[1:])
    ]
    tiles += [Tile(image, crop._replace(flip=not crop.flip)) for image, crop in tiles[-2:]]
    input_format = InputFormat(35, preprocess.mean, preprocess.std, dtype)
    expected = render_tiles(tiles, preprocess)
    packed = pack_tiles(tiles, PinnedMemoryPool(device))
    inputs = [tensor.to(device) for tensor in (torch.cat(packed.spans), packed.images, packed.crops)]
    for ops in (triton_ops, TORCH_OPS):
        actual = ops.render_views(*inputs, input_format)
        assert (actual.dtype, actual.device.type) == (dtype, device.type)
        uint8_errors = (actual.float().cpu() - expected).abs() * 255 * torch.tensor(preprocess.std).view(3, 1, 1)
        assert uint8_errors.max() < 2.5
        assert uint8_errors.mean() < 0.1


def test_classifier_scores_match_between_triton_and_torch_ops(triton_ops, device, clip_checkpoint, tmp_path):
    writer.finalize_bundle(writer.create_bundle(tmp_path, ModelSpec.parse(clip_checkpoint)), [])
    scores = {}
    for ops, device_type in ((triton_ops, device.type), (TORCH_OPS, "cpu")):
        backbone = Backbone.load(None, tmp_path, RuntimeConfig("torch", device_type, "fp32", eager=True))
        assert ops is TORCH_OPS or backbone.runner.ops == triton_ops
        backbone.runner.ops = ops
        classifier = Classifier(
            LABELS, backbone, state=ClassifierState(TextEmbeddingCache(None)), early_exit=False, rho=0.5, tdl_epochs=2
        )
        predictions = classifier.classify_many([make_test_image(0), make_test_image(1, (60, 80))])
        scores[ops.name] = [get_scores(prediction) for prediction in predictions]
    np.testing.assert_allclose(scores["triton"], scores["torch"], atol=0.01)
