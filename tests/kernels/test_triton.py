"""Backend selection and compilation. Triton reads TRITON_INTERPRET at import, so kernels run in subprocesses."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import dop_kernels
from dop_kernels import TORCH_OPS, get_ops
from tests.helpers import ROOT

TEST_DIRECTORY = Path(__file__).parent
pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton has no wheel for this platform")


def test_get_ops_returns_torch_ops_on_cpu():
    assert get_ops(torch.device("cpu")) is TORCH_OPS


def test_get_ops_falls_back_to_torch_ops_when_launch_fails(monkeypatch):
    def raise_compiler_error(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    # Import the kernels before setting TRITON_INTERPRET, so that later tests do not get interpreted kernels.
    dop_kernels._load_triton_ops()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", raise_compiler_error)
    monkeypatch.setattr(dop_kernels, "get_triton_error", dop_kernels.get_triton_error.__wrapped__)  # bypass its cache
    assert get_ops(torch.device("cpu")) is TORCH_OPS
    assert "C compiler" in dop_kernels.get_triton_error(torch.device("cpu"))


def test_kernel_tests_pass_under_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TEST_DIRECTORY / "test_kernels.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_launched_kernel_compiles(capability, tmp_path):
    command = [sys.executable, TEST_DIRECTORY / "compile_kernels.py", capability]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}, text=True)
    source = "".join(path.read_text() for path in ROOT.glob("kernels/dop_kernels/*_kernel.py"))
    launched_kernels = set(re.findall(r"^ +(\w+)\[.*\]\(", source, re.MULTILINE))
    assert launched_kernels
    assert set(output.split()) == launched_kernels
    assert all(name.endswith("_kernel") for name in launched_kernels)
