"""The `stamp` of a member's row. It is stored in results files, so its format must not change."""

import re
from typing import NamedTuple

_STAMP_PATTERN = re.compile(r"m([0-9a-f]+)-([0-9]{1,18})-([0-9]{1,18})")


class MemberStamp(NamedTuple):
    shard_version: str
    image_index: int  # among the shard's images
    image_count: int  # only the last image of a shard that was listed to its end has it; otherwise 0

    @classmethod
    def parse(cls, text: str) -> "MemberStamp | None":
        match = _STAMP_PATTERN.fullmatch(text)
        return cls(match[1], int(match[2]), int(match[3])) if match else None

    def __str__(self) -> str:
        return f"m{self.shard_version}-{self.image_index}-{self.image_count}"
