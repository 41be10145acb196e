"""Runs a batch job on Ray Data: each worker has one classifier, and rows return in order. The driver loads no model."""

import logging
import math
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from itertools import batched, groupby
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any, NamedTuple

from dop_rt.batch_job import (
    ScanInputs,
    ShardWorker,
    build_classifier,
    describe_run,
)
from dop_rt.config import ClassifierConfig, RuntimeConfig
from dop_rt.data.input_scanner import ScannedInput
from dop_rt.data.shards.shard import Shard
from dop_rt.distributed.actor import ClassifierActor
from dop_rt.engines.candidates import resolve_device
from dop_rt.errors import DopError, UsageError, format_error
from dop_rt.results import RunMetadata
from dop_rt.results.formats import Row
from dop_rt.utils.crash_counter import CrashCounter
from dop_rt.utils.logging import logger

if TYPE_CHECKING:
    import ray  # otherwise imported on use, after `_connect` has set the variables that Ray reads on import

LOCAL_ADDRESS = "local"

_DEFAULT_CPUS_PER_WORKER = 4
_CPU_TASK_SIZE, _GPU_TASK_SIZE = 64, 2048  # files in a task, which a killed worker repeats and a killed run loses


class WorkerResources(NamedTuple):
    worker_count: int
    cpu_count: int  # of each worker
    gpu_count: int  # of each worker


class _BuildReport(NamedTuple):
    result: RunMetadata | DopError
    log_records: list[tuple[int, str]]  # level and message, which the driver logs again


def _build_on_worker(
    config: ClassifierConfig, paths: ScanInputs, working_directory: str
) -> tuple[_BuildReport, bytes | None]:
    """Return a report and the pickled classifier. The `run` id depends on the precision of the workers' hardware."""
    log_buffer = BufferingHandler(sys.maxsize)
    logger.handlers, logger.propagate = [log_buffer], False
    logger.setLevel(logging.INFO)
    with suppress(OSError):  # a node need not have the directory if every path is absolute
        os.chdir(working_directory)
    result: RunMetadata | DopError
    try:
        classifier = build_classifier(config, paths)
        result, pickled_classifier = describe_run(classifier), pickle.dumps(classifier)
    except DopError as error:
        result, pickled_classifier = error, None
    log_records = [(record.levelno, record.getMessage()) for record in log_buffer.buffer]
    return _BuildReport(result, log_records), pickled_classifier


class _RowsOnlyStdout:
    """A `sys.stdout` that sends text to standard error. Rows are written to its `buffer`, which is unchanged.

    Ray prints a worker's crash to `sys.stdout` from a background thread, even with `log_to_driver=False`.
    """

    def __init__(self) -> None:
        self._stdout = sys.stdout
        self.write = sys.stderr.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


def _set_privacy_variables(address: str) -> None:
    """Set the environment variables that Ray reads on import.

    Raises:
        DopError: Ray has already been imported without them.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Under `uv run`, Ray uploads the whole working directory by default.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0"),
    }
    if address == LOCAL_ADDRESS:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # binds Ray's processes to loopback, on Linux too
    if sys.modules.get("ray") and not variables.items() <= os.environ.items():
        raise DopError("Ray was imported before its privacy settings were applied; run dop-rt in a separate process")
    os.environ.update(variables)


def _start_local_cluster(options: dict[str, Any]) -> None:
    """Start a cluster that queries no cloud metadata address.

    Ray's API server queries three clouds' addresses even with usage statistics and the dashboard disabled. No public
    setting prevents that, so the private method that starts it is replaced. If a release renames the method, this
    fails before any process starts.
    """
    import ray
    from ray._private.node import Node

    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        # On a host with a TPU, detecting its type would query Google's metadata address.
        ray.init(LOCAL_ADDRESS, include_dashboard=False, resources={"TPU": 0}, **options)
    finally:
        Node.start_api_server = start_api_server


@contextmanager
def _connect(address: str) -> Iterator[None]:
    """Configure Ray, import it, and connect to the cluster at `address` for the duration of the context."""
    _set_privacy_variables(address)

    import ray

    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address == LOCAL_ADDRESS:
            _start_local_cluster(options)
        else:
            ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        hint = "check the address, or use --ray local"
        raise DopError(f"cannot reach Ray at {address} ({format_error(error)}); {hint}") from error
    try:
        yield
    finally:
        ray.shutdown()


def allocate_resources(
    nodes: Sequence[dict[str, float]], worker_count: int | None, runtime: RuntimeConfig
) -> WorkerResources:
    """Divide the CPUs and GPUs of `nodes` among `worker_count` workers, or among a default number.

    Raises:
        UsageError: The cluster cannot fit that many workers.
    """
    node_sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    prefers_gpu = runtime.device == "auto" and not runtime.needs_cpu and any(gpus for _, gpus in node_sizes)
    uses_gpu = runtime.device.startswith("cuda") or prefers_gpu

    def count_slots(cpu_count: int) -> int:
        return sum(min(cpus // cpu_count, gpus) if uses_gpu else cpus // cpu_count for cpus, gpus in node_sizes)

    worker_count = worker_count or max(1, count_slots(1 if uses_gpu else _DEFAULT_CPUS_PER_WORKER))
    if count_slots(1) < worker_count:
        requirement = "a GPU and a CPU" if uses_gpu else "a CPU"
        raise UsageError(f"each worker needs {requirement}, and the cluster fits {count_slots(1)}, not {worker_count}")
    max_node_cpus, _ = max(node_sizes)
    cpu_count = max(count for count in range(1, max_node_cpus + 1) if count_slots(count) >= worker_count)
    return WorkerResources(worker_count, cpu_count, int(uses_gpu))


def _restrict_visible_gpus(device: str, address: str) -> None:
    """Each worker sees its own GPU as cuda:0, so `cuda:N` must be the only GPU that Ray finds."""
    if address != LOCAL_ADDRESS:
        logger.warning("Ray chooses each worker's GPU, so --device %s is treated as cuda", device)
        return
    index, visible_devices = resolve_device(device).index, os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices.split(",")[index] if visible_devices else str(index)


def make_worker_config(config: ClassifierConfig, resources: WorkerResources) -> ClassifierConfig:
    """Return `config` with the device and thread count of one worker."""
    runtime = config.runtime
    device = runtime.device.partition(":")[0] if resources.gpu_count else "cpu"
    return replace(config, runtime=replace(runtime, device=device, threads=runtime.threads or resources.cpu_count))


@contextmanager
def start_workers(
    config: ClassifierConfig, paths: ScanInputs, address: str, worker_count: int | None
) -> Iterator[tuple[RunMetadata, ShardWorker]]:
    """Connect to Ray and build the classifier once, on a worker.

    Args:
        config: The classifier's options.
        paths: The files and directories to adapt to, if `config.needs_adaptation`.
        address: A cluster's address, or "local" to start one.
        worker_count: The default is one for each GPU, or for every four CPUs.

    Yields:
        The run's metadata, and a worker that classifies files and shards on the cluster.

    Raises:
        DopError: The cluster cannot be reached, or the classifier cannot be built.
    """
    if ":" in config.runtime.device:
        _restrict_visible_gpus(config.runtime.device, address)
    with redirect_stdout(_RowsOnlyStdout()), _connect(address):
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        resources = allocate_resources(nodes, worker_count, config.runtime)
        logger.info("Ray: %d workers, each with %d CPUs and %d GPUs", *resources)
        # With max_calls=1 the process exits after the task, which frees its GPU memory.
        as_task = ray.remote(num_cpus=resources.cpu_count, num_gpus=resources.gpu_count, num_returns=2, max_calls=1)
        worker_config = make_worker_config(config, resources)
        report_ref, classifier_ref = as_task(_build_on_worker).remote(worker_config, paths, os.getcwd())
        try:
            result, log_records = ray.get(report_ref)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
            hint = "check the worker's memory limit, and the images of --examples and --adapt"
            raise DopError(f"a Ray worker crashed repeatedly while building the classifier; {hint}") from error
        for level, message in log_records:
            logger.log(level, "%s", message)
        if isinstance(result, DopError):
            raise result
        crash_counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(CrashCounter).remote()
        yield result, ShardWorker(_ClusterWorker(resources, classifier_ref, result.run, crash_counter))


def split_into_tasks(inputs: Sequence[ScannedInput], resources: WorkerResources) -> list[Sequence[ScannedInput]]:
    """Return one task for each shard, and one for each batch of consecutive files."""
    file_count = sum(not isinstance(item, Shard) for item in inputs)
    max_task_size = _GPU_TASK_SIZE if resources.gpu_count else _CPU_TASK_SIZE
    task_size = min(max_task_size, math.ceil(file_count / resources.worker_count))
    groups = groupby(inputs, key=lambda item: isinstance(item, Shard))
    return [task for is_shard, items in groups for task in batched(items, 1 if is_shard else task_size)]


@dataclass(frozen=True)
class _ClusterWorker:
    resources: WorkerResources
    classifier_ref: "ray.ObjectRef[bytes]"
    run_id: str
    crash_counter: Any  # the handle of a `CrashCounter` actor

    def __call__(self, inputs: Iterator[ScannedInput]) -> Iterator[list[Row]]:
        if not (tasks := split_into_tasks(list(inputs), self.resources)):
            return
        for batch in self._build_dataset(tasks).iter_batches(batch_size=None, prefetch_batches=0):
            for rows in map(pickle.loads, batch["rows"]):
                if isinstance(rows, str):
                    raise DopError(f"a Ray worker failed: {rows}")
                yield rows

    def _build_dataset(self, tasks: Sequence[Sequence[ScannedInput]]) -> Any:
        import ray.data

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        worker_count, cpu_count, gpu_count = self.resources
        items = [{"task": pickle.dumps(indexed_task)} for indexed_task in enumerate(tasks)]
        return ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            ClassifierActor,
            # Ray does not resolve a reference inside a list, so the driver never fetches the classifier.
            fn_constructor_args=([self.classifier_ref], self.run_id, os.getcwd(), self.crash_counter),
            compute=ray.data.ActorPoolStrategy(size=worker_count),
            batch_size=None,
            num_cpus=cpu_count,
            num_gpus=gpu_count,
        )
