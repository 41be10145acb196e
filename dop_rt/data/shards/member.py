"""What the members of every shard format share."""

import hashlib

from dop_rt.data.shards.buffered_source import BufferedSource
from dop_rt.data.shards.storage import StoredFile
from dop_rt.errors import ImageError


class NoImagesError(ImageError):
    """A shard is valid but holds no images."""


class ShardMember(BufferedSource):
    """An archive member or a Parquet cell.

    Args:
        shard_path: The shard's path as it was scanned, or its URL without credentials.
        file: The shard's file.
        name: Its sanitized name, which is unique in the shard.
        position: Increases in the order in which the shard stores its members.

    Attributes:
        stamp: The `stamp` of its row, which `Shard.iter_members` sets.
    """

    stamp = ""

    def __init__(self, shard_path: str, file: StoredFile, name: str, position: int) -> None:
        self.key = f"{shard_path}/{name}"
        self.shard_path = shard_path
        self.file = file
        self.name = name
        self.position = position

    def compute_change_stamp(self) -> bytes | None:
        if not self.file.cache_key:
            return None
        return hashlib.blake2b(
            self.name.encode(errors="surrogatepass"), key=self.file.cache_key, digest_size=16
        ).digest()

    def is_unchanged(self, change_stamp: bytes) -> bool:
        return not self.file.is_remote  # every local read checks the shard's version

    def get_read_order(self) -> tuple[str, int]:
        return self.shard_path, self.position
