"""The Ray actor that classifies one task, a shard or a batch of files, per call."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from dop_rt.batch_job import classify_inputs, classify_to_rows, get_run_id
from dop_rt.classifier import Classifier
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.input_scanner import ScannedImage, ScannedInput, expand_shards
from dop_rt.data.locations import is_url, redact_url
from dop_rt.data.shards.buffered_source import FailedSource
from dop_rt.data.shards.shard import Shard
from dop_rt.errors import DopError
from dop_rt.results.formats import Row
from dop_rt.utils.cpu import freeze_gc

if TYPE_CHECKING:
    import ray

_MAX_FILE_CRASHES = 2  # one crash may be a preemption
_MAX_LOAD_CRASHES = 3
_CRASH_MESSAGE = "the Ray worker crashed repeatedly on this file; check the file, and the worker's memory limit"


def _make_crashed_input(item: ScannedInput) -> ScannedImage:
    """Return an input that gives the error row of `item` without reading it."""
    if isinstance(item, Shard):
        return FailedSource(item.path, _CRASH_MESSAGE, {"shard": item.path})
    if isinstance(item, str):
        return PreloadedImage(redact_url(item), _CRASH_MESSAGE)
    if isinstance(item, PreloadedImage):
        return item
    return FailedSource(str(item.key), _CRASH_MESSAGE, item.get_row_fields())


class ClassifierActor:
    """Classifies the inputs of one task per call, and isolates an image that crashes the process.

    Ray restarts a crashed actor and retries its task without limit, so the attempts are counted in another actor.
    Tasks and rows travel pickled, because Arrow cannot hold a file name that is not UTF-8.
    """

    def __init__(
        self, classifier_refs: "list[ray.ObjectRef[bytes]]", run_id: str, working_directory: str, crash_counter: Any
    ) -> None:
        (self._classifier_ref,) = classifier_refs
        self._run_id = run_id
        self._working_directory = working_directory
        self._crash_counter = crash_counter
        self._classifier: Classifier | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            return {"rows": [pickle.dumps(self._run_task(*pickle.loads(task))) for task in batch["task"]]}
        except DopError as error:  # returned as a string, because Ray would wrap it in tracebacks
            return {"rows": [pickle.dumps(str(error))]}

    @contextmanager
    def _count_crashes(self, *key: object) -> Iterator[int]:
        """Yield the number of times that a process has died in the block with this `key`."""
        import ray

        yield ray.get(self._crash_counter.begin_attempt.remote(key))
        ray.get(self._crash_counter.finish_attempt.remote(key))

    def _run_task(self, task_index: int, inputs: Sequence[ScannedInput]) -> list[Row]:
        """Classify `inputs` together. If that has crashed before, classify each image separately."""
        if not self._classifier:
            with self._count_crashes(task_index, "load") as crash_count:
                if crash_count >= _MAX_LOAD_CRASHES:
                    raise DopError(
                        "it crashed repeatedly while loading the model; check its memory, or lower --workers"
                    )
                self._classifier = self._load_classifier()
        with self._count_crashes(task_index) as crash_count:
            if not crash_count:
                return self._classify(inputs)
            with self._count_crashes(task_index, "list") as crash_count:
                can_list = crash_count < _MAX_FILE_CRASHES
                images = list(expand_shards(inputs) if can_list else map(_make_crashed_input, inputs))
            return [self._classify_isolated_image(task_index, index, image) for index, image in enumerate(images)]

    def _classify_isolated_image(self, task_index: int, image_index: int, image: ScannedImage) -> Row:
        with self._count_crashes(task_index, image_index) as crash_count:
            (row,) = self._classify([image if crash_count < _MAX_FILE_CRASHES else _make_crashed_input(image)])
            return row

    def _load_classifier(self) -> Classifier:
        import ray

        classifier: Classifier = pickle.loads(ray.get(self._classifier_ref))
        if get_run_id(classifier) != self._run_id:
            raise DopError(
                "its weights, precision or dop-rt version differ from the other workers'; "
                "install the same on every node, and set --engine and --precision"
            )
        freeze_gc()
        return classifier

    def _classify(self, inputs: Sequence[ScannedInput]) -> list[Row]:
        """Paths are resolved against the driver's working directory. A task with paths has one row for each input."""
        assert self._classifier
        resolved_inputs = [
            os.path.join(self._working_directory, item) if isinstance(item, str) and not is_url(item) else item
            for item in inputs
        ]
        batches = classify_inputs(partial(classify_to_rows, self._classifier), resolved_inputs)
        rows = [row for batch in batches for row in batch]
        for row, item in zip(rows, inputs, strict=False):
            if isinstance(item, str) and not is_url(item):
                if "shard" in row:
                    row["shard"] = item.removesuffix(row["path"].removeprefix(row["shard"]))
                row["path"] = item
        return rows
