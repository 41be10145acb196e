"""Kernel tests run on a GPU if available, and under Triton's interpreter in a subprocess of `test_triton.py`."""

import os

import pytest
import torch

from dop_kernels import get_ops

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not IS_INTERPRETED and not torch.cuda.is_available():
    collect_ignore = ["test_kernels.py"]


@pytest.fixture(params=["cpu" if IS_INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture
def triton_ops(device):
    ops = get_ops(device)
    assert ops.name == "triton"
    return ops
