"""Lists the tasks of `benchmarks.gpu`, most important first."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_inputs import BenchmarkInputs, BenchmarkModel, ModelFiles
from benchmarks.gpu_process_rows import ProcessRows
from benchmarks.gpu_rows import BaselineRows, DopRows, ModelRows, make_kernel_rows
from benchmarks.gpu_scheduler import Row, RowFactory, Task
from dop_rt.config import RuntimeConfig
from dop_rt.engines.candidates import list_candidates
from dop_rt.errors import EngineError

HIGH_PRIORITY, _MEDIUM_PRIORITY, _LOW_PRIORITY = range(3)

_RUNTIME_OPTIONS: dict[str, dict[str, Any]] = {  # --part -> options of `RuntimeConfig`
    "fp8": {"precision": "fp8"},
    "eager": {"eager": True},
    "tensorrt": {"engine": "tensorrt"},
    "onnxruntime": {"engine": "onnxruntime"},
}


class _TaskSpec(NamedTuple):
    """A task that runs for each model.

    Attributes:
        make_rows: A method of `rows_class`.
        is_for_paper_model: Whether the task matters most for the paper's model, instead of the default one. For every
            other model, it has low priority.
    """

    part: str
    name: str
    rows_class: type[ModelRows]
    make_rows: Callable[[Any], list[Row]]
    is_for_paper_model: bool = False


_TARGET_SPECS = (
    _TaskSpec("torch", "dop, torch", DopRows, DopRows.make_default_rows),
    _TaskSpec("open_clip", "open_clip, compiled", BaselineRows, BaselineRows.make_compiled_batch_rows),
    _TaskSpec("fp8", "dop, fp8", DopRows, DopRows.make_default_rows),
    _TaskSpec("torch", "exact, torch", DopRows, DopRows.make_exact_rows),
    _TaskSpec("torch", "paper, torch", DopRows, DopRows.make_paper_rows, True),
    _TaskSpec("baselines", "TPT", BaselineRows, BaselineRows.make_tpt_rows, True),
    _TaskSpec("startup", "new process", ProcessRows, ProcessRows.make_startup_rows),
)
_OTHER_SPECS = (
    _TaskSpec("torch", "paper, torch, many labels", DopRows, DopRows.make_many_label_paper_rows, True),
    _TaskSpec("self-test", "self-test", ProcessRows, ProcessRows.make_self_test_rows),
    _TaskSpec(
        "open_clip", "open_clip, compiled, one image", BaselineRows, BaselineRows.make_compiled_single_image_rows
    ),
    _TaskSpec("open_clip", "open_clip, eager", BaselineRows, BaselineRows.make_eager_rows),
    *(_TaskSpec(part, part, DopRows, DopRows.make_all_rows) for part in ("eager", "tensorrt", "onnxruntime")),
    _TaskSpec("baselines", "plain DoP and TPT", BaselineRows, BaselineRows.make_other_multi_view_rows, True),
)
PARTS = (*dict.fromkeys(spec.part for spec in _TARGET_SPECS + _OTHER_SPECS), "kernels")


def _make_runtime(part: str, device: torch.device) -> RuntimeConfig:
    options: dict[str, Any] = {"engine": "torch", "device": str(device)}
    return RuntimeConfig(**options | _RUNTIME_OPTIONS.get(part, {}))


def get_unavailable_reason(part: str, device: torch.device) -> str | None:
    """Return why `part` cannot run on this machine, or None if it can."""
    if part == "self-test" and device.type != "cuda":
        return "only a GPU has a self-test"
    try:
        return list_candidates(_make_runtime(part, device))[0].unavailable_reason
    except EngineError as error:
        return str(error)


def select_paper_model(models: Sequence[BenchmarkModel]) -> BenchmarkModel:
    """Return the first CLIP, which is the family that the paper measures, or else the first model."""
    return ([model for model in models if model.is_clip] or models)[0]


def list_tasks(
    parts: Sequence[str], models: Sequence[BenchmarkModel], get_inputs: Callable[[], BenchmarkInputs], directory: Path
) -> list[Task]:
    """Return the tasks of `parts` in order of priority. A model's files are written when its first task starts.

    Args:
        parts: Values of `PARTS`.
        models: The first is the default model.
        get_inputs: Returns the images and labels.
        directory: The parent directory of the models' files.
    """
    paper_model = select_paper_model(models)

    @cache
    def get_model_files(model: BenchmarkModel) -> ModelFiles:
        return model.write_files(Path(mkdtemp(dir=directory)))

    def write_inputs(spec: _TaskSpec, model: BenchmarkModel) -> RowFactory:
        inputs = get_inputs()
        rows = spec.rows_class(inputs, get_model_files(model), _make_runtime(spec.part, inputs.device), spec.part)
        return partial(spec.make_rows, rows)

    tasks = []
    if "kernels" in parts:
        tasks.append(Task("kernels", "", _MEDIUM_PRIORITY, lambda: partial(make_kernel_rows, get_inputs())))
    for spec in _TARGET_SPECS + _OTHER_SPECS:
        for model in models if spec.part in parts else []:
            priority = _LOW_PRIORITY
            if model == (paper_model if spec.is_for_paper_model else models[0]):
                priority = HIGH_PRIORITY if spec in _TARGET_SPECS else _MEDIUM_PRIORITY
            tasks.append(Task(spec.name, model.name, priority, partial(write_inputs, spec, model)))
    return sorted(tasks, key=lambda task: task.priority)
