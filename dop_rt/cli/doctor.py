"""The `dop-rt doctor` command."""

import platform
import re
import warnings
from collections.abc import Iterable, Iterator

import click

from dop_rt import __version__
from dop_rt.cli.cache import describe_disk_usage
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.errors import BundleError
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.cpu import get_cpu_count


@click.command()
def doctor() -> None:
    """Show the devices, the engines that can run on them, and the cache."""
    click.echo(f"dop-rt {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    _print_section("Devices", _describe_devices())
    _print_section("Engines", _describe_engines())
    _print_section("GPU self-test", _describe_self_tests())
    _print_section(f"Cache: {get_cache_directory()}", _describe_cache())


def _print_section(title: str, lines: Iterable[str]) -> None:
    click.echo(f"\n{title}")
    for line in lines:
        click.echo(f"  {line}")


def _describe_devices() -> Iterator[str]:
    import torch

    yield f"cpu     {torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {get_cpu_count()} threads"
    # torch reports an outdated driver only as a warning, and only on the first call.
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        warning = str(caught_warnings[0].message) if caught_warnings else ""
        yield f"cuda    none: {_describe_cuda_failure(torch.version.cuda, warning)}"
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}  {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _describe_cuda_failure(torch_cuda_version: str | None, warning: str) -> str:
    """Return why CUDA is unavailable. `warning` is the one from `torch.cuda.is_available`, or empty."""
    if not torch_cuda_version:
        return "torch was built without CUDA"
    if match := re.search(r"too old \(found version (\d+)\)", warning):
        major, remainder = divmod(int(match[1]), 1000)
        driver_cuda_version = f"{major}.{remainder // 10}"
        return (
            f"the NVIDIA driver is too old: it supports CUDA {driver_cuda_version}, and torch requires "
            f"{torch_cuda_version}; update the driver, or install a torch build for CUDA {driver_cuda_version}"
        )
    return warning.partition("\n")[0] or "no NVIDIA GPU or driver was found"


def _describe_engines() -> Iterator[str]:
    import torch

    from dop_kernels import get_ops, get_triton_error
    from dop_rt.engines.candidates import list_candidates

    for device_type in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        for candidate in list_candidates(RuntimeConfig(device=device_type)):
            reason = candidate.unavailable_reason
            yield f"{candidate!s:<32}" + (f"no: {reason}" if reason else f"yes ({candidate.module.VERSION})")
    preferred = next(candidate for candidate in list_candidates(RuntimeConfig()) if not candidate.unavailable_reason)
    device = preferred.target.device
    yield f"auto selects {preferred} if it passes the parity check, with {get_ops(device).name} kernels"
    if device.type == "cuda" and (error := get_triton_error(device)):
        yield f"Triton cannot run ({error}); it needs a C compiler and Python's headers"


def _describe_self_tests() -> Iterator[str]:
    import torch

    from dop_rt.runtime.device_check import list_self_test_outcomes

    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not device_count:
        yield "there is no GPU"
    for device in (torch.device("cuda", index) for index in range(device_count)):
        outcomes = list_self_test_outcomes(device)
        if not outcomes:
            yield f"{device}: not run yet; it runs when a model is first loaded"
        for description, error in outcomes:
            yield f"{description}: " + (f"failed ({error}); dop-rt cache --clear repeats it" if error else "passed")


def _describe_cache() -> Iterator[str]:
    from dop_rt.bundle.bundle import Bundle

    for directory in sorted(get_cache_directory().glob("bundles/[!.]*")):
        try:
            yield f"bundle {Bundle.open(directory, verify_digests=True).manifest.backbone}: intact"
        except BundleError as error:
            yield str(error)
    yield f"default backbone: {ModelSpec.parse().name}"
    yield from describe_disk_usage()
