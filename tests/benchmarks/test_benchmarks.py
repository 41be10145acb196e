import json

import pytest
from click.testing import CliRunner

from benchmarks import __main__ as benchmark_cli
from benchmarks import accuracy, scenarios
from benchmarks.harness import run_interleaved
from benchmarks.suite import load_datasets
from tests.helpers import LABELS, make_test_image


@pytest.fixture
def suite_directory(tmp_path):
    for name in ("pacs", "trashnet"):
        for index in range(12):
            class_directory = tmp_path / "suite" / name / LABELS[index % 3]
            class_directory.mkdir(parents=True, exist_ok=True)
            make_test_image(index).save(class_directory / f"{index}.png")
    return tmp_path / "suite"


@pytest.fixture
def user_cache_directory(tmp_path_factory, monkeypatch):
    """Set DOP_RT_CACHE to a directory that the tests share, so that the model is exported once."""
    directory = tmp_path_factory.getbasetemp() / "user-cache"
    monkeypatch.setenv("DOP_RT_CACHE", str(directory))
    return directory


@pytest.fixture
def run_benchmark(clip_checkpoint, suite_directory, tmp_path, user_cache_directory):
    """Return a function that runs the given parts, and returns click's result and the parsed `--json` file."""

    def run_parts(*parts):
        json_file = tmp_path / "results.json"
        arguments = [str(suite_directory), "--engine=torch", "--device=cpu", f"--json={json_file}"]
        arguments += ["--images=6", "--peer-images=4", "--rounds=1", "--many=20", "--photos=2", f"--keep={tmp_path}"]
        arguments += [f"--{option}={clip_checkpoint}" for option in ("backbone", "other", "paper-backbone")]
        arguments += [f"--part={part}" for part in parts]
        result = CliRunner().invoke(benchmark_cli.main, arguments)
        return result, json.loads(json_file.read_text())

    return run_parts


def test_run_interleaved_alternates_runner_order_and_uses_every_image_once():
    calls = []

    def make_runner(name):
        def record_call(paths):
            calls.append(name + "".join(paths))
            return paths

        return record_call

    runners = {name: make_runner(name) for name in "AB"}
    results = run_interleaved(runners, list("uvwxyz"), round_count=2, warmup_paths=["-"], max_images={"B": 3})
    assert calls == ["A-", "B-", "Auwy", "Buw", "Bv", "Avxz"]
    assert results["A"].compute_accuracy(dict.fromkeys("uvwx", "u"), "uvwx") == 25


def test_load_datasets_accepts_suite_single_dataset_or_default(suite_directory):
    _, trashnet = load_datasets(suite_directory, None)
    assert load_datasets(suite_directory / "trashnet", None) == [trashnet]
    assert len(load_datasets(None, None)[0].labels) == 7


def test_load_datasets_holds_out_images_and_reads_ground_truth(suite_directory):
    pacs, _ = load_datasets(suite_directory, None)
    assert sorted(pacs.paths + pacs.held_out_paths) == sorted(map(str, suite_directory.glob("pacs/*/*")))
    assert all(f"/{label}/" in path for path, label in pacs.ground_truth.items())


def test_benchmark_compares_equal_samples_and_does_not_write_to_user_store(run_benchmark, user_cache_directory):
    parts = ["suite", "latency", "preparing", "store", "backbones", "paper", "paper-many", "precision"]
    result, tables = run_benchmark(*parts)
    assert result.exit_code == 0, result.output
    assert list(tables)[2:] == parts
    pacs, trashnet, summary = tables["suite"].values()
    full_sample_rows = [name for name, row in pacs.items() if "top-1 accuracy (%), n=6" in row]
    assert full_sample_rows == ["open_clip", "OpenVINO int8", "ensemble", "dop"]
    assert pacs["OpenVINO bf16"]["top-1 accuracy (%), n=4"] == pacs["open_clip"]["top-1 accuracy (%), n=4"]
    speedup = "speed-up vs open_clip"
    assert pacs["dop"][speedup] == pacs["open_clip"]["ms/image"] / pacs["dop"]["ms/image"]
    assert summary["dop"][f"min {speedup}"] == min(table["dop"][speedup] for table in (pacs, trashnet))
    assert not {"features", "prompts"} & {path.name for path in user_cache_directory.iterdir()}


def test_benchmark_runs_remaining_parts_after_failure(run_benchmark, monkeypatch):
    monkeypatch.setitem(benchmark_cli.SCENARIOS, "start", lambda *_: 1 / 0)
    monkeypatch.setattr(scenarios, "_PHOTO_SIZE", (640, 600))
    result, tables = run_benchmark("start", "photos")
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1] == "Error: these parts failed: start"
    assert list(tables["photos"]) == ["2 photos, JPEG", "1 photos, HEIF", "1 photos, HEIF with a thumbnail"]


def test_accuracy_benchmark_scores_tpt_and_zero_on_64_views(clip_checkpoint, suite_directory):
    arguments = [str(suite_directory / "pacs"), f"--backbone={clip_checkpoint}", "--sample=2"]
    lines = CliRunner().invoke(accuracy.main, arguments, catch_exceptions=False).stdout.splitlines()
    assert [line.split()[-2] for line in lines[1:5]] == ["1.00", "64.00", "64.00", "64.00"]
