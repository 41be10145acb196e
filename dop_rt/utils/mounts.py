"""The mounted file systems, as Linux reports them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_MOUNTINFO_PATH = Path("/proc/self/mountinfo")
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
_LOCAL_FILE_SYSTEM_TYPE = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|tmpfs|ramfs|rootfs|overlay|fuse\.fuse-overlayfs|ecryptfs"
    r"|vfat|exfat|ntfs3?|fuseblk"
)


class Mount(NamedTuple):
    """One entry of /proc/self/mountinfo."""

    root: str  # the directory of the file system that appears at `mount_point`
    mount_point: str
    file_system_type: str
    options: list[str]  # the superblock's options, which for cgroup v1 name the controllers


def _unescape_path(path: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), path)


def list_mounts() -> list[Mount]:
    """Return the process's mounts in mount order, or an empty list on another operating system."""
    try:
        lines = _MOUNTINFO_PATH.read_bytes().splitlines()
    except OSError:
        return []
    mounts = []
    for line in lines:
        fields = os.fsdecode(line).split(" ")
        root, mount_point = map(_unescape_path, fields[3:5])
        file_system_type, _, options = fields[fields.index("-") + 1 :][:3]
        mounts.append(Mount(root, mount_point, file_system_type, options.split(",")))
    return mounts


def is_on_local_file_system(path: Path) -> bool:
    """Return whether no other host can open `path`. An unknown Linux file system type is assumed to be shared.

    On other operating systems, only a UNC path is known to be shared.
    """
    path = path.resolve()
    file_system_types = {mount.mount_point: mount.file_system_type for mount in list_mounts()}
    for ancestor in (path, *path.parents):
        if file_system_type := file_system_types.get(str(ancestor)):
            return bool(_LOCAL_FILE_SYSTEM_TYPE.fullmatch(file_system_type))
    return not path.drive.startswith("\\\\")
