"""The user's cache directory and its keys."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from dop_rt.utils.files import write_atomically

CACHE_VERSION = 3
"""Part of the keys of derived artifacts and embeddings. Increment it when the same inputs give new results."""


def get_cache_directory() -> Path:
    """Return `DOP_RT_CACHE`, or the platform's cache directory for dop-rt."""
    return Path(os.environ.get("DOP_RT_CACHE") or platformdirs.user_cache_dir("dop-rt")).expanduser()


def compute_digest(data: bytes) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:24]


def compute_cache_key(*parts: object) -> str:
    """Return a stable digest of JSON-serializable `parts`."""
    return compute_digest(json.dumps(parts, sort_keys=True).encode())


def read_cached_check(key: str) -> Any:
    """Return the value that `write_cached_check` stored under `key`, or None."""
    try:
        return json.loads((get_cache_directory() / "checks" / key).read_bytes())
    except (OSError, ValueError):
        return None


def write_cached_check(key: str, result: object) -> None:
    """Store the JSON-serializable `result` of a checksum or parity check. Write errors are ignored."""
    with suppress(OSError), write_atomically(get_cache_directory() / "checks" / key) as temporary_path:
        temporary_path.write_text(json.dumps(result))
