"""The rows of `benchmarks.gpu` that are measured inside their task's process: dop-rt, its baselines and its kernels."""

import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks import gpu_baselines, synthetic_data
from benchmarks.gpu_inputs import BenchmarkInputs, ModelFiles
from benchmarks.gpu_report import THROUGHPUT_UNIT, RowResult
from benchmarks.gpu_scheduler import Measure, Row
from benchmarks.reference_clip import ReferenceClip, select_fastest_dtype
from benchmarks.timing import measure_ms
from dop_kernels import TORCH_OPS, get_ops, get_triton_error
from dop_rt import Classifier, DopError
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.device_check import ExecutionMode
from dop_rt.utils.cache import get_cache_directory

_WARMUP_CALL_COUNT = 3  # these calls compile the model and capture CUDA graphs
_ROUND_COUNT = 3
_MAX_DECODED_IMAGE_COUNT = 512
_MAX_CALIBRATION_IMAGE_COUNT = 1024
_ENCODER_BATCH_SIZE = 256
_ENCODER_CALLS_PER_ROUND = 10

ImageFunction = Callable[[Any], object]
"""A function that classifies one uint8 array [H, W, 3]."""


def clear_embedding_store() -> None:
    shutil.rmtree(get_cache_directory() / "features", ignore_errors=True)


def _prepare_latency(inputs: BenchmarkInputs, classify: ImageFunction, note: str = "", warm_up: bool = True) -> Measure:
    """Return a measurement of the median latency of `classify`. Without `warm_up`, it first runs when measured."""
    images = inputs.decode_images(_WARMUP_CALL_COUNT + inputs.repeat_count)
    for image in images[:_WARMUP_CALL_COUNT] if warm_up else []:
        classify(image)

    def measure() -> RowResult:
        times = [measure_ms(partial(classify, image), inputs.device) for image in images]
        return RowResult(value=statistics.median(times[_WARMUP_CALL_COUNT:]), unit="ms", note=note)

    return measure


def _prepare_throughput(
    device: torch.device, image_count: int, prepare_round: Callable[[], Callable[[], object]], note: str = ""
) -> Measure:
    """Return a measurement of the best round. `prepare_round()` is not timed, and returns the round's function."""
    prepare_round()()

    def measure() -> RowResult:
        best_ms = min(measure_ms(prepare_round(), device) for _ in range(_ROUND_COUNT))
        return RowResult(value=1000 * image_count / best_ms, unit=THROUGHPUT_UNIT, note=note)

    return measure


class _EncoderBenchmark:
    """An image encoder alone, on a batch that is already on the device.

    Args:
        inputs: The device. The batch is no larger than the number of JPEG files.
        encoder: Maps pixels [B, 3, view_size, view_size] to embeddings.
        view_size: The encoder's input size.
        dtype: The dtype of the pixels.
        activate: Returns the context in which `encoder` must run.
        note: A description of `encoder`.
    """

    def __init__(
        self,
        inputs: BenchmarkInputs,
        encoder: Callable[[Tensor], Tensor],
        view_size: int,
        dtype: torch.dtype,
        activate: Callable[[], AbstractContextManager[Any]],
        note: str,
    ) -> None:
        self._device, self._encoder, self._activate = inputs.device, encoder, activate
        batch_size = min(_ENCODER_BATCH_SIZE, len(inputs.jpeg_paths))
        self._note = f"batch of {batch_size}, {note}"
        with activate():
            self._pixels = torch.empty(batch_size, 3, view_size, view_size, dtype=dtype, device=self._device)
            self._pixels.uniform_(-1, 1)

    def _run_round(self) -> None:
        with self._activate():
            for _ in range(_ENCODER_CALLS_PER_ROUND):
                embeddings = self._encoder(self._pixels)
            if not embeddings.isfinite().all():  # this also waits for the encoder's stream
                raise DopError("the embeddings are not finite")

    def prepare_throughput(self) -> Measure:
        image_count = _ENCODER_CALLS_PER_ROUND * len(self._pixels)
        return _prepare_throughput(self._device, image_count, lambda: self._run_round, self._note)

    def measure_profile(self) -> RowResult:
        """Return the time per batch of each CUDA kernel, or on a CPU of each operator, and their sum."""
        is_cuda = self._device.type == "cuda"
        self._run_round()
        with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if is_cuda else [])]) as profiler:
            self._run_round()
        durations_us = defaultdict(list)
        for event in profiler.events() or []:
            if event.device_type.name.lower() == self._device.type and not event.is_user_annotation:
                durations_us[event.name].append(event.time_range.elapsed_us() if is_cuda else event.self_cpu_time_total)
        if not durations_us:
            raise DopError("torch.profiler recorded no kernel; check that CUPTI is installed and permitted")
        times_ms = {name: sum(values) / 1000 / _ENCODER_CALLS_PER_ROUND for name, values in durations_us.items()}
        kernels = [
            {"name": name, "calls": len(durations_us[name]) / _ENCODER_CALLS_PER_ROUND, "ms": times_ms[name]}
            for name in sorted(times_ms, key=times_ms.__getitem__, reverse=True)
        ]
        return RowResult(value=sum(times_ms.values()), unit="ms", note=self._note, kernels=kernels)


def _make_encoder_rows(prefix: str, make_benchmark: Callable[[], _EncoderBenchmark]) -> tuple[Row, Row]:
    """Return the throughput row and the profile row. Profiling slows later kernel launches, so it must run last."""
    get_benchmark = cache(make_benchmark)
    return (
        Row(f"{prefix}, encoder", lambda: get_benchmark().prepare_throughput()),
        Row(f"{prefix}, encoder profile", lambda: get_benchmark().measure_profile),
    )


class ModelRows:
    """The base of the classes that make one model's rows. `part` stands for `runtime` in the rows' names."""

    def __init__(self, inputs: BenchmarkInputs, model: ModelFiles, runtime: RuntimeConfig, part: str) -> None:
        self._inputs, self._model, self._runtime, self._part = inputs, model, runtime, part


class DopRows(ModelRows):
    """Makes dop-rt's rows for one engine and precision."""

    @cached_property
    def backbone(self) -> Backbone:
        """It is loaded with an explicit mode, which skips the self-test."""
        is_compiled = self._inputs.device.type == "cuda" and not self._runtime.eager
        mode = ExecutionMode.COMPILED if is_compiled else ExecutionMode.EAGER
        return Backbone(ModelSpec(bundle=self._model.bundle), self._runtime, mode)

    @cached_property
    def exit_margin(self) -> float:
        if not self._inputs.calibrates_exit_margin:
            return self.backbone.family.exit_margin
        classifier = Classifier(self._inputs.few_labels, self.backbone, store=False)
        return synthetic_data.calibrate_exit_margin(classifier, self._inputs.jpeg_paths[:_MAX_CALIBRATION_IMAGE_COUNT])

    def make_default_rows(self) -> list[Row]:
        inputs, prefix, label_count = self._inputs, f"dop, {self._part}", len(self._inputs.few_labels)
        encoder_row, profile_row = _make_encoder_rows(prefix, partial(self._make_encoder_benchmark, exact=False))
        return [
            encoder_row,
            Row(f"{prefix}, JPEG files", partial(self._prepare_batches, inputs.jpeg_paths), label_count),
            Row(f"{prefix}, one image", self._prepare_single_image, label_count),
            Row(f"{prefix}, decoded pixels", self._prepare_decoded_batches, label_count),
            profile_row,
        ]

    def make_exact_rows(self) -> list[Row]:
        """The encoder of `--method clip`, which merges no tokens."""
        return list(_make_encoder_rows(f"exact, {self._part}", partial(self._make_encoder_benchmark, exact=True)))

    def make_paper_rows(self) -> list[Row]:
        labels = self._inputs.few_labels
        return [Row(f"paper, {self._part}, one image", partial(self._prepare_paper, labels), len(labels))]

    def make_many_label_paper_rows(self) -> list[Row]:
        name, labels = f"paper, {self._part}, one image, many labels", self._inputs.many_labels
        return [Row(name, partial(self._prepare_paper, labels), len(labels))]

    def make_all_rows(self) -> list[Row]:
        return self.make_paper_rows() + self.make_default_rows()

    def _describe_runtime(self) -> str:
        runner = self.backbone.runner
        return f"{runner.get_encoders().selection}, {runner.ops.name} kernels"

    def _make_encoder_benchmark(self, exact: bool) -> _EncoderBenchmark:
        runner = self.backbone.runner
        encoders = runner.get_encoders(exact)
        encoder = encoders.compiled_image if runner.is_compiled else encoders.image
        dtype, view_size = select_fastest_dtype(runner.device), self.backbone.preprocess.size
        if runner.device.type == "cpu" or encoders.selection.image.target.precision == "fp32":
            dtype = torch.float32
        return _EncoderBenchmark(self._inputs, encoder, view_size, dtype, runner.activate, str(encoders.selection))

    def _make_default_classifier(self) -> Classifier:
        return Classifier(self._inputs.few_labels, self.backbone, exit_margin=self.exit_margin)

    def _prepare_batches(self, sources: Sequence[Any]) -> Measure:
        refined_count = 0

        def classify_sources(classifier: Classifier) -> None:
            nonlocal refined_count
            refined_count = 0
            for prediction in classifier.classify_many(sources):
                if prediction.error:
                    raise DopError(prediction.error)
                refined_count += prediction.views > 1

        def prepare_round() -> Callable[[], None]:
            clear_embedding_store()
            return partial(classify_sources, self._make_default_classifier())

        self._make_default_classifier().warm_up()
        measure_throughput = _prepare_throughput(self._inputs.device, len(sources), prepare_round)

        def measure() -> RowResult:
            result = measure_throughput()
            result.note = f"{refined_count / len(sources):.1%} low-margin, {self._describe_runtime()}"
            return result

        return measure

    def _prepare_decoded_batches(self) -> Measure:
        """The arrays repeat to bound the memory. They are never cache hits, since the store is only for files."""
        image_count = len(self._inputs.jpeg_paths)
        images = self._inputs.decode_images(min(image_count, _MAX_DECODED_IMAGE_COUNT))
        return self._prepare_batches([images[index % len(images)] for index in range(image_count)])

    def _prepare_single_image(self) -> Measure:
        return _prepare_latency(self._inputs, self._make_default_classifier().classify)

    def _prepare_paper(self, labels: list[str]) -> Measure:
        classifier = Classifier(labels, self.backbone, method="paper", tdl_epochs=1)
        return _prepare_latency(self._inputs, classifier.classify, self._describe_runtime())


class BaselineRows(ModelRows):
    """Makes the rows of open_clip, TPT and plain DoP."""

    @cached_property
    def _clip(self) -> ReferenceClip:
        checkpoint, device = self._model.checkpoint, self._inputs.device
        if self._model.config_path:
            open_clip.add_model_config(self._model.config_path)
        return ReferenceClip.load(checkpoint.architecture, checkpoint.weights, device, select_fastest_dtype(device))

    def make_compiled_batch_rows(self) -> list[Row]:
        encoder_row, files_row, _, profile_row = self._make_open_clip_rows("compiled")
        return [encoder_row, files_row, profile_row]

    def make_compiled_single_image_rows(self) -> list[Row]:
        _, _, single_image_row, _ = self._make_open_clip_rows("compiled")
        return [single_image_row]

    def make_eager_rows(self) -> list[Row]:
        return list(self._make_open_clip_rows("eager"))

    def make_tpt_rows(self) -> list[Row]:
        return [self._make_multi_view_row("TPT", self._inputs.few_labels)]

    def make_other_multi_view_rows(self) -> list[Row]:
        return [
            self._make_multi_view_row("plain DoP", self._inputs.few_labels),
            self._make_multi_view_row("TPT", self._inputs.many_labels, ", many labels"),
            self._make_multi_view_row("plain DoP", self._inputs.many_labels, ", many labels"),
        ]

    def _make_multi_view_row(self, method: str, labels: list[str], suffix: str = "") -> Row:
        def prepare() -> Measure:
            classify = gpu_baselines.make_multi_view_classifier(method, self._clip, labels)
            # Many labels take tens of gigabytes, which are not available while other tasks are being prepared.
            return _prepare_latency(self._inputs, classify, warm_up=False)

        return Row(f"{method}, one image{suffix}", prepare, len(labels))

    def _make_open_clip_rows(self, mode: str) -> tuple[Row, Row, Row, Row]:
        inputs, clip, prefix = self._inputs, self._clip, f"open_clip, {mode}"
        labels, paths = inputs.few_labels, inputs.jpeg_paths
        baseline = gpu_baselines.OpenClipBaseline(clip, labels, paths, compiled=mode == "compiled")
        view_size, dtype = clip.preprocess(Image.new("RGB", (8, 8))).shape[-1], clip.autocast_dtype
        encoder_row, profile_row = _make_encoder_rows(
            prefix,
            partial(_EncoderBenchmark, inputs, baseline.batch_encoder, view_size, dtype, torch.no_grad, str(dtype)),
        )
        prepare_files = partial(_prepare_throughput, inputs.device, len(paths), lambda: baseline.classify_files)
        return (
            encoder_row,
            Row(f"{prefix}, JPEG files", prepare_files, len(labels)),
            Row(f"{prefix}, one image", partial(_prepare_latency, inputs, baseline.classify_image), len(labels)),
            profile_row,
        )


def make_kernel_rows(inputs: BenchmarkInputs) -> list[Row]:
    """Return a row for every Triton kernel and for its PyTorch definition. A CPU has only the latter."""
    device, label_count = inputs.device, len(inputs.many_labels)
    if device.type == "cuda" and (triton_error := get_triton_error(device)):
        raise DopError(f"Triton cannot run: {triton_error}")

    def prepare_call(call: Callable[[], object]) -> Measure:
        call()  # compiles the kernel
        return lambda: RowResult(
            value=statistics.median(measure_ms(call, device) for _ in range(inputs.repeat_count)), unit="ms"
        )

    implementations = list(dict.fromkeys([get_ops(device), TORCH_OPS]))
    call_iterators = [gpu_baselines.iter_kernel_calls(ops, device, label_count) for ops in implementations]
    return [
        Row(f"{name}, {ops.name}", partial(prepare_call, call), label_count)
        for kernel_calls in zip(*call_iterators, strict=True)
        for ops, (name, call) in zip(implementations, kernel_calls, strict=True)
    ]
