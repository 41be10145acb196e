"""CPU quotas, in simulated cgroup hierarchies."""

import os

import pytest

from dop_rt.utils import cpu, mounts

V2_MOUNT = "cgroup2 cgroup2 rw"
V1_MOUNT = "cgroup cgroup rw,cpu,cpuacct"


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": str(quota), f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "mount_root", "mount", "files", "expected"),
    [
        ("0::/", "/", V2_MOUNT, {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", "/", V2_MOUNT, {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000"}, 2),
        ("0::/a/b", "/", V2_MOUNT, {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("0::/a:b", "/", V2_MOUNT, {"a:b/cpu.max": "10000 100000"}, 1),
        ("0::/a", "/", V2_MOUNT, {"a/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, 16),
        ("0::/a", "/", V2_MOUNT, {"a/cpu.max": "6400000 100000"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", "/", V1_MOUNT, make_v1_files("job", 500000), 5),
        ("2:cpu,cpuacct:/docker/id", "/docker/id", V1_MOUNT, make_v1_files(".", 200000), 2),
        ("2:cpu,cpuacct:/", "/", V1_MOUNT, make_v1_files(".", -1), 16),
        ("", "/", "ext4 /dev/sda rw", {}, 16),
    ],
)
def test_cpu_count_is_lowest_quota(tmp_path, monkeypatch, membership, mount_root, mount, files, expected):
    for name, text in files.items():
        path = tmp_path / "cgroup fs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {mount_root} {tmp_path}/cgroup\\040fs rw shared:4 - {mount}\n")
    monkeypatch.setattr(cpu, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(mounts, "_MOUNTINFO_PATH", tmp_path / "mountinfo")
    monkeypatch.setattr(cpu, "_get_cpu_quota", cpu._get_cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert cpu.get_cpu_count() == expected
