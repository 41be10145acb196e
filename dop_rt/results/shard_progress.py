"""Tell from the stamps of a results file's rows which images of a shard are done, without opening the shard."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from dop_rt.data.locations import get_containing_file
from dop_rt.data.shards.member_stamp import MemberStamp


@dataclass
class ShardRows:
    """The rows of one version of one shard."""

    image_indices: "array[int]" = field(default_factory=lambda: array("q"))
    row_indices: "array[int]" = field(default_factory=lambda: array("q"))  # parallel to `image_indices`
    error_row_indices: set[int] = field(default_factory=set)
    image_count: int | None = None  # None until the shard's last image has a row


class ShardProgress:
    """The up-to-date rows of members, by shard."""

    def __init__(self) -> None:
        self._rows = defaultdict[tuple[str, str], ShardRows](ShardRows)

    def add_row(self, row_index: int, canonical_path: str, stamp: str, is_error: bool) -> None:
        """Record a row, if `stamp` is a member's."""
        if member_stamp := MemberStamp.parse(stamp):
            rows = self._rows[get_containing_file(canonical_path), member_stamp.shard_version]
            rows.image_indices.append(member_stamp.image_index)
            rows.row_indices.append(row_index)
            rows.image_count = member_stamp.image_count or rows.image_count
            if is_error:
                rows.error_row_indices.add(row_index)

    def get_rows(self, canonical_shard_path: str, shard_version: str) -> ShardRows:
        return self._rows.get((canonical_shard_path, shard_version)) or ShardRows()
