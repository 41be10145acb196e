import warnings

import torch

OLD_DRIVER_WARNING = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update"
)


def test_doctor_lists_engine_availability(run_cli, empty_cache):
    output = run_cli("doctor").stdout
    for expected_text in ("auto selects", "tensorrt in fp32 on cpu", "no: "):
        assert expected_text in output


def test_doctor_reports_outdated_driver(run_cli, monkeypatch, empty_cache):
    pending_warnings = [OLD_DRIVER_WARNING]

    def is_available():
        if pending_warnings:  # torch warns only on the first call
            warnings.warn(pending_warnings.pop(), stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # it queries NVML, which works with an outdated driver
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    result = run_cli("doctor")
    assert result.exit_code == 0
    assert "too old: it supports CUDA 12.4, and torch requires 13.0" in result.stdout
