"""Runs a few generated images through the whole pipeline on a device, and compares each stage with the CPU's.

`dop_rt.runtime.device_check` runs this module as a subprocess. Embeddings are compared loosely, since half precision
and token merging move them. The CPU continues from the device's embeddings, so that scores can be compared closely.
"""

import json
import os
import pickle
import sys
import traceback
from dataclasses import replace
from io import BytesIO

import torch
from PIL import Image, ImageOps
from torch import Tensor

from dop_kernels import TORCH_OPS, Ops
from dop_kernels.augment import InputFormat
from dop_rt.config import ClassifierConfig, Label, ModelSpec, RuntimeConfig, Settings
from dop_rt.data.pinned_memory import PinnedMemoryPool
from dop_rt.data.preprocess import pack_tiles, render_tiles
from dop_rt.data.sources import BytesSource
from dop_rt.errors import ParityError, format_error
from dop_rt.models.layers import l2_normalize
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.builder import ClassifierState, build_pipeline
from dop_rt.runtime.device_check import ExecutionMode, SelfTestResult
from dop_rt.runtime.label_embeddings import TextEmbeddingCache
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.runtime.pipeline import Pipeline
from dop_rt.utils.kv_store import KeyValueStore

_LABELS = [Label(name, (name,), "the self-test") for name in ("dog", "house", "toy")]
_SETTINGS = Settings(views=2, shortlist=0, exit_margin=1e9)  # every image goes through every stage
_BATCH_SIZE = 2
_STREAMED_COUNT = 4  # the other images are classified one at a time
_MAX_MEAN_PIXEL_ERROR = 1  # of 255, in each tile; pixels on an edge depend on the order of Pillow's two passes
_MAX_KERNEL_ERROR = 0.01  # relative
_MIN_COSINE = 0.9
_MAX_SCORE_ERROR = 0.03
_MAX_OUTLIER_COUNT = 1  # VDL's step follows the gradient's signs, which rounding can flip when labels tie
_BUSY_MESSAGES = ("out of memory", "busy or unavailable")


def _make_sources() -> list[BytesSource]:
    """Return images that differ in size, colour and pattern. The third is wide enough to be tiled."""
    patterns = [
        (Image.effect_mandelbrot((300, 260), (-2, -1.3, 0.7, 1.3), 40), "navy", "yellow"),
        (Image.radial_gradient("L"), "red", "white"),
        (Image.effect_mandelbrot((700, 160), (-1.5, -0.1, -1.1, 0.1), 60), "darkgreen", "pink"),
        (Image.linear_gradient("L").rotate(30).resize((180, 240)), "black", "cyan"),
        (Image.effect_mandelbrot((224, 224), (-0.8, 0.05, -0.7, 0.15), 200), "white", "purple"),
        (Image.radial_gradient("L").point(lambda value: value % 32 * 8).resize((400, 300)), "brown", "lime"),
        (Image.linear_gradient("L").point(lambda value: value // 16 % 2 * 255), "orange", "blue"),
    ]
    sources = []
    for index, (pattern, dark_colour, light_colour) in enumerate(patterns):
        buffer = BytesIO()
        ImageOps.colorize(ImageOps.autocontrast(pattern), dark_colour, light_colour).save(buffer, "PNG")
        sources.append(BytesSource(buffer.getvalue(), f"image {index}"))
    return sources


def _build_test_pipeline(backbone: Backbone) -> Pipeline:
    """The store in memory lets `_embed_views` read back exactly the embeddings that a run used."""
    config = ClassifierConfig(_LABELS, backbone.spec, settings=_SETTINGS, store=False)
    state = ClassifierState(TextEmbeddingCache(None), KeyValueStore(None, 2**24))
    return build_pipeline(config, backbone, None, state)[0]


def _classify_sources(pipeline: Pipeline, sources: list[BytesSource]) -> Tensor:
    """Return scores [images, labels], from overlapped batches and then from single images."""
    loader = pipeline.embedder.loader
    batches = list(pipeline.run(loader.iter_batches(sources[:_STREAMED_COUNT], _BATCH_SIZE)))
    batches += [pipeline.run_batch([loader.create_request(source)]) for source in sources[_STREAMED_COUNT:]]
    predictions = [prediction for batch in batches for prediction in batch]
    if error := next((prediction.error for prediction in predictions if prediction.error), None):
        raise ParityError(error)
    return torch.tensor([[dict(prediction.top)[label.name] for label in _LABELS] for prediction in predictions])


def _embed_views(pipeline: Pipeline, sources: list[BytesSource]) -> Tensor:
    """Return the embeddings [images, views, D] on the host."""
    embedder = pipeline.embedder
    batch = embedder.loader.load_batch(list(map(embedder.loader.create_request, sources)))
    with embedder.runner.activate():
        first_views = embedder.embed_batch(batch).unsqueeze(1)
        return torch.cat([first_views, embedder.embed_views(batch.requests, range(1, _SETTINGS.views))], dim=1).cpu()


def _check_rendering(pipeline: Pipeline, sources: list[BytesSource]) -> None:
    runner, loader, preprocess = (
        pipeline.embedder.runner,
        pipeline.embedder.loader,
        pipeline.embedder.backbone.preprocess,
    )
    images = [loader.load_image(loader.create_request(source)) for source in sources]
    tiles = loader.preprocessor.prepare_views(images, range(_SETTINGS.views)).tiles
    packed = pack_tiles(tiles, PinnedMemoryPool(runner.device))
    with runner.activate():
        pixels, image_table, crops = (
            tensor.to(runner.device) for tensor in (torch.cat(packed.spans), packed.images, packed.crops)
        )
        input_format = InputFormat(preprocess.size, preprocess.mean, preprocess.std, torch.float32)
        actual = runner.ops.render_views(pixels, image_table, crops, input_format).cpu()
    errors = (actual - render_tiles(tiles, preprocess)).abs() * 255 * torch.tensor(preprocess.std).view(3, 1, 1)
    mean_error = errors.mean((1, 2, 3)).max()
    if not mean_error <= _MAX_MEAN_PIXEL_ERROR:
        raise ParityError(f"a view's rendered pixels differ from Pillow's by {mean_error:.1f} of 255 on average")


def _run_vdl_kernels(ops: Ops, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    views, classes = l2_normalize(torch.randn(2, 2, 5, 64, generator=generator)).to(device)
    entropy, gradient = ops.compute_mean_entropy(views, classes, 20.0)
    tokens, _ = ops.apply_adamw_step(views[0], classes[0], views.new_zeros(2, 5, 64), 1, 0.1)
    return [entropy.cpu(), gradient.cpu(), tokens.cpu()]


def _check_vdl_kernels(runner: ModelRunner) -> None:
    """VDL moves some models' scores by less than their tolerance, so its kernels are also compared directly."""
    with runner.activate():
        outputs = _run_vdl_kernels(runner.ops, runner.device)
    for actual, expected in zip(outputs, _run_vdl_kernels(TORCH_OPS, torch.device("cpu")), strict=True):
        if not (actual - expected).norm() <= _MAX_KERNEL_ERROR * expected.norm():
            raise ParityError("a VDL kernel differs from its PyTorch definition")


def _check_embeddings(actual: Tensor, expected: Tensor) -> None:
    min_cosine = (actual * expected).sum(-1).min()
    if not min_cosine >= _MIN_COSINE:
        raise ParityError(f"an embedding's cosine similarity with the CPU's is {min_cosine:.3f}")
    if (actual[:, 0] @ expected[:, 0].T).argmax(1).tolist() != list(range(len(actual))):
        raise ParityError("an image received another image's embedding")


def _check_scores(actual: Tensor, views: Tensor, reference: Pipeline, sources: list[BytesSource]) -> None:
    requests = list(map(reference.embedder.loader.create_request, sources))
    with reference.embedder.runner.activate():
        state = reference.head.compute_state(views[:, 0])._replace(views=views)
        expected = reference.refiner.refine_logits(requests, state).softmax(-1)
    errors = (actual - expected).abs().amax(1)
    if (errors > _MAX_SCORE_ERROR).sum() > _MAX_OUTLIER_COUNT:
        raise ParityError(f"the refined scores differ from the CPU's by up to {errors.max():.2f}")


def run_self_test(spec: ModelSpec, runtime: RuntimeConfig, mode: ExecutionMode) -> SelfTestResult:
    """Test the model `spec` on the device of `runtime`, in this process."""
    try:
        sources = _make_sources()
        pipeline = _build_test_pipeline(Backbone(spec, replace(runtime, batch_size=_BATCH_SIZE), mode))
        scores = _classify_sources(pipeline, sources)
        views = _embed_views(pipeline, sources)
        _check_rendering(pipeline, sources)
        cpu_runtime = RuntimeConfig("torch", "cpu", "fp32", threads=runtime.threads)
        reference = _build_test_pipeline(Backbone(spec, cpu_runtime, ExecutionMode.TORCH_OPS))
        _check_embeddings(views, _embed_views(reference, sources))
        _check_scores(scores, views, reference, sources)
        _check_vdl_kernels(pipeline.embedder.runner)
    except Exception as error:
        if os.environ.get("DOP_RT_DEBUG"):
            traceback.print_exc()
        is_busy = any(message in str(error) for message in _BUSY_MESSAGES)
        return SelfTestResult(format_error(error), is_conclusive=not is_busy and not isinstance(error, OSError))
    return SelfTestResult(None)


def main() -> None:
    result = run_self_test(*pickle.load(sys.stdin.buffer))
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # skips the teardown, which may fail or print after a CUDA error


if __name__ == "__main__":
    main()
