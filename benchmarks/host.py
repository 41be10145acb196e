"""Measure the host overhead of a GPU run, without a GPU: python -m benchmarks.host

Images take the GPU code path, with view rendering, image encoding and VDL replaced by stubs that return immediately.
The remaining host time limits the throughput on any GPU. It excludes real kernel launches, and includes the small
matrix products that would run on the GPU.
"""

import os
import shutil
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import torch
from torch import Tensor

from benchmarks import synthetic_data
from benchmarks.random_models import TINY_CLIP_CONFIG, save_random_model
from benchmarks.timing import describe_machine
from dop_kernels import TORCH_OPS
from dop_rt import Classifier
from dop_rt.config import RuntimeConfig
from dop_rt.data import pinned_memory, preprocess
from dop_rt.engines.parity_check import ParityCheckedEncoder
from dop_rt.models.layers import l2_normalize
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.model_runner import ModelRunner
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.cpu import freeze_gc

_EMBEDDING_DIM = 768
_BATCH_SIZE = 256
_ROUND_COUNT = 6
_MODEL_CONFIG = TINY_CLIP_CONFIG | {
    "embed_dim": _EMBEDDING_DIM,
    "vision_cfg": TINY_CLIP_CONFIG["vision_cfg"] | {"image_size": 224, "patch_size": 56},
}


def _make_encoder_stub(encode: Callable[..., Tensor] = ParityCheckedEncoder.__call__) -> Callable[..., Tensor]:
    """Return a replacement for `ParityCheckedEncoder.__call__` that gives constant embeddings for images.

    Text inputs, which are the calls with `indices`, still go to `encode`.
    """
    embeddings = l2_normalize(torch.randn(_BATCH_SIZE, _EMBEDDING_DIM))
    return lambda self, values, *indices: encode(self, values, *indices) if indices else embeddings[: len(values)]


def _measure_round(classifier: Classifier, sources: Sequence[Any]) -> list[float]:
    """Return the main thread's CPU time, all threads' CPU time and the wall time in µs/image, with an empty store."""
    shutil.rmtree(get_cache_directory() / "features", ignore_errors=True)
    new_classifier = Classifier(classifier.labels, classifier.backbone, method=classifier.settings)
    clocks = (time.thread_time, time.process_time, time.perf_counter)
    start_times = [clock() for clock in clocks]
    deque(new_classifier.classify_many(sources), 0)
    return [1e6 * (clock() - start) / len(sources) for clock, start in zip(clocks, start_times, strict=True)]


def _run_row(name: str, classifier: Classifier, sources: Sequence[Any]) -> None:
    """Print the mean times of `_ROUND_COUNT` rounds after one warm-up round. A median would hide GC pauses."""
    _, *rounds = (_measure_round(classifier, sources) for _ in range(1 + _ROUND_COUNT))
    main_thread_us, all_threads_us, wall_us = map(statistics.mean, zip(*rounds, strict=True))
    click.echo(f"{name:<28}{main_thread_us:>13.1f}{all_threads_us:>13.1f}{wall_us:>11.1f}")


@click.command(help=__doc__)
@click.option("--images", "image_count", default=4096, show_default=True, help="Images per round.")
def main(image_count: int) -> None:
    images = synthetic_data.make_images(image_count)

    # The buffers are reused, as torch reuses pinned memory.
    pinned_buffers = cycle(torch.ones(pinned_memory._BLOCK_BYTES, dtype=torch.uint8) for _ in range(8))

    def get_truncated_spans(pinned_images: Any) -> Any:
        """Keep one byte per span: a GPU copies the pixels by DMA, at no cost to the host."""
        spans, offsets = pinned_memory.merge_spans(pinned_images)
        return [span[:1] for span in spans], offsets

    click.echo(describe_machine(torch.device("cpu")))
    click.echo(f"\n{'µs/image':<28}{'main thread':>13}{'all threads':>13}{'wall time':>11}")
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        patch.dict(os.environ, DOP_RT_CACHE=temp_directory),
        patch.object(ModelRunner, "run_vdl", lambda self, text, settings, tokens, views, anchor, prompts: anchor),
        patch.object(ParityCheckedEncoder, "__call__", _make_encoder_stub()),
        patch.object(preprocess, "merge_spans", get_truncated_spans),
        patch.object(pinned_memory.PinnedMemoryPool, "_allocate_block", lambda *_: next(pinned_buffers)),
    ):
        backbone_name = save_random_model(Path(temp_directory), "host", _MODEL_CONFIG)
        bundle = synthetic_data.write_minimal_bundle(backbone_name, Path(temp_directory, "bundle"))
        backbone = Backbone.load(None, bundle, RuntimeConfig("torch", "cpu", "fp32", _BATCH_SIZE))
        torch.set_num_threads(1)  # idle intra-op threads spin-wait, which costs CPU time that a GPU run does not have
        backbone.runner.is_asynchronous = True
        backbone.runner.ops = TORCH_OPS._replace(render_views=lambda _, images, crops, __: crops)
        calibration_classifier = Classifier(synthetic_data.make_labels(7), backbone, tdl=False)
        exit_margin = synthetic_data.calibrate_exit_margin(calibration_classifier, images[:_BATCH_SIZE])
        classifier = Classifier(calibration_classifier.labels, backbone, tdl=False, exit_margin=exit_margin)
        jpeg_paths = synthetic_data.write_jpegs(images, Path(temp_directory))
        _run_row("decoded pixels", classifier, images)
        freeze_gc()  # as `dop-rt classify` does
        _run_row("decoded pixels, gc.freeze()", classifier, images)
        _run_row("JPEG files, gc.freeze()", classifier, jpeg_paths)


if __name__ == "__main__":
    main()
