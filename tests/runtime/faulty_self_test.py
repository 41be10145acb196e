"""Replaces `dop_rt.runtime.self_test` in tests: an emulated GPU that has the faults in `INJECTED_FAULTS`."""

import json
import os
import pickle
import sys

import pytest
import torch

from dop_rt.runtime import model_runner, self_test
from dop_rt.runtime.device_check import ExecutionMode
from dop_rt.runtime.model_runner import ModelRunner
from tests.gpu.fake_cuda import FAKE_KERNELS, FakeCuda, FakeGraph


def raise_error(error):
    def fail(*_):
        raise error

    return fail


def render_mirrored(*args):
    return FAKE_KERNELS.render_views(*args).flip(-1)


def step_backwards(tokens, gradient, *args):
    return FAKE_KERNELS.apply_adamw_step(tokens, -gradient, *args)


def step_too_far(tokens, gradient, moments, step, learning_rate):
    return FAKE_KERNELS.apply_adamw_step(tokens, gradient, moments, step, 1.05 * learning_rate)


def select_by_negated_views(views, *args):
    return FAKE_KERNELS.select_confident_views(-views, *args)


KERNEL_FAULTS = {
    "render": {"render_views": render_mirrored},
    "adamw": {"apply_adamw_step": step_backwards},
    "long_step": {"apply_adamw_step": step_too_far},
    "filter": {"select_confident_views": select_by_negated_views},
    "error": {"compute_mean_entropy": raise_error(RuntimeError("CUDA error: an illegal memory access"))},
    "oom": {"compute_mean_entropy": raise_error(torch.OutOfMemoryError("CUDA out of memory"))},
    "crash": {"render_views": lambda *_: os._exit(139)},
}


def inject_fault(monkeypatch, fault):
    """Make the tested backbone overlap batches and use emulated kernels, with `fault` if it is not None."""
    monkeypatch.setattr(model_runner, "get_ops", lambda _: FAKE_KERNELS._replace(**KERNEL_FAULTS.get(fault, {})))
    initialize, embed_views = ModelRunner.__init__, ModelRunner.embed_views

    def initialize_asynchronous(runner, *args):
        initialize(runner, *args)
        runner.is_asynchronous = True

    def embed_in_reverse(runner, *args):
        embeddings = embed_views(runner, *args)
        return embeddings.flip(0) if runner.batch_size == 2 else embeddings  # the CPU reference has larger batches

    monkeypatch.setattr(ModelRunner, "__init__", initialize_asynchronous)
    if fault == "order":
        monkeypatch.setattr(ModelRunner, "embed_views", embed_in_reverse)
    if fault == "stale_graph":
        monkeypatch.setattr(FakeGraph, "replay", lambda _: None)


if __name__ == "__main__":
    spec, runtime, mode = pickle.load(sys.stdin.buffer)
    monkeypatch = pytest.MonkeyPatch()
    if mode is ExecutionMode.COMPILED:
        FakeCuda(monkeypatch)
    inject_fault(monkeypatch, json.loads(os.environ["INJECTED_FAULTS"]).get(mode.name))
    print(json.dumps(self_test.run_self_test(spec, runtime, mode)))
