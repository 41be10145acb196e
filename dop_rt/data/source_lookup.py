"""Find the source of the image at a row's path, which may be a local file, a member of a shard, or a URL."""

import posixpath
import threading
import time
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from dop_rt.data.locations import is_local_file_path, is_url, redact_url, split_member_path
from dop_rt.data.shards.buffered_source import FailedSource, RemoteImage
from dop_rt.data.shards.member import ShardMember
from dop_rt.data.shards.shard import Shard
from dop_rt.data.shards.storage import StoredFile
from dop_rt.data.sources import FileSource, ImageSource
from dop_rt.errors import ImageError

_REMOTE_STAT_TTL_SECONDS = 10  # so that looking up a shard's members does not send a request for each
_MAX_INDEXED_SHARD_COUNT = 4


class _MemberIndex(NamedTuple):
    members: dict[str, ShardMember]
    error: str | None  # why the listing is incomplete


_indexes: dict[tuple[object, ...], _MemberIndex] = {}  # least recently used first
_indexes_lock = threading.Lock()
_urls_by_path: dict[str, str] = {}


def register_shard(shard: Shard) -> None:
    """Let `find_source` use the credentials in the URL of `shard`, which the paths of its members lack."""
    if shard.file.is_remote:
        _urls_by_path[shard.path] = shard.file.location


def find_source(path: str) -> ImageSource:
    """Return the source of the image at `path`. If there is none, the source's `open` raises the cause.

    The first lookup in a shard lists it, so look up the members of one shard consecutively.
    """
    if is_local_file_path(path):
        return FileSource(path)
    try:
        if not (parts := split_member_path(path)):
            return RemoteImage(StoredFile.from_path(path))
        shard_path, name = parts
        index = _get_member_index(_urls_by_path.get(shard_path, shard_path), name)
        if name in index.members:
            return index.members[name]
        raise ImageError(index.error or "the shard has no such image")
    except ImageError as error:
        return FailedSource(redact_url(path), str(error))


@lru_cache(64)
def _stat_remote_file(url: str, time_slot: float) -> StoredFile | str:
    try:
        return StoredFile.from_path(url)
    except ImageError as error:
        return str(error)


def _get_member_index(shard_path: str, member_name: str) -> _MemberIndex:
    time_slot = time.monotonic() // _REMOTE_STAT_TTL_SECONDS
    file = _stat_remote_file(shard_path, time_slot) if is_url(shard_path) else StoredFile.from_path(shard_path)
    if isinstance(file, str):
        raise ImageError(file)
    is_parquet = shard_path.lower().endswith(".parquet")
    image_column = unquote(posixpath.dirname(member_name)) if is_parquet else ""
    key = (shard_path, file.location, file.version or time_slot, file.cache_key, image_column)
    with _indexes_lock:
        index = _indexes.pop(key, None) or _index_members(Shard(redact_url(shard_path), file, image_column or None))
        _indexes[key] = index
        if len(_indexes) > _MAX_INDEXED_SHARD_COUNT:
            del _indexes[next(iter(_indexes))]
    return index


def _index_members(shard: Shard) -> _MemberIndex:
    members = {}
    try:
        for member in shard.iter_members():
            members[member.name] = member
    except ImageError as error:
        return _MemberIndex(members, str(error))
    return _MemberIndex(members, None)
