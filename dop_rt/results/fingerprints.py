"""The row fields that detect a changed image: `stamp` (file metadata) and `content` (a hash of the bytes).

The format of `stamp` is stored in results files and must not change. `dop_rt.data.content_id` defines `content`.
"""

import os

from dop_rt.utils.files import StatKey


def format_stamp(stat_key: StatKey) -> str:
    """Serialize `stat_key`, without its inode, as a row's `stamp`. The prefix makes a spreadsheet read it as text."""
    size, mtime_ns, ctime_ns, device, _ = stat_key
    return f"s{size}-{mtime_ns:x}-{ctime_ns:x}-{device:x}"


def strip_device(stamp: str) -> str:
    """Return the part of `stamp` that changes with the content. The device number can also change at each mount."""
    return stamp.rpartition("-")[0]


def is_stamp_current(stamp: str, stat_key: StatKey) -> bool:
    """Return whether `stamp` has the size and timestamps of `stat_key`."""
    return strip_device(stamp) == strip_device(format_stamp(stat_key))


def is_same_device(stamp: str, stat_key: StatKey) -> bool:
    """Return whether `stamp` has the device number of `stat_key`. An empty stamp matches any device."""
    return not stamp or stamp.endswith(f"-{stat_key.device:x}")


def get_content_key(file: str, content: object, error: object) -> str:
    """Return what identifies a row's image at any path: its `content`, or in an error row its name and `error`."""
    return f"{os.path.basename(file)}: {error}" if error else str(content)
