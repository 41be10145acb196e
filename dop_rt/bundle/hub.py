"""Download files from the Hugging Face Hub, at pinned revisions and with verified content."""

import errno
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dop_rt.config.model_spec import HUB_REVISIONS
from dop_rt.errors import BundleError, format_error
from dop_rt.utils.files import hash_file
from dop_rt.utils.logging import logger

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def _get_etag(repository: str, file_name: str, path: Path) -> str:
    """Return the hub's digest of the downloaded file `path`, or an empty string if it is unknown."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if path.is_symlink():  # the hub's cache names each blob by its ETag
        return path.readlink().name
    with suppress(Exception):  # the hub is unreachable
        return get_hf_file_metadata(hf_hub_url(repository, file_name, revision=path.parent.name)).etag or ""
    return ""


def _matches_etag(path: Path, etag: str) -> bool:
    """Return False if `etag` is a SHA-256 digest or a Git object id, and the content of `path` has another."""
    if re.fullmatch(r"[0-9a-f]{64}", etag):
        return hash_file(path).hex() == etag
    if re.fullmatch(r"[0-9a-f]{40}", etag):
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest() == etag
    return True


def _download_verified_file(repository: str, file_name: str) -> Path:
    """Return the path of a file in the hub's cache. The hub's client checks only the size of a new download."""
    from huggingface_hub import hf_hub_download

    revision = HUB_REVISIONS.get(repository)
    path = Path(hf_hub_download(repository, file_name, revision=revision))
    if _matches_etag(path, _get_etag(repository, file_name, path)):
        return path
    logger.warning("%s is corrupt; downloading it again", path)
    path = Path(hf_hub_download(repository, file_name, revision=revision, force_download=True))
    if not _matches_etag(path, _get_etag(repository, file_name, path)):
        raise ValueError("the downloaded file has the wrong checksum")
    return path


def download_file(repository: str, file_names: Sequence[str]) -> Path:
    """Return the path of the first of `file_names` that `repository` has, and download it unless it is cached.

    Raises:
        BundleError: The repository has none of the files, or the download fails.
    """
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.errors import EntryNotFoundError

    try:
        for file_name in file_names[:-1]:
            with suppress(EntryNotFoundError):
                return _download_verified_file(repository, file_name)
        file_name = file_names[-1]
        return _download_verified_file(repository, file_name)
    except Exception as error:
        hint = "check the network connection, or use --bundle"
        if any(os.strerror(code) in str(error) for code in _STORAGE_ERRNOS):  # Xet's errors have no `errno`
            hint = f"make {HF_HUB_CACHE} writable with enough free space, or set HF_HUB_CACHE to another directory"
        raise BundleError(f"cannot download {file_name} from {repository} ({format_error(error)}); {hint}") from error
