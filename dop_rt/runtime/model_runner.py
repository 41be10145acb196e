"""Runs one model's encoders on one device. It owns the locks, the streams and the out-of-memory retries."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dop_kernels import TORCH_OPS, get_ops, get_triton_error
from dop_kernels.augment import InputFormat
from dop_rt.config import RuntimeConfig, Settings
from dop_rt.data.pinned_memory import PinnedMemoryPool
from dop_rt.data.preprocess import Tile, ViewBatch, pack_tiles
from dop_rt.engines.base import Encoder, ExecutionTarget
from dop_rt.engines.cuda_graphs import CudaGraphCache, release_graphs, uses_cuda_graphs
from dop_rt.engines.device import get_free_memory, get_stream
from dop_rt.engines.parity_check import EngineSelector
from dop_rt.engines.selection import EngineSelection, select_engines
from dop_rt.errors import EngineError
from dop_rt.method.head import ClassificationHead, FirstPassOutput
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.method.vdl import refine_tokens
from dop_rt.models.layers import DTYPES, l2_normalize
from dop_rt.models.packing import PackedPrompts
from dop_rt.runtime.device_check import ExecutionMode, SelfTest, SelfTestResult
from dop_rt.runtime.execution_context import ExecutionContext
from dop_rt.runtime.text_encoders import TextEncoders
from dop_rt.utils.logging import logger
from dop_rt.utils.transfer import copy_to_device

_CPU_BATCH_SIZE = 32
_GPU_BATCH_SIZES = (256, 128, 64, 32, 16, 8)
_ACTIVATION_BYTES_PER_PIXEL = 256  # an estimate for a large image tower
_MIN_TEXT_TOKENS = 128
# Compiling stalls a run for seconds even with a warm cache. These are estimates of the eager work that repays that.
_TILES_BEFORE_COMPILING, _CALLS_BEFORE_COMPILING = 100_000, 2_000
_MIN_SINGLE_IMAGE_BYTES = 2**22  # nearly every decoded image fits, so one CUDA graph serves them all


def choose_batch_size(device: torch.device, view_size: int) -> int:
    """Return the default batch size. On a GPU, half of the free memory is left for weights and gradients."""
    if device.type != "cuda":
        return _CPU_BATCH_SIZE
    capacity = get_free_memory(device) / 2 / (_ACTIVATION_BYTES_PER_PIXEL * view_size**2)
    return next((size for size in _GPU_BATCH_SIZES if size <= capacity), _GPU_BATCH_SIZES[-1])


class Encoders(NamedTuple):
    """The encoders of one engine selection. Each is loaded on first use."""

    selection: EngineSelection
    image: Encoder
    compiled_image: Encoder
    text: TextEncoders


class ModelRunner:
    """Any number of classifiers and threads may share a runner.

    All tensor operations run inside `activate` or `activate_text`. The two contexts are independent, so a new label
    set can be prepared while images are classified.

    On a GPU it starts in eager mode. It switches to compiled encoders and CUDA graphs in `enable_compilation`, which it
    calls itself once it has done enough work.

    Args:
        selector: Selects and loads the bundle's encoders.
        runtime: The engine, precision and batch size.
        target: The device.
        mode: The mode to start in.
        compilation_test: The self-test that must pass before compilation is enabled.

    Attributes:
        is_compiled: Whether compiled encoders and CUDA graphs are in use.
        batch_size: The maximum number of tiles in one encoder call. Running out of memory halves it permanently.
        is_asynchronous: Whether the host can work while the device does.
        ops: The Triton kernels, or their PyTorch definitions.
    """

    def __init__(
        self,
        selector: EngineSelector,
        runtime: RuntimeConfig,
        target: ExecutionTarget,
        mode: ExecutionMode = ExecutionMode.EAGER,
        compilation_test: SelfTest | None = None,
    ) -> None:
        manifest = selector.artifacts.bundle.manifest
        self._selector, self._runtime = selector, runtime
        self._preprocess, self._scale = manifest.preprocess, manifest.scale
        self.device = target.device
        self.is_asynchronous = self.device.type != "cpu"
        self.batch_size = runtime.batch_size or choose_batch_size(self.device, self._preprocess.size)
        uses_triton = mode is not ExecutionMode.TORCH_OPS
        if uses_triton and self.device.type == "cuda" and (error := get_triton_error(self.device)):
            hint = "for full speed, install triton, a C compiler and Python's headers"
            logger.warning("Triton cannot run (%s), so its kernels fall back to PyTorch; %s", error, hint)
        self.ops = get_ops(self.device) if uses_triton else TORCH_OPS
        self.is_compiled = mode is ExecutionMode.COMPILED
        self._may_compile = mode is ExecutionMode.EAGER and uses_cuda_graphs(target)
        self._compilation_test = compilation_test
        self._tile_count = self._call_count = 0
        self._image_context = ExecutionContext(self.device, "images")
        self._text_context = ExecutionContext(self.device, "text")
        self._upload_stream = get_stream(self.device, "upload") if self.device.type == "cuda" else None
        self._single_image_graphs, self._vdl_graphs = CudaGraphCache(self.device), CudaGraphCache(self.device)
        self._encoders: dict[bool, Encoders] = {}

    def activate(self, synchronize: bool = False) -> AbstractContextManager[None]:
        """Return the context for images and VDL. With `synchronize`, its results may be used in another context."""
        return self._image_context.activate(synchronize)

    def activate_text(self) -> AbstractContextManager[None]:
        """Return the context for preparing labels. It synchronizes on exit."""
        return self._text_context.activate(synchronize=True)

    @cached_property
    def memory_pool(self) -> PinnedMemoryPool | None:
        """Where decoded images are kept if a kernel renders their views. None if Pillow does."""
        return None if self.ops is TORCH_OPS else PinnedMemoryPool(self.device)

    def get_encoders(self, exact: bool = False) -> Encoders:
        """Select the engines on the first call. An `exact` selection uses int8 only if `precision` names it."""
        with self.activate_text():
            if exact not in self._encoders:
                selection = select_engines(self._selector, replace(self._runtime, eager=True), exact)
                equal = (encoders for encoders in self._encoders.values() if encoders.selection == selection)
                self._encoders[exact] = next(equal, None) or self._create_encoders(selection)
            return self._encoders[exact]

    def enable_compilation(self, wait: bool = True) -> None:
        """Switch to compiled mode if its self-test passes. Without `wait`, call again while that test is running."""
        with self.activate():
            if not self._may_compile:
                return
            result = self._compilation_test.get_result(wait) if self._compilation_test else SelfTestResult(None)
            if result:
                self._may_compile, self.is_compiled = False, not result.error

    def get_vdl_encoder(self, text: TextEncoders) -> TextEncoder:
        return text.compiled_vdl if self.is_compiled else text.vdl

    def embed_views(self, encoders: Encoders, views: ViewBatch) -> Tensor:
        """Enqueue the image encoder and return embeddings [views, D]. A tiled view gets its tiles' weighted mean."""
        self._tile_count += len(views.tiles)
        self._call_count += 1
        if self._may_compile and (
            self._tile_count > _TILES_BEFORE_COMPILING or self._call_count > _CALLS_BEFORE_COMPILING
        ):
            self.enable_compilation(wait=False)
        outputs: list[Tensor] = []
        start = 0
        while start < len(views.tiles):
            stop = min(len(views.tiles), start + self.batch_size)
            try:
                outputs.append(self._embed_tiles(encoders, views, slice(start, stop)))
                start = stop
                continue
            except torch.OutOfMemoryError as error:
                if stop - start == 1:
                    raise EngineError("out of memory on a single image; free the GPU, or use --device cpu") from error
            self.batch_size = (stop - start) // 2
            logger.warning("out of memory; continuing with batch_size=%d", self.batch_size)
            release_graphs()
        return _average_tiles(torch.cat(outputs), views.tile_weights)

    def run_single_image_graph(
        self, encoders: Encoders, views: ViewBatch, head: ClassificationHead
    ) -> FirstPassOutput | None:
        """Render, encode and score one tile as one CUDA graph. Return None if no graph can be used."""
        if not self.is_compiled or len(views.tiles) > 1 or views.pixels is not None:
            return None

        def run_first_pass(pixels: Tensor, images: Tensor, crops: Tensor) -> FirstPassOutput:
            return head(self._render_and_encode(encoders, pixels[0], images, crops))

        with suppress(torch.OutOfMemoryError):
            pixels, images, crops = self._upload_tiles(views.tiles)
            return FirstPassOutput(*self._single_image_graphs.run(head, run_first_pass, pixels[None], images, crops))
        return None

    def run_vdl(
        self,
        text: TextEncoders,
        settings: Settings,
        tokens: Tensor,
        views: Tensor,
        anchor: Tensor,
        prompts: PackedPrompts,
    ) -> Tensor:
        """Return the class embeddings [B, S, D] of `refine_tokens`. All label sets share its CUDA graphs."""
        encoder, schedule = self.get_vdl_encoder(text), (settings.vdl_steps, settings.learning_rate)

        def refine(tokens: Tensor, views: Tensor, anchor: Tensor, *prompts: Tensor) -> tuple[Tensor, Tensor]:
            packed = PackedPrompts(*prompts)
            return refine_tokens(tokens, views, anchor, packed, encoder, self.ops, self._scale, *schedule)

        def run_once() -> Sequence[Tensor]:
            inputs = (tokens, views, anchor, *prompts)
            return self._vdl_graphs.run((text, schedule), refine, *inputs) if self.is_compiled else refine(*inputs)

        _, class_embeddings = self.retry_on_oom(encoder, run_once)
        return class_embeddings

    @staticmethod
    def retry_on_oom[Result](encoder: TextEncoder, function: Callable[[], Result]) -> Result:
        """Call `function`, which runs `encoder`. Each time memory runs out, halve `encoder.max_tokens` and retry."""
        while encoder.max_tokens > _MIN_TEXT_TOKENS:
            with suppress(torch.OutOfMemoryError):
                return function()
            encoder.max_tokens //= 2
            release_graphs()
        return function()

    def _create_encoders(self, selection: EngineSelection) -> Encoders:
        logger.info("%s: %s", self._selector.artifacts.bundle.manifest.backbone, selection)
        compiled = selection.image._replace(target=selection.image.target._replace(eager=False))
        image = self._selector.get_encoder("image", selection.image)
        compiled_image = self._selector.get_encoder("image", compiled)
        return Encoders(selection, image, compiled_image, TextEncoders(self._selector, selection))

    def _encode_pixels(self, encoders: Encoders, pixels: Tensor) -> Tensor:
        return (encoders.compiled_image if self.is_compiled else encoders.image)(pixels)

    def _embed_tiles(self, encoders: Encoders, views: ViewBatch, rows: slice) -> Tensor:
        if views.pixels is not None:
            return self._encode_pixels(encoders, copy_to_device(views.pixels[rows], self.device))
        return self._render_and_encode(encoders, *self._upload_tiles(views.tiles[rows]))

    def _render_and_encode(self, encoders: Encoders, pixels: Tensor, images: Tensor, crops: Tensor) -> Tensor:
        dtype = DTYPES[encoders.selection.image.target.precision] if self.device.type == "cuda" else torch.float32
        input_format = InputFormat(self._preprocess.size, self._preprocess.mean, self._preprocess.std, dtype)
        return self._encode_pixels(encoders, self.ops.render_views(pixels, images, crops, input_format))

    def _upload_tiles(self, tiles: Sequence[Tile]) -> list[Tensor]:
        """Return the arguments of `render_views`. They are copied on a separate stream, beside the previous batch."""
        assert self.memory_pool
        packed = pack_tiles(tiles, self.memory_pool)
        span_sizes = list(map(len, packed.spans))
        byte_count = sum(span_sizes)
        capacity = max(_MIN_SINGLE_IMAGE_BYTES, 1 << byte_count.bit_length()) if len(tiles) == 1 else byte_count
        with torch.cuda.stream(self._upload_stream) if self._upload_stream else nullcontext():
            pixels = torch.empty(capacity, dtype=torch.uint8, device=self.device)
            for destination, span in zip(pixels[:byte_count].split(span_sizes), packed.spans, strict=True):
                destination.copy_(span, non_blocking=True)
            tensors = [pixels, copy_to_device(packed.images, self.device), copy_to_device(packed.crops, self.device)]
        if self._upload_stream:
            compute_stream = torch.cuda.current_stream(self.device)
            compute_stream.wait_stream(self._upload_stream)
            for tensor in tensors:
                tensor.record_stream(compute_stream)  # otherwise the allocator could reuse it under a running kernel
        return tensors


def _average_tiles(embeddings: Tensor, tile_weights: list[list[float]]) -> Tensor:
    if len(embeddings) == len(tile_weights):
        return embeddings
    tile_counts = list(map(len, tile_weights))
    flat_weights = torch.tensor([weight for weights in tile_weights for weight in weights])
    flat_weights = copy_to_device(flat_weights, embeddings.device).to(embeddings.dtype)
    views = zip(embeddings.split(tile_counts), flat_weights.split(tile_counts), strict=True)
    return torch.cat([l2_normalize(weights @ tiles)[None] if len(tiles) > 1 else tiles for tiles, weights in views])
