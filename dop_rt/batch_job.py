"""The batch classification job: scan the input paths, classify the images that need a row, and write the rows."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tqdm import tqdm

from dop_rt.classifier import Classifier
from dop_rt.config import ClassifierConfig
from dop_rt.data.content_id import compute_source_content_id, format_content_id
from dop_rt.data.input_scanner import ScannedImage, ScannedInput, expand_shards, iter_images
from dop_rt.data.locations import is_url, split_member_path
from dop_rt.data.shards.buffered_source import RemoteImage
from dop_rt.data.shards.member import ShardMember
from dop_rt.data.shards.shard import Shard
from dop_rt.data.source_lookup import find_source
from dop_rt.data.sources import ImageSource
from dop_rt.errors import ImageError
from dop_rt.results import RunMetadata
from dop_rt.results.formats import Row
from dop_rt.results.input_scan import InputScan as InputScan
from dop_rt.results.input_scan import format_skipped
from dop_rt.results.output import ResultsOutput, ResumeCounts
from dop_rt.runtime.embedding_sampler import EmbeddingSampler
from dop_rt.utils.cpu import freeze_gc
from dop_rt.utils.logging import make_progress_bar

ImageFiles = Iterator[ScannedImage]
Worker = Callable[[ImageFiles], Iterable[list[Row]]]
"""Classifies images and yields batches of rows in input order."""


@dataclass(frozen=True)
class ScanInputs:
    """What a scan reads, in a form that can be scanned repeatedly and sent to a Ray worker."""

    paths: Sequence[str] = ()
    exclude_patterns: Sequence[str] = ()
    image_column: str | None = None


@dataclass(frozen=True)
class ShardWorker:
    """A worker that receives whole shards, and returns the rows that `classify_inputs` would."""

    classify_inputs: Callable[[Iterator[ScannedInput]], Iterable[list[Row]]]


@dataclass
class RunSummary:
    """The statistics of a run. `str()` formats the summary line."""

    action: str = "classified"
    classified: int = 0
    failed: int = 0
    view_count: int = 0
    resume_counts: ResumeCounts = field(default_factory=ResumeCounts)
    skipped: Counter[str] = field(default_factory=Counter)
    start_time: float = field(default_factory=time.perf_counter)

    def add_rows(self, rows: list[Row]) -> None:
        error_count = sum("error" in row for row in rows)
        self.classified += len(rows) - error_count
        self.failed += error_count
        self.view_count += sum(row.get("views", 0) for row in rows)

    def __str__(self) -> str:
        elapsed_seconds = time.perf_counter() - self.start_time
        parts = [f"{self.classified:,} {self.action} in {elapsed_seconds:.1f} s"]
        if self.classified:
            ms_per_image = 1000 * elapsed_seconds / self.classified
            views = f", {self.view_count / self.classified:.1f} views/image" if self.view_count else ""
            decimals = 0 if ms_per_image >= 10 else 2
            parts[0] += f" ({ms_per_image:.{decimals}f} ms/image{views})"
        counts = {
            "failed": self.failed,
            "new": self.resume_counts.new,
            "changed": self.resume_counts.changed,
            "reclassified" if self.action == "classified" else f"{self.action} again": self.resume_counts.reclassified,
            "removed": self.resume_counts.removed,
            "already done": self.resume_counts.up_to_date,
            "edited labels kept": self.resume_counts.edited_labels,
        }
        parts += [f"{count:,} {description}" for description, count in counts.items() if count]
        if self.skipped:
            parts.append(format_skipped(self.skipped))
        return ", ".join(parts)


def build_classifier(config: ClassifierConfig, inputs: ScanInputs) -> Classifier:
    """Build the classifier of a run. If `config.needs_adaptation`, it adapts to the images in `inputs`."""
    classifier = Classifier.from_config(config, iter_images(inputs.paths, inputs.exclude_patterns, inputs.image_column))
    freeze_gc()
    return classifier


def describe_run(classifier: Classifier) -> RunMetadata:
    """Return the part of the sidecar that `classifier` determines."""
    output = classifier.config.output
    return RunMetadata(
        get_run_id(classifier),
        list(classifier.labels),
        output.multi_label,
        output.min_score,
        output.min_cosine,
        key_parts=classifier.key_parts,
        example_label_counts=frozenset(map(len, classifier.pipeline.example_labels)),
    )


def get_run_id(classifier: Classifier) -> str:
    """Return the rows' `run`, which identifies `classifier`."""
    adaptation_key = classifier.adaptation.key
    return classifier.key_parts.compute_base_run_id() + (f"-{adaptation_key[:6]}" if adaptation_key else "")


def classify_to_rows(
    classifier: Classifier, files: Iterable[ScannedImage], sampler: EmbeddingSampler | None = None
) -> Iterator[list[Row]]:
    """Classify `files` and yield batches of rows in input order. `sampler` samples the images' embeddings."""
    run_id = get_run_id(classifier)
    for batch in classifier.classify_batches(files, sampler):
        rows = [prediction.to_dict(keep_array=True) for prediction in batch]
        for row, prediction in zip(rows, batch, strict=True):
            if not prediction.error:
                row["run"] = run_id
            if prediction.sha256:
                row["content"] = format_content_id(prediction.sha256)
        yield rows


def classify_inputs(worker: Worker, inputs: Iterable[ScannedInput]) -> Iterator[list[Row]]:
    """Run `worker` on the images of `inputs`, and add to each row what only the image's source knows."""
    pending_images = deque[ScannedImage]()

    def iter_tracked_images() -> ImageFiles:
        for image in expand_shards(inputs):
            pending_images.append(find_source(image) if isinstance(image, str) and split_member_path(image) else image)
            yield pending_images[-1]

    for rows in worker(iter_tracked_images()):
        for row in rows:
            if isinstance(image := pending_images.popleft(), ImageSource):
                _add_source_fields(row, image)
        yield rows


def _add_source_fields(row: Row, source: ImageSource) -> None:
    row |= source.get_row_fields()
    if "error" not in row and "content" not in row:  # the embedding store is off
        with suppress(OSError, ImageError):
            row["content"] = compute_source_content_id(source)
    # Another attempt may overcome a failure of the storage or a lack of memory, so such a row must not count as done.
    if isinstance(source, ShardMember) and not source.has_read_error and "memory" not in row.get("error", ""):
        row["stamp"] = source.stamp


def classify_files(
    worker: Worker | ShardWorker, scan: InputScan, output: ResultsOutput, input_paths: Sequence[str] = ()
) -> RunSummary:
    """Classify the images of `scan` that have no up-to-date row, and write their rows to `output`.

    Args:
        worker: Classifies the images.
        scan: The images.
        output: The destination of the rows.
        input_paths: The paths of `scan`, if they can be scanned a second time to compute the progress bar's total.
    """
    summary = RunSummary(resume_counts=output.resume_counts, skipped=scan.scanner.files.skipped)
    with make_progress_bar("images", unit="image") as progress_bar:
        if input_paths and not progress_bar.disable and not any(map(is_url, input_paths)):
            arguments = (progress_bar, InputScan(input_paths, scan.scanner.exclude_patterns), output)
            threading.Thread(target=_set_progress_total, args=arguments, daemon=True).start()
        hide_progress_bar = progress_bar.external_write_mode if output.is_terminal else nullcontext
        classify = worker.classify_inputs if isinstance(worker, ShardWorker) else partial(classify_inputs, worker)
        for rows in classify(_claim_inputs(scan, output)):
            with hide_progress_bar():
                output.write_rows(rows)
            summary.add_rows(rows)
            progress_bar.update(len(rows))
    output.finish(scan.input_directories | scan.scanner.remote_directories)
    summary.failed += output.resume_counts.failed
    return summary


def _claim_inputs(scan: InputScan, output: ResultsOutput) -> Iterator[ScannedInput]:
    """Yield the inputs of `scan` that lack up-to-date rows."""
    for item, path, file in scan:
        if isinstance(item, Shard):
            if shard := output.claim_shard(item, file):
                yield shard
        elif output.claim_image(path, file, item.stamp if isinstance(item, RemoteImage) else ""):
            yield item


def _set_progress_total(progress_bar: "tqdm[Any]", scan: InputScan, output: ResultsOutput) -> None:
    total = 0
    for item, _, file in scan:
        if isinstance(item, Shard):  # counting its images would open it
            return
        total += output.needs_row(file)
    progress_bar.total = total
