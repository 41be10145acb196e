import json
import multiprocessing
import os
import re
import runpy
import shutil
import statistics
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from benchmarks import gpu, gpu_process_rows, gpu_report, gpu_rows, gpu_scheduler, gpu_tasks, host, synthetic_data
from benchmarks.gpu_inputs import BenchmarkModel
from benchmarks.gpu_report import Report, RowResult
from benchmarks.gpu_scheduler import Row, Task, TaskScheduler
from dop_rt.config import RuntimeConfig, TdlConfig
from dop_rt.engines.parity_check import ParityCheckedEncoder
from dop_rt.runtime.device_check import ExecutionMode, SelfTest, SelfTestResult

SMALL_RUN_OPTIONS = ["--device=cpu", "--images=4", "--many-labels=3", "--repeats=1", "--together"]


@pytest.fixture(autouse=True)
def torch_only_environment(monkeypatch, empty_cache, clip_checkpoint, siglip_checkpoint):
    """Make every engine but torch unimportable, and skip compilation, repetitions and TDL to save time."""
    for name in ("onnx", "onnxscript", "onnxruntime", "openvino", "tensorrt"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "dop_rt.engines.onnxruntime_engine", raising=False)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    monkeypatch.setattr(gpu_rows, "_WARMUP_CALL_COUNT", 0)
    monkeypatch.setattr(gpu_rows, "_ROUND_COUNT", 1)
    monkeypatch.setattr(gpu_rows, "_ENCODER_CALLS_PER_ROUND", 1)
    monkeypatch.setattr("dop_rt.runtime.priors.TdlConfig", lambda: TdlConfig(tdl=False))


@pytest.fixture
def run_benchmark(tmp_path):
    """Return a function from options to the command's result and the content of its JSON file."""

    def run(*options):
        arguments = [*SMALL_RUN_OPTIONS, f"--out={tmp_path}", *options]
        result = CliRunner().invoke(gpu.main, arguments, catch_exceptions=False)
        return result, json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def module_calls(monkeypatch):
    """A list that gains the arguments of each `python -m` command, which is not run."""
    calls = []
    monkeypatch.setattr(gpu_process_rows, "_run_module", lambda *arguments: calls.append(list(map(str, arguments))))
    return calls


def get_statuses(document):
    return {row["name"]: row["status"] for row in document["rows"]}


def test_gpu_benchmark_measures_every_target_and_reports_skipped_engines(run_benchmark, module_calls):
    result, document = run_benchmark("--architecture=tiny-siglip")
    assert result.exit_code == 0, result.output
    skipped_names = {name for name, status in get_statuses(document).items() if status == "skipped"}
    assert skipped_names == {"tensorrt", "onnxruntime", "self-test"}
    assert "skipped tensorrt" in result.stdout
    assert [target["value"] > 0 for target in document["targets"]] == [True] * len(gpu_report.TARGETS)
    for row_prefix in ("compute_mean_entropy", "dop, torch, JPEG", "dop, eager", "open_clip, eager", "plain DoP"):
        assert re.search(rf"^{row_prefix}.* \d+ +[\d,.]+ (ms|images/s)", result.stdout, re.MULTILINE)
    profile = next(row for row in document["rows"] if row["name"] == "dop, torch, encoder profile")
    assert sum(kernel["ms"] for kernel in profile["kernels"]) == pytest.approx(profile["value"])
    assert any("conv" in kernel["name"] for kernel in profile["kernels"])


def test_gpu_benchmark_fails_row_on_prediction_error_and_continues(run_benchmark, monkeypatch):
    encode = ParityCheckedEncoder.__call__

    def encode_with_image_overflow(self, values, *indices):
        embeddings = encode(self, values, *indices)
        return embeddings if indices else embeddings / 0  # only text inputs have indices

    monkeypatch.setattr(ParityCheckedEncoder, "__call__", encode_with_image_overflow)
    monkeypatch.setattr(synthetic_data, "calibrate_exit_margin", lambda *_: 0.1)
    result, document = run_benchmark("--architecture=tiny", "--part=eager", "--part=kernels")
    assert result.exit_code == 1
    assert re.search(r"encoder +FAILED: .*not finite(.|\n)*decoded pixels +FAILED: .*overflowed", result.stdout)
    assert get_statuses(document)["render_views, torch"] == "passed"


def test_gpu_benchmark_uses_given_weights_labels_and_distinct_images(
    run_benchmark, module_calls, clip_checkpoint, tmp_path, monkeypatch, capsys
):
    paths = synthetic_data.write_photo_jpegs(2, tmp_path)
    shutil.copy(paths[0], tmp_path / "copy.JPEG")
    options = [f"--backbone={clip_checkpoint}", f"--image-directory={tmp_path}", "--label=cat", "--label=dog"]
    result, document = run_benchmark(*options, "--part=startup")
    assert result.exit_code == 0, result.output
    assert document["images"].startswith("2 JPEG files")
    assert document["weights"] == f"{clip_checkpoint}: real weights"
    dop_arguments, open_clip_arguments = module_calls[:2]
    assert dop_arguments[:4] == ["dop_rt", "classify", *map(str, paths)]
    monkeypatch.setattr(sys, "argv", open_clip_arguments)
    runpy.run_module(open_clip_arguments[0])
    assert re.fullmatch(r"((cat|dog)\n){2}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--architecture=missing", "no architecture 'missing'"), ("--label=cat", "--label needs real weights")],
)
def test_gpu_benchmark_rejects_invalid_model_options(option, message, tmp_path):
    result = CliRunner().invoke(gpu.main, [*SMALL_RUN_OPTIONS, f"--out={tmp_path}", option])
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.parametrize(("part", "exit_code"), [("fp8", 1), ("eager", 0)])
def test_time_limit_skips_tasks_and_fails_only_for_main_targets(run_benchmark, part, exit_code):
    result, document = run_benchmark(f"--part={part}", "--time-limit=0")
    assert result.exit_code == exit_code
    assert [row["status"] for row in document["rows"]] == ["skipped"] * 2


def test_tasks_of_main_targets_come_first_and_use_clip_for_paper(tmp_path):
    models = [BenchmarkModel(name, has_random_weights=True) for name in ("tiny-siglip", "tiny")]
    tasks = gpu_tasks.list_tasks(gpu_tasks.PARTS, models, None, tmp_path)
    assert [task.name for task in tasks[:7] if task.model_name == "tiny"] == ["paper, torch", "TPT"]
    assert [task.priority for task in tasks[:8]] == [0] * 7 + [1]


def test_report_computes_speedups_from_throughputs_and_from_times(tmp_path):
    report = Report(tmp_path / "results.json", {}, "default", "paper")
    for model_name, name, value, unit in [
        ("default", "dop, torch, encoder", 300, "images/s"),
        ("default", "open_clip, compiled, encoder", 200, "images/s"),
        ("paper", "open_clip, compiled, encoder", 1, "images/s"),
        ("paper", "paper, torch, one image", 8, "ms"),
        ("paper", "TPT, one image", 200, "ms"),
    ]:
        report.add_result(model_name, RowResult(name, value=value, unit=unit))
    targets = json.loads((tmp_path / "results.json").read_text())["targets"]
    outcomes = [(target["value"], target["is_met"]) for target in targets if target["value"]]
    assert outcomes == [(1.5, False), (25, True), (8, False)]


def test_self_test_rows_report_each_mode(clip_checkpoint, tmp_path, monkeypatch):
    errors = {ExecutionMode.EAGER: None, ExecutionMode.COMPILED: "wrong scores"}
    monkeypatch.setattr(SelfTest, "get_result", lambda self: SelfTestResult(errors[self.mode]))
    model = BenchmarkModel(clip_checkpoint, has_random_weights=False).write_files(tmp_path)
    rows = gpu_process_rows.ProcessRows(None, model, RuntimeConfig("torch", "cpu"), "").make_self_test_rows()
    results = [row.prepare()() for row in rows]
    assert [(result.status, result.note) for result in results] == [("passed", "passed"), ("failed", "wrong scores")]


def test_photo_jpegs_are_distinct_and_as_large_as_photos(tmp_path):
    paths = synthetic_data.write_photo_jpegs(14, tmp_path)
    assert len({path.read_bytes() for path in paths}) == 14
    assert 90_000 < statistics.median(path.stat().st_size for path in paths) < 120_000
    with Image.open(paths[0]) as image:
        assert image.size == (500, 375)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def make_crashing_rows():
    return [Row("before crash", lambda: RowResult), Row("crash", lambda: partial(os._exit, 3))]


def make_hanging_rows():
    return [Row("hang", lambda: partial(time.sleep, 600))]


def make_slowly_prepared_rows(directory):
    (directory / f"{os.getpid()}.pid").touch()
    wait_until((directory / "measured").exists)
    return [Row("slowly prepared", lambda: RowResult)]


def make_observing_rows(directory):
    """The row finishes only if the process of `make_slowly_prepared_rows` is suspended while it is measured."""
    wait_until(lambda: any(directory.glob("*.pid")))
    other_process = psutil.Process(int(next(directory.glob("*.pid")).stem))

    def measure():
        wait_until(lambda: other_process.status() == psutil.STATUS_STOPPED)
        (directory / "measured").touch()
        return RowResult()

    return [Row("observer", lambda: measure)]


@pytest.fixture
def run_in_subprocesses(tmp_path, monkeypatch):
    """Return a function from row factories to the reported (name, status, note). Forking saves importing torch."""
    monkeypatch.setattr(gpu_scheduler, "get_context", lambda _: multiprocessing.get_context("fork"))
    monkeypatch.setattr(gpu_scheduler, "_PREPARATION_WAIT_FRACTION", 0)
    monkeypatch.setattr(gpu_scheduler, "_MIN_PREPARATION_WAIT_SECONDS", 0.2)

    def run(factories, job_count=1, time_limit=120, remaining_seconds=120):
        report = Report(tmp_path / "results.json", {}, "", "")
        tasks = [Task(name, "", 0, lambda factory=factory: factory) for name, factory in factories.items()]
        deadline = time.monotonic() + remaining_seconds
        TaskScheduler(report, torch.device("cpu"), tmp_path, time_limit, deadline).run_in_subprocesses(tasks, job_count)
        rows = json.loads((tmp_path / "results.json").read_text())["rows"]
        return [(row["name"], row["status"], row["note"]) for row in rows]

    return run


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_scheduler_suspends_preparation_while_measuring_and_survives_crash(run_in_subprocesses, tmp_path):
    factories = {
        "slow": partial(make_slowly_prepared_rows, tmp_path),
        "observing": partial(make_observing_rows, tmp_path),
    }
    assert run_in_subprocesses(factories, job_count=2) == [
        ("observer", "passed", ""),
        ("slowly prepared", "passed", ""),
    ]
    assert run_in_subprocesses({"first": make_crashing_rows, "second": make_crashing_rows}) == [
        ("before crash", "passed", ""),
        ("first", "failed", "its process exited with status 3"),
        ("before crash", "passed", ""),
        ("second", "failed", "its process exited with status 3"),
    ]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_scheduler_kills_task_at_row_timeout_and_at_deadline(run_in_subprocesses):
    children_before = set(multiprocessing.active_children())
    factories = {"first": make_hanging_rows, "second": make_hanging_rows}
    assert [status for _, status, _ in run_in_subprocesses(factories, time_limit=0.3)] == ["failed"] * 2
    assert [status for _, status, _ in run_in_subprocesses(factories, remaining_seconds=0.3)] == ["skipped"] * 2
    assert set(multiprocessing.active_children()) <= children_before


def test_tests_row_reports_pytest_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_example.py").write_text("def test_example():\n    assert False\n")
    (row,) = gpu_process_rows.make_test_rows([str(tmp_path)], tmp_path / "tests.log")
    result = row.prepare()()
    assert (result.status, result.note[:8]) == ("failed", "1 failed")


def test_host_benchmark_reports_decoded_pixels_and_jpeg_files(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    output = CliRunner().invoke(host.main, ["--images=40"], catch_exceptions=False).stdout
    assert re.search(r"decoded pixels( +[\d.]+){3}\n.*\nJPEG files, gc\.freeze\(\)( +[\d.]+){3}", output)
