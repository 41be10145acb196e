"""Decides how far a GPU can be trusted, by running `dop_rt.runtime.self_test` and caching its outcome.

The test runs in a subprocess, because a CUDA error leaves its process unable to use the GPU.
"""

import json
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from importlib.metadata import distributions
from typing import IO, NamedTuple

import torch

from dop_rt import __version__
from dop_rt.bundle.bundle import Bundle
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.engines.base import get_device_name
from dop_rt.engines.candidates import list_candidates
from dop_rt.utils.cache import compute_cache_key, read_cached_check, write_cached_check
from dop_rt.utils.logging import logger
from dop_rt.utils.subprocesses import CAN_SPAWN_PYTHON, start_python_module

SELF_TEST_MODULE = "dop_rt.runtime.self_test"
_TIMEOUT_SECONDS = 1800  # a first run may build TensorRT plans


class ExecutionMode(Enum):
    """The ways to run on a GPU, fastest first. The values appear in messages."""

    COMPILED = "compiled mode with CUDA graphs"
    EAGER = "eager mode"
    TORCH_OPS = "eager mode without Triton kernels"


class SelfTestResult(NamedTuple):
    error: str | None  # None if the test passed
    is_conclusive: bool = True  # False if the GPU was busy or the test was killed; such a result is not cached


def needs_self_test(device: torch.device) -> bool:
    return device.type == "cuda" and CAN_SPAWN_PYTHON


def _get_driver_version() -> str | None:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def _compute_environment_key(device: torch.device) -> str:
    triton_versions = [package.version for package in distributions(name="triton")]
    versions = (__version__, torch.__version__, triton_versions, _get_driver_version())
    return compute_cache_key("self-test", get_device_name(device), versions)


def _read_outcomes(environment_key: str) -> dict[str, tuple[str, str | None]]:
    outcomes = read_cached_check(environment_key)
    return outcomes if isinstance(outcomes, dict) else {}


def list_self_test_outcomes(device: torch.device) -> list[tuple[str, str | None]]:
    """Return the description and the error of each test that is cached for this GPU, driver and library versions."""
    return [(description, error) for description, error in _read_outcomes(_compute_environment_key(device)).values()]


def _kill_process(process: subprocess.Popen[bytes], output: IO[bytes]) -> None:
    process.kill()
    process.wait()
    output.close()


class SelfTest:
    """The test of one bundle, engine and precision in one `mode`. Nothing runs until `get_result` is called."""

    def __init__(self, bundle: Bundle, runtime: RuntimeConfig, mode: ExecutionMode) -> None:
        self._bundle, self._runtime, self.mode = bundle, runtime, mode
        self._candidate = next(candidate for candidate in list_candidates(runtime) if not candidate.unavailable_reason)
        self._process: subprocess.Popen[bytes] | None = None

    def get_result(self, wait: bool = True) -> SelfTestResult | None:
        """Return the cached result, or run the test. Without `wait`, return None while it runs in the background.

        A failure is logged when it is measured, and not when it is read from the cache.
        """
        candidate, manifest = self._candidate, self._bundle.manifest
        environment_key = _compute_environment_key(candidate.target.device)
        test_key = compute_cache_key(
            manifest.fingerprint, candidate.engine, candidate.module.VERSION, self._runtime.precision, self.mode.name
        )
        description = f"{manifest.backbone}, {candidate}, {self.mode.value}"
        if not self._process:
            if outcome := _read_outcomes(environment_key).get(test_key):
                return SelfTestResult(outcome[1])
            logger.info("running the GPU self-test, once: %s", description)
            self._start_process()
        result = self._poll_process(wait)
        if result and result.is_conclusive:
            outcomes = _read_outcomes(environment_key) | {test_key: (description, result.error)}
            write_cached_check(environment_key, outcomes)
        if result and result.error:
            logger.warning(
                "the GPU self-test failed in %s, so that mode is not used: %s", self.mode.value, result.error
            )
        return result

    def _start_process(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (unlike a pipe, it cannot fill up and block the test)
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._process = start_python_module(SELF_TEST_MODULE, stdin=subprocess.PIPE, stdout=self._output)
        self._stop_process = weakref.finalize(self, _kill_process, self._process, self._output)
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            runtime = replace(self._runtime, device=str(self._candidate.target.device))
            pickle.dump((ModelSpec(bundle=self._bundle.directory), runtime, self.mode), stdin)

    def _poll_process(self, wait: bool) -> SelfTestResult | None:
        assert self._process
        try:
            status = self._process.wait(max(0, self._deadline - time.monotonic()) if wait else 0)
        except subprocess.TimeoutExpired:
            if time.monotonic() < self._deadline:
                return None
            self._stop_process()
            return SelfTestResult(f"it did not finish in {_TIMEOUT_SECONDS} s")
        self._output.seek(0)
        with suppress(ValueError, TypeError, IndexError):  # libraries may print before the result
            return SelfTestResult(*json.loads(self._output.read().splitlines()[-1]))
        was_killed = sys.platform != "win32" and status in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)
        return SelfTestResult(f"its process exited with status {status}", is_conclusive=not was_killed)


def select_initial_mode(bundle: Bundle, runtime: RuntimeConfig) -> ExecutionMode | None:
    """Return the first eager mode that passes the self-test, or None if the GPU must not be used."""
    for mode in (ExecutionMode.EAGER, ExecutionMode.TORCH_OPS):
        result = SelfTest(bundle, runtime, mode).get_result()
        if result and not result.error:
            return mode
    return None
