"""Baselines that run the same weights in other runtimes, tuned on held-out images. No dop-rt code runs in them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pillow_heif
import torch
from PIL import Image
from torch import Tensor

from benchmarks.baselines import make_photo_prompts
from benchmarks.context import BenchmarkContext
from benchmarks.harness import Runner
from benchmarks.reference_clip import ReferenceClip
from benchmarks.suite import BenchmarkDataset
from benchmarks.timing import measure_ms
from dop_rt.bundle.checkpoint import get_cached_bundle_directory
from dop_rt.config import ModelSpec
from dop_rt.utils.cache import compute_cache_key
from dop_rt.utils.cpu import get_cpu_count
from dop_rt.utils.files import write_atomically

OPEN_CLIP = "open_clip"
OPENVINO_BF16 = "OpenVINO bf16"
OPENVINO_INT8 = "OpenVINO int8"
TRANSFORMERS = "transformers"

_HUB_MODEL_IDS = {"siglip2_b16": "google/siglip2-base-patch16-224", "vit_b16": "openai/clip-vit-base-patch16"}
_MAX_TRANSFORMERS_LABELS = 200  # its pipeline encodes every label again for every batch

ImageEncoder = Callable[[Sequence[str]], Tensor]
"""A function from B image paths to embeddings [B, D] on the host."""


class BaselineRuntimes:
    """Loads and tunes open_clip, OpenVINO and the transformers pipeline on first use."""

    def __init__(self, context: BenchmarkContext) -> None:
        pillow_heif.register_heif_opener()
        self._context = context
        self._decode_pool = ThreadPoolExecutor(get_cpu_count())
        self._label_embeddings: dict[tuple[str, ...], Tensor] = {}
        self._batch_sizes = (4, 8, 16) if context.device.type == "cpu" else (64, 256)
        self._max_batch_size = max(self._batch_sizes)

    @cached_property
    def clip(self) -> ReferenceClip:
        """The open_clip model, with weights cast to the autocast dtype so that autocast does not copy them."""
        clip = self._context.load_reference_clip()
        clip.model.to(clip.autocast_dtype, memory_format=torch.channels_last)
        return clip

    def make_runners(self, dataset: BenchmarkDataset, open_clip_only: bool = False) -> dict[str, Runner]:
        """Return, by name, a runner for every baseline that supports the device, the backbone and `dataset`."""
        encoders = {OPEN_CLIP: self._open_clip_encoder}
        if not open_clip_only and self._context.device.type == "cpu":
            encoders |= self._openvino_encoders
        label_embeddings = self._get_label_embeddings(dataset)
        runners: dict[str, Runner] = {
            name: partial(self._predict_labels, encoder, label_embeddings, dataset)
            for name, encoder in encoders.items()
        }
        if not open_clip_only and len(dataset.labels) <= _MAX_TRANSFORMERS_LABELS and self._transformers_pipeline:
            runners[TRANSFORMERS] = partial(self._predict_with_transformers, dataset)
        return runners

    @torch.inference_mode()
    def encode_text(self, prompts: Sequence[str], batch_size: int = 32) -> Tensor:
        """Return open_clip's embeddings [M, D] of the M `prompts`, on the host."""
        return torch.cat([self.clip.encode_text(batch).cpu() for batch in batched(prompts, batch_size)])

    def _get_label_embeddings(self, dataset: BenchmarkDataset) -> Tensor:
        label_texts = tuple(dataset.label_texts)
        if label_texts not in self._label_embeddings:
            self._label_embeddings[label_texts] = self.encode_text(make_photo_prompts(label_texts))
        return self._label_embeddings[label_texts]

    def _predict_labels(
        self, encoder: ImageEncoder, label_embeddings: Tensor, dataset: BenchmarkDataset, paths: Sequence[str]
    ) -> list[str]:
        label_indices = (encoder(paths) @ label_embeddings.T).argmax(-1)
        return [dataset.labels[index].name for index in label_indices.tolist()]

    def _decode_image(self, path: str) -> Image.Image:
        """Decode at a reduced resolution where the format allows it, and downscale to about twice the input size."""
        input_size = self.clip.model.visual.preprocess_cfg["size"]
        side = input_size if isinstance(input_size, int) else max(input_size)
        with Image.open(path) as file:
            file.draft("RGB", (side, side))
            image = file.convert("RGB")
        factor = min(image.size) // (2 * side)
        return image.reduce(factor) if factor > 1 else image

    def _load_pixels(self, path: str) -> Tensor:
        return self.clip.preprocess(self._decode_image(path))

    def _prefetch(self, load: Callable[[str], Any], paths: Sequence[str]) -> Iterator[Any]:
        """Yield `load(path)` in order, computed by the thread pool up to two batches in advance."""
        pending: deque[Future[Any]] = deque()
        for path in paths:
            pending.append(self._decode_pool.submit(load, path))
            if len(pending) > 2 * self._max_batch_size:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def _select_fastest_encoder(self, candidates: Iterable[ImageEncoder]) -> ImageEncoder:
        """Return an encoder that uses the first candidate for one image, and otherwise the fastest on a full batch."""
        encoders = list(candidates)
        batch = (self._context.dataset.held_out_paths * self._max_batch_size)[: self._max_batch_size]
        round_times = [[measure_ms(partial(encoder, batch)) for encoder in encoders] for _ in range(2)]
        min_times = [min(times) for times in zip(*round_times, strict=True)]
        fastest = encoders[min_times.index(min(min_times))]
        return lambda paths: fastest(paths) if len(paths) > 1 else encoders[0](paths)

    @cached_property
    def _open_clip_encoder(self) -> ImageEncoder:
        @torch.inference_mode()
        def encode_images(batch_size: int, paths: Sequence[str]) -> Tensor:
            batches = batched(self._prefetch(self._load_pixels, paths), batch_size)
            return torch.cat([self.clip.encode_image(torch.stack(batch)) for batch in batches]).cpu()

        return self._select_fastest_encoder(partial(encode_images, batch_size) for batch_size in self._batch_sizes)

    @cached_property
    def _openvino_encoders(self) -> dict[str, ImageEncoder]:
        """The floating-point and int8 encoders. OpenVINO selects bf16 by default if the CPU supports it."""
        import openvino as ov

        def compile_encoder(model_path: Path, hint: str) -> ImageEncoder:
            queue = ov.AsyncInferQueue(ov.compile_model(model_path, "CPU", {"PERFORMANCE_HINT": hint}))
            queue.set_callback(lambda request, output: output.append(request.get_output_tensor(0).data.copy()))

            def encode_images(paths: Sequence[str]) -> Tensor:
                outputs: list[list[Any]] = [[] for _ in paths]
                for pixels, output in zip(self._prefetch(self._load_pixels, paths), outputs, strict=True):
                    queue.start_async(pixels[None].numpy(), output)
                queue.wait_all()
                return torch.cat([torch.from_numpy(output[0]) for output in outputs])

            return encode_images

        return {
            name: self._select_fastest_encoder(compile_encoder(model_path, hint) for hint in ("LATENCY", "THROUGHPUT"))
            for name, model_path in self._convert_to_openvino().items()
        }

    def _convert_to_openvino(self) -> dict[str, Path]:
        """Return the paths of the OpenVINO models, converting those that no earlier run has cached.

        The int8 model is calibrated on the held-out images of all datasets.
        """
        os.environ["NNCF_CI"] = "1"  # disables NNCF's telemetry
        import nncf
        import openvino as ov

        context = self._context
        calibration_paths = [path for dataset in context.datasets for path in dataset.held_out_paths]
        bundle_name = get_cached_bundle_directory(ModelSpec.parse(context.backbone_name)).name
        directory = context.artifact_directory / f"{bundle_name}-{compute_cache_key(ov.__version__, nncf.__version__)}"
        float_path = directory / "plain.xml"
        int8_path = directory / f"int8-{compute_cache_key(calibration_paths)}.xml"

        def save_model(model: Any, xml_path: Path) -> None:
            # The XML file is renamed after the weights are written, so its existence implies a complete model.
            with write_atomically(xml_path) as temp_path:
                ov.serialize(model, f"{temp_path}.xml", xml_path.with_suffix(".bin"))
                os.replace(f"{temp_path}.xml", temp_path)

        if not float_path.exists():
            example_input = self._load_pixels(calibration_paths[0])[None]
            image_tower = context.load_reference_clip(torch.device("cpu")).model.visual
            # Convert through ONNX, because the graph from `torch.export` is slower in int8.
            with TemporaryDirectory() as temp_directory:
                onnx_path = Path(temp_directory, "tower.onnx")
                torch.onnx.export(image_tower, (example_input,), onnx_path, verbose=False)
                save_model(ov.convert_model(onnx_path), float_path)
        if not int8_path.exists():
            int8_model = nncf.quantize(
                ov.Core().read_model(float_path),
                nncf.Dataset(calibration_paths, lambda path: self._load_pixels(path)[None].numpy()),
                subset_size=len(calibration_paths),
                model_type=nncf.ModelType.TRANSFORMER,
            )
            save_model(int8_model, int8_path)
        return {OPENVINO_BF16: float_path, OPENVINO_INT8: int8_path}

    @cached_property
    def _transformers_pipeline(self) -> Any:
        """The zero-shot pipeline, or None if the backbone is not in `_HUB_MODEL_IDS`."""
        model_id = _HUB_MODEL_IDS.get(ModelSpec.parse(self._context.backbone_name).name)
        if not model_id:
            return None
        import transformers

        task = "zero-shot-image-classification"
        return transformers.pipeline(task, model_id, dtype=self.clip.autocast_dtype, device=self._context.device)

    def _predict_with_transformers(self, dataset: BenchmarkDataset, paths: Sequence[str]) -> list[str]:
        # SigLIP 2 was trained on lower-case text.
        names_by_text = {label.synonyms[0].lower(): label.name for label in dataset.labels}
        rankings = self._transformers_pipeline(
            self._prefetch(self._decode_image, paths),
            batch_size=self._max_batch_size,
            candidate_labels=list(names_by_text),
            hypothesis_template="a photo of a {}.",
        )
        return [names_by_text[ranking[0]["label"]] for ranking in rankings]
