import subprocess
import sys

import pytest

from dop_rt.cli import main
from tests.helpers import ROOT


def test_help_imports_no_heavy_dependency():
    script = f"""
import os, sys
from dop_rt.cli import main
for command in [[], *([name] for name in {list(main.commands)})]:
    main([*command, "--help"], standalone_mode=False)
assert not {{"torch", "numpy", "openvino", "onnxruntime", "fastapi", "ray"}} & sys.modules.keys()
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
"""
    assert b"Usage" in subprocess.check_output([sys.executable, "-c", script], env={}, cwd=ROOT)


@pytest.mark.parametrize(
    ("command", "option", "expected_section"),
    [
        ("classify", "--multi-label", "Labels"),
        ("classify", "--format", "Output"),
        ("classify", "--workers", "Runtime"),
        ("eval", "--shots", "Adaptation"),
        ("eval", "--fresh", "Options"),
        ("serve", "--max-queue", "Server limits"),
        ("styles", "--plot", "Output"),
    ],
)
def test_help_lists_option_in_its_section(run_cli, command, option, expected_section):
    sections = run_cli(command, "--help").stdout.split("\n\n")
    assert [section.partition(":")[0] for section in sections if f"\n  {option} " in section] == [expected_section]


@pytest.mark.parametrize(("package", "extra", "command"), [("ray", "ray", "classify"), ("fastapi", "serve", "serve")])
def test_missing_package_error_names_extra(cli_options, image_directory, package, extra, command):
    script = f"import sys; sys.modules[{package!r}] = None; from dop_rt.cli import main; main()"
    arguments = [image_directory, "--ray=local"] if command == "classify" else []
    result = subprocess.run(
        [sys.executable, "-c", script, command, *arguments, *cli_options], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(f"[{extra}] extra")
