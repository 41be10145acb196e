"""Parse the paths that name more than a local file: URLs, patterns, shards and their members.

A member's path is `<shard>/<member>`. A shard is a file, so no real file can have that path.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterator

SHARD_EXTENSIONS = (".tar", ".zip", ".parquet")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+://"
_URL_PREFIX = re.compile(rf"(?:\w+::)*{_SCHEME}")
_EMBEDDED_URL = re.compile(rf"{_SCHEME}[^\s'\"]+")
# Without a password, only HTTP's user name is a credential. Azure's is a container.
_USER_INFO = re.compile(rf"(?i)(https?://)[^/]*@|({_SCHEME})[^/@]*:[^/]*@")
_HTTP_QUERY = re.compile(r"(?is)((?:\w+::)*https?://[^?]*)\?(.*)")
_QUERY_DIGEST = re.compile(r"[0-9a-f]{12}")
_SHARD_SUFFIX = r"\.(?i:tar|zip|parquet)"
_SHARD_COMPONENT_END = re.compile(rf"{_SHARD_SUFFIX}(?=/)")
_UNSAFE_NAME_PART = re.compile(rf"[\\\0]|(?={_SHARD_SUFFIX}/)\.")
_NUMBER_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")


def is_url(path: str) -> bool:
    return "://" in path and _URL_PREFIX.match(path) is not None


def strip_query(url: str) -> str:
    """Return `url` without its query. Only HTTP has one: elsewhere, `?` is a wildcard."""
    return match[1] if (match := _HTTP_QUERY.fullmatch(url)) else url


def has_shard_extension(path: str) -> bool:
    return path.lower().endswith(SHARD_EXTENSIONS)


def redact_url(path: str) -> str:
    """Return `path` without credentials: a URL's user, password and query. A local path is returned unchanged.

    A shard's query is a signature, which expires. Any other query may select the image, so its digest is kept.
    """
    if not is_url(path):
        return path
    url = _USER_INFO.sub(r"\1\2", path)
    match = _HTTP_QUERY.fullmatch(url)
    if not match or _QUERY_DIGEST.fullmatch(match[2]):
        return url
    if has_shard_extension(match[1]):
        return match[1]
    return f"{match[1]}?{hashlib.sha256(os.fsencode(match[2])).hexdigest()[:12]}"


def redact_text(text: str) -> str:
    """Apply `redact_url` to every URL in `text`, such as a library's error message."""
    return _EMBEDDED_URL.sub(lambda match: redact_url(match[0]), text)


def sanitize_member_name(name: str) -> str:
    """Return `name` as a relative path that normalization leaves unchanged, and that contains no other shard."""
    parts = ("%2E%2E" if part == ".." else part for part in name.split("/") if part not in ("", "."))
    return _UNSAFE_NAME_PART.sub(lambda match: f"%{ord(match[0]):02X}", "/".join(parts))


def split_member_path(path: str) -> tuple[str, str] | None:
    """Return the shard and the member that `path` names, or None. A local directory may be named like a shard."""
    if not _SHARD_COMPONENT_END.search(path):
        return None
    *_, match = _SHARD_COMPONENT_END.finditer(path)
    shard, member = path[: match.end()], path[match.end() + 1 :]
    if not member or (has_shard_extension(member) and is_url(path)) or os.path.isdir(shard):
        return None
    return shard, member


def get_containing_file(path: str) -> str:
    """Return the shard of the member at `path`, or else `path`."""
    return parts[0] if (parts := split_member_path(path)) else path


def is_local_file_path(path: str) -> bool:
    """Return whether `path` is neither a URL nor a member of a shard."""
    return not is_url(path) and not split_member_path(path)


def is_missing(path: str) -> bool:
    """Return whether the local file at `path`, or the local shard that holds it, does not exist."""
    return not is_url(path) and not os.path.lexists(get_containing_file(path))


def may_exist(path: str) -> bool:
    """Return False if `path` certainly names nothing. It opens no shard and sends no request."""
    return not all(map(is_missing, expand_pattern(path)))


def expand_pattern(path: str) -> Iterator[str]:
    """Expand WebDataset's `{000..099}` ranges, and local globs. A path that exists or matches nothing is kept."""
    if ("{" not in path and not glob.has_magic(path)) or os.path.lexists(get_containing_file(path)):
        yield path
    elif match := _NUMBER_RANGE.search(path):
        first, last = sorted(map(int, match.groups()))
        for number in range(first, last + 1):
            yield from expand_pattern(f"{path[: match.start()]}{number:0{len(match[1])}}{path[match.end() :]}")
    else:
        yield from ([] if is_url(path) else sorted(glob.glob(path, recursive=True))) or [path]
