"""Ray really starts, in a network namespace that has only the loopback interface."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from dop_rt import Classifier, DopError, distributed
from dop_rt.batch_job import InputScan
from dop_rt.config import ClassifierConfig, RuntimeConfig
from dop_rt.distributed import WorkerResources, allocate_resources, make_worker_config, split_into_tasks
from dop_rt.distributed.actor import ClassifierActor
from tests.helpers import COMMAND, LABELS, assert_same_rows, count_lines, make_test_image, parse_rows, wait_until
from tests.shards.helpers import make_images, write_shard

TIMEOUT_SECONDS = 600
NAMESPACE_PREFIX = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOOPBACK_ADDRESSES = {"0100007F", "0000000000000000FFFF00000100007F"}  # 127.0.0.1 in /proc/net/tcp and tcp6
CRASH_HOOK_SCRIPT = """
import os, sys

def exit_on_crash_file(event, arguments):
    if event == "open" and str(arguments[0]).endswith("crash.png"):
        os._exit(1)

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    sys.addaudithook(exit_on_crash_file)
"""
PRIVACY_SCRIPT = """
from dop_rt import distributed
distributed._set_privacy_variables("local")
from ray._common.usage.usage_lib import usage_stats_enabled
from ray._private import ray_constants
print(usage_stats_enabled(), ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV, ray_constants.ENABLE_RAY_CLUSTER)
"""


@pytest.fixture
def network_namespace():
    if subprocess.run(["env", *NAMESPACE_PREFIX, "true"], capture_output=True).returncode or psutil.cpu_count() < 2:
        pytest.skip("this needs a network namespace and two cores")


def run_on_ray(*arguments):
    """Run the command line with a driver that can neither load a model nor open a shard."""
    script = (
        "import dop_rt.runtime.backbone as b, dop_rt.data.shards.storage as s, dop_rt.__main__ as m; "
        "del b.Backbone.__init__, s.StoredFile.open; m.run()"
    )
    command = [*NAMESPACE_PREFIX, sys.executable, "-c", script, *arguments, "--ray=local", "--workers=1"]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def list_child_commands(process):
    commands = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            commands[child] = " ".join(child.cmdline())
    return commands


def list_listening_addresses(process):
    """Return the hexadecimal local addresses of the listening TCP sockets in the network namespace of `process`."""
    tables = [path.read_text() for path in Path(f"/proc/{process.pid}/net").glob("tcp*")]
    sockets = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {fields[1].partition(":")[0] for fields in sockets if fields[3] == "0A"}


def test_privacy_settings_take_effect(network_namespace):
    output = subprocess.check_output([*NAMESPACE_PREFIX, sys.executable, "-c", PRIVACY_SCRIPT], text=True)
    assert output.split() == ["False"] * 3


def test_ray_imported_without_privacy_settings_is_rejected(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", object())
    with pytest.raises(DopError, match="imported before its privacy settings"):
        distributed._set_privacy_variables("local")


def test_allocate_resources_divides_cluster():
    assert allocate_resources([{"CPU": 64, "GPU": 8}], None, RuntimeConfig()) == (8, 8, 1)
    for runtime in (RuntimeConfig(device="cpu"), RuntimeConfig("openvino"), RuntimeConfig(precision="int8")):
        assert allocate_resources([{"CPU": 64, "GPU": 8}], None, runtime) == (16, 4, 0)
    assert allocate_resources([{"CPU": 2}], None, RuntimeConfig()) == (1, 2, 0)
    assert allocate_resources([{"CPU": 4}, {"CPU": 8, "GPU": 1}], None, RuntimeConfig()) == (1, 8, 1)
    with pytest.raises(DopError, match="fits 0"):
        allocate_resources([{"CPU": 8}], None, RuntimeConfig(device="cuda"))


@pytest.mark.parametrize(
    ("device", "gpu_count", "expected"), [("cuda:1", 1, "cuda"), ("auto", 1, "auto"), ("auto", 0, "cpu")]
)
def test_worker_config_has_visible_device_and_driver_default_backbone(device, gpu_count, expected, empty_cache):
    config = make_worker_config(ClassifierConfig.from_options([], device=device), WorkerResources(1, 3, gpu_count))
    assert (config.runtime, config.model.name) == (RuntimeConfig(device=expected, threads=3), "siglip2_b16")


@pytest.mark.parametrize(("visible_devices", "expected"), [("", "1"), ("4,6,7", "6")])
def test_local_cluster_sees_only_numbered_gpu(monkeypatch, visible_devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(distributed, "resolve_device", torch.device)
    distributed._restrict_visible_gpus("cuda:1", "local")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize("option", ["--adapt", "--multi-label"])
def test_workers_receive_adaptation(run_cli, cli_options, image_directory, network_namespace, monkeypatch, option):
    monkeypatch.chdir(image_directory.parent)
    for index in range(12, 110):
        make_test_image(index, (20, 20)).save(image_directory / f"{index}.png")
    for index in range(4):
        directory = Path("examples", LABELS[index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        make_test_image(index).save(directory / f"{index}.png")
    for index, name in enumerate(["a.tar", "b.zip", "c.parquet"]):
        write_shard(image_directory / name, make_images(2, 200 + 2 * index))
    arguments = ["classify", "images", *cli_options, "--examples=examples", option, "--format=jsonl", "--embeddings"]
    result = run_on_ray(*arguments)
    assert result.returncode == 0, result.stderr
    rows = parse_rows(result.stdout)
    expected_rows = parse_rows(run_cli(*arguments).stdout)
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row.pop("embedding") == pytest.approx(expected_row.pop("embedding"), abs=1e-4)
    assert [row.pop("columns", None) for row in rows] == [row.pop("columns", None) for row in expected_rows]
    assert_same_rows(rows, expected_rows)
    assert ([row["label"] for row in rows[:4]], len(rows)) == (LABELS[:2] * 2, 116)


def test_each_shard_is_one_task(tmp_path):
    paths = [str(write_shard(tmp_path / f"{index}.tar", {"a.png": b"a"})) for index in range(2)]
    inputs = [item for item, _, _ in InputScan([*paths, "a.png", "b.png", "c.png"])]
    tasks = split_into_tasks(inputs, WorkerResources(2, 1, 0))
    assert tasks == [(inputs[0],), (inputs[1],), ("a.png", "b.png"), ("c.png",)]


def test_member_that_crashes_worker_gets_error_row(fp32_backbone, tmp_path):
    shard_path = str(write_shard(tmp_path / "a.tar", make_images(3)))
    actor = ClassifierActor([None], "", str(tmp_path), None)
    actor._classifier = Classifier(LABELS, fp32_backbone)
    actor._count_crashes = lambda *key: contextlib.nullcontext(2 if key in [(0,), (0, 1)] else 0)
    rows = actor._run_task(0, [item for item, _, _ in InputScan([shard_path])])
    assert [(row["member"], "crashed" in row.get("error", ""), "stamp" in row) for row in rows] == [
        ("00.png", False, True),
        ("01.png", True, False),
        ("02.png", False, True),
    ]


def test_usage_error_in_worker_is_reported_by_driver(cli_options, image_directory, network_namespace):
    result = run_on_ray("classify", image_directory, *cli_options, "--label=" + "very " * 80)
    assert result.returncode == 2
    assert re.fullmatch(r"error: .* tokens too long .*", result.stderr.splitlines()[-1])


def test_file_that_crashes_worker_gets_error_row(
    run_cli, cli_options, image_directory, tmp_path, network_namespace, monkeypatch
):
    make_test_image(99).save(image_directory / "05-crash.png")
    (tmp_path / "sitecustomize.py").write_text(CRASH_HOOK_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    arguments = ["classify", image_directory, *cli_options, "--no-store", "--format=jsonl"]
    result = run_on_ray(*arguments)
    assert (result.returncode, bool(result.stdout)) == (1, True), result.stderr
    rows, expected_rows = parse_rows(result.stdout), parse_rows(run_cli(*arguments).stdout)
    error_row = rows.pop(5)
    assert error_row["path"] == expected_rows.pop(5)["path"]
    assert "crashed repeatedly" in error_row["error"]
    assert_same_rows(rows, expected_rows)


def test_two_workers_resume_file_and_survive_kill(run_cli, cli_options, image_directory, tmp_path, network_namespace):
    for index in range(900):
        make_test_image(index, (20, 20)).save(image_directory / f"more {index:03}.png")
    (image_directory / os.fsdecode(b"z\xff.png")).write_bytes(b"")
    arguments = ["classify", str(image_directory), *cli_options, "--no-early-exit", "--views=4", "-o"]
    run_cli(*arguments, tmp_path / "expected.jsonl")
    expected_text, output = (tmp_path / "expected.jsonl").read_text(), tmp_path / "out.jsonl"
    output.write_text("".join(expected_text.splitlines(keepends=True)[:5]) + '{"path": "truncated')

    with subprocess.Popen([*NAMESPACE_PREFIX, *COMMAND, *arguments, output, "--ray=local", "--workers=2"]) as process:
        try:
            wait_until(lambda: count_lines(output) > 5 or process.poll() is not None, TIMEOUT_SECONDS)
            commands = list_child_commands(process)
            workers = [child for child, command in commands.items() if command.startswith("ray::MapWorker")]
            assert len(workers) == 2
            assert not any("dashboard.py" in command for command in commands.values())
            assert list_listening_addresses(process) <= LOOPBACK_ADDRESSES
            for worker in workers:
                worker.kill()
            assert count_lines(output) < 900
            assert process.wait(TIMEOUT_SECONDS) == 1
        finally:
            process.terminate()
    assert_same_rows(parse_rows(output.read_text()), parse_rows(expected_text))
