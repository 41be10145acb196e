"""The process's CPU budget and garbage collector."""

import atexit
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from dop_rt.utils.mounts import list_mounts

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
# File system type -> the files that hold the quota and the period, in microseconds.
_QUOTA_FILE_NAMES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def _read_cgroup_paths() -> dict[str, PurePosixPath]:
    """Return the process's cgroup in the v2 hierarchy and in v1's CPU hierarchy, by file system type."""
    cgroup_paths = {}
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_PATH.read_bytes().splitlines():
            _, controllers, path = os.fsdecode(line).split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return cgroup_paths


def _iter_cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota, in cores, of the process's cgroup and of each visible ancestor that has one."""
    cgroup_paths = _read_cgroup_paths()
    for mount in list_mounts():
        cgroup_path = cgroup_paths.get(mount.file_system_type)
        if not cgroup_path or (mount.file_system_type == "cgroup" and "cpu" not in mount.options):
            continue
        is_visible = cgroup_path.is_relative_to(mount.root)
        relative_path = cgroup_path.relative_to(mount.root) if is_visible else PurePosixPath()
        for directory in (relative_path, *relative_path.parents):
            paths = [Path(mount.mount_point, directory, name) for name in _QUOTA_FILE_NAMES[mount.file_system_type]]
            with suppress(OSError, ValueError):  # the controller is disabled, or v2's quota is "max"
                quota, period = map(int, " ".join(path.read_text() for path in paths).split())
                if quota > 0:
                    yield quota / period


@cache
def _get_cpu_quota() -> float:
    return min(_iter_cpu_quotas(), default=math.inf)


def get_cpu_count() -> int:
    """Return the number of cores that the process may use, given its affinity mask and its cgroups' quotas."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(core_count, _get_cpu_quota()))


def freeze_gc() -> None:
    """Exclude existing objects from garbage collection, which otherwise scans torch's every few thousand images."""
    gc.freeze()
    # Triton reports frozen objects as leaks at exit. Collecting them takes 0.5 s, so it is done only if it is loaded.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)
