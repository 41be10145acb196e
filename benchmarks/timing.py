"""The timer, the result table types and the machine description."""

import json
import platform
import time
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from pathlib import Path

import click
import torch

from dop_rt.evaluation.formatting import align_columns
from dop_rt.utils.cpu import get_cpu_count

_REPORTED_PACKAGES = (
    "torch",
    "open_clip_torch",
    "openvino",
    "nncf",
    "onnxruntime",
    "onnxruntime-gpu",
    "triton",
    "tensorrt",
    "transformers",
)

Table = dict[str, dict[str, float]]
"""Measurements, indexed by row name and then by column name."""
Tables = Iterator[tuple[str, Table]]
"""(title, table) pairs, yielded as soon as a table is measured."""


def measure_ms(function: Callable[[], object], device: torch.device | None = None) -> float:
    """Return the duration of `function()` in milliseconds.

    Args:
        function: The call to time. It must copy its result to the host before it returns.
        device: A CUDA device to time with CUDA events. Any other value selects the wall clock.
    """
    if device is not None and device.type == "cuda":
        torch.cuda.synchronize(device)
        start_event = torch.cuda.Event(enable_timing=True)
        end_event = torch.cuda.Event(enable_timing=True)
        start_event.record()
        function()
        end_event.record()
        end_event.synchronize()
        return start_event.elapsed_time(end_event)
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def describe_machine(device: torch.device) -> str:
    """Return one line with the hardware and the versions of Python and the inference libraries."""
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    hardware = f"{cpu_name} ({torch.backends.cpu.get_cpu_capability()}), {get_cpu_count()} cores"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}; {hardware}"
    versions = {
        f"{package.name} {package.version}" for package in distributions() if package.name in _REPORTED_PACKAGES
    }
    return f"{hardware}; Python {platform.python_version()}, {', '.join(sorted(versions))}"


def _format_cell(value: float | None) -> str:
    if value is None:
        return ""
    decimals = 2 if value < 10 else 1 if value < 1000 else 0
    return f"{value:,.{decimals}f}"


def format_table(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [[name, *(_format_cell(row.get(column)) for column in columns)] for name, row in table.items()]
    return align_columns([[title, *columns], *rows])


def print_tables(tables: Tables, json_path: Path | None) -> None:
    """Print each table when it is measured, and keep `json_path` up to date with all of them."""
    machine, measured = describe_machine(torch.device("cpu")), {}
    print(machine, flush=True)
    for title, table in tables:
        print("\n" + format_table(title, table), flush=True)
        measured[title] = table
        if json_path:
            json_path.write_text(json.dumps({"machine": machine, "tables": measured}, indent=2) + "\n")


json_option = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write the tables to this file."
)
