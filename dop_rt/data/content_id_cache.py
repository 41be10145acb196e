"""Remember content ids between commands, so that the images of a corrections file are not read at every start."""

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.source_lookup import find_source
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.kv_store import KeyValueStore

_MAX_STORE_BYTES = 10**8


class ContentIdCache:
    """Content ids by change stamp. The store is opened at the first lookup."""

    def __init__(self) -> None:
        self._store = KeyValueStore(get_cache_directory() / "checks" / "content-ids.sqlite", _MAX_STORE_BYTES)

    def get_content_id(self, path: str) -> str | None:
        """Return the content id of the image at the absolute `path`, or None if it cannot be read."""
        key = find_source(path).compute_change_stamp()
        if key and (value := self._store.get([key]).get(key)):
            return value.decode()
        content_id = try_compute_content_id(path)
        if key and content_id:
            self._store.put({key: content_id.encode()})
        return content_id
