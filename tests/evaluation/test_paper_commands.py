"""Run the commands of docs/paper.md on synthetic datasets, with a tiny model in place of each backbone."""

import re
import subprocess

import pytest
from click.testing import CliRunner

from benchmarks import __main__ as benchmark_cli
from benchmarks import accuracy
from dop_rt.cli import main
from dop_rt.config import BACKBONES
from tests.evaluation.helpers import write_dataset
from tests.helpers import ROOT

SCRIPTS_BY_TABLE = dict(re.findall(r"### (Table \d).*?```sh\n(.*?)```", (ROOT / "docs/paper.md").read_text(), re.S))
COMMANDS = {"benchmarks": benchmark_cli.main, "benchmarks.accuracy": accuracy.main}
CLASS_DIRECTORIES = {
    "pacs": ["photo/dog", "sketch/house"],
    "vlcs": ["SUN/full/0", "LabelMe/full/4"],
    "office-home": ["Art/Alarm_Clock", "Real World/Bed"],
    "domainnet": ["real/hot_dog", "quickdraw/axe"],
    "imagenet-v2": ["10"],
    "imagenet-r": ["n01443537"],
    "imagenet-a": ["n01498041"],
    "imagenet-sketch": ["n01440764"],
}


def expand_script(script):
    """Return the arguments of each call of `dop-rt` or `python` that bash makes for `script`."""
    functions = r'python() { printf "%s\t" "$@"; echo; }; dop-rt() { python "$@"; }'
    output = subprocess.run(["bash", "-euc", f"{functions}\n{script}"], capture_output=True, text=True, check=True)
    return [line.split("\t")[:-1] for line in output.stdout.splitlines()]


@pytest.fixture(scope="module")
def datasets_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    for name, class_directories in CLASS_DIRECTORIES.items():
        write_dataset(directory / name, *class_directories)
    return directory


@pytest.mark.parametrize("table", [f"Table {number}" for number in range(1, 8)])
def test_documented_command_runs(table, datasets_directory, clip_checkpoint, clip_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(datasets_directory)
    calls = {
        tuple(clip_checkpoint if argument in BACKBONES else argument for argument in call)
        for call in expand_script(SCRIPTS_BY_TABLE[table])
    }
    assert calls
    for call in sorted(calls):
        if call[0] == "eval":
            index = call.index("--backbone")
            arguments = [*call[:index], *call[index + 2 :], f"--bundle={clip_bundle}", "--engine=torch"]
            result = CliRunner().invoke(main, [*arguments, "--precision=fp32"])
            expected_names = call[call.index("--method") + 1].split(",")
        else:
            options = ["--engine=torch", f"--keep={tmp_path}"] if call[1] == "benchmarks" else []
            result = CliRunner().invoke(COMMANDS[call[1]], [*call[2:], *options])
            expected_names = ["TPT"]
        assert result.exit_code == 0, result.output
        assert all(f"\n{name} " in result.stdout for name in expected_names), result.stdout
