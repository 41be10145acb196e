"""The keys under which image embeddings are cached."""

import struct
from collections.abc import Sequence
from dataclasses import asdict

import PIL

from dop_rt.config import AugmentationConfig
from dop_rt.data.decoding import DECODER_VERSION
from dop_rt.data.request import ImageRequest, RequestStatus
from dop_rt.utils.cache import compute_cache_key
from dop_rt.utils.kv_store import KeyValueStore


class EmbeddingStore:
    """Maps a change stamp to a content hash, and a content hash to embeddings. An unchanged file is never opened.

    Args:
        entries: The underlying storage.
        encoder_key: Identifies the image encoder, including its engine and precision.
        augmentation: The settings that the views depend on.
    """

    def __init__(self, entries: KeyValueStore, encoder_key: str, augmentation: AugmentationConfig) -> None:
        self.entries = entries
        decoder_key = (PIL.__version__, DECODER_VERSION)
        self._first_view_prefix = bytes.fromhex(compute_cache_key(encoder_key, decoder_key, augmentation.whole))
        self._views_prefix = bytes.fromhex(compute_cache_key(encoder_key, decoder_key, asdict(augmentation)))

    def lookup_by_stamp(self, requests: Sequence[ImageRequest]) -> None:
        """Set `sha256` and `cached_embedding` on the requests whose sources are unchanged, unless already done."""
        requests = [request for request in requests if not request.change_stamp]
        stamps = [request.source.compute_change_stamp() if request.source else None for request in requests]
        digests = self.entries.get([stamp for stamp in stamps if stamp])
        for request, stamp in zip(requests, stamps, strict=True):
            request.change_stamp = stamp
            if stamp in digests:
                request.sha256, request.is_stamp_stored = digests[stamp], True
        self.lookup_by_content(requests)

    def has_all(self, requests: Sequence[ImageRequest]) -> bool:
        """Look up `requests` by their stamps, and return whether all of them are cached."""
        self.lookup_by_stamp(requests)
        return all(request.status is RequestStatus.CACHED for request in requests)

    def lookup_by_content(self, requests: Sequence[ImageRequest]) -> None:
        """Mark as CACHED the requests whose `sha256` has a stored first view."""
        keyed_requests = [(self._first_view_prefix + request.sha256, request) for request in requests if request.sha256]
        embeddings = self.entries.get([key for key, _ in keyed_requests])
        for key, request in keyed_requests:
            if embedding := embeddings.get(key):
                request.cached_embedding, request.status = embedding, RequestStatus.CACHED

    def get_first_views(self, change_stamps: Sequence[bytes | None]) -> list[bytes | None]:
        """Return the stored first-view embedding, or None, for each of `change_stamps`."""
        digests = self.entries.get([stamp for stamp in change_stamps if stamp])
        keys = [self._first_view_prefix + digests[stamp] if stamp in digests else b"" for stamp in change_stamps]
        return list(map(self.entries.get([key for key in keys if key]).get, keys))

    def make_key(self, request: ImageRequest, view_range: range) -> bytes | None:
        """Return the key of the embeddings of `view_range`, or None if `request` must not be stored."""
        if not request.sha256 or request.error:
            return None
        if view_range.stop == 1:
            return self._first_view_prefix + request.sha256
        return self._views_prefix + struct.pack("<2H", view_range.start, view_range.stop) + request.sha256

    @staticmethod
    def collect_new_stamps(requests: Sequence[ImageRequest]) -> dict[bytes, bytes]:
        """Return the entries from change stamp to content hash that the store does not have yet."""
        return {
            request.change_stamp: request.sha256
            for request in requests
            if not request.is_stamp_stored and request.change_stamp and request.sha256
        }
